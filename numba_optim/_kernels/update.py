"""The update of an element, from the loads to the stores. Every algorithm and target runs this.

    g = s·grad + λ·p    m = β1·m + (1−β1)·g    v = β2·v + (1−β2)·g²    p = k·p − a·m / (c·√v + e)

The values are `Lanes` of float32 or float64, and `s` holds the step's `Scalars` in that type.
`make_update` builds one function for each `Variant`. Its `if`s test what the variant has, so they
are decided when it is compiled.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import float32, float64, uint32

from .._compiler import lanes
from .._compiler.jit import jitable, specialised
from .._compiler.lanes import Lanes, cast, like, magnitude, where
from .._compiler.memory import At, Format, VectorSpec, numberer
from . import operands as op
from . import storage
from .scalars import (
    CLIP,
    CONJUGATE,
    L1,
    L2,
    MODULUS,
    NESTEROV,
    NO_EPS,
    RESTING,
    STOCHASTIC,
    STRIDED,
    Scalars,
)
from .table import Row, Table
from .variant import Variant


@jitable
def moments(g: Lanes, m: Lanes, v: Lanes, s: Scalars) -> tuple[Lanes, Lanes]:
    return m * s.beta1 + g * s.gain1, v * s.beta2 + g * s.gain2 * g


@jitable
def moments_of_modulus(g: Lanes, m: Lanes, v: Lanes, s: Scalars) -> tuple[Lanes, Lanes]:
    square = g * s.gain2 * g
    return m * s.beta1 + g * s.gain1, v * s.beta2 + (square + lanes.other_part(square))


@jitable
def denominator_of(v: Lanes, s: Scalars) -> Lanes:
    # c = 0 switches v off, and must do so even if v has overflowed.
    return s.c * where(s.c > 0, lanes.sqrt(v), 0) + s.e


@jitable
def descend(p: Lanes, m: Lanes, denominator: Lanes, k: Lanes, a: Lanes, no_eps: bool) -> Lanes:
    move = a * m / denominator
    return k * p - (where(denominator == 0, 0, move) if no_eps else move)


@jitable
def shrink_modulus(z: Lanes, by: Lanes) -> Lanes:
    """Move complex numbers straight toward zero, and stop there."""
    parts = magnitude(z) + lanes.other_part(magnitude(z))
    unit = z / parts  # whose square can neither overflow nor vanish
    size = parts * lanes.sqrt(unit * unit + lanes.other_part(unit * unit))
    return where((parts == 0) | (size <= by), 0, z - z * (by / size))


@jitable
def within_modulus(z: Lanes, most: Lanes, epsilon: float) -> Lanes:
    """Scale complex numbers back to just inside `most`, so that rounding leaves none outside."""
    size = magnitude(z)
    larger = where(size > lanes.other_part(size), size, lanes.other_part(size))
    unit = z / larger  # whose square cannot overflow
    length = lanes.sqrt(unit * unit + lanes.other_part(unit * unit))
    outside = larger * length > most * (1.0 - 2.0 * epsilon)
    return where(outside, unit * (most * (1.0 - 3.0 * epsilon) / length), z)


@jitable
def flush(g: Lanes, m: Lanes, v: Lanes, smallest_normal: float) -> tuple[Lanes, Lanes]:
    """Under zero gradients a moment would decay to a denormal and stick there, which is slow."""
    floor = where(g == 0, like(g, smallest_normal), 0)
    return where(magnitude(m) < floor, 0, m), where(v < floor, 0, v)


@jitable
def clamp(x: Lanes, low: Lanes | float, high: Lanes | float) -> Lanes:
    """Clip to the range, and let NaN through."""
    return where(x < low, low, where(x > high, high, x))


class RowConstants(NamedTuple):
    """What holds for all the elements of a row in one step."""

    s: Scalars  # in the type that elements are computed in
    scale: float  # all of the gradient's factor, in float64
    key: int
    skipped: bool


Update = Callable[[At, RowConstants, bool], bool]


def make_row_constants(variant: Variant) -> Callable[[Table, Row], RowConstants]:
    return _make_row_constants(variant.real == float64, *variant.has(op.NUMBER))


@functools.cache
def _make_row_constants(double: bool, numbered: bool) -> Callable[[Table, Row], RowConstants]:
    @specialised(double, numbered)
    def constants(table: Table, row: Row) -> RowConstants:
        factors = row.work.factors
        return RowConstants(
            factors.wide if double else factors.narrow,
            factors.wide.scale * factors.wide.rescale,
            storage.step_key(row.key, row.work.step) if numbered else 0,
            table.decision.skipped != 0,
        )

    return constants


@functools.cache
def make_update(variant: Variant, spec: VectorSpec) -> Update:
    """Make `update(at, constants, flushing)`, which returns `flushing` for the next elements.

    Only a zero gradient calls for `flush`, which costs a fifth of a step in the cache. So it
    starts at the first one, and then stays on, since a branch for each would be mispredicted.
    The results are the same if it is on from the start.
    """
    real, copies, is_complex = variant.real, variant.copies, spec.parts == 2
    l2, clip, conjugate, stochastic, no_eps = variant.does(L2, CLIP, CONJUGATE, STOCHASTIC, NO_EPS)
    nesterov, modulus = variant.does(NESTEROV, MODULUS)
    amsgrad, master, has_low, has_high = variant.has(op.MAX_EXP_AVG_SQ, op.MASTER, op.LOW, op.HIGH)
    has_max_abs, has_rate, has_mask = variant.has(op.MAX_ABS, op.RATE, op.FROZEN)
    (has_resting,) = variant.does(RESTING)
    has_frozen = has_mask or has_resting
    is_packed, has_average, has_half_out = variant.has(op.PACKED, op.AVERAGE, op.HALF_OUT)
    (l1,), (has_penalty,) = variant.does(L1), variant.has(op.PENALTY)
    average_up = moments_of_modulus if modulus else moments
    real_gradient = is_complex and not variant.format(op.GRAD).complex
    # Such a gradient may be too large for float32 until it has been unscaled or clipped.
    wide_gradient = clip and real == float32 and variant.format(op.GRAD).name == "float64"

    reader = functools.partial(variant.reader, spec=spec)
    read_g = reader(op.GRAD, real=float64 if wide_gradient else real)
    read_p, read_m, read_v = map(reader, (op.PARAM, op.EXP_AVG, op.EXP_AVG_SQ))
    read_peak, read_master, read_average = map(reader, (op.MAX_EXP_AVG_SQ, op.MASTER, op.AVERAGE))
    read_low, read_high, read_most, read_rate = map(reader, (op.LOW, op.HIGH, op.MAX_ABS, op.RATE))
    read_penalty = reader(op.PENALTY)
    read_frozen, read_packed = reader(op.FROZEN, real=uint32), reader(op.PACKED, real=uint32)
    # Where several elements of a strided row are taken at once, their numbers come as a list.
    listed = variant.features & STRIDED and spec.elements > 1
    number = reader(op.NUMBER, real=uint32) if listed else numberer(op.NUMBER, spec)

    writer = functools.partial(variant.writer, spec=spec)
    new_p, new_m, new_v = op.OUT_OF_PLACE if variant.formats[op.PARAM_OUT] else op.IN_PLACE
    write_p = writer(new_p, stochastic=stochastic and not master)
    # `round_moment` has rounded m already, unless the old value may take its place.
    write_m = writer(new_m, stochastic=stochastic, exact=not (stochastic or has_frozen or copies))
    write_v = writer(new_v, stochastic=stochastic)
    write_peak = writer(op.MAX_EXP_AVG_SQ, stochastic=stochastic)
    write_master, write_half = writer(op.MASTER), writer(op.HALF_OUT)
    write_packed, write_average = writer(op.PACKED), writer(op.AVERAGE)

    decode, encode = storage.codec(variant.format(op.PARAM).name, spec)
    stored_m = variant.format(op.PACKED if is_packed else new_m)
    coarse_m = stored_m.name == "float16" or (stored_m.name == "bfloat16" and not stochastic)
    round_moment = make_round_moment(stored_m, stochastic, spec)
    smallest_normal, epsilon = float(np.finfo(real.name).tiny), float(np.finfo(real.name).eps)

    @specialised(variant, spec)
    def update(at: At, constants: RowConstants, flushing: bool) -> bool:
        s = constants.s
        # Every load comes before the first store, since a gradient may be its own parameter.
        if wide_gradient:
            g = cast(read_g(at) * constants.scale, real)
        else:
            g = read_g(at) * s.scale * s.rescale if clip else read_g(at) * s.scale
        old_p = read_p(at)
        if has_resting:
            given = read_g(at)
            frozen = where(given == 0, like(given, 1) / given, 0) < 0
            frozen = frozen | (read_frozen(at) > 0) if has_mask else frozen
        elif has_mask:
            frozen = read_frozen(at) > 0
        if is_packed:
            narrow_m, narrow_v = storage.unpack(read_packed(at))
            old_m, old_v = cast(narrow_m, real), cast(narrow_v, real)
        else:
            old_m, old_v = read_m(at), read_v(at)
        if master:
            # A stored value that the master copy does not round to is the user's edit.
            precise = read_master(at)
            old_p = where(decode(encode(precise)) == old_p, precise, old_p)
        if clip:
            g = clamp(g, -s.max_value, s.max_value)
        if real_gradient:
            g = where(lanes.imaginary(g), 0, g)
        if conjugate:
            g = where(lanes.imaginary(g), g * -1, g)
        if l2:
            g = g + s.l2 * old_p

        m, v = average_up(g, old_m, old_v, s)
        push, peak = m * s.ahead + g * s.gain1 if nesterov else m, v
        if coarse_m:
            # What rounding takes from m would have moved the parameter later. Move it now.
            kept = cast(round_moment(cast(m, float32), cast(old_m, float32)), real)
            push, m = push + (m - kept) * s.carry, kept
        if amsgrad:
            old_peak = read_peak(at)
            peak = where(old_peak > v, old_peak, v)
        if is_packed:
            # Another key, so that this noise is independent of the parameter's. It comes this
            # early to give the processor work while it waits for the square root.
            noise, _, _ = storage.random_bits(number(at), ~constants.key)
        if has_rate:
            rate = read_rate(at)
            k, a = like(g, 1) - rate * s.decay, rate * s.pace * (1 - rate * s.late_decay)
        else:
            k, a = like(g, s.k), like(g, s.a)
        denominator = denominator_of(peak, s)
        p = descend(old_p, push, denominator, k, a, no_eps)
        if l1:
            by = (a * s.l1 * read_penalty(at) if has_penalty else a * s.l1) / denominator
            by = where(by > 0, by, 0)  # with eps=0 it may be 0/0
            p = shrink_modulus(p, by) if is_complex else p - clamp(p, by * -1, by)
        flushing = flushing or lanes.any_lane(g == 0)
        if flushing and not is_packed:  # whose codes reach zero by themselves
            m, v = flush(g, m, v, smallest_normal)  # only now, so that the root need not wait
        if has_max_abs:
            most = read_most(at)
            p = within_modulus(p, most, epsilon) if is_complex else clamp(p, most * -1, most)
        if has_low:
            p = clamp(p, read_low(at), p)
        if has_high:
            p = clamp(p, p, read_high(at))
        if has_frozen:
            p, m, v = where(frozen, old_p, p), where(frozen, old_m, m), where(frozen, old_v, v)
            if amsgrad:
                peak = where(frozen, old_peak, peak)
        if copies:
            skipped = constants.skipped
            p, m, v = where(skipped, old_p, p), where(skipped, old_m, m), where(skipped, old_v, v)

        if stochastic:
            noise_p, noise_m, noise_v = storage.random_bits(number(at), constants.key)
        else:
            noise_p = noise_m = noise_v = None  # type: ignore[assignment]
        write_p(at, p, noise_p)
        if is_packed:
            bits = storage.pack(cast(m, float32), cast(v, float32), noise)
            write_packed(at, where(frozen, read_packed(at), bits) if has_frozen else bits, None)
        else:
            write_m(at, m, noise_m)
            write_v(at, v, noise_v)
        if has_average:
            average, gain = read_average(at), s.average_gain
            begun = (average == average) & (like(p, gain) < 1)
            write_average(at, where(begun, average + (p - average) * gain, p), None)
        if amsgrad:
            write_peak(at, peak, noise_v)
        if master:
            write_master(at, p, None)
        if has_half_out:
            write_half(at, p, None)
        return flushing

    return update


@functools.cache
def make_round_moment(stored: Format, stochastic: bool, spec: VectorSpec) -> Callable[..., Lanes]:
    """Make `round_moment(m, old_m)`: the part of a first moment that 16 bits will hold."""
    decode, encode = storage.codec(stored.name, spec)
    bfloat16 = stored.name == "bfloat16"
    largest = 2.0**127 if bfloat16 else storage.LARGEST_HALF

    @specialised(stored, stochastic, spec)
    def round_moment(m: Lanes, old_m: Lanes) -> Lanes:
        m = where(m > largest, largest, m)  # in this form, each is one instruction
        m = where(m < -largest, -largest, m)
        bits = encode(m)
        # A decay that rounds away would leave m where it is for ever, so round that towards zero.
        unchanged = decode(bits) == old_m
        if bfloat16:
            kept = decode(where(unchanged, lanes.reinterpret(m, uint32), bits))
        else:
            kept = decode(where(unchanged & (magnitude(m) < magnitude(old_m)), bits - 1, bits))
        # Among float16's subnormals, noise would be far larger than m itself.
        return where(magnitude(m) < storage.SMALLEST_HALF, kept, m) if stochastic else kept

    return round_moment


@functools.cache
def make_measure(variant: Variant, spec: VectorSpec, norm: bool) -> Callable[[At, float], Lanes]:
    """Make `measure(at, unscale)`: float64 terms whose sum is finite if the gradient is.

    With `norm` they are the squares. Without, they are zero or NaN, and cannot overflow.
    """
    real, wide_gradient = variant.real, variant.format(op.GRAD).name == "float64"
    read_g = variant.reader(op.GRAD, spec, float64 if wide_gradient else real)
    real_gradient = spec.parts == 2 and not variant.format(op.GRAD).complex
    (has_frozen,), read_frozen = variant.has(op.FROZEN), variant.reader(op.FROZEN, spec, uint32)

    @specialised(variant, spec, norm)
    def measure(at: At, unscale: float) -> Lanes:
        g = read_g(at)
        if real_gradient:
            g = where(lanes.imaginary(g), 0, g)
        if has_frozen:
            g = where(read_frozen(at) > 0, 0, g)
        wide = cast(g, float64) * unscale
        return wide * wide if norm else cast(cast(wide, real) * 0, float64)

    return measure
