"""An optimizer's parts, and keeping its plan in line with its options."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from .._guards import fork_safe_lock, uninterrupted
from .._kernels.scalars import Group, Rule
from .._model.groups import GroupOptions, Groups
from .._model.options import OPTIONS, LearningRate, as_record, changes_rows, encode
from .._model.parameters import Parameters
from .._model.schedule import Programmable, rate
from .._plan.plan import Plan
from .._result import SKIPPED, StepResult
from .._targets.protocol import Target
from .device_binder import DeviceBinder
from .lending import Loan, Turnstile
from .rows import plan_rows
from .state import State
from .tree_binder import TreeBinder


class Algorithm(NamedTuple):
    name: str  # that of its class
    rule: Rule


class Dial(NamedTuple):
    """A number that the user has changed between steps, and so is likely to change again.

    It needs no check but its own parser's.
    """

    name: str
    parse: Callable[[object, str], object]
    label: str
    public: GroupOptions
    adopted: GroupOptions
    record: Group


class Engine:
    """Take `lock` around any use but `step`."""

    def __init__(
        self, algorithm: Algorithm, parameters: Parameters, options: dict[str, Any], target: Target
    ) -> None:
        self.algorithm, self.parameters, self.target = algorithm, parameters, target
        self.lock = fork_safe_lock()
        self.groups = groups = Groups(algorithm.name, options, parameters)
        with np.errstate(invalid="ignore"):
            self.state = State(parameters, groups, target)
        shapes = [view.shape for view in parameters.views]
        self.plan = Plan(algorithm.rule, shapes, len(groups.options))
        self.plan.table.counts = self.state.counts.address
        binder = DeviceBinder if target.download else TreeBinder
        self.binder = binder(self.plan, target, parameters, self.state)
        self._turnstile: Turnstile | None = None  # once compiled code has held the optimizer
        self._turned: set[tuple[int, str]] = set()  # a group's number, and an option
        self._dials: list[Dial] = []
        self._called: list[tuple[LearningRate, list[Group]]] = []  # schedules that Python evaluates
        self._programs: Sequence[object] = []
        self.configure(groups.options, groups.settings, anew=True)()

    @property
    def steps(self) -> int:
        return self.target.steps_completed(self.state.counts)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keep other threads and signal handlers away, while the state is read or written whole."""
        # Copying a signalling NaN to another dtype is no fault.
        with self.lock, uninterrupted(), np.errstate(invalid="ignore"), ExitStack() as stack:
            if self._turnstile and self._turnstile.in_use():
                self._turnstile.enter()
                stack.callback(self._turnstile.leave)
            yield

    def lend(self, owner: object) -> Loan:
        with self.exclusive():
            self.refuse_lending()
            self.parameters.check()
            self.parameters.note_change()
            self._turnstile = self._turnstile or Turnstile(self.binder.binding)
            self._turnstile.gate.needs_python = False
            return Loan(owner, self, self._turnstile)

    def editable_groups(self) -> list[GroupOptions]:
        """`param_groups`. A compiled loop that is running looks for edits at its next step."""
        if self._turnstile:
            self._turnstile.gate.needs_python = True
        return self.groups.public

    def refuse_lending(self) -> None:
        if not self.binder.binding.run:
            raise TypeError("compiled code can step only a plain optimizer whose target is 'cpu'")
        self.refresh()
        for schedule, _ in self._called:
            raise TypeError(
                f"lr is {schedule!r}, which compiled code cannot call; use a number or one of "
                "numba_optim.schedules"
            )

    def step(self, grads: object, grad_scale: object, found_inf: object) -> StepResult:
        with self.lock:
            if self._turnstile and self._turnstile.loans and not self._turnstile.depth:
                with self.exclusive():
                    return self.step(grads, grad_scale, found_inf)
            self.refresh()
            for schedule, records in self._called:
                lr = rate(schedule, self.steps)
                for record in records:
                    record.lr = lr
            result = self.binder.step(grads, grad_scale, found_inf)
            if self.parameters.tensors and result is not SKIPPED:
                self.parameters.note_change(self.plan.active.tolist())
            return result

    def refresh(self) -> None:
        """Adopt the user's edits to `param_groups`, or raise and keep the options as they are."""
        for name, parse, label, public, adopted, record in self._dials:
            value = public.get(name, adopted[name])
            if value is not adopted[name] and not callable(value):
                if type(value := parse(value, label)) is np.ndarray:
                    continue
                encode(record, name, value)
                adopted[name] = public[name] = value  # last, so that an interruption loses nothing
        groups = self.groups
        try:
            if groups.public == groups.options:
                return
        except (ValueError, TypeError, RuntimeError):  # new arrays, which have no truth value
            pass
        self.configure(groups.edited(), groups.settings)()

    def configure(
        self, options: list[GroupOptions], settings: GroupOptions, anew: bool = False
    ) -> Callable[[], None]:
        """Check parsed options in full, and return a function that adopts them."""
        groups, plan = self.groups, self.plan
        groups.check(options, settings)
        rows, records, programs = [], [], []
        called: dict[int, tuple[LearningRate, list[Group]]] = {}
        for number, (new, old) in enumerate(zip(options, groups.options, strict=True)):
            whole, before, lr = {**new, **settings}, {**old, **groups.settings}, new["lr"]
            changed = [name for name in OPTIONS if whole.get(name) is not before.get(name)]
            if anew or any(changes_rows(name, whole[name], before[name]) for name in changed):
                rows += plan_rows(number, whole, self.parameters, self.state, self.target)
            self._turned.update((number, name) for name in changed if name in new)
            records.append(as_record(whole))
            # On a GPU the count is out of the binder's reach.
            if isinstance(lr, Programmable) and lr.program and not self.state.counts.on_device:
                programs.append(words := (ctypes.c_double * len(lr.program))(*lr.program))
                records[-1].schedule = ctypes.addressof(words)
            elif callable(lr):
                called.setdefault(id(lr), (lr, []))[1].append(plan.groups[number])

        @self.exclusive()
        def adopt() -> None:
            if self._turnstile:
                self._turnstile.gate.needs_python = bool(called)
            plan.table.ticket += 1
            for row in rows:
                plan.place(*row)
            for place, record in zip(plan.groups, records, strict=True):
                ctypes.memmove(place.here, record.here, ctypes.sizeof(record))
            groups.adopt(options, settings)
            self._called, self._programs = list(called.values()), programs
            self._dials = list(self._find_dials())

        return adopt

    def _find_dials(self) -> Iterator[Dial]:
        for number, name in sorted(self._turned):
            public, adopted = self.groups.public[number], self.groups.options[number]
            varies = callable(adopted[name]) or isinstance(adopted[name], np.ndarray)
            if OPTIONS[name].effect == "number" and not varies:
                label = f"{name} of param_groups[{number}]"
                yield Dial(
                    name, OPTIONS[name].parse, label, public, adopted, self.plan.groups[number]
                )
