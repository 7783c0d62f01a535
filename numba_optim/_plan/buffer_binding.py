"""The compiled half of binding a functional step, in which the caller brings every array."""

import math

from numba import types

from .._kernels import operands as op
from .._kernels.formats import BFLOAT16, COMPLEX, FLOAT16, KIND, item_size
from .._kernels.jit import jitable
from .._kernels.operands import COUNT, GRAD, HALF_OUT, PARAM
from .._kernels.records import accessor, assign, doubles_at, on_stack, words_at
from .._kernels.scalars import Group
from .._kernels.table import FORMAT_WORDS, Row
from .._native import objects as py
from .._native.compiling import Lazy
from .binding import PARAMS_CHECKED, binding_at, finish_row, fits, hand_over, open_step
from .describe import Description, describe, new_description
from .geometry import bind_operand, same_elements, select_all
from .status import FINE, REJECTED

# In the order in which they are passed. The last four may be left out, or be None.
BUFFERS = (PARAM, GRAD, op.EXP_AVG, op.EXP_AVG_SQ, *op.OUT_OF_PLACE, HALF_OUT)
IN_PLACE, OUT_OF_PLACE = (sum(1 << k for k in each) for each in (op.IN_PLACE, op.OUT_OF_PLACE))
COARSE_IS_KNOWN = 16  # a mode: the caller has been warned of a bfloat16 second moment
TARGET_SETTING = "NUMBA_OPTIM_TARGET"

group_at, new_extents = accessor(Group), on_stack(types.int64, 2 * COUNT)
_target_is_set = py.environment_has(TARGET_SETTING)


@jitable
def start_row(row: Row, param: Description, stored: int) -> None:
    """Empty the row, and give it the parameter's shape."""
    for word in range(FORMAT_WORDS):
        words_at(row)[word] = 0
    row.ndim, row.stored = param.ndim, stored
    row.used = row.on_host = row.irregular = 0
    dense = 1
    for k in range(param.ndim - 1, -1, -1):
        axis = row.layout[k]
        axis.length, axis.dense = words_at(param.shape)[k], dense
        dense *= axis.length
    select_all(row)


@jitable
def may_be_replaced(row: Row, read: int, written: int) -> bool:
    """What is read may be exactly the array that takes its place."""
    own = PARAM if read == GRAD else read
    if row.stored & OUT_OF_PLACE:
        own = op.PARAM_OUT if own == PARAM else own - op.EXP_AVG + op.EXP_AVG_OUT
    return row.stored >> read & 1 == 0 and written == own and same_elements(row, read, written)


@jitable
def may_fold(row: Row, operand: int) -> bool:
    """False if the array's elements are sure to have memory of their own."""
    for k in range(row.ndim if row.irregular >> operand & 1 else 0):
        stride, reach = abs(row.layout[k].strides[operand]), item_size(row.formats[operand])
        for other in range(row.ndim):
            axis = row.layout[other]
            if other != k and abs(axis.strides[operand]) <= stride:
                reach += abs(axis.strides[operand]) * (axis.length - 1)
        if row.layout[k].length > 1 and stride < reach:
            return True
    return False


@jitable
def add_buffer(row: Row, operand: int, found: Description, extents: list[int]) -> bool:
    """Once it is bound: whether it is sure to keep clear of the arrays that came before it."""
    extents[2 * operand], extents[2 * operand + 1] = found.low, found.high
    if row.size == 0:
        return True
    written = row.stored >> operand & 1
    clear = not (written and may_fold(row, operand))
    for other in range(operand):
        if (row.used if written else row.used & row.stored) >> other & 1 == 0:
            continue
        if found.low < extents[2 * other + 1] and extents[2 * other] < found.high:
            first, second = (other, operand) if written else (operand, other)
            clear &= may_be_replaced(row, first, second)
    return clear


@jitable
def _suits(row: Row, operand: int, found: Description, mode: int) -> bool:
    kind = found.format & KIND
    if operand == PARAM:
        row.formats[PARAM] = found.format
    if not fits(row, found) or (row.stored >> operand & 1 and found.writable <= 0):
        return False
    too_coarse = kind == FLOAT16 or (kind == BFLOAT16 and not mode & COARSE_IS_KNOWN)
    if too_coarse and (operand == op.EXP_AVG_SQ or operand == op.EXP_AVG_SQ_OUT):
        return False
    alike = operand == GRAD or (found.format ^ row.formats[PARAM]) & COMPLEX == 0
    return alike and (operand != HALF_OUT or item_size(found.format) == 2)


def _bind_buffers(self: int, arguments: int, count: int) -> int:
    """`((buffers, the bytes of a Group, step, lr), grad_scale, found_inf, mode)`."""
    binding, given = binding_at(py.int_value(self)), words_at(arguments)
    table, found, extents = binding.table, new_description(), new_extents()
    buffers, options = py.tuple_item(given[0], 0), py.tuple_item(given[0], 1)
    step, lr = py.tuple_item(given[0], 2), py.tuple_item(given[0], 3)
    mode, row, held = py.int_value(given[3]), table.rows, py.new_list(0)
    if held == 0:
        return 0
    table.ticket += 1  # even if this step is rejected, it changes the row
    plain = mode & PARAMS_CHECKED != 0 or not _target_is_set()
    plain &= py.type_of(step) == py.int_type() and options != py.none()
    status = FINE if plain and py.type_of(lr) == py.float_type() else REJECTED
    if status == FINE:
        assign(table.groups, group_at(py.bytes_of(options)))
        table.step, table.groups.lr = py.int_value(step), doubles_at(lr + py.HEAD)[0]
        if not (1 <= table.step < 2**62 and 0.0 <= table.groups.lr < math.inf):
            py.clear_error()  # of a step that overflowed
            status = REJECTED
    status = open_step(table, given[1] != py.none(), mode) if status == FINE else status
    length = py.length_of(buffers)
    has_out = length > 4 and py.tuple_item(buffers, 4) != py.none()
    for place in range(length):
        operand, buffer = BUFFERS[place], py.tuple_item(buffers, place)
        if buffer == py.none() and (operand == HALF_OUT or (place > 3 and not has_out)):
            continue
        status = describe(buffer, found, held) if status == FINE else status
        if status != FINE:
            break
        if operand == PARAM:
            start_row(row, found, (OUT_OF_PLACE if has_out else IN_PLACE) | 1 << HALF_OUT)
        bound = _suits(row, operand, found, mode) and bind_operand(row, operand, found)
        if not (bound and (add_buffer(row, operand, found, extents) or mode & PARAMS_CHECKED)):
            status = REJECTED
    row.stored &= row.used
    status = finish_row(table, row) if status == FINE else status
    return hand_over(binding, status, held, given[1], given[2])


bind_buffers = Lazy(_bind_buffers)
