"""The functional steps as a user's `@njit` function sees them.

They fill a table of one row on the stack, and take it through the functions that any other step
runs. Those are linked in and not called by address, so the user's function can be cached.
"""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

from numba import errors, float64, types
from numba.extending import overload

from .._base.arrays import Array
from .._kernels import decide
from .._kernels.formats import COMPLEX_PARTS, Format
from .._kernels.jit import Type, rename, specialised
from .._kernels.operands import EXP_AVG, EXP_AVG_SQ, GRAD, PARAM
from .._kernels.records import accessor, clear, on_stack
from .._kernels.scalars import L2, NO_EPS, Group, Rule
from .._kernels.table import NOTHING, Axis, Row, Table, Verdict, Work, axis_at, row_at
from .._kernels.variant import Variant
from .._plan.buffer_binding import IN_PLACE, add_buffer, group_at, new_extents, start_row
from .._plan.describe import new_description
from .._plan.geometry import arrange, bind_operand, settle
from .._plan.numba_arrays import describe_array, interleaved, share_a_byte
from .._plan.plan import SPARE_AXES
from .._targets.cpu.kernels import update_source
from .._targets.cpu.tiles import make_walk

work_at, verdict_at = accessor(Work), accessor(Verdict)
MISSHAPEN, OVERLAPPING = 1, 2


def _check_types(arrays: dict[str, Type], step: Type) -> None:
    for name, array in arrays.items():
        if not isinstance(array, types.Array) or not isinstance(
            array.dtype, types.Float | types.Complex
        ):
            raise errors.TypingError(
                f"{name} is {array}; compiled code takes float32 or float64 arrays, or complex ones"
            )
        is_complex, wanted = (isinstance(a.dtype, types.Complex) for a in (array, arrays["param"]))
        if is_complex != wanted and (is_complex or name != "grad"):
            raise errors.TypingError(f"{name} is {array}; it must be real or complex as param is")
        if name != "grad" and not array.mutable:
            raise errors.TypingError(f"{name} is read-only; pass a writable copy")
    if not isinstance(step, types.Integer):
        raise errors.TypingError(f"step is {step}; it must be an integer")


def allow_in_njit(function: Callable[..., None], rule: Rule, decoupled: bool, decay: float) -> None:
    """Give `function` a compiled form, with the options that come before its `*`."""

    def typed(
        param: Any, grad: Any, exp_avg: Any, exp_avg_sq: Any, step: Any, lr: Any = 1e-3,
        beta1: Any = 0.9, beta2: Any = 0.999, eps: Any = 1e-8, weight_decay: Any = decay,
    ) -> Any:  # fmt: skip
        arrays = {"param": param, "grad": grad, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
        _check_types(arrays, step)
        run = _make_run(tuple(arrays.values()), rule, decoupled)

        def compiled(
            param: Any, grad: Any, exp_avg: Any, exp_avg_sq: Any, step: Any, lr: Any = 1e-3,
            beta1: Any = 0.9, beta2: Any = 0.999, eps: Any = 1e-8, weight_decay: Any = decay,
        ) -> Any:  # fmt: skip
            if step < 1:
                raise ValueError("step must be at least 1: it counts from 1")
            if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
                raise ValueError("beta1 and beta2 must be at least 0 and less than 1")
            if not (0 <= lr < math.inf and 0 <= eps < math.inf and 0 <= weight_decay < math.inf):
                raise ValueError("lr, eps and weight_decay must be finite and at least 0")
            numbers = (
                float64(lr),
                float64(beta1),
                float64(beta2),
                float64(eps),
                float64(weight_decay),
            )
            problem = run(param, grad, exp_avg, exp_avg_sq, types.int64(step), numbers)
            if problem == MISSHAPEN:
                raise ValueError("grad, exp_avg and exp_avg_sq must have the shape of param")
            if problem == OVERLAPPING:
                raise ValueError(
                    "param, exp_avg and exp_avg_sq must not share memory, and a grad that overlaps "
                    "one of them must be exactly param; pass a copy"
                )

        return rename(compiled, function.__name__)

    overload(function, jit_options={"fastmath": False})(typed)


@functools.cache
def _make_run(arrays: tuple[Type, ...], rule: Rule, decoupled: bool) -> Callable[..., int]:
    operands = (PARAM, GRAD, EXP_AVG, EXP_AVG_SQ)
    formats = {
        k: Format(COMPLEX_PARTS.get(a.dtype.name, a.dtype.name), a.dtype.name in COMPLEX_PARTS)
        for k, a in zip(operands, arrays, strict=True)
    }
    # The options are not known until it runs, so compile in what any value could need.
    variant = Variant.of(formats, NO_EPS | L2 * (not decoupled))
    update: Callable[..., int] = specialised(variant)(update_source(variant))
    advance = decide.make_advance(rule)
    ndim, layouts = arrays[0].ndim, {array.layout for array in arrays}
    # Numba's types can prove that the walker is not needed, and it takes long to compile.
    strided = "A" in layouts or (len(layouts) > 1 and ndim > 1)
    sizes = map(ctypes.sizeof, (Group, Row, Work, Verdict, Axis * (2 * ndim + SPARE_AXES)))
    new_table = on_stack(Table, size=sum(sizes))

    @specialised(variant)
    def invoke(_: int, table: Table, row: Row, at: int, start: int, stop: int, partial: int) -> int:
        return update(table, row, at, start, stop, partial)

    walk = make_walk(invoke)

    @specialised(arrays, rule.__name__, decoupled)
    def run(p: Array, g: Array, m: Array, v: Array, step: int, numbers: tuple[float, ...]) -> int:
        table, extents = new_table(), new_extents()
        h = table.groups = group_at(table[1])
        row = table.rows = row_at(h[1])
        row.work, row.group, row.group_number = work_at(row[1]), h, 0
        table.verdict = verdict_at(row.work[1])
        row.layout = axis_at(table.verdict[1])
        row.axes = row.layout[ndim]
        table.row_count, table.counts, table.step, table.measure = 1, 0, step, NOTHING
        clear(h)
        h.lr, h.beta1, h.beta2, h.eps, h.weight_decay = numbers
        h.lr_scale, h.decoupled_weight_decay, h.correct_bias, h.step_size = (
            1.0,
            decoupled,
            1.0,
            -1.0,
        )

        found = new_description()
        start_row(row, describe_array(p, found), IN_PLACE)
        shaped, apart = bind_operand(row, PARAM, found), add_buffer(row, PARAM, found, extents)
        shaped &= bind_operand(row, GRAD, describe_array(g, found))
        apart &= add_buffer(row, GRAD, found, extents)
        shaped &= bind_operand(row, EXP_AVG, describe_array(m, found))
        apart &= add_buffer(row, EXP_AVG, found, extents)
        shaped &= bind_operand(row, EXP_AVG_SQ, describe_array(v, found))
        apart &= add_buffer(row, EXP_AVG_SQ, found, extents)
        if not shaped:
            return MISSHAPEN
        if strided:
            apart = apart or interleaved(row) or not share_a_byte(row)
        if not apart:
            return OVERLAPPING
        irregular = settle(row)
        if strided and irregular:
            arrange(row)
        table.elements = row.size
        decide.judge(table, 1.0, False)
        advance(table, 0, 1)
        if strided and row.axis_count != 0:
            walk(0, table, row, 0, row.size, 0)
        else:
            update(table, row, row.addresses, 0, row.size, 0)
        return 0

    return run
