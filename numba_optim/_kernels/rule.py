"""The element rule that every algorithm shares.

    g = s·grad + λ·p    m = β1·m + (1−β1)·g    v = β2·v + (1−β2)·g²    p = k·p − a·m / (c·√v + e)

The arguments are `Lanes` of float32 or float64, and `s` holds the step's `Scalars` in that type.
"""

from typing import Any

from .jit import jitable
from .lanes import magnitude, sqrt, where
from .scalars import Scalars


@jitable
def moments(g: Any, m: Any, v: Any, s: Scalars, smallest_normal: float) -> tuple[Any, Any]:
    m = s.beta1 * m + s.gain1 * g
    v = s.beta2 * v + s.gain2 * g * g
    # Under zero gradients a moment would decay to a denormal and stick there, which is slow.
    idle = g == 0
    m = where(idle & (magnitude(m) < smallest_normal), 0, m)
    v = where(idle & (v < smallest_normal), 0, v)
    return m, v


@jitable
def descend(p: Any, m: Any, v: Any, s: Scalars) -> Any:
    # c = 0 switches v off, and must do so even if v has overflowed.
    denominator = s.c * where(s.c > 0, sqrt(v), 0) + s.e
    return s.k * p - where(denominator == 0, 0, s.a * m / denominator)


@jitable
def clamp(x: Any, low: Any, high: Any) -> Any:
    """Clip to the range, and let NaN through."""
    return where(x < low, low, where(x > high, high, x))
