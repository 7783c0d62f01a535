"""A bound step on the CPU. It is one compiled call, so no signal handler can run inside it."""

import functools

from numba import prange, types

from ..._kernels import decide
from ..._kernels.jit import divide, jitable, least
from ..._kernels.operands import OUTPUTS
from ..._kernels.records import words_at
from ..._kernels.scalars import Rule
from ..._kernels.table import NOTHING, Row, Table, row_at, table_at
from ..._native.compiling import Lazy, call, lazily
from .kernels import entry_at, link
from .tiles import make_walk

RELEASES_GIL = 2**15  # elements; for less, getting the GIL back could take longer than the step
# What `run` reports, besides a negative token. Nothing has been written unless it is DONE.
DONE, STALE, LARGE, UNLINKED = range(4)  # UNLINKED plus the slot of a row that lacks its kernel
# What `run` may be told to leave out.
NO_MEASURE, NO_APPLY = 1, 2


@jitable
def _by_address(
    kernel: int, table: Table, row: Row, operands: int, start: int, stop: int, partial: int
) -> int:
    return call(kernel, (table.here, row.here, operands, start, stop, partial))


_walk_by_address = make_walk(_by_address)


def _walk(table: int, row: int, kernel: int, start: int, stop: int, partial: int) -> int:
    _walk_by_address(kernel, table_at(table), row_at(row), start, stop, partial)
    return 0


def _add_up(table: int) -> int:
    decide.sum_rows(table_at(table), 0, 1)
    decide.sum_groups(table_at(table))
    return 0


_walker, _adder = lazily(_walk), lazily(_add_up)


@functools.cache
def decider(rule: Rule) -> Lazy:
    advance = decide.make_advance(rule)

    def decide_step(address: int) -> int:
        table = table_at(address)
        decide.judge(table, table.grad_scale, table.found_inf != 0)
        advance(table, 0, 1)
        return 0

    return Lazy(decide_step, rule.__name__)


def _share(address: int, measure: int, part: int, parts: int) -> int:
    """Do one of `parts` equal shares of a pass: of the update if `measure` is NOTHING."""
    table = table_at(address)
    low, high = 0, table.elements
    if parts > 1:
        low, high = divide(high * part, parts)[0], divide(high * (part + 1), parts)[0]
    for index in range(table.row_count):
        row = table.rows[index]
        # A share starts and ends at the first chunk boundary at or after its exact limit.
        start = divide(low + row.chunk - 1, row.chunk)[0] * row.chunk if 0 < low < row.size else 0
        stop = (
            divide(high + row.chunk - 1, row.chunk)[0] * row.chunk if 0 < high < row.size else high
        )
        stop = least(stop, row.size) if low < row.size else 0
        low, high = low - row.size, high - row.size
        if measure == NOTHING and table.verdict.skipped and row.used & OUTPUTS == 0:
            continue
        while start < stop:
            kernel, end, partial = entry_at(row.kernels).functions[measure], stop, 0
            if measure != NOTHING:
                chunk = row.partials[divide(start, row.chunk)[0]]
                end, partial, chunk.squares = least(start + row.chunk, stop), chunk.here, 0.0
            if row.axis_count == 0:
                call(kernel, (address, row.here, row.addresses.here, start, end, partial))  # type: ignore[attr-defined]
            else:
                call(_walker(), (address, row.here, kernel, start, end, partial))
            start = end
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
    for index in range(table.row_count):
        row = table.rows[index]
        if row.size > 0 and not link(row, table.measure):
            return UNLINKED + index
        if row.size > 0 and row.axis_count != 0:
            missing = least(missing, _walker())
    if missing < 0:
        return missing
    parts, measure = parts + (parts == 0), table.measure
    if measure != NOTHING and omit & NO_MEASURE == 0:
        for part in prange(parts):
            call(share, (address, measure, types.int64(part), parts))
        call(add_up, (address,))
    if omit & NO_APPLY == 0:
        call(decide_step, (address,))
        for part in prange(parts):
            call(share, (address, 0, types.int64(part), parts))
    return DONE


# Both builds call the same machine code for each range.
serial, threaded = Lazy(_run), Lazy(_run, parallel=True)
