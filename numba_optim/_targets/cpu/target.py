"""The CPU's memory, and running a plan on it."""

from collections.abc import Mapping

import numpy as np
from numba.core.compiler_lock import global_compiler_lock

from ..._base.arrays import Array, View, host_view
from ..._guards import uninterrupted
from ..._native import compiling
from ..._plan.plan import Plan
from ..._result import StepResult
from ..protocol import Alarm, Request, Target, outcome
from . import kernels, sequence
from .sequence import DONE, NO_APPLY, NO_MEASURE, NO_MEMORY, STALE, UNLINKED
from .threads import Threads, threading_mode

PAGE = 4096
_SERIAL = Threads(0, "serial")


class Cpu(Target):
    name = "cpu"

    def __init__(self) -> None:
        self._mode = threading_mode()
        self._threads: dict[int, Threads] = {}

    def zeros(self, size: int) -> View:
        whole = np.zeros(size + PAGE, np.uint8)
        start = -host_view(whole).address % PAGE
        # Through a memoryview, so that no `.base` leads to an array that could be resized.
        return host_view(np.frombuffer(whole.data, np.uint8, size + 1, start))

    def read(self, view: View) -> Array:
        return np.asarray(view.owner)

    def write(self, view: View, values: Array) -> None:
        np.asarray(view.owner)[...] = values

    def expose(self, view: View) -> object:
        return view.owner.view()

    def steps_completed(self, counts: View) -> int:
        return counts.owner.item(0)  # type: ignore[no-any-return]

    def refuse_strangers(self, arrays: Mapping[str, View]) -> None:
        """There are none: without `download`, every gradient has become a NumPy array."""

    def attach(self, plan: Plan) -> int:
        plan.table.decide = sequence.decider(plan.rule).cell
        return sequence.serial.cell

    def run(self, plan: Plan, ticket: int, request: Request, alarm: Alarm) -> StepResult | None:
        return outcome(plan, alarm) if self._pass(plan, ticket, 0, request.serial) else None

    def prepare(self, plan: Plan, ticket: int) -> None:
        """The three parts of `run`, of which only this one can fail."""
        self._pass(plan, ticket, NO_MEASURE | NO_APPLY)

    def measure(self, plan: Plan, ticket: int) -> None:
        self._pass(plan, ticket, NO_APPLY)

    def apply(self, plan: Plan, ticket: int) -> None:
        self._pass(plan, ticket, NO_MEASURE)

    def _pass(self, plan: Plan, ticket: int, omit: int, serial: bool = False) -> bool:
        """False if the ticket is stale."""
        elements = plan.table.elements
        # What is learned about threads holds for steps within a factor of two.
        threads = self._threads.get(elements.bit_length())
        if threads is None:
            threads = self._threads[elements.bit_length()] = Threads(elements, self._mode)
        threads = _SERIAL if serial else threads
        timed = omit & NO_APPLY == 0
        while (status := threads.launch(plan.address, ticket, omit, timed)) not in (DONE, STALE):
            if status < 0:
                compiling.load(status)
            elif status == NO_MEMORY:
                raise MemoryError("there is no memory for the buffers of a strided step")
            else:
                with uninterrupted(), global_compiler_lock:
                    kernels.provide(plan.table.rows[status - UNLINKED], plan.table.measure)
        return status == DONE
