"""Time the 16-bit and packed steps beside torch's fused step and beside a float32 one.

Usage: python asv_bench/compare_narrow.py [--avx2] [--threads N] [--rounds N] [--other CHECKOUT]
"""

import argparse
import importlib.util
import os
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import racing

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--avx2", action="store_true", help="even if the processor has AVX-512")
parser.add_argument("--threads", type=int, default=2)
parser.add_argument("--rounds", type=int, default=15)
parser.add_argument("--other", type=Path, help="another checkout of the package, to time as well")
arguments = parser.parse_args()
# Numba and torch read these when they are imported.
os.environ["NUMBA_NUM_THREADS"] = str(arguments.threads)
os.environ["NUMBA_OPTIM_THREADING"] = "parallel" if arguments.threads > 1 else "serial"
if arguments.avx2:
    os.environ["NUMBA_CPU_NAME"], os.environ["ATEN_CPU_CAPABILITY"] = "haswell", "avx2"
    os.environ["NUMBA_CPU_FEATURES"] = "+avx,+avx2,+fma,+f16c,+bmi2,+sse4.2"

import torch  # noqa: E402
from benchmarks.common import NARROW, random_array  # noqa: E402

import numba_optim  # noqa: E402

SIZE, TORCH, FLOAT32 = 2**24, "torch fused, bfloat16", "float32"
YARDSTICKS = {"bfloat16": TORCH, "stochastic rounding": TORCH, "packed": FLOAT32}


def ours(package, dtype, options):
    param, *grads = (random_array(SIZE, dtype, seed) for seed in range(3))
    opt = package.AdamW(param, **options)
    return lambda turn: opt.step(grads[turn])


def torch_fused():
    param, *grads = (torch.from_numpy(random_array(SIZE, seed=k)).bfloat16() for k in range(3))
    opt = torch.optim.AdamW([param], fused=True)

    def step(turn):
        param.grad = grads[turn]
        opt.step()

    return step


warnings.filterwarnings("ignore", "a bfloat16 second moment")  # torch's has the same weakness
torch.set_num_threads(arguments.threads)
if arguments.threads == 1:  # then other programs' use of the cores need not count
    racing.clock = time.thread_time
packages = {"": numba_optim}
if arguments.other:
    start = arguments.other / "numba_optim" / "__init__.py"
    spec = importlib.util.spec_from_file_location("other", start)
    packages["other: "] = sys.modules["other"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["other"])

steps = {TORCH: torch_fused()}
for prefix, package in packages.items():
    steps |= {prefix + name: ours(package, *case) for name, case in NARROW.items()}
times = racing.race(steps, arguments.rounds, seconds=0.08)

print("| Step | ns an element | Against | Ratio (quartiles) |\n|---|---|---|---|")
for name, took in times.items():
    yardstick = YARDSTICKS.get(name.removeprefix("other: "), "")
    compared = racing.ratio(times[yardstick], took) if yardstick else ""
    print(f"| {name} | {np.median(took) / SIZE * 1e9:.2f} | {yardstick} | {compared} |")
