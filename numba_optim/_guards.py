"""Keeping a change whole against other threads, `fork` and Ctrl-C."""

import contextlib
import os
import signal
import threading
import weakref
from collections.abc import Iterator
from typing import Any

_locks: "weakref.WeakSet[Any]" = weakref.WeakSet()
_registry = threading.RLock()
_held: list[Any] = []


def fork_safe_lock() -> Any:
    """A lock that `fork` waits for, so that a child inherits neither it nor half a step."""
    lock = threading.RLock()
    with _registry:
        _locks.add(lock)
    return lock


def _before_fork() -> None:
    # A thread that holds one lock may be waiting for another, so never wait while holding any.
    while True:
        _registry.acquire()
        for lock in list(_locks):
            if not lock.acquire(blocking=False):
                break
            _held.append(lock)
        else:
            return
        _after_fork()
        with lock:
            pass


def _after_fork() -> None:
    while _held:
        _held.pop().release()
    _registry.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the block has ended."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    arrived: list[Any] = []
    signal.signal(signal.SIGINT, lambda *details: arrived.append(details))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(*arrived[0])
