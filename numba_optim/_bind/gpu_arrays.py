"""Binding arrays on a GPU. Only Python can describe them, so it does as little as it can."""

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from .._compiler.process import reraise_from_handler
from .._inputs import trees
from .._inputs.arrays import as_view, current_stream, is_tensor_type
from .._inputs.parameters import CHANGED, Parameters
from .._kernels.formats import is_floating
from .._result import StepResult
from . import binder, describe, gradient_tree
from .leaves import for_binding
from .plan import PLAIN, Plan, Request, Target, with_arrays

# An array's address, and all else that its description depends on. They are read at every step.
# Numba is slow to give an address, so the object that owns the memory stands for it.
Facts = tuple[int | weakref.ref[Any], object]
LastGradient = tuple[Facts, describe.Described]


def _numba_facts(array: Any) -> Facts:
    return weakref.ref(array.gpu_data), (array.shape, array.strides, array.dtype, array.stream)


def _tensor_facts(tensor: Any) -> Facts:
    layout = tensor.shape, tensor.stride(), tensor.dtype, tensor.is_neg(), tensor.is_conj()
    return tensor.data_ptr(), (layout, tensor.is_cuda)


def _interface_facts(array: Any) -> Facts:
    interface = dict(array.__cuda_array_interface__)
    address, interface["data"] = interface["data"]
    return address, interface


@functools.lru_cache(maxsize=256)
def _reader(kind: type) -> Callable[[Any], Facts] | None:
    """Numba and torch take microseconds to build the interface, so ask their arrays directly."""
    if kind is type(None) or issubclass(kind, np.ndarray | np.generic | float | list):
        return None
    if kind.__name__ == "DeviceNDArray" and kind.__module__.startswith("numba"):
        return _numba_facts
    return _tensor_facts if is_tensor_type(kind) else _interface_facts


class DeviceBinder(gradient_tree.TreeBinder):
    def __init__(self, plan: Plan, target: Target, parameters: Parameters) -> None:
        super().__init__(plan, target, parameters)
        self._owners = parameters.arrays
        self._readers = [_reader(owner.__class__) or id for owner in self._owners]
        self._param_facts: list[object] = []
        self._param_request = PLAIN
        # For each slot, the last gradient's facts and its description, without the array itself.
        self._last: list[LastGradient | None] = [None] * len(self._owners)

    def step(
        self,
        given: Any,
        scale: object,
        found_inf: object,
        mode: int = 0,
        request: Request = PLAIN,
    ) -> StepResult:
        self.target.check_device({})  # refuses a forked child, before any call to the runtime
        root, flat = self.parameters.root, mode & binder.AS_LEAVES
        arrays = given if flat else trees.match(root, given, gradient_tree.MISMATCH)
        if self.parameters.on_device and not mode & binder.PARAMS_CHECKED:
            request, mode = self._check_params(), mode | binder.PARAMS_CHECKED
        leaves, others, streams, tensor = (arrays.copy(), [], dict.fromkeys(request.streams), None)
        for slot, array in enumerate(arrays):
            if (read := _reader(type(array))) is None:  # type: ignore[arg-type]
                continue
            try:
                facts = read(array)
            except (AttributeError, RuntimeError, TypeError) as error:
                if not isinstance(error, AttributeError):  # `checked` will word any error
                    reraise_from_handler(error)
                others.append(slot)
                continue
            last = self._last[slot]
            if last is None or facts != last[0]:
                last = self._last[slot] = _describe(array, facts, last)
            if last is None:
                others.append(slot)
                continue
            leaves[slot] = last[1]
            if read is _tensor_facts:
                tensor = array
            else:
                streams[last[1].stream] = None
        if tensor is not None:
            streams[current_stream(tensor)] = None
        request = Request(streams=tuple(streams), unordered=request.unordered)
        if others:
            gradients = self.checked(arrays, others)
            for slot, gradient in zip(others, gradients, strict=True):
                leaves[slot] = for_binding(gradient)
            request = with_arrays(request, (gradient.values for gradient in gradients))
        return super().step(leaves, scale, found_inf, mode | binder.AS_LEAVES, request)

    def _check_params(self) -> Request:
        parameters, owners = self.parameters, self._owners
        arrays = trees.match(parameters.root, parameters.tree, CHANGED, gradients=False)
        facts = list(map(operator.call, self._readers, owners))
        if _tensor_facts in self._readers:
            facts.append(current_stream(owners[self._readers.index(_tensor_facts)]))
        if facts != self._param_facts or any(map(operator.is_not, arrays, owners)):
            self._param_request, self._param_facts = with_arrays(PLAIN, parameters.check()), facts
        return self._param_request


def _describe(array: Any, facts: Facts, last: LastGradient | None) -> LastGradient | None:
    """None for an array that needs more than a description: a conversion, or DLPack's ordering."""
    address = facts[0] if isinstance(facts[0], int) else int(array.gpu_data.device_pointer or 0)
    if last and facts[1] == last[0][1] and address:
        return facts, last[1].moved_to(address)
    try:
        view = as_view(array, "a gradient", download=lambda view: view.owner)
    except (TypeError, ValueError) as error:
        reraise_from_handler(error)  # `checked` will say it again, with the parameter's name
        return None
    own = view.address == address  # a tensor that is negated or conjugated lazily has been copied
    usable = own and view.on_device and view.stream is not None and is_floating(view.dtype)
    return (facts, describe.described(view._replace(owner=None), trusted=False)) if usable else None
