"""The optimizers: each is a rule from `_kernels.scalars`, and the options that name it."""

from typing import Any, Unpack

from ._kernels import scalars
from ._model.options import AdamOptions, AdamWOptions, RAdamOptions, Rates, TransformersOptions
from ._optimizer import Optimizer


class Adam(Optimizer, rule=scalars.adam):
    """Adam, the same as `torch.optim.Adam`. Weight decay is added to the gradient.

        m = β1·m + (1−β1)·g        v = β2·v + (1−β2)·g²
        p = p − lr · (m / (1−β1^t)) / (√(v / (1−β2^t)) + eps)

    `eps_placement="raw"` adds eps to √v before the bias correction, as scikit-learn and Keras do.

    >>> import numpy as np
    >>> p = np.ones(2)
    >>> _ = Adam(p, lr=0.1).step([3.0, -0.5])
    >>> p.round(6).tolist()
    [0.9, 1.1]
    """

    def __init__(self, params: Any, lr: Rates = 1e-3, **options: Unpack[AdamOptions]) -> None:
        super().__init__(params, lr, **options)


class AdamW(Optimizer, rule=scalars.adam):
    """Adam with decoupled weight decay, the same as `torch.optim.AdamW`.

        p = (1 − lr·weight_decay)·p − lr · (m / (1−β1^t)) / (√(v / (1−β2^t)) + eps)

    >>> import numpy as np
    >>> params = {"w": np.ones(1), "b": np.ones(1)}
    >>> no_decay = {"params": ["b"], "weight_decay": 0.0}
    >>> opt = AdamW(params, lr=0.1, weight_decay=0.5, groups=[no_decay])
    >>> _ = opt.step({"w": [1.0], "b": [1.0]})
    >>> params["w"].round(6).tolist(), params["b"].round(6).tolist()
    ([0.85], [0.9])
    """

    def __init__(self, params: Any, lr: Rates = 1e-3, **options: Unpack[AdamWOptions]) -> None:
        super().__init__(params, lr, **options)


class RAdam(Optimizer, rule=scalars.radam):
    """Rectified Adam: momentum alone while ρ ≤ 5, then Adam's step times r.

        ρ∞ = 2/(1−β2) − 1        ρ = ρ∞ − 2t·β2^t / (1−β2^t)
        r = √((ρ−4)(ρ−2)ρ∞ / ((ρ∞−4)(ρ∞−2)ρ))

    The defaults are shrew's, and differ from torch's in two ways. `torch.optim.RAdam(params)` is
    `RAdam(params, decoupled_weight_decay=False, eps_placement="raw")`.

    >>> import numpy as np
    >>> p = np.zeros(1)
    >>> opt = RAdam(p, lr=1.0)
    >>> for _ in range(6):
    ...     _ = opt.step([1.0])
    >>> p.round(6).tolist()
    [-5.025821]
    """

    def __init__(self, params: Any, lr: Rates = 1e-3, **options: Unpack[RAdamOptions]) -> None:
        super().__init__(params, lr, **options)


class TransformersAdamW(Optimizer, rule=scalars.transformers_adamw):
    """The AdamW of Hugging Face Transformers and MIOpen, which decays after the update.

        p = (1 − lr·weight_decay) · (p − lr · √(1−β2^t)/(1−β1^t) · m / (√v + eps))

    `correct_bias=False` drops the middle factor. Hugging Face's default eps was 1e-6, so its
    `AdamW(params)` is `TransformersAdamW(params, eps=1e-6)`.

    >>> import numpy as np
    >>> p = np.ones(1)
    >>> _ = TransformersAdamW(p, lr=0.1, weight_decay=0.5).step([1.0])
    >>> p.round(6).tolist()
    [0.855]
    """

    def __init__(
        self, params: Any, lr: Rates = 1e-3, **options: Unpack[TransformersOptions]
    ) -> None:
        super().__init__(params, lr, **options)
