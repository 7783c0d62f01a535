"""A whole optimisation in one call, which SciPy can use as a method."""

import copy
import inspect
import pickle
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from .._algorithms import Adam
from .._inputs.values import non_negative, whole_number
from .._optimizer import Optimizer
from .problem import Problem

FTOL_STEPS = 20
# The status of each ending if it is no success, and its message.
ENDINGS = {
    "gtol": (0, "the projected gradient is within gtol"),
    "ftol": (0, f"the loss has stayed within ftol for {FTOL_STEPS} steps"),
    "maxiter": (1, "maxiter steps were taken"),
    "short": (1, "maxiter steps were taken, and the run is not yet within {}"),
    "overflow": (2, "the loss, the gradient or x stopped being finite; x is the last good point"),
    "start": (2, "the loss or the gradient is not finite at x0"),
    "worse": (3, "the run ended with a worse loss than it began with; lower lr, or rescale x"),
    "callback": (99, "the callback raised StopIteration"),  # as in SciPy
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

    def __reduce__(self) -> tuple[Any, ...]:
        """A function as `lr` may not pickle, which must not cost the rest of the result."""
        entries, groups = dict(self), getattr(self.get("optimizer"), "param_groups", ())
        try:
            pickle.dumps([group["lr"] for group in groups])
        except (pickle.PicklingError, AttributeError, TypeError):
            entries["optimizer"] = None
        return MinimizeResult, (entries,)

    def __copy__(self) -> "MinimizeResult":
        return MinimizeResult(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "MinimizeResult":
        return MinimizeResult(copy.deepcopy(dict(self), memo))

    def __repr__(self) -> str:
        shown = ", ".join(f"{key}={value!r}" for key, value in self.items() if key != "history")
        return f"MinimizeResult({shown})"


def minimize(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    *,
    jac: Callable[..., Any] | bool,
    optimizer: type[Optimizer] | Optimizer = Adam,
    maxiter: int = 1000,
    gtol: float | None = None,
    ftol: float | None = None,
    bounds: Any = None,
    callback: Callable[..., Any] | None = None,
    progress: bool = False,
    **options: Any,
) -> MinimizeResult:
    """Minimise `fun(x, *args)` from `x0`, a tree of arrays and floats, which is copied.

    `jac` gives the gradient, or is True if `fun` returns (loss, gradient). `bounds` is
    `(low, high)`, SciPy's `Bounds`, or a pair for each element. The run stops after `maxiter`
    steps, when no element of the projected gradient exceeds `gtol`, or when the loss has stayed
    within the relative distance `ftol` for 20 steps. `callback(x)` gets a copy after each step,
    and may raise `StopIteration`. `progress` draws a bar. Other `options` go to `optimizer`. It
    works as SciPy's `method=`.

    The result has `x`, `fun` and `jac` at that `x`, `nit`, `nfev`, `njev`, `success`, `status`,
    `message`, and `history` with `"fun"` and `"grad_norm"` before each step. To go on from it,
    pass `x0=result.x, optimizer=result.optimizer`.

    >>> result = minimize(lambda x: ((x - 3) ** 2).sum(), [0.0], jac=lambda x: 2 * (x - 3),
    ...                   lr=0.1, gtol=1e-6)
    >>> result.success, result.x.round(4).tolist()
    (True, [3.0])
    """
    through_scipy = {"hess", "hessp", "constraints"} <= options.keys()  # which it always passes
    gtol = _take_scipy_options(options, gtol)
    ftol = None if ftol is None else non_negative(ftol, "ftol")
    progress = bool(options.pop("disp", progress))  # SciPy's name for it
    maxiter = whole_number(maxiter, "maxiter")
    if not issubclass(optimizer if isinstance(optimizer, type) else type(optimizer), Optimizer):
        raise TypeError(
            f"optimizer is {optimizer!r}; it must be a class such as Adam, or a result's"
        )
    notify = _as_notifier(callback)
    problem = Problem(fun, x0, args, jac, optimizer, {"bounds": bounds, **options}, through_scipy)
    bar = _Bar(maxiter) if progress else None

    point = problem.evaluate()
    losses: list[float] = []
    norms: list[float] = []

    def tolerance_met() -> str | None:
        if gtol is not None and problem.projected_gradient(point) <= gtol:
            return "gtol"
        if ftol is not None and len(losses) >= FTOL_STEPS:
            recent = [point.fun, *losses[-FTOL_STEPS:]]
            return "ftol" if max(recent) - min(recent) <= ftol * abs(point.fun) else None
        return None

    ending = None if point.finite else "start"
    while ending is None and len(losses) < maxiter and not tolerance_met():
        skipped = problem.optimizer.step(problem.as_tree(point.jac)).skipped
        following = point if skipped else problem.evaluate()
        if skipped or not following.finite:
            ending = "overflow"
            break
        losses.append(point.fun)
        norms.append(point.norm)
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

    wanted = " or ".join(name for name, tol in (("gtol", gtol), ("ftol", ftol)) if tol is not None)
    if ending in (None, "callback"):
        ending = "worse" if losses and problem.is_worse(point.fun, losses[0]) else ending
        ending = tolerance_met() or ending or ("short" if wanted else "maxiter")
    status, message = ENDINGS[ending]
    status = 0 if ending in ("maxiter", "callback") and not wanted else status
    return MinimizeResult(
        x=problem.as_tree(point.x),
        fun=point.fun,
        jac=problem.as_tree(point.jac),
        nit=len(losses),
        nfev=problem.evaluations,
        njev=problem.evaluations,
        success=status == 0,
        status=status,
        message=message.format(wanted),
        history={"fun": np.array(losses), "grad_norm": np.array(norms)},
        optimizer=problem.optimizer,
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
