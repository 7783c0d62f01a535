"""NVIDIA GPUs, through numba-cuda."""

import functools
import importlib
import importlib.util

from .binding import Binding, unavailable

NEEDS = "an NVIDIA GPU with its driver"


def plausible() -> bool:
    return importlib.util.find_spec("numba_cuda") is not None


def load() -> Binding:
    """The binding, whether or not there is a device."""
    api = importlib.import_module("numba.cuda")
    driver = importlib.import_module("numba.cuda.cudadrv.driver")

    def device_of(address: int) -> int:
        attribute = driver.binding.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return int(
            driver.driver.cuPointerGetAttribute(attribute, driver.binding.CUdeviceptr(address))
        )

    return Binding("cuda", api, driver, device_of, native_float16=False)  # NVVM IR has no half type


@functools.cache
def bind() -> Binding:
    if not plausible():
        raise unavailable("cuda", "numba-cuda is not installed", NEEDS)
    try:
        binding = load()
        found = binding.api.is_available()
    except Exception as error:  # which one depends on what is missing
        raise unavailable("cuda", f"numba-cuda does not load ({error!r})", NEEDS) from error
    if not found:
        raise unavailable("cuda", f"CUDA finds no device ({binding.api.cuda_error()})", NEEDS)
    return binding
