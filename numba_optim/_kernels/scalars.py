"""Each algorithm's per-step scalars, in float64, from the step count alone."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from .jit import jitable, specialised


class Hyper(NamedTuple):
    """A group's options as the kernels see them. Flags are 0.0 or 1.0."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: float
    raw_eps: float
    correct_bias: float
    sign: float  # -1.0 to maximize
    max_value: float  # inf for none
    max_norm: float  # negative for none
    step_size: float  # negative for none


class Scalars(NamedTuple):
    """What the element rule needs for one step. The letters are those in `rule`."""

    scale: float
    rescale: float  # a second factor of s, for one that is too small for float32
    max_value: float
    l2: float
    beta1: float
    gain1: float
    beta2: float
    gain2: float
    k: float
    a: float
    c: float
    e: float


# (options, t, 1 − β1^t, 1 − β2^t, k) -> (a, c, e)
Algorithm = Callable[[Hyper, int, float, float, float], tuple[float, float, float]]


@jitable
def adam(h: Hyper, t: int, bc1: float, bc2: float, k: float) -> tuple[float, float, float]:
    root = math.sqrt(bc2)
    if h.raw_eps > 0.0:
        return h.lr * root / bc1, 1.0, h.eps
    return h.lr / bc1, 1.0 / root, h.eps


@jitable
def radam(h: Hyper, t: int, bc1: float, bc2: float, k: float) -> tuple[float, float, float]:
    limit = 2.0 / (1.0 - h.beta2) - 1.0
    rho = limit - 2.0 * t * (1.0 - bc2) / bc2
    if rho <= 5.0:
        return h.lr / bc1, 0.0, 1.0
    r = math.sqrt((rho - 4.0) * (rho - 2.0) * limit / ((limit - 4.0) * (limit - 2.0) * rho))
    a, c, e = adam(h, t, bc1, bc2, k)
    return r * a, c, e


@jitable
def transformers_adamw(
    h: Hyper, t: int, bc1: float, bc2: float, k: float
) -> tuple[float, float, float]:
    if h.step_size >= 0.0:
        size = h.step_size
    elif h.correct_bias > 0.0:
        size = h.lr * math.sqrt(bc2) / bc1
    else:
        size = h.lr
    return k * size, 1.0, h.eps


@jitable
def bias_corrections(beta1: float, beta2: float, t: int) -> tuple[float, float]:
    """1 − β1^t and 1 − β2^t, by repeated squaring.

    Working on the complements avoids the cancellation in 1 − pow(β, t), which RAdam's ρ
    magnifies, and needs no maths library, so every target gets the same bits.
    """
    bc1 = bc2 = 0.0
    square1, square2 = 1.0 - beta1, 1.0 - beta2
    while t > 0:
        if t & 1 == 1:
            bc1 += square1 * (1.0 - bc1)
            bc2 += square2 * (1.0 - bc2)
        square1 += square1 * (1.0 - square1)
        square2 += square2 * (1.0 - square2)
        t >>= 1
    return bc1, bc2


@functools.cache
def make_scalars(algorithm: Algorithm) -> Callable[[Hyper, int, float], Scalars]:
    """Complete an algorithm with what all of them share."""

    @specialised(algorithm.__name__)
    def scalars(h: Hyper, t: int, scale: float) -> Scalars:
        decoupled_decay = h.decoupled * h.weight_decay
        k = 1.0 - h.lr * decoupled_decay
        bc1, bc2 = bias_corrections(h.beta1, h.beta2, t)
        a, c, e = algorithm(h, t, bc1, bc2, k)
        rescale = 2.0**-64 if scale < 2.0**-100 and h.max_norm >= 0.0 else 1.0
        return Scalars(
            h.sign * scale / rescale, rescale, h.max_value, h.weight_decay - decoupled_decay,
            h.beta1, 1.0 - h.beta1, h.beta2, 1.0 - h.beta2, k, a, c, e,
        )  # fmt: skip

    return scalars
