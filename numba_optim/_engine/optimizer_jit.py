"""An optimizer as a user's `@njit` function sees it."""

from typing import Any, NamedTuple

from numba import errors, extending, types
from numba.core import cgutils

from .._kernels.jit import Site, Type, Value, intrinsic
from .._kernels.records import WORD, words_at
from .._native.compiling import call
from .._plan.jit_binding import Order, Terms, order_at, terms_at
from .._plan.numba_arrays import keep_alive, pack_description, stack_words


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
        owner = "meminfo", types.MemInfoPointer(types.voidptr)
        super().__init__(manager, kind, [owner, ("loan", types.intp), ("terms", types.int64)])


extending.make_attribute_wrapper(OptimizerType, "terms", "terms")


def register(cls: type) -> None:
    extending.typeof_impl.register(cls)(lambda value, context: OptimizerType())


@extending.unbox(OptimizerType)
def _unbox(kind: Type, optimizer: Value, c: Any) -> object:
    builder, python = c.builder, c.pyapi
    held = cgutils.create_struct_proxy(kind)(c.context, builder)
    loan = python.call_method(optimizer, "__numba_lend__")
    with builder.if_then(cgutils.is_not_null(builder, loan)):
        address = python.object_getattr_string(loan, "address")
        held.terms, held.loan = python.long_as_longlong(address), builder.ptrtoint(loan, WORD)
        held.meminfo = python.nrt_meminfo_new_from_pyobject(cgutils.voidptr_t(None), loan)
        python.decref(address)
        python.decref(loan)
    value = cgutils.make_anonymous_struct(builder, [held.meminfo, held.loan, held.terms])
    failed = cgutils.is_null(builder, loan)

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


@intrinsic(types.int64)
def _order_for(site: Site, grads: Value) -> Value:
    """The address of an `Order` on the stack, with its gradients filled in."""
    items = zip(site.kinds[0], cgutils.unpack_tuple(site.builder, grads), strict=True)
    given = [WORD(0) if k == types.none else pack_description(site, k, item) for k, item in items]
    return stack_words(site, [WORD(len(given)), *[WORD(0)] * (len(Order._fields_) - 1), *given])


@intrinsic(types.void)
def _step_in_python(site: Site, optimizer: Value, order: Value) -> None:
    builder, python = site.builder, site.context.get_python_api(site.builder)
    state = python.gil_ensure()
    address = python.long_from_longlong(order)
    loan = builder.inttoptr(builder.extract_value(optimizer, 1), python.pyobj)
    result = python.call_method(loan, "step", [address])
    python.decref(address)
    python.decref(result)
    python.gil_release(state)
    with builder.if_then(cgutils.is_null(builder, result), likely=False):
        site.context.call_conv.return_exc(builder)


@extending.overload_attribute(OptimizerType, "steps")
def _get_steps(optimizer: Any) -> object:
    def steps(optimizer: Any) -> int:
        return words_at(terms_at(optimizer.terms).gate.binding.table.counts)[0]

    return steps


def _absent(kind: object) -> bool:
    return kind is None or isinstance(kind, types.NoneType | types.Omitted)


@extending.overload_method(OptimizerType, "step", jit_options={"fastmath": False})
def _step(optimizer: Any, grads: Any, grad_scale: Any = None, found_inf: Any = None) -> object:
    listed = isinstance(grads, types.BaseTuple)
    unscales, flagged = not _absent(grad_scale), not _absent(found_inf)
    for kind in grads if listed else (grads,):
        number = kind.dtype if isinstance(kind, types.Array) else kind
        if kind != types.none and not isinstance(number, types.Float | types.Complex):
            raise errors.TypingError(
                f"a gradient is {kind}; compiled code takes an array of floats or complex numbers, "
                "a float or None for each parameter, in a flat tuple"
            )

    def step(optimizer: Any, grads: Any, grad_scale: Any = None, found_inf: Any = None) -> Outcome:
        order = order_at(_order_for(grads) if listed else _order_for((grads,)))
        order.unscales = unscales
        order.grad_scale = grad_scale if unscales else 1.0
        order.found_inf = bool(found_inf) if flagged else -1
        if call(terms_at(optimizer.terms).function, (optimizer.terms, order.here)) != 0:
            _step_in_python(optimizer, order.here)
        keep_alive(grads)
        return Outcome(order.skipped != 0, order.norm if order.has_norm else None)

    return step
