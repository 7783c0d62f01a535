"""Steps in flight, and the pinned memory that their asynchronous copies are still using."""

import math
import threading
from collections import deque
from typing import Any

import numpy as np

from .._arrays import Array
from .._kernels.table import HEADER, NORM
from .._result import Outcome
from .binding import Binding
from .protocol import Step

MOST_BYTES_IN_FLIGHT = 2**28  # past this, a step waits rather than pin more memory


def with_room(size: int) -> int:
    """Leave room to grow, since sparse steps vary and allocating may stall the device."""
    return size + size // 8


class Flight:
    """One step that the device may not have reached yet."""

    def __init__(self, api: Any) -> None:
        self._api = api
        self.event = api.event(timing=False)
        self.table = self.block = np.empty(0, np.uint8)
        self.report: Report | None = None

    def reserve(self, table: int, block: int) -> None:
        if self.table.size < table:
            self.table = self._pinned(table)
        if self.block.size < block:
            self.block = self._pinned(block)

    def _pinned(self, size: int) -> Array:
        return self._api.pinned_array(with_room(size), np.uint8)  # type: ignore[no-any-return]


class Report:
    """The outcome of a step that the device decides. Calling it waits for that step."""

    def __init__(self, queue: "Queue", flight: Flight, step: Step) -> None:
        self._waiting: tuple[Queue, Flight] | None = queue, flight
        self._norm, self._on_overflow = step.measure >= NORM, step.on_overflow
        self._outcome: Outcome = (False, None)

    def __call__(self) -> Outcome:
        if waiting := self._waiting:
            queue, flight = waiting
            with queue.lock:
                if self._waiting:  # else another thread has seen it land
                    queue.wait(flight)
        return self._outcome

    def collect(self, table: Array) -> None:
        """Read the header that the device has sent back."""
        header = np.ndarray((), HEADER.dtype, table)
        norm = float(header["norm"])
        self._outcome, self._waiting = (bool(header["skipped"]), norm if self._norm else None), None
        if self._on_overflow and not math.isfinite(norm):
            self._on_overflow()


class Queue:
    """Flights in the order of their steps. Results may be read on any thread, hence the lock."""

    def __init__(self, binding: Binding, device: Any) -> None:
        self._binding, self._device = binding, device
        self.lock = threading.RLock()
        self.flying: deque[Flight] = deque()
        self._idle: list[Flight] = []

    def _land_first(self) -> None:
        flight = self.flying[0]
        if flight.report:
            flight.report.collect(flight.table)  # first, so that an interruption loses nothing
        flight.report = None
        self._idle.append(self.flying.popleft())

    def board(self) -> Flight:
        """A free flight, without a wait unless too much is pinned. Hold the lock and the device."""
        pinned = sum(flight.block.size for flight in self.flying)
        if len(self.flying) > 1 and pinned > MOST_BYTES_IN_FLIGHT:
            self.wait(self.flying[0])
        while self.flying and self._binding.finished(self.flying[0].event):
            self._land_first()
        return self._idle.pop() if self._idle else Flight(self._binding.api)

    def wait(self, last: Flight | None = None) -> None:
        """Until a flight has landed, by default the latest."""
        with self.lock, self._device:
            if self.flying:
                last = last or self.flying[-1]
                last.event.synchronize()
                for _ in range(self.flying.index(last) + 1):
                    self._land_first()
