"""Each example checks its own result, and exits with an error if it is wrong."""

import re
import sys

import pytest
from helpers import ROOT, run

from numba_optim import available_targets

EXAMPLES = ROOT / "examples"
SPECIAL = ("train_digits.py", "gpu_or_cpu.py", "data_parallel.py", "preemption.py", "torch_fsdp.py")


@pytest.mark.slow
@pytest.mark.examples
@pytest.mark.parametrize("optimizer", ["adamw", "adam", "radam", "transformers_adamw"])
def test_digits(optimizer, tmp_path):
    done = run(sys.executable, EXAMPLES / "train_digits.py", "--optimizer", optimizer, cwd=tmp_path)
    assert float(re.search(r"on cpu: ([\d.]+)%", done.stdout)[1]) >= 97
    assert "60/60" in done.stderr
    assert (tmp_path / "digits_loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.examples
@pytest.mark.parametrize(
    "name", sorted(p.name for p in EXAMPLES.glob("*.py") if p.name not in SPECIAL)
)
def test_example(name, tmp_path):
    assert run(sys.executable, EXAMPLES / name, cwd=tmp_path).stdout


def test_gpu_or_cpu():
    source = "import runpy, standin, sys; standin.connect(); runpy.run_path(sys.argv[1])"
    done = run(sys.executable, "-c", source, EXAMPLES / "gpu_or_cpu.py")
    assert f"ran on {[*available_targets(), 'cpu'][1]}," in done.stdout


@pytest.mark.mpi
def test_data_parallel():
    done = run("mpiexec", "-n", 2, sys.executable, "-m", "mpi4py", EXAMPLES / "data_parallel.py")
    assert "[26, 25] elements" in done.stdout


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
@pytest.mark.parametrize("ranks", [0, pytest.param(2, marks=pytest.mark.mpi)])
def test_preemption(ranks, tmp_path):
    launcher = (
        ["mpiexec", "-n", ranks, sys.executable, "-m", "mpi4py"] if ranks else [sys.executable]
    )
    done = run(*launcher, EXAMPLES / "preemption.py", *["--mpi"] * bool(ranks), cwd=tmp_path)
    assert "bit for bit" in done.stdout
