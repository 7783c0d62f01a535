"""The compiled checks that every binder shares, from the start of a step to its hand-over."""

import math

from numba import types

from .._kernels.formats import BFLOAT16, COMPLEX, KIND
from .._kernels.jit import jitable
from .._kernels.operands import GRAD, PARAM
from .._kernels.rates import rate_at
from .._kernels.records import Record, accessor, doubles_at, on_stack, record, words_at
from .._kernels.scalars import STRIDED, features_of
from .._kernels.table import FINITENESS, GROUP_NORMS, NORM, NOTHING, Row, Table, table_at
from .._native import objects as py
from .._native.compiling import call, lazily
from .describe import FAILED, FINE, REJECTED, Description
from .geometry import arranger, bind_operand, same_elements, settle

# Further statuses. From `plan.FIRST_TICKET` on, a status is the ticket of a step that is bound.
OTHER_TREE, OTHER_PARAMS, BAD_RATE = range(FAILED + 1, FAILED + 4)
# What a step's caller may say.
SKIP_NONFINITE, AS_LEAVES, PARAMS_CHECKED, UNSCALES = 1, 2, 4, 8
DEVICE_ORDINAL = 9  # the attribute of a pointer, in HIP and in CUDA


@record
class Binding(Record):
    table: int
    run: int  # the cell of a `Lazy` that takes small steps at once, or 0
    spans: int  # the address of sorted pairs: where memory that the step writes starts and stops
    span_count: int
    device_query: int  # as in `Target`
    device_number: int


binding_at, _new_number = accessor(Binding), on_stack(types.int32)


@jitable
def fits(row: Row, found: Description) -> bool:
    """Whether the kernels can take this format for the row's gradient."""
    return (
        0 < found.format & KIND <= BFLOAT16
        and found.format & COMPLEX <= row.formats[PARAM] & COMPLEX
    )


@jitable
def finish_row(row: Row) -> int:
    if not settle(row):
        return FINE
    function = arranger()
    return function if function < 0 else call(function, (row.here,))


@jitable
def bind_gradient(binding: Binding, row: Row, found: Description) -> int:
    """Make `found` the gradient of the part of the row that is selected."""
    if not (fits(row, found) and bind_operand(row, GRAD, found)):
        return REJECTED
    if found.on_host == 0 and row.size > 0:  # its memory may be gone, or on another device
        number = _new_number()
        failed = call(binding.device_query, (number.here, DEVICE_ORDINAL, found.address))
        if failed & 0xFFFF_FFFF or number[0] != binding.device_number:
            return REJECTED
    spans = words_at(binding.spans)
    first, count = 0, binding.span_count  # bisect for the first span that ends after `low`
    while count > 1:
        half = count >> 1
        first += half * (spans[2 * (first + half) - 1] <= found.low)
        count -= half
    near = count > 0 and found.low < found.high and found.trusted == 0
    if near and spans[2 * first] < found.high and found.low < spans[2 * first + 1]:  # noqa: SIM102
        if not same_elements(row, GRAD, PARAM):
            return REJECTED
    return finish_row(row)


def _follow_schedules(address: int) -> int:
    table = table_at(address)
    for index in range(table.group_count):
        group = table.groups[index]
        if group.schedule != 0:
            group.lr = rate_at(doubles_at(group.schedule), 1.0 * words_at(table.counts)[0])
    return FINE


_scheduler = lazily(_follow_schedules)


@jitable
def survey(table: Table, mode: int) -> int:
    """With the rows bound, settle what follows from the groups' numbers."""
    measure, scheduled = FINITENESS if mode & SKIP_NONFINITE else NOTHING, False
    for index in range(table.group_count):
        group = table.groups[index]
        if group.schedule != 0 and not scheduled:
            function, scheduled = _scheduler(), True
            if function < 0:
                return function
            call(function, (table.here,))
        if not group.lr * group.lr_scale < math.inf:
            return BAD_RATE
        group.features = features_of(group, mode & UNSCALES != 0)
        if group.max_grad_norm + group.max_group_norm > 0.0:
            measure = NORM if group.max_grad_norm > 0.0 else GROUP_NORMS
        elif group.skip_nonfinite > 0.0 and measure == NOTHING:
            measure = FINITENESS
    elements = 0
    for index in range(table.row_count):
        row = table.rows[index]
        row.features = row.group.features | STRIDED * (row.axis_count != 0)
        elements += row.size
    table.measure, table.elements = measure, elements
    return FINE


@jitable
def note(held: int, number: int) -> bool:
    """Append an integer to a list."""
    item = py.new_int(number)
    appended = item != 0 and py.append(held, item) == 0
    py.release(item)
    return appended


@jitable
def hand_over(binding: Binding, status: int, held: int, scale: int, found: int, mode: int) -> int:
    """End a call from Python, which gets one of three answers.

    True: the step was taken. False: it has run, and the table's verdict tells more. Otherwise
    `held`, the list that keeps the arrays alive, with a status as its last item.
    """
    table = table_at(binding.table)
    if status == FINE:
        unscales = scale != py.none()
        table.grad_scale = doubles_at(scale + py.HEAD)[0] if unscales else 1.0
        table.found_inf = found == py.true()
        status = survey(table, mode | UNSCALES * unscales)
    if status == FINE:
        status = table.ticket
        if binding.run != 0:
            run = words_at(binding.run)[0]
            if run < 0:
                status = run
            elif call(run, (table.here, status, 0, 0)) == FINE:
                answer = py.false() if table.verdict.skipped or table.measure >= NORM else py.true()
                py.retain(answer)
                py.release(held)
                return answer
    if status == FAILED or not note(held, status):
        py.release(held)
        return 0
    return held
