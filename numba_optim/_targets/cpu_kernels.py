"""The CPU's loops. A whole step is one compiled call, so Ctrl-C cannot land inside it."""

import functools
from typing import Any

from llvmlite import ir
from numba import float64, prange, types

from .._kernels import decide
from .._kernels.element import Variant, make_measure, make_update
from .._kernels.halves import step_key
from .._kernels.jit import intrinsic, jitable
from .._kernels.lanes import Lanes, call_llvm, lane_sum, zeros
from .._kernels.memory import Machine
from .._kernels.scalars import Algorithm
from .._kernels.table import (
    NOTHING,
    ROW_BYTES,
    divide,
    header_at,
    locate,
    read_operands,
    read_scalars,
    row_at,
    write,
)
from .compiling import c_function, has_float16

VECTOR_BITS = 512  # LLVM splits it where registers are narrower, which unrolls the loop
# Prefetching gains about 15% on arrays that come from main memory, and loses as much in a cache.
PREFETCH_BYTES, PREFETCH_FROM = 1536, 2**21


def machine_for(variant: Variant) -> Machine:
    width = VECTOR_BITS // variant.real.bitwidth
    return Machine(width, masked=True, aligned=False, native_float16=has_float16())


@intrinsic
def call(typing: Any, address: Any, arguments: Any) -> Any:
    """Call a `c_function` with a tuple of integers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(64)
        function = builder.inttoptr(
            args[0], ir.FunctionType(word, [word] * len(arguments)).as_pointer()
        )
        return builder.call(
            function, [builder.extract_value(args[1], k) for k in range(len(arguments))]
        )

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), emit


def make_prefetch(variant: Variant) -> Any:
    """Make `prefetch(addresses, index)`, which asks for the cache lines a little further on."""
    streams = [(k, f.bytes) for k, f in enumerate(variant.formats) if f and not f.uniform]

    @intrinsic
    def prefetch(typing: Any, addresses: Any, index: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            word, hint = ir.IntType(64), ir.IntType(32)
            for operand, size in streams:
                offset = builder.add(builder.mul(args[1], word(size)), word(PREFETCH_BYTES))
                address = builder.add(builder.extract_value(args[0], operand), offset)
                place = builder.inttoptr(address, ir.IntType(8).as_pointer())
                call_llvm(
                    builder, "llvm.prefetch.p0", ir.VoidType(), place, hint(0), hint(3), hint(1)
                )

        return types.void(addresses, types.int64), emit

    return prefetch


def update_source(variant: Variant) -> Any:
    machine = machine_for(variant)
    update, scalars_at = make_update(variant, machine), read_scalars[variant.real]
    width, strided, copies = machine.width, variant.strided, variant.copies
    stochastic, prefetch = variant.features.stochastic, make_prefetch(variant)

    def update_range(table: int, row_address: int, start: int, stop: int) -> int:
        row, skipped = row_at(row_address), header_at(table).skipped != 0
        if skipped and not copies:
            return 0
        s, large = scalars_at(row.scalars), header_at(table).elements >= PREFETCH_FROM
        key = step_key(row.key, row.step) if stochastic else 0
        while start < stop:
            if strided:
                addresses, strides, run = locate(table, row_address, start)
                index, end = 0, min(run, stop - start)
            else:
                addresses = strides = read_operands(row_address)
                index, end = start, stop
            start += end - index
            while index + width <= end:
                if not strided and large:
                    prefetch(addresses, index)
                update((addresses, strides, index, width), s, key, skipped)
                index += width
            if index < end:
                update((addresses, strides, index, end - index), s, key, skipped)
        return 0

    return update_range


@functools.cache
def update_kernel(variant: Variant) -> int:
    return c_function(update_source(variant), 4, variant)


@functools.cache
def measure_kernel(variant: Variant, norm: bool) -> int:
    machine = machine_for(variant)
    measure, no_squares = make_measure(variant, machine, norm), zeros(Lanes(float64, machine.width))
    width, strided = machine.width, variant.strided

    def measure_range(table: int, row_address: int, start: int, stop: int) -> int:
        header, row = header_at(table), row_at(row_address)
        unscale = 1.0 / header.grad_scale
        partial = (
            table + header.partials_offset + 8 * (row.first_chunk + divide(start, row.chunk)[0])
        )
        while start < stop:
            squares, chunk_end = no_squares(), min(start + row.chunk, stop)
            while start < chunk_end:
                if strided:
                    addresses, strides, run = locate(table, row_address, start)
                    index, end = 0, min(run, chunk_end - start)
                else:
                    addresses = strides = read_operands(row_address)
                    index, end = start, chunk_end
                start += end - index
                while index + width <= end:
                    squares = squares + measure((addresses, strides, index, width), unscale)
                    index += width
                if index < end:
                    squares = squares + measure((addresses, strides, index, end - index), unscale)
            write(partial, lane_sum(squares))
            partial += 8
        return 0

    return c_function(measure_range, 4, (variant, norm))


@functools.cache
def decide_kernel(algorithm: Algorithm, measuring: bool) -> int:
    advance = decide.make_advance(algorithm)

    def decide_step(table: int) -> int:
        if measuring:
            if header_at(table).measured == 0:
                decide.sum_rows(table, 0, 1)
                decide.sum_groups(table)
            decide.judge(table)
        advance(table, 0, 1)
        return 1

    return c_function(decide_step, 1, (algorithm.__name__, measuring))


@functools.cache
def sum_kernel() -> int:
    """Stands in for `decide_kernel` to stop a step once its groups are measured."""

    def sum_only(table: int) -> int:
        decide.sum_rows(table, 0, 1)
        decide.sum_groups(table)
        return 0

    return c_function(sum_only, 1)


@jitable
def _boundary(element: int, row: Any) -> int:
    """The row's first chunk boundary at or after an element of the whole step."""
    inside = element - row.first_element
    if inside <= 0:
        return 0
    boundary = divide(inside + row.chunk - 1, row.chunk)[0] * row.chunk
    return int(boundary if boundary < row.size else row.size)


@jitable
def _work(table: int, measuring: bool, part: int, parts: int) -> None:
    """Do one of `parts` equal shares of a pass over all the arrays."""
    header = header_at(table)
    low = divide(header.elements * part, parts)[0]
    high = divide(header.elements * (part + 1), parts)[0]
    for index in range(header.rows):
        address = table + header.rows_offset + index * ROW_BYTES
        row = row_at(address)
        start, stop = (0, row.size) if parts == 1 else (_boundary(low, row), _boundary(high, row))
        if start < stop:
            call(row.measure if measuring else row.update, (table, address, start, stop))


def _run(table: int, decide_step: int, parts: int) -> int:
    header = header_at(table)
    if header.measure != NOTHING and header.measured == 0:
        for part in prange(parts):
            _work(table, True, types.int64(part), parts)
    if call(decide_step, (table,)) != 0:
        for part in prange(parts):
            _work(table, False, types.int64(part), parts)
    return 0


@functools.cache
def runner(parallel: bool) -> int:
    """`run(table, decide_step, parts)`. Both builds call the same machine code for each range."""
    return c_function(_run, 3, parallel=parallel)
