"""Copying whole arrays in and out of a GPU's memory, which waits."""

from typing import Any

import numpy as np

from ..._base.arrays import Array, View, dense_strides, host_view
from . import kernels
from .device import BYTE, Device, Launch, Owned
from .kernels import THREADS
from .queue import Queue, export


class DeviceArray:
    """Optimizer state on a GPU. Other libraries wrap it without a copy; `np.asarray` copies it."""

    def __init__(self, view: View, memory: "Memory") -> None:
        self._view, self._memory = view, memory
        self.shape, self.dtype, self.size = view.shape, view.dtype, view.size
        self.ndim, self.nbytes = len(view.shape), view.size * view.dtype.itemsize

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "data": (self._view.address, False),
            "shape": self.shape,
            "strides": self._view.strides,
            "typestr": self.dtype.str,
            "stream": self._memory.queue.stream_for_readers(),
        }

    def copy_to_host(self) -> Array:
        return self._memory.read(self._view)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on a GPU cannot become a NumPy array without a copy")
        return np.asarray(self.copy_to_host(), dtype)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype})"


class Memory:
    def __init__(self, device: Device, queue: Queue) -> None:
        self._device, self._vendor, self.queue = device, device.vendor, queue

    def zeros(self, size: int) -> View:
        view = self._device.allocate(size)
        with self._vendor.current(self._device.context):
            self._vendor.call("fill", view.address, 0, view.size)
            self._vendor.call("wait_for_stream", 0)
        return view

    def _copy(self, direction: str, to: int, source: int, size: int, view: View) -> None:
        """After the steps in flight, and after other libraries' work on their own arrays."""
        self.queue.wait()
        with self._vendor.current(self._device.context):
            exported = export(view.owner, 0, self._vendor) if view.stream is None else None
            if not isinstance(view.owner, Owned):
                # Since it was described, the array may have left its stream, and that be destroyed.
                self._vendor.call("wait_for_device")
            self._vendor.call(direction, to, source, size, 0)
            self._vendor.call("wait_for_stream", 0)
            del exported

    def read(self, view: View) -> Array:
        if not view.on_device:
            return np.asarray(view.owner)
        low, high = view.extent
        if low == high:
            return np.empty(view.shape, view.dtype)
        raw = np.empty(high - low, BYTE)
        self._copy("to_host", host_view(raw).address, low, raw.size, view)
        return np.ndarray(view.shape, view.dtype, raw, view.address - low, view.strides)

    def write(self, view: View, values: Array) -> None:
        if not view.on_device:
            np.asarray(view.owner)[...] = values
            return
        if view.size == 0:
            return
        strides = dense_strides(view.shape, view.dtype.itemsize, like=view.strides)
        dense = view.same_elements(view._replace(strides=strides))
        raw = np.empty(view.size * view.dtype.itemsize, BYTE)
        np.ndarray(view.shape, view.dtype, raw, 0, strides if dense else None)[...] = values
        if dense:
            self._copy("to_device", view.address, host_view(raw).address, raw.size, view)
        else:
            self._scatter(view, raw)

    def _scatter(self, view: View, raw: Array) -> None:
        offsets, device = view.offsets(), self._device
        both = np.concatenate([offsets.view(BYTE), raw])
        staged = device.allocate(both.size)
        self._copy("to_device", staged.address, host_view(both).address, both.size, view)
        addresses = view.address, staged.address, staged.address + offsets.nbytes
        kernel, blocks = device.kernel(kernels.scatter_source), -(-view.size // THREADS)
        launch = Launch(device, kernel, blocks, *addresses, view.size, view.dtype.itemsize)
        with self._vendor.current(device.context):
            self._vendor.call("launch", *launch.on(0)[1:])
            self._vendor.call("wait_for_stream", 0)
