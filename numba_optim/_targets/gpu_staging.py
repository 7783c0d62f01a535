"""Bringing a step's NumPy arrays to the device in one block, and the written ones back."""

from typing import Any, NamedTuple

import numpy as np

from .._arrays import Array, View, dense_strides, native
from .._kernels.table import ELEMENT, EXP_AVG, EXP_AVG_SQ, GRAD, HALF_OUT, PARAM, PARAM_OUT
from .protocol import Job

ROWS = ELEMENT  # stands for a sparse job's row numbers, which follow its operands here


class Parcel(NamedTuple):
    job: int
    operand: int
    source: Array
    rows: Any  # the rows that travel, or Ellipsis
    place: View  # its address is an offset into the block


def _written(job: Job, operand: int) -> bool:
    in_place = job.operands[PARAM_OUT] is None and operand in (PARAM, EXP_AVG, EXP_AVG_SQ)
    return in_place or PARAM_OUT <= operand <= HALF_OUT


class Staging:
    """The layout of the block: first `returning` bytes that the step writes, then the rest."""

    def __init__(self, jobs: list[Job]) -> None:
        self._jobs = jobs
        wanted = [
            (not _written(job, operand), number, operand, view)
            for number, job in enumerate(jobs)
            for operand, view in enumerate((*job.operands, job.rows))
            if view and not view.on_device
        ]
        self._parcels: list[Parcel] = []
        self.size = self.returning = 0
        for read_only, number, operand, view in sorted(wanted, key=lambda item: item[0]):
            job, shape, dtype = jobs[number], view.shape, native(view.dtype)
            rows: Any = ...
            if job.rows and operand not in (GRAD, ROWS):
                rows, shape = job.rows.owner, job.rows.shape + shape[1:]
            # In the parameter's order of axes, as its state is, so that the plain kernel serves.
            like = None if job.rows else job.operands[PARAM].strides  # type: ignore[union-attr]
            place = View(
                self.size, shape, dense_strides(shape, dtype.itemsize, like), dtype, None, True
            )
            self._parcels.append(Parcel(number, operand, np.asarray(view.owner), rows, place))
            self.size += -(-place.size * dtype.itemsize // 64) * 64
            if not read_only:
                self.returning = self.size

    def jobs_at(self, address: int) -> list[Job]:
        """The jobs as they are once the block is on the device."""
        jobs = self._jobs.copy()
        for number, operand, _, rows, place in self._parcels:
            job, view = jobs[number], place._replace(address=address + place.address)
            if operand == ROWS:
                jobs[number] = job._replace(rows=view)
            else:
                operands = [*job.operands[:operand], view, *job.operands[operand + 1 :]]
                packed = job.packed if rows is ... else (*job.packed, operand)
                jobs[number] = job._replace(operands=operands, packed=packed)
        return jobs

    def pack(self, block: Array) -> None:
        for parcel in self._parcels:
            _inside(block, parcel.place)[...] = parcel.source[parcel.rows]

    def unpack(self, block: Array) -> None:
        for parcel in self._parcels:
            if _written(self._jobs[parcel.job], parcel.operand):
                parcel.source[parcel.rows] = _inside(block, parcel.place)


def _inside(block: Array, place: View) -> Array:
    return np.ndarray(place.shape, place.dtype, block, place.address, place.strides)
