"""The base class of the optimizers."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from . import _targets
from ._base.trees import outline, rebuild
from ._engine.engine import Algorithm, Engine
from ._errors import warn
from ._io import checkpoint
from ._io.archive import Path, write_archive
from ._io.state_dict import contents_of, prepare_load, to_dict
from ._kernels.scalars import Rule
from ._members import Members
from ._model.options import ByName, LearningRate, defaults_of
from ._model.parameters import Parameters
from ._result import StepResult

_ALGORITHMS: dict[type, Algorithm] = {}


def algorithm_of(cls: object) -> Algorithm | None:
    ancestors = cls.__mro__ if isinstance(cls, type) else ()
    return next((_ALGORITHMS[each] for each in ancestors if each in _ALGORITHMS), None)


class Optimizer(Members):
    """What `Adam`, `AdamW`, `RAdam` and `TransformersAdamW` have in common.

    `params` is one array, or any nesting of dicts, lists and tuples of arrays. They are updated
    in place. A parameter's name is its path joined by `/`; a lone array is called `"param"`.
    """

    def __init_subclass__(cls, rule: Rule | None = None) -> None:
        if rule is None:
            return
        _ALGORITHMS[cls] = Algorithm(cls.__name__, rule)
        # Type checkers read the options from `Unpack`; `help()` and notebooks read them here.
        keywords = {**defaults_of(cls.__name__), "groups": None, "target": "auto"}
        P = inspect.Parameter  # noqa: N806
        cls.__init__.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [P(name, P.POSITIONAL_OR_KEYWORD) for name in ("self", "params")]
            + [P("lr", P.POSITIONAL_OR_KEYWORD, default=keywords.pop("lr"))]
            + [P(name, P.KEYWORD_ONLY, default=default) for name, default in keywords.items()]
        )

    def __init__(self, params: Any, lr: ByName[LearningRate] = 1e-3, **options: Any) -> None:
        algorithm = algorithm_of(type(self))
        if algorithm is None:
            raise TypeError(
                "Optimizer is a base class; use Adam, AdamW, RAdam or TransformersAdamW"
            )
        self._requested = options.pop("target", "auto")
        parameters = Parameters(params)
        arrays = dict(zip(parameters.labels, parameters.views, strict=True))
        target = _targets.create(*_targets.choose(self._requested, arrays))
        self._engine = Engine(algorithm, parameters, {"lr": lr, **options}, target)

    def step(self, grads: Any, *, grad_scale: Any = None, found_inf: Any = None) -> StepResult:
        """Update the parameters once.

        `grads` mirrors `params`. A gradient may be `SparseRows`, a `Patch`, or None to leave its
        parameter alone. Gradients are divided by `grad_scale`, and a true `found_inf` skips the
        step; both may be one-element arrays, on the device too. A call that raises changes nothing.
        """
        return self._engine.step(grads, grad_scale, found_inf)

    @property
    def params(self) -> Any:
        """The tree that was given."""
        return self._engine.parameters.tree

    def state_dict(self) -> dict[str, Any]:
        """A deep copy of the state and the options, on the host."""
        with self._engine.exclusive():
            return to_dict(contents_of(self._engine))

    def load_state_dict(self, d: Mapping[str, Any], *, options: bool = True) -> None:
        """Copy a `state_dict()` in. With `options=False`, keep this optimizer's options."""
        with self._engine.exclusive():
            prepare_load(contents_of(self._engine), d, options)()

    def save(self, path: Path) -> None:
        """Write the parameters and the state to exactly `path`, as an `.npz`, atomically."""
        with self._engine.exclusive():
            write_archive(path, checkpoint.members(contents_of(self._engine, with_params=True)))

    def load(self, path: Path, *, options: bool = True) -> None:
        """Restore the parameters and the state in place, from a file that `save` wrote."""
        with self._engine.exclusive():
            contents = contents_of(self._engine, with_params=True)
            saved, params = checkpoint.read(contents, path)
            prepare_load(contents, saved, options, params)()

    def __getstate__(self) -> dict[str, Any]:
        # No address may travel: the copy plans everything again.
        engine = self._engine
        with engine.exclusive():
            engine.parameters.check()
            saved = self.state_dict()
            default, *groups = map(dict, engine.groups.options)
            options = {**default, **engine.groups.settings, "groups": groups}
        del options["params"]
        options["target"] = self._requested
        return {"params": self.params, "options": options, "state": saved}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        params = pickled["params"]
        root = outline(params)
        arrays = [leaf.value for leaf in root.leaves()]
        frozen = [isinstance(array, np.ndarray) and not array.flags.writeable for array in arrays]
        if any(frozen):  # joblib hands large arrays to its workers as read-only memmaps
            warn(
                "the parameters arrived read-only, so this optimizer trains its own copy of them, "
                "and a model that came with it keeps the old values; use opt.params"
            )
            params = rebuild(
                root, [np.array(a) if f else a for a, f in zip(arrays, frozen, strict=True)]
            )
        Optimizer.__init__(self, params, **pickled["options"])
        self.load_state_dict(pickled["state"], options=False)
