"""The real compilers' output for AMD and NVIDIA GPUs. No GPU is needed."""

import json
import re
import sys
import types

import pytest
from gpu_kernel_list import KERNELS
from helpers import ROOT, run

from numba_optim._targets.gpu.kernels import Dialect


@pytest.mark.amdgpu
@pytest.mark.parametrize("architecture", ["gfx90a", "gfx942", "gfx1100", "gfx1201"])
def test_amd_code_objects(architecture):
    report = json.loads(
        run(sys.executable, ROOT / "tests" / "code_objects.py", STANDIN_ARCH=architecture).stdout
    )
    assert list(report) == list(KERNELS)
    for name, kernel in report.items():
        assert kernel["target"].endswith(architecture)
        assert kernel["scratch"] == 0, name

    plain = report["update: float32"]
    assert plain["vgprs"] <= 64
    assert plain["spills"] == 0
    assert not [instruction for instruction in plain["all"] if "f64" in instruction]
    assert [
        instruction for instruction in report["update: float64"]["loop"] if "f64" in instruction
    ]
    accesses = [
        re.sub("dwordx4|b128", "128", i) for i in plain["loop"] if re.search("_(load|store)_", i)
    ]
    assert accesses == ["global_load_128"] * 4 + ["global_store_128"] * 3


@pytest.mark.ptx
@pytest.mark.parametrize("name", KERNELS)
def test_nvidia_ptx(name, monkeypatch):
    from numba import cuda

    source, *settings = KERNELS[name]
    device = types.SimpleNamespace(compute_capability=(8, 0))
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: device)
    function = source(Dialect(cuda, native_float16=False), *settings)
    signature = f"void({', '.join(['int64'] * function.__code__.co_argcount)})"
    ptx, _ = cuda.compile_ptx(function, signature, cc=(8, 0))
    assert ".entry" in ptx
    assert ".local" not in ptx
    if name == "update: float32":
        assert ".f64" not in ptx
        assert 3 * ptx.count("ld.global.v4.f32") == 4 * ptx.count("st.global.v4.f32") > 0
