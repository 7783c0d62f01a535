"""`.npz` files that are written whole or not at all, and checked before they are believed."""

import contextlib
import errno
import math
import os
import secrets
import shutil
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from .._base.arrays import Array, Shape
from .._errors import CheckpointError
from .._kernels.formats import DType

Path = str | bytes | os.PathLike[Any]
# The zip's own checksums leave its headers out, so its comment holds one of the whole file.
SEAL = b"numba_optim crc32 "
DIGITS = 8
PIECE = 2**20
# What zipfile, its codecs, json and NumPy raise for bytes that make no sense.
SIGNS_OF_DAMAGE = (
    ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError, EOFError,
    OSError, SyntaxError, zipfile.BadZipFile, zlib.error, struct.error, tokenize.TokenError,
)  # fmt: skip


def _checksum(file: IO[bytes], length: int) -> bytes:
    file.seek(0)
    crc = 0
    for start in range(0, length, PIECE):
        crc = zlib.crc32(file.read(min(PIECE, length - start)), crc)
    return b"%08x" % crc


def write_archive(path: Path, members: Iterable[tuple[str, Array]]) -> None:
    """Replace `path` durably. The members are taken one at a time."""
    final = os.path.realpath(os.fsdecode(path))  # a symbolic link stays one
    folder, name = os.path.split(final)
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"cannot save {final!r}: its folder does not exist")
    if os.path.exists(final) and not os.path.isfile(final):
        kind = IsADirectoryError if os.path.isdir(final) else OSError
        raise kind(f"cannot save {final!r}: it exists and is not a regular file")
    # Renaming asks only for the folder's permission. The mode is looked at too, for root's sake.
    if os.path.exists(final) and not (os.access(final, os.W_OK) and os.stat(final).st_mode & 0o222):
        raise PermissionError(f"cannot save {final!r}: it is write-protected")
    draft = os.path.join(folder, f".{name[:40]}.{secrets.token_hex(6)}.tmp")
    try:
        with open(draft, "x+b") as file:
            with contextlib.suppress(OSError):
                shutil.copymode(final, draft)
            with zipfile.ZipFile(file, "w") as archive:
                archive.comment = SEAL + b"0" * DIGITS
                for member, array in members:
                    with archive.open(f"{member}.npy", "w", force_zip64=True) as stream:
                        npy.write_array(stream, array, allow_pickle=False)
            file.write(_checksum(file, file.seek(0, os.SEEK_END) - DIGITS))
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, final)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise
    with contextlib.suppress(OSError):  # Windows and some file systems cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class Archive:
    def __init__(self, file: IO[bytes]) -> None:
        self.size = file.seek(0, os.SEEK_END)
        file.seek(max(0, self.size - len(SEAL) - DIGITS))
        tail = file.read()
        if tail.startswith(SEAL):
            if _checksum(file, self.size - DIGITS) != tail[-DIGITS:]:
                raise ValueError("its checksum is wrong")
        elif not (tail[-22:].startswith(b"PK\5\6") and tail.endswith(b"\0\0")):
            raise ValueError("it does not end as a checkpoint does")  # nor as np.savez ends one
        self._zip = zipfile.ZipFile(file)
        self.members = {name.removesuffix(".npy") for name in self._zip.namelist()}

    def header(self, member: str) -> tuple[Shape, DType]:
        """What a member declares, which costs no allocation to find out."""
        if member not in self.members:
            raise CheckpointError(
                f"the checkpoint lacks {member!r}, so it is foreign or incomplete"
            )
        with self._zip.open(f"{member}.npy") as stream:
            if npy.read_magic(stream) != (1, 0):
                raise ValueError(f"{member!r} has an unknown kind of header")
            shape, _, dtype = npy.read_array_header_1_0(stream)
            if (
                stream.tell() + math.prod(shape) * dtype.itemsize
                != self._zip.getinfo(f"{member}.npy").file_size
            ):
                raise ValueError(f"{member!r} declares shape {shape}, which is not what it holds")
        return shape, dtype

    def read(self, member: str, most_bytes: int) -> Array:
        shape, dtype = self.header(member)
        if math.prod(shape) * dtype.itemsize > most_bytes:
            raise ValueError(f"{member!r} declares shape {shape}, which is too large")
        with self._zip.open(f"{member}.npy") as stream:
            return np.asarray(npy.read_array(stream, allow_pickle=False))


@contextlib.contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    """Whatever goes wrong in making sense of the file becomes a `CheckpointError`.

    The caller holds signal handlers back, so that their exceptions are not taken for damage.
    """
    with open(os.fsdecode(path), "rb") as file:
        try:
            yield Archive(file)
        except CheckpointError:
            raise
        except SIGNS_OF_DAMAGE as error:
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise  # the disk has failed, and the file may be sound
            raise CheckpointError(
                f"{os.fsdecode(path)!r} is damaged, or is not a checkpoint ({error}); "
                "use another copy"
            ) from error
