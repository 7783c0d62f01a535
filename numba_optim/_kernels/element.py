"""All that happens to an element in a step, from the loads to the stores."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numba import float32, float64

from . import table
from .halves import random_bits
from .jit import specialised
from .lanes import cast, where
from .memory import Format, Machine, numberer
from .rule import clamp, descend, flush, moments
from .scalars import Hyper, Scalars
from .storage import codec, make_read, make_write


class Features(NamedTuple):
    """The options that change a kernel's code. One that is off is compiled out."""

    l2: bool = False
    clip: bool = False
    conjugate: bool = False
    stochastic: bool = False
    no_eps: bool = False  # the denominator could be zero

    @classmethod
    def of(cls, h: Hyper, conjugate: bool = False, stochastic: bool = False) -> "Features":
        l2 = h.weight_decay > 0 and not h.decoupled
        clip = h.max_norm >= 0 or h.max_value < math.inf
        return cls(l2, clip, conjugate, stochastic, no_eps=h.eps < 2.0**-126)


class Variant(NamedTuple):
    """Everything that one compiled update is specialised for."""

    formats: tuple[Any, ...]  # for each operand a `Format`, or None
    features: Features = Features()
    strided: bool = False
    real_gradient: bool = False  # for a complex parameter: the odd lanes are zero

    @property
    def real(self) -> Any:
        """The type that elements are computed in."""
        return float64 if self.formats[table.PARAM].name == "float64" else float32

    @property
    def copies(self) -> bool:
        """Whether it has outputs to fill even when the step is skipped."""
        return any(self.formats[table.PARAM_OUT :])

    def for_measuring(self) -> "Variant":
        """Without what the read-only pass ignores, so that variants can share that pass."""
        formats = (Format(self.real.name), self.formats[table.GRAD])
        return Variant(formats, Features(), self.strided, self.real_gradient)


@functools.cache
def make_update(variant: Variant, machine: Machine) -> Any:
    """Make `update(at, scalars, key, skipped)`."""
    formats, real, strided = variant.formats, variant.real, variant.strided
    l2, clip, conjugate, stochastic, no_eps = variant.features
    real_gradient, copies = variant.real_gradient, variant.copies
    amsgrad, master, has_low, has_high, has_out, has_half_out = (
        formats[operand] is not None
        for operand in (
            table.MAX_EXP_AVG_SQ, table.MASTER, table.LOW, table.HIGH,
            table.PARAM_OUT, table.HALF_OUT,
        )
    )  # fmt: skip

    def writer(operand: int, dither: bool = stochastic) -> Any:
        return make_write(operand, formats[operand], real, dither, strided, machine)

    read_p, read_g, read_m, read_v, read_peak, read_master, read_low, read_high = (
        make_read(operand, formats[operand], real, strided, machine)
        for operand in range(table.PARAM_OUT)
    )
    write_p = writer(table.PARAM_OUT if has_out else table.PARAM, stochastic and not master)
    write_m = writer(table.EXP_AVG_OUT if has_out else table.EXP_AVG)
    write_v = writer(table.EXP_AVG_SQ_OUT if has_out else table.EXP_AVG_SQ)
    write_peak, write_master, write_half = map(
        writer, (table.MAX_EXP_AVG_SQ, table.MASTER, table.HALF_OUT)
    )
    decode, encode = codec(formats[table.PARAM].name, machine)
    number = numberer(strided, machine.width)
    smallest_normal = float(np.finfo(real.name).tiny)

    @specialised(variant, machine)
    def update(at: Any, s: Scalars, key: Any, skipped: bool) -> None:
        # Every load comes before the first store, since a gradient may be its own parameter.
        g = read_g(at) * s.scale
        old_p, old_m, old_v = read_p(at), read_m(at), read_v(at)
        if master:
            # A stored value that the master copy does not round to is the user's edit.
            precise = read_master(at)
            old_p = where(decode(encode(precise)) == old_p, precise, old_p)
        if clip:
            g = clamp(g * s.rescale, -s.max_value, s.max_value)
        if real_gradient:
            g = where((number(at) & 1) == 1, 0, g)
        if conjugate:
            g = where((number(at) & 1) == 1, g * -1, g)
        if l2:
            g = g + s.l2 * old_p

        m, v = moments(g, old_m, old_v, s)
        peak = v
        if amsgrad:
            old_peak = read_peak(at)
            peak = where(old_peak > v, old_peak, v)
        p = descend(old_p, m, peak, s, no_eps)
        m, v = flush(g, m, v, smallest_normal)  # only now, so that the square root need not wait
        if has_low:
            p = clamp(p, read_low(at), p)
        if has_high:
            p = clamp(p, p, read_high(at))
        if copies:
            p, m, v = where(skipped, old_p, p), where(skipped, old_m, m), where(skipped, old_v, v)

        if stochastic:
            noise_p, noise_m, noise_v = random_bits(number(at), key)
        else:
            noise_p = noise_m = noise_v = None
        write_p(at, p, noise_p)
        write_m(at, m, noise_m)
        write_v(at, v, noise_v)
        if amsgrad:
            write_peak(at, peak, noise_v)
        if master:
            write_master(at, p, None)
        if has_half_out:
            write_half(at, p, None)

    return update


@functools.cache
def make_measure(variant: Variant, machine: Machine, norm: bool) -> Any:
    """Make `measure(at, unscale)`: float64 terms whose sum is finite if the gradient is.

    With `norm` they are the squares. Without, they are zero or NaN, and cannot overflow.
    """
    read_g = make_read(
        table.GRAD, variant.formats[table.GRAD], variant.real, variant.strided, machine
    )
    number, real_gradient = numberer(variant.strided, machine.width), variant.real_gradient

    @specialised(variant, machine, norm)
    def measure(at: Any, unscale: float) -> Any:
        g = read_g(at)
        if real_gradient:
            g = where((number(at) & 1) == 1, 0, g)
        if not norm:
            return cast(g * unscale * 0, float64)
        wide = cast(g, float64) * unscale
        return wide * wide

    return measure
