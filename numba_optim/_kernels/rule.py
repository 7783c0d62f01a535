"""The element rule that every algorithm shares.

    g = s·grad + λ·p    m = β1·m + (1−β1)·g    v = β2·v + (1−β2)·g²    p = k·p − a·m / (c·√v + e)

The arguments are `Lanes` of float32 or float64, and `s` holds the step's `Scalars` in that type.
"""

from .jit import jitable
from .lanes import Lanes, like, magnitude, other_part, sqrt, where
from .scalars import Scalars


@jitable
def moments(g: Lanes, m: Lanes, v: Lanes, s: Scalars) -> tuple[Lanes, Lanes]:
    return m * s.beta1 + g * s.gain1, v * s.beta2 + g * s.gain2 * g


@jitable
def moments_of_modulus(g: Lanes, m: Lanes, v: Lanes, s: Scalars) -> tuple[Lanes, Lanes]:
    square = g * s.gain2 * g
    return m * s.beta1 + g * s.gain1, v * s.beta2 + (square + other_part(square))


@jitable
def descend(p: Lanes, m: Lanes, v: Lanes, k: Lanes, a: Lanes, s: Scalars, no_eps: bool) -> Lanes:
    # c = 0 switches v off, and must do so even if v has overflowed.
    denominator = s.c * where(s.c > 0, sqrt(v), 0) + s.e
    move = a * m / denominator
    return k * p - (where(denominator == 0, 0, move) if no_eps else move)


@jitable
def within_modulus(z: Lanes, most: Lanes, epsilon: float) -> Lanes:
    """Scale complex numbers back, by so much more that no rounding here can leave them outside."""
    size = magnitude(z)
    larger = where(size > other_part(size), size, other_part(size))
    unit = z / larger  # whose square cannot overflow
    length = sqrt(unit * unit + other_part(unit * unit))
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
