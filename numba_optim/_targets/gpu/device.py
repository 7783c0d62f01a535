"""One GPU: its kernels, its memory, and scripts of calls to its runtime."""

import ctypes
import functools
import os
import struct
import weakref
from collections.abc import Callable

import numpy as np
from numba import types
from numba.core.compiler_lock import global_compiler_lock

from ..._base.arrays import Array, View
from ..._guards import uninterrupted
from ..._kernels.records import on_stack, words_at
from ..._native.cache import cached, digest
from ..._native.compiling import Lazy, call
from .kernels import THREADS, Dialect
from .vendor import Source, Vendor

BYTE = np.dtype(np.uint8)
CALL_WORDS = 12  # a function's address, and room for the arguments of a launch
STALE = -1
Call = tuple[int, ...]
_new_context = on_stack(types.int64)


def _play(script: int, ticket: int) -> int:
    """Make all the calls of a script, with no room for a signal handler between two of them.

    It starts with where its ticket is, the calls that get and set the current device, the device,
    and the number of calls. Returns 0, STALE or the runtime's error.
    """
    head, previous = words_at(script), _new_context()
    if words_at(head[0])[0] != ticket:
        return STALE
    previous[0] = 0
    error = call(head[1], (previous.here,)) & 0xFFFF_FFFF
    elsewhere = previous[0] != head[3]
    if elsewhere and error == 0:
        error = call(head[2], (head[3],)) & 0xFFFF_FFFF
    for number in range(head[4]):
        if error == 0:
            w = words_at(script + 8 * CALL_WORDS * (1 + number))
            error = call(w[0], (w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11]))
            error &= 0xFFFF_FFFF
    if elsewhere:
        call(head[2], (previous[0],))
    return error  # type: ignore[no-any-return]


def _copy_words(to: int, source: int, count: int) -> int:
    for k in range(count):
        words_at(to)[k] = words_at(source)[k]
    return 0


player, copier = Lazy(_play), Lazy(_copy_words)


class Launch:
    """A kernel with its arguments, made once in the form that the runtime takes."""

    def __init__(self, device: "Device", kernel: int, blocks: int, *arguments: int) -> None:
        self._values = (ctypes.c_int64 * len(arguments))(*arguments)
        places = (ctypes.addressof(self._values) + 8 * k for k in range(len(arguments)))
        self._places = (ctypes.c_int64 * len(arguments))(*places)
        self._head = device.vendor.address("launch"), kernel, blocks, 1, 1, THREADS, 1, 1, 0

    def on(self, stream: int) -> Call:
        return *self._head, stream, ctypes.addressof(self._places), 0


class Owned:
    """Something of the runtime's, which is given back when this object goes."""

    def __init__(self, device: "Device", handle: int, release: str) -> None:
        self.handle = handle
        weakref.finalize(self, device.release, release, handle).atexit = False


class Device:
    def __init__(self, vendor: Vendor, number: int) -> None:
        self.vendor, self.number, self.context = vendor, number, vendor.context_of(number)
        self._kernels: dict[object, int] = {}

    def kernel(self, source: Callable[..., Source], *settings: object) -> int:
        """The handle of a kernel of `kernels`, which is compiled once for each architecture."""
        key, vendor = (source.__name__, *(getattr(s, "__name__", s) for s in settings)), self.vendor
        if key not in self._kernels:
            dialect, number = Dialect(vendor.api, vendor.native_float16), self.number
            # `current` also puts the caller's device back, which numba-hip 0.1's build does not.
            with uninterrupted(), global_compiler_lock, vendor.current(self.context):
                built_by = vendor.toolchain(), vendor.architecture(number)
                name = f"{vendor.name}_{digest(key, built_by)}"
                code, entry = cached(name, lambda: vendor.build(source(dialect, *settings), number))
                module = vendor.ask("load_module", code)
                self._kernels[key] = vendor.ask("find_function", module, entry.encode())
                _images.append(code)
        return self._kernels[key]

    def release(self, function: str, handle: int) -> None:
        """Freeing memory first lets the device finish, so no step can lose what it is using."""
        if os.getpid() == self.vendor.process:
            with self.vendor.current(self.context):
                self.vendor.call(function, handle)

    def _acquire(self, function: str, release: str, *arguments: int) -> Owned:
        with self.vendor.current(self.context):
            return Owned(self, self.vendor.ask(function, *arguments), release)

    def allocate(self, size: int) -> View:
        memory = self._acquire("allocate", "free", max(size, 1))
        return View(memory.handle, (max(size, 1),), (1,), BYTE, memory, on_device=True)

    def pinned(self, size: int) -> Array:
        """Host memory that asynchronous copies can use."""
        memory = self._acquire("allocate_pinned", "free_pinned", size, 0)
        block = (ctypes.c_uint8 * size).from_address(memory.handle)
        block.owner = memory  # type: ignore[attr-defined]
        return np.frombuffer(memoryview(block), BYTE)

    def event(self) -> Owned:
        return self._acquire("new_event", "destroy_event", 2)  # without timing

    def script(self, ticket: int, calls: list[Call]) -> bytes:
        """`ticket` is the address of the table's ticket."""
        address = self.vendor.address
        head = ticket, address("get_current"), address("set_current"), self.context, len(calls)
        return b"".join([_pack(*each, *_PADDING[len(each)]) for each in (head, *calls)])

    def play(self, script: bytes, ticket: int) -> bool:
        """False if the ticket is stale, and nothing was done."""
        error = player.call(script, ticket)
        if error > 0:
            self.vendor.check(self.vendor.cleared(error), "a step")
        return error == 0


_images: list[bytes] = []  # a runtime may read a code object only when it is first launched
_pack = struct.Struct(f"{CALL_WORDS}Q").pack
_PADDING = [(0,) * (CALL_WORDS - length) for length in range(CALL_WORDS + 1)]
device_of = functools.cache(Device)
