"""From the strides of a row's arrays to the axes that a kernel walks."""

import math

from .._compiler.jit import divide, jitable, least
from .._compiler.machine_code import lazily
from .._compiler.records import assign, on_stack, words_at
from .._kernels.formats import BFLOAT16, COMPLEX, KIND, UNIFORM, item_size
from .._kernels.operands import COUNT, GRAD, PARAM
from .._kernels.scalars import STRIDED
from .._kernels.table import MOST_CHUNKS, SMALLEST_CHUNK, Axis, Row, row_at
from .describe import Description

SHORT = 48  # elements. A line (a run along the innermost axis) this short shares a kernel call
BAND = 16  # lines that are taken together where the gradient is transposed
_new_axis = on_stack(Axis)


def most_axes(ndim: int) -> int:
    """The most axes that `arrange` can make for an array with `ndim` dimensions."""
    return max(ndim, 1) + 1


def most_chunks(shape: tuple[int, ...]) -> int:
    return min(-(-math.prod(shape) // SMALLEST_CHUNK), MOST_CHUNKS)


@jitable
def select_all(row: Row) -> None:
    axis, left, size = row.layout, row.ndim, 1
    while left > 0:  # this runs for each array at each step, and `range` would be slower
        size *= axis.length
        axis.start, axis.step, axis.extent, axis.indices = 0, 1, axis.length, 0
        axis, left = axis[1], left - 1
    row.size, row.compact, row.active = size, 0, 0


@jitable
def lies_like(row: Row, operand: int, found: Description) -> bool:
    """Whether an array has the row's whole shape, and the format and strides of an operand."""
    same, k = found.format == row.formats[operand] and found.ndim == row.ndim, found.ndim
    while same and k > 0:
        k -= 1
        axis, length = row.layout[k], words_at(found.shape)[k]
        same = length == axis.length
        same &= words_at(found.strides)[k] == axis.strides[operand] or length == 1
    return same


@jitable
def bind_operand(row: Row, operand: int, found: Description) -> bool:
    """Write an array into the row, if it has the shape of the part that is selected."""
    address, size, bit = found.address, item_size(found.format), 1 << operand
    shape, strides, ndim = words_at(found.shape), words_at(found.strides), found.ndim
    low, high, regular = address, address + size, address & (size - 1) == 0
    axis, left, taken = row.layout, row.ndim, 0
    while left > 0:
        extent, stride = axis.extent, 0
        if axis.step != 0:
            if taken == ndim or shape[taken] != extent:
                return False
            stride, taken = strides[taken] if extent > 1 else 0, taken + 1
        regular &= stride == axis.dense * size or axis.length == 1
        axis.strides[operand], reach = stride, stride * (extent - 1)
        low, high = low + least(reach, 0), high + reach - least(reach, 0)
        axis, left = axis[1], left - 1
    found.low, found.high = low, high
    row.addresses[operand], row.formats[operand] = address, found.format
    row.used |= bit
    row.on_host = row.on_host & ~bit | bit * found.on_host
    row.irregular = row.irregular & ~bit | bit * (not regular)
    return taken == ndim


@jitable
def same_elements(row: Row, first: int, second: int) -> bool:
    same = row.addresses[first] == row.addresses[second] and row.compact == 0
    for k in range(row.ndim):
        axis = row.layout[k]
        same &= axis.strides[first] == axis.strides[second] or axis.length == 1
    return same and row.formats[first] == row.formats[second]


@jitable
def unit_stride(row: Row, operand: int) -> int:
    """The stride of an operand whose elements are adjacent."""
    return 0 if row.formats[operand] & UNIFORM else item_size(row.formats[operand])


@jitable
def _pad(row: Row, axis: Axis) -> None:
    axis.extent, axis.indices = 1, 0
    for k in range(COUNT):
        axis.strides[k] = unit_stride(row, k)


@jitable
def arrange(row: Row) -> None:
    """Find the fewest axes that visit the selected elements, in the parameter's order."""
    for k in range(COUNT):
        row.origins[k] = row.addresses[k]
    pending = count = 0
    for depth in range(row.ndim):
        axis = row.layout[depth]
        pending |= (axis.extent != 1 or axis.indices != 0) << depth
        for k in range(COUNT):
            row.origins[k] += axis.start * axis.strides[k] * (row.compact >> k & 1 == 0)
    while pending != 0:
        best, nearest = 0, 2**63 - 1
        for depth in range(row.ndim):
            axis = row.layout[depth]
            distance = abs(axis.strides[PARAM] * axis.step) if axis.indices == 0 else 2**62
            if pending >> depth & 1 and distance < nearest:
                best, nearest = depth, distance
        pending ^= 1 << best
        axis = row.layout[best]
        if count == 0 and axis.indices != 0:  # the innermost axis is never a list of positions
            _pad(row, row.axes)
            count = 1
        new, last = row.axes[count], row.axes[count - (count > 0)]
        new.extent, new.indices = axis.extent, axis.indices
        continues = count > 0 and axis.indices == 0
        for k in range(COUNT):
            step = 1 if row.compact >> k & 1 else axis.step
            new.strides[k] = axis.strides[k] * step * (row.used >> k & 1)
            continues &= new.strides[k] == last.strides[k] * last.extent
        if continues:
            last.extent *= new.extent
        else:
            count += 1

    flat, inner = count <= 1 and row.compact == 0, row.axes
    while count < 2:
        _pad(row, row.axes[count])
        count += 1
    for k in range(COUNT):
        if row.used >> k & 1:
            aligned = row.origins[k] & (item_size(row.formats[k]) - 1) == 0
            flat &= aligned and inner.strides[k] == unit_stride(row, k)
    row.axis_count = 0 if flat else count
    row.features |= 0 if flat else STRIDED

    # Tiles are cut from the two innermost axes, so choose the second with care: the one along
    # which a transposed gradient is adjacent, or else a long one if both are short.
    second, adjacent = 1, unit_stride(row, GRAD)
    transposed = inner.strides[GRAD] != adjacent
    for depth in range(2, count):
        axis, chosen = row.axes[depth], row.axes[second]
        if transposed and chosen.strides[GRAD] == adjacent:
            break
        short = inner.extent * chosen.extent < SHORT * BAND and axis.extent > chosen.extent
        if short or (transposed and axis.strides[GRAD] == adjacent):
            second = depth
    spare = _new_axis()
    assign(spare, row.axes[1])
    assign(row.axes[1], row.axes[second])
    assign(row.axes[second], spare)
    if transposed and not flat and inner.extent <= SMALLEST_CHUNK:
        band = BAND * inner.extent
        row.chunk = band * divide(row.chunk + band - 1, band)[0]


def _arrange(address: int) -> int:
    arrange(row_at(address))
    return 0


arranger = lazily(_arrange)


@jitable
def finish_operands(row: Row) -> bool:
    """Set the chunk size of a row whose operands are bound. True if it needs `arrange` too."""
    row.active, row.axis_count = 1, 0
    multiple = divide(row.size + SMALLEST_CHUNK * MOST_CHUNKS - 1, SMALLEST_CHUNK * MOST_CHUNKS)[0]
    row.chunk = SMALLEST_CHUNK * multiple
    return row.size > 0 and row.irregular | row.compact != 0


@jitable
def takes_format(row: Row, found: Description) -> bool:
    """Whether the kernels can take this format for the row's gradient."""
    floating = 0 < found.format & KIND <= BFLOAT16
    return floating and found.format & COMPLEX <= row.formats[PARAM] & COMPLEX


@jitable
def may_fold(row: Row, operand: int) -> bool:
    """Whether two elements of the array might share memory. False means that none do."""
    for k in range(row.ndim if row.irregular >> operand & 1 else 0):
        stride, reach = abs(row.layout[k].strides[operand]), item_size(row.formats[operand])
        for other in range(row.ndim):
            axis = row.layout[other]
            if other != k and abs(axis.strides[operand]) <= stride:
                reach += abs(axis.strides[operand]) * (axis.length - 1)
        if row.layout[k].length > 1 and stride < reach:
            return True
    return False
