"""Running one test on the CPU, on a GPU with NumPy arrays, and on a GPU with device arrays."""

import importlib
from dataclasses import dataclass

import numpy as np


class Foreign:
    """Another library's device array: the interface, and just enough for a test to look inside."""

    def __init__(self, api, array, stream=None):
        whole = array
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        self._offset = array.ctypes.data - whole.ctypes.data if array.size else 0
        raw = np.frombuffer(whole.tobytes("A") + b"\0", np.uint8).copy()
        self._api, self.buffer = api, api.to_device(raw)
        self.shape, self.dtype, self.strides = array.shape, array.dtype, array.strides
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (
                self.buffer.__cuda_array_interface__["data"][0] + self._offset,
                not array.flags.writeable,
            ),
            "shape": array.shape,
            "strides": array.strides,
            "typestr": array.dtype.str,
            "stream": stream,
        }

    def surroundings(self):
        """The bytes of the whole allocation."""
        self._api.synchronize()
        return self.buffer.copy_to_host()

    def _within(self, raw):
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        return np.ndarray(self.shape, self.dtype, raw, self._offset, self.strides)

    def __array__(self, dtype=None, copy=None):
        return np.array(self._within(self.surroundings()), dtype)

    def __setitem__(self, index, value):
        raw = self.surroundings()
        self._within(raw)[index] = value
        self.buffer.copy_to_device(raw)


@dataclass(frozen=True)
class Backend:
    target: str
    on_device: bool = False

    def __str__(self):
        return self.target + "-device" * self.on_device

    @property
    def api(self):
        return importlib.import_module(f"numba.{self.target}")

    def put(self, tree):
        """The arrays where this backend wants them, in the same layout."""
        if isinstance(tree, dict):
            return {key: self.put(value) for key, value in tree.items()}
        if isinstance(tree, list | tuple):
            return type(tree)(map(self.put, tree))
        return Foreign(self.api, tree) if self.on_device and isinstance(tree, np.ndarray) else tree

    def make(self, optimizer, params, *args, **options):
        opt = optimizer(self.put(params), *args, target=self.target, **options)
        assert opt.target == self.target
        return opt

    def step(self, opt, grads, **options):
        return opt.step(self.put(grads), **options)
