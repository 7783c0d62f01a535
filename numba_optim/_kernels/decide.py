"""The middle of a step: from the partial sums to the skip, the counts and the scalars.

Worker `first` of `workers` takes every `workers`-th row. A target puts barriers between
`sum_rows`, then `sum_groups` and `judge` (one worker only), and then `advance`.
"""

import functools
import math
from collections.abc import Callable

from .jit import jitable, specialised
from .records import words_at
from .scalars import Rule, make_scalars
from .table import GROUP_NORMS, NOTHING, Table, narrow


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
def sum_groups(table: Table) -> None:
    for index in range(table.group_count):
        table.totals[index].squares = 0.0
    for index in range(table.row_count):
        row = table.rows[index]
        table.totals[row.group].squares += row.work.squares


@jitable
def judge(table: Table, grad_scale: float, found_inf: bool) -> None:
    """Find the norm, and whether to skip the step."""
    total = 0.0
    for index in range(table.group_count if table.measure != NOTHING else 0):
        total += table.totals[index].squares
    verdict = table.verdict
    verdict.norm, verdict.grad_scale = math.sqrt(total), grad_scale
    # A bad scale on a GPU is found too late to raise.
    verdict.skipped = found_inf or not (total < math.inf and 0.0 < grad_scale < math.inf)


@jitable
def _gradient_factor(table: Table, group: int) -> float:
    """What unscales a group's gradients, and clips their norm."""
    h, scale = table.groups[group], 1.0 / table.verdict.grad_scale
    limit, norm = h.max_grad_norm, table.verdict.norm
    if table.measure == GROUP_NORMS:
        limit, norm = h.max_group_norm, math.sqrt(table.totals[group].squares)
    return scale * (limit / (norm + 1e-6)) if 0.0 < limit < norm + 1e-6 else scale


@functools.cache
def make_advance(rule: Rule) -> Callable[[Table, int, int], None]:
    """Make `advance(table, first, workers)`, which counts the step and stores its scalars."""
    scalars = make_scalars(rule)

    @specialised(rule.__name__)
    def advance(table: Table, first: int, workers: int) -> None:
        counted, counts, verdict = table.counts != 0, words_at(table.counts), table.verdict
        rows, row_count, skipped = table.rows, table.row_count, verdict.skipped
        if first == 0 and counted:
            counts[0] += 1 - skipped
        group = last_step = -1
        factors, index = table.factors, first
        while index < row_count:
            row = rows[index]
            if row.active != 0:
                step = counts[1 + index] + 1 if counted else table.step
                if counted:
                    counts[1 + index] = step - skipped
                if row.group != group or step != last_step:  # else the last row's factors serve
                    group, last_step, factors = row.group, step, table.factors[index]
                    wide = scalars(table.groups[group], step, _gradient_factor(table, group))
                    factors.wide, factors.narrow = wide, narrow(wide)
                work = row.work
                work.step, work.factors = step, factors
            index += workers

    return advance
