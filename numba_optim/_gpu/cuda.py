"""NVIDIA GPUs, through numba-cuda."""

import ctypes
import functools
import importlib
import importlib.util
import os

from . import kernels, runtime

NEEDS = "an NVIDIA GPU with its driver (beside CUDA 13 packages, take the extra 'cuda13')"


def may_be_present() -> bool:
    return importlib.util.find_spec("numba_cuda") is not None


@functools.cache
def bind() -> runtime.Vendor:
    if not may_be_present():
        raise runtime.unavailable("cuda", "numba-cuda is not installed", NEEDS)
    try:
        api = importlib.import_module("numba.cuda")
        found = api.is_available()
    except Exception as error:  # which one depends on what is missing
        raise runtime.unavailable("cuda", f"numba-cuda does not load ({error!r})", NEEDS) from error
    if not found:
        raise runtime.unavailable("cuda", f"CUDA finds no device ({api.cuda_error()})", NEEDS)

    def build(source: kernels.KernelFunction, device: int) -> tuple[bytes, str]:
        with api.gpus[device]:
            (kernel,) = api.jit(runtime.signature_of(source))(source).overloads.values()
            return bytes(kernel.library.get_cubin().code), kernel.entry_name

    def toolchain() -> object:
        nvvm = importlib.import_module("numba.cuda.cudadrv.nvvm").NVVM().get_version()
        return runtime.versions("numba", "numba-cuda", "cuda-bindings"), nvvm

    library = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    vendor: runtime.Vendor = runtime.Vendor(
        "cuda", api, library,
        native_float16=False,  # NVVM's IR has no half type
        default_stream=1, toolchain=functools.cache(toolchain),
        architecture=lambda device: "sm_{}{}".format(*api.gpus[device].compute_capability),
        context_of=functools.cache(lambda device: vendor.ask("retain_context", device)),
        build=build, process=os.getpid(),
    )  # fmt: skip
    return vendor
