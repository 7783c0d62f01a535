"""The timings of `check`: a float32 AdamW step beside a plain copy, and beside torch's."""

import functools
import statistics
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from .. import _targets
from .._algorithms import AdamW
from .placing import library_placer

ARRAYS, ROUNDS, SECONDS = 300, 5, 0.05
STEP_BYTES, COPY_BYTES = 28, 8  # for each element


def timings(target: str, elements: int) -> list[dict[str, Any]]:
    small = max(1, elements // 2**12)
    works = {f"1 x {elements:,}": [elements], f"{ARRAYS} x {small:,}": [small] * ARRAYS}
    results = []
    for work, sizes in works.items():
        for who, seconds in _race(target, sizes).items():
            rate = (COPY_BYTES if who == "copy" else STEP_BYTES) * sum(sizes) / seconds / 1e9
            results.append({"work": work, "who": who, "seconds": seconds, "gb_per_s": rate})
    return results


def _race(target: str, sizes: list[int]) -> dict[str, float]:
    """The median time of each, over rounds in which they take turns."""
    api = None if target == "cpu" else _targets.GPUS[target].bind().api
    place, finish = (api.to_device, api.synchronize) if api else (np.array, lambda: None)

    def arrays(place: Callable[..., Any], sizes: list[int] = sizes) -> list[Any]:
        return [place(np.full(size, 0.5, np.float32)) for size in sizes]

    to, source = arrays(place, [sum(sizes)] * 2)
    steps: dict[str, Callable[[], object]] = {
        "numba_optim": functools.partial(AdamW(arrays(place), target=target).step, arrays(place)),
        "copy": functools.partial(type(to).copy_to_device if api else np.copyto, to, source),
    }
    if as_tensor := library_placer("torch", target):
        tensors = arrays(as_tensor)
        for tensor, gradient in zip(tensors, arrays(as_tensor), strict=True):
            tensor.grad = gradient
        steps["torch fused"] = sys.modules["torch"].optim.AdamW(tensors, fused=True).step

    def timed(step: Callable[[], object], count: int) -> float:
        finish()
        began = perf_counter()
        for _ in range(count):
            step()
        finish()
        return (perf_counter() - began) / count

    # The first call compiles.
    counts = {who: 1 + int(SECONDS / min(timed(f, 1), timed(f, 1))) for who, f in steps.items()}
    rounds = [{who: timed(step, counts[who]) for who, step in steps.items()} for _ in range(ROUNDS)]
    return {who: statistics.median(each[who] for each in rounds) for who in steps}
