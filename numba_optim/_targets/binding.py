"""What the GPU target needs from a vendor's Numba package."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._errors import TargetUnavailableError


class Binding(NamedTuple):
    name: str
    api: Any  # numba.hip or numba.cuda, which mirror each other
    driver: Any  # its driver module
    device_of: Callable[[int], int]  # the number of the device that holds an address
    native_float16: bool

    def finished(self, event: Any) -> bool:
        """`event.query()`, without the error that Numba logs whenever the answer is no."""
        runtime = self.driver.binding
        return bool(runtime.cuEventQuery(event.handle)[0] == runtime.CUresult.CUDA_SUCCESS)


def unavailable(name: str, cause: object, needs: str) -> TargetUnavailableError:
    return TargetUnavailableError(
        f"target {name!r} cannot run: {' '.join(str(cause).split())}. It needs {needs}, and the "
        f"{name!r} extra: pip install '.[{name}]' in numba_optim's folder"
    )
