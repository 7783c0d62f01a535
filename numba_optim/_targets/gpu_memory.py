"""A GPU's memory: allocating it, and copying whole arrays in and out, which waits."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays import Array, View, dense_strides
from . import gpu_kernels
from .binding import Binding
from .gpu_kernels import THREADS

SMALLEST_GRID = 128  # Numba warns about fewer blocks; the spare ones return at once
BYTE = np.dtype(np.uint8)


@functools.cache
def compiled(binding: Binding, source: Callable[..., Any], *settings: Any) -> Any:
    """A kernel of `gpu_kernels`. Call it with a device current."""
    function = source(binding, *settings)
    arguments = ", ".join(["int64"] * function.__code__.co_argcount)
    return binding.api.jit(f"void({arguments})")(function)


def launch(kernel: Any, blocks: int, stream: Any, *arguments: int) -> None:
    kernel[max(blocks, SMALLEST_GRID), THREADS, stream](*arguments)


def interface(view: View) -> dict[str, Any]:
    return {
        "version": 3,
        "data": (view.address, False),
        "shape": view.shape,
        "strides": view.strides,
        "typestr": view.dtype.str,
        "stream": view.stream or None,
    }


class DeviceArray:
    """Optimizer state on a GPU. Other libraries wrap it without a copy; `np.asarray` copies it."""

    def __init__(self, view: View, memory: "GpuMemory") -> None:
        self._view, self._memory = view, memory
        self.shape, self.dtype, self.size, self.ndim = (
            view.shape,
            view.dtype,
            view.size,
            len(view.shape),
        )
        self.nbytes = view.size * view.dtype.itemsize

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {**interface(self._view), "stream": self._memory.last_stream or None}

    def copy_to_host(self) -> Array:
        return self._memory.read(self._view)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on a GPU cannot become a NumPy array without a copy")
        return np.asarray(self.copy_to_host(), dtype)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype})"


class GpuMemory:
    """The memory half of the GPU target. `wait` returns when the steps in flight have finished."""

    def __init__(self, binding: Binding, device: int, wait: Callable[[], None]) -> None:
        self._binding, self._api, self._wait = binding, binding.api, wait
        self.device = self._api.gpus[device]
        self.last_stream = 0
        self._streams: dict[int, Any] = {}

    def stream(self, handle: int) -> Any:
        if handle not in self._streams:
            self._streams[handle] = self._api.external_stream(handle)
        return self._streams[handle]

    def span(self, address: int, size: int) -> Any:
        """Bytes on the device, as Numba's kind of array."""
        view = View(address, (size,), (1,), BYTE, None)
        return self._api.from_cuda_array_interface(interface(view), sync=False)

    def allocate(self, size: int) -> View:
        array = self._api.device_array(max(size, 1), BYTE)
        return View(array.__cuda_array_interface__["data"][0], array.shape, (1,), BYTE, array, True)

    def zeros(self, size: int) -> View:
        with self.device:
            view = self.allocate(size)
            self._binding.driver.device_memset(view.owner, 0, view.size)
            self.stream(0).synchronize()
        return view

    def _settle(self, view: View) -> None:
        self._wait()
        self.stream(view.stream).synchronize()

    def read(self, view: View) -> Array:
        if not view.on_device:
            return np.asarray(view.owner)
        low, high = view.extent
        if low == high:
            return np.empty(view.shape, view.dtype)
        with self.device:
            self._settle(view)
            raw = self.span(low, high - low).copy_to_host()
        return np.ndarray(view.shape, view.dtype, raw, view.address - low, view.strides)

    def write(self, view: View, values: Array) -> None:
        if not view.on_device:
            np.asarray(view.owner)[...] = values
            return
        if view.size == 0:
            return
        itemsize = view.dtype.itemsize
        strides = dense_strides(view.shape, itemsize, like=view.strides)
        dense = view.same_elements(view._replace(strides=strides))
        raw = np.empty(view.size * itemsize, BYTE)
        np.ndarray(view.shape, view.dtype, raw, 0, strides if dense else None)[...] = values
        with self.device:
            self._settle(view)
            if dense:
                self.span(view.address, raw.size).copy_to_device(raw)
            else:
                self._scatter(view, raw)
            self.stream(0).synchronize()

    def _scatter(self, view: View, raw: Array) -> None:
        offsets = np.zeros((), np.int64)
        for length, stride in zip(view.shape, view.strides, strict=True):
            offsets = np.add.outer(offsets, np.arange(length) * stride)
        both = np.concatenate([offsets.ravel().view(BYTE), raw])
        staged = self.allocate(both.size)
        staged.owner.copy_to_device(both)
        scatter = compiled(self._binding, gpu_kernels.scatter_source)
        addresses = view.address, staged.address, staged.address + offsets.nbytes
        blocks = -(-view.size // THREADS)
        launch(scatter, blocks, self.stream(0), *addresses, view.size, view.dtype.itemsize)
        self.stream(0).synchronize()  # before `staged` is freed
