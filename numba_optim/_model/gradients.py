"""Turning whatever the user passes as a gradient into something that the kernels can read."""

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._base import tensors
from .._base.arrays import Array, View, hides_elements, host_view, view_of
from .._gradients import Patch, SparseRows
from .._guards import let_through
from .._kernels.formats import compute_dtype, is_floating

Download = Callable[[View], Array] | None  # None if device arrays are not welcome
Index = tuple[int | slice, ...]  # with an item for each axis


class Gradient(NamedTuple):
    values: View
    part: Array | Index | None = None  # sparse rows' numbers, or a patch's index


def as_gradient(given: object, param: View, label: str, download: Download) -> Gradient:
    """Check and convert one gradient."""
    what = f"the gradient of {label}"
    if isinstance(given, SparseRows):
        return _sparse(given, param, what, download)
    if isinstance(given, Patch):
        return _patch(given, param, what, download)
    values = _numbers(given, param, what, download)
    if values.shape != param.shape:
        raise ValueError(f"{what} has shape {values.shape}; it must be {param.shape}")
    return Gradient(values)


def as_view(given: object, what: str, download: Download) -> View:
    """Describe an array that is only read."""
    if isinstance(given, View):
        return given
    if hides_elements(given):
        raise ValueError(
            f"{what} has masked elements, whose values would be used; pass its .filled(0)"
        )
    try:
        value = tensors.by_value(given) if tensors.is_tensor(given) else given
        view = view_of(value, what) if download else None
        return view if view is not None and view.on_device else host_view(np.asarray(value))
    except ValueError as error:
        let_through(error)
        raise ValueError(f"{what} is not a rectangular array: {error}") from error
    except (TypeError, RuntimeError) as error:
        let_through(error)
        raise TypeError(
            f"{what}, a {type(given).__name__}, cannot be read as an array: {error}"
        ) from error


def values_of(given: object, what: str) -> Array:
    """The numbers in anything that `np.asarray` takes, or in a tensor, on the host."""
    tensor: Any = given
    values: Array = as_view(tensor.cpu() if tensors.is_tensor(given) else given, what, None).owner
    if not np.can_cast(values.dtype, np.clongdouble, "same_kind") and not is_floating(values.dtype):
        raise TypeError(
            f"{what} is a {type(given).__name__}; it must be a NumPy array, or like one"
        )
    return values


def _on_host(view: View, download: Download) -> Array:
    array: Array = download(view) if download and view.on_device else view.owner
    return array


def _numbers(given: object, param: View, what: str, download: Download) -> View:
    view = as_view(given, what, download)
    if view.dtype.kind == "c" and param.dtype.kind != "c":
        raise TypeError(f"{what} is complex and the parameter is real; pass its .real")
    if is_floating(view.dtype):
        return view
    wanted = compute_dtype(param.dtype)
    if not np.can_cast(view.dtype, wanted, "same_kind"):
        raise TypeError(f"{what} has dtype {view.dtype}; it must hold numbers")
    if view.dtype.char in "gG":  # a long double may fit float32 only once it is unscaled
        wanted = np.promote_types(wanted, np.float64)
    return host_view(_on_host(view, download).astype(wanted))


def _sparse(given: SparseRows, param: View, what: str, download: Download) -> Gradient:
    if not param.shape:
        raise ValueError(f"{what} is SparseRows, but a 0-d array has no rows; pass a number")
    length, row_shape = param.shape[0], param.shape[1:]
    indices = _on_host(as_view(given.indices, f"the indices in {what}", download), download)
    values = _numbers(given.values, param, what, download)
    if indices.dtype.kind == "b":
        if indices.shape != (length,):
            raise IndexError(
                f"the mask in {what} has shape {indices.shape}; it must be {(length,)}"
            )
        indices = np.flatnonzero(indices)
    if indices.size and indices.dtype.kind not in "iu":
        raise TypeError(f"the indices in {what} have dtype {indices.dtype}; they must be integers")
    if values.shape != indices.shape + row_shape:
        raise ValueError(
            f"the values in {what} have shape {values.shape}; for indices of shape "
            f"{indices.shape} it must be {indices.shape + row_shape}"
        )
    lowest, highest = (int(indices.min()), int(indices.max())) if indices.size else (0, -1)
    if lowest < -length or highest >= length:
        row = highest if highest >= length else lowest
        raise IndexError(f"{what} names row {row}, but the parameter has {length} rows")
    rows = indices.astype(np.int64).ravel()
    if values.on_device and indices.ndim == 1 and np.unique(rows % (length or 1)).size == rows.size:
        return Gradient(values, rows)
    # In the form in which compiled code can add up repeated rows.
    dtype = np.promote_types(compute_dtype(values.dtype), compute_dtype(param.dtype))
    flat = np.require(_on_host(values, download), dtype, ["C", "A"]).reshape(rows.size, *row_shape)
    return Gradient(host_view(flat), rows)


def _patch(given: Patch, param: View, what: str, download: Download) -> Gradient:
    items = given.index if isinstance(given.index, tuple) else (given.index,)
    for item in items:
        whole = hasattr(item, "__index__") and not isinstance(item, bool | np.bool_)
        if not (
            (whole and np.ndim(item) == 0) or item is None or item is ... or isinstance(item, slice)
        ):
            raise TypeError(
                f"the index in {what} holds a {type(item).__name__}; a Patch takes integers, "
                "slices and ..., and SparseRows takes a list of rows"
            )
    items = tuple(operator.index(item) if hasattr(item, "__index__") else item for item in items)
    try:
        shape = np.broadcast_to(0, param.shape)[items].shape
    except (IndexError, TypeError, ValueError) as error:
        let_through(error)
        raise type(error)(
            f"the index in {what} does not suit shape {param.shape}: {error}"
        ) from None
    values = _numbers(given.values, param, what, download)
    if values.shape != shape:
        raise ValueError(
            f"the values in {what} have shape {values.shape}, and its index selects {shape} of "
            f"{param.shape}; note that a slice stops at the array's edge"
        )
    rest = (slice(None),) * (len(param.shape) - sum(i is not None and i is not ... for i in items))
    at = items.index(...) if ... in items else len(items)
    spelled = (*items[:at], *rest, *items[at + 1 :])
    kept = [item is not None for item in spelled if not isinstance(item, int)]  # not the new axes
    shape, strides = (tuple(itertools.compress(each, kept)) for each in (shape, values.strides))
    index = tuple(item for item in spelled if item is not None)
    return Gradient(values._replace(shape=shape, strides=strides), index)


def as_grad_scale(given: object, download: Download) -> float | View:
    """A positive number, or a float on the device, which is then checked there."""
    scale = given if type(given) is float else _one_value(given, "grad_scale", download, "f")
    if not isinstance(scale, View) and not (0 < scale < math.inf and 1 / scale < math.inf):
        raise ValueError(f"grad_scale is {scale}; it must be positive and finite")
    return scale


def as_found_inf(given: object, download: Download) -> bool | View:
    if type(given) is bool:
        return given
    found = _one_value(given, "found_inf", download, "biuf")
    return found if isinstance(found, View) else bool(found)


def _one_value(given: object, what: str, download: Download, device_kinds: str) -> float | View:
    view = as_view(given, what, download)
    if not np.can_cast(view.dtype, np.float64, "same_kind"):
        raise TypeError(f"{what} is {given!r}; it must be a real number or a one-element array")
    if view.size != 1:
        raise ValueError(f"{what} has shape {view.shape}; it must have one element")
    dtype = view.dtype
    readable = dtype.kind in device_kinds and dtype.isnative and dtype.name != "float16"
    if view.on_device and readable and view.address % dtype.itemsize == 0:
        return view
    return float(_on_host(view, download).item())
