"""Reading and writing any storage format as lanes of the type that elements are computed in."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from numba import float32, float64, uint32

from . import halves
from .formats import Format
from .jit import Type, specialised
from .lanes import Lanes, cast
from .memory import At, Machine, Read, Write, loader, storer

HALVES = ("float16", "bfloat16")


class Codec(NamedTuple):
    """Between float32 and the bits of a 16-bit format."""

    decode: Callable[[Lanes], Lanes]
    encode: Callable[[Lanes], Lanes]


def codec(name: str, machine: Machine) -> Codec:
    if name == "bfloat16":
        return Codec(halves.decode_bfloat16, halves.encode_bfloat16)
    if machine.native_float16:
        return Codec(halves.decode_float16, halves.encode_float16)
    return Codec(halves.decode_float16_in_software, halves.encode_float16_in_software)


@functools.cache
def make_read(operand: int, stored: Format, real: Type, machine: Machine) -> Read:
    if stored.name not in HALVES:
        return loader(operand, stored, real, machine)
    load, decode = loader(operand, stored, uint32, machine), codec(stored.name, machine).decode

    @specialised(operand, stored, real, machine)
    def read(at: At) -> Lanes:
        return cast(decode(load(at)), real)

    return read


@functools.cache
def make_write(operand: int, stored: Format, real: Type, machine: Machine, dither: bool) -> Write:
    """The noise that it takes is for `dither`, the stochastic rounding to 16 bits."""
    store = storer(operand, stored, machine)
    if stored.name not in HALVES:
        return store
    encode = codec(stored.name, machine).encode
    from_double, bfloat16 = real == float64, stored.name == "bfloat16"

    @specialised(operand, stored, real, machine, dither)
    def write(at: At, x: Lanes, noise: Lanes) -> None:
        single = halves.round_to_odd(x) if from_double else cast(x, float32)
        if not dither:
            bits = encode(single)
        elif bfloat16:
            bits = halves.dither_bfloat16(single, noise)
        else:
            bits = encode(halves.dither_float16(single, noise))
        store(at, bits, None)

    return write
