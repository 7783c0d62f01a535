"""Drop-in `Adam`, `AdamW` and `RAdam` for torch: change the import, and nothing else.

They take torch's arguments and give torch's results, and also take this package's options.
All the parameters must be on one device.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy as np
import torch

from . import _algorithms, _targets
from ._engine.engine import Engine
from ._engine.live_view import ParameterState
from ._engine.state import ENTRIES
from ._inputs.arrays import View
from ._inputs.options import SETTINGS, STRUCTURAL, parse
from ._inputs.parameters import Parameters
from ._kernels.scalars import Rule
from ._optimizer import rule_of

__all__ = ["Adam", "AdamW", "RAdam"]

_Group = dict[str, Any]
_Rate = float | torch.Tensor
_gradient_of = operator.attrgetter("grad")


def _for_engine(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, torch.Tensor):
        return value.item() if value.numel() == 1 else value.detach().cpu().numpy()
    return tuple(map(_for_engine, value)) if isinstance(value, tuple | list) else value


def _for_saving(value: Any) -> Any:
    """In a form that the default `torch.load` accepts."""
    if isinstance(value, np.ndarray):
        return torch.tensor(value)
    if isinstance(value, np.dtype | type):
        return np.dtype(value).name
    if isinstance(value, tuple):
        return tuple(map(_for_saving, value))
    return value.item() if isinstance(value, np.generic) else value


class _Run:
    """An engine, and what it was built for. torch's `state` holds views of its arrays."""

    def __init__(self, owner: "_Adapter") -> None:
        self.everyone = [p for group in owner.param_groups for p in group["params"]]
        self.addresses = list(map(torch.Tensor.data_ptr, self.everyone))
        self.params: list[torch.Tensor] = []
        self.idle: list[torch.Tensor] = []
        for p in self.everyone:
            trained = p.requires_grad or p.grad is not None or owner.state.get(p)
            (self.params if trained else self.idle).append(p)
        self.memory = [p.detach() for p in self.params]  # so that no new tensor gets an old address
        self.options = [owner.options_of(group) for group in owner.param_groups]
        self.sizes = [len(group["params"]) for group in owner.param_groups]
        self.shown: dict[int, dict[str, Any]] = {}  # the dicts in `state`, by slot
        # What was put in them, in columns, so that checking it needs no loop in Python.
        self.holders: list[dict[str, Any]] = []
        self.entries: list[str] = []
        self.tensors: list[torch.Tensor] = []
        self.engine = self._build(owner) if self.params else None

    def _build(self, owner: "_Adapter") -> Engine:
        parameters, members = Parameters(self.params), set(self.params)
        settings = {name: self.options[0][name] for name in SETTINGS}
        groups = []
        for group, options in zip(owner.param_groups, self.options, strict=True):
            if any(options[name] != value for name, value in settings.items()):
                raise ValueError(f"{', '.join(SETTINGS)} must be the same in every group")
            own = {name: value for name, value in options.items() if name not in SETTINGS}
            groups.append({**own, "params": [p for p in group["params"] if p in members]})
        requested = owner.defaults.get("target", "auto")
        target = _targets.create(*_targets.choose(requested, parameters.labelled))
        engine = Engine(owner.rule, parameters, {**settings, "groups": groups}, target)
        for slot, param in enumerate(self.params):
            if saved := owner.state.get(param):
                state, views = ParameterState(engine, slot), engine.state.views[slot]
                entries = ["step", *views] if "packed" in saved else list(state)
                # A master copy is made again from the parameter, and so is an average.
                entries = [e for e in entries if e in saved or e not in ("master", "average")]
                if lacking := [entry for entry in entries if entry not in saved]:
                    raise ValueError(f"the state of {parameters.labels[slot]} lacks {lacking[0]!r}")
                for write in state.writes({entry: saved[entry] for entry in entries}):
                    target.write(*write)
        return engine

    def show(self, owner: "_Adapter", slots: Iterable[int]) -> None:
        """As in torch, a parameter has an entry in `state` from its first gradient on."""
        assert self.engine is not None
        state = self.engine.state
        for slot in slots:
            views = {"step": state.count(slot), **state.views[slot]}
            holder = self.shown[slot] = owner.state[self.params[slot]]
            for entry in ENTRIES.keys() - views.keys():
                holder.pop(entry, None)
            holder.update({entry: self._tensor(view, slot) for entry, view in views.items()})
            self.holders += [holder] * len(views)
            self.entries += views
            self.tensors += map(holder.__getitem__, views)

    def _tensor(self, view: View, slot: int) -> torch.Tensor:
        assert self.engine is not None
        brain = view.dtype.name == "bfloat16"  # which NumPy's interfaces cannot name
        if brain:
            owner = view.owner if view.on_device else view.owner.view(np.int16)
            view = view._replace(dtype=np.dtype(np.int16), owner=owner)
        tensor = torch.as_tensor(self.engine.target.expose(view), device=self.params[slot].device)
        return tensor.view(torch.bfloat16) if brain else tensor

    def still_serves(self, owner: "_Adapter") -> bool:
        """False if a parameter, its memory or its state has been replaced."""
        everyone = [p for group in owner.param_groups for p in group["params"]]
        states = list(filter(None, owner.state.values()))
        return (
            [len(group["params"]) for group in owner.param_groups] == self.sizes
            and all(map(operator.is_, everyone, self.everyone))
            and all(p.grad is None for p in self.idle)
            and list(map(torch.Tensor.data_ptr, everyone)) == self.addresses
            and len(states) == len(self.shown)
            and all(map(operator.is_, states, self.shown.values()))
            and all(map(operator.is_, map(dict.get, self.holders, self.entries), self.tensors))
        )

    def follow_options(self, owner: "_Adapter") -> bool:
        """False if an option has changed that needs another engine."""
        for number, group in enumerate(owner.param_groups):
            known = self.options[number]
            for name, value in owner.options_of(group, known).items():
                if value is known[name]:
                    continue
                if name in (*STRUCTURAL, *SETTINGS, "average") and value != known[name]:
                    return False
                if self.engine and name not in SETTINGS:
                    self.engine.groups.public[1 + number][name] = value
                known[name] = value
        return True


class _Adapter(torch.optim.Optimizer):
    rule: ClassVar[Rule] = rule_of(_algorithms.Adam)
    as_torch: ClassVar[_Group] = {}  # where this package's defaults differ from torch's
    _run: _Run | None = None

    def __init__(self, params: Any, defaults: _Group, options: _Group) -> None:
        if "groups" in options:
            raise TypeError("groups is not taken here; pass torch's list of group dicts as params")
        ours = {name: _for_engine(value) for name, value in options.items() if name != "target"}
        parse(ours, self.rule.defaults, type(self).__name__)
        super().__init__(params, {**defaults, **options})

    def add_param_group(self, param_group: _Group) -> None:
        options = self.options_of({**self.defaults, **param_group})
        parse(options, options, type(self).__name__)
        super().add_param_group(param_group)

    def options_of(self, group: _Group, last: _Group | None = None) -> _Group:
        """A group's options for the engine. Schedulers add keys of their own, which are ignored."""
        for name in ("capturable", "differentiable"):
            if group.get(name):
                raise ValueError(f"{name}=True cannot be honoured; use torch.optim for it")
        if callable(group["lr"]):
            raise TypeError("lr is a function; here it must be a number, which a scheduler can set")
        given = last or {**self.rule.defaults, **self.as_torch, **self.defaults}
        names = given.keys() if last else self.rule.defaults.keys()
        values = {name: group.get(name, given[name]) for name in names}
        return {
            name: v if last and v is last[name] else _unless_same(v, given[name])
            for name, v in values.items()
        }

    def _current(self) -> _Run:
        run = self._run
        if run is None or not (run.still_serves(self) and run.follow_options(self)):
            run = _Run(self)
            slots = {param: slot for slot, param in enumerate(run.params)}
            if run.engine:
                run.show(self, [slots[p] for p, held in self.state.items() if held and p in slots])
            self._run = run
        return run

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters from their `.grad`. Returns what `closure` does."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        run = self._current()
        if run.engine:
            grads = list(map(_gradient_of, run.params))
            if len(run.shown) < len(grads):
                given = [slot for slot, grad in enumerate(grads) if grad is not None]
                run.show(self, [slot for slot in given if slot not in run.shown])
            run.engine.step(grads, None, None)
        return loss

    def state_dict(self) -> _Group:
        saved = super().state_dict()
        saved["state"] = {
            key: {**state, "step": torch.tensor(float(state["step"]))} if "step" in state else state
            for key, state in saved["state"].items()
        }
        for group in saved["param_groups"]:
            group.update({name: _for_saving(value) for name, value in group.items()})
        return saved

    def load_state_dict(self, state_dict: _Group) -> None:
        """As torch's, which would round a 16-bit parameter's float32 state to 16 bits."""
        before = self.state, self.param_groups, self._run
        seen: list[_Group] = []

        def put_back(_: object) -> None:
            keys = [key for group in seen[0]["param_groups"] for key in group["params"]]
            params = [p for group in self.param_groups for p in group["params"]]
            for key, param in zip(keys, params, strict=True):
                if key in seen[0]["state"]:
                    self.state[param].update(seen[0]["state"][key])
            self._current()  # which checks it all, and copies it

        with (
            self.register_load_state_dict_pre_hook(lambda _, given: seen.append(given)),
            self.register_load_state_dict_post_hook(put_back, prepend=True),
        ):
            try:
                super().load_state_dict(state_dict)
            except BaseException:
                self.state, self.param_groups, self._run = before
                raise

    def __setstate__(self, state: _Group) -> None:
        super().__setstate__(state)
        self._run = None
        for group in self.param_groups:  # one that torch has saved lacks this package's options
            group.update(self.defaults | group)


def _unless_same(value: Any, last: Any) -> Any:
    """The last object if it is equal, since the engine goes over what it is given anew."""
    value = _for_engine(value)
    if type(value) is float or type(value) is not type(last):
        return value
    pairs = zip(value, last, strict=False) if isinstance(value, tuple) else [(value, last)]
    return last if all(np.array_equal(new, old) for new, old in pairs) else value


# fmt: off

class Adam(_Adapter):
    """`torch.optim.Adam`. `foreach` and `fused` are accepted, and change nothing."""

    def __init__(
        self, params: Any, lr: _Rate = 1e-3, betas: tuple[_Rate, _Rate] = (0.9, 0.999),
        eps: float = 1e-8, weight_decay: float = 0, amsgrad: bool = False, *,
        foreach: bool | None = None, maximize: bool = False, capturable: bool = False,
        differentiable: bool = False, fused: bool | None = None,
        decoupled_weight_decay: bool = False, **options: Any,
    ) -> None:
        super().__init__(params, {
            "lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad,
            "maximize": maximize, "foreach": foreach, "capturable": capturable, "fused": fused,
            "differentiable": differentiable, "decoupled_weight_decay": decoupled_weight_decay,
        }, options)


class AdamW(Adam):
    """`torch.optim.AdamW`."""

    def __init__(
        self, params: Any, lr: _Rate = 1e-3, betas: tuple[_Rate, _Rate] = (0.9, 0.999),
        eps: float = 1e-8, weight_decay: float = 1e-2, amsgrad: bool = False, **options: Any,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options
        )

    def __setstate__(self, state: _Group) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # as torch does, even for a state that Adam has saved
            group["decoupled_weight_decay"] = True


class RAdam(_Adapter):
    """`torch.optim.RAdam`, as one fused pass."""

    rule = rule_of(_algorithms.RAdam)
    as_torch: ClassVar[_Group] = {"eps_placement": "raw"}

    def __init__(
        self, params: Any, lr: _Rate = 1e-3, betas: tuple[_Rate, _Rate] = (0.9, 0.999),
        eps: float = 1e-8, weight_decay: float = 0, decoupled_weight_decay: bool = False, *,
        foreach: bool | None = None, maximize: bool = False, capturable: bool = False,
        differentiable: bool = False, **options: Any,
    ) -> None:
        super().__init__(params, {
            "lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "foreach": foreach,
            "maximize": maximize, "capturable": capturable, "differentiable": differentiable,
            "decoupled_weight_decay": decoupled_weight_decay,
        }, options)
