"""Data-parallel logistic regression. Run it with: mpiexec -n 2 python examples/data_parallel.py"""

import numpy as np
from mpi4py import MPI

from numba_optim import AdamW
from numba_optim.mpi import Sharded

comm = MPI.COMM_WORLD
truth = np.random.default_rng(0).normal(size=50)
random = np.random.default_rng([1, comm.rank])  # each rank draws its own data


def batch(count):
    x = random.normal(size=(count, truth.size))
    return x, x @ truth > 0


params = {"w": np.zeros(truth.size), "b": np.zeros(())}  # the same on every rank
opt = Sharded(AdamW, params, lr=0.03, max_grad_norm=1.0)
for _ in range(300):
    x, labels = batch(128)
    residual = 1 / (1 + np.exp(-(x @ params["w"] + params["b"]))) - labels
    opt.step({"w": x.T @ residual / len(x), "b": residual.mean()})

x, labels = batch(2000)
accuracy = comm.allreduce(np.mean((x @ params["w"] + params["b"] > 0) == labels)) / comm.size
shares = comm.gather(sum(state["exp_avg"].size for state in opt.state.values()))
if comm.rank == 0:
    print(f"accuracy {accuracy:.1%}; the ranks hold the moments of {shares} elements")
assert accuracy > 0.97
assert len(set(comm.allgather(params["w"].tobytes()))) == 1
