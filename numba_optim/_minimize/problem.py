"""A `minimize` problem: the working copy of x, and calls to the user's functions."""

import copy
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._bind.leaves import as_gradient
from .._errors import warn
from .._gradients import Patch, SparseRows
from .._inputs.arrays import Array, hides_elements, host_view
from .._inputs.limits import round_inward, unit_of
from .._inputs.trees import Node, match, outline, rebuild
from .._inputs.values import plain
from .._optimizer import Optimizer


class Point(NamedTuple):
    x: list[Array]
    fun: float
    jac: list[Any]  # None where there is no gradient
    free: list[Any]  # the same, with zero for frozen elements
    norm: float  # of `free`
    finite: bool


class Limits(NamedTuple):
    """What holds one array of x back."""

    label: str
    options: dict[str, Any]
    low: Array | None = None
    high: Array | None = None


def _is_vector(value: object) -> bool:
    listed = isinstance(value, list) and value
    return bool(listed) and all(isinstance(n, numbers.Number) for n in listed)  # type: ignore[union-attr]


def _working_copy(value: object) -> Array:
    array: Array = np.array(value, subok=True)  # so that a unit is kept, and a mask refused
    return array.astype(np.float64) if array.dtype.kind in "iub" else array


def _squares(array: Array) -> float:
    wide = np.asarray(array, complex if array.dtype.kind == "c" else float)
    return float(np.vdot(wide, wide).real)


class Problem:
    def __init__(
        self,
        fun: Callable[..., Any],
        x0: object,
        args: object,
        jac: Any,
        optimizer: type[Optimizer] | Optimizer,
        options: dict[str, Any],
        through_scipy: bool,
    ) -> None:
        if jac is not True and not callable(jac):
            raise TypeError(
                f"jac is {jac!r}; it must be a function that gives the gradient, or True if fun "
                "returns (loss, gradient)"
            )
        self._fun, self._jac, self._args = fun, jac, args if isinstance(args, tuple) else (args,)
        self._root, self.evaluations = outline(x0, is_leaf=_is_vector), 0
        leaves = list(self._root.leaves())
        self._x = [_working_copy(leaf.value) for leaf in leaves]
        options = {**options, "bounds": as_low_high(options["bounds"], self._x, through_scipy)}
        if isinstance(optimizer, Optimizer):
            self.optimizer = self._resumed(optimizer, options, leaves)
        else:
            if options.get("groups"):
                options["groups"] = self._rename_members(options["groups"], leaves)
            self.optimizer = optimizer(self.as_tree(self._x), **options)
        groups = {name: group for group in self.optimizer.param_groups for name in group["params"]}
        self._limits = []
        for leaf, x in zip(leaves, map(np.asarray, self._x), strict=True):
            group, label = groups[leaf.name], f"parameter {leaf.name!r}"
            sides = round_inward(group["bounds"], x.dtype, label) if group["bounds"] else []
            self._limits.append(Limits(label, dict(group), *sides))
            if sides:
                inside = np.clip(x, sides[0], sides[1])
                np.copyto(x, inside, "unsafe", where=np.logical_not(group["frozen"]))

    def _resumed(self, old: Optimizer, options: dict[str, Any], leaves: list[Node]) -> Optimizer:
        """A copy, so that one result can be resumed more than once."""
        bounds, resumed = options.pop("bounds"), copy.deepcopy(old)
        if options or isinstance(bounds, Mapping):
            raise TypeError(
                f"{next(iter(options), 'bounds')} cannot be passed with an optimizer that goes on "
                "with its own options; edit its param_groups"
            )
        for group in resumed.param_groups if bounds is not None else ():
            group["bounds"] = bounds
        resumed.lr  # noqa: B018  Reading it checks the edits.
        arrays = {leaf.name: leaf.value for leaf in outline(resumed.params).leaves()}
        ours = {leaf.name: x.shape for leaf, x in zip(leaves, self._x, strict=True)}
        if ours != {name: array.shape for name, array in arrays.items()}:
            raise ValueError("x0 has other names or shapes than the optimizer; pass x0=result.x")
        for leaf, x in zip(leaves, self._x, strict=True):
            arrays[leaf.name][...] = x
        self._x = [arrays[leaf.name] for leaf in leaves]
        return resumed

    def _rename_members(self, groups: object, leaves: list[Node]) -> object:
        """A group may name an array of x0, of which the optimizer only sees the copy."""
        copies = {id(leaf.value): x for leaf, x in zip(leaves, self._x, strict=True)}
        root = outline(plain(groups))

        def renamed(leaf: Node) -> object:
            is_member = leaf.name.split("/")[1:2] == ["params"]
            return copies.get(id(leaf.value), leaf.value) if is_member else leaf.value

        return rebuild(root, map(renamed, root.leaves()))

    def as_tree(self, leaves: list[Any]) -> Any:
        return leaves[0] if self._root.children is None else rebuild(self._root, leaves)

    def evaluate(self) -> Point:
        """Call the user's functions on copies of the current x, which they may keep or change."""
        x = [array.copy() for array in self._x]
        self.evaluations += 1
        loss = self._fun(self.as_tree([array.copy() for array in x]), *self._args)
        if self._jac is not True:
            gradient = self._jac(self.as_tree([array.copy() for array in x]), *self._args)
        elif isinstance(loss, tuple | list) and len(loss) == 2:
            loss, gradient = loss
        else:
            raise TypeError("with jac=True, fun must return a pair: (loss, gradient)")
        value = float(loss) if isinstance(loss, float) else _as_loss(loss)
        leaves = match(self._root, gradient, "the gradient does not mirror x0")
        jac, free, squares, size = [], [], 0.0, 0.0
        for leaf, array, limits in zip(leaves, x, self._limits, strict=True):
            jac.append(dense := None if leaf is None else _dense(leaf, array, limits.label))
            if dense is not None:
                if (frozen := limits.options["frozen"]) is not False:
                    dense = np.where(frozen, np.zeros_like(dense), dense)
                squares += _squares(dense)
            free.append(dense)
            size += _squares(array)
        if all(each is None for each in jac):
            raise ValueError("jac gave None for every parameter; it must return the gradient")
        # A sum of squares can overflow though its terms are finite.
        arrays = (array for array in (*x, *free) if array is not None)
        finite = math.isfinite(squares + size) or all(np.isfinite(a).all() for a in arrays)
        return Point(x, value, jac, free, math.sqrt(squares), finite and math.isfinite(value))

    def is_worse(self, loss: float, than: float) -> bool:
        """A problem that maximizes in some groups only has no worse."""
        directions = {limits.options["maximize"] for limits in self._limits}
        return len(directions) == 1 and (loss < than if directions.pop() else loss > than)

    def projected_gradient(self, point: Point) -> float:
        """The largest element of the gradient, once cut to the room that the limits leave."""
        largest = 0.0
        for given, gradient, limits in zip(point.x, point.free, self._limits, strict=True):
            if gradient is None or gradient.size == 0:
                continue
            x = np.asarray(given, complex if given.dtype.kind == "c" else float)
            move = np.asarray(gradient, x.dtype) * (1.0 if limits.options["maximize"] else -1.0)
            if (most := limits.options["max_abs"]) is not None:
                move = move.conj() if limits.options["conjugate_grad"] else move
                reach = np.maximum(np.abs(x + move) / most, 1.0)
                move = np.where((reach > 1) & (move != 0), (x + move) / reach - x, move)
            if limits.low is not None:
                move = np.maximum(move, np.minimum(limits.low - x, 0))
            if limits.high is not None:
                move = np.minimum(move, np.maximum(limits.high - x, 0))
            largest = max(largest, float(np.abs(move).max()))
        return largest


def _as_loss(loss: object) -> float:
    value = np.asarray(math.nan if hides_elements(loss) else loss)
    if value.size != 1 or not np.can_cast(value.dtype, np.float64, "same_kind"):
        raise ValueError(
            f"fun returned {value.dtype} of shape {value.shape}; it must return one real number"
        )
    return float(value.item())


def _dense(given: Any, x: Array, label: str) -> Array:
    """A copy, since a function may return the same buffer at every call."""
    if type(given) is np.ndarray and given.shape == x.shape and given.dtype is x.dtype:
        return given.copy()
    if isinstance(given, SparseRows | Patch):
        raise TypeError(
            f"the gradient of {label} is {type(given).__name__}; minimize needs a dense one"
        )
    return np.array(as_gradient(given, host_view(x), label, None).values.owner)


def _is_pair(value: Any, through_scipy: bool) -> bool:
    sized = isinstance(value, Sequence) or (isinstance(value, np.ndarray) and value.ndim > 0)
    pair = sized and len(value) == 2
    return pair and all(np.size(s) == 1 if through_scipy else np.ndim(s) == 0 for s in value)


def as_low_high(bounds: Any, x: list[Array], through_scipy: bool) -> Any:
    """Any form of `bounds`, as one that the optimizers take. SciPy's callers mean L-BFGS-B's."""
    bounds = list(bounds) if isinstance(bounds, Iterator) else bounds
    listed = isinstance(bounds, Sequence | np.ndarray)
    if not (listed and all(_is_pair(each, through_scipy) for each in bounds)):
        return bounds
    shape, size = x[0].shape, x[0].size if len(x) == 1 else None
    if isinstance(bounds, tuple) and len(bounds) == 2 and not (through_scipy and size == 2):
        if size != 2:
            return bounds
        raise ValueError(
            "bounds is a tuple of two pairs and x has two elements, so it could be (low, high) or "
            "a pair for each element; pass a list of pairs, or scipy.optimize.Bounds(low, high)"
        )
    if through_scipy and len(bounds) == 1:
        shape, size = (), 1
    if len(bounds) != size:
        raise ValueError(
            f"bounds has {len(bounds)} pairs, but x0 is not one array of {len(bounds)} elements; "
            "pass a pair for each element, or the tuple (low, high)"
        )
    arrays = isinstance(bounds, list) and all(isinstance(each, np.ndarray) for each in bounds)
    if size == 2 and arrays and not through_scipy:
        warn(
            "bounds is a list of two arrays, which is read as a pair for each element and not as "
            "[low, high]; to say which, pass scipy.optimize.Bounds(low, high) or a list of tuples"
        )
    if any(unit_of(side) is not None for each in bounds for side in each):
        raise ValueError("a pair for each element cannot have units; pass the tuple (low, high)")
    lows = [-np.inf if low is None else np.asarray(low).item() for low, _ in bounds]
    highs = [np.inf if high is None else np.asarray(high).item() for _, high in bounds]
    return np.reshape(lows, shape), np.reshape(highs, shape)
