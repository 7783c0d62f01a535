"""`Lanes`: a SIMD value that jitable code can use like a number.

With explicit lanes one source becomes AVX on a CPU and 128-bit accesses on a GPU, whatever the
auto-vectoriser would make of its many pointers. A plain number that meets lanes takes their
type, so a Python literal never turns float32 arithmetic into float64.
"""

import operator
from typing import TYPE_CHECKING, Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from .jit import Builder, Context, Signature, Type, Value, intrinsic


class Lanes(types.Type):
    """`width` floats, unsigned integers or booleans."""

    def __init__(self, dtype: Type, width: int) -> None:
        self.dtype = dtype
        self.width = width
        super().__init__(f"Lanes_{dtype}_{width}")

    if TYPE_CHECKING:  # `_define` gives these to compiled code

        def __add__(self, other: "Lanes | float") -> "Lanes": ...

        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __xor__ = __rshift__ = __add__

    @property
    def llvm(self) -> Any:
        if self.dtype == types.boolean:
            element = ir.IntType(1)
        elif isinstance(self.dtype, types.Integer):
            element = ir.IntType(self.dtype.bitwidth)
        else:
            element = ir.FloatType() if self.dtype == types.float32 else ir.DoubleType()
        return ir.VectorType(element, self.width)


@extending.register_model(Lanes)
class LanesModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, lanes.llvm)


def splat(builder: Builder, value: Value, width: int) -> Any:
    """Emit `width` copies of an LLVM scalar."""
    empty = ir.VectorType(value.type, width)(ir.Undefined)
    first = builder.insert_element(empty, value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(ir.IntType(32), width)(None))


def call_llvm(builder: Builder, name: str, result: Any, *args: Any) -> Any:
    """Emit a call to a function that is known by name."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def llvm_suffix(vector: Any) -> str:
    """How LLVM spells a vector type in the name of an intrinsic."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


def convert(builder: Builder, value: Value, source: Type, target: Lanes) -> Any:
    """Emit a conversion between lanes of the same kind."""
    if source == target:
        return value
    widens = source.dtype.bitwidth < target.dtype.bitwidth
    if isinstance(target.dtype, types.Integer):
        return (builder.zext if widens else builder.trunc)(value, target.llvm)
    return (builder.fpext if widens else builder.fptrunc)(value, target.llvm)


def _as_lanes(context: Context, builder: Builder, value: Value, source: Type, target: Lanes) -> Any:
    if isinstance(source, Lanes):
        return convert(builder, value, source, target)
    return splat(builder, context.cast(builder, value, source, target.dtype), target.width)


def _common(*operands: Any) -> Lanes | None:
    found = {operand for operand in operands if isinstance(operand, Lanes)}
    return found.pop() if len(found) == 1 else None


def _define(function: Any, on_floats: str = "", on_integers: str = "", test: str = "") -> None:
    """Teach Numba a binary operator: an LLVM instruction for each kind, or a comparison."""

    def result_type(left: Any, right: Any) -> Lanes | None:
        lanes = _common(left, right)
        return Lanes(types.boolean, lanes.width) if lanes and test else lanes

    def lower(context: Context, builder: Builder, signature: Signature, args: list[Value]) -> Value:
        lanes: Any = _common(*signature.args)
        pairs = zip(args, signature.args, strict=True)
        left, right = (_as_lanes(context, builder, *pair, lanes) for pair in pairs)
        floats = isinstance(lanes.dtype, types.Float)
        if test:
            return (builder.fcmp_ordered if floats else builder.icmp_unsigned)(test, left, right)
        return getattr(builder, on_floats if floats else on_integers)(left, right)

    extending.type_callable(function)(lambda context: result_type)
    for operands in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
        extending.lower_builtin(function, *operands)(lower)


_define(operator.add, "fadd", "add")
_define(operator.sub, "fsub", "sub")
_define(operator.mul, "fmul", "mul")
_define(operator.truediv, "fdiv")
_define(operator.and_, on_integers="and_")
_define(operator.or_, on_integers="or_")
_define(operator.xor, on_integers="xor")
_define(operator.lshift, on_integers="shl")
_define(operator.rshift, on_integers="lshr")
_define(operator.eq, test="==")
_define(operator.lt, test="<")
_define(operator.gt, test=">")


@intrinsic
def where(condition: Type, if_true: Type, if_false: Type) -> tuple[Signature, object]:
    """Choose lane by lane, or for all lanes with a plain boolean."""
    lanes: Any = _common(if_true, if_false)

    def emit(context: Context, builder: Builder, signature: Signature, args: list[Value]) -> Value:
        choices = zip(args[1:], signature.args[1:], strict=True)
        return builder.select(args[0], *(_as_lanes(context, builder, *c, lanes) for c in choices))

    return lanes(condition, if_true, if_false), emit


@intrinsic
def like(lanes: Type, number: Type) -> tuple[Signature, object]:
    """A number in every lane, with the type of `lanes`."""

    def emit(context: Context, builder: Builder, signature: Signature, args: list[Value]) -> Value:
        return _as_lanes(context, builder, args[1], number, lanes)

    return lanes(lanes, number), emit


@intrinsic
def sqrt(x: Type) -> tuple[Signature, object]:
    def emit(context: Context, builder: Builder, signature: Signature, args: list[Value]) -> Value:
        return call_llvm(builder, f"llvm.sqrt.{llvm_suffix(x.llvm)}", x.llvm, *args)

    return x(x), emit


@intrinsic
def magnitude(x: Type) -> tuple[Signature, object]:
    """`abs`, by clearing the sign bit: NVIDIA's compiler rejects `llvm.fabs` on vectors."""

    def emit(context: Context, builder: Builder, signature: Signature, args: list[Value]) -> Value:
        bits = ir.VectorType(ir.IntType(x.dtype.bitwidth), x.width)
        mask = bits([2 ** (x.dtype.bitwidth - 1) - 1] * x.width)
        return builder.bitcast(builder.and_(builder.bitcast(args[0], bits), mask), x.llvm)

    return x(x), emit


@intrinsic
def cast(x: Type, dtype: Type) -> tuple[Signature, object]:
    """Convert lanes to another precision."""
    result = Lanes(dtype.dtype, x.width)
    return result(x, dtype), lambda context, builder, _, args: convert(builder, args[0], x, result)


@intrinsic
def reinterpret(x: Type, dtype: Type) -> tuple[Signature, object]:
    """The same bits as another type."""
    result = Lanes(dtype.dtype, x.width)
    return result(x, dtype), lambda context, builder, _, args: builder.bitcast(args[0], result.llvm)


@intrinsic
def lane_sum(x: Type) -> tuple[Signature, object]:
    """Add up the lanes, always in the same order."""

    def emit(context: Context, builder: Builder, signature: Signature, args: list[Value]) -> Value:
        total, *rest = (builder.extract_element(args[0], ir.IntType(32)(k)) for k in range(x.width))
        for term in rest:
            total = builder.fadd(total, term)
        return total

    return x.dtype(x), emit


@intrinsic
def imaginary(x: Type) -> tuple[Signature, object]:
    """True in the lanes that hold the imaginary parts of complex numbers."""
    result = Lanes(types.boolean, x.width)
    return result(x), lambda *_: result.llvm([k % 2 for k in range(x.width)])


@intrinsic
def other_part(x: Type) -> tuple[Signature, object]:
    """Swap the real and the imaginary part of each complex number."""
    order = ir.VectorType(ir.IntType(32), x.width)([k ^ 1 for k in range(x.width)])
    return x(x), lambda context, builder, _, args: builder.shuffle_vector(args[0], args[0], order)


def zeros(lanes: Lanes) -> Any:
    """Make a jitable function that returns lanes of zero."""
    return intrinsic(lambda: (lanes(), lambda *_: lanes.llvm(None)))
