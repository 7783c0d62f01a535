"""Working out the operands of a group's rows from its options."""

import hashlib
from typing import NamedTuple

import numpy as np

from .._base.arrays import Array, View, dense_strides, host_view
from .._kernels.formats import DType
from .._kernels.operands import (
    EXP_AVG,
    EXP_AVG_SQ,
    HIGH,
    LOW,
    MASTER,
    MAX_ABS,
    NUMBER,
    PACKED,
    PARAM,
)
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
    constants: dict[DType, list[tuple[str, int, Array]]] = {}
    uploads: dict[object, View] = {}
    rows = []
    for name in group["params"]:
        slot = parameters.index[name]
        param, key = parameters.views[slot], 0
        operands = {PARAM: param, **{ENTRIES[e]: view for e, view in state.views[slot].items()}}
        if param.dtype not in constants:
            constants[param.dtype] = _constants(group, param.dtype, parameters.labels[slot])
        for option, operand, values in constants[param.dtype]:
            operands[operand] = _upload(parameters.fit(slot, values, option), target, uploads)
        for side, sign in ((LOW, 1), (HIGH, -1)):
            if side in operands and MAX_ABS in operands:
                found = {operand: values for _, operand, values in constants[param.dtype]}
                if (sign * found[side] > found[MAX_ABS]).any():
                    raise ValueError(
                        f"no value of {parameters.labels[slot]} meets both its bounds and its "
                        "max_abs; widen one"
                    )
        rounded = (EXP_AVG, EXP_AVG_SQ, MASTER if MASTER in operands else PARAM)
        if PACKED in operands or (
            group["stochastic_rounding"] and any(operands[k].dtype.itemsize == 2 for k in rounded)
        ):
            # In C order and by name, so that neither the layout nor the tree's order matters.
            first, strides = 4 * parameters.first_element(slot), dense_strides(param.shape, 4)
            operands[NUMBER] = View(first, param.shape, strides, np.dtype(np.int32), None, True)
            text = f"{group['seed']}/{name}".encode(errors="surrogatepass")
            key = int.from_bytes(
                hashlib.blake2b(text, digest_size=8).digest(), "little", signed=True
            )
        rows.append(RowPlan(slot, number, key, operands))
    return rows


def _constants(group: GroupOptions, dtype: DType, label: str) -> list[tuple[str, int, Array]]:
    return [
        (name, operand, values)
        for name, option in OPTIONS.items()
        if option.operands and name in group
        for operand, values in option.operands(group[name], dtype, label).items()
    ]


def _upload(values: Array, target: Target, uploads: dict[object, View]) -> View:
    """A broadcast array in the target's memory, in which it takes no more room than here."""
    distinct = values[(*(slice(None if stride else 1) for stride in values.strides), ...)]
    key = host_view(distinct).place
    if key not in uploads:
        placed = target.upload(distinct)
        uploads[key] = placed._replace(owner=(placed.owner, values))  # which keeps the key unique
    placed = uploads[key]
    strides = (
        stride * (length > 1) for stride, length in zip(placed.strides, distinct.shape, strict=True)
    )
    return placed._replace(shape=values.shape, strides=tuple(strides))
