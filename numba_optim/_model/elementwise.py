"""The options, besides bounds, that may have a value for each element."""

from typing import Any

import numpy as np

from .._base.arrays import Array, hides_elements
from .._base.values import flag, non_negative, number
from .._kernels.formats import DType, compute_dtype
from .._kernels.operands import FROZEN, MAX_ABS, RATE
from .bounds import round_inward, unit_of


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


def parse_lr_scale(value: Any, name: str) -> float | Array:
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


def rate_operands(scale: float | Array, dtype: DType, label: str) -> dict[int, Array]:
    if not isinstance(scale, np.ndarray):
        return {}
    real = compute_dtype(_real(dtype))
    if scale.max(initial=0) > np.finfo(real).max:
        raise ValueError(f"lr_scale is too large for {label}, which is computed in {real}")
    return {RATE: scale.astype(real)}


def frozen_operands(frozen: bool | Array, dtype: DType, label: str) -> dict[int, Array]:
    return {} if frozen is False else {FROZEN: np.asarray(frozen)}


def max_abs_operands(most: float | Array | None, dtype: DType, label: str) -> dict[int, Array]:
    inward = None if most is None else round_inward((None, most), _real(dtype), label)[1]
    return {} if inward is None else {MAX_ABS: inward}
