"""Learning-rate schedules: picklable functions `lr(n)` of the number of steps completed.

>>> lr = warmup(cosine(1.0, steps=4), steps=2)
>>> [round(lr(n), 3) for n in range(8)]
[0.5, 1.0, 1.0, 0.854, 0.5, 0.146, 0.0, 0.0]
"""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ._options import non_negative as _rate
from ._options import whole_number as _count

__all__ = ["cosine", "exponential", "linear", "piecewise", "warmup"]


@dataclass(frozen=True, repr=False)
class _Schedule:
    kind: str
    arguments: tuple[Any, ...]
    steps: int | None = None

    def __call__(self, n: int) -> float:
        return float(_FORMULAS[self.kind](n, self.steps, *self.arguments))

    def __repr__(self) -> str:
        steps = "" if self.steps is None else f", steps={self.steps}"
        return f"{self.kind}({', '.join(map(repr, self.arguments))}{steps})"


def _blend(start: float, end: float, fraction: float) -> float:
    return start * (1.0 - fraction) + end * fraction  # exact at both ends, and never negative


def _exponential(n: int, steps: int, start: float, rate: float) -> float:
    try:
        return start * math.pow(rate, n / steps)
    except OverflowError:
        return math.inf if start else 0.0


def _warmup(n: int, steps: int, lr: Any) -> Any:
    rate = lr(max(n - steps, 0)) if callable(lr) else lr
    return rate * (n + 1) / steps if n < steps else rate


_FORMULAS: dict[str, Callable[..., Any]] = {
    "linear": lambda n, steps, start, end: _blend(start, end, min(n / steps, 1.0)),
    "cosine": lambda n, steps, start, end: _blend(
        start, end, (1.0 - math.cos(math.pi * min(n / steps, 1.0))) / 2.0
    ),
    "exponential": _exponential,
    "piecewise": lambda n, _, boundaries, values: values[bisect.bisect_right(boundaries, n)],
    "warmup": _warmup,
}


def linear(start: float, end: float, *, steps: int) -> Callable[[int], float]:
    """A straight line from `start` at 0 to `end` at `steps`, then `end`."""
    return _Schedule(
        "linear", (_rate(start, "start"), _rate(end, "end")), _count(steps, "steps", 1)
    )


def cosine(start: float, end: float = 0.0, *, steps: int) -> Callable[[int], float]:
    """Half a cosine from `start` at 0 to `end` at `steps`, then `end`."""
    return _Schedule(
        "cosine", (_rate(start, "start"), _rate(end, "end")), _count(steps, "steps", 1)
    )


def exponential(start: float, rate: float, *, steps: int = 1) -> Callable[[int], float]:
    """start · rate^(n / steps)."""
    arguments = _rate(start, "start"), _rate(rate, "rate")
    return _Schedule("exponential", arguments, _count(steps, "steps", 1))


def piecewise(boundaries: Sequence[int], values: Sequence[float]) -> Callable[[int], float]:
    """`values[0]` at first, and the next value from each boundary on."""
    edges = tuple(_count(boundary, "a boundary") for boundary in boundaries)
    rates = tuple(_rate(value, "a value") for value in values)
    if len(rates) != len(edges) + 1:
        raise ValueError(f"{len(edges)} boundaries need {len(edges) + 1} values, not {len(rates)}")
    if any(later <= earlier for earlier, later in itertools.pairwise(edges)):
        raise ValueError(f"boundaries is {list(edges)}; it must be increasing")
    return _Schedule("piecewise", (edges, rates))


def warmup(lr: float | Callable[[int], float], *, steps: int) -> Callable[[int], float]:
    """lr(0) · (n + 1) / steps while n < steps, then lr(n − steps). `lr` may be a number."""
    return _Schedule("warmup", (lr if callable(lr) else _rate(lr, "lr"),), _count(steps, "steps"))
