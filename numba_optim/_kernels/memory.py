"""Loads and stores of lanes, by address."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from .formats import Format
from .jit import Builder, Site, Type, Value, intrinsic
from .lanes import I32, Lanes, call_llvm, convert, integers, llvm_suffix, splat
from .operands import NUMBER
from .records import WORD, pointer
from .table import Addresses


class At(NamedTuple):
    """A place in arrays whose elements are adjacent."""

    addresses: Addresses
    first: int  # the element in the first lane
    inside: int  # how many of the elements that are taken at once are inside the arrays


class Machine(NamedTuple):
    """How a target wants its memory touched."""

    elements: int  # at a time
    parts: int  # lanes for each element: 2 if the parameter is complex
    masked: bool  # whether `At.inside` may be less than `elements`
    aligned: bool  # whether an access is aligned to its size, up to 16 bytes
    native_float16: bool

    @property
    def width(self) -> int:
        return self.elements * self.parts


Read = Callable[[At], Lanes]
Write = Callable[[At, Lanes, Any], None]  # the last is noise, or None


def _counting(count: int, each: int = 1) -> Value:
    return integers(k // each for k in range(count * each))


def _part(builder: Builder, at: Value, name: str, *index: int) -> Value:
    return builder.extract_value(at, [At._fields.index(name), *index])


def _stored_lanes(stored: Format, machine: Machine) -> Lanes:
    """16-bit floats ride in integers."""
    name = stored.name if stored.name in ("float32", "float64") else f"uint{8 * stored.bytes}"
    return Lanes(getattr(types, name), machine.elements * (1 + stored.complex))


class _Access:
    """Emits the instructions that reach one operand at one place."""

    def __init__(
        self, builder: Builder, at: Value, operand: int, stored: Format, machine: Machine
    ) -> None:
        self.builder, self.stored, self.machine = builder, stored, machine
        self.vector = _stored_lanes(stored, machine).llvm
        self.base, width = _part(builder, at, "addresses", operand), self.vector.count
        offset = builder.mul(_part(builder, at, "first"), WORD(stored.item_size))
        self.place = pointer(builder, builder.add(self.base, offset), self.vector)
        self.inside = _part(builder, at, "inside")
        self.alignment = min(16, stored.bytes * width) if machine.aligned else 1

    def swap_bytes(self, value: Value) -> Value:
        if not self.stored.swapped:
            return value
        size, count = self.stored.bytes, self.stored.bytes * self.vector.count
        octets = self.builder.bitcast(value, ir.VectorType(ir.IntType(8), count))
        order = integers(k ^ (size - 1) for k in range(count))
        return self.builder.bitcast(self.builder.shuffle_vector(octets, octets, order), self.vector)

    def load(self) -> Value:
        builder, vector = self.builder, self.vector
        if self.stored.uniform:
            single = builder.load(pointer(builder, self.base, vector.element))
            return splat(builder, single, vector.count)
        if not self.machine.masked:
            return self.swap_bytes(builder.load(self.place, align=self.alignment))
        inside = splat(builder, builder.trunc(self.inside, I32), vector.count)
        elements = _counting(self.machine.elements, 1 + self.stored.complex)
        name = f"llvm.masked.load.{llvm_suffix(vector)}.p0"
        arguments = self.place, I32(1), builder.icmp_signed("<", elements, inside), vector(None)
        return self.swap_bytes(call_llvm(builder, name, vector, *arguments))

    def store(self, value: Value) -> None:
        builder, value = self.builder, self.swap_bytes(value)
        if not self.machine.masked:
            builder.store(value, self.place, align=self.alignment)
            return
        # A piece for each bit of the count, since a masked store is slow before AVX-512.
        address, count = builder.ptrtoint(self.place, WORD), self.machine.elements
        while count > 0:
            width = count << self.stored.complex
            wanted = builder.icmp_unsigned("!=", builder.and_(self.inside, WORD(count)), WORD(0))
            piece = builder.shuffle_vector(value, value, _counting(width))
            with builder.if_then(wanted):
                builder.store(piece, pointer(builder, address, piece.type), align=1)
            rest = builder.shuffle_vector(value, value, integers(range(width, 2 * width)))
            size = builder.select(wanted, WORD(count * self.stored.item_size), WORD(0))
            value, address = builder.select(wanted, rest, piece), builder.add(address, size)
            count //= 2


@functools.cache
def loader(operand: int, stored: Format, dtype: Type, machine: Machine) -> Read:
    """Lanes outside the array are zero. A real beside a complex parameter fills both lanes."""
    found = _stored_lanes(stored, machine)

    def load(site: Site, at: Value) -> Value:
        value = _Access(site.builder, at, operand, stored, machine).load()
        value = convert(site.builder, value, found, Lanes(dtype, found.width))
        if found.width == machine.width:
            return value
        return site.builder.shuffle_vector(value, value, _counting(found.width, 2))

    return intrinsic(Lanes(dtype, machine.width))(load)


@functools.cache
def storer(operand: int, stored: Format, machine: Machine) -> Write:
    def store(site: Site, at: Value, value: Value, unused_noise: Value) -> None:
        value = convert(site.builder, value, site.kinds[1], _stored_lanes(stored, machine))
        _Access(site.builder, at, operand, stored, machine).store(value)

    return intrinsic(types.void)(store)


@functools.cache
def numberer(machine: Machine) -> Read:
    """It gives the low 32 bits of each lane's element number."""

    def numbers(site: Site, at: Value) -> Value:
        builder = site.builder
        base, first = _part(builder, at, "addresses", NUMBER), _part(builder, at, "first")
        number = builder.add(builder.lshr(base, WORD(2)), first)
        start = splat(builder, builder.trunc(number, I32), machine.width)
        return builder.add(start, _counting(machine.elements, machine.parts))

    return intrinsic(Lanes(types.uint32, machine.width))(numbers)
