"""Lending an engine to a user's compiled code, which steps it without the GIL or its lock."""

import time
import traceback
import types
import weakref
from typing import TYPE_CHECKING

import numpy as np

from .._errors import warn
from .._guards import wait_at_fork
from .._kernels.formats import COMPLEX_PARTS, Format
from .._plan.binding import AS_LEAVES, Binding
from .._plan.describe import Word
from .._plan.jit_binding import Gate, Given, Order, Terms, jit_step, swap_word
from .._targets.protocol import Request

if TYPE_CHECKING:
    from .engine import Engine

COMPLEX_OF = {real: name for name, real in COMPLEX_PARTS.items()}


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
        self.owner, self._engine, self._terms = (
            owner,
            engine,
            Terms(function=jit_step.address(), checked=1),
        )
        self._terms.gate, self.address = turnstile.gate, self._terms.here
        turnstile.loans.add(self)

    def step(self, address: int) -> None:
        """Take a step that compiled code could not, or say why there can be none."""
        order, engine = Order.from_address(address), self._engine
        try:
            addresses = (Word.from_address(order[1].here)[k].value for k in range(order.count))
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
                warn(
                    f"a step failed in a parallel loop, which loses exceptions: {error!r}",
                    RuntimeWarning,
                )
            raise
        order.skipped, order.has_norm = result.skipped, result.grad_norm is not None
        order.norm = result.grad_norm or 0.0


def _array_at(address: int) -> object:
    given = Given.from_address(address)
    words = tuple(Word.from_address(given[1].here)[k].value for k in range(2 * given.ndim))
    stored = Format.from_code(given.format)
    dtype = np.dtype(COMPLEX_OF[stored.name] if stored.complex else stored.name)
    interface = {"version": 3, "data": (given.address, True), "typestr": dtype.str}
    interface.update(shape=words[: given.ndim], strides=words[given.ndim :])
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))
