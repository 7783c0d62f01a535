"""A whole optimisation in one call, which SciPy can use as a method."""

import inspect
import time
from collections.abc import Callable
from typing import Any, Literal

from .._algorithms import Adam
from .._inputs.values import non_negative, number, whole_number
from .._optimizer import Optimizer
from . import auto_rate
from .gradient_check import check_gradient
from .objective import Objective
from .outcome import EARLIER_RUNS, MinimizeResult, make_result
from .problem import Problem, prepare_options, resume
from .run import Run, Stopping
from .verdict import SUCCESS

__all__ = ["MinimizeResult", "check_gradient", "minimize"]  # released pickles name the class here

MAXITER, MAXITER_IF_AUTOMATIC = 1000, 10_000


def minimize(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    *,
    jac: Callable[..., Any] | bool | Literal["2-point", "3-point"] | None = None,
    optimizer: type[Optimizer] | Optimizer = Adam,
    maxiter: int | None = None,
    max_time: float | None = None,
    gtol: float | None = None,
    ftol: float | None = None,
    bounds: Any = None,
    callback: Callable[..., Any] | None = None,
    progress: bool = False,
    **options: Any,
) -> MinimizeResult:
    """Minimise `fun(x, *args)`. It also works as SciPy's `method=`.

    Example:
        >>> def loss(x):
        ...     return (x[0] / 1e5 - 3) ** 2 + (x[1] / 1e-7 - 2) ** 2
        >>> result = minimize(loss, [1e5, 1e-7], lr="auto")
        >>> result.success, [f"{value:.4g}" for value in result.x]
        (True, ['3e+05', '2e-07'])

    Args:
        x0: the start, a tree of arrays and floats. It is copied.
        jac: the gradient's function, or True if `fun` returns (loss, gradient). None, "2-point"
            and "3-point" take finite differences.
        optimizer: a class. To go on from a result, pass `x0=result.x, optimizer=result.optimizer`.
        maxiter: the most steps to take. None is 1,000, or 10,000 with `lr="auto"`.
        max_time: stop after so many seconds.
        gtol: stop when no element of the projected gradient is larger.
        ftol: stop when the loss has stayed within this relative distance for 20 steps, or has
            reached zero, if x is then at a minimum.
        bounds: (low, high), SciPy's `Bounds`, a pair for each element, or a dict by name.
        callback: gets a copy of x after each step, and may raise `StopIteration`.
        progress: draw tqdm's bar.
        options: go to `optimizer`. For a loss with no noise, `lr="auto"` finds the rate and each
            element's scale, stops by itself, and returns the best point.

    Returns:
        A dict whose keys are also attributes. `success` means that `x` is at a minimum, and
        otherwise `message` gives the cause and the remedy. It also has `fun` and `jac` at `x`,
        `best_x`, `best_fun`, `status`, `nit`, `nfev`, `njev`, `optimizer`, and a `history` of
        "fun", "grad_norm" and "lr" for each step, which `plot()` draws.
    """
    began = time.monotonic()
    through_scipy = {"hess", "hessp", "constraints"} <= options.keys()  # which it always passes
    gtol = _take_scipy_options(options, gtol)
    ftol = None if ftol is None else non_negative(ftol, "ftol")
    progress = bool(options.pop("disp", progress))  # SciPy's name for it
    maxiter = None if maxiter is None else whole_number(maxiter, "maxiter")
    if max_time is not None and not number(max_time, "max_time") >= 0:
        raise ValueError(f"max_time is {max_time!r}; it must be at least 0 seconds, or None")
    if not issubclass(optimizer if isinstance(optimizer, type) else type(optimizer), Optimizer):
        raise TypeError(
            f"optimizer is {optimizer!r}; it must be a class such as Adam, or a result's"
        )
    notify = _as_notifier(callback, through_scipy)

    objective = Objective(fun, x0, args, jac)
    earlier = EARLIER_RUNS.get(optimizer) if isinstance(optimizer, Optimizer) else None
    if earlier and not any(objective.labels) and len(earlier.labels) == len(objective.labels):
        objective.labels = earlier.labels  # since `result.x` has none
    chosen = earlier.chosen if earlier else None
    problem, chosen = _set_up(
        objective, optimizer, {"bounds": bounds, **options}, chosen, through_scipy
    )
    if maxiter is None:
        maxiter = MAXITER_IF_AUTOMATIC if chosen else MAXITER
    deadline = None if max_time is None else began + float(max_time)

    run = Run(problem, Stopping(maxiter, gtol, ftol, deadline), chosen, earlier)
    status, message = run.go(notify, progress)
    record, (_, best_fun, best_x) = run.record(), run.best
    entries = {
        "x": objective.copied_tree(run.point.x),
        "fun": run.point.fun,
        "jac": objective.as_tree(run.point.jac),
        "best_x": objective.copied_tree(best_x),
        "best_fun": best_fun,
        "nit": len(run.losses),
        "nfev": objective.nfev,
        "njev": objective.njev,
        "success": status == SUCCESS,
        "status": status,
        "message": message,
        "history": {key: values.copy() for key, values in record.history.items()},
        "optimizer": problem.optimizer,
    }
    return make_result(entries, record, through_scipy)


def _set_up(
    objective: Objective,
    optimizer: type[Optimizer] | Optimizer,
    options: dict[str, Any],
    chosen: auto_rate.Chosen | None,
    through_scipy: bool,
) -> tuple[Problem, auto_rate.Chosen | None]:
    """The problem, and with an automatic rate, the options that are left to it."""
    x = objective.copy_of_x0()
    options = prepare_options(objective, x, options, through_scipy)
    is_automatic = auto_rate.is_auto(options)
    if isinstance(optimizer, Optimizer):
        if is_automatic and chosen:
            del options["lr"]
        made = resume(optimizer, dict(zip(objective.names, x, strict=True)), options)
    elif is_automatic:
        del options["lr"]
        made, chosen = auto_rate.make_optimizer(optimizer, objective.as_tree(x), options)
    else:
        made = optimizer(objective.as_tree(x), **options)
    return Problem(objective, made), chosen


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


def _as_notifier(callback: Any, for_scipy: bool) -> Callable[[Any, float], Any] | None:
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
        return lambda x, fun: callback(
            intermediate_result=make_result({"x": x, "fun": fun}, None, for_scipy)
        )
    return lambda x, fun: callback(x)
