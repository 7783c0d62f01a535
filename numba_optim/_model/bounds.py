"""Bounds: the forms that they come in, and the form that the kernels clip to."""

from typing import Any

import numpy as np

from .._base.arrays import Array
from .._base.values import pair
from .._kernels.formats import DType, compute_dtype, native
from .._kernels.operands import HIGH, LOW


def _bound(value: Any, name: str) -> float | Array | None:
    if value is None:
        return None
    array = np.asarray(value)
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise TypeError(f"{name} holds {value!r}; each bound must be None, a number or an array")
    array = array.astype(np.float64, order="C")
    if np.isnan(array).any():
        raise ValueError(f"{name} holds NaN; use None or inf for no bound")
    array.flags.writeable = False  # an edit in place would go unnoticed
    return array if array.ndim else float(array)


def parse_bounds(value: Any, name: str) -> tuple[Any, Any] | None:
    if value is None:
        return None
    low, high = (_bound(bound, name) for bound in pair(value, name, "(low, high)"))
    if low is None or high is None:
        return None if low is high else (low, high)
    try:
        crossed = np.any(low > high)
    except ValueError as error:
        raise ValueError(f"the shapes in {name} do not broadcast together: {error}") from None
    if crossed:
        raise ValueError(f"{name} has a lower bound above its upper bound; pass (low, high)")
    return low, high


def round_inward(bounds: tuple[Any, Any], dtype: DType, label: str) -> list[Array | None]:
    """The tightest bounds that `dtype` holds exactly, so that no stored value can pass them."""
    if dtype.kind == "c":
        raise ValueError(f"{label} is complex, so it cannot have bounds; put it in a group without")
    dtype = native(dtype)
    rounded: list[Array | None] = []
    empty = False
    for bound, inward in zip(bounds, (np.inf, -np.inf), strict=True):
        if bound is None:
            rounded.append(None)
            continue
        exact = np.asarray(bound)
        with np.errstate(over="ignore", under="ignore"):
            nearest = exact.astype(dtype)
            outside = np.less if inward > 0 else np.greater
            neighbour = np.nextafter(nearest, np.asarray(inward, dtype))
        inside = np.where(outside(nearest.astype(np.float64), exact), neighbour, nearest)
        rounded.append(inside.astype(compute_dtype(dtype)))
        empty |= bool(np.any(rounded[-1] == inward))
    low, high = rounded
    if empty or (low is not None and high is not None and (low > high).any()):
        raise ValueError(f"the bounds of {label} hold no finite {dtype} value; widen them")
    return rounded


def bound_operands(bounds: tuple[Any, Any] | None, dtype: DType, label: str) -> dict[int, Array]:
    sides = zip((LOW, HIGH), round_inward(bounds, dtype, label), strict=True) if bounds else ()
    return {operand: side for operand, side in sides if side is not None}
