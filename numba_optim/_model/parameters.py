"""The user's parameters: naming them, and noticing when one is no longer what it was."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._base import tensors
from .._base.arrays import Array, View, host_view, writable_view
from .._base.overlap import Territory
from .._base.trees import match, outline

CHANGED = "params has changed since the optimizer was made"


class Parameters:
    """A checked tree of arrays. The lists are in the order of the tree."""

    def __init__(self, tree: Any) -> None:
        _refuse_torch_groups(tree)
        self.tree, self.root = tree, outline(tree)
        leaves = list(self.root.leaves())
        if not leaves:
            raise ValueError("there are no parameters; pass at least one array")
        self.names, self.arrays = [leaf.name for leaf in leaves], [leaf.value for leaf in leaves]
        self.index = {name: slot for slot, name in enumerate(self.names)}
        if twice := [name for slot, name in enumerate(self.names) if self.index[name] != slot]:
            raise ValueError(f"two parameters are both named {twice[0]!r}; rename a key")
        self.aliases = {leaf.alias: leaf.name for leaf in leaves if leaf.alias != leaf.name}
        self.tensors = [slot for slot, array in enumerate(self.arrays) if tensors.is_tensor(array)]
        self.labels = [f"parameter {name!r}" for name in self.names]
        self.views = list(map(writable_view, self.arrays, self.labels))
        kinds = {view.on_device: name for name, view in zip(self.names, self.views, strict=True)}
        if len(kinds) > 1:
            raise ValueError(
                f"parameter {kinds[True]!r} is on a GPU and {kinds[False]!r} is a NumPy array; "
                "move them to one device, or give each device its own optimizer"
            )
        self.on_device, self.territory = True in kinds, Territory(self.labelled)
        self.bases: dict[int, tuple[str, View]] = {}
        self._exports: list[memoryview] = []
        for label, view in self.labelled.items():
            self._watch_base(label, view)

    @property
    def labelled(self) -> dict[str, View]:
        return dict(zip(self.labels, self.views, strict=True))

    @property
    def whole(self) -> "Parameters":
        """The user's own, if these are only shares of them."""
        return self

    def _watch_base(self, label: str, view: View) -> None:
        """A view's memory belongs to something else, which could free it."""
        base = None if view.on_device else view.owner.base
        while isinstance(base, np.ndarray):
            self.bases.setdefault(id(base), (label, host_view(base)))
            base = base.base
        if base is not None:
            # An exported buffer cannot be closed or resized.
            with contextlib.suppress(TypeError, ValueError, BufferError):
                self._exports.append(memoryview(base))

    def note_change(self, changed: Sequence[object] | None = None) -> None:
        """Tell autograd of the tensors that were written, by default all. `changed` is by slot."""
        if slots := [slot for slot in self.tensors if changed is None or changed[slot]]:
            tensors.note_change([self.arrays[slot] for slot in slots])

    def fit(self, slot: int, values: Array, name: str) -> Array:
        """The array that an option gives, with a value for each element of a parameter."""
        try:
            return np.broadcast_to(values, self.views[slot].shape)
        except ValueError:
            raise ValueError(
                f"{name} of shape {values.shape} cannot broadcast to {self.labels[slot]}, of shape "
                f"{self.views[slot].shape}; give it a group with {name} of its own"
            ) from None

    def first_element(self, slot: int) -> int:
        """The number that stochastic rounding gives to a parameter's first element."""
        return 0

    def check(self) -> list[View]:
        """Describe the arrays as they are now, having made sure that they are the same ones."""
        arrays = match(self.root, self.tree, CHANGED, gradients=False)
        views = []
        for slot, (label, before) in enumerate(self.labelled.items()):
            if arrays[slot] is not self.arrays[slot]:
                raise ValueError(
                    f"{label} was replaced in its container, so updates would not reach it; "
                    "write p[...] = new to change its values"
                )
            views.append(writable_view(arrays[slot], label))
            if views[-1].place != before.place:
                raise ValueError(
                    f"{label} was resized, reshaped or moved: it was {before.dtype} {before.shape} "
                    f"and is {views[-1].dtype} {views[-1].shape}; make a new optimizer"
                )
        for label, before in self.bases.values():
            if host_view(before.owner).extent != before.extent:
                raise ValueError(f"the array that {label} views was resized; make a new optimizer")
        return views


def _refuse_torch_groups(tree: Any) -> None:
    for item in tree if isinstance(tree, list | tuple) else ():
        if isinstance(item, dict) and "params" in item:
            options = any(isinstance(value, int | float) for value in item.values())
            if options or isinstance(item["params"], list | tuple):
                raise TypeError(
                    "params looks like torch's list of parameter groups; pass the arrays as "
                    'params, and the groups as groups=[{"params": [...], "lr": ...}]'
                )
