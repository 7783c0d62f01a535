"""Compiling for this machine's processor, through Numba's disk cache where that can be trusted."""

import functools
import hashlib
import pickle
import platform
import types
from collections.abc import Callable
from importlib import resources
from typing import Any

import llvmlite.binding as llvm
import numba

from .._kernels.jit import rename


def _source_digest() -> str:
    """Numba looks at a function's own file only, and would miss an edit to what it calls."""
    digest, package = hashlib.sha256(), resources.files(__name__.partition(".")[0])
    for folder in (package, package / "_kernels", package / "_targets"):
        for file in sorted(folder.iterdir(), key=lambda file: file.name):
            if file.name.endswith((".py", ".pyc")):
                digest.update(file.read_bytes())
    return digest.hexdigest()


# Taken at import: files that are upgraded later no longer match the code that is running.
SOURCE_DIGEST = _source_digest()


@functools.cache
def processor() -> tuple[str, str]:
    """The name and the features of the processor that Numba compiles for."""
    name, features = numba.config.CPU_NAME, numba.config.CPU_FEATURES
    if features is None:
        features = numba.core.codegen.get_host_cpu_features()
    return name or llvm.get_host_cpu_name(), features


def has_float16() -> bool:
    """Without these instructions LLVM would call a helper that is not there to link to."""
    return "+f16c" in processor()[1].split(",") or platform.machine() in ("arm64", "aarch64")


def _compile(function: Any, signature: str, settings: object, **options: Any) -> Any:
    # Give every build its own cache files. Numba does not lock their index, so two cold
    # processes that shared one could leave it pointing at each other's code.
    private = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, None, function.__closure__
    )
    rename(private, settings, signature, options, SOURCE_DIGEST, processor(), numba.__version__)
    options.update(error_model="numpy", boundscheck=False, fastmath=False)
    try:
        dispatcher = numba.njit(cache=True, **options)(private)
        # The name says it all, while Numba's key would pickle the closure, which never matches.
        dispatcher._cache._index_key = lambda *_: "only"
        try:
            dispatcher.compile(signature)
        except (EOFError, pickle.UnpicklingError):  # a cache file was cut short: write it anew
            dispatcher._cache.flush()
            dispatcher.compile(signature)
    except Exception:  # no folder is writable, or the disk is full
        dispatcher = numba.njit(**options)(private)
        dispatcher.compile(signature)
    _alive.append(dispatcher)
    return next(iter(dispatcher.overloads.values()))


_alive: list[Any] = []  # machine code is used by address, so it must never be collected


def c_function(function: Any, arguments: int, settings: object = (), parallel: bool = False) -> int:
    """Compile a function of int64s that returns an int64, and give its address."""
    signature = f"int64({', '.join(['int64'] * arguments)})"
    compiled = _compile(function, signature, settings, parallel=parallel, no_cpython_wrapper=True)
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_cfunc_wrapper_name))


@functools.cache
def python_function(function: Any, signature: str, settings: object = ()) -> Callable[..., Any]:
    """Compile a function to be called with exactly these types, which skips Numba's dispatch."""
    entry: Callable[..., Any] = _compile(
        function, signature, settings, no_cfunc_wrapper=True
    ).entry_point
    return entry
