"""AMD GPUs, through numba-hip."""

import ctypes
import functools
import importlib
import os
from importlib import metadata
from pathlib import Path

from .vendor import Source, Vendor, signature_of, unavailable

NEEDS = "an AMD GPU, ROCm (found through ROCM_PATH), Numba 0.63"
SYMBOLS = {
    "get_current": "hipGetDevice",
    "set_current": "hipSetDevice",
    "pointer_attribute": "hipPointerGetAttribute",
    "is_capturing": "hipStreamIsCapturing",
    "allocate": "hipMalloc",
    "free": "hipFree",
    "allocate_pinned": "hipHostMalloc",
    "free_pinned": "hipHostFree",
    "fill": "hipMemsetD8",
    "to_device": "hipMemcpyHtoDAsync",
    "to_host": "hipMemcpyDtoHAsync",
    "load_module": "hipModuleLoadData",
    "find_function": "hipModuleGetFunction",
    "launch": "hipModuleLaunchKernel",
    "new_event": "hipEventCreateWithFlags",
    "destroy_event": "hipEventDestroy",
    "record": "hipEventRecord",
    "query": "hipEventQuery",
    "wait_for_event": "hipEventSynchronize",
    "wait_for_stream": "hipStreamSynchronize",
    "order_after": "hipStreamWaitEvent",
}


def plausible() -> bool:
    return os.path.exists("/dev/kfd") or os.path.exists("/dev/dxg") or "ROCM_PATH" in os.environ


def runtimes() -> list[str]:
    """The copies of the HIP runtime in this process."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return sorted({line[line.index("/") :] for line in lines if "/libamdhip64" in line})


@functools.cache
def bind() -> Vendor:
    try:
        api = importlib.import_module("numba.hip")
        driver = importlib.import_module("numba.hip.hipdrv.driver").driver
        found = api.is_available() and len(api.gpus) > 0
    except Exception as error:  # which one depends on what is missing
        raise unavailable("hip", f"numba-hip does not load ({error!r})", NEEDS) from error
    if not found:
        raise unavailable("hip", f"HIP finds no device ({api.cuda_error()})", NEEDS)

    @functools.cache
    def architecture(device: int) -> str:
        return str(driver.cudaGetDeviceProperties(device).gcnArchName).partition(":")[0]

    def build(source: Source, device: int) -> tuple[bytes, str]:
        with api.gpus[device]:
            # numba-hip gives every device the architecture of device 0.
            api.get_current_device().amdgpu_arch = architecture(device)
            (kernel,) = api.jit(signature_of(source))(source).overloads.values()
            return bytes(kernel.library.get_codeobj()), kernel.entry_name

    def toolchain() -> object:
        packages = ("numba", "numba-hip", "rocm-bindings-compiler")
        return (
            [metadata.version(name) for name in packages],
            runtimes(),
            driver.cuDriverGetVersion(),
        )

    library = ctypes.CDLL(runtimes()[0])
    return Vendor(
        "hip", api, library, SYMBOLS, native_float16=True,
        default_stream=0,  # the interface's 1 has crashed older runtimes
        toolchain=functools.cache(toolchain), architecture=architecture, context_of=int,
        build=build, process=os.getpid(),
    )  # fmt: skip
