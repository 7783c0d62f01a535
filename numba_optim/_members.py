"""The members that `Optimizer` and `Sharded` have in common."""

import functools
import itertools
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ._base.values import non_negative
from ._engine import optimizer_jit
from ._engine.engine import Engine
from ._engine.lending import Loan
from ._engine.live_state import States, set_steps
from ._errors import warn
from ._model.options import OPTIONS, LearningRate, defaults_of, parse_lr
from ._model.schedule import rate
from ._result import StepResult

_INERT = frozenset(OPTIONS) - {"lr"} | {"groups"}


class Members:
    _engine: Engine
    _warned: frozenset[str] = frozenset()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _INERT:
            advice = f"write `for group in opt.param_groups: group[{name!r}] = ...`"
            if name not in self.param_groups[0] or OPTIONS[name].effect == "state":
                advice = "opt.param_groups cannot change it either, so make a new optimizer"
            self._warn_once(name, f"setting opt.{name} has no effect; {advice}")
        object.__setattr__(self, name, value)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            warn(message)
            self._warned |= {topic}

    @property
    def params(self) -> Any:
        """The tree that was given."""
        return self._engine.parameters.whole.tree

    @property
    def target(self) -> str:
        """Where steps run: `"cpu"`, `"hip"` or `"cuda"`."""
        return self._engine.target.name

    @property
    def steps(self) -> int:
        """The number of steps completed. Skipped ones do not count. Schedules follow it."""
        with self._engine.lock:
            return self._engine.steps

    @steps.setter
    def steps(self, value: int) -> None:
        set_steps(self._engine, value)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """Each group's options, `[0]` being the default group. An edit applies at the next step."""
        return self._engine.editable_groups()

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
        lr = parse_lr(value, "lr")
        with self._engine.lock:
            groups = self._engine.editable_groups()
            if len(groups) == 1 and not callable(groups[0].get("lr")):
                groups[0]["lr"] = lr
                return
            first, *others = [group.get("lr") for group in groups if group.get("params")] or [lr]
            if any(other != first for other in others) or (callable(first) and not callable(lr)):
                self._warn_once(
                    "lr",
                    "setting opt.lr gives every group this rate, in place of their own rates and "
                    "schedules; to scale those, call opt.scale_lr(factor), and to replace them, "
                    "edit opt.param_groups",
                )
            self._set_in_all("lr", itertools.repeat(lr))

    def scale_lr(self, factor: float) -> None:
        """Multiply every group's `lr_scale`, so that schedules, ratios and zero rates survive."""
        factor, engine = non_negative(factor, "factor"), self._engine
        with engine.lock:
            engine.refresh()
            scales = [group["lr_scale"] * factor for group in engine.groups.options]
            checked = [OPTIONS["lr_scale"].parse(each, "lr_scale times factor") for each in scales]
            self._set_in_all("lr_scale", checked)

    def _set_in_all(self, name: str, values: Iterable[object]) -> None:
        # No line of Python runs between two groups, so no signal handler can either.
        list(map(operator.setitem, self.param_groups, itertools.repeat(name), values))

    @functools.cached_property
    def _states(self) -> States:
        return States(self._engine)

    @property
    def state(self) -> dict[str, Any]:
        """Each parameter's live `step` and arrays. What is assigned is checked and copied in."""
        return self._states

    @state.setter
    def state(self, states: Mapping[str, Mapping[str, Any]]) -> None:
        if missing := [name for name in self._states if name not in states]:
            raise ValueError(f"the state lacks {missing[0]!r}; to start afresh, call opt.reset()")
        self._states.update(states)

    def step(self, grads: Any, *, grad_scale: Any = None, found_inf: Any = None) -> StepResult:
        """Update the parameters once.

        `grads` mirrors `params`. A gradient may be `SparseRows`, a `Patch`, or None to leave its
        parameter alone. Gradients are divided by `grad_scale`, and a true `found_inf` skips the
        step; both may be one-element arrays, on the device too. A call that raises changes nothing.
        """
        return self._engine.step(grads, grad_scale, found_inf)

    def reset(self) -> None:
        """Set the moments and the step counts back to zero."""
        with self._engine.exclusive():
            self._engine.state.reset()

    def __numba_lend__(self) -> Loan:
        """Numba calls this when the optimizer is passed to a compiled function."""
        return self._engine.lend(self)

    def __repr__(self) -> str:
        engine = self._engine
        options = {**self.param_groups[0], **engine.groups.settings}
        shown = [f"lr={options['lr']!r}"] + [
            f"{name}={'(...)' if name == 'bounds' else _brief(options[name])}"
            for name, default in defaults_of(engine.algorithm.name).items()
            if name != "lr" and repr(options.get(name, default)) != repr(default)
        ]
        views, groups = engine.parameters.views, len(engine.groups.options)
        size = f"{len(views)} array{'s' * (len(views) != 1)}, "
        size += f"{sum(v.size for v in views):,} elements" + f", {groups} groups" * (groups > 1)
        return f"{engine.algorithm.name}(<{size}>, {', '.join(shown)}, target={self.target!r})"


def _brief(value: object) -> str:
    return "(...)" if isinstance(value, np.ndarray) else repr(value)


optimizer_jit.register(Members)
