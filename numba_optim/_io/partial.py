"""Loading what fits, from a state that was saved for another model."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._base.arrays import Array, Shape
from .._errors import CheckpointError
from .._kernels.formats import is_floating
from .._model.gradients import values_of
from .contents import Contents, Stored


class Matched(NamedTuple):
    writes: list[tuple[Stored, Array]]
    counts: dict[str, object]  # of the parameters that are loaded
    missing: list[str]
    unexpected: list[str]


def fits(contents: Contents, name: str, shape: Shape, is_complex: bool) -> bool:
    place = contents.state[name]["exp_avg"] if name in contents.state else None
    return place is not None and (place.shape, place.dtype.kind == "c") == (shape, is_complex)


def _converted(values: Array, place: Stored, what: str) -> tuple[Stored, Array]:
    if values.shape != place.shape or not is_floating(values.dtype):
        raise CheckpointError(f"{what} is {values.dtype} {values.shape}, so the state is damaged")
    with np.errstate(over="ignore"):
        result = values.astype(place.dtype, copy=False)
    if result is not values and (np.isfinite(values) & ~np.isfinite(result)).any():
        raise CheckpointError(f"{what} does not fit in {place.dtype}; load it into a wider type")
    return place, result


def match_partly(
    contents: Contents, state: Mapping[str, Any], params: Mapping[str, Array]
) -> Matched:
    matched = Matched([], {}, [], [])
    for name, entries in state.items():
        if entries is not None and not (
            isinstance(entries, Mapping) and {"step", "exp_avg", "exp_avg_sq"} <= set(entries)
        ):
            raise CheckpointError(f"the saved state of {name!r} is incomplete")
        theirs = {
            e: values_of(v, f"{e} of {name!r}") for e, v in (entries or {}).items() if e != "step"
        }
        if not theirs or not fits(
            contents, name, theirs["exp_avg"].shape, theirs["exp_avg"].dtype.kind == "c"
        ):
            matched.unexpected.append(name)
            continue
        ours, matched.counts[name] = contents.state[name], state[name]["step"]
        if name in params:
            param, master = params[name], theirs.get("master")
            if master is not None and master.shape == param.shape:  # else the user's edit wins
                param = np.where(master.astype(param.dtype) == param, master, param)
            matched.writes.append(_converted(param, contents.params[name], f"parameter {name!r}"))
            theirs["master"] = param  # which is thereby used, whether or not there is one here
        for entry, place in ours.items():
            if entry not in theirs and entry != "master":  # that is made again from the parameter
                matched.missing.append(f"{name}/{entry}")
            values = theirs.get(entry, theirs["exp_avg_sq"] if entry == "max_exp_avg_sq" else None)
            if values is not None:
                matched.writes.append(_converted(values, place, f"{entry} of {name!r}"))
        used = {*ours, *["master"] * (name in params)}
        matched.unexpected.extend(f"{name}/{entry}" for entry in theirs if entry not in used)
    matched.missing[:0] = [name for name in contents.state if name not in matched.counts]
    return matched
