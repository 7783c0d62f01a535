"""Bounds in the form that the kernels clip to."""

from typing import Any

import numpy as np

from ._arrays import Array, DType, Shape, View, compute_dtype, native
from ._targets.protocol import Target, upload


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


def broadcast(bound: Array, shape: Shape, label: str) -> Array:
    try:
        return np.broadcast_to(bound, shape)
    except ValueError:
        raise ValueError(
            f"bounds of shape {bound.shape} do not broadcast to {label}, of shape {shape}; "
            "give it a group with bounds of its own"
        ) from None


class PlacedBounds:
    """One group's bounds in a target's memory, once for each dtype among its parameters."""

    def __init__(self, bounds: tuple[Any, Any], target: Target) -> None:
        self._bounds, self._target = bounds, target
        self._placed: dict[DType, list[tuple[Array, View] | None]] = {}

    def views(self, param: View, label: str, window: tuple[Shape, int] | None) -> list[View | None]:
        """Low and high in the shape of `param`, which may be a `window` into a larger array."""
        if param.dtype not in self._placed:
            self._placed[param.dtype] = [
                None if bound is None else (bound, upload(self._target, bound))
                for bound in round_inward(self._bounds, param.dtype, label)
            ]
        return [
            placed and self._fit(*placed, param, label, window)
            for placed in self._placed[param.dtype]
        ]

    def _fit(
        self, bound: Array, view: View, param: View, label: str, window: tuple[Shape, int] | None
    ) -> View:
        shape, start = window or (param.shape, 0)
        whole = broadcast(bound, shape, label)
        if bound.size == 1:
            return view.part(0, param.shape, (0,) * len(param.shape), view.dtype)
        if window:
            return upload(self._target, whole.flat[start : start + param.size])
        return view.part(0, shape, whole.strides, view.dtype)
