"""How elements are stored, for NumPy and, as a code of one byte, for compiled code."""

import functools
from typing import Any, NamedTuple

import numpy as np

from .jit import jitable

DType = np.dtype[Any]

FLOATS = ("float64", "float32", "float16", "bfloat16")
COMPLEX_PARTS = {"complex128": "float64", "complex64": "float32"}
# The bytes in one real of each kind. A code is a kind's place here, from 1, plus the flags below.
KINDS = {name: int(name[-2:]) // 8 for name in (*FLOATS, "int32", "int64", "uint16")} | {"bool": 1}
KIND, COMPLEX, SWAPPED, UNIFORM = 15, 16, 32, 64
_SIZES = sum(size << 4 * place for place, size in enumerate(KINDS.values(), 1))


class Format(NamedTuple):
    """How one operand is stored."""

    name: str  # of its reals
    complex: bool = False
    swapped: bool = False  # in the other byte order
    uniform: bool = False  # one value for all elements

    @property
    def bytes(self) -> int:
        """In one real."""
        return KINDS[self.name]

    @property
    def item_size(self) -> int:
        return self.bytes << self.complex

    @property
    def code(self) -> int:
        flags = COMPLEX * self.complex | SWAPPED * self.swapped | UNIFORM * self.uniform
        return 1 + list(KINDS).index(self.name) | flags

    @classmethod
    def from_code(cls, code: int) -> "Format":
        flags = (bool(code & flag) for flag in (COMPLEX, SWAPPED, UNIFORM))
        return cls(list(KINDS)[(code & KIND) - 1], *flags)


FLOAT64, FLOAT32, FLOAT16, BFLOAT16 = (Format(name).code for name in FLOATS)
INT32, INT64 = Format("int32").code, Format("int64").code


@jitable
def item_size(code: int) -> int:
    """The bytes in one element."""
    return (_SIZES >> 4 * (code & KIND) & 15) << (code & COMPLEX != 0)


@functools.lru_cache(maxsize=256)
def format_of(dtype: DType) -> Format | None:
    """None if the kernels cannot read the dtype."""
    if dtype.name == "uint32":  # the packed moments of a complex element
        return Format("uint16", complex=True)
    name = COMPLEX_PARTS.get(dtype.name, dtype.name)
    return Format(name, dtype.kind == "c", not dtype.isnative) if name in KINDS else None


def is_floating(dtype: DType) -> bool:
    """Whether parameters and gradients may have the dtype."""
    stored = format_of(dtype)
    return stored is not None and stored.name in FLOATS


def dtype_named(name: str) -> DType:
    if name == "bfloat16":
        # This registers the name. It is done late, as it can take longer than importing Numba.
        import ml_dtypes  # noqa: F401
    return np.dtype(name)


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def compute_dtype(dtype: DType) -> DType:
    """The type that a parameter's elements are computed in."""
    return np.dtype(np.float32) if dtype.itemsize == 2 else native(dtype)
