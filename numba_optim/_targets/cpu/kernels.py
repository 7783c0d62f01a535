"""The CPU's loops over adjacent elements, and the directory in which a step finds them."""

import ctypes
import functools
from collections.abc import Callable
from typing import Annotated

from llvmlite import ir
from numba import float64, types

from ..._kernels.element import make_measure, make_turn, make_update
from ..._kernels.jit import Site, Value, intrinsic, jitable
from ..._kernels.lanes import I32, Lanes, call_llvm, lane_sum
from ..._kernels.memory import At, Machine
from ..._kernels.operands import NUMBER, PACKED
from ..._kernels.records import BYTE, WORD, Record, accessor, doubles_at, pointer, record, words_at
from ..._kernels.scalars import STRIDED
from ..._kernels.table import (
    FORMAT_WORDS,
    GROUP_NORMS,
    NORM,
    NOTHING,
    Addresses,
    Row,
    all_of,
    row_at,
    table_at,
)
from ..._kernels.variant import Variant
from ..._native.compiling import c_function, has_float16, immortal, symbol

VECTOR_BITS = 512  # LLVM splits it where registers are narrower, which unrolls the loop
# Prefetching gains about 15% on arrays that come from main memory, and loses as much in a cache.
PREFETCH_BYTES, PREFETCH_FROM = 1536, 2**21
LINE = 64  # bytes, in the cache
KEY_WORDS = FORMAT_WORDS + 1  # a row starts with its formats and its features

# (table, row, the operands' addresses, start, stop, the address of a partial sum)
Kernel = Callable[[int, int, int, int, int, int], int]


def machine_for(variant: Variant) -> Machine:
    parts, half = variant.parts, has_float16()
    # Packing is a long chain of operations that wait for each other, so more run side by side.
    bits = 2 * VECTOR_BITS if variant.formats[PACKED] else VECTOR_BITS
    elements = bits // variant.real.bitwidth // parts
    return Machine(elements, parts, masked=True, aligned=False, native_float16=half)


def _emit_prefetch(site: Site, address: Value) -> None:
    place = pointer(site.builder, address, BYTE)
    hints = map(I32, (0, 3, 1))  # for reading, into every level, data
    call_llvm(site.builder, "llvm.prefetch.p0", ir.VoidType(), place, *hints)


prefetch = intrinsic(types.void)(_emit_prefetch)


def _make_prefetch(variant: Variant, width: int) -> Callable[[Addresses, int], None]:
    """Make `look_ahead(addresses, index)`, which asks for the cache lines a little further on."""

    def emit(site: Site, addresses: Value, index: Value) -> None:
        builder = site.builder
        for operand, stored in enumerate(variant.formats):
            if stored and not stored.uniform and operand != NUMBER:
                offset = builder.mul(index, WORD(stored.item_size))
                place = builder.add(builder.extract_value(addresses, operand), offset)
                for line in range(0, width * stored.item_size, LINE):
                    _emit_prefetch(site, builder.add(place, WORD(PREFETCH_BYTES + line)))

    return intrinsic(types.void)(emit)  # type: ignore[no-any-return]


def update_source(variant: Variant) -> Kernel:
    machine = machine_for(variant)
    update, turn_of = make_update(variant, machine), make_turn(variant)
    width, look_ahead = machine.elements, _make_prefetch(variant, machine.elements)

    def update_range(table: int, row: int, operands: int, index: int, stop: int, _: int) -> int:
        turn, addresses = turn_of(table_at(table), row_at(row)), all_of(words_at(operands))
        large, flushing = table_at(table).elements >= PREFETCH_FROM, False
        while index + width <= stop:
            if large:
                look_ahead(addresses, index)
            flushing = update(At(addresses, index, width), turn, flushing)
            index += width
        if index < stop:
            update(At(addresses, index, stop - index), turn, True)
        return 0

    return update_range


def measure_source(variant: Variant, norm: bool) -> Kernel:
    machine = machine_for(variant)
    measure, width = make_measure(variant, machine, norm), machine.elements
    no_squares = intrinsic(Lanes(float64, machine.width))(lambda site: site.result.llvm(None))

    def measure_range(table: int, row: int, operands: int, index: int, stop: int, to: int) -> int:
        unscale, addresses = 1.0 / table_at(table).grad_scale, all_of(words_at(operands))
        squares = no_squares()
        while index + width <= stop:
            squares = squares + measure(At(addresses, index, width), unscale)
            index += width
        if index < stop:
            squares = squares + measure(At(addresses, index, stop - index), unscale)
        doubles_at(to)[0] += lane_sum(squares)
        return 0

    return measure_range


@functools.cache
def _compiled(source: Callable[..., Kernel], *settings: object) -> int:
    return c_function(source(*settings), settings)


@record
class Entry(Record):
    """The kernels for rows that start with `key`."""

    key: Annotated[list[int], ctypes.c_int64 * KEY_WORDS]
    # By `Table.measure`, with the update in the place of NOTHING. 0 until one is needed.
    functions: Annotated[list[int], ctypes.c_int64 * (GROUP_NORMS + 1)]
    following: int


entry_at = accessor(Entry)
_entries: dict[bytes, Entry] = {}
_newest = immortal(ctypes.c_int64(0))
_first_entry = symbol("kernels", ctypes.addressof(_newest), read=True)


def provide(row: Row, measure: int) -> None:
    """Compile what `link` has missed. The caller holds the compiler's lock."""
    key, variant = ctypes.string_at(row.here, 8 * KEY_WORDS), Variant.of_row(row)
    entry = _entries.setdefault(key, Entry.from_buffer_copy(key.ljust(ctypes.sizeof(Entry), b"\0")))
    # The tiles make a strided row's elements adjacent, but not their numbers.
    adjacent = variant._replace(features=variant.features & ~STRIDED)
    updated, measured = variant if variant.formats[NUMBER] else adjacent, adjacent.for_measuring()
    entry.functions[NOTHING] = _compiled(update_source, updated)
    if measure != NOTHING:
        entry.functions[measure] = _compiled(measure_source, measured, measure >= NORM)
    if entry.following == 0:  # it is not yet listed
        entry.following, _newest.value = _newest.value or -1, immortal(entry).here


@intrinsic(types.boolean)
def _same_key(site: Site, first: Value, second: Value) -> Value:
    key = ir.IntType(64 * KEY_WORDS).as_pointer()
    keys = (site.builder.load(site.builder.bitcast(each, key), align=8) for each in (first, second))
    return site.builder.icmp_unsigned("==", *keys)


@jitable
def link(row: Row, measure: int) -> bool:
    """Point the row to its kernels, if they have been compiled."""
    if row.kernels == 0 or not _same_key(entry_at(row.kernels), row):
        address = _first_entry()
        while address > 0 and not _same_key(entry_at(address), row):
            address = entry_at(address).following
        if address <= 0:
            return False
        row.kernels = address
    return entry_at(row.kernels).functions[measure] != 0
