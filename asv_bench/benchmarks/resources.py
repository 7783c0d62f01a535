"""Memory, and the time to the first step in a new process."""

import tracemalloc

from numba_optim import AdamW

from .common import random_array, warmed_up

FIRST_STEP = """
import numpy as np, numba_optim
numba_optim.AdamW(np.ones(100, "f4")).step(np.ones(100, "f4"))
"""
EMPTY_CACHE = """
import os, tempfile
folder = tempfile.TemporaryDirectory()
os.environ["NUMBA_CACHE_DIR"] = folder.name
"""


class Memory:
    def setup(self):
        warmed_up("AdamW", (2**22,))

    def peakmem_three_steps_of_2_to_the_25(self):
        warmed_up("AdamW", (2**25,))

    def track_bytes_per_element(self):
        param, grad = random_array(2**22), random_array(2**22)
        tracemalloc.start()
        AdamW(param).step(grad)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak / param.size

    track_bytes_per_element.unit = "bytes per element"


class Start:
    number, repeat, rounds, warmup_time, timeout = 1, 3, 1, 0, 180

    def setup(self):
        warmed_up("AdamW", (100,))  # which fills the cache

    def timeraw_import(self):
        return "import numba_optim"

    def timeraw_first_step_warm(self):
        return FIRST_STEP

    def timeraw_first_step_cold(self):
        return FIRST_STEP, EMPTY_CACHE
