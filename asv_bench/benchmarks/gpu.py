"""The public step on a GPU. asv skips these where there is none."""

import functools
import importlib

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
