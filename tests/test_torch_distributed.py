"""FSDP2 over gloo, in real processes on the loopback interface."""

import sys

import pytest
from helpers import ROOT, run

pytestmark = pytest.mark.peers


def torchrun(ranks, *script):
    rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    launcher = sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"
    return run(*launcher, *rendezvous, *script, GLOO_SOCKET_IFNAME="lo").stdout


def test_two_ranks_train_and_save_and_three_resume(tmp_path):
    for ranks, case in ((2, "save"), (3, "resume")):
        printed = torchrun(ranks, ROOT / "tests" / "torch_ranks.py", tmp_path, case)
        assert printed.count("passed") == ranks


def test_the_example():
    assert "2 ranks" in torchrun(2, ROOT / "examples" / "torch_fsdp.py")
