"""`lr="auto"`: it sets the optimizer's options between steps, and the optimizer takes the steps.

Each element's `lr_scale` follows its width, so that all of them matter equally to the loss. The
steps go by in windows. After a window in which the loss hardly ever rose, the rate goes up. After
one that found no lower loss, the run goes back to its best point with a lower rate and no
momentum. Between such restarts β1 grows as in Nesterov's method, which is what makes headway along
a narrow valley.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._inputs.groups import name_members, spread_by_name
from .._inputs.parameters import Parameters
from .._inputs.values import plain
from .._optimizer import Optimizer, rule_of
from .curvature import Scales, measure_all, measure_each
from .objective import widened
from .problem import Point, Problem

FIRST_RATE, RAISE, LOWER = 0.1, 1.5, 0.3
WINDOW = 20  # steps, or more when the momentum's memory is long
FIRST_MEMORY, LONGEST_MEMORY = 10, 5000  # 1/(1 − β1), in steps
BETA2 = 0.97
FIRST_BETAS = 0.0, 0.7  # with a lower β2, RAdam would not scale its step
ONE_BY_ONE = 64  # the most elements whose widths are measured with a call each
# No step moves an element by more than about this share of its size. A few parameters of a curve
# are easily thrown out of the range in which they matter, and the elements of an image are not.
LONGEST_STEP, LONGEST_STEP_OF_MANY = 0.03, 0.3
CHOSEN = ("lr", "lr_scale", "betas", "eps", "nesterov")
Chosen = dict[str, frozenset[str]]  # for each parameter, the options that the user left open


def make_optimizer(
    cls: type[Optimizer], tree: Any, options: dict[str, Any]
) -> tuple[Optimizer, Chosen]:
    """With a group for each parameter, so that each can have its own `lr_scale`."""
    parameters = Parameters(tree)
    common = spread_by_name(plain(options), parameters)
    groups = name_members(common.pop("groups", None) or [], parameters)
    own = {name: group for group in groups for name in group["params"]}
    names, open_options = parameters.names, rule_of(cls).defaults.keys() & CHOSEN
    if any(each.get("max_group_norm") for each in (common, *groups)) and len(names) > 1:
        raise ValueError(
            'lr="auto" regroups the parameters, so use max_grad_norm for max_group_norm'
        )
    chosen = {name: frozenset(open_options - {*common, *own.get(name, ())}) for name in names}
    if len(names) > 1:
        # A member is given as its array, since a name may look like a pattern.
        pairs = zip(names, parameters.arrays, strict=True)
        groups = [{**own.get(name, {}), "params": [array]} for name, array in pairs]
    return cls(tree, FIRST_RATE, groups=groups, **common), chosen


class AutoRate:
    def __init__(self, problem: Problem, chosen: Chosen, start: Point) -> None:
        if problem.seeks_saddle:
            raise ValueError('lr="auto" needs one loss to lower, so maximize all groups or none')
        self._problem, self.best = problem, start
        self._chosen = [
            chosen[name] if "lr" in chosen[name] else () for name in problem.objective.names
        ]
        self._is_scaled = any("lr_scale" in each for each in self._chosen)
        self._has_given_scale = any(each and "lr_scale" not in each for each in self._chosen)
        unknowns = sum(
            np.count_nonzero(~np.broadcast_to(v.options["frozen"], v.shape))
            for v in problem.variables
        )
        self._is_small = unknowns <= ONE_BY_ONE
        # The share of the loss to which the minimum is sought. The last digits of a large problem
        # would take far longer, and change nothing that can be seen.
        self.precision = 1e-11 if self._is_small else 1e-7
        self._scales: Scales | None = None
        self._has_restarted = False
        self._windows = 0
        self.failures = 0  # the windows in a row that have found no lower loss
        self.fall = math.inf  # of the best cost, over the last two windows
        self._last_fall = math.inf
        self.begin()

    def begin(self) -> None:
        """Start, or start afresh, from the best point."""
        self.rate, self._unit, self._scales, self.failures = FIRST_RATE, 0.0, None, 0
        self._measure()
        self._restart()
        self._set_options()

    def observe(self, before: Point, after: Point) -> Point | None:
        """Note a step. At the end of a window, return the point to go on from."""
        self._steps += 1
        self._rises += after.cost > before.cost
        if after.finite and after.cost < self.best.cost:
            self.best = after
        blew_up = not after.finite or after.cost > self._opening + abs(self._opening) / 2
        if not blew_up and self._steps < self._length:
            if self._is_first_step:
                self._is_first_step = False
                self._set_betas()
            return None
        fall = self._opening - self.best.cost
        if not blew_up or fall > 0:
            self.fall, self._last_fall = fall + self._last_fall, fall
        self.failures = 0 if fall > 0 else self.failures + 1
        objective = self._problem.objective
        if self.failures == 3 and objective.may_choose_scheme and objective.scheme == "2-point":
            objective.scheme = "3-point"  # the error of one-sided differences may be in the way
            self.best = self._problem.evaluate(self.best.x)
        if blew_up or fall <= 0:
            self.rate = max(self.rate * LOWER, 1e-150)
            self._has_restarted, after = True, self.best
            self._restart()
        else:
            if self._is_finding_rate() and self._rises == 0:
                self.rate *= 4
            else:
                self.rate *= RAISE if self._rises <= 0.1 * self._steps else 1.0
                self._memory = min(self._memory + self._steps, LONGEST_MEMORY)
        self._windows += 1
        if fall > 0 and (self._windows % 10 == 0 or self._windows.bit_count() == 1):
            self._measure()
        self._set_options()
        return after

    def _is_finding_rate(self) -> bool:
        """A scale that the user gave says nothing about the rate, which may be far too low."""
        return self._has_given_scale and not self._has_restarted and self.rate < 1e100

    def _restart(self) -> None:
        optimizer, steps = self._problem.optimizer, self._problem.optimizer.steps
        for x, best in zip(self._problem.x, self.best.x, strict=True):
            x[...] = best
        optimizer.reset()
        optimizer.steps = steps
        self._memory, self._is_first_step = FIRST_MEMORY, True
        # Bias correction holds only for constant betas. In its place, the first step fills the
        # moments with its own gradient, and a high count makes the correction 1.
        for name, chosen in zip(self._problem.objective.names, self._chosen, strict=True):
            if "betas" in chosen:
                optimizer.state[name]["step"] = 100 * LONGEST_MEMORY

    def _measure(self) -> None:
        if not self._is_scaled:
            return
        problem, point, earlier = self._problem, self.best, self._scales
        with np.errstate(all="ignore"):
            if self._is_small:
                self._scales = measure_each(problem, point, earlier)
            else:
                self._scales = measure_all(problem, point, earlier, rounds=1 if earlier else 3)
            if not self._unit:
                # At a rate of 1, the steepest element would reach its own minimum in one step.
                pairs = zip(problem.steepest_slopes(point)[0], self._scales.widths, strict=True)
                self._unit = max(float((abs(g) * width).max(initial=0)) for g, width in pairs)

    def _set_options(self) -> None:
        problem = self._problem
        self._steps = self._rises = 0
        self._opening, self._length = self.best.cost, max(WINDOW, 0.3 * self._memory)
        scales = self._lr_scales() if self._scales else [1.0] * len(problem.groups)
        for group, chosen, scale in zip(problem.groups, self._chosen, scales, strict=True):
            values = {"lr": self.rate, "lr_scale": scale, "eps": 0.0, "nesterov": True}
            group.update({name: value for name, value in values.items() if name in chosen})
        self._set_betas()
        if not problem.optimizer.param_groups[0]["params"]:
            problem.optimizer.param_groups[0]["lr"] = self.rate  # which `optimizer.lr` reports

    def _set_betas(self) -> None:
        for group, chosen in zip(self._problem.groups, self._chosen, strict=True):
            if "betas" not in chosen:
                continue
            if self._is_first_step:
                group["betas"] = FIRST_BETAS
            elif group.get("nesterov"):
                group["betas"] = 1 - 1 / self._memory, BETA2
            else:  # without Nesterov's term, a long memory makes the steepest directions ring
                group["betas"] = 1 - 6 / (self._memory + 5 * FIRST_MEMORY), 0.99

    def _lr_scales(self) -> list[Any]:
        assert self._scales is not None
        share = LONGEST_STEP if self._is_small else LONGEST_STEP_OF_MANY
        longest, wanted = [], []
        for x, size, width in zip(self.best.x, *self._scales, strict=True):
            now = abs(widened(x)) if self._is_small else abs(widened(x)).max(initial=0)
            longest.append(share * np.maximum(size, now))
            wanted.append(self._unit * width)
        if not self._has_given_scale:
            # Once every element takes its longest step, a higher rate would change nothing.
            pairs = zip(longest, wanted, strict=True)
            rates = [np.max(a / np.where(b > 0, b, np.inf), initial=0) for a, b in pairs]
            self.rate = min(self.rate, float(max(rates)) or self.rate)
        return [np.minimum(b, a / self.rate) for a, b in zip(longest, wanted, strict=True)]


def is_auto(options: Mapping[str, Any]) -> bool:
    return isinstance(lr := options.get("lr"), str) and lr == "auto"
