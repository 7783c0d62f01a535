"""Binding a gradient for a window of a parameter."""

import numpy as np
from numba import types

from .._gradients import Patch
from .._kernels.jit import jitable
from .._kernels.operands import GRAD
from .._kernels.records import on_stack
from .._kernels.table import Axis, row_at
from .._native import objects as py
from .._native.compiling import lazily
from .binding import bind_gradient, binding_at
from .describe import excuse, keep, new_description
from .sparse import describe_field, values_name
from .status import FAILED, FINE, REJECTED

patch_type, _slice_type = py.identity("Patch", Patch), py.identity("slice", slice)
_ellipsis, _int64_type = py.identity("Ellipsis", ...), py.identity("int64", np.int64)
_index, _bad_slice = py.identity("index", "index"), py.identity("bad", (TypeError, ValueError))
_new_ends = on_stack(types.int64, 3)


@jitable
def _select(axis: Axis, item: int) -> int:
    kind = py.type_of(item)
    if kind == py.int_type() or kind == _int64_type():
        position = py.index_value(item, 0)  # which saturates
        position += axis.length * (position < 0)
        axis.start, axis.step, axis.extent = position, 0, 1
        return FINE if 0 <= position < axis.length else REJECTED
    if kind != _slice_type():
        return REJECTED
    ends = _new_ends()
    start, stop, step = ends.here, ends.here + 8, ends.here + 16
    if py.unpack_slice(item, start, stop, step) != 0:
        return excuse(_bad_slice())
    axis.extent = py.clip_slice(axis.length, start, stop, ends[2])
    axis.start, axis.step = ends[0], ends[2] if axis.extent > 1 else 1
    return FINE


def _bind_patch(binding: int, row_address: int, given: int, held: int) -> int:
    row, values = row_at(row_address), new_description()
    index = keep(held, py.attribute(given, _index()))
    status = describe_field(given, values_name(), held, values) if index != 0 else FAILED
    if status != FINE:
        return status
    listed = py.type_of(index) == py.tuple_type()
    count, axis, skipped = py.length_of(index) if listed else 1, 0, False
    for k in range(count):
        item = py.tuple_item(index, k) if listed else index
        if item == _ellipsis() and not skipped and count - 1 <= row.ndim:
            axis, skipped = axis + row.ndim - (count - 1), True
            continue
        status = _select(row.layout[axis], item) if axis < row.ndim else REJECTED
        if status != FINE:
            return status
        axis += 1
    size = 1
    for k in range(row.ndim):
        size *= row.layout[k].extent
    row.size, row.compact = size, 1 << GRAD
    return bind_gradient(binding_at(binding), row, values)


patch_binder = lazily(_bind_patch)
