"""The base class of the optimizers."""

import functools
import inspect
from typing import Any

import numpy as np

from . import _targets
from ._base.trees import outline, rebuild
from ._base.values import plain
from ._engine.engine import Algorithm, Engine
from ._errors import warn
from ._kernels.scalars import Rule
from ._model.options import Rates, defaults_of
from ._model.parameters import Parameters
from ._saving import Saving

_ALGORITHMS: dict[type, Algorithm] = {}


def algorithm_of(cls: object) -> Algorithm | None:
    ancestors = cls.__mro__ if isinstance(cls, type) else ()
    return next((_ALGORITHMS[each] for each in ancestors if each in _ALGORITHMS), None)


class Optimizer(Saving):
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

    def __init__(self, params: Any, lr: Rates = 1e-3, **options: Any) -> None:
        algorithm = algorithm_of(type(self))
        if algorithm is None:
            raise TypeError(
                "Optimizer is a base class; use Adam, AdamW, RAdam or TransformersAdamW"
            )
        self._requested = plain(options.pop("target", "auto"))
        parameters = Parameters(params)
        target = _targets.create(*_targets.choose(self._requested, parameters.labelled))
        self._engine = Engine(algorithm, parameters, {"lr": lr, **options}, target)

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
            pairs = zip(arrays, frozen, strict=True)
            params = rebuild(root, [np.array(array) if copy else array for array, copy in pairs])
        Optimizer.__init__(self, params, **pickled["options"])
        self.load_state_dict(vars(self).pop("_pickled")["state"], options=False)
        return self._engine
