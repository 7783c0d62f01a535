"""The moments, master copies and step counts, in a target's memory."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ._arrays import DType, View, compute_dtype, dense_strides, dtype_named
from ._groups import Groups
from ._options import whole_number
from ._parameters import Parameters
from ._targets.protocol import Target

# In the order of the kernels' operands.
ENTRIES = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "master")
LINE, PAGE = 64, 4096
STAGGER_FROM = 100 * PAGE  # so that the padding stays under 1%


class State:
    """`views[i]` maps entry names to parameter i's arrays, which all lie in `arena`."""

    def __init__(self, parameters: Parameters, groups: Groups, target: Target) -> None:
        self._target = target
        places, end = [], 0
        for index, param in enumerate(parameters.views):
            options = groups.options[groups.of_parameter[index]]
            dtypes = _entry_dtypes(param.dtype, options, parameters.labels[index])
            for entry, dtype in dtypes.items():
                size = param.size * dtype.itemsize
                end += -end % (16 if size < 100 * LINE else LINE)
                if size >= STAGGER_FROM:
                    # Streams at one page offset fight over cache sets, so give each its own.
                    wanted = param.address // LINE * LINE + 832 * (1 + ENTRIES.index(entry))
                    end += (wanted - end) % PAGE
                places.append((index, entry, end, dtype))
                end += size
        self.arena = target.zeros(end)
        self.views: list[dict[str, View]] = [{} for _ in parameters.views]
        for index, entry, offset, dtype in places:
            param = parameters.views[index]
            strides = dense_strides(param.shape, dtype.itemsize, like=param.strides)
            self.views[index][entry] = self.arena.part(offset, param.shape, strides, dtype)
            if entry == "master":
                target.write(self.views[index][entry], target.read(param))
        cells = 1 + len(parameters.views)
        self.counts = target.zeros(8 * cells).part(0, (cells,), (8,), np.dtype(np.int64))
        if any(_coarse_second_moment(group) for group in groups.options):
            warnings.warn(
                "a bfloat16 second moment stops decaying, because each change rounds away; "
                "pass stochastic_rounding=True",
                stacklevel=6,
            )

    def count(self, index: int) -> View:
        """Where parameter `index` has its step count."""
        return self.counts.part(8 + 8 * index, (), (), self.counts.dtype)

    def reset(self) -> None:
        for views in self.views:
            for entry, view in views.items():
                if entry != "master":
                    self._target.write(view, np.zeros((), view.dtype))
        self._target.write(self.counts, np.zeros((), np.int64))


def _moment_names(options: Mapping[str, Any]) -> tuple[str | None, str | None]:
    chosen = options["state_dtype"]
    return chosen if isinstance(chosen, tuple) else (chosen, chosen)


def _coarse_second_moment(options: Mapping[str, Any]) -> bool:
    coarse = _moment_names(options)[1] == "bfloat16" and not options["stochastic_rounding"]
    return coarse and bool(options["params"])


def _entry_dtypes(param: DType, options: Mapping[str, Any], label: str) -> dict[str, DType]:
    dtypes = {}
    for entry, name in zip(ENTRIES, _moment_names(options), strict=False):
        dtypes[entry] = dtype_named(name) if name else compute_dtype(param)
        if param.kind == "c":
            if dtypes[entry].itemsize == 2:
                raise ValueError(
                    f"{label} is complex, and there is no complex {name} for its moments; "
                    "put it in a group with state_dtype=None"
                )
            dtypes[entry] = np.promote_types(dtypes[entry], np.complex64)
    if options.get("amsgrad"):
        dtypes["max_exp_avg_sq"] = dtypes["exp_avg_sq"]
    if options["master_weights"] and param.itemsize == 2:
        dtypes["master"] = np.dtype(np.float32)
    return dtypes


class ParameterState(Mapping[str, Any]):
    """One parameter's live state. Assigning to an entry copies into it."""

    def __init__(self, state: State, index: int, target: Target, lock: Any) -> None:
        self._state, self._index, self._target, self._lock = state, index, target, lock

    def __getitem__(self, entry: str) -> Any:
        if entry == "step":
            with self._lock:
                return int(self._target.read(self._state.count(self._index)))
        return self._target.expose(self._state.views[self._index][entry])

    def __setitem__(self, entry: str, value: Any) -> None:
        if entry == "step":
            view, value = self._state.count(self._index), whole_number(value, "step")
        else:
            view = self._state.views[self._index][entry]
        with self._lock:
            self._target.write(view, np.broadcast_to(np.asarray(value, view.dtype), view.shape))

    def __iter__(self) -> Iterator[str]:
        return iter(("step", *self._state.views[self._index]))

    def __len__(self) -> int:
        return 1 + len(self._state.views[self._index])

    def __reduce__(self) -> tuple[Any, ...]:
        copies = {entry: np.array(value) for entry, value in self.items()}
        return dict, ({**copies, "step": self["step"]},)

    def __repr__(self) -> str:
        return repr(dict(self))
