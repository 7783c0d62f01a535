"""Lending an engine to a user's compiled code, which steps it without the GIL or its lock."""

import copy
import ctypes
import threading
import time
import traceback
import weakref
from typing import TYPE_CHECKING

import numpy as np

from .._base.arrays import array_at
from .._errors import warn
from .._guards import let_through, wait_at_fork
from .._kernels.formats import Format
from .._plan.binding import AS_LEAVES, Binding
from .._plan.describe import Description
from .._plan.jit_binding import (
    RUNNING,
    STEP_FAILED,
    Gate,
    Order,
    Terms,
    jit_step,
    raise_error,
    swap_word,
)
from .._targets.protocol import Request

if TYPE_CHECKING:
    from .engine import Engine


class Turnstile:
    """Python's side of the `Gate`. It is re-entrant for the thread that has the engine's lock."""

    def __init__(self, binding: Binding) -> None:
        self.gate, self.depth = Gate(warns=1), 0
        self.gate.binding = binding
        self.loans: set[weakref.ref[Loan]] = set()  # a WeakSet's callback would swallow a Ctrl-C
        self._swap = swap_word.call
        wait_at_fork(self)

    def in_use(self) -> bool:
        """Whether compiled code could be taking a step without Python."""
        self.loans -= {each for each in self.loans.copy() if not getattr(each(), "running", False)}
        return bool(self.loans)

    def acquire(self, blocking: bool = True) -> bool:
        return self._swap(self.gate.here, 1) == 0

    def release(self) -> None:
        self._swap(self.gate.here, 0)

    def enter(self) -> None:
        while self.depth == 0 and not self.acquire():
            time.sleep(0)
        self.depth += 1

    def leave(self) -> None:
        self.depth -= 1
        if self.depth == 0:
            self.release()


# Each thread's last error. They are copies, since a traceback would keep the optimizer alive.
_failures: dict[int, Exception] = {}


class StepError(RuntimeError):
    """What compiled code raises when a step has failed. Making it gives the step's own error.

    Compiled code can catch only an exception whose class and message were known when it was built.
    """

    def __new__(cls, message: str) -> Exception:  # type: ignore[misc]
        return copy.copy(_failures.get(threading.get_ident(), RuntimeError(message)))


class Loan:
    """It keeps the optimizer alive while compiled code refers to it, or until a step fails."""

    def __init__(self, owner: object, engine: "Engine", turnstile: Turnstile) -> None:
        self.owner, self.weak_owner, self._engine = owner, weakref.ref(owner), weakref.ref(engine)
        self._counts, self._turnstile = engine.state.counts, turnstile
        raise_error.address()
        self._terms = Terms(function=jit_step.address(), phase=RUNNING, loan=id(self))
        self._terms.gate, self._terms.counts = turnstile.gate, self._counts.address
        self.address = self._terms.here
        self._enlist()

    @property
    def running(self) -> bool:
        return self._terms.phase == RUNNING

    def _enlist(self) -> None:
        self._turnstile.loans.add(weakref.ref(self, self._turnstile.loans.discard))

    def step(self, address: int) -> bool:
        """Take a step that compiled code could not. False if there can be none."""
        try:
            self._step(Order.from_address(address))
        except Exception as error:
            let_through(error)
            if len(traceback.extract_stack(limit=2)) == 1:
                message = f"a step failed in a parallel loop, which loses exceptions: {error!r}"
                warn(message, RuntimeWarning)
            _failures[threading.get_ident()] = copy.copy(error)
            return False
        return True

    def _step(self, order: Order) -> None:
        if (engine := self._engine()) is None:
            raise RuntimeError(
                "this optimizer is gone: it was put in a container by a call in which its step "
                "failed; keep a reference to it in Python too"
            )
        addresses = (ctypes.c_int64 * order.count).from_address(order[1].here)
        grads = [_array_at(each) if each else None for each in addresses]
        if len(grads) != len(names := engine.parameters.names):
            raise ValueError(f"step got {len(grads)} gradients; it needs one each for {names}")
        scale = order.grad_scale if order.unscales else None
        found = None if order.found_inf < 0 else bool(order.found_inf)
        with engine.exclusive():
            engine.refuse_lending()
            engine.parameters.check()
            # The caller may itself be one of Numba's threads.
            result = engine.binder.step(grads, scale, found, AS_LEAVES, Request(serial=True))
            self._terms.gate.warns, self._terms.gate.needs_python = not engine.binder.warned, False
            if self._terms.phase == STEP_FAILED:  # the caller has caught the error, and goes on
                self.owner, self._terms.phase = self.weak_owner(), RUNNING
                self._enlist()
        order.skipped, order.has_norm = result.skipped, result.grad_norm is not None
        order.norm = result.grad_norm or 0.0


def _array_at(address: int) -> object:
    """The array that a packed description stands for."""
    given = Description.from_address(address)
    words = (ctypes.c_int64 * (2 * given.ndim)).from_address(given[1].here)
    stored = Format.from_code(given.format)
    dtype = np.dtype(f"{'c' if stored.complex else 'f'}{stored.item_size}")
    return array_at(given.address, words[: given.ndim], words[given.ndim :], dtype)
