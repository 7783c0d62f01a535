"""What `Optimizer` and `Sharded` show of their engine."""

import functools
from collections.abc import Mapping
from typing import Any

from ._engine.engine import Engine
from ._engine.state import ParameterState
from ._model.options import OPTIONS, LearningRate, defaults_of
from ._model.schedule import rate


class Members:
    _engine: Engine

    @property
    def target(self) -> str:
        """Where steps run: `"cpu"`, `"hip"` or `"cuda"`."""
        return self._engine.target.name

    @property
    def steps(self) -> int:
        """The number of steps completed. Skipped ones do not count."""
        with self._engine.lock:
            return self._engine.steps

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """Each group's options, `[0]` being the default group. An edit applies at the next step."""
        return self._engine.groups.public

    @property
    def lr(self) -> float:
        """The default group's current rate, before `lr_scale`. Setting it sets every group's."""
        engine = self._engine
        with engine.lock:
            engine.refresh()
            lr = engine.groups.options[0]["lr"]
            return rate(lr, engine.steps if callable(lr) else 0)

    @lr.setter
    def lr(self, value: LearningRate) -> None:
        lr = OPTIONS["lr"].parse(value, "lr")
        with self._engine.lock:
            for group in self._engine.groups.public:
                group["lr"] = lr

    @functools.cached_property
    def state(self) -> Mapping[str, ParameterState]:
        """Each parameter's live `step`, `exp_avg`, `exp_avg_sq`, `max_exp_avg_sq` and `master`."""
        engine = self._engine
        return {
            name: ParameterState(engine.state, slot, engine.target, engine.lock)
            for name, slot in engine.parameters.index.items()
        }

    def reset(self) -> None:
        """Set the moments and the step counts back to zero."""
        with self._engine.lock:
            self._engine.state.reset()

    def __repr__(self) -> str:
        engine = self._engine
        options = {**self.param_groups[0], **engine.groups.settings}
        shown = [f"lr={options['lr']!r}"] + [
            f"{name}={'(...)' if OPTIONS[name].operands else repr(options[name])}"
            for name, default in defaults_of(engine.algorithm.name).items()
            if name != "lr" and repr(options.get(name, default)) != repr(default)
        ]
        views, groups = engine.parameters.views, len(engine.groups.options)
        size = (
            f"{len(views)} array{'s' * (len(views) != 1)}, {sum(v.size for v in views):,} elements"
        )
        size += f", {groups} groups" * (groups > 1)
        return f"{engine.algorithm.name}(<{size}>, {', '.join(shown)}, target={self.target!r})"
