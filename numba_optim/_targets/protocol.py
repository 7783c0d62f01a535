"""What a target is asked to do."""

import abc
import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from .._base.arrays import Array, View, dense_strides
from .._kernels.table import NORM
from .._plan.plan import Plan
from .._result import SKIPPED, TAKEN, StepResult

Alarm = Callable[[], None] | None  # called once a norm is known not to be finite


class Request(NamedTuple):
    """What a step needs that is not in the table."""

    on_device: Mapping[str, View] = {}  # "grad_scale" and "found_inf", if they are
    serial: bool = False  # no threads may be started
    streams: tuple[int, ...] = ()  # of the arrays on a GPU. The step runs on the first
    unordered: tuple[object, ...] = ()  # those of them that name no stream, and may not be ready


def with_arrays(request: Request, arrays: Iterable[View]) -> Request:
    views = [view for view in arrays if view.on_device]
    streams = dict.fromkeys([*request.streams, *(v.stream for v in views if v.stream is not None)])
    unordered = (*request.unordered, *(view.owner for view in views if view.stream is None))
    return request._replace(streams=tuple(streams), unordered=unordered)


class Target(abc.ABC):
    """Memory and launches on one device, for one optimizer or one thread."""

    name: str
    download: Callable[[View], Array] | None = None  # None if it takes no device arrays
    # The address of the runtime's `PointerGetAttribute`, and the device that it must answer.
    device_query = device_number = 0

    @abc.abstractmethod
    def zeros(self, size: int) -> View:
        """So many bytes, starting on a page."""

    @abc.abstractmethod
    def read(self, view: View) -> Array:
        """The values on the host. It may be the array itself."""

    @abc.abstractmethod
    def write(self, view: View, values: Array) -> None:
        """Store values that broadcast to the view."""

    @abc.abstractmethod
    def expose(self, view: View) -> object:
        """An array for the user that shares the view's memory."""

    @abc.abstractmethod
    def steps_completed(self, counts: View) -> int:
        """`counts[0]`, without a wait where none is needed."""

    @abc.abstractmethod
    def refuse_strangers(self, arrays: Mapping[str, View]) -> None:
        """Raise if one of the labelled arrays is on another device, or this one is out of reach."""

    @abc.abstractmethod
    def attach(self, plan: Plan) -> int:
        """Take on a plan. Returns the cell of a `Lazy` that runs its small steps, or 0."""

    @abc.abstractmethod
    def run(self, plan: Plan, ticket: int, request: Request, alarm: Alarm) -> StepResult | None:
        """Measure, decide and update: whole, or not at all. None if the ticket is stale."""

    def upload(self, array: Array) -> View:
        """A C-order copy in the target's memory."""
        strides = dense_strides(array.shape, array.itemsize)
        view = self.zeros(array.nbytes).part(0, array.shape, strides, array.dtype)
        self.write(view, array)
        return view


def outcome(plan: Plan, alarm: Alarm) -> StepResult:
    """The result of a step that has run on the host."""
    verdict = plan.verdict
    if plan.table.measure < NORM:
        return SKIPPED if verdict.skipped else TAKEN
    result = StepResult(bool(verdict.skipped), norm := verdict.norm)
    if alarm and not math.isfinite(norm):
        alarm()
    return result
