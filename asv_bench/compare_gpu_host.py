"""Time what a GPU step costs the host, beside another checkout of the package.

Usage: STANDIN_IDLE=1 python asv_bench/compare_gpu_host.py hip|cuda OTHER_CHECKOUT
With the stand-in runtime, as .ci/test-gpu sets it up, and STANDIN_IDLE, launches do nothing.
"""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
from benchmarks.gpu import FIRST_STEP, HOST_WORK, host_step
from racing import duration, race, ratio

import numba_optim

target, other = sys.argv[1], Path(sys.argv[2])
spec = importlib.util.spec_from_file_location("other", other / "numba_optim" / "__init__.py")
packages = {"this": numba_optim, "other": importlib.util.module_from_spec(spec)}
sys.modules["other"] = packages["other"]
spec.loader.exec_module(packages["other"])


def show(work, times):
    this, theirs = (duration(np.median(times[name])) for name in packages)
    print(f"| {work} | {this} | {theirs} | {ratio(times['other'], times['this'])} |", flush=True)


def first_step(package):
    source = "import time\n{}\nbegan = time.perf_counter()\n{}\nprint(time.perf_counter() - began)"
    setup, step = (part.format(target=target) for part in FIRST_STEP)
    folder = Path(package.__file__).parent.parent
    command = [sys.executable, "-c", source.format(setup, step)]
    return float(subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout)


print("| Work | This | Other | Other over this (quartiles) |\n|---|---|---|---|")
for work in HOST_WORK:
    steps = {name: host_step(package, target, work) for name, package in packages.items()}
    show(work, race(steps, rounds=15, seconds=0.1))
# The first round fills the caches.
rounds = np.array([[first_step(package) for package in packages.values()] for _ in range(4)])[1:]
show("the first step in a second process", dict(zip(packages, rounds.T, strict=True)))
