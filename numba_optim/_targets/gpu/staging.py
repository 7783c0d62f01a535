"""Bringing a step's host arrays to the device in one block, and the written ones back."""

import types
from typing import NamedTuple

import numpy as np

from ..._base.arrays import Array
from ..._kernels.formats import Format
from ..._kernels.operands import COUNT
from ..._kernels.table import Axis, Row

POSITIONS = COUNT  # stands for the positions of sparse rows, which travel like an operand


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


def _array_at(address: int, shape: list[int], strides: list[int], itemsize: int) -> Array:
    kind = "c16" if itemsize == 16 else f"u{itemsize}"  # only the bits matter
    interface = {"version": 3, "data": (address, False), "typestr": np.dtype(kind).str}
    interface.update(shape=tuple(shape), strides=tuple(strides))
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def _axes(row: Row) -> list[Axis]:
    return [row.axes[depth] for depth in reversed(range(row.axis_count))]


def _parcels(slot: int, row: Row) -> list[Parcel]:
    axes, parcels = _axes(row), []
    positions = [axis.indices and _array_at(axis.indices, [axis.extent], [8], 8) for axis in axes]
    for listed in positions:
        if isinstance(listed, np.ndarray):
            parcels.append(Parcel(slot, POSITIONS, listed, (), listed.shape, False))
    for operand in (k for k in range(COUNT) if row.on_host >> k & 1):
        stored = Format.from_code(row.formats[operand])
        itemsize, written = stored.bytes << stored.complex, bool(row.stored >> operand & 1)
        shape = [axis.extent for axis in axes] or [row.size]
        strides = [axis.strides[operand] for axis in axes] or [itemsize]
        whole, index = shape.copy(), [slice(None)] * len(shape)
        for depth, listed in enumerate(positions):
            if isinstance(listed, np.ndarray) and not row.compact >> operand & 1:
                whole[depth], index[depth] = row.layout.length, listed.view(np.int64)  # type: ignore[call-overload]
        source = _array_at(
            (row.origins if axes else row.addresses)[operand], whole, strides, itemsize
        )
        parcels.append(Parcel(slot, operand, source, tuple(index), tuple(shape), written))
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
            np.ndarray(parcel.shape, parcel.source.dtype, block, offset)[...] = parcel.source[
                parcel.part
            ]

    def unpack(self, block: Array) -> None:
        for parcel, offset in self._placed:
            if parcel.written:
                parcel.source[parcel.part] = np.ndarray(
                    parcel.shape, parcel.source.dtype, block, offset
                )
