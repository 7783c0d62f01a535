"""Loading what fits, from a state that was saved for another model."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from .._base.arrays import Array, Shape
from .._errors import CheckpointError
from .._kernels import packed
from .._kernels.formats import is_floating
from .._model.gradients import values_of
from .contents import Contents, Source, Stored

# What an entry starts from if it was not saved.
STAND_INS = {"max_exp_avg_sq": "exp_avg_sq", "average": "master"}


class Matched(NamedTuple):
    writes: list[tuple[Stored, Array]]
    counts: dict[str, object]  # of the parameters that are loaded
    missing: list[str]
    unexpected: list[str]


def fits(contents: Contents, name: str, shape: Shape, is_complex: bool) -> bool:
    parameters = contents.engine.parameters.whole
    ours = parameters.views[parameters.index[name]] if name in parameters.index else None
    return ours is not None and (ours.shape, ours.dtype.kind == "c") == (shape, is_complex)


def _converted(values: Array, place: Stored, what: str) -> tuple[Stored, Array]:
    if values.shape != place.shape or not is_floating(values.dtype):
        raise CheckpointError(f"{what} is {values.dtype} {values.shape}, so the state is damaged")
    with np.errstate(over="ignore"):
        result = values.astype(place.dtype, copy=False)
    if result is not values and (np.isfinite(values) & ~np.isfinite(result)).any():
        raise CheckpointError(f"{what} does not fit in {place.dtype}; load it into a wider type")
    return place, result


def match_partly(contents: Contents, source: Source) -> Matched:
    matched, params = Matched([], {}, [], []), source.params
    for name, entries in source.saved["state"].items():
        if entries is None:
            matched.unexpected.append(name)
            continue
        found = set(entries) if isinstance(entries, Mapping) else set()
        if not ({"step", "exp_avg", "exp_avg_sq"} <= found or {"step", "packed"} <= found):
            raise CheckpointError(f"the saved state of {name!r} is incomplete")
        theirs = {e: values_of(v, f"{e} of {name!r}") for e, v in entries.items() if e != "step"}
        moment = theirs["packed" if "packed" in theirs else "exp_avg"]
        if "packed" in theirs and moment.dtype.name not in ("uint16", "uint32"):
            raise CheckpointError(f"packed of {name!r} is {moment.dtype}, so the state is damaged")
        is_complex = moment.dtype.kind == "c" or moment.dtype.name == "uint32"
        if not fits(contents, name, moment.shape, is_complex):
            matched.unexpected.append(name)
            continue
        ours, matched.counts[name] = dict(contents.state[name]), entries["step"]
        if "packed" in ours:
            codes = theirs.pop("packed", None)
            if codes is None:
                if theirs["exp_avg_sq"].shape != moment.shape:
                    raise CheckpointError(f"the moments of {name!r} differ in shape")
                codes = packed.encode(theirs.pop("exp_avg"), theirs.pop("exp_avg_sq"))
            matched.writes.append((ours.pop("packed"), codes))
        elif "packed" in theirs:
            theirs.update(packed.decode(theirs.pop("packed")))
        if name in params:
            param, master = params[name], theirs.get("master")
            if master is not None and master.shape == param.shape:  # else the user's edit wins
                param = np.where(master.astype(param.dtype) == param, master, param)
            matched.writes.append(_converted(param, contents.params[name], f"parameter {name!r}"))
            theirs["master"] = param  # which is thereby used, whether or not there is one here
        for entry, place in ours.items():
            if entry not in theirs and entry != "master":  # that is made again from the parameter
                matched.missing.append(f"{name}/{entry}")
            values = theirs.get(entry, theirs.get(STAND_INS.get(entry, entry)))
            if values is not None:
                matched.writes.append(_converted(values, place, f"{entry} of {name!r}"))
        used = {*ours, *["master"] * (name in params)}
        matched.unexpected.extend(f"{name}/{entry}" for entry in theirs if entry not in used)
    matched.missing[:0] = [name for name in contents.state if name not in matched.counts]
    return matched
