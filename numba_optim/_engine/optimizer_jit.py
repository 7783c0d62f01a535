"""An optimizer as a user's `@njit` function sees it."""

from typing import Any, NamedTuple

import numpy as np
from numba import errors, extending, types
from numba.core import cgutils

from .._kernels.formats import format_of, is_floating
from .._kernels.jit import Builder, Context, Signature, Type, Value, intrinsic, jitable
from .._kernels.records import WORD, Pointer, words_at
from .._kernels.table import table_at
from .._native.compiling import call
from .._plan.jit_binding import Order, Terms, terms_at


class Outcome(NamedTuple):
    """`StepResult`, in compiled code."""

    skipped: bool
    grad_norm: float | None


class OptimizerType(types.Type):
    def __init__(self) -> None:
        super().__init__("numba_optim.Optimizer")


@extending.register_model(OptimizerType)
class _Model(extending.models.StructModel):
    def __init__(self, manager: object, kind: Type) -> None:
        members = [
            ("meminfo", types.MemInfoPointer(types.voidptr)),
            ("loan", types.intp),
            ("terms", types.int64),
        ]
        super().__init__(manager, kind, members)


extending.make_attribute_wrapper(OptimizerType, "terms", "terms")


def register(cls: type) -> None:
    extending.typeof_impl.register(cls)(lambda value, context: OptimizerType())


@extending.unbox(OptimizerType)
def _unbox(kind: Type, optimizer: Value, c: Any) -> object:
    builder, python = c.builder, c.pyapi
    held, loan = (
        cgutils.create_struct_proxy(kind)(c.context, builder),
        python.call_method(optimizer, "__numba_lend__"),
    )
    with builder.if_then(cgutils.is_not_null(builder, loan)):
        address = python.object_getattr_string(loan, "address")
        held.terms, held.loan = python.long_as_longlong(address), builder.ptrtoint(loan, WORD)
        held.meminfo = python.nrt_meminfo_new_from_pyobject(cgutils.voidptr_t(None), loan)
        python.decref(address)
        python.decref(loan)
    value, failed = (
        cgutils.make_anonymous_struct(builder, [held.meminfo, held.loan, held.terms]),
        cgutils.is_null(builder, loan),
    )

    def expire() -> None:
        """If a container keeps the loan, the optimizer may be edited before its next step."""
        with builder.if_then(builder.not_(failed)):
            place = builder.add(builder.extract_value(value, 2), WORD(Terms.checked.offset))  # type: ignore[attr-defined]
            builder.store(WORD(0), builder.inttoptr(place, WORD.as_pointer()))
            c.context.nrt.decref(builder, kind, value)

    c.context.nrt.incref(builder, kind, value)  # so that the loan outlives `expire`
    return extending.NativeValue(value, is_error=failed, cleanup=expire)


@extending.box(OptimizerType)
def _box(kind: Type, value: Value, c: Any) -> Value:
    loan = c.builder.inttoptr(c.builder.extract_value(value, 1), c.pyapi.pyobj)
    owner = c.pyapi.object_getattr_string(loan, "owner")
    c.context.nrt.decref(c.builder, kind, value)
    return owner


@intrinsic
def _order_for(grads: Type) -> tuple[Signature, object]:
    """An `Order` on the stack, with its gradients filled in."""

    def given(context: Context, builder: Builder, kind: Type, value: Value) -> Value:
        if kind == types.none:
            return WORD(0)
        if isinstance(kind, types.Array):
            array = context.make_array(kind)(context, builder, value)
            axes = [
                *cgutils.unpack_tuple(builder, array.shape),
                *cgutils.unpack_tuple(builder, array.strides),
            ]
            data, dtype = array.data, kind.dtype
        else:
            axes, data, dtype = [], cgutils.alloca_once_value(builder, value), kind
        code = format_of(np.dtype(dtype.name)).code  # type: ignore[union-attr]
        words = [builder.ptrtoint(data, WORD), WORD(code), WORD(len(axes) // 2), *axes]
        return builder.ptrtoint(
            cgutils.alloca_once_value(builder, cgutils.pack_array(builder, words)), WORD
        )

    def emit(context: Context, builder: Builder, _: Signature, args: list[Value]) -> Value:
        items = zip(grads, cgutils.unpack_tuple(builder, args[0]), strict=True)
        head = [WORD(len(grads)), *[WORD(0)] * (len(Order._fields_) - 1)]
        words = cgutils.pack_array(
            builder, [*head, *(given(context, builder, *item) for item in items)]
        )
        return builder.bitcast(cgutils.alloca_once_value(builder, words), cgutils.voidptr_t)

    return Pointer(Order)(grads), emit


@intrinsic
def _step_in_python(optimizer: Type, order: Type) -> tuple[Signature, object]:
    def emit(context: Context, builder: Builder, _: Signature, args: list[Value]) -> None:
        python = context.get_python_api(builder)
        state = python.gil_ensure()
        address = python.long_from_longlong(args[1])
        loan = builder.inttoptr(builder.extract_value(args[0], 1), python.pyobj)
        result = python.call_method(loan, "step", [address])
        python.decref(address)
        python.decref(result)
        python.gil_release(state)
        with builder.if_then(cgutils.is_null(builder, result), likely=False):
            context.call_conv.return_exc(builder)

    return types.void(optimizer, types.int64), emit


@jitable
def _steps(terms: int) -> int:
    return words_at(table_at(terms_at(terms).gate.binding.table).counts)[0]


@extending.overload_attribute(OptimizerType, "steps")
def _get_steps(optimizer: Any) -> object:
    def steps(optimizer: Any) -> int:
        return _steps(optimizer.terms)

    return steps


def _absent(kind: object) -> bool:
    return kind is None or isinstance(kind, types.NoneType | types.Omitted)


@extending.overload_method(OptimizerType, "step", jit_options={"fastmath": False})
def _step(optimizer: Any, grads: Any, grad_scale: Any = None, found_inf: Any = None) -> object:
    listed, unscales, flagged = (
        isinstance(grads, types.BaseTuple),
        not _absent(grad_scale),
        not _absent(found_inf),
    )
    for kind in grads if listed else (grads,):
        number = getattr(kind, "dtype", None) if isinstance(kind, types.Array) else kind
        if kind != types.none and not (
            isinstance(number, types.Number) and is_floating(np.dtype(str(types.unliteral(number))))
        ):
            raise errors.TypingError(
                f"a gradient is {kind}; compiled code takes an array of floats or complex numbers, "
                "a float or None for each parameter, in a flat tuple"
            )

    def step(optimizer: Any, grads: Any, grad_scale: Any = None, found_inf: Any = None) -> Outcome:
        order = _order_for(grads) if listed else _order_for((grads,))
        order.unscales = unscales
        order.grad_scale = grad_scale if unscales else 1.0
        order.found_inf = bool(found_inf) if flagged else -1
        if call(terms_at(optimizer.terms).function, (optimizer.terms, order.here)) != 0:
            _step_in_python(optimizer, order.here)
        _keep_alive(grads)
        return Outcome(order.skipped != 0, order.norm if order.has_norm else None)

    return step


@intrinsic
def _keep_alive(value: Type) -> tuple[Signature, object]:
    """Numba would free an array after the last use that it can see."""
    return types.void(value), lambda *_: None
