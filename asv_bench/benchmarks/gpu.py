"""The public step on a GPU. asv skips these where there is none."""

import functools
import importlib
import itertools

import numba_optim
from numba_optim import AdamW, available_targets

from .common import random_array, take_steps

SIZES = {"2^25": (2**25,), "10^6": (10**6,), "200 x 1000": (1000,) * 200}


@functools.lru_cache(maxsize=1)
def gpu_case(target, work, memory):
    api = importlib.import_module(f"numba.{target}")
    place = api.to_device if memory == "device" else lambda array: array
    params, grads = ([place(random_array(n, seed=seed)) for n in SIZES[work]] for seed in range(2))
    opt = AdamW(params, target=target)
    take_steps(opt, grads, 3)
    api.synchronize()
    return api, opt, grads


class Gpu:
    params = (("hip", "cuda"), tuple(SIZES), ("device", "host"))
    param_names = ("target", "work", "memory")
    timeout = 300

    def setup(self, target, work, memory):
        if target not in available_targets():
            raise NotImplementedError  # how a benchmark asks asv to skip it
        self.api, self.opt, self.grads = gpu_case(target, work, memory)

    def time_10_steps(self, target, work, memory):
        take_steps(self.opt, self.grads, 10)
        self.api.synchronize()


# The arrays, and the sets of gradients that take turns.
HOST_WORK = {
    "one device array": (1, 1),
    "200 arrays, the same gradients": (200, 1),
    "200 arrays, new gradients": (200, 3),
}
FIRST_STEP = (  # what is set up, and what is timed
    "import numpy as np, numba_optim\nfrom numba import {target} as gpu\n"
    "p, g = (gpu.to_device(np.ones(1000, 'f4')) for _ in range(2))",
    "numba_optim.AdamW(p).step(g)",
)


def host_step(package, target, work):
    api, (count, sets) = importlib.import_module(f"numba.{target}"), HOST_WORK[work]
    params, *grads = (
        [api.to_device(random_array(1000)) for _ in range(count)] for _ in range(1 + sets)
    )
    opt, supply = package.AdamW(params), itertools.cycle(grads)
    opt.step(next(supply))
    return lambda: opt.step(next(supply))


class GpuHost:
    """The host's share. Run it on a card, or on the stand-in runtime with STANDIN_IDLE=1."""

    params, param_names, timeout = (("hip", "cuda"), tuple(HOST_WORK)), ("target", "work"), 300

    def setup(self, target, work):
        if target not in available_targets():
            raise NotImplementedError
        self.step = host_step(numba_optim, target, work)

    def time_10_steps(self, target, work):
        for _ in range(10):
            self.step()


class GpuStart:
    params, param_names = (("hip", "cuda"),), ("target",)
    number, repeat, rounds, warmup_time, timeout = 1, 3, 1, 0, 300

    def setup(self, target):
        if target not in available_targets():
            raise NotImplementedError
        host_step(numba_optim, target, "one device array")  # which fills the cache

    def timeraw_first_step_in_a_second_process(self, target):
        setup, step = (part.format(target=target) for part in FIRST_STEP)
        return step, setup
