"""Putting test data where a target wants it, as this package's arrays or as another library's."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _targets
from .._base.arrays import Array, dense_strides

Place = Callable[[Array], Any]


def placer(target: str) -> Place:
    """Its copies keep the order of the axes. For a GPU they are device arrays."""
    memory = _targets.create(*_targets.choose(target, {}))

    def place(array: Array) -> object:
        strides = dense_strides(array.shape, array.itemsize, like=array.strides)
        view = memory.zeros(array.nbytes).part(0, array.shape, strides, array.dtype)
        memory.write(view, array)
        return memory.expose(view)

    return place


def library_placer(library: str, target: str) -> Place | None:
    """None if the library is not installed, or does not have this kind of device."""
    if importlib.util.find_spec(library) is None:
        return None
    module, on_gpu, amd = importlib.import_module(library), target != "cpu", target == "hip"
    if library == "torch":
        usable = not on_gpu or (module.cuda.is_available() and bool(module.version.hip) == amd)
        return (lambda a: module.tensor(a, device="cuda" if on_gpu else "cpu")) if usable else None
    if library == "cupy":
        return module.asarray if on_gpu and module.cuda.runtime.is_hip == amd else None
    try:
        device = module.devices({"cpu": "cpu", "hip": "rocm", "cuda": "cuda"}[target])[0]
    except RuntimeError:
        return None
    # The product is still being computed when the step begins, as a real gradient would be.
    return lambda array: module.device_put(array, device) * np.float32(1)
