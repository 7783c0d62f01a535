"""Parameter groups: their options, and the user's edits to them."""

from typing import Any

import numpy as np

from .._base.values import non_negative, plain
from .._errors import warn
from .._kernels.operands import moment_names
from .membership import name_members, spread_by_name
from .options import OPTIONS, SETTINGS, STRUCTURAL, defaults_of, parse
from .parameters import Parameters

GroupOptions = dict[str, Any]


class Groups:
    """`public` is the user's to edit. `options` is its last valid form, which steps use."""

    def __init__(self, owner: str, given: GroupOptions, parameters: Parameters) -> None:
        self._parameters, defaults = parameters, defaults_of(owner)
        given = spread_by_name(plain(given), parameters)
        common = {name: value for name, value in given.items() if name != "groups"}
        checked = {**defaults, **parse(common, defaults, owner)}
        self.settings = {name: checked.pop(name) for name in SETTINGS}
        self.known = tuple(checked)
        named = name_members([] if given.get("groups") is None else given["groups"], parameters)
        self.of_parameter = [0] * len(parameters.names)
        for number, group in enumerate(named, 1):
            for name in group["params"]:
                self.of_parameter[parameters.index[name]] = number
        numbers = zip(parameters.names, self.of_parameter, strict=True)
        self.options: list[GroupOptions] = []
        for number, own in enumerate([{"params": [n for n, k in numbers if k == 0]}, *named]):
            names, label = own.pop("params"), f"groups[{number - 1}]" if number else owner
            group = {"params": names, **checked, **parse(own, self.known, label)}
            self.options.append({**group, **self._adapted({**common, **own}, names, label)})
        self.public: list[GroupOptions] = []
        self._warned = False

    def _adapted(self, given: GroupOptions, names: list[str], owner: str) -> GroupOptions:
        """Parse again the options whose meaning depends on the group's members."""
        parameters, adapted = self._parameters, {}
        for name, value in given.items():
            if adapt := OPTIONS[name].adapt:
                members = [parameters.whole.arrays[parameters.index[each]] for each in names]
                if (result := adapt(value, members, f"{name} of {owner}")) is not value:
                    adapted[name] = result
        return parse(adapted, self.known, owner)

    def check(self, options: list[GroupOptions], settings: GroupOptions) -> None:
        """Check parsed options against each other."""
        if settings["max_grad_norm"] and any(group["max_group_norm"] for group in options):
            raise ValueError("max_grad_norm and max_group_norm cannot be combined; drop one")
        for group, old in zip(options, self.options, strict=True):
            if group["params"] and (group["average"] is None) != (old["average"] is None):
                raise ValueError(
                    "average cannot be changed to or from None, since the state depends on it; "
                    "put it back, or make a new optimizer"
                )
            if not callable(group["lr"]):
                largest = float(np.max(group["lr_scale"], initial=0))
                non_negative(group["lr"] * largest, "lr times lr_scale")
        if not self._warned and any(map(_coarse_second_moment, options)):
            warn(
                "a bfloat16 second moment stops decaying, because each change rounds away; "
                "pass stochastic_rounding=True"
            )
            self._warned = True

    def adopt(self, options: list[GroupOptions], settings: GroupOptions) -> None:
        self.options, self.settings = options, settings
        # Update the dicts in place: the user may hold on to them.
        self.public[len(options) :] = []
        self.public += [{} for _ in options[len(self.public) :]]
        for number, group in enumerate(options):
            if not isinstance(self.public[number], dict):
                self.public[number] = {}
            for stray in self.public[number].keys() - group.keys():
                del self.public[number][stray]
            self.public[number].update(group, params=list(group["params"]))

    def edited(self) -> list[GroupOptions]:
        """`options` with the user's changes to `public`, which are checked one by one."""
        if len(self.public) != len(self.options):
            raise ValueError("param_groups cannot gain or lose a group; make a new optimizer")
        return [self._edited(number, group) for number, group in enumerate(self.options)]

    def _edited(self, number: int, old: GroupOptions) -> GroupOptions:
        owner, new = f"param_groups[{number}]", self.public[number]
        if not isinstance(new, dict):
            raise TypeError(f"{owner} is a {type(new).__name__}; it must stay a dict")
        if missing := old.keys() - new.keys():
            raise ValueError(f"{owner} has lost {missing.pop()!r}; put it back")
        changed = {k: value for k, value in new.items() if k not in old or value is not old[k]}
        names = changed.pop("params", old["params"])
        changed = parse(changed, self.known, owner) | self._adapted(changed, old["params"], owner)
        fixed = [key for key in STRUCTURAL if changed.get(key, old.get(key)) != old.get(key)]
        if not isinstance(names, list) or not _equal(names, old["params"]):
            fixed.append("params")
        if fixed:
            raise ValueError(
                f"{owner}[{fixed[0]!r}] cannot be changed, since the state depends on it; "
                "put it back, or make a new optimizer"
            )
        return {**old, **changed}


def _equal(first: list[object], second: list[str]) -> bool:
    return all(isinstance(name, str) for name in first) and first == second


def _coarse_second_moment(group: GroupOptions) -> bool:
    coarse = moment_names(group)[1] == "bfloat16" and not group["stochastic_rounding"]
    return coarse and bool(group["params"])
