"""The norm of a gradient within bounds, which every step needs for the history.

In NumPy it takes six passes, which cost half as much again as the rest of a step.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .._compiler.jit import jitable, specialised
from .._compiler.machine_code import Lazy
from .._compiler.records import doubles_at, singles_at
from .._inputs.arrays import Array


@functools.cache
def _kernel(is_double: bool, is_uniform: bool) -> Lazy:
    values_at, stride = doubles_at if is_double else singles_at, 0 if is_uniform else 1

    @specialised(is_double, is_uniform)
    def term(x: int, gradient: int, low: int, high: int, sign: float, k: int) -> float:
        value, slope = 1.0 * values_at(x)[k], sign * values_at(gradient)[k]
        below, above = value - doubles_at(low)[k * stride], value - doubles_at(high)[k * stride]
        cut = _larger(_smaller(slope, _larger(below, 0.0)), _smaller(above, 0.0))
        return cut * cut + (
            value * 0.0 + slope * 0.0
        )  # the last part is NaN unless both are finite

    def sum_squares(x: int, gradient: int, low: int, high: int, count: int, cell: int) -> int:
        sign, k = doubles_at(cell)[0], 0
        a = b = c = d = 0.0  # four sums, so that no addition waits for the one before
        while k + 4 <= count:
            a += term(x, gradient, low, high, sign, k)
            b += term(x, gradient, low, high, sign, k + 1)
            c += term(x, gradient, low, high, sign, k + 2)
            d += term(x, gradient, low, high, sign, k + 3)
            k += 4
        while k < count:
            a += term(x, gradient, low, high, sign, k)
            k += 1
        doubles_at(cell)[1] = (a + b) + (c + d)
        return 0

    return Lazy(sum_squares, (is_double, is_uniform))


@jitable
def _smaller(first: float, second: float) -> float:
    return first if first < second else second


@jitable
def _larger(first: float, second: float) -> float:
    return first if first > second else second


def make_bounded_squares(
    x: Array, low: Any, high: Any, sign: float
) -> Callable[[Array, Array], float]:
    """Make a function of x and its gradient, both like `x`, which is float32 or float64.

    It sums the squares of the projected gradient, and gives NaN if any element is not finite.
    """
    is_uniform = np.ndim(low) == np.ndim(high) == 0
    shape = () if is_uniform else x.shape
    sides = [np.ascontiguousarray(np.broadcast_to(side, shape), float) for side in (low, high)]
    kernel, cell = _kernel(x.itemsize == 8, is_uniform).call, (ctypes.c_double * 2)(sign)
    rest = sides[0].ctypes.data, sides[1].ctypes.data, x.size, ctypes.addressof(cell)
    is_small = x.size <= 512  # then a copy as bytes is quicker than asking for the address

    def bounded_squares(values: Array, gradient: Array, _keep_alive: object = sides) -> float:
        if is_small:
            kernel(values.tobytes(), gradient.tobytes(), *rest)  # type: ignore[arg-type]
        else:
            values, gradient = np.ascontiguousarray(values), np.ascontiguousarray(gradient)
            kernel(values.ctypes.data, gradient.ctypes.data, *rest)
        return float(cell[1])

    return bounded_squares
