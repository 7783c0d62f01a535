"""How the shared functions are handed to Numba."""

import hashlib
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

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


def intrinsic(define: Callable[..., tuple[Signature, Any]]) -> Any:
    """A function for compiled code, as with Numba's `intrinsic`, which would load all of Numba.

    `define` takes the arguments' types, and gives the signature and what emits the instructions.
    """

    def function(*arguments: object) -> None:
        raise NotImplementedError("only compiled code can call this")

    class Template(typing.templates.AbstractTemplate):
        key = staticmethod(function)

        def generic(self, arguments: tuple[Type, ...], keywords: object) -> Signature:
            return define(*map(types.unliteral, arguments))[0]

    def lower(context: Context, builder: Builder, signature: Signature, args: list[Value]) -> Value:
        result = define(*signature.args)[1](context, builder, signature, args)
        return context.get_dummy_value() if result is None else result

    typing.templates.infer_global(function, types.Function(Template))
    extending.lower_builtin(function, types.VarArg(types.Any))(lower)
    return function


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


@intrinsic
def least(first: Type, second: Type) -> tuple[Signature, object]:
    """`min` of two integers. Numba's own would load all its support for arrays."""

    def emit(context: Context, builder: Builder, _: Signature, args: list[Value]) -> Value:
        return builder.select(builder.icmp_signed("<", *args), *args)

    return types.int64(types.int64, types.int64), emit


@intrinsic
def divide(dividend: Type, divisor: Type) -> tuple[Signature, object]:
    """`divmod` without Python's handling of signs and zero."""
    result = types.UniTuple(types.int64, 2)

    def emit(context: Context, builder: Builder, _: Signature, args: list[Value]) -> Value:
        return context.make_tuple(builder, result, [builder.udiv(*args), builder.urem(*args)])

    return result(types.int64, types.int64), emit
