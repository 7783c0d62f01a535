"""The table that describes one step to the kernels.

It is one block of memory: a header, a record for each group, a row for each parameter, the
axes of the strided rows, and room for partial sums. Offsets count from the table's start, so
it can be copied to a device as it is.
"""

import struct
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types

from .jit import intrinsic, jitable
from .scalars import Hyper, Scalars

# The arrays that a row may name. ELEMENT is no memory: its "address" is the element's number.
OPERANDS = 13
(
    PARAM, GRAD, EXP_AVG, EXP_AVG_SQ, MAX_EXP_AVG_SQ, MASTER, LOW, HIGH,
    PARAM_OUT, EXP_AVG_OUT, EXP_AVG_SQ_OUT, HALF_OUT, ELEMENT,
) = range(OPERANDS)  # fmt: skip

# What the read-only pass before the update looks for.
NOTHING, FINITENESS, NORM, GROUP_NORMS = range(4)


class Record(NamedTuple):
    """One layout, for NumPy, for `struct` and for compiled code."""

    dtype: np.dtype[Any]
    pack: Any
    at: Any  # jitable: address -> record


def pointer(builder: Any, address: Any, pointee: Any) -> Any:
    """Emit a pointer to main memory, which on a GPU is faster than a pointer to any memory."""
    has_spaces = builder.module.triple.startswith(("amdgcn", "nvptx"))
    return builder.inttoptr(address, pointee.as_pointer(1 if has_spaces else 0))


def record(integers: str, floats: str = "", spare_words: int = 0) -> Record:
    """Define a record of named int64 fields, named float64 fields, then unnamed words."""
    fields: list[Any] = [(name, "i8") for name in integers.split()]
    fields += [(name, "f8") for name in floats.split()]
    fields += [("spare", "i8", (spare_words,))] if spare_words else []
    dtype = np.dtype(fields, align=True)
    kind = numba.from_dtype(dtype)

    @intrinsic
    def at(typing: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            generic = context.get_value_type(kind)
            place = pointer(builder, args[0], generic.pointee)
            return place if place.type == generic else builder.addrspacecast(place, generic)

        return kind(types.int64), emit

    layout = f"={len(integers.split())}q{len(floats.split())}d{8 * spare_words}x"
    return Record(dtype, struct.Struct(layout).pack, at)


HEADER = record(
    # counts: the address of the step counts, the optimizer's first; 0 if the rows bring theirs.
    "rows rows_offset partials_offset elements groups counts measure measured skipped",
    "grad_scale norm",
)
GROUP = record("", " ".join((*Hyper._fields, "squares")))
ROW = record(
    " ".join(f"address{operand}" for operand in range(OPERANDS))
    # A row's elements are cut into chunks: the units of threading and of the partial sums.
    + " size first_element chunk first_chunk group slot step key axes axes_offset indices"
    + " update measure scalars",
    "squares",
    spare_words=len(Scalars._fields) * 3 // 2,  # a float64 copy, then a float32 copy
)
HEADER_BYTES, GROUP_BYTES, ROW_BYTES = (r.dtype.itemsize for r in (HEADER, GROUP, ROW))
SPARE_OFFSET = ROW_BYTES - ROW.dtype["spare"].itemsize
AXIS_BYTES = 8 * (1 + OPERANDS)  # an extent, then each operand's stride
header_at, group_at, row_at = HEADER.at, GROUP.at, ROW.at


def reader(kind: Any, offset: int = 0) -> Any:
    """Make a jitable function that reads a number or a uniform tuple from an address."""

    @intrinsic
    def read(typing: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            start = builder.add(args[0], ir.IntType(64)(offset))
            return builder.load(pointer(builder, start, context.get_value_type(kind)))

        return kind(types.int64), emit

    return read


@intrinsic
def write(typing: Any, address: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], pointer(builder, args[0], args[1].type))

    return types.void(types.int64, types.unliteral(value)), emit


@intrinsic
def narrow(typing: Any, scalars: Any) -> Any:
    """`Scalars` in float32."""
    result = types.NamedUniTuple(types.float32, scalars.count, Scalars)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide = (builder.extract_value(args[0], k) for k in range(scalars.count))
        return context.make_tuple(
            builder, result, [builder.fptrunc(x, ir.FloatType()) for x in wide]
        )

    return result(scalars), emit


NARROW_OFFSET = 8 * len(Scalars._fields)
read_int = reader(types.int64)
read_float = reader(types.float64)
read_operands = reader(types.UniTuple(types.int64, OPERANDS))
read_hyper = reader(types.NamedUniTuple(types.float64, len(Hyper._fields), Hyper))
read_scalars = {
    real: reader(types.NamedUniTuple(real, len(Scalars._fields), Scalars), offset)
    for real, offset in ((types.float64, 0), (types.float32, NARROW_OFFSET))
}


@intrinsic
def divide(typing: Any, dividend: Any, divisor: Any) -> Any:
    """`divmod` without Python's handling of signs and zero."""
    result = types.UniTuple(types.int64, 2)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_tuple(builder, result, [builder.udiv(*args), builder.urem(*args)])

    return result(types.int64, types.int64), emit


@intrinsic
def advance(typing: Any, addresses: Any, strides: Any, distance: Any) -> Any:
    """addresses + strides·distance, for every operand."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        moved = [
            builder.add(
                builder.extract_value(args[0], k),
                builder.mul(builder.extract_value(args[1], k), args[2]),
            )
            for k in range(OPERANDS)
        ]
        return context.make_tuple(builder, addresses, moved)

    return addresses(addresses, strides, types.int64), emit


@jitable
def locate(table: int, row_address: int, index: int) -> tuple[Any, Any, int]:
    """Find an element of a strided row: its addresses, the strides on, and how far those hold."""
    row = row_at(row_address)
    addresses = read_operands(row_address)
    axis = table + row.axes_offset
    strides = read_operands(axis + 8)
    run = read_int(axis)
    position = 0
    for depth in range(row.axes):
        index, position = divide(index, read_int(axis))
        if depth == 0:
            run -= position
        addresses = advance(addresses, read_operands(axis + 8), position)
        axis += AXIS_BYTES
    if row.indices != 0:
        # Sparse rows: one more set of strides, for the operands that are reached by row number.
        number = read_int(row.indices + 8 * position)
        addresses = advance(addresses, read_operands(axis + 8), number)
    return addresses, strides, run
