"""The compiled half of a step that a user's `@njit` function takes on an optimizer."""

import math

from numba import types

from .._kernels.jit import Site, Value, intrinsic, jitable
from .._kernels.records import WORD, Record, accessor, on_stack, pointer, record, words_at
from .._kernels.table import NORM
from .._native import objects as py
from .._native.compiling import Lazy, call_lazy, symbol
from .binding import Binding, bind_whole, open_step
from .describe import description_at, new_description, unpack
from .status import FINE, REJECTED

# Of the call that made a loan. Only while it is running are the parameters and the options
# known to be as they were checked, so in the other two phases each step goes through Python.
RETURNED, RUNNING, STEP_FAILED = range(3)


@record
class Gate(Record):
    """What all compiled code that holds an optimizer shares."""

    taken: int  # by the step that is running, or by Python
    binding: Binding
    needs_python: int  # for the next step: the options may have been edited
    warns: int  # of a norm that is not finite


@record
class Terms(Record):
    """One loan of the optimizer to compiled code."""

    gate: Gate
    function: int  # the address of `_step`
    phase: int
    loan: int  # the object
    counts: int  # as in the table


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


terms_at, order_at, _new_words = accessor(Terms), accessor(Order), on_stack(types.int64, 3)
_step_name, _owner_name = (py.identity(name, name) for name in ("step", "owner"))


@intrinsic(types.int64)
def _swap(site: Site, address: Value, value: Value) -> Value:
    return site.builder.atomic_rmw("xchg", pointer(site.builder, address, WORD), value, "acq_rel")


def _swap_word(address: int, value: int) -> int:
    return _swap(address, value)


@jitable
def _step_here(terms: Terms, order: Order) -> int:
    """Anything but FINE leaves the step to Python, with nothing changed."""
    gate, binding, table = terms.gate, terms.gate.binding, terms.gate.binding.table
    scale_is_sound = 0.0 < order.grad_scale < math.inf and 1.0 / order.grad_scale < math.inf
    if order.count != table.row_count or not scale_is_sound:
        return REJECTED
    if _swap(gate.here, 1) != 0:  # Python waits for its turn, which spinning here would not
        return REJECTED
    status, found = open_step(table, order.unscales != 0, 0), new_description()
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


def _raise(error: int) -> int:
    py.set_error(py.type_of(error), error)
    py.release(error)
    return -1


raise_error = Lazy(_raise)
_raiser = symbol("raise", raise_error.cell, read=True)


@jitable
def _step_in_python(terms: Terms, order: Order) -> bool:
    gil, words = py.take_gil(), _new_words()
    words[0], words[1] = terms.loan, py.new_int(order.here)
    answer = py.call_method(_step_name(), words.here, 2, 0)
    py.release(words[1])
    if answer == 0:
        # Only a signal handler's exception gets here. The user's compiled code may catch whatever
        # a step raises, so have Python raise this one as soon as it runs again.
        py.fetch_error(words.here, words.here + 8, words.here + 16)
        py.normalise_error(words.here, words.here + 8, words.here + 16)
        py.call_soon(_raiser(), words[1])
        py.release(words[0])
        py.release(words[2])
    if answer != py.true() and terms.phase == RUNNING:
        # Numba never releases the arguments of a call that raises, so let the optimizer go now.
        terms.phase = STEP_FAILED
        py.set_attribute(terms.loan, _owner_name(), py.none())
    py.release(answer)
    py.give_gil(gil)
    return answer == py.true()


def _step(terms_address: int, order_address: int) -> int:
    """Whether the step was taken, or skipped. Otherwise the caller raises `StepError`."""
    terms, order = terms_at(terms_address), order_at(order_address)
    taken = terms.phase == RUNNING and _step_here(terms, order) == FINE
    return taken or _step_in_python(terms, order)


jit_step, swap_word = Lazy(_step), Lazy(_swap_word)
