"""What a step needs to know about a learning rate that is a function."""

import abc
import math

from .._base.values import non_negative
from .options import LearningRate


class Programmable(abc.ABC):
    """A schedule that compiled code may be able to follow."""

    @property
    @abc.abstractmethod
    def program(self) -> tuple[float, ...] | None:
        """For `rates.rate_at`, or None if a part of it is a Python function."""


def rate(lr: LearningRate, steps: int) -> float:
    """A group's `lr` after so many steps, without its `lr_scale`."""
    if not callable(lr):
        return lr
    value = lr(steps)
    is_sound = type(value) is float and 0.0 <= value < math.inf  # which spares making its name
    return value if is_sound else non_negative(value, f"lr({steps})")
