"""What the package assumes of ROCm 6 and 7, against their real bindings and runtime library."""

import os
from pathlib import Path

import pytest
from helpers import python, run

from numba_optim._gpu.runtime import SYMBOLS

pytestmark = pytest.mark.amdgpu
ROCM = Path(os.environ.get("ROCM_PATH", "/"))


def test_the_real_runtime_has_every_function():
    listing = run(ROCM / "llvm/bin/llvm-nm", "-DUj", ROCM / "llvm/lib/libamdhip64.so.6").stdout
    assert {hip for hip, _ in SYMBOLS.values() if hip} <= {
        line.partition("@")[0] for line in listing.splitlines()
    }


@pytest.mark.parametrize("release", ["6.3.3", "7.2.2"])
def test_a_kernel_compiles_beside_the_bindings_of(release, tmp_path):
    source = """
        import standin
        standin.connect()
        sys.path.insert(0, sys.argv[1])
        import hip as bindings
        from hip import hip as older
        from numba.hip.hipdrv.driver import driver
        from numba_optim._bind.binder import DEVICE_ORDINAL
        from numba_optim._gpu import hip
        from numba_optim._gpu import gpu_target as target
        from numba_optim._gpu import runtime as vendor

        assert bindings.ROCM_VERSION_NAME == sys.argv[2], bindings.ROCM_VERSION_NAME
        ours = hip.bind()
        # numba-hip 0.1 hands its calls on to these.
        driver.cudaGetDeviceProperties = older.hipGetDeviceProperties
        driver.cuDriverGetVersion = older.hipDriverGetVersion

        properties = older.hipDeviceProp_t()
        assert older.hipGetDeviceProperties(properties, 1)[0] == 0
        assert properties.gcnArchName == b"gfx90a:sramecc+:xnack-"
        assert ours.architecture(1) == "gfx90a"
        assert properties.c_sizeof() == hip.PROPERTIES_BYTES
        assert ours.toolchain()[-1] == older.hipDriverGetVersion()[1]
        errors = older.hipError_t
        assert vendor.OUT_OF_MEMORY == errors.hipErrorOutOfMemory
        assert vendor.NOT_READY == errors.hipErrorNotReady
        assert target.CAPTURED_ELSEWHERE == errors.hipErrorStreamCaptureImplicit
        assert DEVICE_ORDINAL == older.hipPointer_attribute.HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL

        from numba_optim._gpu import kernels
        from numba_optim._gpu.runtime import device_of
        device_of(ours, 1).kernel(kernels.scatter_source)  # the stand-in refuses another's code
    """
    python(
        source,
        ROCM / "bindings" / release,
        release,
        LD_LIBRARY_PATH=str(ROCM / "lib"),
        NUMBA_CACHE_DIR=str(tmp_path),
        STANDIN_ARCH_1="gfx90a:sramecc+:xnack-",
    )
    assert len(list(tmp_path.rglob("hip_*.code"))) == 1


def test_compiling_leaves_the_callers_device_current(tmp_path):
    source = """
        import standin
        standin.connect()
        from numba.hip.hipdrv.driver import Context
        from numba_optim._gpu import hip
        from numba_optim._gpu import kernels
        from numba_optim._gpu.runtime import device_of

        Context.pop = lambda context: None  # numba-hip 0.1 does not go back to the earlier device
        device_of(hip.bind(), 1).kernel(kernels.scatter_source)
        print(hip.bind().ask("get_current"))
    """
    assert python(source, NUMBA_CACHE_DIR=str(tmp_path)).stdout == "0\n"
