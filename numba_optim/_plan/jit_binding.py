"""The compiled half of a step that a user's `@njit` function takes on an optimizer."""

import math

from llvmlite import ir
from numba import types

from .._kernels.jit import Builder, Context, Signature, Type, Value, intrinsic
from .._kernels.records import WORD, Record, accessor, pointer, record, words_at
from .._kernels.table import NORM, table_at
from .._native.compiling import Lazy, call
from .binding import UNSCALES, Binding, bind_gradient, survey
from .describe import FINE, REJECTED, Word, new_description, word_at
from .geometry import select_all


@record
class Gate(Record):
    """What all compiled code that holds an optimizer shares."""

    taken: int  # by the step that is running, or by Python
    binding: Binding
    needs_python: int  # for every step: a function is the rate
    warns: int  # of a norm that is not finite


@record
class Terms(Record):
    """One loan of the optimizer to compiled code."""

    gate: Gate
    function: int  # the address of `_step`
    checked: int  # the call that checked the parameters and the options is still running


@record
class Given(Record):
    """A gradient. Its shape and its strides follow."""

    address: int
    format: int
    ndim: int


@record
class Order(Record):
    """A step's arguments and results. The addresses of its gradients follow, 0 for None."""

    count: int
    unscales: int
    grad_scale: float
    found_inf: int  # negative if it is not given
    skipped: int
    has_norm: int
    norm: float


terms_at, given_at, order_at = accessor(Terms), accessor(Given), accessor(Order)


@intrinsic
def _swap(address: Type, value: Type) -> tuple[Signature, object]:
    def emit(context: Context, builder: Builder, _: Signature, args: list[Value]) -> ir.Value:
        return builder.atomic_rmw("xchg", pointer(builder, args[0], WORD), args[1], "acq_rel")

    return types.int64(types.int64, types.int64), emit


def _swap_word(address: int, value: int) -> int:
    return _swap(address, value)


def _step(terms_address: int, order_address: int) -> int:
    """Anything but FINE leaves the step to Python, with nothing changed."""
    terms, order, found = terms_at(terms_address), order_at(order_address), new_description()
    gate = terms.gate
    binding = gate.binding
    table = table_at(binding.table)
    scale_is_sound = 0.0 < order.grad_scale < math.inf and 1.0 / order.grad_scale < math.inf
    if terms.checked == 0 or order.count != table.row_count or not scale_is_sound:
        return REJECTED
    if _swap(gate.here, 1) != 0:  # Python waits for its turn, which spinning here would not
        return REJECTED
    table.ticket += 1
    status = REJECTED if gate.needs_python else FINE
    found.unit, found.on_host, found.trusted = 1, 1, 0
    for slot in range(order.count):
        row, address = table.rows[slot], words_at(order[1])[slot]
        if address == 0:
            row.active = row.size = 0
        elif status == FINE:
            given = given_at(address)
            shape: Word = word_at(given[1])
            found.address, found.format, found.ndim = given.address, given.format, given.ndim
            found.shape, found.strides = shape, shape[given.ndim]
            select_all(row)
            status = bind_gradient(binding, row, found)
    table.grad_scale, table.found_inf = order.grad_scale, order.found_inf > 0
    status = survey(table, UNSCALES * order.unscales) if status == FINE else status
    run = words_at(binding.run)[0]
    if status == FINE:
        status = run if run < 0 else call(run, (table.here, table.ticket, 1, 0))
    order.skipped, order.has_norm, order.norm = (
        table.verdict.skipped,
        table.measure >= NORM,
        table.verdict.norm,
    )
    if order.has_norm and not order.norm < math.inf and gate.warns and order.found_inf < 0:
        status = REJECTED  # it has been skipped, and Python will skip it again
    _swap(gate.here, 0)
    return status


jit_step, swap_word = Lazy(_step), Lazy(_swap_word)
