"""Compiled code on disk, for the CPU and for GPUs: safe to share, checked, and never stale."""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, TypeVar

import llvmlite
import numba
import numpy as np
from numba.misc.appdirs import user_cache_dir

T = TypeVar("T")
CHECKSUM_BYTES = hashlib.sha256().digest_size
# Numba's settings with these in their names change no code. Any other one is taken to.
HARMLESS_SETTINGS = "NUMBA_OPTIM", "THREAD", "CACHE", "WARN", "COLOR"

# The package's modules as they were imported. A reload of this module must not forget them.
_imported: dict[ModuleType, Any] = globals().get("_imported", {})
_source_digest = globals().get("_source_digest", hashlib.sha256())


def note_modules(package: str) -> None:
    """Take the package's code into every key. Files that change later are not what is running."""
    for name in sorted(name for name in list(sys.modules) if name.startswith(f"{package}._")):
        if (module := sys.modules[name]) not in _imported:
            spec: Any = module.__spec__
            _imported[module], loader = spec, spec.loader
            source = loader.get_source(spec.name) or repr(_meaning(loader.get_code(spec.name)))
            _source_digest.update(source.encode())


def _meaning(value: object) -> object:
    """Bytecode without what differs between runs: its file's path, and the order of its sets."""
    if isinstance(value, CodeType):
        names = value.co_names, value.co_varnames, value.co_freevars
        return value.co_code, names, list(map(_meaning, value.co_consts))
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def _numba_settings() -> list[tuple[str, str]]:
    """Numba reads its environment variables again when it compiles, so they count too."""
    settings = {name: value for name, value in vars(numba.config).items() if name.isupper()}
    settings |= {name: value for name, value in os.environ.items() if name.startswith("NUMBA_")}
    return sorted(
        (name, repr(value))
        for name, value in settings.items()
        if not any(word in name for word in HARMLESS_SETTINGS)
    )


# The layout of Python's objects is compiled in, and differs in free-threaded and debug builds.
_TOOLCHAIN = (
    (sys.hexversion, getattr(sys, "abiflags", ""), object.__basicsize__, sys.flags.optimize),
    (numba.__version__, llvmlite.__version__, np.__version__),
    _numba_settings(),  # LLVM is set up once, with the settings of that time
)


def source_digest() -> str:
    return str(_source_digest.hexdigest())


def digest(*key: object) -> str:
    """A name for the code that this package, this toolchain and `key` determine."""
    for module, spec in _imported.items():
        if module.__spec__ is not spec:
            raise RuntimeError(
                f"{module.__name__} has been reloaded, so new machine code might not fit the code "
                "that is running; restart Python"
            )
    whole = source_digest(), _TOOLCHAIN, _numba_settings(), key
    return hashlib.sha256(repr(whole).encode()).hexdigest()[:32]


def _candidate_folders() -> Iterator[Path]:
    """Those that Numba uses, in its order. Numba's own search needs a source file on disk."""
    if numba.config.CACHE_DIR:
        yield Path(numba.config.CACHE_DIR, "numba_optim")
    if not getattr(sys, "frozen", False):  # a bundled program may be unpacked anew at each start
        yield Path(__file__).with_name("__pycache__")
    yield Path(user_cache_dir("numba", appauthor=False), "numba_optim")


@functools.cache
def folder() -> Path | None:
    """The first folder that can be written, if there is one."""
    for place in map(Path.absolute, _candidate_folders()):
        with contextlib.suppress(OSError):
            place.mkdir(parents=True, exist_ok=True)
            (probe := _draft_in(place)).write_bytes(b"probe")
            probe.unlink()
            return place
    return None


def _draft_in(place: Path) -> Path:
    """Not from `tempfile`, which on Windows retries for hours in a protected folder."""
    return place / f"{os.urandom(8).hex()}.tmp"


def _read(file: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        whole = file.read_bytes()
        checksum, content = whole[:CHECKSUM_BYTES], whole[CHECKSUM_BYTES:]
        if hashlib.sha256(file.name.encode() + content).digest() == checksum:
            return content
    return None


def _write(file: Path, content: bytes) -> None:
    """A full disk only means that the next process compiles again."""
    draft = _draft_in(file.parent)
    with contextlib.suppress(OSError):
        try:
            draft.write_bytes(hashlib.sha256(file.name.encode() + content).digest() + content)
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)


def cached(name: str, build: Callable[[], T]) -> T:
    """What `build` returns, or returned in an earlier process. `name` must hold a `digest`."""
    if (place := folder()) is None:
        return build()
    if (content := _read(place / f"{name}.code")) is not None:
        return pickle.loads(content)
    built = build()
    _write(place / f"{name}.code", pickle.dumps(built))
    return built


def report() -> str:
    if place := folder():
        return f"working, in {place}"
    return "not working, so each process compiles anew; set NUMBA_CACHE_DIR to a writable folder"
