"""The CPU target."""

import ctypes
import functools
import math
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._arrays import Array, View, host_view
from .._kernels import table
from .._kernels.element import Variant
from .._result import SKIPPED, TAKEN, StepResult
from . import cpu_kernels
from .cpu_threads import Threads, threading_mode
from .planning import plan
from .protocol import Step

PAGE = 4096
# The header's last fields, which a step reads and writes: skipped, grad_scale, norm.
VERDICT = struct.Struct("qdd")
VERDICT_OFFSET = table.HEADER_BYTES - VERDICT.size


@functools.cache
def _callable(address: int) -> Callable[..., int]:
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(address)  # which releases the GIL


def _start(address: int, decide: int, runner: int, parts: int) -> int:
    return _callable(runner)(address, decide, parts)


def verdict(memory: Any, measure: int, on_overflow: Callable[[], None] | None) -> StepResult:
    """Read the outcome of a finished step from its table."""
    skipped, _, norm = VERDICT.unpack_from(memory, VERDICT_OFFSET)
    if measure < table.NORM:
        return SKIPPED if skipped else TAKEN
    if on_overflow and not math.isfinite(norm):
        on_overflow()
    return StepResult(bool(skipped), norm)


class Program:
    """A step with its kernels compiled and its table in memory. It can be run again."""

    def __init__(self, step: Step, target: "Cpu") -> None:
        def kernels(variant: Variant) -> tuple[int, int]:
            update = cpu_kernels.update_kernel(variant)
            if step.measure == table.NOTHING:
                return update, 0
            norm = step.measure >= table.NORM
            return update, cpu_kernels.measure_kernel(variant.for_measuring(), norm)

        self.step = step  # which keeps every array in the table alive
        self.table = plan(step, needs_alignment=False, kernels=kernels)
        self.memory = np.frombuffer(bytearray(self.table.content).ljust(self.table.size), np.uint8)
        self.address = host_view(self.memory).address
        self.decide = cpu_kernels.decide_kernel(step.algorithm, step.measure != table.NOTHING)
        self.threads = target.threads_for(self.table.elements)

    def run(self) -> StepResult:
        self.threads.launch(_start, self.address, self.decide)
        return verdict(self.memory, self.step.measure, self.step.on_overflow)

    def share_sums(self, combine: Callable[[Array], Array]) -> None:
        """Measure now, and let `combine` replace the groups' sums of squares."""
        _start(self.address, cpu_kernels.sum_kernel(), cpu_kernels.runner(False), 1)
        groups = np.ndarray(
            len(self.step.hypers), table.GROUP.dtype, self.memory, table.HEADER_BYTES
        )
        groups["squares"] = combine(groups["squares"].copy())
        np.ndarray((), table.HEADER.dtype, self.memory)["measured"] = 1


class Cpu:
    name = "cpu"
    download: Callable[[View], Array] | None = None

    def __init__(self) -> None:
        self._mode = threading_mode()
        self._threads: dict[int, Threads] = {}

    def threads_for(self, elements: int) -> Threads:
        """What is learned about threads holds for steps within a factor of two."""
        size = elements.bit_length()
        if size not in self._threads:
            self._threads[size] = Threads(elements, self._mode)
        return self._threads[size]

    def zeros(self, size: int) -> View:
        whole = np.zeros(size + PAGE, np.uint8)
        start = -host_view(whole).address % PAGE
        # Through a memoryview, so that no `.base` leads to an array that could be resized.
        return host_view(np.frombuffer(whole.data, np.uint8, size + 1, start))

    def read(self, view: View) -> Array:
        return np.asarray(view.owner)

    def write(self, view: View, values: Array) -> None:
        np.asarray(view.owner)[...] = values

    def expose(self, view: View) -> Any:
        return view.owner.view()

    def steps_completed(self, counts: View) -> int:
        return counts.owner.item(0)  # type: ignore[no-any-return]

    def refuse_strangers(self, arrays: Mapping[str, View]) -> None:
        """There are none: without `download`, every gradient has become a NumPy array."""

    def run(self, step: Step) -> StepResult:
        return Program(step, self).run()
