"""Steps in flight, and the pinned memory that their asynchronous copies are still using."""

import math
from collections import deque
from typing import Any

import numpy as np

from .._arrays import Array
from .._kernels.table import HEADER, NORM
from .._result import Outcome
from .protocol import Step

MOST_BYTES_IN_FLIGHT = 2**28  # past this, a step waits rather than pin more memory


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


def with_room(size: int) -> int:
    """Leave room to grow, since sparse steps vary and allocating may stall the device."""
    return size + size // 8


class Report:
    """The outcome of a step, once its table's header has been copied back."""

    def __init__(self, flight: Flight, step: Step, device: Any) -> None:
        self._flight: Flight | None = flight
        self._norm, self._on_overflow, self._device = step.measure >= NORM, step.on_overflow, device
        self._outcome: Outcome = (False, None)

    def __call__(self) -> Outcome:
        flight = self._flight
        if flight:
            with self._device:
                flight.event.synchronize()
            self.collect()
        return self._outcome

    def collect(self) -> None:
        """Read the header. The flight must have landed."""
        flight = self._flight
        if flight is None:
            return
        header = np.ndarray((), HEADER.dtype, flight.table).copy()
        if self._flight is None:  # another thread was first, and the flight may have left again
            return
        norm = float(header["norm"])
        self._outcome = bool(header["skipped"]), norm if self._norm else None
        self._flight = flight.report = None
        if self._on_overflow and not math.isfinite(norm):
            self._on_overflow()


class Queue:
    """Flights in the order of their steps. Call its methods with the device current."""

    def __init__(self, api: Any) -> None:
        self._api = api
        self.flying: deque[Flight] = deque()
        self._idle: list[Flight] = []

    def land_finished(self) -> None:
        while self.flying and self.flying[0].event.query():
            flight = self.flying.popleft()
            self._idle.append(flight)
            if flight.report:
                flight.report.collect()

    def board(self) -> Flight:
        """A flight that is free to use, without a wait unless too much is pinned."""
        pinned = sum(flight.block.size for flight in self.flying)
        if len(self.flying) > 1 and pinned > MOST_BYTES_IN_FLIGHT:
            self.flying[0].event.synchronize()
        self.land_finished()
        return self._idle.pop() if self._idle else Flight(self._api)

    def wait(self) -> None:
        if self.flying:
            self.flying[-1].event.synchronize()
        self.land_finished()
