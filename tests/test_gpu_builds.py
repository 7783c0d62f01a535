"""The real compilers' output for AMD and NVIDIA GPUs. No GPU is needed."""

import json
import re
import sys
import types
from importlib import metadata

import pytest
from gpu_kernel_list import KERNELS, barriers_in
from helpers import ROOT, run

from numba_optim._gpu.kernels import Dialect


def barriers(kernel):
    """How many it has in the source, in the optimised IR and in the machine code."""
    machine = kernel["all"].count("s_barrier") + kernel["all"].count("s_barrier_wait")
    return kernel["barriers"]["source"], kernel["barriers"]["optimised"], machine


@pytest.mark.amdgpu
@pytest.mark.parametrize("architecture", ["gfx90a", "gfx942", "gfx1100", "gfx1201"])
def test_amd_code_objects(architecture):
    report = json.loads(
        run(sys.executable, ROOT / "tests" / "code_objects.py", STANDIN_ARCH=architecture).stdout
    )
    split = report.pop("split")
    assert barriers(split) == (1, 2, 2), "the comparison below must be able to fail"
    assert list(report) == list(KERNELS)
    for name, kernel in report.items():
        assert kernel["target"].endswith(architecture)
        assert kernel["scratch"] == 0, name
        assert len(set(barriers(kernel))) == 1, f"{name}: the barriers are {barriers(kernel)}"
    assert barriers(report["decide: Adam, plain"]) == (0, 0, 0)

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


def machine_code(ptx, folder):
    """The listing of what NVIDIA's linker makes of it for sm_80."""
    from cuda.core import Linker, LinkerOptions, ObjectCode

    linker = Linker(ObjectCode.from_ptx(ptx.encode()), options=LinkerOptions(arch="sm_80"))
    (folder / "cubin").write_bytes(linker.link("cubin").code)
    (tool,) = (f for f in metadata.files("nvidia-cuda-nvdisasm") if f.name == "nvdisasm")
    return run(tool.locate(), folder / "cubin").stdout


@pytest.mark.ptx
@pytest.mark.parametrize("name", KERNELS)
def test_nvidia_ptx(name, monkeypatch, tmp_path):
    from numba import cuda

    source, *settings = KERNELS[name]
    device = types.SimpleNamespace(compute_capability=(8, 0))
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: device)
    function = source(Dialect(cuda, native_float16=False), *settings)
    signature = f"void({', '.join(['int64'] * function.__code__.co_argcount)})"
    ptx, _ = cuda.compile_ptx(function, signature, cc=(8, 0))
    assert ".entry" in ptx
    assert ".local" not in ptx
    assert len(re.findall(r"\bbar(rier)?\.sync", ptx)) == barriers_in(function)
    assert machine_code(ptx, tmp_path).count("BAR.SYNC") == barriers_in(function)
    if name == "update: float32":
        assert ".f64" not in ptx
        assert 3 * ptx.count("ld.global.v4.f32") == 4 * ptx.count("st.global.v4.f32") > 0
