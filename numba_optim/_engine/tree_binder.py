"""Python's half of binding a tree of gradients: conversions, and the errors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._base.arrays import View, host_view
from .._base.overlap import Territory
from .._base.trees import match
from .._base.values import non_negative
from .._errors import warn
from .._gradients import Patch, SparseRows
from .._model.gradients import Gradient, as_gradient
from .._model.parameters import Parameters
from .._plan.binding import AS_LEAVES, PARAMS_CHECKED
from .._plan.describe import Described, described, learn, learn_dtype
from .._plan.plan import Plan
from .._plan.status import OTHER_PARAMS, OTHER_TREE, REJECTED
from .._plan.tree_binding import LEFT_TO_PYTHON, Tree, Watched, bind_tree, lay_out
from .._targets.protocol import Target
from .binder import Binder
from .state import State

MISMATCH = "the gradients do not mirror the parameters"


class TreeBinder(Binder):
    def __init__(self, plan: Plan, target: Target, parameters: Parameters, state: State) -> None:
        self.parameters, self._tree = parameters, Tree()
        super().__init__(plan, target, bind_tree, self._tree.here)
        self._territories = parameters.territory, state.territory
        self.warned = False

        views = [*parameters.views, *(view for _, view in parameters.bases.values())]
        arrays = [*parameters.arrays, *(view.owner for _, view in parameters.bases.values())]
        pairs = list(zip(arrays, views, strict=True))
        watched = (Watched * len(views))(*[Watched(id(a), v.address, v.size) for a, v in pairs])
        for array, view in pairs:
            learn(array)
            learn_dtype(view.dtype)
        ends = sorted(end for each in self._territories for end in (*each.starts, *each.stops))
        gaps = np.array([-(2**63), *ends, 2**63 - 1], np.int64)
        self.binding.gaps, self.binding.gap_count = host_view(gaps).address, gaps.size // 2
        self._tree.binding, self._tree.watched = self.binding, watched[0]
        self._tree.watched_count = len(views)
        self._alive = watched, gaps, lay_out(parameters.root, self._tree)

    def on_overflow(self) -> None:
        if not self.warned and not self.plan.groups[0].skip_nonfinite:
            self.warned = True
            warn(
                "a step was skipped because the gradient norm is not finite, and later ones will "
                "be skipped silently; check StepResult.skipped, or pass skip_nonfinite=True",
                RuntimeWarning,
            )

    def mend(self, given: Any, mode: int, status: int, held: list[Any]) -> tuple[Any, int]:
        parameters = self.parameters
        if status == OTHER_TREE:
            return match(parameters.root, given, MISMATCH), mode | AS_LEAVES
        leaves = held[: len(parameters.views)]
        if status == OTHER_PARAMS:
            parameters.check()
            return leaves, mode | AS_LEAVES | PARAMS_CHECKED
        if status != REJECTED:
            for group in self.plan.groups:
                if group.schedule:
                    non_negative(group.lr, f"lr({self.plan.steps()})")
                non_negative(group.lr * group.lr_scale, "lr times lr_scale")
        slots = np.flatnonzero(self.plan.active == LEFT_TO_PYTHON).tolist()
        for slot, gradient in zip(slots, self.checked(leaves, slots), strict=True):
            leaves[slot] = for_binding(gradient)
        return leaves, mode | AS_LEAVES

    def checked(self, leaves: list[Any], slots: Sequence[int]) -> list[Gradient]:
        return check_gradients(leaves, slots, self.parameters, self._territories, self.target)


def check_gradients(
    leaves: list[Any],
    slots: Sequence[int],
    parameters: Parameters,
    territories: Sequence[Territory],
    target: Target,
) -> list[Gradient]:
    """Convert some gradients, having made sure that a step would not write them."""
    gradients, readers = [], {}
    for slot in slots:
        leaf, param, label = leaves[slot], parameters.views[slot], parameters.labels[slot]
        gradient = as_gradient(_undescribed(leaf), param, label, target.download)
        learn(leaf.values if isinstance(leaf, SparseRows | Patch) else leaf)
        if isinstance(leaf, SparseRows):
            learn(leaf.indices)
        gradients.append(gradient)
        own: View | None = param if gradient.part is None else None
        if isinstance(gradient.part, tuple) and not param.on_device:
            own = host_view(np.asarray(param.owner)[*gradient.part, ...])
        if own is None or not gradient.values.same_elements(own):
            readers[f"the gradient of {label}"] = gradient.values
    for territory in territories:
        territory.refuse_overlap(readers.items())
    target.refuse_strangers(readers)
    return gradients


def _undescribed(leaf: object) -> object:
    values = leaf.values if isinstance(leaf, SparseRows | Patch) else leaf
    if not isinstance(values, Described):
        return leaf
    assert not values.trusted, "compiled code has rejected what Python passed"
    return values.view


def for_binding(gradient: Gradient) -> Described | SparseRows | Patch:
    values = described(gradient.values, trusted=True)
    if gradient.part is None:
        return values
    return (Patch if isinstance(gradient.part, tuple) else SparseRows)(gradient.part, values)
