"""Dynamic loss scaling."""

import math
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from ._base.values import number, whole_number
from ._engine.binder import DETECT
from ._errors import CheckpointError
from ._io.state_dict import FORMAT, same_keys
from ._members import Members
from ._result import StepResult

LARGEST_SCALE = float(np.finfo(np.float32).max)


class Steps(Protocol):
    def step(self, grads: Any, *, grad_scale: Any, found_inf: Any) -> StepResult: ...


class LossScaler:
    """Keeps float16 gradients in range: multiply the loss by `scale`, then call `step`.

    A step with an inf or NaN gradient is skipped, and multiplies the scale by `backoff_factor`,
    down to `min_scale`. `growth_interval` good steps in a row multiply it by `growth_factor`.

    >>> from numba_optim import Adam
    >>> scaler, opt = LossScaler(init_scale=1024.0), Adam(np.ones(1, np.float16))
    >>> scaler.step(opt, [np.inf]).skipped, scaler.scale
    (True, 512.0)
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        min_scale: float = 1.0,
    ) -> None:
        self._scale = number(init_scale, "init_scale")
        self._growth_factor = number(growth_factor, "growth_factor")
        self._backoff_factor = number(backoff_factor, "backoff_factor")
        self._growth_interval = whole_number(growth_interval, "growth_interval", least=1)
        self._min_scale = number(min_scale, "min_scale")
        self._good_steps = 0
        self._unread: StepResult | None = None  # reading it at once would wait for a GPU
        if not 1 <= self._growth_factor < math.inf:
            raise ValueError(f"growth_factor is {growth_factor}; it must be finite and at least 1")
        if not 0 < self._backoff_factor <= 1:
            raise ValueError(f"backoff_factor is {backoff_factor}; it must be in (0, 1]")
        if not 0 < self._min_scale <= self._scale < math.inf:
            raise ValueError(
                f"min_scale is {min_scale} and init_scale is {init_scale}; "
                "they must be finite, with 0 < min_scale <= init_scale"
            )

    @property
    def scale(self) -> float:
        """What to multiply the next loss by. On a GPU, reading it waits for the last step."""
        if self._unread is not None:
            scale, good_steps = self._scale, self._good_steps + 1
            if self._unread.skipped:
                scale, good_steps = max(scale * self._backoff_factor, self._min_scale), 0
            elif good_steps >= self._growth_interval:
                grown = scale * self._growth_factor
                scale, good_steps = grown if grown <= LARGEST_SCALE else scale, 0
            self._scale, self._good_steps, self._unread = scale, good_steps, None
        return self._scale

    def step(self, opt: Steps, grads: Any) -> StepResult:
        """Unscale the gradients and step, or skip if any overflowed; then adjust the scale."""
        if not isinstance(opt, Members):
            raise TypeError(f"opt is a {type(opt).__name__}; it must be a numba_optim optimizer")
        self._unread = result = opt.step(grads, grad_scale=self.scale, found_inf=DETECT)
        return result

    def state_dict(self) -> dict[str, Any]:
        """The scale, the settings and the count of good steps, as plain numbers."""
        return {
            "format": FORMAT,
            "scale": self.scale,
            "growth_factor": self._growth_factor,
            "backoff_factor": self._backoff_factor,
            "growth_interval": self._growth_interval,
            "min_scale": self._min_scale,
            "good_steps": self._good_steps,
        }

    def load_state_dict(self, d: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        if isinstance(d, Mapping) and d.get("format", FORMAT) != FORMAT:
            raise CheckpointError(
                f"the scaler's state has format {d['format']}; upgrade numba_optim"
            )
        same_keys(d, self.state_dict(), "the scaler's state")
        try:
            loaded = LossScaler(
                d["scale"],
                d["growth_factor"],
                d["backoff_factor"],
                d["growth_interval"],
                d["min_scale"],
            )
            loaded._good_steps = whole_number(d["good_steps"], "good_steps")
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"the scaler's state cannot be used: {error}") from error
        vars(self).update(vars(loaded))

    def __repr__(self) -> str:
        return f"LossScaler(scale={self.scale})"
