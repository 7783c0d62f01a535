"""The papers' formulas in float64. They are the check, so they share nothing with the kernels."""

import math
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import numpy as np

from .._inputs.arrays import Array

# On `relative_error`, by the narrowest type involved.
LIMITS = {"float64": 1e-10, "float32": 5e-5, "float16": 1e-3, "bfloat16": 5e-3}


def reals(array: object) -> Array:
    """A float64 copy. A complex number's parts go along a last axis."""
    values = np.asarray(array)
    if values.dtype.kind == "c":
        return np.stack([values.real, values.imag], axis=-1).astype(np.float64)
    return values.astype(np.float64)


def _modulus(p: Array, is_complex: bool) -> Array:
    size: Array = np.hypot(p[..., :1], p[..., 1:]) if is_complex else abs(p)
    return size


class Reference:
    """One parameter under the class of this name. `options` is its entry in `param_groups`."""

    def __init__(self, name: str, options: Mapping[str, Any], start: object) -> None:
        self._name, self._options, self.t = name, options, 0
        self.p, self._start = reals(start), reals(start)
        self.m, self.v, self._peak, self.average = (np.zeros_like(self.p) for _ in range(4))

    def step(self, gradient: Array, part: Any = ...) -> None:
        """`gradient` has been unscaled and clipped by norm."""
        option, name, p = self._options.get, self._name, self.p[part]
        lr = self._options["lr"]
        scale, frozen = (np.asarray(option(name)) for name in ("lr_scale", "frozen"))
        lr = (lr(self.t) if callable(lr) else lr) * scale
        before = [array.copy() for array in (self.p, self.m, self.v)]
        (beta1, beta2), eps, decay = itemgetter("betas", "eps", "weight_decay")(self._options)
        self.t = t = self.t + 1
        limit = option("max_grad_value") or math.inf
        g = np.clip(reals(gradient.conj() if option("conjugate_grad") else gradient), -limit, limit)
        g = -g if option("maximize") else g
        if not option("decoupled_weight_decay", True):
            g, decay = g + decay * p, 0.0
        m = self.m[part] = beta1 * self.m[part] + (1 - beta1) * g
        square = (g**2).sum(-1, keepdims=True) if option("complex_moment") == "modulus" else g**2
        v = self.v[part] = beta2 * self.v[part] + (1 - beta2) * square
        if option("amsgrad"):
            v = self._peak[part] = np.maximum(self._peak[part], v)
        bc1, bc2 = (1 - beta1**t, 1 - beta2**t) if option("correct_bias", True) else (1.0, 1.0)
        raw = name == "TransformersAdamW" or option("eps_placement") == "raw"
        denominator, rate = np.sqrt(v / bc2) + (eps / bc2**0.5 if raw else eps), lr
        if name == "RAdam":
            top = 2 / (1 - beta2) - 1
            rho = top - 2 * t * beta2**t / bc2
            if rho > 5:
                rate = rate * ((rho - 4) * (rho - 2) * top / ((top - 4) * (top - 2) * rho)) ** 0.5
            else:
                denominator = np.ones_like(p)
        if option("nesterov"):
            m = beta1 * m * bc1 / (1 - beta1 ** (t + 1)) + (1 - beta1) * g
        move = rate * np.divide(m / bc1, denominator, out=np.zeros_like(p), where=denominator != 0)
        keep = 1 - lr * decay
        p = keep * (p - move) if name == "TransformersAdamW" else keep * p - move
        is_complex = gradient.dtype.kind == "c"
        if np.any(l1 := np.asarray(option("l1", 0.0))):
            by = (l1[..., None] if is_complex else l1) * rate / denominator
            p = p * (1 - by / np.maximum(_modulus(p, is_complex), by).clip(1e-300))
        if most := option("max_abs"):
            p = p / np.maximum(_modulus(p, is_complex) / most, 1)
        self.p[part] = np.clip(p, *option("bounds")) if option("bounds") else p  # type: ignore[misc]
        for array, old in zip((self.p, self.m, self.v), before, strict=True):
            np.copyto(array, old, where=frozen)
        held = (option("average") or 0) * (t > 1)
        self.average = held * self.average + (1 - held) * self.p

    def errors(self, p: object, m: object, v: object) -> list[float]:
        """In how far the parameter has moved, and in the two moments."""
        found = reals(p) - self._start, reals(m), reals(v)
        return list(map(relative_error, found, (self.p - self._start, self.m, self.v)))


def relative_error(found: Array, expected: Array) -> float:
    """The RMS error over the largest magnitude."""
    if not np.isfinite(found).all():
        return math.inf
    largest = max(np.abs(found).max(), np.abs(expected).max())
    return float(np.sqrt(np.mean(((found - expected) / largest) ** 2))) if largest else 0.0
