import json
import sys

import numpy as np
import pytest
from helpers import ROOT, python, run

CASES = ROOT / "tests" / "mpi_cases.py"


@pytest.mark.mpi
def test_one_two_and_three_ranks(tmp_path):
    expected = CASES.read_text().count("\ndef case_")
    order = [2, 3, 1, 2]  # each run resumes the checkpoint of the one before
    for ranks in order:
        # `-m mpi4py` aborts all ranks if one fails; MPICH's own time-out ends a hang.
        command = ["mpiexec", "-n", ranks, sys.executable, "-m", "mpi4py", CASES, tmp_path]
        assert len(run(*command, timeout=300, MPIEXEC_TIMEOUT="280").stdout.split()) == expected
    with np.load(tmp_path / "relay") as file:
        assert json.loads(file["meta"].tobytes())["steps"] == 1 + len(order)


def test_without_mpi4py():
    done = python("sys.modules['mpi4py'] = None; import numba_optim.mpi", check=False)
    assert "pip install '.[mpi]'" in done.stderr


PREEMPTED = """
import os, random, signal, sys
import numpy as np
from mpi4py import MPI
from numba_optim import Adam
from numba_optim._mpi import ranks as team
from numba_optim.mpi import Sharded

team.PATIENCE, size = 0.2, 200_000
world, grad, outcomes = MPI.COMM_WORLD, np.ones(size), []
random.seed(world.rank)


class Done(Exception):
    pass


def save(*_):
    global signalled
    signalled = True
    opt.save(sys.argv[1])
    raise Done


signal.signal(signal.SIGALRM, save)
for attempt in range(20):
    opt = Sharded(Adam, np.zeros(size), world.Dup(), lr=1.0, betas=(0, 0.5), eps=0)
    opt.step(grad)
    opt.save(sys.argv[1])
    try:
        signalled = False
        late = 0.1 * world.rank * (attempt % 2)
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-3, 2e-3) + late)
        try:
            while True:
                opt.step(grad)
        finally:
            while not signalled:  # this rank's signal is yet to come
                pass
    except Done:
        outcomes.append("saved")
    except (ValueError, RuntimeError):
        outcomes.append("failed")
    world.Barrier()
    whole = Adam(np.zeros(size))
    whole.load(sys.argv[1])
    assert (whole.params.round() == -whole.steps).all()
    assert np.allclose(whole.state["param"]["exp_avg_sq"], 1 - 0.5**whole.steps)
    assert len(set(world.allgather(outcomes[-1]))) == 1
print(*outcomes, flush=True)
"""


@pytest.mark.mpi
def test_a_handler_that_saves_on_two_ranks(tmp_path):
    command = ["mpiexec", "-n", 2, sys.executable, "-m", "mpi4py", "-c", PREEMPTED, tmp_path / "f"]
    outcomes = run(*command, timeout=120, MPIEXEC_TIMEOUT="100").stdout
    assert outcomes.count("saved") + outcomes.count("failed") == 40
    assert "failed" in outcomes
