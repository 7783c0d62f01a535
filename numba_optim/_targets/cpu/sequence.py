"""A bound step on the CPU. It is one compiled call, so no signal handler can run inside it."""

import functools

from numba import prange, types

from ..._kernels.decide import make_decide, sum_groups, sum_rows
from ..._kernels.jit import divide, jitable, least
from ..._kernels.operands import OUTPUTS
from ..._kernels.records import words_at
from ..._kernels.scalars import Rule
from ..._kernels.table import NOTHING, Row, row_at, table_at
from ..._native.compiling import Lazy, call, free, lazily, malloc
from .kernels import entry_at, link
from .tiles import SCRATCH_BYTES, make_walk

RELEASES_GIL = 2**15  # elements; for less, getting the GIL back could take longer than the step
# What `run` reports, besides a negative token. Nothing has been written unless it is DONE.
DONE, STALE, LARGE, NO_MEMORY, UNLINKED = range(5)  # the last plus a row that lacks its kernel
# What `run` may be told to leave out.
NO_MEASURE, NO_APPLY = 1, 2


@jitable
def _by_address(kernel: int, arguments: tuple[int, ...]) -> None:
    call(kernel, arguments)


_walk_by_address = make_walk(_by_address)


def _walk(table: int, row: int, kernel: int, start: int, stop: int, partial: int, room: int) -> int:
    _walk_by_address(kernel, table_at(table), row_at(row), start, stop, partial, room)
    return 0


def _add_up(table: int) -> int:
    sum_rows(table_at(table), 0, 1)
    sum_groups(table_at(table), 0, 1)
    return 0


_walker, _adder = lazily(_walk), lazily(_add_up)


@functools.cache
def decider(rule: Rule) -> Lazy:
    decide = make_decide(rule)

    def decide_step(address: int) -> int:
        table = table_at(address)
        decide(table, table.grad_scale, table.found_inf != 0, 0, 1)
        return 0

    return Lazy(decide_step, rule.__name__)


@jitable
def _boundary(row: Row, place: int) -> int:
    """The first boundary of a chunk at or after a place, which may lie outside the row."""
    if place <= 0 or place >= row.size:
        return row.size if place > 0 else 0
    return least(divide(place + row.chunk - 1, row.chunk)[0] * row.chunk, row.size)


def _share(address: int, measure: int, part: int, parts: int, scratch: int) -> int:
    """Do one of `parts` equal shares of a pass: of the update if `measure` is NOTHING."""
    table = table_at(address)
    low, high = 0, table.elements
    if parts > 1:
        low, high = divide(high * part, parts)[0], divide(high * (part + 1), parts)[0]
    row, skipped = table.rows, measure == NOTHING and table.verdict.skipped != 0
    while high > 0:
        start, stop = _boundary(row, low), _boundary(row, high)
        while start < stop and not (skipped and row.used & OUTPUTS == 0):
            kernel, end, partial = entry_at(row.kernels).functions[measure], stop, 0
            if measure != NOTHING:
                chunk = row.partials[divide(start, row.chunk)[0]]
                end, partial, chunk.squares = least(start + row.chunk, stop), chunk.here, 0.0
            if row.axis_count == 0:
                call(kernel, (address, row.here, row.addresses.here, start, end, partial))  # type: ignore[attr-defined]
            else:
                room = scratch + part * SCRATCH_BYTES
                call(_walker(), (address, row.here, kernel, start, end, partial, room))
            start = end
        row, low, high = row[1], low - row.size, high - row.size
    return 0


_sharer = lazily(_share)


def _run(address: int, ticket: int, parts: int, omit: int) -> int:
    """With `parts` of 0 the caller holds the GIL, and a large step is declined."""
    table, share = table_at(address), _sharer()
    if table.ticket != ticket:
        return STALE
    if parts == 0 and table.elements >= RELEASES_GIL:
        return LARGE
    decide_step, add_up = words_at(table.decide)[0], _adder() if table.measure != NOTHING else 0
    missing = least(least(share, decide_step), add_up)
    index, strided = 0, False
    while index < table.row_count:
        row = table.rows[index]
        if row.size > 0 and not link(row, table.measure):
            return UNLINKED + index
        if row.size > 0 and row.axis_count != 0:
            missing, strided = least(missing, _walker()), True
        index += 1
    if missing < 0:
        return missing
    parts, measure = parts + (parts == 0), table.measure
    scratch = malloc(parts * SCRATCH_BYTES) if strided else 0
    if strided and scratch == 0:
        return NO_MEMORY
    if measure != NOTHING and omit & NO_MEASURE == 0:
        for part in prange(parts):
            call(share, (address, measure, types.int64(part), parts, scratch))
        call(add_up, (address,))
    if omit & NO_APPLY == 0:
        call(decide_step, (address,))
        for part in prange(parts):
            call(share, (address, 0, types.int64(part), parts, scratch))
    if strided:
        free(scratch)
    return DONE


# Both builds call the same machine code for each range.
serial, threaded = Lazy(_run), Lazy(_run, parallel=True)
