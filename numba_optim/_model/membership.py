"""Who is in which group: from `groups=`, or from options that are given by name."""

import bisect
import functools
import re
from collections import defaultdict
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from .._base.trees import outline
from .._base.values import plain
from .options import OPTIONS, SETTINGS
from .parameters import Parameters


class Finder:
    """Finds the names that a pattern matches, without trying it on them all."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters

    @functools.cached_property
    def _sorted(self) -> list[str]:
        return sorted({*self._parameters.names, *self._parameters.aliases})

    @functools.cached_property
    def _by_segment(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for name in self._sorted:
            for segment in set(name.split("/")):
                found[segment].append(name)
        return found

    def find(self, pattern: str) -> list[str]:
        if pattern in self._parameters.index:
            return [pattern]
        plain, start = pattern.partition("[")[0], re.split(r"[*?[]", pattern)[0]
        first, last = (bisect.bisect_left(self._sorted, start + end) for end in ("", "\U0010ffff"))
        segments = plain.split("/")[: None if plain == pattern else -1]
        lists = [self._by_segment[each] for each in segments if not {"*", "?"} & set(each)]
        fewest = min(lists, key=len, default=None)
        if fewest is None or last - first < len(fewest):
            fewest = self._sorted[first:last]
        found = [name for name in fewest if fnmatchcase(name, pattern)]
        # A pattern means namedtuples' fields only if it matches none of the names themselves.
        named = [name for name in found if name in self._parameters.index]
        return named or [self._parameters.aliases[alias] for alias in found]

    def no_match(self, where: str, shown: str) -> ValueError:
        names = self._parameters.names
        return ValueError(
            f"{where} names {shown}, which matches no parameter; the names are "
            f"{names[:8]}{'...' * (len(names) > 8)}"
        )


def spread_by_name(given: dict[str, Any], parameters: Parameters) -> dict[str, Any]:
    """The same options, with one group for each combination of those that are dicts."""
    of_groups = OPTIONS.keys() - SETTINGS
    dicts = {k: v for k, v in given.items() if isinstance(v, Mapping) and k in of_groups}
    if not dicts:
        return given
    for rival in ("groups", "max_group_norm"):
        if given.get(rival) is not None:
            raise ValueError(
                f"{next(iter(dicts))} is given by name, which makes groups of its own and cannot "
                f"be combined with {rival}; use groups= for all of them"
            )
    finder, own = Finder(parameters), defaultdict[str, dict[str, Any]](dict)
    for option, values in dicts.items():
        for pattern, value in values.items():
            if not (names := finder.find(str(pattern))):
                raise finder.no_match(option, repr(pattern))
            for name in names:
                own[name][option] = value
    groups: dict[object, dict[str, Any]] = {}
    for name in filter(own.__contains__, parameters.names):
        key = tuple((option, _identity(value)) for option, value in own[name].items())
        groups.setdefault(key, {"params": [], **own[name]})["params"].append(name)
    return {**{k: v for k, v in given.items() if k not in dicts}, "groups": list(groups.values())}


def _identity(value: object) -> object:
    if isinstance(value, tuple):
        return tuple(map(_identity, value))
    return repr(value) if isinstance(value, float | int | str | None) else id(value)


def name_members(groups: Any, parameters: Parameters) -> list[dict[str, Any]]:
    """`groups=` with every member replaced by the names that it stands for."""
    groups = plain(groups)
    if not isinstance(groups, list | tuple) or not all(isinstance(g, Mapping) for g in groups):
        raise TypeError('groups must be a list of dicts, like [{"params": ["b"], "lr": 0.1}]')
    by_identity = {
        id(parameters.whole.arrays[slot]): name for name, slot in parameters.index.items()
    }
    owner: dict[str, int] = {}
    named, finder = [], Finder(parameters)
    for number, group in enumerate(groups):
        if "params" not in group:
            raise ValueError(
                f"groups[{number}] has no 'params'; list its names, patterns or arrays"
            )
        names: set[str] = set()
        if (members := group["params"]) is None:
            raise finder.no_match(f"groups[{number}]", "None")
        if isinstance(members, set | frozenset | type({}.keys()) | type({}.values())):
            members = list(members)
        for member in (leaf.value for leaf in outline(members).leaves()):
            if not isinstance(member, str):
                found = [by_identity[id(member)]] if id(member) in by_identity else []
            else:
                found = finder.find(member)
            if not found:
                shown = repr(member) if isinstance(member, str) else f"a {type(member).__name__}"
                raise finder.no_match(f"groups[{number}]", shown)
            names.update(found)
        for name in names:
            if owner.setdefault(name, number) != number:
                raise ValueError(
                    f"parameter {name!r} is in groups[{owner[name]}] and groups[{number}]; "
                    "it can only be in one"
                )
        named.append({**group, "params": sorted(names, key=parameters.index.__getitem__)})
    return named
