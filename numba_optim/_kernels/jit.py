"""How the shared functions are handed to Numba."""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from llvmlite import ir
from numba import extending, types
from numba.core import base, typing

from . import fragments

# What the code that emits LLVM instructions is handed.
Context: TypeAlias = base.BaseContext
Builder: TypeAlias = ir.IRBuilder
Value: TypeAlias = ir.Value
Type: TypeAlias = types.Type
Signature: TypeAlias = typing.Signature

F = TypeVar("F", bound=Callable[..., Any])


class Site(NamedTuple):
    """Where an intrinsic's instructions go, and the types of its arguments and of its result."""

    context: Context
    builder: Builder
    kinds: tuple[Type, ...]
    result: Type


def intrinsic(result: Type | Callable[..., Type]) -> Callable[[Callable[..., Value]], Any]:
    """Turn `emit(site, *values)` into a function for compiled code. Integers arrive as int64.

    `result` is its type, or gives that from the arguments' types. Numba's own `intrinsic` would
    load all of Numba.
    """

    def define(emit: Callable[..., Value]) -> Callable[..., None]:
        def function(*arguments: object) -> None:
            raise NotImplementedError("only compiled code can call this")

        class Template(typing.templates.AbstractTemplate):
            key = staticmethod(function)

            def generic(self, arguments: tuple[Type, ...], keywords: object) -> Signature:
                plain = map(types.unliteral, arguments)
                kinds = [types.int64 if isinstance(k, types.Integer) else k for k in plain]
                return (result if isinstance(result, types.Type) else result(*kinds))(*kinds)

        def lower(context: Context, builder: Builder, called: Signature, args: Value) -> Value:
            value = emit(Site(context, builder, called.args, called.return_type), *args)
            return context.get_dummy_value() if value is None else value

        typing.templates.infer_global(function, types.Function(Template))
        extending.lower_builtin(function, types.VarArg(types.Any))(lower)
        return function

    return define


def jitable(function: F) -> F:
    """Let compiled code on any target call `function`, inlined."""
    # No fastmath, even from a caller: it would break the NaN checks and change results.
    extending.register_jitable(
        error_model="numpy", fastmath=False, forceinline=True, no_cfunc_wrapper=True
    )(function)
    fragments.register(function)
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


@intrinsic(types.int64)
def least(site: Site, first: Value, second: Value) -> Value:
    """`min` of two integers. Numba's own would load all its support for arrays."""
    return site.builder.select(site.builder.icmp_signed("<", first, second), first, second)


@intrinsic(types.UniTuple(types.int64, 2))
def divide(site: Site, dividend: Value, divisor: Value) -> Value:
    """`divmod` without Python's handling of signs and zero."""
    both = site.builder.udiv(dividend, divisor), site.builder.urem(dividend, divisor)
    return site.context.make_tuple(site.builder, site.result, both)
