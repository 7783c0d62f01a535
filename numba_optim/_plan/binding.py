"""The compiled checks that every binder shares, from the start of a step to its hand-over."""

import math

from numba import types

from .._kernels.formats import BFLOAT16, COMPLEX, KIND, item_size
from .._kernels.jit import jitable
from .._kernels.operands import GRAD, PARAM
from .._kernels.rates import rate_at
from .._kernels.records import Record, accessor, doubles_at, on_stack, record, words_at
from .._kernels.scalars import features_of
from .._kernels.table import FINITENESS, GROUP_NORMS, NORM, NOTHING, Row, Table, table_at
from .._native import objects as py
from .._native.compiling import call, call_lazy, lazily
from .describe import Description, keep
from .geometry import arranger, bind_operand, lies_like, same_elements, select_all, settle
from .status import BAD_RATE, FAILED, FINE, REJECTED

# What a step's caller may say.
SKIP_NONFINITE, AS_LEAVES, PARAMS_CHECKED = 1, 2, 4
DEVICE_ORDINAL = 9  # the attribute of a pointer, in HIP and in CUDA


@record
class Binding(Record):
    table: Table
    run: int  # the cell of a `Lazy` that takes small steps at once, or 0
    gaps: int  # the address of sorted pairs: the ranges of memory that the step does not write
    gap_count: int
    last_gap: int  # gradients mostly lie together
    device_query: int  # as in `Target`
    device_number: int


binding_at, _new_number = accessor(Binding), on_stack(types.int32)


def _follow_schedules(address: int) -> int:
    table = table_at(address)
    for index in range(table.group_count):
        group = table.groups[index]
        if group.schedule != 0:
            group.lr = rate_at(doubles_at(group.schedule), 1.0 * words_at(table.counts)[0])
    return FINE


_scheduler = lazily(_follow_schedules)


@jitable
def open_step(table: Table, unscales: bool, mode: int) -> int:
    """Take a new ticket, and settle what follows from the groups' numbers."""
    table.ticket, table.elements, scheduled = table.ticket + 1, 0, False
    table.measure = FINITENESS if mode & SKIP_NONFINITE else NOTHING
    for index in range(table.group_count):
        group = table.groups[index]
        if group.schedule != 0 and not scheduled:
            scheduled, status = True, call_lazy(_scheduler(), (table.here,))
            if status != FINE:
                return status
        if not group.lr * group.lr_scale < math.inf:
            return BAD_RATE
        group.features = features_of(group, unscales)
        if group.max_grad_norm + group.max_group_norm > 0.0:
            table.measure = NORM if group.max_grad_norm > 0.0 else GROUP_NORMS
        elif group.skip_nonfinite > 0.0 and table.measure == NOTHING:
            table.measure = FINITENESS
    return FINE


@jitable
def fits(row: Row, found: Description) -> bool:
    """Whether the kernels can take this format for the row's gradient."""
    floating = 0 < found.format & KIND <= BFLOAT16
    return floating and found.format & COMPLEX <= row.formats[PARAM] & COMPLEX


@jitable
def finish_row(table: Table, row: Row) -> int:
    row.features = table.groups[row.group].features
    table.elements += row.size
    return call_lazy(arranger(), (row.here,)) if settle(row) else FINE


@jitable
def _in_a_gap(binding: Binding, low: int, high: int) -> bool:
    """Whether the step writes nothing in this range."""
    gaps, gap, count = words_at(binding.gaps), binding.last_gap, binding.gap_count
    if gaps[2 * gap] <= low and high <= gaps[2 * gap + 1]:
        return True
    gap = 0
    while count > 1:  # bisect for the last one that starts at or before `low`
        half = count >> 1
        gap, count = gap + half * (gaps[2 * (gap + half)] <= low), count - half
    binding.last_gap = gap
    return high <= gaps[2 * gap + 1]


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
    apart = row.size == 0 or found.trusted != 0 or _in_a_gap(binding, found.low, found.high)
    return finish_row(binding.table, row) if apart or same_elements(row, GRAD, PARAM) else REJECTED


@jitable
def bind_whole(binding: Binding, row: Row, found: Description) -> int:
    """`bind_gradient` for all of a row. If it was flat and stays so, only an address changes."""
    address, size, table = found.address, item_size(found.format), binding.table
    flat = row.active == 1 and row.compact | row.irregular | address & (size - 1) == 0
    stays = flat and found.on_host & row.on_host >> GRAD != 0 and lies_like(row, GRAD, found)
    if not (stays and _in_a_gap(binding, address, address + size * row.size)):
        select_all(row)
        return bind_gradient(binding, row, found)
    row.addresses[GRAD], row.features = address, table.groups[row.group].features
    table.elements += row.size
    return FINE


@jitable
def hand_over(binding: Binding, status: int, held: int, scale: int, found: int) -> int:
    """End a call from Python, which gets one of three answers.

    True: the step was taken. False: it has run, and the table's verdict tells more. Otherwise
    `held`, the list that keeps the arrays alive, with a status as its last item.
    """
    table = binding.table
    if status == FINE:
        table.grad_scale = doubles_at(scale + py.HEAD)[0] if scale != py.none() else 1.0
        table.found_inf, status = found == py.true(), table.ticket
        run = words_at(binding.run)[0] if binding.run != 0 else 0
        if run < 0:
            status = run
        elif run > 0 and call(run, (table.here, status, 0, 0)) == FINE:
            answer = py.false() if table.verdict.skipped or table.measure >= NORM else py.true()
            py.retain(answer)
            py.release(held)
            return answer
    if status != FAILED and keep(held, py.new_int(status)) != 0:
        return held
    py.release(held)
    return 0
