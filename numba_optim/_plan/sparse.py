"""Binding a gradient for some rows of a parameter."""

from numba import types

from .._gradients import SparseRows
from .._kernels.formats import COMPLEX, FLOAT32, FLOAT64, INT32, INT64, KIND, item_size
from .._kernels.jit import Signature, Type, intrinsic, jitable
from .._kernels.operands import GRAD, PARAM
from .._kernels.records import doubles_at, ints_at, singles_at, words_at
from .._kernels.table import Row, row_at
from .._native import objects as py
from .._native.compiling import lazily
from .binding import Binding, bind_gradient, binding_at
from .describe import FAILED, FINE, REJECTED, Description, describe, new_description, word_at
from .geometry import SHORT, select_all

NEGATIVE_ZERO, NEGATIVE_ZEROS = -(2**63), -(2**63) + 2**31  # a word of float64, and of float32
SORTS_FROM = 4096  # rows; fewer stay in the cache in any order

sparse_type = py.identity("SparseRows", SparseRows)
_indices, values_name = (py.identity(name, name) for name in ("indices", "values"))


@jitable
def field(owner: int, name: int, held: int) -> int:
    """An attribute, which `held` keeps alive; or 0."""
    value = py.attribute(owner, name)
    kept = value != 0 and py.append(held, value) == 0
    py.release(value)
    return value if kept else 0


@jitable
def describe_field(owner: int, name: int, held: int, found: Description) -> int:
    value = field(owner, name, held)
    return describe(value, found) if value != 0 else FAILED


@jitable
def _scratch(held: int, size: int) -> int:
    """The address of so many bytes, which last as long as `held`; or 0."""
    room = py.new_bytearray(0, size + 16)
    start = py.bytearray_start(room) if room != 0 and py.append(held, room) == 0 else 0
    py.release(room)
    return start


@intrinsic
def _count_ones(bits: Type) -> tuple[Signature, object]:
    return types.int64(types.int64), lambda context, builder, _, args: builder.ctpop(args[0])


@jitable
def _index_at(given: Description, k: int, length: int) -> int:
    """Negative if it is out of range."""
    address = given.address + k * given.strides.value * given.unit
    index = words_at(address)[0] if given.format == INT64 else ints_at(address)[0]
    return -1 if index >= length else index + length * (index < 0)


@jitable
def _find_distinct(given: Description, length: int, rows: int, places: int, bits: int) -> int:
    """List each row once, and each index's place in that list. Gives the count, or -1.

    A hash table of 2^bits entries follows `places`.
    """
    count = words_at(given.shape)[0]
    distinct, place_of, table = words_at(rows), ints_at(places), ints_at(places + 4 * count)
    for entry in range(1 << bits):
        table[entry] = -1
    found, last = 0, (1 << bits) - 1
    for k in range(count):
        index = _index_at(given, k, length)
        if index < 0:
            return -1
        entry = (index if length <= last + 1 else index * 0x1E37_79B9_7F4A_7C15 >> 64 - bits) & last
        while table[entry] >= 0 and distinct[table[entry]] != index:
            entry = entry + 1 & last
        if table[entry] < 0:
            table[entry], distinct[found] = found, index
            found += 1
        place_of[k] = table[entry]
    return found


@jitable
def _sort_distinct(given: Description, length: int, rows: int, places: int) -> int:
    """As `_find_distinct`, in ascending order, which suits memory when the rows lie close together.

    A bitmap follows `places`, with a count of the rows before each of its words.
    """
    count, words = words_at(given.shape)[0], length + 63 >> 6
    bitmap = words_at(places + 4 * count + 7 & -8)
    for word in range(words):
        bitmap[2 * word] = 0
    for k in range(count):
        index = _index_at(given, k, length)
        if index < 0:
            return -1
        bitmap[2 * (index >> 6)] |= 1 << (index & 63)
    found = 0
    for word in range(words):
        bits, bitmap[2 * word + 1] = bitmap[2 * word], found
        while bits != 0:
            words_at(rows)[found] = 64 * word + _count_ones(~bits & bits - 1)
            bits, found = bits & bits - 1, found + 1
    for k in range(count):
        index = _index_at(given, k, length)
        earlier = bitmap[2 * (index >> 6)] & (1 << (index & 63)) - 1
        ints_at(places)[k] = bitmap[2 * (index >> 6) + 1] + _count_ones(earlier)
    return found


@jitable
def _sum_repeats(values: Description, width: int, places: int, sums: int, distinct: int) -> None:
    """Add up rows of `width` bytes in the order in which they came."""
    double = values.format & KIND == FLOAT64
    for word in range(distinct * width + 7 >> 3):  # -0.0, to which any number adds up to itself
        words_at(sums)[word] = NEGATIVE_ZERO if double else NEGATIVE_ZEROS
    for k in range(values.shape.value):
        to, source = sums + ints_at(places)[k] * width, values.address + k * width
        for j in range(width >> 3 if double else 0):
            doubles_at(to)[j] += doubles_at(source)[j]
        for j in range(0 if double else width >> 2):
            singles_at(to)[j] += singles_at(source)[j]


@jitable
def _summable(row: Row, values: Description) -> bool:
    """Whether the values lie in C order, in a type that is as wide as the parameter's."""
    stride, real = item_size(values.format), values.format & ~COMPLEX
    dense = values.on_host != 0 and values.address & (stride - 1) & 7 == 0
    for k in range(values.ndim - 1, -1, -1):
        length = words_at(values.shape)[k]
        dense &= words_at(values.strides)[k] * values.unit == stride or length <= 1
        stride *= length
    return dense and (real == FLOAT64 or (real == FLOAT32 and row.formats[PARAM] & KIND != FLOAT64))


@jitable
def _bind_rows(binding: Binding, row: Row, given: int, held: int) -> int:
    indices, values = new_description(), new_description()
    status = describe_field(given, _indices(), held, indices)
    status = describe_field(given, values_name(), held, values) if status == FINE else status
    if status != FINE:
        return status
    integers = indices.format == INT64 or indices.format == INT32
    if not (integers and indices.ndim == 1 and indices.on_host and 0 < row.ndim == values.ndim):
        return REJECTED
    count, bits, axis = words_at(indices.shape)[0], 4, row.layout
    if count != words_at(values.shape)[0] or count >= 2**31:
        return REJECTED
    while 1 << bits < 2 * count:
        bits += 1
    rows = _scratch(held, 12 * count + (4 << bits))
    if rows == 0:
        return FAILED
    elements = 1
    for k in range(1, row.ndim):
        elements *= words_at(values.shape)[k]
    summable = elements == 0 or _summable(row, values)
    sorts = summable and elements < SHORT and count >= SORTS_FROM and axis.length <= 16 * count
    if sorts:
        distinct = _sort_distinct(indices, axis.length, rows, rows + 8 * count)
    else:
        distinct = _find_distinct(indices, axis.length, rows, rows + 8 * count, bits)
    if distinct < 0 or (distinct < count and not summable):
        return REJECTED
    if sorts or distinct < count:
        width = elements * item_size(values.format)
        sums = _scratch(held, distinct * width + 8 * row.ndim)
        if sums == 0:
            return FAILED
        _sum_repeats(values, width, rows + 8 * count, sums + 8 * row.ndim, distinct)
        for k in range(row.ndim):
            words_at(sums)[k] = words_at(values.shape)[k] if k else distinct
        values.shape, values.address = word_at(sums), sums + 8 * row.ndim
    axis.extent, axis.indices = distinct, rows
    row.size, row.compact = distinct * elements, 1 << GRAD
    return bind_gradient(binding, row, values)


def _bind_sparse(binding_address: int, row_address: int, given: int, held: int) -> int:
    row = row_at(row_address)
    select_all(row)
    return _bind_rows(binding_at(binding_address), row, given, held)


sparse_binder = lazily(_bind_sparse)
