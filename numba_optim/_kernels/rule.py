"""The element rule that every algorithm shares.

    g = s·grad + λ·p    m = β1·m + (1−β1)·g    v = β2·v + (1−β2)·g²    p = k·p − a·m / (c·√v + e)

The arguments are `Lanes` of float32 or float64, and `s` holds the step's `Scalars` in that type.
"""

from typing import Any

from .jit import jitable
from .lanes import like, magnitude, sqrt, where
from .scalars import Scalars


@jitable
def moments(g: Any, m: Any, v: Any, s: Scalars) -> tuple[Any, Any]:
    return s.beta1 * m + s.gain1 * g, s.beta2 * v + s.gain2 * g * g


@jitable
def descend(p: Any, m: Any, v: Any, s: Scalars, no_eps: bool) -> Any:
    # c = 0 switches v off, and must do so even if v has overflowed.
    denominator = s.c * where(s.c > 0, sqrt(v), 0) + s.e
    move = s.a * m / denominator
    return s.k * p - (where(denominator == 0, 0, move) if no_eps else move)


@jitable
def flush(g: Any, m: Any, v: Any, smallest_normal: float) -> tuple[Any, Any]:
    """Under zero gradients a moment would decay to a denormal and stick there, which is slow."""
    floor = where(g == 0, like(g, smallest_normal), 0)
    return where(magnitude(m) < floor, 0, m), where(v < floor, 0, v)


@jitable
def clamp(x: Any, low: Any, high: Any) -> Any:
    """Clip to the range, and let NaN through."""
    return where(x < low, low, where(x > high, high, x))
