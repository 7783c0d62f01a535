"""The base class of the optimizers."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from . import _checkpoint, _targets
from ._archive import Path, write_archive
from ._groups import Windows
from ._guards import fork_safe_lock, uninterrupted
from ._kernels.scalars import Algorithm
from ._options import GROUP_DEFAULTS, PARSERS, SETTING_DEFAULTS, LearningRate, parse
from ._parameters import Parameters
from ._result import StepResult
from ._state import ParameterState
from ._state_dict import Contents, prepare_load, stored, to_dict
from ._stepper import Stepper
from ._trees import outline, rebuild


class Optimizer:
    """What `Adam`, `AdamW`, `RAdam` and `TransformersAdamW` have in common.

    `params` is one array, or any nesting of dicts, lists and tuples of arrays. They are updated
    in place. A parameter's name is its path joined by `/`; a lone array is called `"param"`.
    """

    _algorithm: ClassVar[tuple[Algorithm]]  # in a tuple, or it would be bound as a method
    _defaults: ClassVar[dict[str, Any]]
    _name: ClassVar[str]

    def __init_subclass__(cls, algorithm: Algorithm | None = None, **own_defaults: Any) -> None:
        if algorithm is None:
            return
        cls._algorithm, cls._name = (algorithm,), cls.__name__
        cls._defaults = {**GROUP_DEFAULTS, **own_defaults, **SETTING_DEFAULTS}
        # Type checkers read the options from `Unpack`; `help()` and notebooks read them here.
        keywords = {**cls._defaults, "groups": None, "target": "auto"}
        P = inspect.Parameter  # noqa: N806
        cls.__init__.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [P(name, P.POSITIONAL_OR_KEYWORD) for name in ("self", "params")]
            + [P("lr", P.POSITIONAL_OR_KEYWORD, default=keywords.pop("lr"))]
            + [P(name, P.KEYWORD_ONLY, default=default) for name, default in keywords.items()]
        )

    def __init__(self, params: Any, lr: LearningRate = 1e-3, **options: Any) -> None:
        if not hasattr(self, "_algorithm"):
            raise TypeError(
                "Optimizer is a base class; use Adam, AdamW, RAdam or TransformersAdamW"
            )
        self._set_up(params, {"lr": lr, **options})

    def _set_up(self, params: Any, options: dict[str, Any], windows: Windows = None) -> None:
        groups, self._requested = options.pop("groups", None), options.pop("target", "auto")
        checked = {**self._defaults, **parse(options, self._defaults, self._name)}
        parameters = Parameters(params)
        arrays = dict(zip(parameters.labels, parameters.views, strict=True))
        target = _targets.create(*_targets.choose(self._requested, arrays))
        self._stepper = Stepper(self._algorithm[0], parameters, checked, groups, target, windows)
        self._lock = fork_safe_lock()

    def step(self, grads: Any, *, grad_scale: Any = None, found_inf: Any = None) -> StepResult:
        """Update the parameters once.

        `grads` mirrors `params`. A gradient may be `SparseRows`, or None to leave its parameter
        alone. Gradients are divided by `grad_scale`, and a true `found_inf` skips the step; both
        may be one-element arrays, on the device too. A call that raises has changed nothing.
        """
        with self._lock:
            return self._stepper.step(grads, grad_scale, found_inf, False)

    def _step_if_finite(self, grads: Any, grad_scale: float) -> StepResult:
        with self._lock:
            return self._stepper.step(grads, grad_scale, None, True)

    @property
    def params(self) -> Any:
        """The tree that was given."""
        return self._stepper.parameters.tree

    @property
    def target(self) -> str:
        """Where steps run: `"cpu"`, `"hip"` or `"cuda"`."""
        return self._stepper.target.name

    @property
    def steps(self) -> int:
        """The number of steps completed. Skipped ones do not count."""
        with self._lock:
            return self._stepper.steps

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """Each group's options, `[0]` being the default group. An edit applies at the next step."""
        return self._stepper.groups.public

    @property
    def lr(self) -> float:
        """The default group's current rate, before `lr_scale`. Setting it sets every group's."""
        with self._lock:
            groups = self._stepper.groups
            groups.apply_edits()
            return groups.rate(0, self._stepper.steps if 0 in groups.scheduled else 0)

    @lr.setter
    def lr(self, value: LearningRate) -> None:
        rate = PARSERS["lr"](value, "lr")
        with self._lock:
            for group in self.param_groups:
                group["lr"] = rate

    @functools.cached_property
    def state(self) -> Mapping[str, ParameterState]:
        """Each parameter's live `step`, `exp_avg`, `exp_avg_sq`, `max_exp_avg_sq` and `master`."""
        stepper = self._stepper
        return {
            name: ParameterState(stepper.state, index, stepper.target, self._lock)
            for name, index in stepper.parameters.index.items()
        }

    def reset(self) -> None:
        """Set the moments and the step counts back to zero."""
        with self._lock, uninterrupted():
            self._stepper.state.reset()

    def _contents(self, with_params: bool) -> Contents:
        stepper = self._stepper
        names, target = stepper.parameters.names, stepper.target
        params = zip(names, stepper.parameters.check(), strict=True) if with_params else ()
        state = {
            name: {entry: stored(view, target) for entry, view in views.items()}
            for name, views in zip(names, stepper.state.views, strict=True)
        }
        return Contents(
            self._name, stepper, {name: stored(view, target) for name, view in params}, state
        )

    def state_dict(self) -> dict[str, Any]:
        """A deep copy of the state and the options, on the host."""
        with self._lock:
            return to_dict(self._contents(with_params=False))

    def load_state_dict(self, d: Mapping[str, Any], *, options: bool = True) -> None:
        """Copy a `state_dict()` in. With `options=False`, keep this optimizer's options."""
        with self._lock:
            prepare_load(self._contents(with_params=False), d, options)()

    def save(self, path: Path) -> None:
        """Write the parameters and the state to exactly `path`, as an `.npz`, atomically."""
        with self._lock:
            write_archive(path, _checkpoint.members(self._contents(with_params=True)))

    def load(self, path: Path, *, options: bool = True) -> None:
        """Restore the parameters and the state in place, from a file that `save` wrote."""
        with self._lock:
            contents = self._contents(with_params=True)
            saved, params = _checkpoint.read(contents, path)
            prepare_load(contents, saved, options, params)()

    def __getstate__(self) -> dict[str, Any]:
        # No address may travel: the copy plans everything again.
        with self._lock:
            self._stepper.parameters.check()
            saved = self.state_dict()
            default, *groups = self._stepper.groups.options
            options = {**default, **self._stepper.groups.settings, "groups": groups}
            del options["params"]
        options["target"] = self._requested
        return {"params": self.params, "options": options, "state": saved}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        params = pickled["params"]
        root = outline(params)
        arrays = [leaf.value for leaf in root.leaves()]
        frozen = [isinstance(array, np.ndarray) and not array.flags.writeable for array in arrays]
        if any(frozen):  # joblib hands large arrays to its workers as read-only memmaps
            params = rebuild(
                root, [np.array(a) if f else a for a, f in zip(arrays, frozen, strict=True)]
            )
        self._set_up(params, dict(pickled["options"]))
        self.load_state_dict(pickled["state"], options=False)

    def __repr__(self) -> str:
        stepper = self._stepper
        options = {**self.param_groups[0], **stepper.groups.settings}
        shown = [f"lr={options['lr']!r}"] + [
            f"{name}={'(...)' if name == 'bounds' else repr(options[name])}"
            for name, default in self._defaults.items()
            if name != "lr" and repr(options.get(name, default)) != repr(default)
        ]
        views, groups = stepper.parameters.views, len(stepper.groups.options)
        size = (
            f"{len(views)} array{'s' * (len(views) != 1)}, {sum(v.size for v in views):,} elements"
        )
        size += f", {groups} groups" * (groups > 1)
        return f"{self._name}(<{size}>, {', '.join(shown)}, target={self.target!r})"
