"""One step of an optimizer: check everything, then hand it to the target."""

import hashlib
import warnings
from collections.abc import Callable
from typing import Any

from ._arrays import View, host_view
from ._gradients import Gradient, as_found_inf, as_grad_scale, as_gradient
from ._groups import Groups, Windows
from ._kernels import table
from ._kernels.scalars import Algorithm, Hyper
from ._overlap import Territory
from ._parameters import Parameters
from ._result import StepResult
from ._state import ENTRIES, State
from ._targets.cpu import Cpu, Program
from ._targets.cpu_shortcut import Shortcut, list_nodes
from ._targets.protocol import Job, Step, Target
from ._trees import match

NO_BOUNDS = [None, None]
NO_OUTPUTS = [None] * (table.ELEMENT - table.PARAM_OUT)


class OverflowWarning:
    """Warns the first time it is called."""

    given = False

    def __call__(self) -> None:
        if not self.given:
            self.given = True
            warnings.warn(
                "a step was skipped because the gradient norm is not finite, and later ones will "
                "be skipped silently; check StepResult.skipped, or pass skip_nonfinite=True",
                RuntimeWarning,
                stacklevel=2,
            )


class Stepper:
    """Owns an optimizer's parts. The caller holds the optimizer's lock."""

    def __init__(
        self,
        algorithm: Algorithm,
        parameters: Parameters,
        options: dict[str, Any],
        groups: Any,
        target: Target,
        windows: Windows = None,
    ) -> None:
        self.algorithm, self.parameters, self.target = algorithm, parameters, target
        self.groups = Groups(options, groups, parameters, target, windows)
        self.state = State(parameters, self.groups, target)
        self._first_numbers = [  # counted in reals, of which a complex element has two
            windows[slot][1] * (2 if view.dtype.kind == "c" else 1) if windows else 0
            for slot, view in enumerate(parameters.views)
        ]
        self.state_territory = Territory({"the optimizer's state": self.state.arena})
        self._warning = OverflowWarning()
        self._nodes = list_nodes(parameters.root) if isinstance(target, Cpu) else None
        self._shortcut: Shortcut | None = None
        self._shortcut_key: Any = None
        self._last_key: Any = None

    @property
    def steps(self) -> int:
        return self.target.steps_completed(self.state.counts)

    def step(self, grads: Any, grad_scale: Any, found_inf: Any, check: bool) -> StepResult:
        """With `check`, skip on non-finite gradients whatever the options say."""
        groups = self.groups
        groups.apply_edits()
        plan = groups.plan
        hypers = groups.hypers_after(self.steps) if groups.scheduled else groups.hypers
        measure = plan.measure or (table.FINITENESS if check else table.NOTHING)
        on_overflow = self.overflow_handler(check or found_inf is not None) if measure else None
        scale: Any = 1.0 if grad_scale is None else as_grad_scale(grad_scale, self.target.download)
        found: Any = found_inf is not None and as_found_inf(found_inf, self.target.download)

        shortcut = self._shortcut
        if shortcut and (self._shortcut_key[0] is not plan or self._shortcut_key[1] != measure):
            shortcut = None
        if shortcut and (result := shortcut.run(grads, False, hypers, scale, found, on_overflow)):
            return result

        gradients = read_gradients(grads, self.parameters, self.target.download)
        dense = all(gradient is None or gradient.rows is None for gradient in gradients)
        if shortcut and dense:  # conversion may be all that was missing
            arrays = [gradient and gradient.values.owner for gradient in gradients]
            if result := shortcut.run(arrays, True, hypers, scale, found, on_overflow):
                return result
        step = self.describe(gradients, hypers, measure, scale, found, on_overflow)
        if not (dense and self._nodes and isinstance(self.target, Cpu)):
            return self.target.run(step)
        program = Program(step, self.target)
        self._consider_shortcut(program, self._nodes, gradients)
        return program.run()

    def overflow_handler(self, skip_asked_for: bool) -> Callable[[], None] | None:
        return None if skip_asked_for or self.groups.settings["skip_nonfinite"] else self._warning

    def describe(
        self,
        gradients: list[Gradient | None],
        hypers: list[Hyper],
        measure: int,
        grad_scale: float | View,
        found_inf: bool | View,
        on_overflow: Callable[[], None] | None,
    ) -> Step:
        """Finish the checks, and say what the target is to do."""
        parameters, groups, plan = self.parameters, self.groups, self.groups.plan
        params = parameters.check()
        readers = refuse_overlap(gradients, params, parameters, self.state_territory)
        scalars = {"grad_scale": grad_scale, "found_inf": found_inf}
        self.target.refuse_strangers(
            readers | {k: v for k, v in scalars.items() if isinstance(v, View)}
        )
        jobs = []
        for slot, (param, gradient) in enumerate(zip(params, gradients, strict=True)):
            if gradient is None:
                continue
            group, state = groups.of_parameter[slot], self.state.views[slot]
            bounds = plan.bounds[group].get(slot, NO_BOUNDS)
            operands = [param, gradient.values, *map(state.get, ENTRIES), *bounds, *NO_OUTPUTS]
            features = plan.features[group]
            key = self._key(slot) if features.stochastic else 0
            rows = None if gradient.rows is None else host_view(gradient.rows)
            jobs.append(
                Job(operands, features, group, slot, key, self._first_numbers[slot], 0, rows)
            )
        counts = self.state.counts
        return Step(
            self.algorithm, jobs, hypers, counts, measure, grad_scale, found_inf, on_overflow
        )

    def _key(self, slot: int) -> int:
        """From the name, not the position, so that reordering the tree changes no noise."""
        text = f"{self.groups.plan.seed}/{self.parameters.names[slot]}"
        digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
        return int.from_bytes(digest, "little", signed=True)

    def _consider_shortcut(
        self, program: Program, nodes: Any, gradients: list[Gradient | None]
    ) -> None:
        """Make one at once if there is none to use; replace one only for a change that lasts."""
        layouts = [gradient and gradient.values[2:4] for gradient in gradients]
        key, current = (self.groups.plan, program.step.measure, layouts), self._shortcut_key
        lasting, self._last_key = self._last_key == key[1:], key[1:]
        if current is None or current[0] is not key[0] or (lasting and current[1:] != key[1:]):
            parameters = self.parameters
            bases = [view for _, view in parameters.bases.values()]
            written = (parameters.territory, self.state_territory)
            made = Shortcut(program, parameters.root, nodes, parameters.views, bases, written)
            self._shortcut_key, self._shortcut = key, made


def read_gradients(grads: Any, parameters: Parameters, download: Any) -> list[Gradient | None]:
    leaves = match(parameters.root, grads, "the gradients do not mirror the parameters")
    return [
        None if leaf is None else as_gradient(leaf, param, label, download)
        for leaf, param, label in zip(leaves, parameters.views, parameters.labels, strict=True)
    ]


def refuse_overlap(
    gradients: list[Gradient | None], params: list[View], parameters: Parameters, state: Territory
) -> dict[str, View]:
    """Raise if a step would write a gradient. Returns those that were looked at, by label."""
    readers = {
        f"the gradient of {label}": gradient.values
        for gradient, param, label in zip(gradients, params, parameters.labels, strict=True)
        if gradient and not (gradient.rows is None and gradient.values.same_elements(param))
    }
    parameters.territory.refuse_overlap(readers.items())
    state.refuse_overlap(readers.items())
    return readers
