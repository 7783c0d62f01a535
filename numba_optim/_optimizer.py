"""The base class of the optimizers."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from . import _targets
from ._base.trees import outline, rebuild
from ._base.values import plain
from ._engine.engine import Algorithm, Engine
from ._errors import warn
from ._io import checkpoint
from ._io.archive import File, one_file, write_archive
from ._io.averages import averaged
from ._io.contents import contents_of
from ._io.state_dict import Source, prepare_load, to_dict
from ._kernels.scalars import Rule
from ._members import Members
from ._model.options import ByName, LearningRate, defaults_of
from ._model.parameters import Parameters
from ._result import LoadResult, StepResult

_ALGORITHMS: dict[type, Algorithm] = {}


def algorithm_of(cls: object) -> Algorithm | None:
    ancestors = cls.__mro__ if isinstance(cls, type) else ()
    return next((_ALGORITHMS[each] for each in ancestors if each in _ALGORITHMS), None)


class Optimizer(Members):
    """What `Adam`, `AdamW`, `RAdam` and `TransformersAdamW` have in common.

    `params` is one array, or nested mappings, lists, tuples and dataclasses of arrays, which are
    updated in place. A parameter's name is its path joined by `/`; a lone array is `"param"`.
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
        self._requested = plain(options.pop("target", "auto"))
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

    def averaged(self) -> Any:
        """A new tree like `params`, of the averages. A parameter that has none is copied."""
        with self._engine.exclusive():
            return averaged(contents_of(self._engine, with_params=True), self._engine.parameters)

    def state_dict(self) -> dict[str, Any]:
        """A deep copy of the state and the options, on the host."""
        with self._engine.exclusive():
            return to_dict(contents_of(self._engine))

    def load_state_dict(
        self, d: Mapping[str, Any], *, options: bool = True, strict: bool = True
    ) -> LoadResult:
        """Copy a `state_dict()` in. `options` and `strict` are as for `load`."""
        with self._engine.exclusive():
            return prepare_load(contents_of(self._engine), Source(d), options, strict)()

    def save(
        self,
        path: File | None = None,
        *,
        extra: Mapping[str, Any] | None = None,
        file: File | None = None,
    ) -> None:
        """Write the parameters, the state and `extra` as one `.npz`.

        The file, which may be named `path` or `file`, is a path, replaced atomically, or a binary
        file object. `extra` is a dict of JSON values and arrays.
        """
        with self._engine.exclusive():
            members = checkpoint.members(contents_of(self._engine, with_params=True), extra)
            write_archive(one_file(path, file), members)

    def load(
        self,
        path: File | None = None,
        *,
        options: bool = True,
        strict: bool = True,
        file: File | None = None,
    ) -> LoadResult:
        """Restore the parameters and the state in place, from a file that `save` wrote.

        With `options=False`, keep this optimizer's options and groups. `strict=False` does so too,
        loads what matches by name and shape, and lists the rest in the result.
        """
        with self._engine.exclusive():
            contents = contents_of(self._engine, with_params=True)
            source = checkpoint.read(contents, one_file(path, file), strict)
            result = prepare_load(contents, source, options, strict)()
            self._engine.parameters.note_change([name in source.params for name in contents.params])
            return result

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
        self._pickled = pickled
        # A container that holds its own optimizer may be filled only after this call.
        try:
            names = [leaf.name for leaf in outline(pickled["params"]).leaves()]
        except AttributeError:
            return
        if names == list(pickled["state"]["state"]):
            self._engine  # noqa: B018

    @functools.cached_property
    def _engine(self) -> Engine:  # type: ignore[override]
        """That of a copy. The constructor sets it for any other optimizer."""
        if (pickled := vars(self).get("_pickled")) is None:
            raise AttributeError("the optimizer's __init__ has not run")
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
        self.load_state_dict(vars(self).pop("_pickled")["state"], options=False)
        return self._engine
