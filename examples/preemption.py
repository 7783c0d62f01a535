"""A job that is pre-empted, saves, and resumes bit for bit.

Run it alone, or with: mpiexec -n 2 python examples/preemption.py --mpi
"""

import os
import signal
import sys
import threading

import numpy as np

from numba_optim import AdamW, schedules

STEPS, CHECKPOINT = 300, "preempted.npz"
comm, rank = None, 0
if "--mpi" in sys.argv:
    from mpi4py import MPI

    from numba_optim.mpi import Sharded

    comm, rank = MPI.COMM_WORLD, MPI.COMM_WORLD.rank

# The handler only sets a flag. Ranks get the signal at different moments, and must agree on a step.
stop = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: stop.set())


def job(resume=False, preempted_at=None):
    weights, lr = np.zeros(1000, np.float32), schedules.cosine(0.05, steps=STEPS)
    opt = Sharded(AdamW, weights, lr=lr) if comm else AdamW(weights, lr=lr)
    if resume:
        opt.load(CHECKPOINT)
    while opt.steps < STEPS:
        # A batch that depends only on the step leaves no random state to save.
        batch = np.random.default_rng([opt.steps, rank]).normal(1, 1, weights.shape)
        if opt.steps == preempted_at and rank == 0:
            os.kill(os.getpid(), signal.SIGTERM)  # as the cluster would
        opt.step(weights - batch)
        if comm.allreduce(stop.is_set(), MPI.LOR) if comm else stop.is_set():
            opt.save(CHECKPOINT)
            stop.clear()
            break
    return opt


unbroken, first_part = job(), job(preempted_at=120)
resumed = job(resume=True)
assert 120 < first_part.steps < resumed.steps == STEPS
assert resumed.params.tobytes() == unbroken.params.tobytes()
if rank == 0:
    print(f"saved after {first_part.steps} steps, and resumed bit for bit")
