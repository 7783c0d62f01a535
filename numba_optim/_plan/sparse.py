"""Binding a gradient for some rows of a parameter."""

from collections.abc import Callable

from numba import types

from .._gradients import SparseRows
from .._kernels.formats import COMPLEX, FLOAT32, FLOAT64, INT32, INT64, KIND, item_size
from .._kernels.jit import Site, Value, intrinsic, jitable, least
from .._kernels.lanes import Lanes
from .._kernels.operands import GRAD, PARAM
from .._kernels.records import bytes_at, clear, ints_at, pointer, words_at
from .._kernels.table import Row, row_at
from .._native import objects as py
from .._native.compiling import lazily
from .binding import bind_gradient, binding_at
from .describe import Description, describe, keep, new_description
from .geometry import SHORT
from .status import FAILED, FINE, REJECTED

SORTS_FROM = 4096  # rows; fewer stay in the cache in any order

sparse_type = py.identity("SparseRows", SparseRows)
_indices, values_name = (py.identity(name, name) for name in ("indices", "values"))


@jitable
def describe_field(owner: int, name: int, held: int, found: Description) -> int:
    """Describe an attribute, which `held` keeps alive."""
    value = keep(held, py.attribute(owner, name))
    return describe(value, found, held) if value != 0 else FAILED


@jitable
def _scratch(held: int, size: int) -> int:
    """The address of so many bytes, which last as long as `held`; or 0."""
    room = keep(held, py.new_bytearray(0, size + 16))
    return py.bytearray_start(room) if room != 0 else 0


@intrinsic(types.int64)
def _count_ones(site: Site, bits: Value) -> Value:
    return site.builder.ctpop(bits)


def _adder(lanes: Lanes) -> Callable[[int, int], None]:
    def add(site: Site, to: Value, source: Value) -> None:
        places = [pointer(site.builder, address, lanes.llvm) for address in (to, source)]
        total = site.builder.fadd(*(site.builder.load(place, align=1) for place in places))
        site.builder.store(total, places[0], align=1)

    return intrinsic(types.void)(add)


_add_double, _add_single = _adder(Lanes(types.float64, 1)), _adder(Lanes(types.float32, 1))
_add_doubles, _add_singles = _adder(Lanes(types.float64, 2)), _adder(Lanes(types.float32, 4))


@jitable
def _index_at(given: Description, k: int, length: int) -> int:
    """Negative if it is out of range."""
    address = given.address + k * words_at(given.strides)[0]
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

    A bitmap follows `places`, and then a count of the rows before each of its words.
    """
    count, words = words_at(given.shape)[0], length + 63 >> 6
    place_of, bitmap = ints_at(places), words_at(places + 4 * count + 7 & -8)
    before = ints_at(bitmap.here + 8 * words)  # type: ignore[attr-defined]
    clear(bitmap, words)
    for k in range(count):
        index = place_of[k] = _index_at(given, k, length)
        if index < 0:
            return -1
        bitmap[index >> 6] |= 1 << (index & 63)
    found = 0
    for word in range(words):
        bits, before[word] = bitmap[word], found
        while bits != 0:
            words_at(rows)[found] = 64 * word + _count_ones(~bits & bits - 1)
            bits, found = bits & bits - 1, found + 1
    for k in range(count):
        index = place_of[k]
        place_of[k] = before[index >> 6] + _count_ones(bitmap[index >> 6] & (1 << (index & 63)) - 1)
    return found


@jitable
def _sum_repeats(values: Description, width: int, places: int, sums: int, distinct: int) -> None:
    """Add up rows of `width` bytes in the order in which they came."""
    double, source = values.format & KIND == FLOAT64, values.address
    clear(bytes_at(sums), distinct * width)
    for k in range(words_at(values.shape)[0]):
        to, end = sums + ints_at(places)[k] * width, source + width
        while source + 16 <= end:
            _add_doubles(to, source) if double else _add_singles(to, source)
            to, source = to + 16, source + 16
        while source < end:
            _add_double(to, source) if double else _add_single(to, source)
            to, source = to + (4 << double), source + (4 << double)


@jitable
def _summable(row: Row, values: Description) -> bool:
    """Whether the values lie in C order, in a type that is as wide as the parameter's."""
    stride, real = item_size(values.format), values.format & ~COMPLEX
    dense = values.on_host != 0 and values.address & (stride - 1) & 7 == 0
    for k in range(values.ndim - 1, -1, -1):
        length = words_at(values.shape)[k]
        dense &= words_at(values.strides)[k] == stride or length <= 1
        stride *= length
    return dense and (real == FLOAT64 or (real == FLOAT32 and row.formats[PARAM] & KIND != FLOAT64))


def _bind_sparse(binding: int, row_address: int, given: int, held: int) -> int:
    row, indices, values = row_at(row_address), new_description(), new_description()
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
    sorts = summable and elements < SHORT and count >= SORTS_FROM
    sorts &= axis.length <= least(16 * count, 2**31)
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
        values.shape, values.address = sums, sums + 8 * row.ndim
    axis.extent, axis.indices = distinct, rows
    row.size, row.compact = distinct * elements, 1 << GRAD
    return bind_gradient(binding_at(binding), row, values)


sparse_binder = lazily(_bind_sparse)
