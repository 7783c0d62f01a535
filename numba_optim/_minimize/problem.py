"""A `minimize` problem: the optimizer, its working copy of x, and the loss at a point."""

import copy
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._inputs.arrays import Array
from .._inputs.trees import outline, rebuild
from .._inputs.values import plain
from .._optimizer import Optimizer
from .bound_forms import as_low_high
from .differences import differentiate
from .labels import option_in_order
from .objective import Gradients, Objective, epsilon_of, widened
from .variable import Variable, squares


class Point(NamedTuple):
    x: list[Array]
    fun: float  # what the user sees: the loss with its l1 penalty
    cost: float  # what the steps lower: that with L2 decay too, and negated for `maximize`
    jac: Gradients
    norm: float  # of the projected gradient
    finite: bool


def prepare_options(
    objective: Objective, x: list[Array], options: dict[str, Any], through_scipy: bool
) -> dict[str, Any]:
    """The user's options, as they apply to `x`, the working copy of x0."""
    if any(objective.labels):
        options = {k: option_in_order(v, objective.labels, k) for k, v in options.items()}
    options = {**options, "bounds": as_low_high(options["bounds"], x, through_scipy)}
    if options.get("groups"):
        # A group may name an array of x0, of which the optimizer only sees the copy.
        copies = {id(leaf.value): array for leaf, array in zip(objective.leaves, x, strict=True)}
        root = outline(plain(options["groups"]))
        values = []
        for leaf in root.leaves():
            is_member = leaf.name.split("/")[1:2] == ["params"]
            values.append(copies.get(id(leaf.value), leaf.value) if is_member else leaf.value)
        options["groups"] = rebuild(root, values)
    return options


def resume(old: Optimizer, x0: dict[str, Array], options: dict[str, Any]) -> Optimizer:
    """A copy that stands at `x0`, so that one result can be resumed more than once."""
    bounds, resumed = options.pop("bounds"), copy.deepcopy(old)
    if options or isinstance(bounds, Mapping):
        raise TypeError(
            f"{next(iter(options), 'bounds')} cannot be passed with an optimizer that goes on "
            "with its own options; edit its param_groups, or leave out optimizer="
        )
    for group in resumed.param_groups if bounds is not None else ():
        group["bounds"] = bounds
    resumed.lr  # noqa: B018  Reading it checks the edits.
    arrays = arrays_of(resumed)
    if {name: x.shape for name, x in x0.items()} != {name: x.shape for name, x in arrays.items()}:
        raise ValueError("x0 has other names or shapes than the optimizer; pass x0=result.x")
    for name, x in x0.items():
        arrays[name][...] = x
    return resumed


def arrays_of(optimizer: Optimizer) -> dict[str, Array]:
    return {leaf.name: leaf.value for leaf in outline(optimizer.params).leaves()}


class Problem:
    def __init__(self, objective: Objective, optimizer: Optimizer) -> None:
        self.objective, self.optimizer = objective, optimizer
        arrays = arrays_of(optimizer)
        groups = {name: group for group in optimizer.param_groups for name in group["params"]}
        self.x = [arrays[name] for name in objective.names]
        self.groups = [groups[name] for name in objective.names]
        self.variables = list(map(Variable, objective.names, self.x, self.groups))
        for variable, x in zip(self.variables, self.x, strict=True):
            variable.move_inside(x)
        signs = {variable.sign for variable in self.variables}
        # A problem that maximizes in some groups only seeks a saddle, and no loss is better.
        self.seeks_saddle = len(signs) > 1
        self.sign = max(signs)
        self.deadline = math.inf  # by `time.monotonic`
        self._has_terms = any(each.l1 is not None or each.l2 for each in self.variables)
        self._epsilon = max(epsilon_of(x.dtype) for x in self.x)

    @property
    def epsilon(self) -> float:
        """The relative rounding error of x and the loss."""
        return max(self._epsilon, self.objective.epsilon)

    @property
    def gradient_error(self) -> float:
        """The same for the gradient."""
        powers = {None: 1.0, "2-point": 1 / 2, "3-point": 2 / 3}
        return math.pow(self.epsilon, powers[self.objective.scheme])

    def count_unknowns(self) -> int:
        """The elements that are not frozen."""
        frozen = (np.broadcast_to(each.options["frozen"], each.shape) for each in self.variables)
        return sum(mask.size - int(np.count_nonzero(mask)) for mask in frozen)

    def evaluate(self, x: list[Array] | None = None) -> Point:
        """At `x`, which the point keeps, or at a copy of the optimizer's parameters."""
        x = [array.copy() for array in self.x] if x is None else x
        if self.objective.scheme:
            fun, jac = differentiate(self.objective, self.variables, x)
        else:
            fun, jac = self.objective.loss_and_gradients(x)
        total = others = 0.0
        for variable, array, gradient in zip(self.variables, x, jac, strict=False):
            if gradient is None:
                others += squares(array)
            elif variable.is_limited:
                projected, both = variable.projected_squares(
                    array, variable.without_frozen(gradient)
                )
                total, others = total + projected, others + both
            else:
                total += squares(variable.without_frozen(gradient))
                others += squares(array)
        # A sum of squares can overflow though its terms are finite.
        finite = math.isfinite(total + others) or self.first_nonfinite(x, jac) is None
        fun, cost = self._with_terms(x, fun) if self._has_terms else (fun, self.sign * fun)
        return Point(x, fun, cost, jac, math.sqrt(total), finite and math.isfinite(fun))

    def slopes_at(self, x: list[Array]) -> list[Array] | None:
        """`smooth_slopes`, or None if they are not finite. To spare a copy, it may spoil `x`."""
        if self.objective.scheme or any(each.l2 for each in self.variables):
            point = self.evaluate(x)
        else:
            fun, jac = self.objective.loss_and_gradients(x, keep=False)
            point = Point(x, fun, fun, jac, math.nan, math.isfinite(fun))
        slopes = self.smooth_slopes(point)
        return slopes if point.finite and all(np.isfinite(each).all() for each in slopes) else None

    def cost_at(self, x: list[Array]) -> float:
        """Without the gradient, where that saves calls. It is inf in place of NaN."""
        cost = self._with_terms(x, self.objective.loss(x))[1]
        return cost if math.isfinite(cost) else math.inf

    def _with_terms(self, x: list[Array], loss: float) -> tuple[float, float]:
        decay = 0.0
        for variable, array in zip(self.variables, x, strict=True):
            if variable.l1 is not None:
                loss += variable.sign * variable.penalty(array)
            if variable.l2:
                decay += variable.l2 / 2 * squares(array)
        return loss, self.sign * loss + decay

    def first_nonfinite(self, x: list[Array], jac: Gradients) -> str | None:
        """In words, the first element of x, or else of the gradient, that is inf or NaN."""
        pairs = zip(self.variables, jac, strict=True)
        free = [None if g is None else variable.without_frozen(g) for variable, g in pairs]
        for what, arrays in (("", x), ("the gradient of ", free)):
            for variable, array in zip(self.variables, arrays, strict=True):
                if array is not None and not (finite := np.isfinite(array)).all():
                    position = int(np.argmin(finite))
                    value = np.asarray(array).flat[position]
                    return f"{what}{variable.element(position)} is {value}"
        return None

    def meets_gtol(self, point: Point, gtol: float) -> bool:
        """Whether no element of the projected gradient is larger."""
        if point.norm > gtol * sum(x.size for x in point.x) ** 0.5 * 1.01 and point.norm < math.inf:
            return False  # since the largest element is at least the RMS
        return all(
            abs(variable.projected(x, gradient)).max(initial=0) <= gtol
            for variable, x, gradient in zip(self.variables, point.x, point.jac, strict=True)
            if gradient is not None
        )

    def smooth_slopes(self, point: Point) -> list[Array]:
        """The gradient of the cost without its l1 penalty. It may be the point's own arrays."""
        slopes = []
        for variable, x, gradient in zip(self.variables, point.x, point.jac, strict=True):
            slope = np.zeros_like(widened(x)) if gradient is None else variable.uphill(gradient)
            if variable.l2 and gradient is not None:
                slope = slope + variable.l2 * widened(x)
            slopes.append(np.asarray(variable.without_frozen(slope)))
        return slopes

    def steepest_slopes(self, point: Point) -> tuple[list[Array], list[Array]]:
        """The slope of the cost within the limits, and which elements are free to move."""
        slopes, frees = [], []
        for k, smooth in enumerate(self.smooth_slopes(point)):
            slope, free = self.variables[k].steepest(point.x[k], smooth)
            is_trained = point.jac[k] is not None
            slopes.append(slope if is_trained else smooth)
            frees.append(free if is_trained else np.zeros_like(free))
        return slopes, frees

    def moved(self, x: list[Array], moves: list[Any], stop_at_zero: bool = False) -> list[Array]:
        """New arrays of x + moves, within the limits."""
        arrays = []
        for variable, old, move in zip(self.variables, x, moves, strict=True):
            arrays.append(old.copy())
            new, before = np.asarray(arrays[-1]), np.asarray(old)
            np.add(new, move, out=new, casting="unsafe")
            if stop_at_zero and variable.l1 is not None:  # where the penalty has its corner
                crossed = (widened(new) * widened(before).conj()).real < 0
                np.copyto(new, 0, "unsafe", where=crossed & (variable.l1 > 0))
            if variable.frozen is not None:
                np.copyto(new, before, where=variable.frozen)
            variable.move_inside(new)
        return arrays
