"""A `minimize` problem: the working copy of x, its bounds, and calls to the user's functions."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._base.arrays import Array, hides_elements, host_view
from .._base.trees import match, outline, rebuild
from .._errors import warn
from .._gradients import SparseRows
from .._model.bounds import round_inward, unit_of
from .._model.gradients import as_gradient
from .._optimizer import Optimizer


class Point(NamedTuple):
    x: list[Array]
    fun: float
    jac: list[Any]  # None where there is no gradient
    finite: bool


def _is_vector(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(n, numbers.Number) for n in value)
    )


def _working_copy(value: Any) -> Array:
    array: Array = np.array(value, subok=True)  # so that a unit is kept, and a mask refused
    return array.astype(np.float64) if array.dtype.kind in "iub" else array


class Problem:
    def __init__(
        self,
        fun: Callable[..., Any],
        x0: Any,
        args: Any,
        jac: Any,
        bounds: Any,
        optimizer: type[Optimizer],
        options: dict[str, Any],
    ) -> None:
        if jac is not True and not callable(jac):
            raise TypeError(
                f"jac is {jac!r}; it must be a function that gives the gradient, or True if fun "
                "returns (loss, gradient)"
            )
        self._fun, self._jac, self._args = fun, jac, args if isinstance(args, tuple) else (args,)
        self._root = outline(x0, is_leaf=_is_vector)
        leaves = list(self._root.leaves())
        self._labels = [f"parameter {leaf.name!r}" for leaf in leaves]
        self._x = [_working_copy(leaf.value) for leaf in leaves]
        if options.get("groups"):
            options = {**options, "groups": self._rename_members(options["groups"], leaves)}
        self.optimizer = optimizer(
            self.as_tree(self._x), bounds=as_low_high(bounds, self._x), **options
        )
        groups = {name: group for group in self.optimizer.param_groups for name in group["params"]}
        self._options = [groups[leaf.name] for leaf in leaves]
        self._bounds = [
            round_inward(group["bounds"], x.dtype, label) if group["bounds"] else [None, None]
            for x, label, group in zip(self._x, self._labels, self._options, strict=True)
        ]
        for x, (low, high) in zip(self._x, self._bounds, strict=True):
            if low is not None or high is not None:
                np.clip(np.asarray(x), low, high, out=np.asarray(x))

    def _rename_members(self, groups: Any, leaves: list[Any]) -> Any:
        """A group may name an array of x0, of which the optimizer only sees the copy."""
        copies = {id(leaf.value): x for leaf, x in zip(leaves, self._x, strict=True)}
        root = outline(groups)
        return rebuild(
            root,
            [
                copies.get(id(value), value) if name.split("/")[1:2] == ["params"] else value
                for name, value, _ in root.leaves()
            ],
        )

    def as_tree(self, leaves: list[Any]) -> Any:
        return rebuild(self._root, leaves)

    def evaluate(self) -> Point:
        """Call the user's functions on copies of the current x, which they may keep or change."""
        x = [array.copy() for array in self._x]
        loss = self._fun(self.as_tree([array.copy() for array in x]), *self._args)
        if self._jac is not True:
            gradient = self._jac(self.as_tree([array.copy() for array in x]), *self._args)
        elif isinstance(loss, tuple | list) and len(loss) == 2:
            loss, gradient = loss
        else:
            raise TypeError("with jac=True, fun must return a pair: (loss, gradient)")
        value = np.asarray(loss)
        if hides_elements(loss):
            value = np.array(np.nan)
        if value.size != 1 or not np.can_cast(value.dtype, np.float64, "same_kind"):
            raise ValueError(
                f"fun returned {value.dtype} of shape {value.shape}; it must return one real number"
            )
        leaves = match(self._root, gradient, "the gradient does not mirror x0")
        jac = [self._dense(*each) for each in zip(leaves, x, self._labels, strict=True)]
        if all(each is None for each in jac):
            raise ValueError("jac gave None for every parameter; it must return the gradient")
        finite = all(np.isfinite(a).all() for a in (value, *x, *jac) if a is not None)
        return Point(x, float(value.item()), jac, bool(finite))

    @staticmethod
    def _dense(given: Any, x: Array, label: str) -> Array | None:
        if isinstance(given, SparseRows):
            raise TypeError(f"the gradient of {label} is SparseRows; minimize needs a dense one")
        # A copy, since a function may return the same buffer at every call.
        return (
            None
            if given is None
            else np.array(as_gradient(given, host_view(x), label, None).values.owner)
        )

    def is_worse(self, loss: float, than: float) -> bool:
        """A problem that maximizes in some groups only has no worse."""
        directions = {group["maximize"] for group in self._options}
        return len(directions) == 1 and (loss < than if directions.pop() else loss > than)

    def projected_gradient(self, point: Point) -> float:
        """The largest element of the gradient, once cut to the room that the bounds leave."""
        largest = 0.0
        for x, gradient, (low, high), group in zip(
            point.x, point.jac, self._bounds, self._options, strict=True
        ):
            if gradient is None or gradient.size == 0:
                continue
            move = gradient.astype(complex if gradient.dtype.kind == "c" else float)
            move = move if group["maximize"] else -move
            if low is not None:
                move = np.maximum(move, low - np.asarray(x, float))
            if high is not None:
                move = np.minimum(move, high - np.asarray(x, float))
            largest = max(largest, float(np.abs(move).max()))
        return largest


def _is_pair(value: Any) -> bool:
    sized = isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return sized and len(value) == 2 and all(np.ndim(side) == 0 for side in value)


def as_low_high(bounds: Any, x: list[Array]) -> Any:
    """Any of the three forms of `bounds`, as the optimizers' `(low, high)`."""
    if hasattr(bounds, "lb") and hasattr(bounds, "ub"):
        return tuple(
            side.item() if side.size == 1 else side
            for side in map(np.asanyarray, (bounds.lb, bounds.ub))
        )
    if not isinstance(bounds, tuple | list | np.ndarray) or not all(map(_is_pair, bounds)):
        return bounds
    shape, size = x[0].shape, x[0].size if len(x) == 1 else None
    if isinstance(bounds, tuple) and len(bounds) == 2:
        if size != 2:
            return bounds
        raise ValueError(
            "bounds is a tuple of two pairs and x has two elements, so it could be (low, high) or "
            "a pair for each element; pass a list of pairs, or scipy.optimize.Bounds(low, high)"
        )
    if len(bounds) != size:
        raise ValueError(
            f"bounds has {len(bounds)} pairs, but x0 is not one array of {len(bounds)} elements; "
            "pass a pair for each element, or the tuple (low, high)"
        )
    if (
        size == 2
        and isinstance(bounds, list)
        and all(isinstance(each, np.ndarray) for each in bounds)
    ):
        warn(
            "bounds is a list of two arrays, which is read as a pair for each element and not as "
            "[low, high]; to say which, pass scipy.optimize.Bounds(low, high) or a list of tuples"
        )
    if any(unit_of(side) is not None for each in bounds for side in each):
        raise ValueError("a pair for each element cannot have units; pass the tuple (low, high)")
    lows = [-np.inf if low is None else low for low, _ in bounds]
    highs = [np.inf if high is None else high for _, high in bounds]
    return np.reshape(lows, shape), np.reshape(highs, shape)
