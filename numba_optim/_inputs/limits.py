"""Bounds: the forms that they come in, and the form that the kernels clip to."""

from typing import Any

import numpy as np

from .._errors import warn
from .._kernels.formats import DType, compute_dtype, native
from .._kernels.operands import FROZEN, HIGH, LOW, MAX_ABS, PENALTY, RATE
from .arrays import Array, hides_elements
from .values import flag, non_negative, number, pair


def unit_of(value: object) -> object:
    """As astropy, pint and unyt give it. None for plain numbers."""
    return getattr(value, "unit", getattr(value, "units", None)) if hasattr(value, "to") else None


def _sides(value: Any, name: str) -> tuple[Any, Any]:
    if hasattr(value, "lb") and hasattr(value, "ub"):  # SciPy's, which makes a number an array
        sides = map(np.asanyarray, (value.lb, value.ub))
        value = [side.ravel()[0] if side.size == 1 else side for side in sides]
    return pair(value, name, "(low, high)")


def _magnitude(side: Any, unit: object, name: str) -> object:
    if unit_of(side) is None:
        return side
    try:
        converted = side.to(unit)
    except (ValueError, TypeError) as error:
        message = f"{name} is in {unit_of(side)}, which cannot be converted to {unit}"
        raise ValueError(message) from error
    return getattr(converted, "magnitude", converted)


def adapt_bounds(value: Any, members: list[Any], name: str) -> object:
    """Bring bounds into their parameters' unit, and warn if they can be read in two ways."""
    if value is None or not members:
        return value
    sides = _sides(value, name)
    per_element = isinstance(value, list) and all(isinstance(side, tuple) for side in sides)
    if per_element and any(tuple(member.shape) == (2,) for member in members):
        warn(
            f"{name} is a list of two tuples, which is read as (low, high) and not as a pair for "
            "each element; to say which, pass the tuple (lows, highs)"
        )
    if all(unit_of(side) is None for side in sides):
        return value
    unit, *others = map(unit_of, members)
    if any(other != unit for other in others):
        raise ValueError(f"{name} has a unit, and its parameters' units differ; give each a group")
    if unit is None:
        warn(
            f"{name} has a unit and its parameters have none, so it is ignored; pass plain numbers"
        )
    return tuple(_magnitude(side, unit_of(side) if unit is None else unit, name) for side in sides)


def _bound(value: Any, name: str) -> float | Array | None:
    if value is None:
        return None
    if hides_elements(value):
        raise ValueError(f"{name} has masked elements; fill them, with inf or -inf for no bound")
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
    sides = _sides(value, name)
    unit = next((unit for unit in map(unit_of, sides) if unit is not None), None)
    low, high = (_bound(_magnitude(side, unit, name), name) for side in sides)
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


def _as_array(value: Any, name: str, dtype: type) -> Array | None:
    """A copy that cannot be edited unnoticed, or None for a single value."""
    if type(value) is float or np.ndim(value) == 0:
        return None
    if hides_elements(value) or unit_of(value) is not None:
        raise ValueError(f"{name} has masked elements or a unit; pass a plain array")
    array = np.asarray(value)
    if array.size and not np.can_cast(array.dtype, dtype, "same_kind"):
        wanted = "True and False" if dtype is bool else "real numbers"
        raise TypeError(f"{name} has dtype {array.dtype}; it must hold {wanted}")
    copy: Array = array.astype(dtype, order="C")
    copy.flags.writeable = False
    return copy


def parse_factors(value: Any, name: str) -> float | Array:
    if (array := _as_array(value, name, float)) is None:
        return non_negative(value, name)
    if not (np.isfinite(array) & (array >= 0)).all():
        raise ValueError(f"{name} must be finite and at least 0 in every element")
    return array


def parse_frozen(value: Any, name: str) -> bool | Array:
    if (array := _as_array(value, name, bool)) is None:
        return flag(value[()] if isinstance(value, np.ndarray) else value, name)
    return array


def parse_max_abs(value: Any, name: str) -> float | Array | None:
    if value is None:
        return None
    array = _as_array(value, name, float)
    most = number(value, name) if array is None else array
    if not np.all(most > 0):
        raise ValueError(f"{name} is {value!r}; it must be positive, or None for no limit")
    return most


def _real(dtype: DType) -> DType:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def _as_computed(factors: Array, name: str, dtype: DType, label: str) -> Array:
    real = compute_dtype(_real(dtype))
    if factors.max(initial=0) > np.finfo(real).max:
        raise ValueError(f"{name} is too large for {label}, which is computed in {real}")
    return factors.astype(real, copy=False)


def rate_operands(scale: float | Array, dtype: DType, label: str) -> dict[int, Array]:
    if not isinstance(scale, np.ndarray):
        return {}
    return {RATE: _as_computed(scale, "lr_scale", dtype, label)}


def l1_operands(l1: float | Array, dtype: DType, label: str) -> dict[int, Array]:
    if not isinstance(l1, np.ndarray):
        return {}
    return {PENALTY: _as_computed(l1, "l1", dtype, label)}


def frozen_operands(frozen: bool | Array, dtype: DType, label: str) -> dict[int, Array]:
    return {} if frozen is False else {FROZEN: np.asarray(frozen)}


def max_abs_operands(most: float | Array | None, dtype: DType, label: str) -> dict[int, Array]:
    inward = None if most is None else round_inward((None, most), _real(dtype), label)[1]
    return {} if inward is None else {MAX_ABS: inward}
