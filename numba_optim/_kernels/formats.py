"""How elements are stored, for NumPy and, as a code of one byte, for compiled code."""

import functools
from typing import Any

import numpy as np

from .._compiler.jit import jitable
from .._compiler.memory import Format

DType = np.dtype[Any]

FLOATS = ("float64", "float32", "float16", "bfloat16")
COMPLEX_PARTS = {"complex128": "float64", "complex64": "float32"}
# A format's code is the place of its name here, from 1, plus the flags below.
KINDS = (*FLOATS, "int32", "int64", "uint16", "bool")
KIND, COMPLEX, SWAPPED, UNIFORM = 15, 16, 32, 64
_SIZES = sum(Format(name).bytes << 4 * place for place, name in enumerate(KINDS, 1))  # 4 bits each


def code_of(stored: Format) -> int:
    flags = COMPLEX * stored.complex | SWAPPED * stored.swapped | UNIFORM * stored.uniform
    return 1 + KINDS.index(stored.name) | flags


def format_from_code(code: int) -> Format:
    flags = (bool(code & flag) for flag in (COMPLEX, SWAPPED, UNIFORM))
    return Format(KINDS[(code & KIND) - 1], *flags)


FLOAT64, FLOAT32, FLOAT16, BFLOAT16, INT32, INT64, *_ = (code_of(Format(name)) for name in KINDS)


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
