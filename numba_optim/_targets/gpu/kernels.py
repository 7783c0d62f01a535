"""The GPU's loops, for either vendor. Each block takes one chunk of one row.

The functions here return plain Python functions of int64s, for the vendor's package to compile.

A compiler may copy a barrier that follows an `if` into both arms, and then it no longer holds the
threads together. So each barrier is at the top level of its kernel, with only plain statements and
calls before it, and the branches and loops are inside the functions that are called.
"""

from types import ModuleType
from typing import NamedTuple

from numba import float64, int64

from ..._kernels.decide import make_decide, sum_groups, sum_rows
from ..._kernels.element import make_measure, make_turn, make_update
from ..._kernels.jit import jitable, least, rename, specialised
from ..._kernels.lanes import lane_sum
from ..._kernels.memory import At, Machine
from ..._kernels.operands import COUNT, NUMBER
from ..._kernels.records import Record, accessor, bytes_at, doubles_at, record, singles_at, words_at
from ..._kernels.scalars import STRIDED, Rule
from ..._kernels.table import Row, Table, all_of, locate, table_at
from ..._kernels.variant import Variant
from .vendor import Source

THREADS = 256
LANES = 4  # four float32 make a 128-bit access


class Dialect(NamedTuple):
    """What a kernel's source depends on, of its vendor."""

    api: ModuleType
    native_float16: bool


@record
class Member(Record):
    """A row of a launch. Its chunks go to the blocks from `first_block` on."""

    slot: int
    first_block: int


member_at = accessor(Member)


def _machines(dialect: Dialect, variant: Variant) -> tuple[Machine, Machine]:
    """For 128 bits at a time, and for one element at any address that a strided row may have."""
    aligned, half = not variant.features & STRIDED, dialect.native_float16
    narrow = Machine(1, variant.parts, masked=False, aligned=aligned, native_float16=half)
    return narrow._replace(elements=LANES // variant.parts), narrow


@jitable
def _find_chunk(table: Table, members: int, count: int, block: int) -> tuple[Row, int]:
    first = 0
    while count > 1:
        half = count >> 1
        first += half if member_at(members)[first + half].first_block <= block else 0
        count -= half
    member = member_at(members)[first]
    return table.rows[member.slot], block - member.first_block


@jitable
def _aligned(row: Row) -> bool:
    bits = 0
    for operand in range(COUNT):
        bits |= row.addresses[operand] * (row.used >> operand & 1) * (operand != NUMBER)
    return bits & 15 == 0


@jitable
def _grad_scale(table: Table) -> float:
    if table.scale_size == 4:
        return float64(singles_at(table.scale_address)[0])  # type: ignore[no-any-return]
    return doubles_at(table.scale_address)[0] if table.scale_size == 8 else table.grad_scale


@jitable
def _found_inf(table: Table) -> bool:
    found, bits, byte = table.found_inf, table.found_bits, 0
    while byte < 8 and bits != 0:
        found |= bytes_at(table.found_address)[byte] & bits
        bits, byte = bits >> 8, byte + 1
    return found != 0


def update_source(dialect: Dialect, variant: Variant) -> Source:
    api, turn_of, machines = dialect.api, make_turn(variant), _machines(dialect, variant)
    wide, narrow = (make_update(variant, machine) for machine in machines)
    (strided,), copies, width = variant.does(STRIDED), variant.copies, machines[0].elements

    def update(address: int, members: int, count: int) -> None:
        table, thread = table_at(address), int64(api.threadIdx.x)
        if table.verdict.skipped != 0 and not copies:
            return
        row, chunk = _find_chunk(table, members, count, int64(api.blockIdx.x))
        turn, start = turn_of(table, row), chunk * row.chunk
        stop = least(start + row.chunk, row.size)
        if strided:
            index = start + thread
            while index < stop:
                narrow(At(locate(row, index), int64(0), int64(1)), turn, True)
                index += THREADS
        else:
            addresses = all_of(row.addresses)
            wide_stop = stop & -width if _aligned(row) else start
            index = start + width * thread
            while index < wide_stop:
                wide(At(addresses, index, int64(width)), turn, True)
                index += width * THREADS
            index = wide_stop + thread
            while index < stop:
                narrow(At(addresses, index, int64(1)), turn, True)
                index += THREADS

    return rename(update, variant)


def measure_source(dialect: Dialect, variant: Variant, norm: bool) -> Source:
    api, machines, (strided,) = dialect.api, _machines(dialect, variant), variant.does(STRIDED)
    wide, narrow = (make_measure(variant, machine, norm) for machine in machines)
    width = machines[0].elements

    @specialised(variant, norm, dialect.native_float16)
    def thread_squares(table: Table, row: Row, chunk: int, thread: int) -> float:
        unscale, aligned, start = 1.0 / _grad_scale(table), _aligned(row), chunk * row.chunk
        stop, addresses = least(start + row.chunk, row.size), all_of(row.addresses)
        squares, index = 0.0, start + width * thread
        while index < stop:
            if not strided and aligned and index + width <= stop:
                squares += lane_sum(wide(At(addresses, index, int64(width)), unscale))
            else:
                together, element = 0.0, index
                while element < index + width and element < stop:
                    if strided:
                        at = At(locate(row, element), int64(0), int64(1))
                    else:
                        at = At(addresses, element, int64(1))
                    together += lane_sum(narrow(at, unscale))
                    element += 1
                squares += together
            index += width * THREADS
        return squares

    def measure(address: int, members: int, count: int) -> None:
        shared = api.shared.array(THREADS, float64)
        table, thread = table_at(address), int64(api.threadIdx.x)
        row, chunk = _find_chunk(table, members, count, int64(api.blockIdx.x))
        shared[thread] = thread_squares(table, row, chunk, thread)
        api.syncthreads()
        if thread == 0:
            squares = 0.0
            for other in range(THREADS):
                squares += shared[other]
            row.partials[chunk].squares = squares

    return rename(measure, variant, norm)


def decide_source(dialect: Dialect, rule: Rule, measured: bool) -> Source:
    api, decide = dialect.api, make_decide(rule)

    def decide_plain(address: int) -> None:
        table, thread = table_at(address), int64(api.threadIdx.x)
        decide(table, _grad_scale(table), _found_inf(table), thread, THREADS)

    def decide_measured(address: int) -> None:
        table, thread = table_at(address), int64(api.threadIdx.x)
        sum_rows(table, thread, THREADS)
        api.syncthreads()
        sum_groups(table, thread, THREADS)
        api.syncthreads()
        decide(table, _grad_scale(table), _found_inf(table), thread, THREADS)

    return rename(decide_measured if measured else decide_plain, rule.__name__)


def scatter_source(dialect: Dialect) -> Source:
    """Copy items to scattered offsets: a copy to the whole extent would touch the gaps."""
    api = dialect.api

    def scatter(target: int, offsets: int, source: int, items: int, itemsize: int) -> None:
        item = int64(api.blockIdx.x) * THREADS + int64(api.threadIdx.x)
        if item < items:
            place = bytes_at(target + words_at(offsets)[item])
            for byte in range(itemsize):
                place[byte] = bytes_at(source)[item * itemsize + byte]

    return scatter
