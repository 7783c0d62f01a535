"""`Sharded` beside an all-reduce and a full optimizer on each rank, interleaved.

Usage: NUMBA_NUM_THREADS=1 mpiexec -n 2 python asv_bench/compare_mpi.py [ELEMENTS]
"""

import sys
import time
import tracemalloc

import numpy as np
from benchmarks.common import random_array
from mpi4py import MPI

from numba_optim import AdamW
from numba_optim.mpi import Sharded

comm = MPI.COMM_WORLD
size = int(sys.argv[1]) if len(sys.argv) > 1 else 2**24
grad = random_array(size, seed=1 + comm.rank)


def sharded(param):
    opt = Sharded(AdamW, param)
    return opt, lambda: opt.step(grad)


def replicated(param, piece):
    """Its best form: a preallocated sum, and the division folded into the step."""
    opt, total = AdamW(param), np.empty_like(grad)

    def step():
        for start in range(0, size, piece):
            comm.Allreduce(grad[start : start + piece], total[start : start + piece])
        opt.step(total, grad_scale=comm.size)

    return opt, step


def seconds(step):
    comm.Barrier()
    began = time.perf_counter()
    for _ in range(3):
        step()
    return comm.allreduce(time.perf_counter() - began, MPI.MAX) / 3


makers = {
    "Sharded": sharded,
    "one all-reduce": lambda param: replicated(param, size),
    "all-reduce in 1 MiB pieces": lambda param: replicated(param, 2**18),
}
steps, memory = {}, {}
for name, maker in makers.items():
    param = random_array(size)
    maker(param)[1]()  # to compile
    tracemalloc.start()
    opt, steps[name] = maker(param)
    steps[name]()
    state = 2 * opt.state["param"]["exp_avg"].nbytes
    memory[name] = state / 2**20, tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()

times = np.array([[seconds(step) for step in steps.values()] for _ in range(21)])
if comm.rank == 0:
    print(f"{comm.size} ranks, {size:,} float32 elements\n")
    print("| | Step | Time over Sharded's | State | With buffers |\n|---|---|---|---|---|")
    for name, column in zip(steps, times.T, strict=True):
        ratio = np.median(column / times[:, 0])
        print(
            f"| {name} | {np.median(column) * 1e3:.1f} ms | {ratio:.2f}× "
            f"| {memory[name][0]:.0f} MiB | {memory[name][1]:.0f} MiB |"
        )
