"""Single steps on buffers that the caller keeps, from Python or inside `@njit`.

Each updates `param`, `exp_avg` and `exp_avg_sq` in place; `step` counts from 1. Compiled code can
pass float32, float64 and complex arrays and the arguments up to `weight_decay`. Python can also
pass device arrays, 16-bit buffers, the options of the function's class, and:

- `grad_scale`, which divides the gradient, and `found_inf`, which skips the step if true;
- `out=(param, exp_avg, exp_avg_sq)`, to write there and leave the inputs as they are;
- `half_out`, a 16-bit array that receives the new parameter in the same pass.

On `found_inf`, `out` and `half_out` receive the old values.

>>> import numpy as np
>>> p, m, v = np.ones(1), np.zeros(1), np.zeros(1)
>>> adamw_step(p, np.ones(1), m, v, 1, lr=0.1, weight_decay=0.5)
>>> p.round(6).tolist(), m.round(6).tolist()
([0.85], [0.1])
"""

from typing import Any, Literal

from ._engine.functional import Function as _Function
from ._engine.functional_jit import allow_in_njit as _allow_in_njit
from ._kernels import scalars as _scalars

__all__ = ["adam_step", "adamw_step", "radam_step", "transformers_adamw_step"]

_Placement = Literal["corrected", "raw"]
_Out = tuple[Any, Any, Any] | None
_adam = _Function("adam_step", _scalars.adam, "decoupled_weight_decay", "eps_placement").take_step
_adamw = _Function("adamw_step", _scalars.adam, "eps_placement").take_step
_radam = _Function(
    "radam_step", _scalars.radam, "decoupled_weight_decay", "eps_placement"
).take_step
_transformers_adamw = _Function(
    "transformers_adamw_step", _scalars.transformers_adamw, "correct_bias", "step_size"
).take_step

# fmt: off

def adam_step(
    param: Any, grad: Any, exp_avg: Any, exp_avg_sq: Any, step: int, lr: float = 1e-3,
    beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8, weight_decay: float = 0.0, *,
    decoupled_weight_decay: bool = False, eps_placement: _Placement = "corrected",
    maximize: bool = False, grad_scale: Any = None, found_inf: Any = None, out: _Out = None,
    half_out: Any = None,
) -> None:
    """One step of `Adam`."""
    options = beta1, beta2, eps, weight_decay, maximize, decoupled_weight_decay, eps_placement
    buffers = param, grad, exp_avg, exp_avg_sq
    _adam(buffers, step, lr, options, grad_scale, found_inf, out, half_out)


def adamw_step(
    param: Any, grad: Any, exp_avg: Any, exp_avg_sq: Any, step: int, lr: float = 1e-3,
    beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8, weight_decay: float = 1e-2, *,
    eps_placement: _Placement = "corrected", maximize: bool = False, grad_scale: Any = None,
    found_inf: Any = None, out: _Out = None, half_out: Any = None,
) -> None:
    """One step of `AdamW`."""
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
    """One step of `RAdam`. torch's has `decoupled_weight_decay=False, eps_placement="raw"`."""
    options = beta1, beta2, eps, weight_decay, maximize, decoupled_weight_decay, eps_placement
    buffers = param, grad, exp_avg, exp_avg_sq
    _radam(buffers, step, lr, options, grad_scale, found_inf, out, half_out)


def transformers_adamw_step(
    param: Any, grad: Any, exp_avg: Any, exp_avg_sq: Any, step: int, lr: float = 1e-3,
    beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8, weight_decay: float = 0.0, *,
    correct_bias: bool = True, step_size: float | None = None, maximize: bool = False,
    grad_scale: Any = None, found_inf: Any = None, out: _Out = None, half_out: Any = None,
) -> None:
    """One step of `TransformersAdamW`. For Hugging Face's default, pass `eps=1e-6`.

    `step_size` replaces lr·√(1−β2^t)/(1−β1^t), while the decay still uses `lr`.
    """
    options = beta1, beta2, eps, weight_decay, maximize, correct_bias, step_size
    buffers = param, grad, exp_avg, exp_avg_sq
    _transformers_adamw(buffers, step, lr, options, grad_scale, found_inf, out, half_out)

# fmt: on

_allow_in_njit(adam_step, _scalars.adam, decoupled=False, decay=0.0)
_allow_in_njit(adamw_step, _scalars.adam, decoupled=True, decay=1e-2)
_allow_in_njit(radam_step, _scalars.radam, decoupled=True, decay=0.0)
_allow_in_njit(transformers_adamw_step, _scalars.transformers_adamw, decoupled=True, decay=0.0)
