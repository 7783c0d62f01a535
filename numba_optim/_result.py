"""What a step and a load report."""

from collections.abc import Callable
from typing import Any, NamedTuple

Outcome = tuple[bool, float | None]


class StepResult:
    """The outcome of `Optimizer.step`. On a GPU, reading it may wait for the device.

    It has `skipped`, and `grad_norm` if gradients are clipped by their norm.

    >>> import numpy as np
    >>> from numba_optim import Adam
    >>> Adam(np.zeros(2), max_grad_norm=1.0).step([3.0, 4.0])
    StepResult(skipped=False, grad_norm=5.0)
    """

    __slots__ = ("_outcome",)

    def __init__(self, skipped: bool = False, grad_norm: float | None = None) -> None:
        self._outcome: Outcome | Callable[[], Outcome] = (skipped, grad_norm)

    @property
    def skipped(self) -> bool:
        """Whether the step was skipped, and so changed nothing."""
        return self._resolve()[0]

    @property
    def grad_norm(self) -> float | None:
        """The norm of all gradients, unscaled, before clipping. None without clipping by norm."""
        return self._resolve()[1]

    def _resolve(self) -> Outcome:
        if callable(self._outcome):
            self._outcome = self._outcome()
        return self._outcome

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StepResult) and self._resolve() == (other.skipped, other.grad_norm)

    def __hash__(self) -> int:
        return hash(self._resolve())

    def __reduce__(self) -> tuple[type["StepResult"], Outcome]:
        return StepResult, self._resolve()

    def __repr__(self) -> str:
        return f"StepResult(skipped={self.skipped}, grad_norm={self.grad_norm})"


class Deferred(StepResult):
    """A result that calls `fetch` when it is first read."""

    __slots__ = ()

    def __init__(self, fetch: Callable[[], Outcome]) -> None:
        self._outcome = fetch


class LoadResult(NamedTuple):
    """The outcome of `load` and `load_state_dict`. A part of a state is listed as `name/entry`.

    `missing` names this optimizer's parameters that were left as they were, `unexpected` the saved
    ones that were not loaded, and `extra` is what was passed to `save`.

    >>> import numpy as np
    >>> from numba_optim import Adam
    >>> saved = Adam({"body": np.zeros(2), "old head": np.zeros(2)}).state_dict()
    >>> Adam({"body": np.zeros(2), "head": np.zeros(3)}).load_state_dict(saved, strict=False)
    LoadResult(missing=['head'], unexpected=['old head'], extra={})
    """

    missing: list[str]
    unexpected: list[str]
    extra: dict[str, Any]


TAKEN = StepResult(skipped=False)
SKIPPED = StepResult(skipped=True)
