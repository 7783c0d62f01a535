"""AMD GPUs, through numba-hip."""

import ctypes
import functools
import importlib
import os

from .binding import Binding, unavailable

NEEDS = "an AMD GPU, ROCm (found through ROCM_PATH), Numba 0.63"


def plausible() -> bool:
    return os.path.exists("/dev/kfd") or os.path.exists("/dev/dxg") or "ROCM_PATH" in os.environ


@functools.cache
def bind() -> Binding:
    try:
        api = importlib.import_module("numba.hip")
        driver = importlib.import_module("numba.hip.hipdrv.driver")
        found = api.is_available() and len(api.gpus) > 0
    except Exception as error:  # which one depends on what is missing
        raise unavailable("hip", f"numba-hip does not load ({error!r})", NEEDS) from error
    if not found:
        raise unavailable("hip", f"HIP finds no device ({api.cuda_error()})", NEEDS)

    def device_of(address: int) -> int:
        number = ctypes.c_int(-1)
        attribute = driver.binding.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        driver.driver.cuPointerGetAttribute(ctypes.addressof(number), attribute, address)
        return number.value

    return Binding("hip", api, driver, device_of, native_float16=True)
