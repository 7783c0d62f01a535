"""The functional steps as Python calls them: Python's half of binding the caller's buffers."""

import functools
import threading
from typing import Any

import numpy as np

from .. import _targets
from .._base import tensors
from .._base.arrays import View, writable_view
from .._base.overlap import Territory
from .._base.values import beta, non_negative, whole_number
from .._errors import warn
from .._gradients import Patch, SparseRows
from .._guards import let_through
from .._kernels.operands import IN_PLACE, OPERANDS, OUT_OF_PLACE
from .._kernels.scalars import Rule
from .._model.gradients import as_gradient
from .._model.options import as_record, parse
from .._plan.binding import PARAMS_CHECKED
from .._plan.buffer_binding import BUFFERS, COARSE_IS_KNOWN, bind_buffers
from .._plan.describe import MOST_AXES, described, learn
from .._plan.plan import Plan
from .._targets.protocol import Target, with_arrays
from .binder import PLAIN, Binder

LABELS = [OPERANDS[operand].name for operand in BUFFERS]
INPUTS, OUTPUTS = ([OPERANDS[k].name for k in each] for each in (IN_PLACE, OUT_OF_PLACE))
PLAIN_TYPES = (type(None), float, int, str, np.generic)
ON_HOST = (*PLAIN_TYPES, np.ndarray)


class Elsewhere(Exception):  # noqa: N818
    """The buffers are checked, and belong to another binder's target."""


class BufferBinder(Binder):
    def __init__(self, rule: Rule, target: Target) -> None:
        super().__init__(Plan(rule, [(1,) * MOST_AXES], groups=1), target, bind_buffers, 0)

    def mend(self, given: Any, mode: int, status: int, held: list[Any]) -> tuple[Any, int]:
        assert not mode & PARAMS_CHECKED, "compiled code has rejected what Python passed"
        raise Elsewhere


class Binders(threading.local):
    """One for each thread and device, kept for its buffers and what it has learned."""

    def __init__(self) -> None:
        self.on_cpu: BufferBinder | None = None
        self.by_device: dict[tuple[str, int], BufferBinder] = {}


class Function:
    """One of the four functional steps. `names` are the options that not all of them have."""

    def __init__(self, name: str, rule: Rule, *names: str) -> None:
        self._name, self._rule = name, rule
        self._names = "eps", "weight_decay", "maximize", *names
        self._binders, self._mode = Binders(), 0
        self._remembered = functools.lru_cache(maxsize=64, typed=True)(self._pack_if_plain)

    def take_step(
        self, buffers: tuple[Any, ...], step: Any, lr: Any, options: tuple[Any, ...],
        grad_scale: Any, found_inf: Any, out: Any, half_out: Any,
    ) -> None:  # fmt: skip
        if out is not None or half_out is not None:
            is_triple = isinstance(out, tuple | list) and len(out) == 3 and out[0] is not None
            if out is not None and not is_triple:
                raise ValueError("out must be a tuple of three arrays: param, exp_avg, exp_avg_sq")
            buffers += (*(out or (None,) * 3), half_out)
        try:
            packed = self._remembered(*options)
        except TypeError as error:  # a value that cannot be hashed, or a bad one
            let_through(error)
            packed = None
        binder = self._binders.on_cpu
        if binder and isinstance(grad_scale, ON_HOST) and isinstance(found_inf, ON_HOST):
            try:
                binder.step((buffers, packed, step, lr), grad_scale, found_inf, self._mode)
            except Elsewhere:
                pass
            else:
                return
        step = whole_number(step, "step, which counts from 1,", least=1)
        packed, lr = packed or self._pack(*options), non_negative(lr, "lr")
        binder, views = self._check(buffers)
        checked = tuple(described(views[k], trusted=True) if k in views else None for k in LABELS)
        mode, request = self._mode | PARAMS_CHECKED, with_arrays(PLAIN, views.values())
        binder.step((checked, packed, step, lr), grad_scale, found_inf, mode, request)
        written = [*(out or (buffers[0], *buffers[2:4])), half_out]
        if changed := list(filter(tensors.is_tensor, written)):
            tensors.note_change(changed)

    def _pack_if_plain(self, *options: object) -> bytes | None:
        """Any other value could change while its hash stays the same."""
        return self._pack(*options) if all(isinstance(x, PLAIN_TYPES) for x in options) else None

    def _pack(self, beta1: object, beta2: object, *values: object) -> bytes:
        given = dict(zip(self._names, values, strict=True))
        step_size = given.pop("step_size", None)
        options = parse(given, given, self._name)
        options["betas"] = beta(beta1, "beta1"), beta(beta2, "beta2")
        if step_size is not None:
            options["step_size"] = non_negative(step_size, "step_size")
        return bytes(as_record(options))

    def _check(self, buffers: tuple[Any, ...]) -> tuple[BufferBinder, dict[str, View]]:
        arrays = dict(zip(LABELS, buffers, strict=False))
        grad, in_place = arrays.pop("grad"), arrays.get("out[0]") is None
        wanted = [*INPUTS] if in_place else [*INPUTS, *OUTPUTS]
        wanted += [] if arrays.get("half_out") is None else ["half_out"]
        views = {
            label: writable_view(arrays[label], label, written=in_place or label not in INPUTS)
            for label in wanted
        }
        _check_buffers(views)
        if not self._mode and any(_second_moment(k, view, "bfloat16") for k, view in views.items()):
            warn(
                "a bfloat16 exp_avg_sq stops decaying, because each change rounds away; use "
                "float32, or an optimizer class with stochastic_rounding=True"
            )
            self._mode = COARSE_IS_KNOWN
        binder = self._binder_for(views)
        if grad is None or isinstance(grad, SparseRows | Patch):
            raise TypeError(
                f"grad is {type(grad).__name__}; {self._name} takes a dense array, "
                "and only the classes take others"
            )
        views["grad"] = as_gradient(grad, views["param"], "param", binder.target.download).values
        binder.target.refuse_strangers({"grad": views["grad"]})
        _refuse_overlap(views, in_place)
        for buffer in buffers:
            learn(buffer)
        return binder, views

    def _binder_for(self, arrays: dict[str, View]) -> BufferBinder:
        binders, choice = self._binders, _targets.choose("auto", arrays)
        if choice not in binders.by_device:
            binders.by_device[choice] = BufferBinder(self._rule, _targets.create(*choice))
            binders.on_cpu = binders.by_device.get(("cpu", 0))
        return binders.by_device[choice]


def _second_moment(label: str, view: View, dtype: str) -> bool:
    return label in ("exp_avg_sq", "out[2]") and view.dtype.name == dtype


def _check_buffers(views: dict[str, View]) -> None:
    param = views["param"]
    for label, view in views.items():
        if view.shape != param.shape:
            raise ValueError(
                f"{label} has shape {view.shape}; it must be {param.shape}, like param"
            )
        if view.on_device != param.on_device:
            raise ValueError(f"only one of {label} and param is on a GPU; move them to one device")
        if (view.dtype.kind == "c") != (param.dtype.kind == "c"):
            raise TypeError(
                f"{label} is {view.dtype} and param {param.dtype}; "
                "both must be real, or both complex"
            )
        if label == "half_out" and view.dtype.itemsize != 2:
            raise TypeError(f"half_out is {view.dtype}; it must be float16 or bfloat16")
        if _second_moment(label, view, "float16"):
            raise ValueError(
                f"{label} is float16, in which the square of a gradient below about 5e-3 is lost; "
                "use float32 or bfloat16"
            )


def _refuse_overlap(views: dict[str, View], in_place: bool) -> None:
    """What is read may be exactly the array that replaces it, and may touch nothing else."""
    results = INPUTS if in_place else OUTPUTS
    written = {label: views[label] for label in (*results, "half_out") if label in views}
    replaced_by = {"grad": results[0], **dict(zip(INPUTS, results, strict=True))}
    Territory(written).refuse_overlap(
        (label, views[label])
        for label, result in replaced_by.items()
        if label != result and not views[label].same_elements(views[result])
    )
