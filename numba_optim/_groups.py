"""Parameter groups: who is in which, their options, and the user's edits to them."""

import operator
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from ._arrays import Shape, View
from ._bounds import PlacedBounds
from ._kernels import table
from ._kernels.element import Features
from ._kernels.scalars import Hyper
from ._options import SETTING_DEFAULTS, STRUCTURAL, as_hyper, non_negative, parse
from ._parameters import Parameters
from ._targets.protocol import Target
from ._trees import outline

# For a share of a sharded array: the whole array's shape, and where the share starts in it.
Windows = Sequence[tuple[Shape, int]] | None


def name_members(groups: Any, parameters: Parameters) -> list[dict[str, Any]]:
    """`groups=` with every member replaced by the names that it stands for."""
    if not isinstance(groups, list | tuple) or not all(isinstance(g, Mapping) for g in groups):
        raise TypeError('groups must be a list of dicts, like [{"params": ["b"], "lr": 0.1}]')
    by_identity = {
        id(v.owner): name for name, v in zip(parameters.names, parameters.views, strict=True)
    }
    owner: dict[str, int] = {}
    named = []
    for number, group in enumerate(groups):
        if "params" not in group:
            raise ValueError(
                f"groups[{number}] has no 'params'; list its names, patterns or arrays"
            )
        names: set[str] = set()
        members = group["params"]
        if isinstance(members, set | frozenset | type({}.keys()) | type({}.values())):
            members = list(members)
        for _, member, _ in outline(members).leaves():
            if not isinstance(member, str):
                found = [by_identity[id(member)]] if id(member) in by_identity else []
            elif member in parameters.index:
                found = [member]
            else:
                found = [name for name in parameters.names if fnmatchcase(name, member)]
            if not found:
                shown = repr(member) if isinstance(member, str) else f"a {type(member).__name__}"
                raise ValueError(
                    f"groups[{number}] names {shown}, which matches no parameter; the names are "
                    f"{parameters.names[:8]}{'...' * (len(parameters.names) > 8)}"
                )
            names.update(found)
        for name in names:
            if owner.setdefault(name, number) != number:
                raise ValueError(
                    f"parameter {name!r} is in groups[{owner[name]}] and groups[{number}]; "
                    "it can only be in one"
                )
        named.append({**group, "params": sorted(names, key=parameters.index.__getitem__)})
    return named


class Plan(NamedTuple):
    """What a step takes from the options, apart from plain numbers."""

    measure: int
    seed: int
    features: list[Features]  # by group
    bounds: list[dict[int, list[View | None]]]  # by group, then by parameter


class Groups:
    """`public` is the user's to edit. `options` is its last valid form, which steps use."""

    def __init__(
        self,
        options: dict[str, Any],
        groups: Any,
        parameters: Parameters,
        target: Target,
        windows: Windows,
    ) -> None:
        self._parameters, self._target, self._windows = parameters, target, windows
        settings = {name: options[name] for name in SETTING_DEFAULTS}
        defaults = {name: value for name, value in options.items() if name not in settings}
        self.known = tuple(defaults)
        resolved = [{"params": [], **defaults}]
        self.of_parameter = [0] * len(parameters.names)
        for number, group in enumerate(name_members([] if groups is None else groups, parameters)):
            names = group.pop("params")
            own = parse(group, self.known, f"groups[{number}]")
            resolved.append({"params": names, **defaults, **own})
            for name in names:
                self.of_parameter[parameters.index[name]] = number + 1
        numbers = zip(parameters.names, self.of_parameter, strict=True)
        resolved[0]["params"] = [name for name, number in numbers if number == 0]
        self.public: list[dict[str, Any]] = []
        self.options: list[dict[str, Any]] = []
        self.plan = Plan(table.NOTHING, 0, [], [])
        self.prepare(resolved, settings)()

    def prepare(
        self, options: list[dict[str, Any]], settings: dict[str, Any]
    ) -> Callable[[], None]:
        """Check parsed options against each other, and return a function that adopts them."""
        max_norm = settings["max_grad_norm"]
        by_group = any(group["max_group_norm"] for group in options)
        if max_norm and by_group:
            raise ValueError("max_grad_norm and max_group_norm cannot be combined; drop one")
        finiteness = table.FINITENESS if settings["skip_nonfinite"] else table.NOTHING
        measure = table.NORM if max_norm else table.GROUP_NORMS if by_group else finiteness
        scheduled = [number for number, group in enumerate(options) if callable(group["lr"])]
        hypers = [
            as_hyper(group, 0.0 if callable(group["lr"]) else _scaled(group["lr"], group), max_norm)
            for group in options
        ]
        features = [
            Features.of(hyper, group["conjugate_grad"], group["stochastic_rounding"])
            for group, hyper in zip(options, hypers, strict=True)
        ]
        plan = self.plan
        bounds = [self._place_bounds(number, group) for number, group in enumerate(options)]
        fresh = Plan(measure, settings["seed"], features, bounds)
        if fresh[:3] != plan[:3] or any(map(operator.is_not, bounds, plan.bounds)):
            plan = fresh  # else keep its identity, on which work that is already planned hangs

        def adopt() -> None:
            self.settings, self.scheduled, self.hypers, self.plan = (
                settings,
                scheduled,
                hypers,
                plan,
            )
            self.options = options
            # Update the dicts in place: the user may hold on to them.
            self.public[len(options) :] = []
            self.public += [{} for _ in options[len(self.public) :]]
            for public, group in zip(self.public, options, strict=True):
                for stray in public.keys() - group.keys():
                    del public[stray]
                public.update(group, params=list(group["params"]))

        return adopt

    def _place_bounds(self, number: int, group: dict[str, Any]) -> dict[int, list[View | None]]:
        if self.options and group["bounds"] is self.options[number]["bounds"]:
            return self.plan.bounds[number]
        if group["bounds"] is None:
            return {}
        placed, parameters = PlacedBounds(group["bounds"], self._target), self._parameters
        return {
            i: placed.views(
                parameters.views[i],
                parameters.labels[i],
                (self._windows and self._windows[i]) or None,
            )
            for i in map(parameters.index.__getitem__, group["params"])
        }

    def apply_edits(self) -> None:
        """Adopt the user's changes to `public`, or raise and keep the options as they are."""
        try:
            if self.public == self.options:
                return
        except (ValueError, TypeError):  # new bounds are arrays, which have no truth value
            pass
        if len(self.public) != len(self.options):
            raise ValueError("param_groups cannot gain or lose a group; make a new optimizer")
        edited = [self._edited(number, group) for number, group in enumerate(self.options)]
        self.prepare(edited, self.settings)()

    def _edited(self, number: int, old: dict[str, Any]) -> dict[str, Any]:
        owner, new = f"param_groups[{number}]", self.public[number]
        if not isinstance(new, dict):
            raise TypeError(f"{owner} is a {type(new).__name__}; it must stay a dict")
        if missing := old.keys() - new.keys():
            raise ValueError(f"{owner} has lost {missing.pop()!r}; put it back")
        changed = {
            key: value for key, value in new.items() if key not in old or value is not old[key]
        }
        names = changed.pop("params", old["params"])
        changed = parse(changed, self.known, owner)
        fixed = [key for key in STRUCTURAL if changed.get(key, old.get(key)) != old.get(key)]
        if not isinstance(names, list) or not _equal(names, old["params"]):
            fixed.append("params")
        if fixed:
            raise ValueError(
                f"{owner}[{fixed[0]!r}] cannot be changed, since the state depends on it; "
                "put it back, or make a new optimizer"
            )
        return {**old, **changed}

    def rate(self, number: int, steps: int) -> float:
        """A group's `lr` after so many steps, without its `lr_scale`."""
        lr = self.options[number]["lr"]
        return non_negative(lr(steps), f"lr({steps})") if callable(lr) else float(lr)

    def hypers_after(self, steps: int) -> list[Hyper]:
        """`hypers` with the schedules evaluated, each of them once."""
        hypers, rates = self.hypers.copy(), {}
        for number in self.scheduled:
            group = self.options[number]
            if id(group["lr"]) not in rates:
                rates[id(group["lr"])] = self.rate(number, steps)
            hypers[number] = Hyper(_scaled(rates[id(group["lr"])], group), *hypers[number][1:])
        return hypers


def _equal(first: list[Any], second: list[str]) -> bool:
    try:
        return first == second
    except (ValueError, TypeError):  # arrays in place of names
        return False


def _scaled(lr: float, group: dict[str, Any]) -> float:
    return non_negative(lr * group["lr_scale"], "lr times lr_scale")
