"""An optimizer as a user's `@njit` function sees it."""

from typing import Any, NamedTuple

from numba import errors, extending, types
from numba.core import cgutils

from .._kernels.jit import Site, Type, Value, intrinsic
from .._kernels.records import WORD, words_at
from .._native.compiling import call
from .._plan.jit_binding import RETURNED, Order, Terms, order_at, terms_at
from .._plan.numba_arrays import keep_alive, pack_description, stack_words
from .lending import StepError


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
            place = builder.add(builder.extract_value(value, 2), WORD(Terms.phase.offset))  # type: ignore[attr-defined]
            builder.store(WORD(RETURNED), builder.inttoptr(place, WORD.as_pointer()))

    return extending.NativeValue(value, is_error=failed, cleanup=expire)


@extending.box(OptimizerType)
def _box(kind: Type, value: Value, c: Any) -> Value:
    loan = c.builder.inttoptr(c.builder.extract_value(value, 1), c.pyapi.pyobj)
    owner = c.pyapi.call_method(loan, "weak_owner")
    c.context.nrt.decref(c.builder, kind, value)
    return owner


@intrinsic(types.int64)
def _order_for(site: Site, grads: Value) -> Value:
    """The address of an `Order` on the stack, with its gradients filled in."""
    items = zip(site.kinds[0], cgutils.unpack_tuple(site.builder, grads), strict=True)
    given = [WORD(0) if k == types.none else pack_description(site, k, item) for k, item in items]
    return stack_words(site, [WORD(len(given)), *[WORD(0)] * (len(Order._fields_) - 1), *given])


@intrinsic(types.NamedTuple((types.boolean, types.Optional(types.float64)), Outcome))
def _outcome(site: Site, skipped: Value, norm: Value, has_norm: Value) -> Value:
    """With a conditional expression, the type would depend on how Python arranges its bytecode."""
    optional = cgutils.make_anonymous_struct(site.builder, (norm, has_norm))
    return site.context.make_tuple(site.builder, site.result, (skipped, optional))


@extending.overload_attribute(OptimizerType, "steps")
def _get_steps(optimizer: Any) -> object:
    def steps(optimizer: Any) -> int:
        return words_at(terms_at(optimizer.terms).counts)[0]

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
        if call(terms_at(optimizer.terms).function, (optimizer.terms, order.here)) == 0:
            raise StepError("the optimizer's step failed")
        keep_alive((optimizer, grads))
        return _outcome(order.skipped != 0, order.norm, order.has_norm != 0)  # type: ignore[no-any-return]

    return step
