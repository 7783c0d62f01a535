"""From the layouts of a job's arrays to the kernel that fits them, and the axes it walks."""

import functools
import math
import struct
from typing import Any, NamedTuple

from .._arrays import Shape, dense_strides, format_of
from .._kernels import table
from .._kernels.element import Features, Variant
from .protocol import Job

SHORT_RUN = 8  # an innermost axis shorter than this would leave most lanes idle


class Geometry(NamedTuple):
    variant: Variant
    size: int  # in reals
    axes: int
    packed_axes: bytes  # see `table.locate`


class Axis(NamedTuple):
    extent: int
    strides: tuple[int, ...]  # of each operand


def geometry_of(job: Job, needs_alignment: bool) -> Geometry:
    operands = job.operands
    layouts = tuple([view and view[2:4] for view in operands])
    misaligned = needs_alignment and any(v and v.address % v.dtype.alignment for v in operands)
    param: Any = operands[table.PARAM]
    if job.rows is None:
        return _arrange(param.shape, layouts, job.features, misaligned, None)
    # The number of rows changes at every step, so keep it out of the cache's key.
    one_row = _arrange((1, *param.shape[1:]), layouts, job.features, misaligned, job.packed)
    count, axes = job.rows.size, bytearray(one_row.packed_axes)
    struct.pack_into("q", axes, (one_row.axes - 1) * table.AXIS_BYTES, count)
    return Geometry(one_row.variant, one_row.size * count, one_row.axes, bytes(axes))


@functools.lru_cache(maxsize=4096)
def _arrange(
    shape: Shape,
    layouts: tuple[Any, ...],
    features: Features,
    misaligned: bool,
    packed: tuple[int, ...] | None,
) -> Geometry:
    formats: list[Any] = [layout and format_of(layout[1]) for layout in layouts]
    strides = [layout[0] if layout else (0,) * len(shape) for layout in layouts]
    for bound in (table.LOW, table.HIGH):
        if formats[bound] and not any(strides[bound]):
            formats[bound] = formats[bound]._replace(uniform=True)
    is_complex = layouts[table.PARAM][1].kind == "c"
    real_gradient = is_complex and layouts[table.GRAD][1].kind != "c"
    rounded = [formats[table.EXP_AVG], formats[table.EXP_AVG_SQ]]
    rounded += [] if formats[table.MASTER] else [formats[table.PARAM]]
    features = features._replace(
        conjugate=features.conjugate and is_complex and not real_gradient,
        stochastic=features.stochastic and any(stored.bytes == 2 for stored in rounded),
    )

    # `units` are the strides of adjacent reals: 0 for an operand that does not move.
    units = [stored.bytes if stored and not stored.uniform else 0 for stored in formats]
    if features.stochastic:  # numbered in C order, so that the noise does not depend on layout
        units, strides = [*units, 1], [*strides, dense_strides(shape, 1)]
    elif features.conjugate or real_gradient:  # only odd and even matter
        units, strides = [*units, 1], [*strides, dense_strides(shape, 2, strides[table.PARAM])]
    else:
        units, strides = [*units, 0], [*strides, (0,) * len(shape)]

    axes = [
        Axis(extent, steps) for extent, steps in zip(shape, zip(*strides, strict=True), strict=True)
    ]
    outermost = [] if packed is None else _split_rows(axes.pop(0), packed)
    if is_complex:
        parts = [0 if real_gradient and k == table.GRAD else unit for k, unit in enumerate(units)]
        axes.append(Axis(2, tuple(parts)))
    axes = _merge(axes) or [Axis(1, tuple(units))]
    size = math.prod(axis.extent for axis in axes)
    flat = size == 0 or (len(axes) == 1 and axes[0].strides == tuple(units) and not misaligned)
    strided = packed is not None or not flat
    variant = Variant(tuple(formats), features, strided, real_gradient)
    if not strided:
        return Geometry(variant, size, 0, b"")
    words = [word for axis in axes + outermost for word in (axis.extent, *axis.strides)]
    return Geometry(
        variant, size, len(axes) + bool(outermost), struct.pack(f"{len(words)}q", *words)
    )


def _split_rows(rows: Axis, packed: tuple[int, ...]) -> list[Axis]:
    """Axis 0 of a sparse job: the strides by place in the gradient, then those by row number."""
    by_place = tuple(stride * (k in packed) for k, stride in enumerate(rows.strides))
    by_number = tuple(stride * (k not in packed) for k, stride in enumerate(rows.strides))
    return [Axis(rows.extent, by_place), Axis(0, by_number)]


def _merge(axes: list[Axis]) -> list[Axis]:
    """The fewest axes that visit the same elements, innermost first."""
    merged: list[Axis] = []
    moving = [axis for axis in axes if axis.extent != 1]
    for axis in sorted(moving, key=lambda axis: abs(axis.strides[table.PARAM])):
        if merged and axis.strides == tuple(s * merged[-1].extent for s in merged[-1].strides):
            merged[-1] = Axis(merged[-1].extent * axis.extent, merged[-1].strides)
        else:
            merged.append(axis)
    if merged and merged[0].extent < SHORT_RUN:
        longest = max(range(len(merged)), key=lambda k: merged[k].extent)
        merged.insert(0, merged.pop(longest))
    return merged
