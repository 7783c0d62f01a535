"""The GPU target, for either vendor."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from .._arrays import Array, View
from .._guards import uninterrupted
from .._kernels.table import GRAD, HEADER_BYTES, NORM, NOTHING
from .._result import SKIPPED, TAKEN, StepResult, deferred
from .binding import Binding
from .gpu_kernels import decide_source, measure_source, update_source
from .gpu_memory import DeviceArray, GpuMemory, compiled, launch
from .gpu_queue import Flight, Queue, Report, with_room
from .gpu_staging import Staging
from .planning import Table, plan
from .protocol import Step

Launch = tuple[Any, int, tuple[int, ...]]  # a kernel, its blocks and its arguments


def device_holding(binding: Binding, view: View) -> int | None:
    """None if this vendor's runtime does not know the address."""
    try:
        number = binding.device_of(view.address)
    except binding.driver.CudaAPIError:
        return None
    return number if number >= 0 else None


def device_for(binding: Binding, arrays: Mapping[str, View]) -> int:
    """The one device that holds the labelled arrays, or the current one if they are empty."""
    places = {device_holding(binding, view): label for label, view in arrays.items() if view.size}
    if None in places:
        raise ValueError(f"{places[None]} is not in the memory of a {binding.name!r} device")
    if len(places) > 1:
        found = " and ".join(f"{label} is on device {number}" for number, label in places.items())
        raise ValueError(f"{found}; move them to one device, or give each its own optimizer")
    return int(next(iter(places)) if places else binding.api.get_current_device().id)  # type: ignore[arg-type]


class Gpu:
    def __init__(self, binding: Binding, device: int) -> None:
        self.name, self._binding, self._number = binding.name, binding, device
        self._queue = Queue(binding, binding.api.gpus[device])
        self._memory = GpuMemory(binding, device, self._queue.wait)
        self.zeros, self.read = self._memory.zeros, self._memory.read
        self.download: Callable[[View], Array] | None = self._memory.read
        self._buffers: dict[str, View] = {}
        self._steps: int | None = None  # counts[0], while the host can tell without asking

    def write(self, view: View, values: Array) -> None:
        self._steps = None
        self._memory.write(view, values)

    def expose(self, view: View) -> Any:
        return DeviceArray(view, self._memory)

    def steps_completed(self, counts: View) -> int:
        if self._steps is None:
            self._steps = int(self.read(counts.part(0, (), (), counts.dtype)))
        return self._steps

    def refuse_strangers(self, arrays: Mapping[str, View]) -> None:
        for label, view in arrays.items():
            if view.on_device and view.size:
                number = device_holding(self._binding, view)
                if number != self._number:
                    place = "another kind of device" if number is None else f"device {number}"
                    raise ValueError(
                        f"{label} is on {place} and the step runs on {self.name!r} device "
                        f"{self._number}; move it there"
                    )

    def _buffer(self, purpose: str, size: int) -> View:
        if purpose not in self._buffers or self._buffers[purpose].size < size:
            # Numba frees the old one with a call that first lets the device finish.
            self._buffers[purpose] = self._memory.allocate(with_room(size))
        return self._buffers[purpose]

    def run(self, step: Step) -> StepResult:
        with self._queue.lock, self._memory.device:
            # First all that can fail: allocating and compiling.
            staging = Staging(step.jobs)
            block = self._buffer("block", staging.size)
            table = plan(step._replace(jobs=staging.jobs_at(block.address)), needs_alignment=True)
            place = self._buffer("table", table.size)
            launches = self._launches(step, table, place.address)
            flight = self._queue.board()
            flight.reserve(len(table.content), staging.size)
            flight.table[: len(table.content)] = np.frombuffer(table.content, np.uint8)
            staging.pack(flight.block)
            on_device = isinstance(step.grad_scale, View) or isinstance(step.found_inf, View)
            undecided = on_device or step.measure != NOTHING
            report = flight.report = Report(self._queue, flight, step) if undecided else None

            driver = self._binding.driver
            with uninterrupted():
                with self._in_order(step, flight) as stream:
                    if staging.size:
                        driver.host_to_device(block.owner, flight.block, staging.size, stream)
                    driver.host_to_device(place.owner, flight.table, len(table.content), stream)
                    for kernel, blocks, arguments in launches:
                        launch(kernel, blocks, stream, *arguments)
                    if undecided:
                        driver.device_to_host(flight.table, place.owner, HEADER_BYTES, stream)
                    if staging.returning:
                        driver.device_to_host(flight.block, block.owner, staging.returning, stream)
                if self._steps is not None:
                    self._steps = None if undecided else self._steps + (not step.found_inf)
                if staging.returning:
                    self._queue.wait()
                    staging.unpack(flight.block)
        return deferred(report) if report else SKIPPED if step.found_inf else TAKEN

    def _launches(self, step: Step, table: Table, address: int) -> list[Launch]:
        scale, found, binding = step.grad_scale, step.found_inf, self._binding
        scale_at = (scale.address, scale.dtype.itemsize) if isinstance(scale, View) else (0, 0)
        found_at = (0, 0, 0)
        if isinstance(found, View):
            found_at = (found.address, found.dtype.itemsize, int(found.dtype.kind == "f"))
        measures, updates = [], []
        for batch in (batch for batch in table.batches if batch.chunks):
            arguments = (address, *batch[1:])
            if step.measure != NOTHING:
                settings = batch.variant.for_measuring(), step.measure >= NORM
                measure = compiled(binding, measure_source, *settings)
                measures.append((measure, batch.chunks, (*arguments, *scale_at)))
            update = compiled(binding, update_source, batch.variant)
            updates.append((update, batch.chunks, arguments))
        decide = compiled(binding, decide_source, step.algorithm)
        return [*measures, (decide, 1, (address, *scale_at, *found_at)), *updates]

    @contextlib.contextmanager
    def _in_order(self, step: Step, flight: Flight) -> Iterator[Any]:
        """Give the first array's stream, and order the work on it with the other streams'."""
        # An optimizer's other operands are its own, and follow its steps from stream to stream.
        foreign = slice(GRAD + 1 if step.counts else None)
        views = [view for job in step.jobs for view in job.operands[foreign]]
        first, *rest = dict.fromkeys(
            view.stream
            for view in (*views, step.grad_scale, step.found_inf)
            if isinstance(view, View) and view.on_device
        ) or (0,)
        stream, *others = map(self._memory.stream, (first, *rest))
        if self._queue.flying and first != self._memory.last_stream:
            self._queue.flying[-1].event.wait(stream)
        for other in others:
            flight.event.record(other)
            flight.event.wait(stream)
        self._memory.last_stream = first
        yield stream
        flight.event.record(stream)
        for other in others:
            flight.event.wait(other)
        self._queue.flying.append(flight)
