"""An optimizer's arrays as a checkpoint sees them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from .._base.arrays import Array, Shape, View
from .._engine.engine import Engine
from .._kernels.formats import DType, native
from .._targets.protocol import Target


class Stored(NamedTuple):
    """An array as a checkpoint sees it, wherever it lives."""

    shape: Shape
    dtype: DType
    read: Callable[[], Array]
    write: Callable[[Array], None]


class Contents(NamedTuple):
    """All that an optimizer saves."""

    engine: Engine
    params: dict[str, Stored]
    state: dict[str, dict[str, Stored]]


class Source(NamedTuple):
    """What there is to load."""

    saved: Any  # a state dict
    params: Mapping[str, Array] = {}
    extra: Mapping[str, Any] = {}


def _stored(view: View, target: Target) -> Stored:
    read, write = partial(target.read, view), partial(target.write, view)
    return Stored(view.shape, native(view.dtype), read, write)


def contents_of(engine: Engine, with_params: bool) -> Contents:
    names, target = engine.parameters.names, engine.target
    params = zip(names, engine.parameters.whole.check(), strict=True) if with_params else ()
    state = {
        name: {entry: _stored(view, target) for entry, view in views.items()}
        for name, views in zip(names, engine.state.views, strict=True)
    }
    return Contents(engine, {name: _stored(view, target) for name, view in params}, state)
