"""The middle of a step: from the partial sums to the skip, the counts and the scalars.

Worker `first` of `workers` takes every `workers`-th row or group. Within one of these functions no
worker reads what another writes. If gradients were measured, all must finish `sum_rows` before any
starts `sum_groups`, and that before `decide`. Otherwise `decide` runs alone, with no barrier.
"""

import functools
import math
from collections.abc import Callable

from numba import int64

from .._compiler.jit import divide, jitable, specialised
from .._compiler.records import doubles_at, narrow, singles_at, words_at
from .formats import FLOAT32, INT64
from .scalars import Rule, make_scalars
from .table import GROUP_NORMS, NOTHING, Row, Table


@jitable
def sum_rows(table: Table, first: int, workers: int) -> None:
    """Add up each row's chunks, in an order that does not depend on who computed them."""
    index = first
    while index < table.row_count:
        row = table.rows[index]
        squares, chunk = 0.0, 0
        while chunk * row.chunk < row.size:
            squares += row.partials[chunk].squares
            chunk += 1
        row.work.squares = squares
        index += workers


@jitable
def sum_groups(table: Table, first: int, workers: int) -> None:
    group = first
    while group < table.group_count:
        table.totals[group].squares = 0.0
        group += workers
    for index in range(table.row_count):
        row = table.rows[index]
        if divide(row.group, workers)[1] == first:
            table.totals[row.group].squares += row.work.squares


@jitable
def _gradient_factor(table: Table, group: int, grad_scale: float, norm: float) -> float:
    """What unscales a group's gradients, and clips their norm."""
    h, scale = table.groups[group], 1.0 / grad_scale
    limit = h.max_grad_norm
    if table.measure == GROUP_NORMS:
        limit, norm = h.max_group_norm, math.sqrt(table.totals[group].squares)
    return scale * (limit / (norm + 1e-6)) if 0.0 < limit < norm + 1e-6 else scale


@jitable
def _count_step(row: Row, taken: int) -> int:
    """Add 0 or 1 to a row's step count. Gives the number of this step, counted from 1."""
    if row.count_format == INT64:
        before = words_at(row.count)[0]
        words_at(row.count)[0] = before + taken
    elif row.count_format == FLOAT32:
        before = int64(singles_at(row.count)[0])
        singles_at(row.count)[0] = before + taken
    else:
        before = int64(doubles_at(row.count)[0])
        doubles_at(row.count)[0] = before + taken
    return before + 1


@functools.cache
def make_decide(rule: Rule) -> Callable[[Table, float, bool, int, int], None]:
    """Make `decide`, which settles whether to skip the step, counts it, and stores its scalars."""
    scalars = make_scalars(rule)

    @specialised(rule)
    def decide(table: Table, grad_scale: float, found_inf: bool, first: int, workers: int) -> None:
        # Every worker finds the decision for itself. The stored one is for the update and the host.
        total = 0.0
        for index in range(table.group_count if table.measure != NOTHING else 0):
            total += table.totals[index].squares
        norm = math.sqrt(total)
        # A bad scale on a GPU is found too late to raise.
        skipped = found_inf or not (total < math.inf and 0.0 < grad_scale < math.inf)
        counted, rows, row_count = table.counts != 0, table.rows, table.row_count
        if first == 0:
            table.decision.skipped, table.decision.norm = skipped, norm
            if counted:
                words_at(table.counts)[0] += 1 - skipped
        group = last_step = -1
        factors, index = table.factors, first
        while index < row_count:
            row = rows[index]
            if row.active != 0:
                step = _count_step(row, 1 - skipped) if counted else table.step
                if row.group != group or step != last_step:  # else this worker's last factors serve
                    group, last_step, factors = row.group, step, table.factors[index]
                    factor = _gradient_factor(table, group, grad_scale, norm)
                    wide = scalars(table.groups[group], step, factor)
                    factors.wide, factors.narrow = wide, narrow(wide)
                work = row.work
                work.step, work.factors = step, factors
            index += workers

    return decide
