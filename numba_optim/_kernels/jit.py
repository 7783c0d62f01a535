"""How the shared functions are handed to Numba."""

import hashlib
from collections.abc import Callable
from typing import Any, TypeVar

from numba import extending

F = TypeVar("F", bound=Callable[..., Any])

# Numba's decorators are untyped, and an intrinsic's callers do not pass its typing context.
intrinsic: Callable[[Callable[..., Any]], Any] = extending.intrinsic


def jitable(function: F) -> F:
    """Let compiled code on any target call `function`, inlined."""
    # No fastmath, even from a caller: it would break the NaN checks and change results.
    extending.register_jitable(
        error_model="numpy", fastmath=False, forceinline=True, no_cfunc_wrapper=True
    )(function)
    return function


def rename(function: F, *settings: object) -> F:
    """Name a closure after the settings that it captured.

    Numba names symbols and cache files after the function alone, so two closures from one
    `def` could otherwise be served each other's machine code.
    """
    digest = hashlib.sha256(repr(settings).encode()).hexdigest()[:20]
    function.__qualname__ = f"{function.__name__}_{digest}"
    return function


def specialised(*settings: object) -> Callable[[F], F]:
    """`jitable` for a closure. Branches on the booleans that it captured are compiled out."""
    return lambda function: jitable(rename(function, *settings))
