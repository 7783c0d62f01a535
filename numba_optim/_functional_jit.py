"""The functional steps as a user's `@njit` function sees them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import errors, float64, int64, types
from numba.extending import overload

from ._kernels import table
from ._kernels.element import Features, Variant, make_update
from ._kernels.jit import jitable, rename, specialised
from ._kernels.memory import Format
from ._kernels.scalars import Algorithm, Hyper, make_scalars
from ._targets.compiling import python_function
from ._targets.cpu_kernels import machine_for

UNUSED = (0,) * (table.OPERANDS - 4)


@jitable
def _start(array: Any) -> Any:
    return int64(array.ctypes.data)


@jitable
def _operands(p: int, g: int, m: int, v: int) -> tuple[int, ...]:
    return (p, g, m, v) + UNUSED  # noqa: RUF005  Numba mishandles the starred form.


@jitable
def _address(array: Any, index: tuple[int, ...]) -> Any:
    address = _start(array)
    for axis in range(array.ndim):
        address += index[axis] * array.strides[axis]
    return address


@jitable
def _dense(array: Any) -> Any:
    return array.flags.c_contiguous or array.flags.f_contiguous


@jitable
def _collide(first: Any, second: Any) -> bool:
    """Exact for contiguous arrays. For strided ones it finds a shared first element."""
    a, b = _start(first), _start(second)
    if _dense(first) and _dense(second):
        return bool(a < b + second.size * second.itemsize and b < a + first.size * first.itemsize)
    return bool(a == b and first.size > 0)


def _check_types(arrays: dict[str, Any], step: Any) -> None:
    for name, array in arrays.items():
        if not isinstance(array, types.Array) or array.dtype not in (types.float32, float64):
            raise errors.TypingError(
                f"{name} is {array}; compiled code takes float32 or float64 arrays"
            )
        if name != "grad" and not array.mutable:
            raise errors.TypingError(f"{name} is read-only; pass a writable copy")
    if not isinstance(step, types.Integer):
        raise errors.TypingError(f"step is {step}; it must be an integer")


def allow_in_njit(
    function: Callable[..., None], algorithm: Algorithm, decoupled: bool, decay: float
) -> None:
    """Give `function` a compiled form, with the options that come before its `*`."""

    def typed(
        param: Any, grad: Any, exp_avg: Any, exp_avg_sq: Any, step: Any, lr: Any = 1e-3,
        beta1: Any = 0.9, beta2: Any = 0.999, eps: Any = 1e-8, weight_decay: Any = decay,
    ) -> Any:  # fmt: skip
        arrays = {"param": param, "grad": grad, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
        _check_types(arrays, step)
        run = _make_run(list(arrays.values()), algorithm, l2=not decoupled)

        def compiled(
            param: Any, grad: Any, exp_avg: Any, exp_avg_sq: Any, step: Any, lr: Any = 1e-3,
            beta1: Any = 0.9, beta2: Any = 0.999, eps: Any = 1e-8, weight_decay: Any = decay,
        ) -> Any:  # fmt: skip
            if step < 1:
                raise ValueError("step must be at least 1: it counts from 1")
            if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
                raise ValueError("beta1 and beta2 must be at least 0 and less than 1")
            if not (0 <= lr < math.inf and 0 <= eps < math.inf and 0 <= weight_decay < math.inf):
                raise ValueError("lr, eps and weight_decay must be finite and at least 0")
            h = Hyper(
                float64(lr), float64(beta1), float64(beta2), float64(eps), float64(weight_decay),
                float64(decoupled), 0.0, 1.0, 1.0, math.inf, -1.0, -1.0,
            )  # fmt: skip
            run(param, grad, exp_avg, exp_avg_sq, h, int64(step))

        return rename(compiled, function.__name__)

    overload(function, jit_options={"fastmath": False})(typed)


@functools.cache
def vector_step(algorithm: Algorithm, real: str, l2: bool) -> Callable[..., None]:
    """The compiled form for Python to call: `(p, g, m, v, hyper, step)` on contiguous vectors."""
    run = _make_run([types.Array(getattr(types, real), 1, "C")] * 4, algorithm, l2)

    def step(p: Any, g: Any, m: Any, v: Any, h: Any, t: int) -> None:
        run(p, g, m, v, Hyper(*h), t)

    arguments = [f"{real}[::1]"] * 4 + [f"UniTuple(float64, {len(Hyper._fields)})", "int64"]
    return python_function(step, f"void({', '.join(arguments)})", (algorithm.__name__, l2))


def _make_run(arrays: list[Any], algorithm: Algorithm, l2: bool) -> Any:
    formats = (*(Format(array.dtype.name) for array in arrays), *[None] * (table.ELEMENT - 4))
    # The options are not known until it runs, so compile in what any value could need.
    variant = Variant(formats, Features(l2=l2, no_eps=True))
    machine, scalars = machine_for(variant), make_scalars(algorithm)
    update, width = make_update(variant, machine), machine.width
    single, same_ndim = variant.real != float64, len({array.ndim for array in arrays}) == 1
    scalar = arrays[0].ndim == 0

    @specialised(arrays, algorithm.__name__, l2)
    def run(p: Any, g: Any, m: Any, v: Any, h: Hyper, step: int) -> None:
        if not same_ndim or not p.shape == g.shape == m.shape == v.shape:
            raise ValueError("grad, exp_avg and exp_avg_sq must have the shape of param")
        own = _start(p) == _start(g) and p.strides == g.strides and p.itemsize == g.itemsize
        if _collide(p, m) or _collide(p, v) or _collide(m, v):
            raise ValueError("param, exp_avg and exp_avg_sq must not share memory")
        if _collide(g, m) or _collide(g, v) or (_collide(g, p) and not own):
            raise ValueError("grad overlaps an array that the step writes; pass a copy")
        wide = scalars(h, step, 1.0)
        s = table.narrow(wide) if single else wide
        by_rows = p.flags.c_contiguous and g.flags.c_contiguous
        by_rows = by_rows and m.flags.c_contiguous and v.flags.c_contiguous
        by_columns = p.flags.f_contiguous and g.flags.f_contiguous
        by_columns = by_columns and m.flags.f_contiguous and v.flags.f_contiguous
        if scalar or by_rows or by_columns:
            at = _operands(_start(p), _start(g), _start(m), _start(v))
            whole = p.size - p.size % width
            for start in range(0, whole, width):
                update((at, at, start, width), s, 0, False)
            update((at, at, whole, p.size - whole), s, 0, False)
        else:
            for i in np.ndindex(p.shape):
                at = _operands(_address(p, i), _address(g, i), _address(m, i), _address(v, i))
                update((at, at, int64(0), int64(1)), s, 0, False)

    return run
