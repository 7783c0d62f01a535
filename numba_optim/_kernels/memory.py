"""Loads and stores of lanes, by address.

A position `at` is (addresses, strides, index, count): the operands' addresses and byte strides,
the index of the first lane, and how many lanes are inside the array.
"""

import functools
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from .jit import intrinsic
from .lanes import Lanes, call_llvm, convert, llvm_suffix, splat
from .table import ELEMENT, pointer

I1, I32, I64 = ir.IntType(1), ir.IntType(32), ir.IntType(64)


class Machine(NamedTuple):
    """How a target wants its memory touched."""

    width: int
    masked: bool  # whether `count` may be less than `width`; if not, strided access needs width 1
    aligned: bool  # whether a contiguous access is aligned to its size, up to 16 bytes
    native_float16: bool


class Format(NamedTuple):
    """How one operand is stored."""

    name: str  # float64, float32, float16 or bfloat16
    swapped: bool = False  # in the other byte order
    uniform: bool = False  # one value for all elements

    @property
    def bytes(self) -> int:
        return int(self.name[-2:]) // 8

    @property
    def dtype(self) -> Any:
        return {8: types.float64, 4: types.float32, 2: types.uint16}[self.bytes]


def _counting(kind: Any, width: int) -> Any:
    return ir.VectorType(kind, width)(list(range(width)))


class _Access:
    """Emits the instructions that reach one operand at one position."""

    def __init__(
        self, builder: Any, at: Any, operand: int, stored: Format, strided: bool, machine: Machine
    ) -> None:
        self.builder, self.stored, self.strided, self.machine = builder, stored, strided, machine
        self.vector = Lanes(stored.dtype, machine.width).llvm
        self.base = builder.extract_value(at, [0, operand])
        self.stride = builder.extract_value(at, [1, operand]) if strided else I64(stored.bytes)
        self.address = builder.add(
            self.base, builder.mul(builder.extract_value(at, 2), self.stride)
        )
        count = splat(builder, builder.trunc(builder.extract_value(at, 3), I32), machine.width)
        self.mask = builder.icmp_signed("<", _counting(I32, machine.width), count)
        aligned = machine.aligned and not strided
        self.alignment = min(16, stored.bytes * machine.width) if aligned else 1

    def swap_bytes(self, value: Any) -> Any:
        if not self.stored.swapped:
            return value
        size, count = self.stored.bytes, self.stored.bytes * self.machine.width
        octets = self.builder.bitcast(value, ir.VectorType(ir.IntType(8), count))
        order = ir.VectorType(I32, count)([k ^ (size - 1) for k in range(count)])
        return self.builder.bitcast(self.builder.shuffle_vector(octets, octets, order), self.vector)

    def masked(self, value: Any = None) -> Any:
        """Load, or store `value`: in one piece where the lanes are adjacent, else one by one."""
        builder, width = self.builder, self.machine.width

        def transfer(verb: str, place: Any, spelling: str) -> Any:
            name = f"llvm.masked.{verb}.{llvm_suffix(self.vector)}.{spelling}"
            if value is None:
                zero = self.vector(None)
                return call_llvm(builder, name, self.vector, place, I32(1), self.mask, zero)
            return call_llvm(builder, name, ir.VoidType(), value, place, I32(1), self.mask)

        def adjacent() -> Any:
            verb = "load" if value is None else "store"
            return transfer(verb, pointer(self.builder, self.address, self.vector), "p0")

        def apart() -> Any:
            offsets = builder.mul(splat(builder, self.stride, width), _counting(I64, width))
            addresses = builder.add(splat(builder, self.address, width), offsets)
            places = builder.inttoptr(addresses, ir.VectorType(I1.as_pointer(), width))
            return transfer("gather" if value is None else "scatter", places, f"v{width}p0")

        if not self.strided:
            return adjacent()
        results = []
        with builder.if_else(
            builder.icmp_signed("==", self.stride, I64(self.stored.bytes))
        ) as arms:
            for arm, emit in zip(arms, (adjacent, apart), strict=True):
                with arm:
                    results.append((emit(), builder.block))
        if value is not None:
            return None
        merged = builder.phi(self.vector)
        for result in results:
            merged.add_incoming(*result)
        return merged

    def load(self) -> Any:
        if self.stored.uniform:
            single = self.builder.load(pointer(self.builder, self.base, self.vector.element))
            return splat(self.builder, single, self.machine.width)
        if self.machine.masked:
            return self.swap_bytes(self.masked())
        place = pointer(self.builder, self.address, self.vector)
        return self.swap_bytes(self.builder.load(place, align=self.alignment))

    def store(self, value: Any) -> None:
        value = self.swap_bytes(value)
        if self.machine.masked:
            self.masked(value)
        else:
            self.builder.store(
                value, pointer(self.builder, self.address, self.vector), align=self.alignment
            )


@functools.cache
def loader(operand: int, stored: Format, dtype: Any, strided: bool, machine: Machine) -> Any:
    """Make `load(at)`, which gives lanes of `dtype`. Lanes outside the array are zero."""
    result = Lanes(dtype, machine.width)

    @intrinsic
    def load(typing: Any, at: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            value = _Access(builder, args[0], operand, stored, strided, machine).load()
            return convert(builder, value, Lanes(stored.dtype, machine.width), result)

        return result(at), emit

    return load


@functools.cache
def storer(operand: int, stored: Format, strided: bool, machine: Machine) -> Any:
    """Make `store(at, lanes, noise)`, which has no use for the noise."""

    @intrinsic
    def store(typing: Any, at: Any, value: Any, noise: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            converted = convert(builder, args[1], value, Lanes(stored.dtype, machine.width))
            _Access(builder, args[0], operand, stored, strided, machine).store(converted)

        return types.void(at, value, noise), emit

    return store


@functools.cache
def numberer(strided: bool, width: int) -> Any:
    """Make `number(at)`, which gives the low 32 bits of each lane's element number."""

    @intrinsic
    def number(typing: Any, at: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            base, stride, index = (
                splat(builder, builder.trunc(builder.extract_value(args[0], path), I32), width)
                for path in ([0, ELEMENT], [1, ELEMENT], 2)
            )
            indices = builder.add(index, _counting(I32, width))
            return builder.add(base, builder.mul(indices, stride) if strided else indices)

        return Lanes(types.uint32, width)(at), emit

    return number
