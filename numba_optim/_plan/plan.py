"""The memory of a table, and the operands that stay the same from step to step."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

from .._base.arrays import Shape, View, dense_strides
from .._kernels.formats import UNIFORM, format_of
from .._kernels.operands import NUMBER, PARAM, STORED
from .._kernels.records import Record, column
from .._kernels.scalars import Group, Rule
from .._kernels.table import (
    MOST_CHUNKS,
    SMALLEST_CHUNK,
    Axis,
    Factors,
    Row,
    Sum,
    Table,
    Verdict,
    Work,
)
from .geometry import most_axes
from .status import FIRST_TICKET

R = TypeVar("R", bound=Record)


class Plan:
    """A table with a row for each parameter. The host writes its first `host_bytes`."""

    def __init__(self, rule: Rule, shapes: Sequence[Shape], groups: int) -> None:
        self.rule = rule
        rows, axes = len(shapes), sum(len(shape) + most_axes(len(shape)) for shape in shapes)
        chunks = [min(-(-math.prod(shape) // SMALLEST_CHUNK), MOST_CHUNKS) for shape in shapes]
        written = [(Table, 1), (Group, groups), (Row, rows), (Axis, axes)]
        scratch = [(Verdict, 1), (Sum, groups + sum(chunks)), (Work, rows), (Factors, rows)]
        self.host_bytes, scratch_bytes = (
            sum(ctypes.sizeof(kind) * count for kind, count in part) for part in (written, scratch)
        )
        self.memory = ctypes.create_string_buffer(self.host_bytes + scratch_bytes)
        end = ctypes.addressof(self.memory)

        def take(kind: type[R], count: int = 1) -> R:
            nonlocal end
            end += ctypes.sizeof(kind) * count
            return kind.from_address(end - ctypes.sizeof(kind) * count)

        self.table = table = take(Table)
        self.address, table.ticket = table.here, FIRST_TICKET
        table.group_count, table.groups = groups, take(Group, groups)
        table.row_count, table.rows = rows, take(Row, rows)
        self.groups = [table.groups[number] for number in range(groups)]
        each_row = [table.rows[slot] for slot in range(rows)]
        for row, shape in zip(each_row, shapes, strict=True):
            row.ndim, row.layout = len(shape), take(Axis, len(shape))
        for row in each_row:
            row.axes = take(Axis, most_axes(row.ndim))
        table.verdict, table.totals = self.verdict, _ = take(Verdict), take(Sum, groups)
        works, table.factors = take(Work, rows), take(Factors, rows)
        for slot, (row, count) in enumerate(zip(each_row, chunks, strict=True)):
            row.work, row.partials = works[slot], take(Sum, count)
        self.active = column(Row, "active", table.rows.here, rows)
        self._alive: dict[int, object] = {}

    def steps(self) -> int:
        """The steps completed, if the counts are on the host."""
        return ctypes.c_int64.from_address(self.table.counts).value

    def place(self, slot: int, group: int, key: int, operands: Mapping[int, View]) -> None:
        """Give a row all its operands but the gradient, which each step brings."""
        self.table.ticket += 1
        row, param = self.table.rows[slot], operands[PARAM]
        row.group, row.key = group, key
        dense = dense_strides(param.shape, 1, like=param.strides)
        axes = [row.layout[k] for k in range(row.ndim)]
        for axis, length, stride in zip(axes, param.shape, dense, strict=True):
            axis.length, axis.dense = length, stride
        ctypes.memset(row.formats, 0, len(row.formats))  # type: ignore[arg-type]
        used = on_host = irregular = 0
        for operand, view in operands.items():
            stored, size, bit = format_of(view.dtype), view.dtype.itemsize, 1 << operand
            assert stored is not None
            uniform = not (bit & STORED or operand == NUMBER or any(view.strides))
            regular = view.same_elements(view._replace(strides=tuple(n * size for n in dense)))
            row.formats[operand] = stored.code | UNIFORM * uniform
            row.addresses[operand] = view.address
            for axis, stride in zip(axes, view.strides, strict=True):
                axis.strides[operand] = stride
            used |= bit
            on_host |= bit * (not view.on_device)
            irregular |= bit * (view.address % size != 0 or not (regular or uniform))
        row.used, row.stored, row.on_host, row.irregular = used, used & STORED, on_host, irregular
        self._alive[slot] = [view.owner for view in operands.values()]
