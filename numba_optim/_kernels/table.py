"""The table that describes a step to the kernels.

It is one block of records, which lasts from step to step. The host writes the `Table`, the
groups, the rows and their axes. The kernels write the rest, so a GPU's copy of the first part
stays as it was sent.
"""

from ctypes import c_double, c_float, c_int64, c_uint8
from typing import Annotated, Self

from llvmlite import ir
from numba import types

from .jit import Builder, Context, Signature, Type, Value, divide, intrinsic, jitable
from .operands import COUNT
from .records import WORD, Record, accessor, place_of, record, words_at
from .scalars import Group, Scalars

# What the read-only pass before the update looks for.
NOTHING, FINITENESS, NORM, GROUP_NORMS = range(4)
# Chunks are the units of threading and of the partial sums. They depend on the arrays alone, so
# no result depends on the number of threads.
SMALLEST_CHUNK, MOST_CHUNKS = 4096, 2048
FORMAT_WORDS = -(-COUNT // 8)

ByOperand = Annotated[list[int], c_int64 * COUNT]


@record
class Axis(Record):
    """One axis of a row's arrays, and the part of it that this step updates."""

    length: int
    dense: int  # its stride, in elements, if the arrays lie in one piece and in one order
    start: int
    step: int  # 0 if one position is picked, so that the gradient lacks this axis
    extent: int
    indices: int  # the address of `extent` positions, which stand in for `start` and `step`
    strides: ByOperand  # in bytes


@record
class Sum(Record):
    squares: float


@record
class Work(Record):
    """What the kernels find out about a row."""

    squares: float
    step: int
    shared: Self  # whose scalars serve this row: neighbours mostly have the same
    wide: Annotated[Scalars, c_double * len(Scalars._fields)]
    narrow: Annotated[Scalars, c_float * len(Scalars._fields)]


@record
class Row(Record):
    """The update of one parameter. The integers that name operands have a bit for each."""

    formats: Annotated[list[int], c_uint8 * (8 * FORMAT_WORDS)]  # these two choose the kernel
    features: int
    active: int  # whether it has a gradient
    size: int  # the elements to update
    chunk: int
    on_host: int  # the operands that are not in a GPU's memory
    compact: int  # those that hold only the part that this step updates
    group: Group
    group_number: int
    work: Work
    kernels: int  # for the target's use
    partials: Sum  # one for each chunk
    key: int  # of stochastic rounding
    used: int
    stored: int
    irregular: int  # the operands that do not follow `Axis.dense`
    ndim: int
    layout: Axis  # the arrays' own axes
    axis_count: int  # 0 if the row is flat: its operands can be run through as they lie
    axes: Axis  # else the axes to walk, innermost first, from `origins`
    addresses: ByOperand
    origins: ByOperand


@record
class Verdict(Record):
    skipped: int
    norm: float
    grad_scale: float


@record
class Table(Record):
    # Changes whenever the table is bound or edited. A signal handler can do that in the middle
    # of a step, which then finds its ticket stale and starts again.
    ticket: int
    row_count: int
    rows: Row
    group_count: int
    groups: Group
    totals: Sum  # one for each group
    verdict: Verdict
    counts: int  # the address of the step counts, the optimizer's first; or 0, to use `step`
    step: int
    elements: int
    measure: int
    grad_scale: float
    found_inf: int
    # Those two may be one-element arrays on a GPU, which the host cannot read without a wait.
    scale_address: int
    scale_size: int  # 0 if there is none
    found_address: int
    found_bits: int  # those of its bits that can make it true
    decide: int  # for the target's use


table_at, row_at, axis_at = accessor(Table), accessor(Row), accessor(Axis)
Addresses = tuple[int, ...]


@intrinsic
def narrow(scalars: Type) -> tuple[Signature, object]:
    """`Scalars` in float32."""
    result = types.NamedUniTuple(types.float32, scalars.count, Scalars)

    def emit(context: Context, builder: Builder, _: Signature, args: list[Value]) -> Value:
        wide = (builder.extract_value(args[0], k) for k in range(scalars.count))
        return context.make_tuple(
            builder, result, [builder.fptrunc(x, ir.FloatType()) for x in wide]
        )

    return result(scalars), emit


@intrinsic
def all_of(by_operand: Type) -> tuple[Signature, object]:
    """Load a value for each operand. Those that a kernel does not use cost nothing."""
    result = types.UniTuple(types.int64, COUNT)

    def emit(context: Context, builder: Builder, _: Signature, args: list[Value]) -> Value:
        return builder.load(place_of(context, builder, args[0], WORD(0), result))

    return result(by_operand), emit


@intrinsic
def moved(
    addresses: Type, strides: Type, compact: Type, place: Type, position: Type
) -> tuple[Signature, object]:
    """Go along an axis: to `place` in the compact operands, and to `position` in the others."""

    def emit(context: Context, builder: Builder, _: Signature, args: list[Value]) -> Value:
        def move(k: int) -> Value:
            is_compact = builder.icmp_signed("!=", builder.and_(args[2], WORD(1 << k)), WORD(0))
            distance = builder.select(is_compact, args[3], args[4])
            offset = builder.mul(builder.extract_value(args[1], k), distance)
            return builder.add(builder.extract_value(args[0], k), offset)

        return context.make_tuple(builder, addresses, [move(k) for k in range(COUNT)])

    return addresses(addresses, strides, *[types.int64] * 3), emit


@jitable
def locate(row: Row, index: int) -> Addresses:
    """The addresses of an element of a row that is not flat."""
    addresses: Addresses = all_of(row.origins)
    for depth in range(row.axis_count):
        axis = row.axes[depth]
        index, place = divide(index, axis.extent)
        position = words_at(axis.indices)[place] if axis.indices != 0 else place
        addresses = moved(addresses, all_of(axis.strides), row.compact, place, position)
    return addresses
