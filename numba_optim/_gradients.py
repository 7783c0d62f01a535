"""Gradients for part of a parameter."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class SparseRows:
    """A gradient for some rows of axis 0: `values[i]` belongs to row `indices[i]`.

    Only those rows are updated, weight decay included. Repeated indices are summed first.
    `indices` may also be a boolean mask of the rows.

    >>> import numpy as np
    >>> from numba_optim import Adam
    >>> table = np.zeros((3, 2))
    >>> _ = Adam(table, lr=0.5).step(SparseRows([2], [[1.0, -1.0]]))
    >>> table.round(3).tolist()
    [[0.0, 0.0], [0.0, 0.0], [-0.5, 0.5]]
    """

    indices: Any
    values: Any


@dataclass(frozen=True, eq=False)
class Patch:
    """The gradient `values` for `param[index]`, where `index` holds integers, slices and `...`.

    Only those elements and their moments are updated, weight decay included.

    >>> import numpy as np
    >>> from numba_optim import Adam
    >>> image = np.zeros((2, 3))
    >>> _ = Adam(image, lr=0.5).step(Patch(np.s_[1, 1:], [1.0, -1.0]))
    >>> image.round(3).tolist()
    [[0.0, 0.0, 0.0], [0.0, -0.5, 0.5]]
    """

    index: Any
    values: Any
