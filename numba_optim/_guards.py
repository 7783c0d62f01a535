"""Keeping a change whole against other threads, `fork` and signal handlers."""

import _signal  # `signal` wraps this in Python that would swallow a handler's ValueError
import contextlib
import ctypes
import functools
import os
import signal
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Protocol

from numba.core.compiler_lock import global_compiler_lock


class Lock(Protocol):
    def acquire(self, blocking: bool = ...) -> bool: ...
    def release(self) -> None: ...


# Not a WeakSet, whose callback is Python code: a Ctrl-C that arrives in one is lost.
_locks: "set[weakref.ref[Lock]]" = set()
_registry = threading.RLock()
_held: list[Lock] = []


def fork_safe_lock() -> "threading.RLock":
    """A lock that `fork` waits for, so that a child inherits neither it nor half a step."""
    lock = threading.RLock()
    wait_at_fork(lock)
    return lock


def wait_at_fork(lock: Lock) -> None:
    with _registry:
        _locks.add(weakref.ref(lock, _locks.discard))


def _before_fork() -> None:
    # A thread that holds one lock may be waiting for another, so never wait while holding any.
    while True:
        global_compiler_lock.acquire()  # a child could never compile if it inherited this one
        _registry.acquire()
        for lock in filter(None, [reference() for reference in _locks.copy()]):
            if not lock.acquire(blocking=False):
                break
            _held.append(lock)
        else:
            return
        _let_go()
        if lock.acquire():
            lock.release()


def _let_go() -> None:
    while _held:
        _held.pop().release()
    _registry.release()
    global_compiler_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_let_go, after_in_child=_let_go)

_SIGNALS = sorted(map(int, signal.valid_signals()))
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else None
_Action = ctypes.c_int64 * 32  # room for any system's `struct sigaction`
_get_c_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_c_handler = ctypes.PYFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


def _set_handler(number: int, handler: Callable[..., object]) -> None:
    """`signal.signal`, but keep what C code has installed over Python's handler, and its flags."""
    if _sigaction:
        _sigaction(number, None, action := _Action())
        put_back = functools.partial(_sigaction, number, action, None)
    else:
        put_back = functools.partial(_set_c_handler, number, _get_c_handler(number))
    try:
        _signal.signal(number, handler)
    finally:
        put_back()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back every signal handler that is written in Python until the block has ended.

    A handler may raise or save at any line. It must not find half a change, and its exception
    must not land where a library would swallow it or take it for one of its own.
    """
    main = threading.get_ident() == threading.main_thread().ident  # no other thread runs them
    handlers = {n: h for n in _SIGNALS if callable(h := _signal.getsignal(n))} if main else {}
    arrived: dict[int, FrameType | None] = {}
    holding = True

    def defer(number: int, frame: FrameType | None) -> None:
        if holding:
            arrived[number] = frame
        else:  # another handler raised before this one was put back
            _set_handler(number, handlers[number])
            handlers[number](number, frame)

    try:
        for number in handlers:
            _set_handler(number, defer)
        yield
    finally:
        holding = False
        with contextlib.ExitStack() as late:  # so that all run, even if one raises
            for number, frame in reversed(arrived.items()):
                late.callback(handlers[number], number, frame)
            for number, handler in handlers.items():
                if _signal.getsignal(number) is defer:
                    _set_handler(number, handler)


def let_through(error: BaseException) -> None:
    """Raise `error` again if a signal handler raised it. It is no fault of what was being tried."""
    handlers = [getattr(h, "func", h) for h in map(_signal.getsignal, _SIGNALS) if callable(h)]
    codes = {getattr(f, "__code__", None) for h in handlers for f in (h, type(h).__call__)}
    # The frame that caught it may itself be running inside a handler.
    below = error.__traceback__.tb_next if error.__traceback__ else None
    if any(frame.f_code in codes for frame, _ in traceback.walk_tb(below)):
        raise error
