"""A copy of the parameters' tree that holds their averages."""

import numpy as np

from .._base import tensors
from .._base.trees import rebuild
from .contents import Contents


def averaged(contents: Contents) -> object:
    """Each leaf has its parameter's dtype and kind, and is on its device."""
    leaves, parameters, target = [], contents.engine.parameters.whole, contents.engine.target
    for name, array in zip(parameters.names, parameters.arrays, strict=True):
        source = contents.state[name].get("average", contents.params[name])
        values = np.array(source.read(), contents.params[name].dtype)
        if tensors.is_tensor(array):
            leaves.append(tensors.like(array, values))
        elif parameters.on_device:
            leaves.append(target.expose(target.upload(values)))
        else:
            leaves.append(np.empty_like(array, subok=not isinstance(array, np.memmap)))
            np.asarray(leaves[-1])[...] = values
    return rebuild(parameters.root, leaves)
