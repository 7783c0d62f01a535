"""The user's own values in a checkpoint: JSON, with its arrays in members of their own."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._base import tensors
from .._base.arrays import Array, hides_elements

Route = list[str | int]


def split_extra(extra: object) -> tuple[object, list[tuple[Route, Array]]]:
    """JSON with None in place of the arrays, and the arrays with their places."""
    if not isinstance(extra, Mapping):
        raise TypeError(f"extra is a {type(extra).__name__}; it must be a dict")
    arrays: list[tuple[Route, Array]] = []

    def visit(value: Any, route: Route) -> object:
        where = "extra" + "".join(f"[{key!r}]" for key in route[:6])
        if isinstance(value, np.generic) and value.dtype.kind in "biufU":
            value = value.item()
        if value is None or isinstance(value, str | int | float):
            return value
        if len(route) > 100:
            raise ValueError(f"{where} contains itself")
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {key: visit(item, [*route, key]) for key, item in value.items()}
        if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
            return [visit(item, [*route, k]) for k, item in enumerate(value)]
        if hasattr(value, "__array__") and not hides_elements(value) and not hasattr(value, "unit"):
            array = np.asarray(tensors.by_value(value.cpu()) if tensors.is_tensor(value) else value)
            if array.dtype.kind in "biufcSUMm" or array.dtype.name == "bfloat16":
                arrays.append((route, array))
                return None
        raise TypeError(
            f"{where} is a {type(value).__name__}; extra holds JSON values, dicts with strings as "
            "keys, and arrays without objects, masks or units"
        )

    return visit(extra, []), arrays
