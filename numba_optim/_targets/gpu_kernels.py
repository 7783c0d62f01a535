"""The GPU's loops, for either vendor. Each block takes one chunk of one row.

The functions here return plain Python functions of int64s, for the binding to compile.
"""

import math
from typing import Any

from numba import float32, float64, int8, int64

from .._kernels import decide
from .._kernels.element import Variant, make_measure, make_update
from .._kernels.halves import step_key
from .._kernels.jit import jitable, rename
from .._kernels.lanes import lane_sum
from .._kernels.memory import Machine
from .._kernels.scalars import Algorithm
from .._kernels.table import (
    ELEMENT,
    NOTHING,
    ROW_BYTES,
    header_at,
    locate,
    read_float,
    read_int,
    read_operands,
    read_scalars,
    reader,
    row_at,
    write,
)
from .binding import Binding

THREADS = 256
WIDTH = 4  # four float32 make a 128-bit access
read_byte, read_float32 = reader(int8), reader(float32)


def _machines(binding: Binding) -> tuple[Machine, Machine]:
    narrow = Machine(1, masked=False, aligned=True, native_float16=binding.native_float16)
    return narrow._replace(width=WIDTH), narrow


@jitable
def _find_chunk(table: int, first_row: int, rows: int, chunk: int) -> tuple[int, int, int]:
    """The address of a chunk's row, and the chunk's first and last-plus-one element."""
    start = table + header_at(table).rows_offset
    low, high = first_row, first_row + rows
    while high - low > 1:
        middle = (low + high) >> 1
        if row_at(start + middle * ROW_BYTES).first_chunk <= chunk:
            low = middle
        else:
            high = middle
    address = start + low * ROW_BYTES
    row = row_at(address)
    first = (chunk - row.first_chunk) * row.chunk
    return address, first, first + row.chunk if first + row.chunk < row.size else row.size


@jitable
def _aligned(row_address: int) -> bool:
    bits = 0
    for operand in range(ELEMENT):
        bits |= read_int(row_address + 8 * operand)
    return bits & 15 == 0


@jitable
def _grad_scale(table: int, address: int, size: int) -> float:
    """From the device array at `address`, if there is one."""
    if size == 4:
        return float64(read_float32(address))  # type: ignore[no-any-return]
    return read_float(address) if size == 8 else header_at(table).grad_scale  # type: ignore[no-any-return]


def update_source(binding: Binding, variant: Variant) -> Any:
    api, scalars_at = binding.api, read_scalars[variant.real]
    wide, narrow = (make_update(variant, machine) for machine in _machines(binding))
    strided, copies, stochastic = variant.strided, variant.copies, variant.features.stochastic

    def update(table: int, first_row: int, rows: int, first_chunk: int, chunks: int) -> None:
        block, thread = int64(api.blockIdx.x), int64(api.threadIdx.x)
        skipped = header_at(table).skipped != 0
        if block >= chunks or (skipped and not copies):
            return
        address, start, stop = _find_chunk(table, first_row, rows, first_chunk + block)
        row = row_at(address)
        s = scalars_at(row.scalars)
        key = step_key(row.key, row.step) if stochastic else 0
        if strided:
            index = start + thread
            while index < stop:
                addresses, strides, _ = locate(table, address, index)
                narrow((addresses, strides, int64(0), int64(1)), s, key, skipped)
                index += THREADS
        else:
            addresses = read_operands(address)
            wide_stop = stop & -WIDTH if _aligned(address) else start
            index = start + WIDTH * thread
            while index < wide_stop:
                wide((addresses, addresses, index, int64(WIDTH)), s, key, skipped)
                index += WIDTH * THREADS
            index = wide_stop + thread
            while index < stop:
                narrow((addresses, addresses, index, int64(1)), s, key, skipped)
                index += THREADS

    return rename(update, variant)


def measure_source(binding: Binding, variant: Variant, norm: bool) -> Any:
    api, strided = binding.api, variant.strided
    wide, narrow = (make_measure(variant, machine, norm) for machine in _machines(binding))

    def measure(
        table: int, first_row: int, rows: int, first_chunk: int, chunks: int, scale: int, size: int
    ) -> None:
        shared = api.shared.array(THREADS, float64)
        block, thread = int64(api.blockIdx.x), int64(api.threadIdx.x)
        if block >= chunks:
            return
        address, start, stop = _find_chunk(table, first_row, rows, first_chunk + block)
        unscale, aligned = 1.0 / _grad_scale(table, scale, size), _aligned(address)
        addresses = strides = read_operands(address)
        squares, index = 0.0, start + WIDTH * thread
        while index < stop:
            # Both arms add in the same order, so the norm does not depend on alignment.
            if not strided and aligned and index + WIDTH <= stop:
                squares += lane_sum(wide((addresses, strides, index, int64(WIDTH)), unscale))
            else:
                four, element = 0.0, index
                while element < index + WIDTH and element < stop:
                    if strided:
                        addresses, strides, _ = locate(table, address, element)
                    offset = int64(0) if strided else element
                    four += lane_sum(narrow((addresses, strides, offset, int64(1)), unscale))
                    element += 1
                squares += four
            index += WIDTH * THREADS
        shared[thread] = squares
        half = THREADS // 2
        while half > 0:
            api.syncthreads()
            if thread < half:
                shared[thread] += shared[thread + half]
            half >>= 1
        if thread == 0:
            write(table + header_at(table).partials_offset + 8 * (first_chunk + block), shared[0])

    return rename(measure, variant, norm)


def decide_source(binding: Binding, algorithm: Algorithm) -> Any:
    api, advance = binding.api, decide.make_advance(algorithm)

    def decide_step(
        table: int, scale: int, scale_size: int, found: int, found_size: int, found_is_float: int
    ) -> None:
        if api.blockIdx.x != 0:
            return
        thread, header = int64(api.threadIdx.x), header_at(table)
        if header.measure != NOTHING:
            decide.sum_rows(table, thread, THREADS)
        api.syncthreads()
        if thread == 0:
            header.grad_scale = _grad_scale(table, scale, scale_size)
            if not 0.0 < header.grad_scale < math.inf:  # too late to raise
                header.skipped = 1
            for byte in range(found_size):
                sign = 0x80 if found_is_float != 0 and byte == found_size - 1 else 0
                if read_byte(found + byte) & (0xFF ^ sign) != 0:
                    header.skipped = 1
            if header.measure != NOTHING:
                decide.sum_groups(table)
                decide.judge(table)
        api.syncthreads()
        advance(table, thread, THREADS)

    return rename(decide_step, algorithm.__name__)


def scatter_source(binding: Binding) -> Any:
    """Copy items to scattered offsets: a copy to the whole extent would touch the gaps."""
    api = binding.api

    def scatter(target: int, offsets: int, source: int, items: int, itemsize: int) -> None:
        item = int64(api.blockIdx.x) * THREADS + int64(api.threadIdx.x)
        if item < items:
            place = target + read_int(offsets + 8 * item)
            for byte in range(itemsize):
                write(place + byte, read_byte(source + item * itemsize + byte))

    return scatter
