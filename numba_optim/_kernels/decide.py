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
        table.totals[row.group_number].squares += row.work.squares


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


@functools.cache
def make_advance(rule: Rule) -> Callable[[Table, int, int], None]:
    """Make `advance(table, first, workers)`, which counts the step and stores its scalars."""
    scalars = make_scalars(rule)

    @specialised(rule.__name__)
    def advance(table: Table, first: int, workers: int) -> None:
        counted, counts, verdict = table.counts != 0, words_at(table.counts), table.verdict
        if first == 0 and counted:
            counts[0] += 1 - verdict.skipped
        group = step = -1
        shared = table.rows.work
        index = first
        while index < table.row_count:
            row = table.rows[index]
            index += workers
            if row.active == 0:
                continue
            work = row.work
            work.step = table.step
            if counted:
                work.step = counts[index - workers + 1] + 1
                counts[index - workers + 1] = work.step - verdict.skipped
            if row.group_number != group or work.step != step:  # else the last row's scalars serve
                group, step, shared, h = row.group_number, work.step, work, row.group
                scale, limit, norm = 1.0 / verdict.grad_scale, h.max_grad_norm, verdict.norm
                if table.measure == GROUP_NORMS:
                    limit, norm = h.max_group_norm, math.sqrt(table.totals[group].squares)
                if 0.0 < limit < norm + 1e-6:
                    scale *= limit / (norm + 1e-6)
                wide = scalars(h, step, scale)
                work.wide, work.narrow = wide, narrow(wide)
            work.shared = shared

    return advance
