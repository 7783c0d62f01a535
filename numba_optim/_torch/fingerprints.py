"""Noticing, at every step, which of many tensors have moved or changed their layout."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._bind.describe import DLPACK_KINDS, ask_is_conj, dlpack_function, new_tensor
from .._bind.status import FAILED, reject_if_raised
from .._compiler import cpython as py
from .._compiler.jit import jitable
from .._compiler.machine_code import Lazy, call
from .._compiler.records import words_at
from .._inputs.arrays import Array, host_view

ADDRESS, LAYOUT, COMPLEX_KIND = 0, 1, DLPACK_KINDS["c"]
_DESCRIBE = dlpack_function(torch.Tensor)
_tensor_type = py.identity("Tensor", torch.Tensor)
_no_memory = py.identity("no memory", (BufferError, RuntimeError))


def fingerprints(tensors: list[Any]) -> Array:
    """For each: its address, and a 64-bit hash of its device, dtype, shape and strides.

    Both are 0 for whatever is not a tensor with memory.
    """
    found = np.zeros((len(tensors), 2), np.int64)
    if _DESCRIBE:
        _filler()(tensors, host_view(found).address)
    elif tensors:  # an older torch, which only Python can ask
        found[:] = list(map(_fingerprint, tensors))
    return found


def _fingerprint(tensor: Any) -> tuple[int, int]:
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        return 0, 0
    layout = tensor.device, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj()
    return tensor.data_ptr(), hash(layout)


@jitable
def _mix(so_far: int, word: int) -> int:
    mixed = (so_far ^ word) * 0x1E37_79B9_7F4A_7C15
    return mixed ^ mixed >> 32 & 0xFFFF_FFFF


def _fill(self: int, arguments: int, count: int) -> int:
    tensors, function, tensor = words_at(arguments)[0], py.int_value(self), new_tensor()
    found = words_at(py.int_value(words_at(arguments)[1]))
    for index in range(py.length_of(tensors)):
        value = py.items_of(tensors)[index]
        if py.is_subtype(py.type_of(value), _tensor_type()) == 0:
            continue
        if call(function, (value, tensor.here)) & 0xFFFF_FFFF != 0:
            if reject_if_raised(_no_memory()) == FAILED:
                return 0
            continue
        kind, layout = tensor.kind_and_bits[0], _mix(tensor.ndim[0], 1 << 62)
        layout = _mix(layout, kind | tensor.kind_and_bits[1] << 8 | tensor.device[0] << 16)
        layout = _mix(layout, tensor.device[1])
        for k in range(tensor.ndim[0]):
            layout = _mix(_mix(layout, words_at(tensor.shape)[k]), words_at(tensor.strides)[k])
        conjugated = ask_is_conj(value) if kind == COMPLEX_KIND else 0
        if conjugated < 0:
            return 0
        found[2 * index + ADDRESS] = tensor.address + tensor.offset
        found[2 * index + LAYOUT] = layout + conjugated
    py.retain(py.none())
    return py.none()


_lazy_fill = Lazy(_fill)


@functools.cache
def _filler() -> Callable[[list[Any], int], None]:
    return py.builtin(_lazy_fill, _DESCRIBE)
