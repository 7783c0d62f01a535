"""Lending an engine to a user's compiled code, which steps it without the GIL or its lock."""

import ctypes
import time
import traceback
import weakref
from typing import TYPE_CHECKING

import numpy as np

from .._base.arrays import array_at
from .._errors import warn
from .._guards import wait_at_fork
from .._kernels.formats import Format
from .._plan.binding import AS_LEAVES, Binding
from .._plan.describe import Description
from .._plan.jit_binding import Gate, Order, Terms, jit_step, swap_word
from .._targets.protocol import Request

if TYPE_CHECKING:
    from .engine import Engine


class Turnstile:
    """Python's side of the `Gate`. It is re-entrant for the thread that has the engine's lock."""

    def __init__(self, binding: Binding) -> None:
        self.gate, self.depth = Gate(warns=1), 0
        self.gate.binding = binding
        self.loans: weakref.WeakSet[Loan] = weakref.WeakSet()
        self._swap = swap_word.call
        wait_at_fork(self)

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


class Loan:
    """It keeps the optimizer alive for as long as compiled code refers to it."""

    def __init__(self, owner: object, engine: "Engine", turnstile: Turnstile) -> None:
        self.owner, self._engine = owner, engine
        self._terms = Terms(function=jit_step.address(), checked=1)
        self._terms.gate, self.address = turnstile.gate, self._terms.here
        turnstile.loans.add(self)

    def step(self, address: int) -> None:
        """Take a step that compiled code could not, or say why there can be none."""
        order, engine = Order.from_address(address), self._engine
        try:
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
                self._terms.gate.warns = not engine.binder.warned
        except Exception as error:
            if len(traceback.extract_stack(limit=2)) == 1:
                message = f"a step failed in a parallel loop, which loses exceptions: {error!r}"
                warn(message, RuntimeWarning)
            raise
        order.skipped, order.has_norm = result.skipped, result.grad_norm is not None
        order.norm = result.grad_norm or 0.0


def _array_at(address: int) -> object:
    """The array that a packed description stands for."""
    given = Description.from_address(address)
    words = (ctypes.c_int64 * (2 * given.ndim)).from_address(given[1].here)
    stored = Format.from_code(given.format)
    dtype = np.dtype(f"{'c' if stored.complex else 'f'}{stored.item_size}")
    return array_at(given.address, words[: given.ndim], words[given.ndim :], dtype)
