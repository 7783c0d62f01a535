"""Dynamic loss scaling."""

import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ._bind.binder import DETECT
from ._errors import CheckpointError, warn
from ._inputs.values import number, whole_number
from ._io.contents import FORMAT, same_keys
from ._optimizer import OptimizerBase
from ._result import StepResult

LARGEST_SCALE = float(np.finfo(np.float32).max)
STUCK_ROUNDS = 25
SETTINGS = "growth_factor", "backoff_factor", "growth_interval", "min_scale"


class LossScaler:
    """Keeps float16 gradients in range: multiply the loss by `scale`, then call `step`.

    The scale starts at `init_scale`. A step with an inf or NaN gradient is skipped, and multiplies
    it by `backoff_factor`, down to `min_scale`. `growth_interval` good steps in a row multiply it
    by `growth_factor`.

    It may serve several optimizers. A round of steps shares one scale and counts as one step. It
    ends when `scale` is read, or when an optimizer steps again.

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
        self._good_steps, self._stuck, self._warned = 0, 0, False
        # The optimizers that have stepped with this scale. Reading their results waits for a GPU.
        self._round: list[tuple[Callable[[], object], StepResult]] = []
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
        """What to multiply the next loss by. Reading it ends a round, and may wait for a GPU."""
        if self._round:
            scale, good_steps, stuck = self._after_round()
            self._scale, self._good_steps, self._stuck, self._round = scale, good_steps, stuck, []
            if stuck >= STUCK_ROUNDS and not self._warned:
                self._warned = True
                warn(
                    f"{stuck} steps in a row were skipped at min_scale, so the gradients are not "
                    "finite at any scale and nothing is being trained; look for NaN in the model",
                    RuntimeWarning,
                )
        return self._scale

    def _after_round(self) -> tuple[float, int, int]:
        """The scale, the good rounds in a row, and the rounds skipped at `min_scale`."""
        scale, good_steps = self._scale, self._good_steps + 1
        if not self._round:
            return scale, self._good_steps, self._stuck
        if any(result.skipped for _, result in self._round):
            lower = max(scale * self._backoff_factor, self._min_scale)
            return lower, 0, (self._stuck + 1) * (lower == scale)
        if good_steps < self._growth_interval:
            return scale, good_steps, 0
        grown = scale * self._growth_factor
        return grown if grown <= LARGEST_SCALE else scale, 0, 0

    def step(self, opt: OptimizerBase, grads: Any) -> StepResult:
        """Unscale the gradients and step, or skip if any overflowed."""
        if not isinstance(opt, OptimizerBase):
            raise TypeError(f"opt is a {type(opt).__name__}; it must be a numba_optim optimizer")
        again = any(earlier() is opt for earlier, _ in self._round)
        scale = self.scale if again else self._scale
        result = opt.step(grads, grad_scale=scale, found_inf=DETECT)
        self._round.append((weakref.ref(opt), result))
        return result

    def state_dict(self) -> dict[str, Any]:
        """The scale, the settings and the count of good steps, as plain numbers.

        They are those that the next round will start from. The present one goes on.
        """
        scale, good_steps, _ = self._after_round()
        settings = {name: getattr(self, f"_{name}") for name in SETTINGS}
        return {"format": FORMAT, "scale": scale, **settings, "good_steps": good_steps}

    def __getstate__(self) -> dict[str, Any]:
        scale, good, stuck = self._after_round()
        return dict(vars(self), _scale=scale, _good_steps=good, _stuck=stuck, _round=[])

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        vars(self).update({"_stuck": 0, "_warned": False, **pickled, "_round": []})
        if unread := vars(self).pop("_unread", None):  # the first release kept its last result
            self._round = [(lambda: None, unread)]
            vars(self).update(self.__getstate__())

    def load_state_dict(self, d: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        if isinstance(d, Mapping) and d.get("format", FORMAT) != FORMAT:
            raise CheckpointError(
                f"the scaler's state has format {d['format']}; upgrade numba_optim"
            )
        same_keys(d, self.state_dict(), "the scaler's state")
        try:
            loaded = LossScaler(d["scale"], **{name: d[name] for name in SETTINGS})
            good_steps = whole_number(d["good_steps"], "good_steps")
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"the scaler's state cannot be used: {error}") from error
        vars(self).update(vars(loaded), _good_steps=good_steps)

    def __repr__(self) -> str:
        return f"LossScaler(scale={self.state_dict()['scale']})"
