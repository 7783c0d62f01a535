"""The arrays that the update of a parameter may touch, each declared once.

The table's fields, the optimizer's state, the entries of a checkpoint and what crosses the bus
to a GPU all follow from these rows.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from .formats import DType, compute_dtype, dtype_named

Access = Literal["measured", "read", "updated", "written"]  # "measured" is read by both passes
# From a parameter's dtype and its group's options to the dtype of a state entry, if it has one.
StateRule = Callable[[DType, Mapping[str, Any]], DType | None]


class Operand(NamedTuple):
    name: str
    access: Access
    state: StateRule | None = None
    starts_as_param: bool = False  # else a state entry starts at zero


OPERANDS: list[Operand] = []


def _declare(name: str, access: Access, state: StateRule | None = None, **more: bool) -> int:
    OPERANDS.append(Operand(name, access, state, **more))
    return len(OPERANDS) - 1


def moment_names(options: Mapping[str, Any]) -> tuple[str | None, str | None]:
    """`state_dtype`, for the first and for the second moment."""
    chosen = options["state_dtype"]
    return chosen if isinstance(chosen, tuple) else (chosen, chosen)


def _moment(which: int, needs: str | None = None) -> StateRule:
    def rule(param: DType, options: Mapping[str, Any]) -> DType | None:
        if (needs and not options.get(needs)) or options["state_dtype"] == "packed":
            return None
        name = moment_names(options)[which]
        dtype = dtype_named(name) if name else compute_dtype(param)
        if param.kind == "c" and dtype.itemsize == 2:
            raise ValueError(
                f"is complex, and there is no complex {name} for its moments; "
                "put it in a group with state_dtype=None"
            )
        return np.promote_types(dtype, np.complex64) if param.kind == "c" else dtype

    return rule


def _packed(param: DType, options: Mapping[str, Any]) -> DType | None:
    if options["state_dtype"] != "packed":
        return None
    if options.get("amsgrad"):
        raise ValueError("cannot have both amsgrad and state_dtype='packed'; drop one")
    return np.dtype(np.uint32 if param.kind == "c" else np.uint16)


def _average(param: DType, options: Mapping[str, Any]) -> DType | None:
    return None if options["average"] is None else compute_dtype(param)


def _master(param: DType, options: Mapping[str, Any]) -> DType | None:
    return np.dtype(np.float32) if options["master_weights"] and param.itemsize == 2 else None


PARAM = _declare("param", "updated")
GRAD = _declare("grad", "measured")
EXP_AVG = _declare("exp_avg", "updated", _moment(0))
EXP_AVG_SQ = _declare("exp_avg_sq", "updated", _moment(1))
MAX_EXP_AVG_SQ = _declare("max_exp_avg_sq", "updated", _moment(1, needs="amsgrad"))
MASTER = _declare("master", "updated", _master, starts_as_param=True)
PACKED = _declare("packed", "updated", _packed)  # in place of the two moments
AVERAGE = _declare("average", "updated", _average, starts_as_param=True)
LOW = _declare("low", "read")
HIGH = _declare("high", "read")
MAX_ABS = _declare("max_abs", "read")
RATE = _declare("lr_scale", "read")
PENALTY = _declare("l1", "read")
FROZEN = _declare("frozen", "measured")
# With these three, a functional step leaves the parameter and the moments as they are.
PARAM_OUT = _declare("out[0]", "written")
EXP_AVG_OUT = _declare("out[1]", "written")
EXP_AVG_SQ_OUT = _declare("out[2]", "written")
HALF_OUT = _declare("half_out", "written")
# Stochastic rounding numbers the elements, by their places in an int32 array at address 0.
NUMBER = _declare("number", "read")

COUNT = len(OPERANDS)
IN_PLACE, OUT_OF_PLACE = (PARAM, EXP_AVG, EXP_AVG_SQ), (PARAM_OUT, EXP_AVG_OUT, EXP_AVG_SQ_OUT)


def mask(*accesses: Access) -> int:
    """A bit for each operand that is accessed in one of these ways."""
    return sum(1 << k for k, operand in enumerate(OPERANDS) if operand.access in accesses)


MEASURED, STORED, OUTPUTS = mask("measured"), mask("updated", "written"), mask("written")
