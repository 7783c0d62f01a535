"""Whether a run has reached a minimum, and if not, why not and what to do about it."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from .._inputs.arrays import Array
from .objective import widened
from .probe import Headroom, measure_headroom
from .problem import Point, Problem

SUCCESS, UNFINISHED, NOT_FINITE, WORSE, OUT_OF_TIME, STOPPED = 0, 1, 2, 3, 4, 99  # 99 is SciPy's
TOLERANCE = 3e-3  # at a minimum, the loss can fall by no more than this share of itself
NEAR_ZERO = 1e-8  # a loss that heads for zero is there once it is this share of its first value
NEAR_FLAT_ZERO = 2e-7  # the same where the curvature fades too, since that approach never ends
SAMPLES = 10  # of a noisy loss at one point
JITTER = 1e-5  # a loss that varies by less than this share from call to call counts as noise-free
RECENT = 20  # the steps that show what the loss is doing now
T = TypeVar("T")


class Verdict(NamedTuple):
    status: int
    message: str


AT_MINIMUM = Verdict(SUCCESS, "x is at a minimum")
LEVELLED_OFF = Verdict(SUCCESS, "the loss has levelled off")
NOISY = Verdict(
    UNFINISHED, 'the loss is noisy, which lr="auto" cannot serve; fix its batch, or pass a number'
)
GO_ON = "go on with x0=result.x, optimizer=result.optimizer"


class Judge:
    """`costs` is the run's own list, of the cost before each step, which grows as it goes."""

    def __init__(
        self, problem: Problem, start: Point, costs: list[float], is_automatic: bool
    ) -> None:
        self._problem, self._costs, self._is_automatic = problem, costs, is_automatic
        self._first_cost = costs[0] if costs else start.cost
        self._own_first_cost, self._first_norm = start.cost, start.norm
        self.has_seen_noise, self._resolution = False, 0.0
        # The user's own arrays, which cost no memory.
        self._start = [np.asarray(leaf.value) for leaf in problem.objective.leaves]

    def is_near_zero(self, cost: float, share: float = NEAR_FLAT_ZERO) -> bool:
        return abs(cost) <= share * (self._first_cost - cost)

    def judge(self, point: Point, rates: list[float], tolerance: float = TOLERANCE) -> Verdict:
        """The verdict on `point`, which the run reached with these rates."""
        problem, costs = self._problem, np.array([*self._costs, point.cost])
        if problem.seeks_saddle:
            if point.norm <= 1e-3 * self._first_norm:
                return Verdict(SUCCESS, "the gradient has vanished, so x is at a saddle")
            return Verdict(UNFINISHED, f"the gradient has not vanished; lower lr, or {GO_ON}")
        try:
            with np.errstate(all="ignore"):  # the points that are tried may be far out
                if self._is_noisy(point):
                    return NOISY if self._is_automatic else self._judge_noisy(point, costs)
                if _is_falling_fast(costs) and not self.is_near_zero(point.cost):
                    return self._still_falling(None, rates)
                self._resolution = max(16 * problem.epsilon, 10 * problem.gradient_error, 1e-12)
                headroom, is_minimum = self._away_from(
                    point, lambda: self._probe_with_either_scheme(point, costs, tolerance)
                )
        except Exception as error:
            if error is not problem.objective.failure:
                raise
            return self.judge_history(costs)
        return AT_MINIMUM if is_minimum else self._explain(point, headroom, costs, rates)

    def _away_from(self, point: Point, search: Callable[[], T]) -> T:
        """Other points may lie outside the function's domain, where it raises.

        The last call is at x again, since a function may leave its argument in a model. If that
        one raises too, the domain was not the cause.
        """
        self._problem.objective.forgives = True
        try:
            found = search()
        finally:
            self._problem.objective.forgives = False
        if self._problem.objective.scheme:
            self._problem.cost_at(point.x)
        else:
            self._problem.evaluate(point.x)
        return found

    def _is_noisy(self, point: Point) -> bool:
        again = self._problem.evaluate(point.x)
        # Sums over threads may differ in their last bits from call to call.
        slack = max(math.sqrt(self._problem.epsilon), JITTER)
        pairs = (again.cost, point.cost), (again.norm, point.norm)
        differs = [not math.isclose(*pair, rel_tol=slack) for pair in pairs]
        self.has_seen_noise = differs[0] or (differs[1] and again.norm > slack * self._first_norm)
        if not self.has_seen_noise and point.cost:
            self._problem.objective.note_error(abs(again.cost / point.cost - 1))
        return self.has_seen_noise

    def _probe(self, point: Point, costs: Array, tolerance: float) -> tuple[Headroom, bool]:
        problem, size = self._problem, abs(point.cost)
        progress, rounding = self._first_cost - point.cost, 16 * problem.epsilon * size
        allowed = max(tolerance * size, rounding)
        # Only a fall to zero, or one that moves nothing, is harmless beyond what is allowed.
        may_be_zero = self.is_near_zero(point.cost) or size <= 1e-6 * point.norm * self._size(point)
        hopeless = math.inf if may_be_zero else allowed
        matters = allowed or NEAR_ZERO * abs(progress) or 1e-300
        headroom = measure_headroom(problem, point, self._start, matters, hopeless)
        fall = headroom.found + headroom.promised
        if headroom.at_corner and costs[: 1 + 3 * len(costs) // 4].min() - point.cost <= allowed:
            fall = headroom.found
        if fall <= allowed:
            # A constant in the loss makes any fall look small, so it is held against the run's too.
            is_close = fall <= max(1e-2 * progress, rounding) or headroom.shift <= 1e-2
            return headroom, is_close or (fall <= 1e-3 * allowed and headroom.shift < 0.1)
        if headroom.shift <= self._resolution and not headroom.contradicted:
            return headroom, True
        # A loss that can fall to zero can always fall by all of itself. What counts then is that
        # it is tiny beside its first value, and that x hardly has to move.
        reaches_zero = abs(point.cost - headroom.found) <= 1e-3 * fall
        share = NEAR_FLAT_ZERO if headroom.is_flat and headroom.miss > 0 else NEAR_ZERO
        if reaches_zero and fall <= share * progress and headroom.miss <= 2e-2:
            return headroom, True
        is_rounding = fall <= 1e-13 * progress and headroom.miss <= 1e-4
        return headroom, is_rounding or fall <= 1e-28 * progress

    def _probe_with_either_scheme(
        self, point: Point, costs: Array, tolerance: float
    ) -> tuple[Headroom, bool]:
        """Very near a minimum, a one-sided difference is mostly its own error."""
        headroom, is_minimum = self._probe(point, costs, tolerance)
        if not (headroom.contradicted and self._problem.objective.scheme == "2-point"):
            return headroom, is_minimum
        self._problem.objective.scheme = "3-point"
        try:
            return self._probe(self._problem.evaluate(point.x), costs, tolerance)
        finally:
            self._problem.objective.scheme = "2-point"

    def _size(self, point: Point) -> float:
        return max(float(abs(widened(x)).max(initial=0)) for x in point.x)

    def _explain(
        self, point: Point, headroom: Headroom, costs: Array, rates: list[float]
    ) -> Verdict:
        variable = self._problem.variables[headroom.slot]
        options, gradient = variable.options, point.jac[headroom.slot]
        if headroom.contradicted and self._problem.objective.scheme:
            return Verdict(
                UNFINISHED,
                f"finite differences are too coarse for {variable.label}; pass jac, or shift it "
                "so that its size is that of its changes",
            )
        if headroom.contradicted:
            return Verdict(
                UNFINISHED,
                "the loss rises where its gradient says that it falls; run check_gradient",
            )
        if point.cost > self._own_first_cost:
            return _worse(variable.label)
        recent = np.diff(costs[-5 * RECENT :])
        if not self._is_automatic and len(recent) >= RECENT and np.mean(recent > 0) > 0.2:
            earlier = costs[: -len(recent) // 2].min()
            if costs[-len(recent) // 2 :].min() > earlier - 0.01 * abs(earlier):
                return Verdict(
                    UNFINISHED,
                    f"the loss oscillates above its minimum, most of all through {variable.label}; "
                    'lower lr or that parameter\'s lr_scale, let lr decay, or pass lr="auto"',
                )
        slope = 0.0 if gradient is None else abs(widened(gradient).flat[headroom.position])
        if 0 < slope < options["eps"]:
            return Verdict(
                UNFINISHED,
                f"eps swamps the gradient of {variable.label}, which is {slope:.1e} against "
                f'eps={options["eps"]:g}; lower eps, scale the loss up, or pass lr="auto"',
            )
        x = widened(point.x[headroom.slot]).flat[headroom.position]
        pulls_outward = (
            slope and (variable.uphill(gradient).flat[headroom.position] * x.conj()).real < 0
        )
        is_near = headroom.distance <= 0.1 * abs(x)
        if options["weight_decay"] and not variable.l2 and pulls_outward and is_near:
            return Verdict(
                UNFINISHED,
                f"weight_decay holds {variable.label} away from the minimum; pass weight_decay=0",
            )
        return self._still_falling(headroom, rates)

    def _still_falling(self, headroom: Headroom | None, rates: list[float]) -> Verdict:
        variables = self._problem.variables
        variable = variables[headroom.slot] if headroom else None
        where = f", most of all through {variable.label}" if variable else ""
        if self._is_automatic:
            advice = "; raise maxiter, start nearer, or use a second-order method"
        elif rates and rates[-1] < 0.05 * max(rates):
            advice = (
                f", but the rate decayed too soon, to {rates[-1]:.1e}; start it higher, give the "
                'schedule more steps, or pass lr="auto"'
            )
        else:
            advice = f'; raise maxiter or lr, pass lr="auto", or {GO_ON}'
            if headroom and variable:
                scale = np.broadcast_to(variable.options["lr_scale"], variable.shape)
                # Adam moves an element by about its rate in a step.
                if headroom.distance >= scale.flat[headroom.position] * sum(rates) > 0:
                    advice = '; the rate is too small: raise lr or lr_scale, or pass lr="auto"'
        return Verdict(UNFINISHED, f"the loss is still falling{where}{advice}")

    def _judge_noisy(self, point: Point, costs: Array) -> Verdict:
        if self._problem.objective.scheme and not self.is_near_zero(point.cost):
            return Verdict(
                UNFINISHED,
                "the loss is noisy, so its finite differences are too; pass jac, or fix its batch "
                "or its seed",
            )
        verdict = self.judge_history(costs)
        if verdict.status != SUCCESS:
            return verdict
        return self._away_from(point, lambda: self._judge_path(point, costs[-(len(costs) // 4) :]))

    def _judge_path(self, point: Point, tail: Array) -> Verdict:
        """Noise can hide a rise or a slow descent. Samples along the run's path show them."""
        path = [widened(x) - start for x, start in zip(point.x, self._start, strict=True)]

        def sample(length: float) -> Array:
            x = self._problem.moved(point.x, [length * move for move in path])
            return np.array([self._problem.cost_at(x) for _ in range(SAMPLES)])

        first = sample(-1)
        if tail.mean() > first.mean() + max(2.5 * first.std(ddof=1), abs(first.mean())):
            return _worse(None)
        for length in (1, 4, 16, 64, 512, 4096, 32768):  # until the loss clearly rises
            samples = sample(length)
            spread = max(samples.var(ddof=1), tail.var() / 4) / SAMPLES + tail.var() / len(tail)
            margin = max(4.5 * math.sqrt(spread), 0.01 * abs(tail.mean()))
            if samples.mean() < tail.mean() - margin:
                message = "the loss is still falling, slowly, under its noise; raise lr"
                return Verdict(UNFINISHED, message)
            if not samples.mean() <= tail.mean() + margin:
                break
        return LEVELLED_OFF

    def judge_history(self, costs: Array) -> Verdict:
        """With no calls: compare the mean loss of the last quarter with that of earlier steps."""
        if len(costs) < RECENT:
            return Verdict(
                UNFINISHED, "there were too few steps to tell if the loss has levelled off; go on"
            )
        quarter = len(costs) // 4
        last, before = costs[-quarter:], costs[-2 * quarter : -quarter]
        # Differences of neighbours measure the noise without the trend.
        noise = float(np.diff(costs[-2 * quarter :]).std()) / math.sqrt(2)
        rise = float(last.mean() - costs[0])
        # The spread below the median, since a wild run's largest losses would hide its own rise.
        low, middle = np.quantile(last, [0.16, 0.5])
        if middle > costs[0] and rise > max(4 * (middle - low), 0.01 * abs(costs[0])):
            return _worse(None)
        fall, progress = float(before.mean() - last.mean()), -rise
        # Neighbouring losses are correlated, since x wanders slowly, so the margin is wide.
        chance = 5 * noise * math.sqrt(2 / quarter)
        if fall <= max(chance, min(TOLERANCE * abs(float(last.mean())), 0.01 * progress)) or (
            self.is_near_zero(float(last.mean())) or fall <= min(noise, 1e-3 * progress)
        ):
            return LEVELLED_OFF
        return Verdict(UNFINISHED, f"the loss is still falling; raise maxiter or lr, or {GO_ON}")


def _worse(label: str | None) -> Verdict:
    scale = f"the lr_scale of {label}" if label else "lr_scale"
    return Verdict(
        WORSE,
        "the run diverged or oscillates, and ended with a worse loss than it began with; "
        f'lower lr or {scale}, or pass lr="auto"',
    )


def _is_falling_fast(costs: Array) -> bool:
    """Whether the history alone shows it, so that no calls need be spent."""
    falls = -np.diff(costs[-RECENT:])
    if len(falls) < RECENT - 1 or falls.min() <= 0:
        return False
    return bool(falls[-1] >= 0.8 * falls.mean() and falls.sum() > 0.05 * abs(costs[-1]))
