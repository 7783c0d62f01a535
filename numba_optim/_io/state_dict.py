"""State dicts: making one, and checking one completely before any of it is loaded."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._base.arrays import Array, Shape, View
from .._base.values import whole_number
from .._engine.engine import Engine
from .._errors import CheckpointError, warn
from .._kernels.formats import DType, native
from .._model.gradients import values_of
from .._model.options import OPTIONS, SETTINGS, STRUCTURAL, parse
from .._targets.protocol import Target

FORMAT = 1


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


def stored(view: View, target: Target) -> Stored:
    return Stored(
        view.shape,
        native(view.dtype),
        lambda: target.read(view),
        lambda values: target.write(view, values),
    )


def contents_of(engine: Engine, with_params: bool = False) -> Contents:
    names, target = engine.parameters.names, engine.target
    params = zip(names, engine.parameters.check(), strict=True) if with_params else ()
    state = {
        name: {entry: stored(view, target) for entry, view in views.items()}
        for name, views in zip(names, engine.state.views, strict=True)
    }
    return Contents(engine, {name: stored(view, target) for name, view in params}, state)


def summary(contents: Contents) -> dict[str, Any]:
    """The state dict without its moments and master copies."""
    engine = contents.engine
    engine.refresh()
    steps, *counts = engine.target.read(engine.state.counts).tolist()
    groups = [
        {name: None if callable(value) else _copy(value) for name, value in group.items()}
        for group in engine.groups.options
    ]
    groups[0].update(engine.groups.settings)
    return {
        "optimizer": contents.engine.algorithm.name,
        "format": FORMAT,
        "steps": steps,
        "param_groups": groups,
        "state": {
            name: {"step": count} for name, count in zip(contents.state, counts, strict=True)
        },
    }


def _copy(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_copy, value))
    return value.copy() if isinstance(value, np.ndarray | list) else value


def to_dict(contents: Contents) -> dict[str, Any]:
    result = summary(contents)
    for name, entries in contents.state.items():
        result["state"][name].update({entry: np.array(s.read()) for entry, s in entries.items()})
    return result


def same_keys(found: Any, wanted: Any, what: str) -> None:
    if not isinstance(found, Mapping):
        raise CheckpointError(f"{what} must be a dict, and is a {type(found).__name__}")
    for key in wanted:
        if key not in found:
            raise CheckpointError(
                f"{what} lacks {key!r}; load it into an optimizer like the one that saved it"
            )
    for key in found:
        if key not in wanted:
            raise CheckpointError(
                f"{what} has {key!r}, which this optimizer lacks; "
                "load it into one like the one that saved it"
            )


def check_origin(saved: Any, contents: Contents) -> None:
    """Refuse what a newer release or another algorithm has saved."""
    if (
        not isinstance(saved, Mapping)
        or type(saved.get("format")) is not int
        or saved["format"] < 1
    ):
        raise CheckpointError("this is not a numba_optim state: it has no valid 'format' entry")
    if saved["format"] > FORMAT:
        raise CheckpointError(
            f"the state has format {saved['format']}, newer than the format {FORMAT} that this "
            "release reads; upgrade numba_optim"
        )
    for key in ("optimizer", "steps", "param_groups", "state"):
        if key not in saved:
            raise CheckpointError(f"the state lacks {key!r}, so it is incomplete")
    name = contents.engine.algorithm.name
    if not isinstance(saved["optimizer"], str) or saved["optimizer"] != name:
        raise CheckpointError(
            f"the state was saved by {saved['optimizer']}, and this is {name}; "
            "load it into the same class"
        )
    same_keys(saved["state"], contents.state, "the saved state")


def check_array(shape: Shape, dtype_name: str, wanted: Stored, what: str) -> None:
    if (shape, dtype_name) != (wanted.shape, wanted.dtype.name):
        raise CheckpointError(
            f"{what} was saved as {dtype_name} {shape} and is {wanted.dtype.name} {wanted.shape} "
            "here; load it into an optimizer with the same parameters and state_dtype"
        )


def _saved_array(given: object, place: Stored, what: str) -> Array:
    try:
        values = values_of(given, what)
    except (TypeError, ValueError) as error:
        raise CheckpointError(str(error)) from error
    # Lists and numbers, as from JSON, have lost their dtype, and an empty list its shape too.
    if isinstance(given, list | tuple | int | float | complex) and not isinstance(
        given, np.generic
    ):
        values = values.reshape(place.shape) if values.size == 0 and 0 in place.shape else values
        values = (
            values.astype(place.dtype)
            if values.dtype.kind != "c" or place.dtype.kind == "c"
            else values
        )
    check_array(values.shape, values.dtype.name, place, what)
    return values


def prepare_load(
    contents: Contents, saved: Any, options: bool, params: Mapping[str, Array] | None = None
) -> Callable[[], None]:
    """Check a state dict, and return the function that loads it and any checked `params`.

    Call both under `Engine.exclusive`.
    """
    check_origin(saved, contents)
    engine = contents.engine
    writes = [(contents.params[name], values) for name, values in (params or {}).items()]
    counts = [saved["steps"]]
    for name, wanted in contents.state.items():
        entries = saved["state"][name]
        same_keys(entries, ("step", *wanted), f"the saved state of {name!r}")
        counts.append(entries["step"])
        for entry, place in wanted.items():
            writes.append((place, _saved_array(entries[entry], place, f"{entry} of {name!r}")))
    try:
        cells = np.array([whole_number(count, "a step count") for count in counts], np.int64)
        adopt = _prepare_groups(engine, saved["param_groups"], options)
    except CheckpointError:
        raise
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"the saved state cannot be used: {error}") from error

    def load() -> None:
        for place, values in writes:
            place.write(values)
        engine.target.write(engine.state.counts, cells)
        adopt()

    return load


def _prepare_groups(engine: Engine, saved: Any, restore: bool) -> Callable[[], None]:
    groups = engine.groups
    members = [sorted(group["params"]) for group in groups.options]
    if not isinstance(saved, list | tuple) or not all(
        isinstance(group, Mapping) for group in saved
    ):
        raise CheckpointError("the saved param_groups must be a list of dicts")
    if [sorted(group.get("params", ())) for group in saved] != members:
        raise CheckpointError(
            "the state was saved with other parameter groups; "
            "make the optimizer with the same groups="
        )
    if not restore:
        return lambda: None
    restored, settings, unscheduled = [], {}, False
    for number, (theirs, ours) in enumerate(zip(saved, groups.options, strict=True)):
        owner, wide = f"the saved param_groups[{number}]", SETTINGS if number == 0 else ()
        later = [key for key in (*groups.known, *wide) if not OPTIONS[key].in_every_save]
        given = {**{key: OPTIONS[key].default for key in later}, **theirs}
        same_keys(given, (*ours, *wide), owner)
        del given["params"]
        if given["lr"] is None:
            given["lr"] = groups.public[number].get("lr", ours["lr"])
            unscheduled |= not callable(given["lr"])
        parsed = parse(given, (*groups.known, *wide), owner)
        settings.update({key: parsed.pop(key) for key in wide})
        # The arrays have been found to fit, so the options that shaped them can stay.
        restored.append({**ours, **{k: v for k, v in parsed.items() if k not in STRUCTURAL}})
    adopt = engine.configure(restored, settings)
    if unscheduled:
        warn(
            "the state was saved with an lr schedule, which is not stored, and this optimizer has "
            "a constant lr; pass the schedule as lr="
        )
    return adopt
