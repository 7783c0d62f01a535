"""A whole optimisation in one call, which SciPy can use as a method."""

import inspect
import math
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ._algorithms import Adam
from ._base.arrays import Array
from ._base.values import non_negative, whole_number
from ._optimizer import Optimizer
from ._tools.problem import Problem

MESSAGES = {
    "gtol": "the projected gradient is within gtol",
    "maxiter": "maxiter steps were taken",
    "short": "maxiter steps were taken, and the projected gradient is not yet within gtol",
    "callback": "the callback raised StopIteration",
    "overflow": "the loss, the gradient or x stopped being finite; x is the last good point",
    "worse": "the run ended with a worse loss than it began with; lower lr, or rescale x",
    "start": "the loss or the gradient is not finite at x0",
}


class MinimizeResult(dict[str, Any]):
    """A dict whose keys are also attributes, like SciPy's `OptimizeResult`."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __dir__(self) -> list[str]:
        return list(self)

    def __repr__(self) -> str:
        shown = ", ".join(f"{key}={value!r}" for key, value in self.items() if key != "history")
        return f"MinimizeResult({shown})"


def minimize(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    *,
    jac: Callable[..., Any] | bool,
    optimizer: type[Optimizer] = Adam,
    maxiter: int = 1000,
    gtol: float | None = None,
    bounds: Any = None,
    callback: Callable[..., Any] | None = None,
    progress: bool = False,
    **options: Any,
) -> MinimizeResult:
    """Minimise `fun(x, *args)` from `x0`, a tree of arrays and floats, which is copied.

    `jac` gives the gradient, or is True if `fun` returns (loss, gradient). `bounds` is
    `(low, high)`, SciPy's `Bounds`, or a pair for each element. The run stops after `maxiter`
    steps, or when no element of the projected gradient exceeds `gtol`. `callback(x)` gets a copy
    after each step, and may raise `StopIteration`. Other options go to `optimizer`.

    The result has `x`, `fun` and `jac` at that `x`, `nit`, `success`, `message`, and `history`
    with `"fun"` and `"grad_norm"` before each step. It works as SciPy's `method=`.

    >>> result = minimize(lambda x: ((x - 3) ** 2).sum(), [0.0], jac=lambda x: 2 * (x - 3),
    ...                   lr=0.1, gtol=1e-6)
    >>> result.success, result.x.round(4).tolist()
    (True, [3.0])
    """
    gtol = _take_scipy_options(options, gtol)
    progress = bool(options.pop("disp", progress))  # SciPy's name for it
    maxiter = whole_number(maxiter, "maxiter")
    if not (isinstance(optimizer, type) and issubclass(optimizer, Optimizer)):
        raise TypeError(f"optimizer is {optimizer!r}; it must be a class such as numba_optim.Adam")
    notify = _as_notifier(callback)
    problem = Problem(fun, x0, args, jac, bounds, optimizer, options)
    bar = _Bar(maxiter) if progress else None

    point = problem.evaluate()
    losses: list[float] = []
    norms: list[float] = []
    ending = None if point.finite else "start"
    while ending is None and len(losses) < maxiter:
        if gtol is not None and problem.projected_gradient(point) <= gtol:
            break
        skipped = problem.optimizer.step(problem.as_tree(point.jac)).skipped
        following = point if skipped else problem.evaluate()
        if skipped or not following.finite:
            ending = "overflow"
            break
        losses.append(point.fun)
        norms.append(_norm(point.jac))
        point = following
        if bar:
            bar.show(len(losses), point.fun)
        try:
            if notify:
                notify(problem.as_tree([x.copy() for x in point.x]), point.fun)
        except StopIteration:
            ending = "callback"
    if bar:
        bar.show(len(losses), point.fun, last=True)

    success = point.finite and ending != "overflow"
    if success and gtol is not None:
        success = problem.projected_gradient(point) <= gtol
        ending = "gtol" if success else ending or "short"
    if ending not in ("gtol", "overflow") and losses and problem.is_worse(point.fun, losses[0]):
        success, ending = False, "worse"
    return MinimizeResult(
        x=problem.as_tree(point.x),
        fun=point.fun,
        jac=problem.as_tree(point.jac),
        nit=len(losses),
        success=success,
        message=MESSAGES[ending or "maxiter"],
        history={"fun": np.array(losses), "grad_norm": np.array(norms)},
    )


def _take_scipy_options(options: dict[str, Any], gtol: float | None) -> float | None:
    """Remove what `scipy.optimize.minimize` always passes, and return the tolerance."""
    for name in ("hess", "hessp", "constraints"):
        value = options.pop(name, None)
        if value is not None and not (isinstance(value, tuple | list | dict) and not value):
            raise ValueError(
                f"{name} cannot be honoured by a first-order method with bounds only; "
                "drop it, or use one of SciPy's own methods"
            )
    tol = options.pop("tol", None)
    gtol = tol if gtol is None else gtol
    return None if gtol is None else non_negative(gtol, "gtol")


def _as_notifier(callback: Any) -> Callable[[Any, float], Any] | None:
    """SciPy passes a result in place of x to a callback whose argument is `intermediate_result`."""
    if callback is None:
        return None
    if not callable(callback):
        raise TypeError(f"callback is {callback!r}; it must be a function")
    try:
        wants_result = list(inspect.signature(callback).parameters) == ["intermediate_result"]
    except (TypeError, ValueError):  # some built-ins have no signature
        wants_result = False
    if wants_result:
        return lambda x, fun: callback(intermediate_result=MinimizeResult(x=x, fun=fun))
    return lambda x, fun: callback(x)


def _norm(arrays: list[Array | None]) -> float:
    wide = (
        np.asarray(a, complex if a.dtype.kind == "c" else float) for a in arrays if a is not None
    )
    with np.errstate(over="ignore"):
        return math.sqrt(sum(np.square(np.abs(a)).sum() for a in wide))


class _Bar:
    """One line on standard error. It is too little to depend on tqdm for."""

    WIDTH, INTERVAL = 24, 0.1

    def __init__(self, total: int) -> None:
        self._total, self._due = total, 0.0

    def show(self, done: int, loss: float, last: bool = False) -> None:
        if last or time.monotonic() >= self._due:
            self._due = time.monotonic() + self.INTERVAL
            filled = "#" * (self.WIDTH * done // max(self._total, 1))
            line = f"\r[{filled:<{self.WIDTH}}] {done}/{self._total}  loss {loss:<12.6g}"
            print(line, end="\n" if last else "", file=sys.stderr, flush=True)
