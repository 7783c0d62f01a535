"""Noticing, at every step, which of many tensors have moved or changed their layout."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._bind.describe import (
    DLPACK_KINDS,
    ask_is_conj,
    ask_is_neg,
    check_storage,
    dlpack_function,
    new_tensor,
)
from .._bind.status import FAILED, FINE, reject_if_raised
from .._compiler import cpython as py
from .._compiler.jit import jitable
from .._compiler.machine_code import Lazy, call
from .._compiler.records import words_at
from .._inputs.arrays import Array, host_view, tensor_view

ADDRESS, LAYOUT, COMPLEX_KIND = 0, 1, DLPACK_KINDS["c"]
_DESCRIBE = dlpack_function(torch.Tensor)
_tensor_type = py.identity("Tensor", torch.Tensor)
_no_memory = py.identity("no memory", (BufferError, RuntimeError))


def fingerprints(holders: list[dict[str, Any]], names: list[str], before: Array) -> Array:
    """For each `holder[name]`: its address, and a 64-bit hash of all else that a row relies on.

    That is its device, dtype, shape, strides and alignment, and the number of keys in its holder.
    The hash is 0 for what is not a tensor, or has moved since `before` to memory that is unusable.
    """
    found = np.zeros((len(names), 2), np.int64)
    if _DESCRIBE:
        _filler()(holders, names, host_view(before).address, host_view(found).address)
    elif names:  # an older torch, which only Python can ask
        found[:] = list(map(_fingerprint, holders, names))
    return found


def _fingerprint(holder: dict[str, Any], name: str) -> tuple[int, int]:
    try:
        view = tensor_view(tensor := holder[name])
    except (KeyError, AttributeError, TypeError, RuntimeError):
        return 0, 0
    flags = tensor.is_conj(), tensor.is_neg(), view.address % view.dtype.itemsize
    return view.address, hash((tensor.device, *view.place[1:], flags, len(holder)))


@jitable
def _mix(so_far: int, word: int) -> int:
    mixed = (so_far ^ word) * 0x1E37_79B9_7F4A_7C15
    return mixed ^ mixed >> 32 & 0xFFFF_FFFF


def _fill(self: int, arguments: int, count: int) -> int:
    given, function, tensor = words_at(arguments), py.int_value(self), new_tensor()
    before, found = words_at(py.int_value(given[2])), words_at(py.int_value(given[3]))
    for index in range(py.length_of(given[1])):
        holder = py.items_of(given[0])[index]
        value = py.dict_item(holder, py.items_of(given[1])[index])
        if value == 0 or py.is_subtype(py.type_of(value), _tensor_type()) == 0:
            continue
        if call(function, (value, tensor.here)) & 0xFFFF_FFFF != 0:
            if reject_if_raised(_no_memory()) == FAILED:
                return 0
            continue
        address, bits = tensor.address + tensor.offset, tensor.kind_and_bits[1]
        layout = _mix(tensor.ndim[0] | py.length_of(holder) << 8, (address & (bits >> 3) - 1) << 48)
        layout = _mix(layout, tensor.kind_and_bits[0] | bits << 8 | tensor.device[0] << 16)
        layout = _mix(layout, tensor.device[1])
        for k in range(tensor.ndim[0]):
            layout = _mix(_mix(layout, words_at(tensor.shape)[k]), words_at(tensor.strides)[k])
        py.retain(value)  # a subclass's methods could drop it from its holder
        is_usable = tensor.kind_and_bits[0] != COMPLEX_KIND or ask_is_conj(value) == 0
        if is_usable and address != before[2 * index + ADDRESS]:
            is_usable = check_storage(value, tensor) == FINE and ask_is_neg(value) == 0
        py.release(value)
        if py.raised() != 0:
            return 0
        found[2 * index + ADDRESS], found[2 * index + LAYOUT] = address, layout * is_usable
    py.retain(py.none())
    return py.none()


_lazy_fill = Lazy(_fill)


@functools.cache
def _filler() -> Callable[..., None]:
    return py.builtin(_lazy_fill, _DESCRIBE)
