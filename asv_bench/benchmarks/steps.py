"""The public step on the CPU. Short steps are looped, to keep asv's own overhead out."""

import functools

import numpy as np
from llvmlite import binding

from numba_optim import Adam, SparseRows

from .common import NARROW, random_array, take_steps, warmed_up

ALGORITHMS = ("Adam", "AdamW", "RAdam", "TransformersAdamW")


class Throughput:
    params = (ALGORITHMS, (10**4, 10**6, 2**24), ("float64", "float32", "float16", "bfloat16"))
    param_names = ("algorithm", "size", "dtype")

    def setup(self, algorithm, size, dtype):
        self.case = warmed_up(algorithm, (size,), dtype)

    def time_steps_of_16_million_elements_in_all(self, algorithm, size, dtype):
        take_steps(*self.case, 2**24 // size)


class Packed:
    params, param_names = ((10**4, 2**24),), ("size",)

    def setup(self, size):
        if not hasattr(Adam, "averaged"):
            raise NotImplementedError  # a release that lacks it
        self.case = warmed_up("AdamW", (size,), state_dtype="packed")

    def time_3_steps(self, size):
        take_steps(*self.case, 3)


AVX2_SETUP = """
import os, warnings
os.environ["NUMBA_CPU_NAME"] = "haswell"
os.environ["NUMBA_CPU_FEATURES"] = "+avx,+avx2,+fma,+f16c,+bmi2,+sse4.2"
os.environ["NUMBA_OPTIM_THREADING"] = "serial"
import ml_dtypes, numpy as np, numba_optim
warnings.filterwarnings("ignore", "a bfloat16 second moment")
param, grad = (np.random.default_rng(0).random((2, 2**22), np.float32) - 0.5).astype({dtype!r})
opt = numba_optim.AdamW(param, **{options!r})
opt.step(grad)
"""


class Avx2:
    """AVX2 code on one thread, even with AVX-512. Numba picks a processor once in each process."""

    params, param_names = (tuple(NARROW),), ("step",)
    number, repeat, rounds, warmup_time, timeout = 1, 3, 2, 0, 180

    def setup(self, step):
        if not binding.get_host_cpu_features().get("avx2"):
            raise NotImplementedError
        if step == "packed" and not hasattr(Adam, "averaged"):
            raise NotImplementedError  # a release that lacks it

    def timeraw_40_steps_of_4_million(self, step):
        dtype, options = NARROW[step]
        return "for _ in range(40): opt.step(grad)", AVX2_SETUP.format(dtype=dtype, options=options)


class Small:
    params = (ALGORITHMS,)
    param_names = ("algorithm",)

    def setup(self, algorithm):
        self.case = warmed_up(algorithm, (100,))

    def time_1000_steps_of_100_elements(self, algorithm):
        take_steps(*self.case, 1000)


class ManyArrays:
    params = ((200, 10_000),)
    param_names = ("arrays",)

    def setup(self, arrays):
        self.case = warmed_up("AdamW", (200_000 // arrays,) * arrays)

    def time_100_steps_of_200000_elements(self, arrays):
        take_steps(*self.case, 100)


class Checks:
    params = (("none", "skip_nonfinite", "max_grad_norm", "max_grad_value"),)
    param_names = ("option",)

    def setup(self, option):
        self.case = warmed_up("AdamW", (10**6,), **({} if option == "none" else {option: 1}))

    def time_100_steps_of_a_million(self, option):
        take_steps(*self.case, 100)


@functools.lru_cache(maxsize=1)
def sparse_case(rows):
    opt = Adam(random_array((rows, 64)))
    indices = np.random.default_rng(0).integers(0, rows, (100, 1000))
    grads = [SparseRows(each, random_array((1000, 64))) for each in indices]
    for grad in grads:
        opt.step(grad)
    return opt, grads


class Sparse:
    params = ((10**4, 10**6),)
    param_names = ("rows",)

    def setup(self, rows):
        self.opt, self.grads = sparse_case(rows)

    def time_100_steps_of_1000_rows(self, rows):
        for grad in self.grads:
            self.opt.step(grad)


class MatmulLoop:
    def setup(self):
        self.opt, self.grads = warmed_up("AdamW", (10**6,))
        self.batch, self.weights = random_array((128, 1000)), self.opt.params[0].reshape(1000, 1000)

    def time_100_iterations(self):
        for _ in range(100):
            self.batch @ self.weights
            self.opt.step(self.grads)
