"""What the standard protocols do not say about a torch tensor. This never imports torch."""

import sys
from typing import Any

from .._kernels.formats import dtype_named


def is_tensor_type(kind: type) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(kind, torch.Tensor)


def is_tensor(value: object) -> bool:
    return is_tensor_type(type(value))


def current_stream(array: Any) -> int:
    """A tensor names no stream: its work is on torch's current one."""
    if not is_tensor(array):
        return 0
    return int(sys.modules["torch"].cuda.current_stream(array.device).cuda_stream)


def is_bfloat16(value: Any) -> bool:
    return is_tensor(value) and value.dtype == sys.modules["torch"].bfloat16


def is_lazy(value: Any) -> bool:
    return is_tensor(value) and bool(value.is_conj() or value.is_neg())


def by_value(tensor: Any) -> Any:
    """A NumPy array, or a tensor on a GPU, whose memory holds the values that the tensor shows."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_cuda:
        return tensor
    if is_bfloat16(tensor):
        return tensor.view(sys.modules["torch"].int16).numpy().view(dtype_named("bfloat16"))
    return tensor.numpy()


def note_change(written: list[Any]) -> None:
    sys.modules["torch"].autograd.graph.increment_version(written)


def like(tensor: Any, values: Any) -> Any:
    """A new tensor of the same dtype, on the same device."""
    exact = values.astype("float32") if values.itemsize == 2 else values
    return tensor.detach().new_tensor(exact)
