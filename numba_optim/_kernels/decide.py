"""The middle of a step: from the partial sums to the skip, the counts and the scalars.

Worker `first` of `workers` takes every `workers`-th row. A target puts barriers between
`sum_rows`, then `sum_groups` and `judge` (one worker only), and then `advance`.
"""

import functools
import math
from typing import Any

from .jit import jitable, specialised
from .scalars import Algorithm, make_scalars
from .table import (
    GROUP_BYTES,
    HEADER_BYTES,
    NARROW_OFFSET,
    NORM,
    ROW_BYTES,
    SPARE_OFFSET,
    group_at,
    header_at,
    narrow,
    read_float,
    read_hyper,
    read_int,
    row_at,
    write,
)


@jitable
def sum_rows(table: int, first: int, workers: int) -> None:
    """Add up each row's chunks, in an order that does not depend on who computed them."""
    header = header_at(table)
    index = first
    while index < header.rows:
        row = row_at(table + header.rows_offset + index * ROW_BYTES)
        partial = table + header.partials_offset + 8 * row.first_chunk
        squares, covered = 0.0, 0
        while covered < row.size:
            squares += read_float(partial)
            partial += 8
            covered += row.chunk
        row.squares = squares
        index += workers


@jitable
def sum_groups(table: int) -> None:
    header, groups = header_at(table), table + HEADER_BYTES
    for index in range(header.groups):
        group_at(groups + index * GROUP_BYTES).squares = 0.0
    for index in range(header.rows):
        row = row_at(table + header.rows_offset + index * ROW_BYTES)
        group_at(groups + row.group * GROUP_BYTES).squares += row.squares


@jitable
def judge(table: int) -> None:
    """Find the norm, and skip the step if it is not finite."""
    header, total = header_at(table), 0.0
    for index in range(header.groups):
        total += group_at(table + HEADER_BYTES + index * GROUP_BYTES).squares
    header.norm = math.sqrt(total)
    if not total < math.inf:
        header.skipped = 1


@functools.cache
def make_advance(algorithm: Algorithm) -> Any:
    """Make `advance(table, first, workers)`, which counts the step and stores its scalars."""
    scalars = make_scalars(algorithm)

    @specialised(algorithm.__name__)
    def advance(table: int, first: int, workers: int) -> None:
        header = header_at(table)
        counts, increment = header.counts, 1 - header.skipped
        if first == 0 and counts != 0:
            write(counts, read_int(counts) + increment)
        group = step = -1
        shared = 0
        index = first
        while index < header.rows:
            address = table + header.rows_offset + index * ROW_BYTES
            row = row_at(address)
            if counts != 0:
                count = counts + 8 + 8 * row.slot
                row.step = read_int(count) + 1
                write(count, row.step - 1 + increment)
            if row.group != group or row.step != step:  # else the last row's scalars serve
                group, step, shared = row.group, row.step, address + SPARE_OFFSET
                group_address = table + HEADER_BYTES + group * GROUP_BYTES
                h = read_hyper(group_address)
                scale = 1.0 / header.grad_scale
                if h.max_norm >= 0.0:
                    own_norm = math.sqrt(group_at(group_address).squares)
                    norm = header.norm if header.measure == NORM else own_norm
                    if norm + 1e-6 > h.max_norm:
                        scale *= h.max_norm / (norm + 1e-6)
                s = scalars(h, step, scale)
                write(shared, s)
                write(shared + NARROW_OFFSET, narrow(s))
            row.scalars = shared
            index += workers

    return advance
