"""Working out the operands of a group's rows from its options."""

from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from .._base.arrays import Array, View, dense_strides, host_view
from .._kernels import operands as op
from .._kernels.formats import DType
from .._model.groups import GroupOptions
from .._model.options import OPTIONS
from .._model.parameters import Parameters
from .._targets.protocol import Target
from .state import ENTRIES, State


class RowPlan(NamedTuple):
    """The arguments of `Plan.place`."""

    slot: int
    group: int
    key: int
    operands: dict[int, View]


def plan_rows(
    number: int, group: GroupOptions, parameters: Parameters, state: State, target: Target
) -> list[RowPlan]:
    """Raises if the options do not suit a member. `group` holds the optimizer's settings too."""
    constants: dict[DType, dict[int, tuple[str, Array]]] = {}
    uploads: dict[object, View] = {}
    rows = []
    for name in group["params"]:
        slot = parameters.index[name]
        param, label, key = parameters.views[slot], parameters.labels[slot], 0
        operands = {op.PARAM: param, **{ENTRIES[e]: view for e, view in state.views[slot].items()}}
        if param.dtype not in constants:
            constants[param.dtype] = _constants(group, param.dtype, label)
        for operand, (option, values) in constants[param.dtype].items():
            operands[operand] = _upload(parameters.fit(slot, values, option), target, uploads)
        _refuse_conflict({k: values for k, (_, values) in constants[param.dtype].items()}, label)
        rounded = op.EXP_AVG, op.EXP_AVG_SQ, op.MASTER if op.MASTER in operands else op.PARAM
        if op.PACKED in operands or (
            group["stochastic_rounding"] and any(operands[k].dtype.itemsize == 2 for k in rounded)
        ):
            # In C order and by name, so that neither the layout nor the tree's order matters.
            first, strides = 4 * parameters.first_element(slot), dense_strides(param.shape, 4)
            operands[op.NUMBER] = View(first, param.shape, strides, np.dtype(np.int32), None, True)
            text = f"{group['seed']}/{name}".encode(errors="surrogatepass")
            key = int.from_bytes(blake2b(text, digest_size=8).digest(), "little", signed=True)
        rows.append(RowPlan(slot, number, key, operands))
    return rows


def _constants(group: GroupOptions, dtype: DType, label: str) -> dict[int, tuple[str, Array]]:
    """For each operand that an option gives: that option, and the values."""
    return {
        operand: (name, values)
        for name, option in OPTIONS.items()
        if option.operands and name in group
        for operand, values in option.operands(group[name], dtype, label).items()
    }


def _refuse_conflict(limits: dict[int, Array], label: str) -> None:
    for side, sign in ((op.LOW, 1), (op.HIGH, -1)) if op.MAX_ABS in limits else ():
        if side in limits and (sign * limits[side] > limits[op.MAX_ABS]).any():
            message = f"no value of {label} meets both its bounds and its max_abs; widen one"
            raise ValueError(message)


def _upload(values: Array, target: Target, uploads: dict[object, View]) -> View:
    """A broadcast array in the target's memory, in which it takes no more room than here."""
    distinct = values[(*(slice(None if stride else 1) for stride in values.strides), ...)]
    key = host_view(distinct).place
    if key not in uploads:
        placed = target.upload(distinct)
        uploads[key] = placed._replace(owner=(placed.owner, values))  # which keeps the key unique
    placed = uploads[key]
    strides = tuple(step * (n > 1) for step, n in zip(placed.strides, distinct.shape, strict=True))
    return placed._replace(shape=values.shape, strides=strides)
