"""The user's functions: calling them on a tree, and checking what they return."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from .._bind.leaves import as_gradient
from .._gradients import Patch, SparseRows
from .._inputs.arrays import Array, hides_elements, host_view
from .._inputs.trees import match, outline, rebuild
from .labels import in_order, labels_of

Gradients = list[Any]  # an array for each parameter, or None where there is no gradient
SCHEMES = ("2-point", "3-point")
SINGLES = 3  # so many different losses do not all fit a float32 by chance


def _is_vector(value: object) -> bool:
    listed = isinstance(value, list) and value
    return bool(listed) and all(isinstance(n, numbers.Number) for n in listed)  # type: ignore[union-attr]


def _working_copy(value: object) -> Array:
    array: Array = np.array(value, subok=True)  # so that a unit is kept, and a mask refused
    return array.astype(np.float64) if array.dtype.kind in "iub" else array


def widened(array: Any) -> Array:
    """In float64 or complex128, and with no unit. It is a copy only if it has to be."""
    wide: Array = np.asarray(array, complex if array.dtype.kind == "c" else float)
    return wide


def epsilon_of(dtype: np.dtype[Any]) -> float:
    return 0.0 if dtype.kind in "iub" else float(np.spacing(np.ones((), dtype).real))


class Objective:
    """`fun` and `jac` as functions of a list of arrays, one for each leaf of `x0`."""

    def __init__(self, fun: Callable[..., Any], x0: object, args: object, jac: Any) -> None:
        self.may_choose_scheme = jac is None or jac is False
        jac = "2-point" if self.may_choose_scheme else jac
        self.scheme = jac if isinstance(jac, str) else None  # of finite differences
        if not (jac is True or callable(jac) or self.scheme in SCHEMES):
            raise TypeError(
                f"jac is {jac!r}; it must be a function that gives the gradient, True if fun "
                'returns (loss, gradient), or None, "2-point" or "3-point" for finite differences'
            )
        self._fun, self._jac, self._args = fun, jac, args if isinstance(args, tuple) else (args,)
        self._root = outline(x0, is_leaf=_is_vector)
        self._is_lone = self._root.children is None
        self.leaves = list(self._root.leaves())
        self.names = [leaf.name for leaf in self.leaves]
        self.labels = [labels_of(leaf.value) for leaf in self.leaves]
        self.nfev = self.njev = 0
        self.failure: Exception | None = None  # the last error that `fun` or `jac` raised
        self.forgives = False  # whether such an error counts as a loss of NaN
        self._epsilon = 2.0**-52
        self._singles: set[float] | None = set()  # some losses, while all have fitted a float32

    @property
    def epsilon(self) -> float:
        """Of the coarsest type that a loss or a gradient has come in, be it behind `.item()`."""
        is_single = self._singles is not None and len(self._singles) >= SINGLES
        return max(self._epsilon, 2.0**-23 * is_single)

    def note_error(self, relative: float) -> None:
        self._epsilon = max(self._epsilon, relative)

    def copy_of_x0(self) -> list[Array]:
        return [_working_copy(leaf.value) for leaf in self.leaves]

    def as_tree(self, leaves: list[Any]) -> Any:
        return leaves[0] if self._is_lone else rebuild(self._root, leaves)

    def copied_tree(self, x: list[Array]) -> Any:
        """For the user's functions, which may keep it or change it."""
        return x[0].copy() if self._is_lone else rebuild(self._root, [each.copy() for each in x])

    def _call(self, function: Any, x: list[Array], copy: bool = True) -> Any:
        try:
            return function(self.copied_tree(x) if copy else self.as_tree(x), *self._args)
        except Exception as error:
            self.failure = error
            if not self.forgives:
                raise
        nothing = self.as_tree([np.full_like(each, math.nan) for each in x])
        if function is self._jac:
            return nothing
        return (math.nan, nothing) if self._jac is True else math.nan

    def loss(self, x: list[Array]) -> float:
        self.nfev += 1
        returned = self._call(self._fun, x)
        loss = self._as_loss(_as_pair(returned)[0] if self._jac is True else returned)
        if self._singles is not None and math.isfinite(loss):
            if math.ldexp(math.frexp(loss)[0], 24) % 1:
                self._singles = None
            elif len(self._singles) < SINGLES:
                self._singles.add(loss)
        return loss

    def loss_and_gradients(self, x: list[Array], keep: bool = True) -> tuple[float, Gradients]:
        """Without `keep`, the last call gets the arrays themselves, and may change them."""
        self.nfev += 1
        self.njev += 1
        loss = self._call(self._fun, x, keep or self._jac is not True)
        if self._jac is True:
            loss, tree = _as_pair(loss)
        else:
            tree = self._call(self._jac, x, keep)
        value = float(loss) if isinstance(loss, float) else self._as_loss(loss)
        if self._is_lone and tree is not None:
            return value, [self._dense(tree, x[0], 0)]
        given = match(self._root, tree, "the gradient does not mirror x0")
        if all(each is None for each in given):
            raise ValueError("jac gave None for every parameter; it must return the gradient")
        return value, [None if g is None else self._dense(g, x[k], k) for k, g in enumerate(given)]

    def _as_loss(self, loss: object) -> float:
        value = np.asarray(math.nan if hides_elements(loss) else loss)
        if value.size != 1 or not np.can_cast(value.dtype, np.float64, "same_kind"):
            raise ValueError(
                f"fun returned {value.dtype} of shape {value.shape}; it must return one real number"
            )
        self._note_precision(value.dtype)
        return float(value.item())

    def _note_precision(self, dtype: np.dtype[Any]) -> None:
        if dtype.itemsize < (16 if dtype.kind == "c" else 8):
            self.note_error(epsilon_of(dtype))

    def _dense(self, given: Any, x: Array, slot: int) -> Array:
        """A copy, since a function may return the same buffer at every call."""
        if type(given) is np.ndarray and given.shape == x.shape and given.dtype is x.dtype:
            return given.copy()
        label = f"parameter {self.names[slot]!r}"
        if isinstance(given, SparseRows | Patch):
            raise TypeError(
                f"the gradient of {label} is {type(given).__name__}; minimize needs a dense one"
            )
        given = in_order(given, self.labels[slot], f"the gradient of {label}")
        if x.size == 1 and {x.shape, np.shape(given)} == {(), (1,)}:  # as SciPy allows
            given = np.reshape(given, x.shape)
        dense = np.array(as_gradient(given, host_view(x), label, None).values.owner)
        self._note_precision(dense.dtype)
        return dense


def _as_pair(returned: Any) -> Any:
    if isinstance(returned, tuple | list) and len(returned) == 2:
        return returned
    raise TypeError("with jac=True, fun must return a pair: (loss, gradient)")
