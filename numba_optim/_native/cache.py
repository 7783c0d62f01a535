"""Compiled code on disk, for the CPU and for GPUs: safe to share, checked, and never stale."""

import contextlib
import functools
import hashlib
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import TypeVar

from numba.core.caching import FunctionCache

T = TypeVar("T")
CHECKSUM_BYTES = hashlib.sha256().digest_size


def _sources(folder: Traversable) -> Iterator[bytes]:
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.name.endswith((".py", ".pyc")):
            yield entry.read_bytes()
        elif entry.is_dir() and entry.name != "__pycache__":
            yield from _sources(entry)


# Taken at import: files that are upgraded later no longer match the code that is running.
_SOURCE_DIGEST = hashlib.sha256(b"".join(_sources(resources.files("numba_optim")))).digest()


def digest(*key: object) -> str:
    """A name for what the package's source and `key` determine."""
    return hashlib.sha256(_SOURCE_DIGEST + repr(key).encode()).hexdigest()[:32]


@functools.cache
def folder() -> Path | None:
    """Where Numba would cache this file's functions, or None if nowhere is writable."""
    try:
        return Path(FunctionCache(digest).cache_path)
    except RuntimeError:
        return None


def _read(name: str) -> bytes | None:
    place = folder()
    with contextlib.suppress(OSError):
        whole = (place / name).read_bytes() if place else b""
        checksum, content = whole[:CHECKSUM_BYTES], whole[CHECKSUM_BYTES:]
        if hashlib.sha256(name.encode() + content).digest() == checksum:
            return content
    return None


def _write(name: str, content: bytes) -> None:
    """A full disk only means that the next process compiles again."""
    if place := folder():
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=place) as private:
            draft = Path(private, name)
            draft.write_bytes(hashlib.sha256(name.encode() + content).digest() + content)
            os.replace(draft, place / name)


def cached(name: str, build: Callable[[], T]) -> T:
    """What `build` returns, or returned in an earlier process. `name` must hold a `digest`."""
    if (content := _read(f"{name}.code")) is not None:
        return pickle.loads(content)  # type: ignore[no-any-return]
    built = build()
    _write(f"{name}.code", pickle.dumps(built))
    return built


def report() -> str:
    """Whether the cache works, found by trying it."""
    token = os.urandom(8)
    name = f"probe_{token.hex()}"
    _write(name, token)
    if (place := folder()) and _read(name) == token:
        (place / name).unlink()
        return f"working, in {place}"
    return "not working, so each process compiles anew; set NUMBA_CACHE_DIR to a writable folder"
