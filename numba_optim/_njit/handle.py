"""An optimizer as an argument of the user's `@njit` function.

Passing it makes an `OptimizerHandle`. `opt.step` then binds and runs in compiled code, and calls
the handle's Python only to compile a kernel, to take in edited options, or to word an error.
"""

import contextlib
import copy
import ctypes
import math
import threading
import time
import traceback
import weakref
from typing import Any, NamedTuple

import numpy as np
from numba import errors, extending, types

from .._bind.binder import AS_LEAVES, Binding, bind_whole, open_step
from .._bind.describe import Description, describe_on_stack, new_description, unpack_description
from .._bind.plan import Request
from .._bind.status import FINE, REJECTED
from .._compiler import cpython as py
from .._compiler import machine_code, memory, process
from .._compiler.arguments import HandleType, address_of_copy, float_or_none, keep_alive
from .._compiler.jit import jitable
from .._compiler.machine_code import Lazy, call, call_lazy, symbol
from .._compiler.records import Record, accessor, on_stack, record, words_at
from .._engine.engine import Engine
from .._errors import warn
from .._inputs.arrays import array_at
from .._kernels.formats import format_from_code
from .._kernels.table import NORM


@record
class SharedFields(Record):
    """What all compiled code that holds one optimizer has in common."""

    locked: int  # by the step that is running, or by Python. It must be the first field
    binding: Binding
    options: int  # the address of a `Snapshot` of `param_groups`, from when they were last checked
    warns: int  # of a norm that is not finite


def _swap_word(address: int, value: int) -> int:
    return memory.atomic_swap(address, value)


_swap = machine_code.Lazy(_swap_word)


class StepLock:
    """Python's side of `SharedFields.locked`. Only the thread with the engine's lock may enter."""

    def __init__(self, binding: Binding) -> None:
        self.fields, self.depth, self._swap = SharedFields(warns=1), 0, _swap.call
        self.fields.binding = binding
        self.handles: set[weakref.ref[Any]] = set()  # a WeakSet's callback would swallow a Ctrl-C
        self.options: py.Snapshot | None = None
        process.wait_at_fork(self)

    def in_use(self) -> bool:
        """Whether compiled code could be taking a step without Python."""
        self.handles -= {h for h in self.handles.copy() if not getattr(h(), "running", False)}
        return bool(self.handles or self.fields.locked)

    def acquire(self, blocking: bool = True) -> bool:
        return self._swap(self.fields.here, 1) == 0

    def release(self) -> None:
        self._swap(self.fields.here, 0)

    def __enter__(self) -> None:
        while self.depth == 0 and not self.acquire():
            time.sleep(0)
        self.depth += 1

    def __exit__(self, *error: object) -> None:
        self.depth -= 1
        if self.depth == 0:
            self.release()


# The state of the call that made a handle. Only while it is running are the parameters and the
# options known to be as they were checked, so in the other two each step goes through Python.
RETURNED, RUNNING, STEP_FAILED = range(3)


@record
class HandleFields(Record):
    phase: int  # it must be the first field: see `HandleType`
    shared: SharedFields
    function: int  # the address of `_take_step`
    handle: int  # the Python object
    counts: int  # as in the table


@record
class StepCall(Record):
    """One step's arguments and results."""

    count: int
    gradients: int  # points to `count` words: each gradient's packed `Description`, or 0 for None
    unscales: int
    grad_scale: float
    found_inf: int  # negative if it is not given
    skipped: int
    has_norm: int
    norm: float


class CompiledResult(NamedTuple):
    """`StepResult`, in compiled code."""

    skipped: bool
    grad_norm: float | None


_fields_at, _call_at = accessor(HandleFields), accessor(StepCall)
_new_call, _new_words = on_stack(StepCall), on_stack(types.int64, 3)
_step_name, _owner_name = (py.identity(name, name) for name in ("step", "owner"))


@jitable
def _step_without_python(fields: HandleFields, given: StepCall) -> int:
    """Anything but FINE leaves the step to Python, with nothing changed."""
    shared, binding, table = fields.shared, fields.shared.binding, fields.shared.binding.table
    scale_is_sound = 0.0 < given.grad_scale < math.inf and 1.0 / given.grad_scale < math.inf
    if given.count != table.row_count or not scale_is_sound:
        return REJECTED
    if memory.atomic_swap(shared.here, 1) != 0:  # Python can sleep until the lock is free
        return REJECTED
    # Until the lock was taken, a step on another thread could fail and so end the phase.
    if fields.phase != RUNNING or py.has_changed(shared.options):
        memory.atomic_swap(shared.here, 0)
        return REJECTED
    status, found = open_step(table, given.unscales != 0, 0), new_description()
    for slot in range(given.count):
        row, address = table.rows[slot], words_at(given.gradients)[slot]
        if address == 0:
            row.active = row.size = 0
        elif status == FINE:
            status = bind_whole(binding, row, unpack_description(address, found))
    table.grad_scale, table.found_inf = given.grad_scale, given.found_inf > 0
    if status == FINE:
        status = call_lazy(words_at(binding.run)[0], (table.here, table.version, 1, 0))
    given.skipped, given.norm = table.decision.skipped, table.decision.norm
    given.has_norm = table.measure >= NORM
    if given.has_norm and not given.norm < math.inf and shared.warns and given.found_inf < 0:
        status = REJECTED  # it has been skipped. Python will skip it again, and warn
    memory.atomic_swap(shared.here, 0)
    return status


def _raise(error: int) -> int:
    py.set_error(py.type_of(error), error)
    py.release(error)
    return -1


_raiser = Lazy(_raise)
_raiser_address = symbol("raise", _raiser.cell, read=True)


@jitable
def _step_in_python(fields: HandleFields, given: StepCall) -> bool:
    gil, words = py.take_gil(), _new_words()
    words[0], words[1] = fields.handle, py.new_int(given.here)
    answer = py.call_method(_step_name(), words.here, 2, 0)
    py.release(words[1])
    if answer == 0:
        # Only a signal handler's exception gets here. The user's compiled code may catch whatever
        # a step raises, so have Python raise this one as soon as it runs again.
        py.fetch_error(words.here, words.here + 8, words.here + 16)
        py.normalise_error(words.here, words.here + 8, words.here + 16)
        py.call_soon(_raiser_address(), words[1])
        py.release(words[0])
        py.release(words[2])
    if answer != py.true() and fields.phase == RUNNING:
        # Numba never releases the arguments of a call that raises, so let the optimizer go now.
        fields.phase = STEP_FAILED
        py.set_attribute(fields.handle, _owner_name(), py.none())
    py.release(answer)
    py.give_gil(gil)
    return answer == py.true()


def _take_step(fields_address: int, call_address: int) -> int:
    """True if the step was taken or skipped. Otherwise the caller raises `StepError`."""
    fields, given = _fields_at(fields_address), _call_at(call_address)
    taken = fields.phase == RUNNING and _step_without_python(fields, given) == FINE
    return taken or _step_in_python(fields, given)


_step_taker = Lazy(_take_step)
# Each thread's last error. They are copies, since a traceback would keep the optimizer alive.
_failures: dict[int, Exception] = {}


class StepError(RuntimeError):
    """What compiled code raises when a step has failed. Making it gives the step's own error.

    Compiled code can catch only an exception whose class and message were known when it was built.
    """

    def __new__(cls, message: str) -> Exception:  # type: ignore[misc]
        return copy.copy(_failures.get(threading.get_ident(), RuntimeError(message)))


def _check_compiled_use(engine: Engine) -> StepLock:
    """Make sure that compiled code can take the optimizer's steps, and give the lock for them."""
    if not engine.binder.binding.run:
        raise TypeError("compiled code can step only a plain optimizer whose target is 'cpu'")
    lock: StepLock = engine.step_lock or StepLock(engine.binder.binding)
    engine.step_lock, edited = lock, not lock.options or lock.options.has_changed()
    options = py.Snapshot(engine.groups.public) if edited else None  # first, to miss no edit
    engine.refresh()
    for schedule, _ in engine.called:
        raise TypeError(
            f"lr is {schedule!r}, which compiled code cannot call; use a number or one of "
            "numba_optim.schedules"
        )
    engine.parameters.check()
    if options:
        with engine.exclusive():
            lock.options, lock.fields.options = options, options.address
    return lock


class OptimizerHandle:
    """It keeps the optimizer alive while compiled code refers to it, or until a step fails."""

    def __init__(self, owner: object, engine: Engine) -> None:
        self.owner, self._weak_owner, self._engine = owner, weakref.ref(owner), weakref.ref(engine)
        _raiser.address()
        with engine.lock:
            self._lock, self._counts = _check_compiled_use(engine), engine.state.counts
            engine.parameters.note_change()
            self._fields = fields = HandleFields(function=_step_taker.address(), handle=id(self))
            fields.shared, fields.counts = self._lock.fields, self._counts.address
            self.address = fields.here
            self._start_running()

    @property
    def running(self) -> bool:
        return self._fields.phase == RUNNING

    def get_owner(self) -> object:
        if (owner := self._weak_owner()) is None:
            raise RuntimeError(
                "this optimizer is gone: it was put in a container by a call in which its step "
                "failed; keep a reference to it in Python too"
            )
        return owner

    def _start_running(self) -> None:
        self.owner, self._fields.phase = self.get_owner(), RUNNING
        self._lock.handles.add(weakref.ref(self, self._lock.handles.discard))

    def step(self, address: int) -> bool:
        """Take a step that compiled code could not. False if there can be none."""
        try:
            self._step(StepCall.from_address(address))
        except Exception as error:
            process.reraise_from_handler(error)
            if len(traceback.extract_stack(limit=2)) == 1:  # no Python has called us
                message = f"a step failed in a parallel loop, which loses exceptions: {error!r}"
                with contextlib.suppress(RuntimeWarning):  # if warnings are errors, it is lost too
                    warn(message, RuntimeWarning)
            _failures[threading.get_ident()] = copy.copy(error)
            return False
        return True

    def _step(self, given: StepCall) -> None:
        _, engine = self.get_owner(), self._engine()
        assert engine is not None
        addresses = (ctypes.c_int64 * given.count).from_address(given.gradients)
        grads = [_described_array(each) if each else None for each in addresses]
        if len(grads) != len(names := engine.parameters.names):
            raise ValueError(f"step got {len(grads)} gradients; it needs one each for {names}")
        scale = given.grad_scale if given.unscales else None
        found = None if given.found_inf < 0 else bool(given.found_inf)
        with engine.exclusive():
            _check_compiled_use(engine)
            # Serial, since the caller may itself be one of Numba's threads.
            result = engine.binder.step(grads, scale, found, AS_LEAVES, Request(serial=True))
            self._lock.fields.warns = not engine.binder.warned
            if self._fields.phase == STEP_FAILED:  # the caller has caught the error, and goes on
                self._start_running()
        given.skipped, given.has_norm = result.skipped, result.grad_norm is not None
        given.norm = result.grad_norm or 0.0


def _described_array(address: int) -> object:
    given = Description.from_address(address)
    words = (ctypes.c_int64 * (2 * given.ndim)).from_address(given[1].here)
    stored = format_from_code(given.format)
    dtype = np.dtype(f"{'c' if stored.complex else 'f'}{stored.item_size}")
    return array_at(given.address, words[: given.ndim], words[given.ndim :], dtype)


def allow_as_argument(cls: type) -> None:
    extending.typeof_impl.register(cls)(lambda value, context: HandleType())


@extending.overload_attribute(HandleType, "steps")
def _typed_steps(optimizer: Any) -> object:
    def steps(optimizer: Any) -> int:
        return words_at(_fields_at(optimizer.address).counts)[0]

    return steps


def _is_given(kind: object) -> bool:
    return not (kind is None or isinstance(kind, types.NoneType | types.Omitted))


@extending.overload_method(HandleType, "step", jit_options={"fastmath": False})
def _typed_step(optimizer: Any, grads: Any, grad_scale: Any = None, found_inf: Any = None) -> Any:
    is_tuple = isinstance(grads, types.BaseTuple)
    unscales, flagged = _is_given(grad_scale), _is_given(found_inf)
    for kind in grads if is_tuple else (grads,):
        number = kind.dtype if isinstance(kind, types.Array) else kind
        if kind != types.none and not isinstance(number, types.Float | types.Complex):
            raise errors.TypingError(
                f"a gradient is {kind}; compiled code takes an array of floats or complex numbers, "
                "a float or None for each parameter, in a flat tuple"
            )

    def step(optimizer: Any, grads: Any, grad_scale: Any = None, found_inf: Any = None) -> Any:
        described = describe_on_stack(grads) if is_tuple else describe_on_stack((grads,))
        given = _new_call()
        given.count, given.gradients = len(described), address_of_copy(described)
        given.unscales, given.grad_scale = unscales, grad_scale if unscales else 1.0
        given.found_inf = bool(found_inf) if flagged else -1
        if call(_fields_at(optimizer.address).function, (optimizer.address, given.here)) == 0:
            raise StepError("the optimizer's step failed")
        keep_alive((optimizer, grads))
        return CompiledResult(given.skipped != 0, float_or_none(given.norm, given.has_norm != 0))

    return step
