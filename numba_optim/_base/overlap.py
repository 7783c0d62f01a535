"""Whether arrays share memory: exactly, and without comparing every pair."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .arrays import Array, View


def _marks(views: Sequence[View]) -> list[Array]:
    """Lay the views over one array of flags, with a flag for each piece that any could own."""
    start = min(view.extent[0] for view in views)
    stop = max(view.extent[1] for view in views)
    unit = math.gcd(*(n for v in views for n in (v.address - start, v.dtype.itemsize, *v.strides)))
    flags = np.zeros((stop - start) // unit, bool)
    return [
        as_strided(
            flags[(view.address - start) // unit :],
            (*view.shape, view.dtype.itemsize // unit),
            (*(stride // unit for stride in view.strides), 1),
        )
        for view in views
    ]


def _overlaps_itself(view: View) -> bool:
    reach = view.dtype.itemsize
    for stride, length in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if length > 1 and stride < reach:
            break
        reach += stride * (length - 1)
    else:
        return False
    low, high = view.extent
    if view.size * view.dtype.itemsize > high - low:
        return True
    return bool((np.diff(np.sort(view.offsets())) < view.dtype.itemsize).any())


def _culprit(suspects: Mapping[str, View], view: View) -> str:
    for name, suspect in suspects.items():
        theirs, ours = _marks([suspect, view])
        theirs[...] = True
        if ours.any():
            return name
    raise AssertionError("an overlap was found, but not its other half")


class Territory:
    """The memory of arrays that a step writes. Refuses arrays that share any."""

    def __init__(self, views: Mapping[str, View]) -> None:
        # Arrays whose extents intersect form a cluster. Only there do elements need a look.
        self.starts: list[int] = []
        self.stops: list[int] = []
        self._clusters: list[dict[str, View]] = []
        for (low, high), name in sorted((view.extent, name) for name, view in views.items()):
            if low == high:
                continue
            if _overlaps_itself(views[name]):
                raise ValueError(f"elements of {name} share memory with each other; pass a copy")
            if not self.stops or low >= self.stops[-1]:
                self.starts.append(low)
                self.stops.append(high)
                self._clusters.append({})
            self.stops[-1] = max(self.stops[-1], high)
            self._clusters[-1][name] = views[name]
        for cluster in self._clusters:
            if len(cluster) > 1:
                self._refuse_sharing(cluster)

    @staticmethod
    def _refuse_sharing(cluster: dict[str, View]) -> None:
        for name, marks in zip(cluster, _marks(list(cluster.values())), strict=True):
            if marks.any():
                raise ValueError(
                    f"{_culprit(cluster, cluster[name])} and {name} share memory; "
                    "pass the array once, or copy it"
                )
            marks[...] = True

    def refuse_overlap(self, readers: Iterable[tuple[str, View]]) -> None:
        """Raise if any of the named arrays shares memory with the territory."""
        near: dict[int, dict[str, View]] = {}
        for name, view in readers:
            low, high = view.extent
            first, last = bisect_right(self.stops, low), bisect_left(self.starts, high)
            for index in range(first, last) if low < high else ():
                near.setdefault(index, {})[name] = view
        for index, visitors in near.items():
            cluster = self._clusters[index]
            marks = _marks([*cluster.values(), *visitors.values()])
            for owned in marks[: len(cluster)]:
                owned[...] = True
            for (name, view), visited in zip(visitors.items(), marks[len(cluster) :], strict=True):
                if visited.any():
                    raise ValueError(
                        f"{name} overlaps {_culprit(cluster, view)}, which the step writes; "
                        "pass a copy"
                    )
