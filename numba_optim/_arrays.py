"""One description for NumPy arrays and device arrays, and the dtypes that they may have."""

import ctypes
import functools
import importlib
import math
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._kernels.memory import Format

Array = NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[int, ...]

OBJECT_HEAD = object.__basicsize__  # an ndarray's data pointer comes right after this
FLOATS = ("float64", "float32", "float16", "bfloat16")
COMPLEX_PARTS = {"complex128": "float64", "complex64": "float32"}


class View(NamedTuple):
    """Where an array's elements are. `owner` keeps them there, and is the ndarray on the host."""

    address: int
    shape: Shape
    strides: Shape
    dtype: DType
    owner: Any
    on_device: bool = False
    stream: int = 0
    writable: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> tuple[int, int]:
        """The first address, and the one after the last."""
        if 0 in self.shape:
            return self.address, self.address
        low, high = self.address, self.address + self.dtype.itemsize
        for length, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += (length - 1) * stride
            else:
                high += (length - 1) * stride
        return low, high

    def same_elements(self, other: "View") -> bool:
        steps = zip(self.shape, self.strides, other.strides, strict=False)
        return (self.address, self.shape, self.dtype) == (
            other.address, other.shape, other.dtype,
        ) and all(length == 1 or ours == theirs for length, ours, theirs in steps)  # fmt: skip

    def part(self, offset: int, shape: Shape, strides: Shape, dtype: DType) -> "View":
        """An array inside this contiguous one."""
        owner = self.owner
        if not self.on_device:
            owner = np.ndarray(shape, dtype, owner, offset, strides)
        return View(self.address + offset, shape, strides, dtype, owner, self.on_device)


def dtype_named(name: str) -> DType:
    if name == "bfloat16":
        # This registers the name. It is done late, as it can take longer than importing Numba.
        importlib.import_module("ml_dtypes")
    return np.dtype(name)


@functools.lru_cache(maxsize=256)
def format_of(dtype: DType) -> Format | None:
    """How a dtype's reals are stored, or None if the kernels cannot read it."""
    name = COMPLEX_PARTS.get(dtype.name, dtype.name)
    return Format(name, swapped=not dtype.isnative) if name in FLOATS else None


def compute_dtype(dtype: DType) -> DType:
    """The type that a parameter's elements are computed in."""
    return np.dtype(np.float32) if dtype.itemsize == 2 else native(dtype)


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def dense_strides(shape: Shape, itemsize: int, like: Shape | None = None) -> Shape:
    """Strides without gaps: in C order, or with the axes in the order of the strides `like`."""
    axes = list(range(len(shape)))[::-1]
    if like is not None:
        axes.sort(key=lambda axis: abs(like[axis]))
    strides = [0] * len(shape)
    for axis in axes:
        strides[axis] = itemsize
        itemsize *= max(shape[axis], 1)
    return tuple(strides)


def host_view(array: Array) -> View:
    address = ctypes.c_size_t.from_address(id(array) + OBJECT_HEAD).value  # 5× faster than .ctypes
    return View(
        address, array.shape, array.strides, array.dtype, array, False, 0, array.flags.writeable
    )


def view_of(array: object, what: str) -> View | None:
    """Describe a NumPy or device array. Anything else gives None."""
    if isinstance(array, np.ndarray):
        return host_view(array)
    try:
        interface = getattr(array, "__cuda_array_interface__", None)
    except (RuntimeError, TypeError) as error:
        raise TypeError(f"{what} does not expose its device memory: {error}") from error
    if interface is None:
        return None
    if interface.get("mask") is not None:
        raise TypeError(f"{what} is a masked device array; pass its data instead")
    dtype = np.dtype(interface["typestr"])
    if dtype.kind == "V" and dtype.itemsize == 2:  # the interface has no other name for it
        dtype = dtype_named("bfloat16")
    shape = tuple(interface["shape"])
    strides = tuple(interface.get("strides") or dense_strides(shape, dtype.itemsize))
    address, read_only = interface["data"]
    stream = interface.get("stream") or _torch_stream(array)
    stream = 0 if stream == 1 else stream  # the interface's name for the default stream
    return View(address or 0, shape, strides, dtype, array, True, stream, not read_only)


def _torch_stream(array: Any) -> int:
    """A torch tensor names no stream: its work is on torch's current one."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        return int(torch.cuda.current_stream(array.device).cuda_stream)
    return 0


def writable_view(array: object, what: str, written: bool = True) -> View:
    """Describe an array that is to be updated in place, or say why it cannot be."""
    view = view_of(array, what)
    if view is None:
        raise TypeError(
            f"{what} is a {type(array).__name__}, not an array that can be updated in place; "
            "pass np.array(value)"
        )
    if "numpy.ma" in sys.modules and isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{what} is a masked array, whose mask would be ignored; pass its .data")
    if format_of(view.dtype) is None:
        raise TypeError(
            f"{what} has dtype {view.dtype}; convert it to one of "
            f"{', '.join((*FLOATS, *COMPLEX_PARTS))}"
        )
    if written and not view.writable:
        raise ValueError(f"{what} is read-only; pass a writable copy")
    return view
