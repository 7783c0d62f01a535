"""Bringing a step's host arrays to the device in one block, and the written ones back."""

from typing import NamedTuple

import numpy as np

from ..._base.arrays import Array, array_at
from ..._kernels.formats import Format
from ..._kernels.operands import COUNT
from ..._kernels.table import Axis, Row

POSITIONS = COUNT  # stands for the positions of sparse rows, which travel like an operand
I64 = np.dtype(np.int64)


class Parcel(NamedTuple):
    slot: int
    operand: int
    source: Array  # with the axes that the kernel walks, outermost first
    part: tuple[slice | Array, ...]  # what travels
    shape: tuple[int, ...]
    written: bool

    @property
    def size(self) -> int:
        return -(-int(np.prod(self.shape)) * self.source.itemsize // 64) * 64

    def inside(self, block: Array, offset: int) -> Array:
        return np.ndarray(self.shape, self.source.dtype, block, offset)


def _axes(row: Row) -> list[Axis]:
    return [row.axes[depth] for depth in reversed(range(row.axis_count))]


def _parcels(slot: int, row: Row) -> list[Parcel]:
    axes = _axes(row)
    listed = {k: array_at(a.indices, [a.extent], [8], I64) for k, a in enumerate(axes) if a.indices}
    parcels = [Parcel(slot, POSITIONS, each, (), each.shape, False) for each in listed.values()]
    for operand in (k for k in range(COUNT) if row.on_host >> k & 1):
        size, written = Format.from_code(row.formats[operand]).item_size, row.stored >> operand & 1
        bits = np.dtype("c16" if size == 16 else f"u{size}")
        shape = [axis.extent for axis in axes] or [row.size]
        strides = [axis.strides[operand] for axis in axes] or [size]
        whole, index = shape.copy(), [slice(None)] * len(shape)
        for depth in () if row.compact >> operand & 1 else listed:
            whole[depth], index[depth] = row.layout.length, listed[depth]  # type: ignore[call-overload]
        source = array_at((row.origins if axes else row.addresses)[operand], whole, strides, bits)
        parcels.append(Parcel(slot, operand, source, tuple(index), tuple(shape), bool(written)))
    return parcels


class Staging:
    """The layout of the block: first `returning` bytes that the step writes, then the rest."""

    def __init__(self, rows: Row, slots: list[int]) -> None:
        parcels = [parcel for slot in slots for parcel in _parcels(slot, rows[slot])]
        self._placed: list[tuple[Parcel, int]] = []
        self.size = self.returning = 0
        for parcel in sorted(parcels, key=lambda parcel: not parcel.written):
            self._placed.append((parcel, self.size))
            self.size += parcel.size
            self.returning = self.size if parcel.written else self.returning

    def redirect(self, rows: Row, block: int) -> None:
        """Point a copy of the rows to the block on the device."""
        for parcel, offset in self._placed:
            row, operand, stride = rows[parcel.slot], parcel.operand, parcel.source.itemsize
            axes = _axes(row)[::-1]
            if operand == POSITIONS:
                next(axis for axis in axes if axis.indices).indices = block + offset
                row.layout.indices = 0  # a host address that would only be sent for nothing
                continue
            row.addresses[operand] = row.origins[operand] = block + offset
            row.compact |= 1 << operand
            for axis in axes:
                axis.strides[operand], stride = stride, stride * axis.extent

    def pack(self, block: Array) -> None:
        for parcel, offset in self._placed:
            parcel.inside(block, offset)[...] = parcel.source[parcel.part]

    def unpack(self, block: Array) -> None:
        for parcel, offset in self._placed:
            if parcel.written:
                parcel.source[parcel.part] = parcel.inside(block, offset)
