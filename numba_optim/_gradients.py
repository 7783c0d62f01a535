"""Turning whatever the user passes as a gradient into something that the kernels can read."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ._arrays import Array, View, compute_dtype, format_of, host_view, view_of
from ._targets.compiling import python_function

Download = Callable[[View], Array]


@dataclass(frozen=True, eq=False)
class SparseRows:
    """A gradient for some rows of axis 0: `values[i]` belongs to row `indices[i]`.

    Only those rows are updated, weight decay included. Repeated indices are summed first.

    >>> from numba_optim import Adam
    >>> table = np.zeros((3, 2))
    >>> _ = Adam(table, lr=0.5).step(SparseRows([2], [[1.0, -1.0]]))
    >>> table.round(3).tolist()
    [[0.0, 0.0], [0.0, 0.0], [-0.5, 0.5]]
    """

    indices: Any
    values: Any


class Gradient(NamedTuple):
    values: View
    rows: Array | None = None  # distinct row numbers, for a sparse gradient


def as_gradient(given: Any, param: View, label: str, download: Download | None) -> Gradient:
    """Check and convert one gradient. Without `download`, device arrays are not welcome."""
    what = f"the gradient of {label}"
    if isinstance(given, SparseRows):
        return _sparse(given, param, what, download)
    values = _numbers(given, param, what, download)
    if values.shape != param.shape:
        raise ValueError(f"{what} has shape {values.shape}; it must be {param.shape}")
    return Gradient(values)


def _view(given: Any, what: str, download: Download | None) -> View:
    view = view_of(given, what) if download else None
    if view is not None and view.on_device:
        return view
    try:
        return host_view(np.asarray(given))
    except ValueError as error:
        raise ValueError(f"{what} is not a rectangular array: {error}") from error
    except (TypeError, RuntimeError) as error:
        raise TypeError(
            f"{what}, a {type(given).__name__}, cannot be read as a NumPy array: {error}"
        ) from error


def _on_host(view: View, download: Download | None) -> Array:
    array: Array = download(view) if download and view.on_device else view.owner
    return array


def _numbers(given: Any, param: View, what: str, download: Download | None) -> View:
    view = _view(given, what, download)
    if view.dtype.kind == "c" and param.dtype.kind != "c":
        raise TypeError(f"{what} is complex and the parameter is real; pass its .real")
    if format_of(view.dtype) is not None:
        return view
    wanted = compute_dtype(param.dtype)
    if not np.can_cast(view.dtype, wanted, "same_kind"):
        raise TypeError(f"{what} has dtype {view.dtype}; it must hold numbers")
    return host_view(_on_host(view, download).astype(wanted))


def _sparse(given: SparseRows, param: View, what: str, download: Download | None) -> Gradient:
    if not param.shape:
        raise ValueError(f"{what} is SparseRows, but a 0-d array has no rows; pass a number")
    length, row_shape = param.shape[0], param.shape[1:]
    indices = _on_host(_view(given.indices, f"the indices in {what}", download), download)
    values = _numbers(given.values, param, what, download)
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
    if lowest < 0:
        rows %= length
    ordered = np.sort(rows)
    repeats = bool((ordered[1:] == ordered[:-1]).any())
    if repeats or indices.ndim != 1:
        flat = _on_host(values, download).reshape(rows.size, *row_shape)
        rows, flat = _sum_repeats(rows, flat, param) if repeats else (rows, flat)
        values = host_view(flat)
    return Gradient(values, rows)


def _sum_repeats(rows: Array, values: Array, param: View) -> tuple[Array, Array]:
    dtype = np.promote_types(compute_dtype(values.dtype), compute_dtype(param.dtype))
    real = np.finfo(dtype).dtype
    row_shape = values.shape[1:]
    source = (
        np.require(values, dtype, ["C", "A", "W"])
        .reshape(rows.size, math.prod(row_shape))
        .view(real)
    )
    distinct, sums = np.empty_like(rows), np.empty_like(source)
    signature = f"int64(int64[::1], int64[::1], {real}[:, ::1], int64[::1], {real}[:, ::1])"
    order = np.argsort(rows, kind="stable")
    count = python_function(_add_runs, signature)(rows, order, source, distinct, sums)
    return distinct[:count], sums[:count].view(dtype).reshape(count, *row_shape)


def _add_runs(rows: Array, order: Array, values: Array, distinct: Array, sums: Array) -> int:
    """Sum the values of equal rows. `np.add.at` would take longer than the whole step."""
    count = 0
    for index in order:
        if count == 0 or rows[index] != distinct[count - 1]:
            distinct[count] = rows[index]
            count += 1
            for column in range(values.shape[1]):
                sums[count - 1, column] = values[index, column]
        else:
            for column in range(values.shape[1]):
                sums[count - 1, column] += values[index, column]
    return count


def as_grad_scale(given: Any, download: Download | None) -> float | View:
    """A positive number, or a float on the device, which is then checked there."""
    scale = given if type(given) is float else _one_value(given, "grad_scale", download, "f")
    if isinstance(scale, View):
        return scale
    if not 0 < scale < math.inf:
        raise ValueError(f"grad_scale is {scale}; it must be positive and finite")
    return scale


def as_found_inf(given: Any, download: Download | None) -> bool | View:
    if type(given) is bool:
        return given
    found = _one_value(given, "found_inf", download, "biuf")
    return found if isinstance(found, View) else bool(found)


def _one_value(given: Any, what: str, download: Download | None, device_kinds: str) -> float | View:
    view = _view(given, what, download)
    if not np.can_cast(view.dtype, np.float64, "same_kind"):
        raise TypeError(f"{what} is {given!r}; it must be a real number or a one-element array")
    if view.size != 1:
        raise ValueError(f"{what} has shape {view.shape}; it must have one element")
    dtype = view.dtype
    readable = dtype.kind in device_kinds and dtype.isnative and dtype.name != "float16"
    if view.on_device and readable and view.address % dtype.itemsize == 0:
        return view
    return float(_on_host(view, download).item())
