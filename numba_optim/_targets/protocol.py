"""What a target is asked to do."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from .._arrays import Array, View, dense_strides
from .._kernels.element import Features
from .._kernels.scalars import Algorithm, Hyper
from .._kernels.table import GRAD, NOTHING
from .._result import StepResult


class Job(NamedTuple):
    """The update of one parameter."""

    operands: list[View | None]  # numbered as in `table`, without ELEMENT
    features: Features
    group: int = 0
    slot: int = 0  # which step count is its own
    key: int = 0  # of stochastic rounding
    first_number: int = 0  # of its first element, if it is a share of a larger array
    step: int = 0  # if there are no counts
    rows: View | None = None  # for a sparse update
    packed: tuple[int, ...] = (GRAD,)  # the operands that hold those rows only


class Step(NamedTuple):
    """One checked step. Running it cannot fail for anything that the user passed."""

    algorithm: Algorithm
    jobs: list[Job]
    hypers: list[Hyper]
    counts: View | None = None
    measure: int = NOTHING
    grad_scale: float | View = 1.0
    found_inf: bool | View = False
    on_overflow: Callable[[], None] | None = None  # called once a non-finite norm is known


class Target(Protocol):
    """Memory and launches on one device, for one optimizer or one thread."""

    name: str
    download: Callable[[View], Array] | None  # None if it takes no device arrays

    def zeros(self, size: int) -> View:
        """So many bytes, starting on a page."""

    def read(self, view: View) -> Array:
        """The values on the host. It may be the array itself."""

    def write(self, view: View, values: Array) -> None:
        """Store values that broadcast to the view."""

    def expose(self, view: View) -> Any:
        """An array for the user that shares the view's memory."""

    def steps_completed(self, counts: View) -> int:
        """`counts[0]`, without a wait where none is needed."""

    def refuse_strangers(self, arrays: Mapping[str, View]) -> None:
        """Raise if one of the labelled arrays is on another device."""

    def run(self, step: Step) -> StepResult:
        """Take the step, whole or not at all."""


def upload(target: Target, array: Array) -> View:
    """A C-order copy in the target's memory."""
    strides = dense_strides(array.shape, array.itemsize)
    view = target.zeros(array.nbytes).part(0, array.shape, strides, array.dtype)
    target.write(view, array)
    return view
