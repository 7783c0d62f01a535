"""`python -m numba_optim bench`: time the public step, and verify it."""

import argparse
import math
import statistics
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numba
import numpy as np

from .. import _targets
from .._algorithms import Adam, AdamW, RAdam, TransformersAdamW
from .._base.arrays import Array
from .._kernels.formats import dtype_named
from .._optimizer import Optimizer

Report = dict[str, Any]
OPTIMIZERS: dict[str, Any] = {
    "adam": Adam,
    "adamw": AdamW,
    "radam": RAdam,
    "transformers_adamw": TransformersAdamW,
}
LIMITS = {"float64": 1e-10, "float32": 5e-5, "float16": 1e-3, "bfloat16": 5e-3}
VERIFIED_STEPS = 8  # RAdam changes its rule at the sixth


def reference(
    name: str, options: dict[str, Any], p: Array, gradients: list[Array]
) -> tuple[Array, Array, Array]:
    """The papers' formulas in float64. It is the check, so it shares nothing with the kernels."""
    lr, eps, decay, (beta1, beta2) = (
        options[key] for key in ("lr", "eps", "weight_decay", "betas")
    )
    m, v = np.zeros_like(p), np.zeros_like(p)
    for t, gradient in enumerate(gradients, 1):
        g = gradient + decay * p if name == "adam" else gradient
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g**2
        bc1, bc2, rate = 1 - beta1**t, 1 - beta2**t, lr
        if name == "transformers_adamw":
            rate = lr * bc2**0.5 / bc1 if options["correct_bias"] else lr
            bc1 = bc2 = 1.0
        denominator = np.sqrt(v / bc2) + eps
        if name == "radam":
            limit = 2 / (1 - beta2) - 1
            rho = limit - 2 * t * beta2**t / bc2
            if rho > 5:
                rate *= ((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)) ** 0.5
            else:
                denominator = np.ones_like(p)
        move = rate * np.divide(m / bc1, denominator, out=np.zeros_like(p), where=denominator != 0)
        keep = 1.0 if name == "adam" else 1 - lr * decay
        p = keep * (p - move) if name == "transformers_adamw" else keep * p - move
    return p, m, v


def relative_error(found: Array, expected: Array) -> float:
    """The RMS error over the largest magnitude."""
    if not np.isfinite(found).all():
        return math.inf
    largest = max(np.abs(found).max(), np.abs(expected).max())
    return float(np.sqrt(np.mean(((found - expected) / largest) ** 2))) if largest else 0.0


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.no_correct_bias and arguments.optimizer != "transformers_adamw":
        raise ValueError("--no-correct-bias needs --optimizer transformers_adamw")
    if not arguments.amp and (arguments.found_inf or arguments.scale is not None):
        raise ValueError("--scale and --found-inf need --amp")
    options = {
        "lr": arguments.lr,
        "betas": (arguments.beta1, arguments.beta2),
        "eps": arguments.eps,
    }
    if arguments.weight_decay is not None:
        options["weight_decay"] = arguments.weight_decay
    if arguments.no_correct_bias:
        options["correct_bias"] = False
    return options


def _placer(target: str) -> Callable[[Array], Any]:
    """On a GPU, time device arrays: NumPy arrays would time the bus."""
    name, device = _targets.choose(target, {})
    if name == "cpu":
        return np.array
    memory = _targets.create(name, device)
    return lambda array: memory.expose(memory.upload(array))


def _wide(array: Any) -> Array:
    return np.asarray(array).astype(np.float64)


def run(arguments: argparse.Namespace) -> Report:
    options = _options(arguments)
    if arguments.threads:
        numba.set_num_threads(arguments.threads)
    place, dtype, random = (
        _placer(arguments.target),
        dtype_named(arguments.dtype),
        np.random.default_rng(0),
    )
    scale = 1024.0 if arguments.scale is None else arguments.scale
    if not 0 < scale <= float(np.finfo(np.float16 if dtype == np.float16 else np.float32).max):
        raise ValueError(f"--scale is {scale}; it must be positive, and fit in {dtype}")
    scale = float(np.float32(scale)) if arguments.amp else 1.0
    # A parameter much larger than its updates would hide errors in them behind its own rounding.
    start = (random.uniform(-1, 1, arguments.dims) * arguments.lr).astype(dtype)
    gradients = [(random.uniform(-1, 1, arguments.dims) * scale).astype(dtype) for _ in range(2)]
    param, placed = place(start), [place(gradient) for gradient in gradients]
    opt: Optimizer = OPTIMIZERS[arguments.optimizer](param, target=arguments.target, **options)
    state = opt.state["param"]

    def timed(steps: int, found_inf: bool = arguments.found_inf) -> float:
        given = {"grad_scale": scale, "found_inf": found_inf} if arguments.amp else {}
        amp = {key: place(np.array([value], np.float32)) for key, value in given.items()}
        began = perf_counter()
        for number in range(steps):
            opt.step(placed[number % 2], **amp)
        if opt.target != "cpu":
            state["step"]  # which waits for the device
        return (perf_counter() - began) / steps

    # Real steps come first even with --found-inf, or a kernel that does nothing would pass.
    first_call = timed(1, found_inf=False)
    timed(VERIFIED_STEPS - 1, found_inf=False)
    if arguments.found_inf:
        timed(2)
    wide = [_wide(gradient) / scale for gradient in gradients]
    taken = [wide[0]] + [wide[number % 2] for number in range(VERIFIED_STEPS - 1)]
    p, m, v = reference(arguments.optimizer, opt.param_groups[0], _wide(start), taken)
    errors = {
        # Rounding a 16-bit parameter is no error of the update, which its master copy holds.
        "update": relative_error(
            _wide(state.get("master", param)) - _wide(start), p - _wide(start)
        ),
        "param": relative_error(_wide(param), _wide(p.astype(dtype))),
        "exp_avg": relative_error(_wide(state["exp_avg"]), m),
        "exp_avg_sq": relative_error(_wide(state["exp_avg_sq"]), v),
    }

    rounds = min(arguments.iterations, 5)
    step = statistics.median(
        timed(len(part)) for part in np.array_split(range(arguments.iterations), rounds)
    )
    state_bytes = sum(array.nbytes for entry, array in state.items() if entry != "step")
    traffic = 0 if arguments.found_inf else 3 * start.nbytes + 2 * state_bytes
    return {
        "optimizer": arguments.optimizer,
        "target": opt.target,
        "dims": list(arguments.dims),
        "dtype": arguments.dtype,
        "threads": numba.get_num_threads(),
        "iterations": arguments.iterations,
        "first_call_s": first_call,
        "step_s": step,
        "gb_per_s": traffic / step / 1e9,
        "errors": errors,
        "limit": LIMITS[arguments.dtype],
        "passed": all(error <= LIMITS[arguments.dtype] for error in errors.values()),
    }
