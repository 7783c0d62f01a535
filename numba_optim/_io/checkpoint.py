"""The layout of a checkpoint file. docs/checkpoints.md describes it."""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import numpy as np

from .._base.arrays import Array
from .._errors import CheckpointError
from .._kernels.formats import native
from .._model.options import OPTIONS
from .archive import Archive, Path, open_archive
from .state_dict import Contents, Stored, check_array, check_origin, same_keys, summary

META = "meta"
SIDES = ("low", "high")


def _member(entry: str, name: str) -> str:
    return f"{entry}/{quote(name, safe='/', errors='surrogatepass')}"


def _arrays(contents: Contents) -> Iterator[tuple[str, str, Stored]]:
    for name, param in contents.params.items():
        yield "param", name, param
        for entry, place in contents.state[name].items():
            yield entry, name, place


def members(contents: Contents) -> Iterator[tuple[str, Array]]:
    """The file's arrays by name, each one read only when its turn comes."""
    meta = summary(contents)
    arrays = {}  # those among the options
    for number, group in enumerate(meta["param_groups"]):
        for option, value in group.items():
            if isinstance(value, np.ndarray):
                group[option] = f"{option}/{number}"
                arrays[group[option]] = value
        if group["bounds"]:
            sides = [f"bounds/{number}/{side}" for side in SIDES]
            given = dict(zip(sides, group["bounds"], strict=True))
            arrays.update({side: np.asarray(b) for side, b in given.items() if b is not None})
            group["bounds"] = [side if side in arrays else None for side in sides]
    meta["dtypes"] = {_member(entry, name): s.dtype.name for entry, name, s in _arrays(contents)}
    yield META, np.frombuffer(json.dumps(meta).encode(), np.uint8)
    yield from arrays.items()
    for entry, name, place in _arrays(contents):
        values = place.read()
        if place.dtype.name == "bfloat16":  # which the .npy format cannot name
            values = values.astype(place.dtype, copy=False).view(np.uint16)
        yield _member(entry, name), values


def read(contents: Contents, path: Path) -> tuple[dict[str, Any], dict[str, Array]]:
    """A file's state dict and parameters, once its headers have shown that they fit."""
    with open_archive(path) as archive:
        saved = json.loads(archive.read(META, max(archive.size, 2**26)).tobytes())
        check_origin(saved, contents)
        for name in contents.state:
            same_keys(saved["state"][name], ["step"], f"the saved state of {name!r}")
        wanted = {
            _member(entry, name): (entry, name, place) for entry, name, place in _arrays(contents)
        }
        same_keys(saved["dtypes"], wanted, "the checkpoint")
        for member, (entry, name, place) in wanted.items():
            _check_header(archive, member, saved["dtypes"][member], place, f"{entry} of {name!r}")

        largest = 8 * max(np.prod(place.shape, dtype=int) for place in contents.params.values())
        for group in saved["param_groups"]:
            limit = max(archive.size, int(largest))
            for option, value in group.items():
                if (
                    isinstance(value, str)
                    and option in OPTIONS
                    and OPTIONS[option].operands
                    and option != "bounds"
                ):
                    group[option] = archive.read(value, limit)
            if group["bounds"] is not None:
                group["bounds"] = [side and archive.read(side, limit) for side in group["bounds"]]
        params = {}
        for member, (entry, name, place) in wanted.items():
            values = archive.read(member, 2**62)  # its header has been checked
            values = values.astype(native(values.dtype), copy=False).view(place.dtype)
            if entry == "param":
                params[name] = values
            else:
                saved["state"][name][entry] = values
    return saved, params


def _check_header(archive: Archive, member: str, declared: str, place: Stored, what: str) -> None:
    shape, dtype = archive.header(member)
    if dtype.name != ("uint16" if declared == "bfloat16" else declared):
        raise CheckpointError(
            f"{what} is listed as {declared} and stored as {dtype}: the file is damaged"
        )
    check_array(shape, declared, place, what)
