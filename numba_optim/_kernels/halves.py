"""Conversions between float32 lanes and the 16-bit floats, whose bits ride in uint32 lanes."""

from llvmlite import ir
from numba import float32, float64, int64, uint32, uint64

from .jit import Site, Value, intrinsic, jitable
from .lanes import Lanes, cast, magnitude, reinterpret, where

SIGN = 0x8000_0000
INFINITY = 0x7F80_0000
SMALLEST_HALF = 2.0**-14  # the smallest normal float16
LARGEST_HALF = 65504.0
REBIAS = (127 - 15) << 23  # between the exponents of float32 and float16


@jitable
def decode_bfloat16(bits: Lanes) -> Lanes:
    return reinterpret(bits << 16, float32)


@jitable
def encode_bfloat16(x: Lanes) -> Lanes:
    """Round to nearest, ties to even."""
    bits = reinterpret(x, uint32)
    return where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)


@jitable
def dither_bfloat16(x: Lanes, noise: Lanes) -> Lanes:
    """Encode, rounding up with a chance equal to the fraction that is cut off."""
    return where(x == x, (reinterpret(x, uint32) + (noise & 0xFFFF)) >> 16, 0x7FC0)


@intrinsic(lambda bits: Lanes(float32, bits.width))
def decode_float16(site: Site, bits: Value) -> Value:
    short = site.builder.trunc(bits, ir.VectorType(ir.IntType(16), site.result.width))
    half = site.builder.bitcast(short, ir.VectorType(ir.HalfType(), site.result.width))
    return site.builder.fpext(half, site.result.llvm)


@intrinsic(lambda x: Lanes(uint32, x.width))
def encode_float16(site: Site, x: Value) -> Value:
    half = site.builder.fptrunc(x, ir.VectorType(ir.HalfType(), site.result.width))
    short = site.builder.bitcast(half, ir.VectorType(ir.IntType(16), site.result.width))
    return site.builder.zext(short, site.result.llvm)


@jitable
def decode_float16_in_software(bits: Lanes) -> Lanes:
    shifted = (bits & 0x7FFF) << 13
    normal = where((bits & 0x7C00) == 0x7C00, shifted | INFINITY, shifted + REBIAS)
    # Lend a subnormal the leading one that it lacks, then take that away again.
    subnormal = reinterpret(shifted + (REBIAS + (1 << 23)), float32) - SMALLEST_HALF
    size = where((bits & 0x7C00) == 0, reinterpret(subnormal, uint32), normal)
    return reinterpret(size | ((bits & 0x8000) << 16), float32)


@jitable
def encode_float16_in_software(x: Lanes) -> Lanes:
    size = magnitude(x)
    bits = reinterpret(size, uint32)
    normal = (bits - REBIAS + 0xFFF + ((bits >> 13) & 1)) >> 13
    # The float32 values next to 0.5 are one float16 subnormal apart, so this addition rounds.
    subnormal = reinterpret(size + 0.5, uint32) & 0x7FF
    finite = where(size < SMALLEST_HALF, subnormal, where(size < 65536.0, normal, 0x7C00))
    return where(x == x, finite, 0x7E00) | ((reinterpret(x, uint32) & SIGN) >> 16)


@jitable
def dither_float16(x: Lanes, noise: Lanes) -> Lanes:
    """Round at random to a float32 that float16 holds exactly."""
    size = magnitude(x)
    # Subnormals are spaced like the lowest normal binade, so round them up there.
    subnormal = size < SMALLEST_HALF
    lifted = reinterpret(where(subnormal, size + SMALLEST_HALF, size), uint32)
    cut = reinterpret((lifted + (noise & 0x1FFF)) & 0xFFFF_E000, float32)
    bits = reinterpret(where(subnormal, cut - SMALLEST_HALF, cut), uint32)
    return where(x == x, reinterpret(bits | (reinterpret(x, uint32) & SIGN), float32), x)


@jitable
def round_to_odd(x: Lanes) -> Lanes:
    """float64 to float32 in a way that a second rounding, to 16 bits, cannot be misled by."""
    nearest = cast(x, float32)
    back = cast(nearest, float64)
    bits = reinterpret(nearest, uint32)
    truncated = where(magnitude(back) > magnitude(x), bits - 1, bits)
    return reinterpret(where(back == x, bits, truncated | 1), float32)


@jitable
def step_key(parameter_key: int, t: int) -> int:
    """Mix a step count into a parameter's key, with the constants of SplitMix64."""
    z = uint64(parameter_key) + uint64(t) * uint64(0x9E37_79B9_7F4A_7C15)
    z = (z ^ (z >> uint64(30))) * uint64(0xBF58_476D_1CE4_E5B9)
    z = (z ^ (z >> uint64(27))) * uint64(0x94D0_49BB_1331_11EB)
    return int64(z ^ (z >> uint64(31)))


@jitable
def random_bits(element: Lanes, key: int) -> tuple[Lanes, Lanes, Lanes]:
    """Noise for p, m and v: a hash of the element's number, so no order of work can change it."""
    x = (element + key) * 0x9E37_79B1
    x = (x ^ (x >> 16) ^ (key >> 32)) * 0x85EB_CA6B
    x = (x ^ (x >> 13)) * 0xC2B2_AE35
    x = x ^ (x >> 16)
    return x, x >> 16, (x * 0x9E37_79B1) >> 16
