"""AMD GPUs, through numba-hip."""

import ctypes
import functools
import importlib
import os
import re
from pathlib import Path

from .._errors import TargetUnavailableError
from .kernels import KernelFunction
from .runtime import Vendor, signature_of, unavailable, versions

NEEDS = "an AMD GPU, ROCm (found through ROCM_PATH), Numba 0.63"
# In the `hipDeviceProp_t` of ROCm 6 and later. numba-hip's bindings to it differ between releases.
PROPERTIES_BYTES, ARCHITECTURE_OFFSET = 1472, 1160


def may_be_present() -> bool:
    return os.path.exists("/dev/kfd") or os.path.exists("/dev/dxg") or "ROCM_PATH" in os.environ


def runtimes() -> list[str]:
    """The copies of the HIP runtime in this process, where the system tells."""
    maps = Path("/proc/self/maps")
    lines = maps.read_text().splitlines() if maps.exists() else []
    return sorted({line[line.index("/") :] for line in lines if "/libamdhip64" in line})


def runtime_warning() -> str | None:
    if len(found := runtimes()) < 2:
        return None
    return (
        f"{len(found)} HIP runtimes are loaded ({', '.join(found)}), and none knows another's "
        "memory. torch's ROCm wheels may bring their own: install a torch that is built against "
        "the system's ROCm, or start Python with LD_PRELOAD set to the system's libamdhip64.so"
    )


def _why_not(error: Exception) -> TargetUnavailableError:
    bindings = versions("rocm-bindings-hip").get("rocm-bindings-hip", "")
    if bindings and re.search(r"lib(rocm|amd|hip|LLVM|clang)\S*\.so", str(error)):
        release = ".".join(bindings.split(".")[:2])
        return TargetUnavailableError(
            f"target 'hip' cannot run: numba-hip's bindings are for ROCm {release}, whose "
            f"libraries do not load ({error}). Repeating pip install '.[hip]' will not help: "
            f"install ROCm {release} and set ROCM_PATH, or see docs/gpu.md for an older ROCm"
        )
    return unavailable("hip", f"numba-hip does not load ({error!r})", NEEDS)


@functools.cache
def bind() -> Vendor:
    try:
        api = importlib.import_module("numba.hip")
        module = importlib.import_module("numba.hip.hipdrv.driver")
        found = api.is_available() and len(api.gpus) > 0
        library = module.find_runtime() if found else None
    except Exception as error:  # which one depends on what is missing
        raise _why_not(error) from error
    if library is None:
        raise unavailable("hip", f"HIP finds no device ({api.cuda_error()})", NEEDS)

    @functools.cache
    def architecture(device: int) -> str:
        properties = ctypes.create_string_buffer(PROPERTIES_BYTES)
        vendor.call("properties", properties, device)
        name = ctypes.string_at(ctypes.addressof(properties) + ARCHITECTURE_OFFSET)
        return name.decode().partition(":")[0]

    def build(source: KernelFunction, device: int) -> tuple[bytes, str]:
        with api.gpus[device]:
            # numba-hip gives every device the architecture of device 0.
            api.get_current_device().amdgpu_arch = architecture(device)
            (kernel,) = api.jit(signature_of(source))(source).overloads.values()
            return bytes(kernel.library.get_codeobj()), kernel.entry_name

    def toolchain() -> object:
        packages = versions("numba", "numba-hip", "rocm-bindings-compiler", "rocm-llvm-python")
        return packages, os.environ.get("ROCM_PATH"), vendor.ask("version")

    vendor: Vendor = Vendor(
        "hip", api, library, native_float16=True,
        default_stream=0,  # the interface's 1 has crashed older runtimes
        toolchain=functools.cache(toolchain), architecture=architecture, context_of=int,
        build=build, process=os.getpid(), runtime_warning=runtime_warning,
    )  # fmt: skip
    return vendor
