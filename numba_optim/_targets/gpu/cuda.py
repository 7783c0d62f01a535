"""NVIDIA GPUs, through numba-cuda."""

import ctypes
import functools
import importlib
import importlib.util
import os

from .vendor import Source, Vendor, signature_of, unavailable, versions

NEEDS = "an NVIDIA GPU with its driver (beside CUDA 13 packages, take the extra 'cuda13')"
SYMBOLS = {
    "get_current": "cuCtxGetCurrent",
    "set_current": "cuCtxSetCurrent",
    "retain_context": "cuDevicePrimaryCtxRetain",
    "pointer_attribute": "cuPointerGetAttribute",
    "is_capturing": "cuStreamIsCapturing",
    "allocate": "cuMemAlloc_v2",
    "free": "cuMemFree_v2",
    "allocate_pinned": "cuMemHostAlloc",
    "free_pinned": "cuMemFreeHost",
    "fill": "cuMemsetD8_v2",
    "to_device": "cuMemcpyHtoDAsync_v2",
    "to_host": "cuMemcpyDtoHAsync_v2",
    "load_module": "cuModuleLoadData",
    "find_function": "cuModuleGetFunction",
    "launch": "cuLaunchKernel",
    "new_event": "cuEventCreate",
    "destroy_event": "cuEventDestroy_v2",
    "record": "cuEventRecord",
    "query": "cuEventQuery",
    "wait_for_event": "cuEventSynchronize",
    "wait_for_stream": "cuStreamSynchronize",
    "wait_for_device": "cuCtxSynchronize",
    "order_after": "cuStreamWaitEvent",
}


def plausible() -> bool:
    return importlib.util.find_spec("numba_cuda") is not None


@functools.cache
def bind() -> Vendor:
    if not plausible():
        raise unavailable("cuda", "numba-cuda is not installed", NEEDS)
    try:
        api = importlib.import_module("numba.cuda")
        found = api.is_available()
    except Exception as error:  # which one depends on what is missing
        raise unavailable("cuda", f"numba-cuda does not load ({error!r})", NEEDS) from error
    if not found:
        raise unavailable("cuda", f"CUDA finds no device ({api.cuda_error()})", NEEDS)

    def build(source: Source, device: int) -> tuple[bytes, str]:
        with api.gpus[device]:
            (kernel,) = api.jit(signature_of(source))(source).overloads.values()
            return bytes(kernel.library.get_cubin().code), kernel.entry_name

    def toolchain() -> object:
        nvvm = importlib.import_module("numba.cuda.cudadrv.nvvm").NVVM().get_version()
        return versions("numba", "numba-cuda", "cuda-bindings"), nvvm

    library = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    vendor: Vendor = Vendor(
        "cuda", api, library, SYMBOLS,
        native_float16=False,  # NVVM's IR has no half type
        default_stream=1, toolchain=functools.cache(toolchain),
        architecture=lambda device: "sm_{}{}".format(*api.gpus[device].compute_capability),
        context_of=functools.cache(lambda device: vendor.ask("retain_context", device)),
        build=build, process=os.getpid(),
    )  # fmt: skip
    return vendor
