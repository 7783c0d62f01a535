"""The loop of `minimize`: steps, the history, and the reasons to stop."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._inputs.arrays import Array
from .._inputs.rates import Programmable, rate
from .auto_rate import AutoRate, Chosen, make_control
from .outcome import EarlierRun
from .problem import Point, Problem
from .verdict import (
    NEAR_FLAT_ZERO,
    NOT_FINITE,
    OUT_OF_TIME,
    RECENT,
    STOPPED,
    SUCCESS,
    TOLERANCE,
    UNFINISHED,
    Judge,
    Verdict,
)

MEETS_GTOL = Verdict(SUCCESS, "the projected gradient is within gtol")
STUCK = 30  # windows in a row with no lower loss, over which the rate falls by 10^15


class Stopping(NamedTuple):
    maxiter: int
    gtol: float | None
    ftol: float | None
    deadline: float | None  # by `time.monotonic`


class RateLog:
    """The rate of each step, without a second call of the user's own schedule."""

    def __init__(self, problem: Problem) -> None:
        optimizer = problem.optimizer
        self._lr = next(group["lr"] for group in optimizer.param_groups if group["params"])
        self._first, self._groups = optimizer.steps, []
        self.values: list[float] = []
        if callable(self._lr) and not isinstance(self._lr, Programmable):
            self._groups = [group for group in optimizer.param_groups if group["lr"] is self._lr]
        for group in self._groups:
            group["lr"] = self

    def __call__(self, step: int) -> float:
        assert callable(self._lr)
        self.values[step - self._first :] = [value := rate(self._lr, step)]
        return value

    def up_to(self, steps: int) -> list[float]:
        if not callable(self._lr):
            self.values += [self._lr] * (steps - len(self.values))
        else:
            missing = range(self._first + len(self.values), self._first + steps)
            self.values += map(self._lr, missing)
        return self.values[:steps]

    def close(self) -> None:
        for group in self._groups:
            group["lr"] = self._lr


class Run:
    def __init__(
        self,
        problem: Problem,
        stopping: Stopping,
        chosen: Chosen | None,
        earlier: EarlierRun | None,
    ) -> None:
        self.problem, self._stopping, self._chosen, self._earlier = (
            problem,
            stopping,
            chosen,
            earlier,
        )
        self.point = point = problem.evaluate()
        self.losses: list[float] = []
        self._norms: list[float] = []
        self._costs: list[float] = []
        self.best = point.cost, point.fun, point.x
        # If the loss here is another, the user has changed the problem, and starts anew with it.
        if earlier and earlier.last_cost == point.cost:
            self._costs, self.best = earlier.costs.tolist(), earlier.best
        self._judge = Judge(problem, point, self._costs, is_automatic=chosen is not None)
        self._rates = RateLog(problem)
        problem.deadline = stopping.deadline or math.inf
        self._auto = make_control(problem, chosen, point) if chosen and point.finite else None
        if self._auto:
            self.best = point.cost, point.fun, []  # it keeps the best point itself
            self._auto.breaks_ties = stopping.gtol is not None
        self._next_look = 0  # the step before which no more calls are spent on a verdict
        self._fresh_start_cost = math.inf

    def go(self, notify: Callable[[Any, float], Any] | None, progress: bool) -> Verdict:
        bar = None
        if progress:
            from tqdm.auto import tqdm

            bar = tqdm(total=self._stopping.maxiter, unit="step")
        try:
            verdict = self._loop(notify, bar)
        except Exception as error:
            # The looks at a noisy loss have used batches that the user meant for steps.
            objective, maxiter = self.problem.objective, self._stopping.maxiter
            is_extra = (
                self._judge.has_seen_noise and not objective.scheme and objective.nfev > maxiter + 1
            )
            if not (is_extra and error is objective.failure):
                raise
            verdict = self._judge.judge_history(np.array([*self._costs, self.point.cost]))
        finally:
            self._rates.close()
            if bar is not None:
                bar.set_postfix_str(f"loss {self.point.fun:.6g}", refresh=False)
                bar.close()
        if self._auto:
            if verdict is not MEETS_GTOL:
                self.point = self._auto.best
            self.best = self.point.cost, self.point.fun, self.point.x
            for x, best in zip(self.problem.x, self.point.x, strict=True):
                x[...] = best
        return verdict or self._final_verdict()

    def _loop(self, notify: Callable[[Any, float], Any] | None, bar: Any) -> Verdict | None:
        problem, auto, (maxiter, gtol, ftol, deadline) = self.problem, self._auto, self._stopping
        objective, step = problem.objective, problem.optimizer.step
        if not self.point.finite:
            return Verdict(NOT_FINITE, f"{self._nonfinite(self.point)} at x0; start elsewhere")
        while True:
            point = self.point
            if gtol is not None and self._meets_gtol(gtol):
                return MEETS_GTOL
            if ftol is not None and (verdict := self._meets_ftol(ftol)):
                return verdict
            if len(self.losses) >= maxiter:
                return None
            if deadline is not None and time.monotonic() >= deadline:
                return Verdict(OUT_OF_TIME, "the time ran out; raise max_time, or go on from here")
            skipped = step(objective.as_tree(point.jac)).skipped
            following = point if skipped else problem.evaluate()
            if skipped or not (following.finite or auto):
                cause = "the gradient's norm overflowed" if skipped else self._nonfinite(following)
                return Verdict(
                    NOT_FINITE,
                    f"{cause} at step {len(self.losses) + 1}, so x is the last good point; "
                    'lower lr, set bounds, or pass lr="auto"',
                )
            self.losses.append(point.fun)
            self._norms.append(point.norm)
            self._costs.append(point.cost)
            ends_window = False
            if auto:
                self._rates.values.append(auto.lr)
                following, ends_window = auto.observe(point, following)
            elif following.cost < self.best[0]:
                self.best = following.cost, following.fun, following.x
            self.point = following
            del point, following  # since the verdict needs the room
            if bar is not None:
                bar.set_postfix_str(f"loss {self.point.fun:.6g}", refresh=False)
                bar.update()
            if notify:
                try:
                    notify(objective.copied_tree(self.point.x), self.point.fun)
                except StopIteration:
                    if gtol is not None and self._meets_gtol(gtol):
                        return MEETS_GTOL
                    return Verdict(STOPPED, "the callback raised StopIteration")
            if auto and ends_window and (verdict := self._has_settled(auto)):
                return verdict

    def _nonfinite(self, point: Point) -> str:
        element = self.problem.first_nonfinite(point.x, point.jac)
        loss = None if math.isfinite(point.fun) else f"the loss is {point.fun}"
        return f"a value is not finite: {' and '.join(filter(None, (loss, element)))}"

    def _meets_gtol(self, gtol: float) -> bool:
        if self._auto:  # which returns the best point, so this one must be as good
            best = self._auto.best.cost
            if self.point.cost > best + 64 * self.problem.epsilon * abs(best):
                return False
        return self.problem.meets_gtol(self.point, gtol)

    def _look(self, tolerance: float) -> Verdict | None:
        """Success, if the run is at a minimum. A look that fails puts the next further off."""
        steps = len(self.losses)
        if steps < self._next_look:
            return None
        self._next_look = min(steps + max(RECENT, steps // 2), self._stopping.maxiter)
        point = self._auto.best if self._auto else self.point
        verdict = self._judge.judge(point, self._rates.up_to(steps), tolerance)
        return verdict if verdict.status == SUCCESS else None

    def _meets_ftol(self, ftol: float) -> Verdict | None:
        if len(self.losses) < max(RECENT, self._next_look):
            return None
        recent = [self.point.cost, *self._costs[-RECENT:]]
        highest, lowest = max(recent), min(recent)
        is_level = highest - lowest <= ftol * abs(self.point.cost)
        # A loss that heads for zero never levels off. While it falls fast, it is cheap to go on.
        is_slow = highest - lowest <= 0.1 * abs(self.point.cost)
        share = min(ftol, NEAR_FLAT_ZERO) if is_slow else min(ftol**2, 1e-14)
        if not (is_level or self._judge.is_near_zero(max(highest, -lowest), share)):
            return None
        if verdict := self._look(min(TOLERANCE, max(10 * ftol, 1e-6))):
            return Verdict(SUCCESS, f"ftol is met, and {verdict.message}")
        return None

    def _has_settled(self, auto: AutoRate) -> Verdict | None:
        """The end of a run with an automatic rate, which needs no tolerance."""
        cost, precision = auto.best.cost, max(auto.precision, 8 * self.problem.epsilon)
        is_level = auto.fall <= precision * abs(cost) or self._judge.is_near_zero(
            cost, precision**2
        )
        if self._stopping.gtol is None and is_level and (verdict := self._look(100 * precision)):
            return verdict
        if auto.failures < STUCK:
            return None
        if self._fresh_start_cost - cost <= TOLERANCE * abs(cost):
            self.point = auto.best
            return self._final_verdict(is_stuck=True)
        self._fresh_start_cost = cost
        auto.begin()
        return None

    def _final_verdict(self, is_stuck: bool = False) -> Verdict:
        verdict = self._judge.judge(self.point, self._rates.up_to(len(self.losses)))
        if is_stuck and verdict.message.startswith("the loss is still falling"):
            message = "no step lowers the loss, though x is not at a minimum; run check_gradient"
            return Verdict(UNFINISHED, f"{message}, set bounds, or start elsewhere")
        if self._stopping.gtol is None:
            return verdict
        if verdict.status == SUCCESS:
            verdict = Verdict(UNFINISHED, f"{verdict.message}; raise gtol or maxiter, or lower lr")
        return verdict._replace(message=f"the run is not yet within gtol: {verdict.message}")

    def record(self) -> EarlierRun:
        rates = self._rates.up_to(len(self.losses))
        history: dict[str, Array] = {}
        for key, values in (("fun", self.losses), ("grad_norm", self._norms), ("lr", rates)):
            before = self._earlier.history[key] if self._earlier else np.zeros(0)
            history[key] = np.concatenate([before, values])
        labels = self.problem.objective.labels
        costs = np.array(self._costs)
        return EarlierRun(history, costs, self.point.cost, self.best, labels, self._chosen)
