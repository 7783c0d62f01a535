"""Both moments in 16 bits. docs/memory.md has the layout.

The high 9 bits hold √v, and the low 7 the ratio of m to that stored root. Each is the top of a
float32 to which an offset has been added: linear near zero, and logarithmic further out. No
element depends on its neighbours, on the betas or on the step.
"""

from typing import Any

import numpy as np
from numba import float32, uint32
from numpy.typing import NDArray

from .jit import jitable
from .lanes import Lanes, magnitude, reinterpret, sqrt, where

ROOT_OFFSET, RATIO_OFFSET = 2.0**-70, 2.0**-3
ROOT_SHIFT, RATIO_SHIFT = 23 - 2, 23 - 3  # all of float32's mantissa but 2 bits, and but 3
ROOT_ZERO, RATIO_ZERO = (127 - 70) << 23, (127 - 3) << 23  # the offsets' bits
LARGEST_ROOT, LARGEST_RATIO = 1.75 * 2.0**57, 29.875
RATIO_BITS, RATIO_SIZE, RATIO_SIGN = 7, 63, 64


@jitable
def _root(code: Lanes) -> Lanes:
    return reinterpret((code << ROOT_SHIFT) + ROOT_ZERO, float32) - ROOT_OFFSET


@jitable
def unpack(bits: Lanes) -> tuple[Lanes, Lanes]:
    """m and v, in float32."""
    root = _root(bits >> RATIO_BITS)
    size = reinterpret(((bits & RATIO_SIZE) << RATIO_SHIFT) + RATIO_ZERO, float32) - RATIO_OFFSET
    m = reinterpret(reinterpret(size * root, uint32) | ((bits & RATIO_SIGN) << 25), float32)
    return m, root * root


@jitable
def pack(m: Lanes, v: Lanes, noise: Lanes) -> Lanes:
    """Round both at random, without bias."""
    root = sqrt(v)
    lifted = reinterpret(where(root < LARGEST_ROOT, root, LARGEST_ROOT) + ROOT_OFFSET, uint32)
    code = (lifted - ROOT_ZERO + ((noise * 0x9E37_79B1) >> 32 - ROOT_SHIFT)) >> ROOT_SHIFT
    ratio = magnitude(m) / _root(code)
    ratio = where(code == 0, 0, where(ratio < LARGEST_RATIO, ratio, LARGEST_RATIO))
    lifted = reinterpret(ratio + RATIO_OFFSET, uint32)
    size = (lifted - RATIO_ZERO + (noise >> 32 - RATIO_SHIFT)) >> RATIO_SHIFT
    return (code << RATIO_BITS) | ((reinterpret(m, uint32) >> 25) & RATIO_SIGN) | size


def _levels(count: int, shift: int, zero: int, offset: float) -> NDArray[np.float32]:
    bits = (np.arange(count, dtype=np.uint32) << shift) + zero
    return bits.view(np.float32) - np.float32(offset)


ROOTS = _levels(512, ROOT_SHIFT, ROOT_ZERO, ROOT_OFFSET)
RATIOS = _levels(64, RATIO_SHIFT, RATIO_ZERO, RATIO_OFFSET)
Array = NDArray[np.generic]


def _reals(array: Array, part: type) -> NDArray[Any]:
    """Flat, with the two parts of a complex element side by side."""
    return np.ascontiguousarray(array).reshape(-1).view(part)


def decode(packed: NDArray[np.unsignedinteger]) -> dict[str, Array]:
    """On the host. uint32 holds the two codes of a complex element."""
    bits = _reals(packed.astype(packed.dtype.newbyteorder("=")), np.uint16).astype(np.intp)
    root, kind = ROOTS[bits >> RATIO_BITS], np.complex64 if packed.itemsize == 4 else np.float32
    m = np.where(bits & RATIO_SIGN, -root, root) * RATIOS[bits & RATIO_SIZE]
    moments = {"exp_avg": m, "exp_avg_sq": root * root}
    return {name: values.view(kind).reshape(packed.shape) for name, values in moments.items()}


def encode(m: Array, v: Array) -> Array:
    """On the host, to the nearest codes."""
    is_complex = m.dtype.kind == "c"
    first, second = (_reals(a.astype(complex if is_complex else float), float) for a in (m, v))

    def nearest(levels: NDArray[np.float32], values: NDArray[np.float64]) -> NDArray[np.intp]:
        return np.searchsorted((levels[1:] + levels[:-1]) / 2, values)

    code = nearest(ROOTS, np.sqrt(np.abs(second)))
    ratio = np.divide(np.abs(first), ROOTS[code], out=np.zeros_like(first), where=code > 0)
    bits = code << RATIO_BITS | np.signbit(first) * RATIO_SIGN | nearest(RATIOS, ratio)
    return bits.astype(np.uint16).view(np.uint32 if is_complex else np.uint16).reshape(m.shape)
