"""What the GPU target needs from a vendor: a compiler, and the C functions of its runtime.

HIP mirrors CUDA's driver interface, so one set of calls serves both. They are made directly,
since Numba's wrappers cost the host several times more than the calls themselves.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata
from types import ModuleType

from ..._errors import TargetUnavailableError
from ..._plan.binding import DEVICE_ORDINAL

Source = Callable[..., None]
OUT_OF_MEMORY, NOT_READY = 2, 600


@dataclass(frozen=True, eq=False)
class Vendor:
    name: str
    api: ModuleType  # numba.hip or numba.cuda
    library: ctypes.CDLL
    symbols: Mapping[str, str]  # the vendor's name for each call that the target makes
    native_float16: bool
    default_stream: int  # its number in DLPack and in the array interface, or 0 if that is unsafe
    toolchain: Callable[[], object]  # all the versions that a code object depends on
    architecture: Callable[[int], str]
    context_of: Callable[[int], int]  # what `set_current` takes for a device
    build: Callable[[Source, int], tuple[bytes, str]]  # for a device: the code and its entry
    process: int = 0  # the one that has loaded the runtime
    caution: Callable[[], str | None] = lambda: None  # why it may not know another library's arrays

    @functools.cache  # noqa: B019  There is one for each vendor.
    def _function(self, name: str, count: int) -> Callable[..., int]:
        return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * count)(self.address(name))

    @functools.cache  # noqa: B019
    def address(self, name: str) -> int:
        return ctypes.cast(self.library[self.symbols[name]], ctypes.c_void_p).value or 0

    def attempt(self, name: str, *arguments: object) -> int:
        """Make a call, and return its error."""
        return self.cleared(self._function(name, len(arguments))(*arguments))

    def cleared(self, error: int) -> int:
        """HIP keeps a failed call's error pending, and torch's next check would raise it."""
        if error and error != NOT_READY and "clear_error" in self.symbols:
            self._function("clear_error", 0)()
        return error

    def call(self, name: str, *arguments: object) -> None:
        self.check(self.attempt(name, *arguments), self.symbols[name])

    def ask(self, name: str, *arguments: object) -> int:
        """Make a call whose first argument receives the answer."""
        answer = ctypes.c_uint64()
        self.call(name, ctypes.addressof(answer), *arguments)
        return answer.value

    def check(self, error: int, what: str) -> None:
        if error:
            kind = MemoryError if error == OUT_OF_MEMORY else RuntimeError
            raise kind(f"{what} failed on the {self.name!r} device, with error {error}")

    def refuse_fork(self) -> None:
        if os.getpid() != self.process:
            raise TargetUnavailableError(
                f"target {self.name!r} cannot run in a forked child, since a GPU's runtime "
                "does not survive fork; start the process with multiprocessing's 'spawn' method"
            )

    def device_holding(self, address: int) -> int | None:
        """None if this runtime does not know the address."""
        self.refuse_fork()
        number = ctypes.c_int(-1)
        failed = self.attempt("pointer_attribute", ctypes.byref(number), DEVICE_ORDINAL, address)
        return None if failed or number.value < 0 else number.value

    def stranger(self, message: str) -> ValueError:
        """The error for an array that the runtime does not know."""
        return ValueError(". ".join(filter(None, (message, self.caution()))))

    @contextlib.contextmanager
    def current(self, context: int) -> Iterator[None]:
        self.refuse_fork()
        previous = self.ask("get_current")
        try:
            self.call("set_current", context)
            yield
        finally:
            self.call("set_current", previous)


def versions(*packages: str) -> dict[str, str]:
    """Of those that are installed."""
    return {name: found.version for name in packages for found in metadata.distributions(name=name)}


def unavailable(name: str, cause: object, needs: str) -> TargetUnavailableError:
    if len(rivals := versions("cuda-bindings", "hip-python-interop", "hip-python-as-cuda")) > 1:
        cause = (
            f"{cause}. {' and '.join(rivals)} are both installed, and overwrite each other's "
            "files; give each vendor an environment of its own"
        )
    return TargetUnavailableError(
        f"target {name!r} cannot run: {' '.join(str(cause).split())}. It needs {needs}, and the "
        f"{name!r} extra: pip install '.[{name}]' in numba_optim's folder"
    )


def signature_of(source: Source) -> str:
    return f"void({', '.join(['int64'] * source.__code__.co_argcount)})"
