"""Reading and writing any storage format as lanes of the type that elements are computed in."""

import functools
from typing import Any

from numba import float32, float64, uint32

from . import halves
from .jit import specialised
from .lanes import cast
from .memory import Format, Machine, loader, storer


def codec(name: str, machine: Machine) -> tuple[Any, Any]:
    """The functions that decode and encode a 16-bit format."""
    if name == "bfloat16":
        return halves.decode_bfloat16, halves.encode_bfloat16
    if machine.native_float16:
        return halves.decode_float16, halves.encode_float16
    return halves.decode_float16_in_software, halves.encode_float16_in_software


@functools.cache
def make_read(
    operand: int, stored: Format | None, real: Any, strided: bool, machine: Machine
) -> Any:
    """Make `read(at)`."""
    if stored is None:
        return None
    if stored.bytes > 2:
        return loader(operand, stored, real, strided, machine)
    load = loader(operand, stored, uint32, strided, machine)
    decode, _ = codec(stored.name, machine)

    @specialised(operand, stored, real, strided, machine)
    def read(at: Any) -> Any:
        return cast(decode(load(at)), real)

    return read


@functools.cache
def make_write(
    operand: int,
    stored: Format | None,
    real: Any,
    stochastic: bool,
    strided: bool,
    machine: Machine,
) -> Any:
    """Make `write(at, lanes, noise)`. The noise is for stochastic rounding to 16 bits."""
    if stored is None:
        return None
    store = storer(operand, stored, strided, machine)
    if stored.bytes > 2:
        return store
    _, encode = codec(stored.name, machine)
    from_double, bfloat16 = real == float64, stored.name == "bfloat16"

    @specialised(operand, stored, real, stochastic, strided, machine)
    def write(at: Any, x: Any, noise: Any) -> None:
        single = halves.round_to_odd(x) if from_double else cast(x, float32)
        if not stochastic:
            bits = encode(single)
        elif bfloat16:
            bits = halves.dither_bfloat16(single, noise)
        else:
            bits = encode(halves.dither_float16(single, noise))
        store(at, bits, None)

    return write
