"""The algorithms. Each is declared here alone: its numbers, the options it takes, and its defaults.

All of them update an element by p = k·p − a·m / (c·√v + e), and differ in the numbers a, c and e.
A function for those gets the group's options `h`, the rate, the step t from 1, and the bias
corrections bc1 = 1 − β1^t and bc2 = 1 − β2^t.
"""

import math
from typing import Any, Literal, Unpack

from ._compiler.jit import jitable
from ._inputs.options import ByName, CommonOptions, Rates
from ._kernels.scalars import Group
from ._optimizer import Optimizer


@jitable
def _adam(h: Group, lr: float, t: int, bc1: float, bc2: float) -> tuple[float, float, float]:
    root = math.sqrt(bc2)
    if h.eps_placement > 0.0:  # "raw"
        return lr * root / bc1, 1.0, h.eps
    return lr / bc1, 1.0 / root, h.eps


class AdamWOptions(CommonOptions, total=False):
    eps_placement: ByName[Literal["corrected", "raw"]]
    amsgrad: ByName[bool]
    nesterov: ByName[bool]


class AdamW(Optimizer, numbers=_adam, options=AdamWOptions, weight_decay=1e-2):
    """Adam with decoupled weight decay, the same as `torch.optim.AdamW`.

    At step t, each element p with the gradient g becomes:

        m = β1·m + (1−β1)·g        v = β2·v + (1−β2)·g²
        p = (1 − lr·weight_decay)·p − lr · (m / (1−β1^t)) / (√(v / (1−β2^t)) + eps)

    Example:
        >>> import numpy as np
        >>> params = {"w": np.ones(1), "b": np.ones(1)}
        >>> opt = AdamW(params, lr=0.1, weight_decay={"w": 0.5, "b": 0.0})
        >>> opt.step({"w": [1.0], "b": [1.0]})
        StepResult(skipped=False, grad_norm=None)
        >>> params["w"].round(6).tolist(), params["b"].round(6).tolist()
        ([0.85], [0.9])

    Args:
        weight_decay: as in the equation. The default is 0.01.
        eps_placement: "raw" adds eps to √v before the bias correction, as Keras does.
        amsgrad: use the largest v so far in place of v.
        nesterov: use Nesterov momentum, as optax does.
    """

    def __init__(self, params: Any, lr: Rates = 1e-3, **options: Unpack[AdamWOptions]) -> None:
        super().__init__(params, lr, **options)


class AdamOptions(AdamWOptions, total=False):
    decoupled_weight_decay: ByName[bool]


class Adam(Optimizer, numbers=_adam, options=AdamOptions, decoupled_weight_decay=False):
    """Adam, the same as `torch.optim.Adam`.

    At step t, each element p with the gradient g becomes:

        g = g + weight_decay·p     m = β1·m + (1−β1)·g        v = β2·v + (1−β2)·g²
        p = p − lr · (m / (1−β1^t)) / (√(v / (1−β2^t)) + eps)

    Example:
        >>> import numpy as np
        >>> p = np.zeros(2)
        >>> opt = Adam(p, lr=0.1)
        >>> for _ in range(300):
        ...     _ = opt.step(2 * (p - [1, 2]))  # the gradient of Σ(p − [1, 2])²
        >>> p.round(4).tolist()
        [1.0, 2.0]

    Args:
        weight_decay: as in the equation. The default is 0.
        decoupled_weight_decay: shrink p as `AdamW` does, and leave g alone.
        eps_placement: "raw" adds eps to √v before the bias correction, as scikit-learn does.
        amsgrad: use the largest v so far in place of v.
        nesterov: use Nesterov momentum, as optax does.
    """

    def __init__(self, params: Any, lr: Rates = 1e-3, **options: Unpack[AdamOptions]) -> None:
        super().__init__(params, lr, **options)


@jitable
def _radam(h: Group, lr: float, t: int, bc1: float, bc2: float) -> tuple[float, float, float]:
    limit = 2.0 / (1.0 - h.beta2) - 1.0
    rho = limit - 2.0 * t * (1.0 - bc2) / bc2
    if rho <= 5.0:
        return lr / bc1, 0.0, 1.0
    r = math.sqrt((rho - 4.0) * (rho - 2.0) * limit / ((limit - 4.0) * (limit - 2.0) * rho))
    a, c, e = _adam(h, lr, t, bc1, bc2)
    return r * a, c, e


class RAdamOptions(CommonOptions, total=False):
    decoupled_weight_decay: ByName[bool]
    eps_placement: ByName[Literal["corrected", "raw"]]


class RAdam(Optimizer, numbers=_radam, options=RAdamOptions):
    """Rectified Adam, which needs no warm-up.

    With m and v as in `Adam`, it moves by lr·m/(1−β1^t) while ρ ≤ 5, and then by r times Adam's
    step:

        ρ∞ = 2/(1−β2) − 1        ρ = ρ∞ − 2t·β2^t / (1−β2^t)
        r = √((ρ−4)(ρ−2)ρ∞ / ((ρ∞−4)(ρ∞−2)ρ))

    `torch.optim.RAdam(params)` is `RAdam(params, decoupled_weight_decay=False,
    eps_placement="raw")`.

    Example:
        >>> import numpy as np
        >>> p = np.zeros(1)
        >>> opt = RAdam(p, lr=1.0)
        >>> for _ in range(6):
        ...     _ = opt.step([1.0])
        >>> p.round(6).tolist()
        [-5.025821]

    Args:
        weight_decay: each step multiplies p by 1 − lr·weight_decay. The default is 0.
        decoupled_weight_decay: False adds weight_decay·p to the gradient instead.
        eps_placement: "raw" adds eps to √v before the bias correction.
    """

    def __init__(self, params: Any, lr: Rates = 1e-3, **options: Unpack[RAdamOptions]) -> None:
        super().__init__(params, lr, **options)


@jitable
def _hf_adamw(h: Group, lr: float, t: int, bc1: float, bc2: float) -> tuple[float, float, float]:
    if h.step_size >= 0.0:
        return h.step_size, 1.0, h.eps
    return lr * math.sqrt(bc2) / bc1 if h.correct_bias > 0.0 else lr, 1.0, h.eps


class HfOptions(CommonOptions, total=False):
    correct_bias: ByName[bool]


class TransformersAdamW(Optimizer, numbers=_hf_adamw, options=HfOptions, decays_late=True):
    """The AdamW of Hugging Face Transformers and MIOpen, which decays after the update.

    With m and v as in `AdamW`:

        p = (1 − lr·weight_decay) · (p − lr · √(1−β2^t)/(1−β1^t) · m / (√v + eps))

    Hugging Face's `AdamW(params)` is `TransformersAdamW(params, eps=1e-6)`.

    Example:
        >>> import numpy as np
        >>> p = np.ones(1)
        >>> _ = TransformersAdamW(p, lr=0.1, weight_decay=0.5).step([1.0])
        >>> p.round(6).tolist()
        [0.855]

    Args:
        weight_decay: as in the equation. The default is 0.
        correct_bias: False drops the factor √(1−β2^t)/(1−β1^t).
    """

    def __init__(self, params: Any, lr: Rates = 1e-3, **options: Unpack[HfOptions]) -> None:
        super().__init__(params, lr, **options)
