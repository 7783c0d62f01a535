"""Single steps on arrays that the caller keeps, from Python or inside `@njit`.

Compiled code can pass float32, float64 and complex arrays, and the arguments up to `weight_decay`.
Python can pass the rest too, and 16-bit and device arrays.

Args:
    param, exp_avg, exp_avg_sq: the parameter and its two moments, which are updated in place.
    grad: the gradient, of the same shape.
    step: the number of this step, from 1.
    lr, beta1, beta2, eps, weight_decay, maximize: as in the function's class.
    grad_scale: divides the gradient.
    found_inf: skips the step if it is true. `out` and `half_out` then get the old values.
    out: (param, exp_avg, exp_avg_sq) to write to, which leaves the inputs as they are.
    half_out: a 16-bit array that gets the new parameter in the same pass.
"""

import inspect
from typing import Any, Literal

from . import _algorithms
from ._engine.single_step import FunctionalStep as _Step
from ._njit.inline_step import allow_in_njit as _allow_in_njit
from ._optimizer import rule_of as _rule_of

__all__ = ["adam_step", "adamw_step", "radam_step", "transformers_adamw_step"]

_Placement = Literal["corrected", "raw"]
_Out = tuple[Any, Any, Any] | None


def _define(function: Any, optimizer: type, *own_options: str) -> Any:
    """Let compiled code call `function`, and give what does its work from Python."""
    _allow_in_njit(function, _rule_of(optimizer))
    function.__doc__ = f"{inspect.getdoc(function)}\n{str(__doc__).partition('Args:')[2][1:]}"
    return _Step(function.__name__, _rule_of(optimizer), *own_options).take_step


# fmt: off

def adam_step(
    param: Any, grad: Any, exp_avg: Any, exp_avg_sq: Any, step: int, lr: float = 1e-3,
    beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8, weight_decay: float = 0.0, *,
    decoupled_weight_decay: bool = False, eps_placement: _Placement = "corrected",
    maximize: bool = False, grad_scale: Any = None, found_inf: Any = None, out: _Out = None,
    half_out: Any = None,
) -> None:
    """One step of `Adam`: p = p − lr · m̂ / (√v̂ + eps), with the decay added to the gradient.

    Example:
        >>> import numpy as np
        >>> p, m, v = np.ones(1), np.zeros(1), np.zeros(1)
        >>> adam_step(p, np.ones(1), m, v, 1, lr=0.1)
        >>> p.round(6).tolist(), m.round(6).tolist()
        ([0.9], [0.1])

    Args:
        decoupled_weight_decay, eps_placement: as in `Adam`.
    """
    options = beta1, beta2, eps, weight_decay, maximize, decoupled_weight_decay, eps_placement
    buffers = param, grad, exp_avg, exp_avg_sq
    _adam(buffers, step, lr, options, grad_scale, found_inf, out, half_out)


def adamw_step(
    param: Any, grad: Any, exp_avg: Any, exp_avg_sq: Any, step: int, lr: float = 1e-3,
    beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8, weight_decay: float = 1e-2, *,
    eps_placement: _Placement = "corrected", maximize: bool = False, grad_scale: Any = None,
    found_inf: Any = None, out: _Out = None, half_out: Any = None,
) -> None:
    """One step of `AdamW`: p = (1 − lr·weight_decay)·p − lr · m̂ / (√v̂ + eps).

    Example:
        >>> import numpy as np
        >>> p, m, v = np.ones(1), np.zeros(1), np.zeros(1)
        >>> adamw_step(p, np.ones(1), m, v, 1, lr=0.1, weight_decay=0.5)
        >>> p.round(6).tolist(), m.round(6).tolist()
        ([0.85], [0.1])

    Args:
        eps_placement: as in `AdamW`.
    """
    options = beta1, beta2, eps, weight_decay, maximize, eps_placement
    buffers = param, grad, exp_avg, exp_avg_sq
    _adamw(buffers, step, lr, options, grad_scale, found_inf, out, half_out)


def radam_step(
    param: Any, grad: Any, exp_avg: Any, exp_avg_sq: Any, step: int, lr: float = 1e-3,
    beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8, weight_decay: float = 0.0, *,
    decoupled_weight_decay: bool = True, eps_placement: _Placement = "corrected",
    maximize: bool = False, grad_scale: Any = None, found_inf: Any = None, out: _Out = None,
    half_out: Any = None,
) -> None:
    """One step of `RAdam`: p = p − lr · m̂ at first, and later a fraction of Adam's step.

    Example:
        >>> import numpy as np
        >>> p, m, v = np.ones(1), np.zeros(1), np.zeros(1)
        >>> radam_step(p, np.ones(1), m, v, 1, lr=0.1)
        >>> p.round(6).tolist(), m.round(6).tolist()
        ([0.9], [0.1])

    Args:
        decoupled_weight_decay, eps_placement: as in `RAdam`. torch has False and "raw".
    """
    options = beta1, beta2, eps, weight_decay, maximize, decoupled_weight_decay, eps_placement
    buffers = param, grad, exp_avg, exp_avg_sq
    _radam(buffers, step, lr, options, grad_scale, found_inf, out, half_out)


def transformers_adamw_step(
    param: Any, grad: Any, exp_avg: Any, exp_avg_sq: Any, step: int, lr: float = 1e-3,
    beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8, weight_decay: float = 0.0, *,
    correct_bias: bool = True, step_size: float | None = None, maximize: bool = False,
    grad_scale: Any = None, found_inf: Any = None, out: _Out = None, half_out: Any = None,
) -> None:
    """One step of `TransformersAdamW`: p = (1 − lr·weight_decay)·(p − step_size·m / (√v + eps)).

    For Hugging Face's default, pass `eps=1e-6`.

    Example:
        >>> import numpy as np
        >>> p, m, v = np.ones(1), np.zeros(1), np.zeros(1)
        >>> transformers_adamw_step(p, np.ones(1), m, v, 1, lr=0.1, weight_decay=0.5)
        >>> p.round(6).tolist(), m.round(6).tolist()
        ([0.855], [0.1])

    Args:
        correct_bias: False makes the step size `lr`.
        step_size: replaces lr·√(1−β2^t)/(1−β1^t), while the decay still uses `lr`.
    """
    options = beta1, beta2, eps, weight_decay, maximize, correct_bias, step_size
    buffers = param, grad, exp_avg, exp_avg_sq
    _transformers_adamw(buffers, step, lr, options, grad_scale, found_inf, out, half_out)

# fmt: on

_adam = _define(adam_step, _algorithms.Adam, "decoupled_weight_decay", "eps_placement")
_adamw = _define(adamw_step, _algorithms.AdamW, "eps_placement")
_radam = _define(radam_step, _algorithms.RAdam, "decoupled_weight_decay", "eps_placement")
_transformers_adamw = _define(
    transformers_adamw_step, _algorithms.TransformersAdamW, "correct_bias", "step_size"
)
