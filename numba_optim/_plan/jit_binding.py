"""The compiled half of a step that a user's `@njit` function takes on an optimizer."""

import math

from numba import types

from .._kernels.jit import Site, Value, intrinsic
from .._kernels.records import WORD, Record, accessor, pointer, record, words_at
from .._kernels.table import NORM
from .._native.compiling import Lazy, call_lazy
from .binding import Binding, bind_whole, open_step
from .describe import description_at, new_description, unpack
from .status import FINE, REJECTED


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
class Order(Record):
    """A step's arguments and results. The addresses of packed gradients follow, 0 for None."""

    count: int
    unscales: int
    grad_scale: float
    found_inf: int  # negative if it is not given
    skipped: int
    has_norm: int
    norm: float


terms_at, order_at = accessor(Terms), accessor(Order)


@intrinsic(types.int64)
def _swap(site: Site, address: Value, value: Value) -> Value:
    return site.builder.atomic_rmw("xchg", pointer(site.builder, address, WORD), value, "acq_rel")


def _swap_word(address: int, value: int) -> int:
    return _swap(address, value)


def _step(terms_address: int, order_address: int) -> int:
    """Anything but FINE leaves the step to Python, with nothing changed."""
    terms, order, found = terms_at(terms_address), order_at(order_address), new_description()
    gate, binding, table = terms.gate, terms.gate.binding, terms.gate.binding.table
    scale_is_sound = 0.0 < order.grad_scale < math.inf and 1.0 / order.grad_scale < math.inf
    if terms.checked == 0 or order.count != table.row_count or not scale_is_sound:
        return REJECTED
    if _swap(gate.here, 1) != 0:  # Python waits for its turn, which spinning here would not
        return REJECTED
    status = open_step(table, order.unscales != 0, 0)
    status = REJECTED if gate.needs_python else status
    for slot in range(order.count):
        row, address = table.rows[slot], words_at(order[1])[slot]
        if address == 0:
            row.active = row.size = 0
        elif status == FINE:
            status = bind_whole(binding, row, unpack(description_at(address), found))
    table.grad_scale, table.found_inf = order.grad_scale, order.found_inf > 0
    if status == FINE:
        status = call_lazy(words_at(binding.run)[0], (table.here, table.ticket, 1, 0))
    order.skipped, order.norm = table.verdict.skipped, table.verdict.norm
    order.has_norm = table.measure >= NORM
    if order.has_norm and not order.norm < math.inf and gate.warns and order.found_inf < 0:
        status = REJECTED  # it has been skipped, and Python will skip it again
    _swap(gate.here, 0)
    return status


jit_step, swap_word = Lazy(_step), Lazy(_swap_word)
