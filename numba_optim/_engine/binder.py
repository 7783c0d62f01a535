"""The sequence that every step from Python goes through: bind, mend what was rejected, run."""

import abc
from collections.abc import Callable
from typing import Any

from .._base.arrays import View
from .._model.gradients import as_found_inf, as_grad_scale
from .._native import compiling, objects
from .._plan.binding import SKIP_NONFINITE, Binding
from .._plan.plan import Plan
from .._plan.status import FIRST_TICKET
from .._result import TAKEN, StepResult
from .._targets.protocol import Request, Target, outcome, with_arrays

# As `found_inf`: look for non-finite gradients, and skip on them whatever the options say.
DETECT = object()
Answer = bool | list[Any]  # see `binding.hand_over`
PLAIN = Request()


class Binder(abc.ABC):
    """Compiled checks write a step's arrays into the plan. Python sees what they reject."""

    def __init__(self, plan: Plan, target: Target, function: compiling.Lazy, context: int) -> None:
        self.plan, self.target, self._function, self._context = plan, target, function, context
        self.binding = Binding(run=target.attach(plan), device_query=target.device_query)
        self.binding.table, self.binding.device_number = plan.table, target.device_number
        self._bind: Callable[..., Answer] | None = None

    @abc.abstractmethod
    def mend(self, given: Any, mode: int, status: int, held: list[Any]) -> tuple[Any, int]:
        """Raise an error that names the cause, or return what to try next, and its mode."""

    def on_overflow(self) -> None:  # noqa: B027
        """Called when a norm is not finite, and nothing has shown that this is expected."""

    def step(
        self, given: Any, scale: object, found_inf: object, mode: int = 0, request: Request = PLAIN
    ) -> StepResult:
        if scale is not None or found_inf is not None:
            scale, found_inf, mode, request = self._read_flags(scale, found_inf, mode, request)
        if self._bind is None:
            self._bind = objects.builtin(self._function, self._context or self.binding.here)
        kept = []  # arrays that Python has described must outlive the step
        while (answer := self._bind(given, scale, found_inf, mode)) is not True:
            alarm = self.on_overflow if found_inf is None else None
            if answer is False:
                return outcome(self.plan, alarm)
            status = answer.pop()
            if status >= FIRST_TICKET:
                if result := self.target.run(self.plan, status, request, alarm):
                    return result
            elif status < 0:
                compiling.load(status)
            else:
                kept.append(given)
                given, mode = self.mend(given, mode, status, answer)
        return TAKEN

    def _read_flags(
        self, grad_scale: object, found_inf: object, mode: int, request: Request
    ) -> tuple[float | None, bool | None, int, Request]:
        download = self.target.download
        scale = None if grad_scale is None else as_grad_scale(grad_scale, download)
        if found_inf is DETECT:
            found_inf, mode = False, mode | SKIP_NONFINITE
        found = None if found_inf is None else as_found_inf(found_inf, download)
        if not isinstance(scale, View) and not isinstance(found, View):
            return scale, found, mode, request
        on_device = {"grad_scale": scale, "found_inf": found}
        views = {name: view for name, view in on_device.items() if isinstance(view, View)}
        self.target.refuse_strangers(views)
        request = with_arrays(request._replace(on_device=views), views.values())
        scale = 1.0 if isinstance(scale, View) else scale
        return scale, False if isinstance(found, View) else found, mode, request
