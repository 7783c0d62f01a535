"""One rank's part of the work: its shares of the parameters, and a target that steps in concert."""

import ctypes

import numpy as np

from .._base.arrays import Array
from .._kernels.formats import native
from .._kernels.records import column
from .._kernels.scalars import Group
from .._kernels.table import NOTHING, Sum
from .._model.parameters import Parameters
from .._plan.plan import Plan
from .._result import StepResult
from .._targets.cpu.target import Cpu
from .._targets.protocol import Alarm, Request, outcome
from .exchange import flat
from .team import Team


class Shares(Parameters):
    """A stretch of each parameter's elements, in C order, as parameters of their own."""

    def __init__(self, whole: Parameters, spans: list[slice]) -> None:
        self._whole, self.spans = whole, spans
        # A share is a view of its parameter where it can be, else a copy that each step refreshes.
        shares = {
            name: np.asarray(self.flat_whole(slot)[spans[slot]], native(whole.views[slot].dtype))
            for name, slot in whole.index.items()
        }
        super().__init__(shares)
        self.aliases = whole.aliases

    @property
    def whole(self) -> Parameters:
        return self._whole

    def flat_whole(self, slot: int) -> Array:
        return flat(np.asarray(self.whole.views[slot].owner))  # type: ignore[no-any-return]

    def refresh(self, slot: int) -> None:
        """Bring the user's edits into a share that is a copy."""
        if not np.may_share_memory(self.arrays[slot], self.whole.views[slot].owner):
            self.arrays[slot][...] = self.flat_whole(slot)[self.spans[slot]]

    def fit(self, slot: int, values: Array, name: str) -> Array:
        whole = self.whole.fit(slot, values, name)
        if values.size == 1:
            return super().fit(slot, values.reshape(()), name)
        return np.asarray(whole.flat[self.spans[slot]])

    def first_element(self, slot: int) -> int:
        return int(self.spans[slot].start)


class Concerted(Cpu):
    """The CPU, with the ranks' sums added up between measuring and updating."""

    def __init__(self, team: Team) -> None:
        super().__init__()
        self._team = team

    def attach(self, plan: Plan) -> int:
        super().attach(plan)
        return 0  # not even a small step may run at once

    def run(self, plan: Plan, ticket: int, request: Request, alarm: Alarm) -> StepResult:
        table = plan.table
        self.prepare(plan, ticket)  # compiling could fail on one rank alone
        numbers = [ctypes.string_at(group.here, Group.schedule.offset) for group in plan.groups]  # type: ignore[attr-defined]
        self._team.agree({"options": (numbers, table.measure), "grad_scale": table.grad_scale})
        if table.measure != NOTHING:
            self.measure(plan, ticket)
            squares = column(Sum, "squares", table.totals.here, table.group_count)
            squares[:] = np.sum(self._team.comm.allgather(squares.copy()), axis=0)
        self.apply(plan, ticket)
        return outcome(plan, alarm)
