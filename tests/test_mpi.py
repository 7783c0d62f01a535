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
