import functools

import numpy as np

import numba_optim

BFLOAT16 = {"state_dtype": "bfloat16", "master_weights": False}
# The steps that arithmetic limits, and float32 as their yardstick: a dtype and the options of each.
NARROW = {
    "float32": ("float32", {}),
    "bfloat16": ("bfloat16", BFLOAT16),
    "stochastic rounding": ("bfloat16", {**BFLOAT16, "stochastic_rounding": True}),
    "packed": ("float32", {"state_dtype": "packed"}),
}


def random_array(shape, dtype="float32", seed=0):
    if dtype == "bfloat16":
        from ml_dtypes import bfloat16 as dtype
    values = np.random.default_rng(seed).random(shape, np.float32) - np.float32(0.5)
    return values.astype(dtype, copy=False)


@functools.lru_cache(maxsize=1)  # asv calls `setup` again before every sample
def warmed_up(name, sizes, dtype="float32", **options):
    """An optimizer that has compiled and has chosen its threading, and gradients for it."""
    params, grads = ([random_array(n, dtype, seed) for n in sizes] for seed in range(2))
    opt = getattr(numba_optim, name)(params, **options)
    for _ in range(20 if sum(sizes) < 2**22 else 3):
        opt.step(grads)
    return opt, grads


def take_steps(opt, grads, count):
    for _ in range(count):
        opt.step(grads)
