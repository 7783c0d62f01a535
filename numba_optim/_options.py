"""Every option: its type, its default and its valid values."""

import difflib
import math
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, TypedDict

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ._arrays import COMPLEX_PARTS, FLOATS, Array
from ._kernels.scalars import Hyper

LearningRate = float | Callable[[int], Any]


class Options(TypedDict, total=False):
    """The options of every optimizer."""

    lr_scale: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    maximize: bool
    conjugate_grad: bool
    bounds: tuple[ArrayLike | None, ArrayLike | None] | None
    max_group_norm: float | None
    max_grad_value: float | None
    master_weights: bool
    state_dtype: DTypeLike | tuple[DTypeLike | None, DTypeLike | None] | None
    stochastic_rounding: bool
    max_grad_norm: float | None
    seed: int
    skip_nonfinite: bool
    groups: Sequence[Mapping[str, Any]] | None
    target: str | Sequence[str]


class AdamWOptions(Options, total=False):
    eps_placement: Literal["corrected", "raw"]
    amsgrad: bool


class AdamOptions(AdamWOptions, total=False):
    decoupled_weight_decay: bool


class RAdamOptions(Options, total=False):
    decoupled_weight_decay: bool
    eps_placement: Literal["corrected", "raw"]


class TransformersAdamWOptions(Options, total=False):
    correct_bias: bool


GROUP_DEFAULTS: dict[str, Any] = {
    "lr": 1e-3,
    "lr_scale": 1.0,
    "betas": (0.9, 0.999),
    "eps": 1e-8,
    "weight_decay": 0.0,
    "maximize": False,
    "conjugate_grad": False,
    "bounds": None,
    "max_group_norm": None,
    "max_grad_value": None,
    "master_weights": True,
    "state_dtype": None,
    "stochastic_rounding": False,
}
# These belong to the optimizer as a whole, and are saved with its state.
SETTING_DEFAULTS: dict[str, Any] = {"max_grad_norm": None, "seed": 0, "skip_nonfinite": False}
# These decide what state exists.
STRUCTURAL = ("amsgrad", "state_dtype", "master_weights")


def number(value: Any, name: str) -> float:
    if type(value) is float:
        return value
    if not isinstance(value, bool | np.bool_ | str | bytes | complex | np.complexfloating):
        try:
            return float(value)
        except (TypeError, ValueError):
            pass
        except OverflowError:
            return math.inf if value > 0 else -math.inf
    raise TypeError(f"{name} is {value!r}; it must be a real number")


def non_negative(value: Any, name: str) -> float:
    result = number(value, name)
    if not 0 <= result < math.inf:
        raise ValueError(f"{name} is {value!r}; it must be finite and at least 0")
    return result


def whole_number(value: Any, name: str, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}; it must be an integer")
    if not least <= int(value) < 2**62:
        raise ValueError(f"{name} is {value!r}; it must be at least {least}, and below 2**62")
    return int(value)


def beta(value: Any, name: str) -> float:
    result = number(value, name)
    if not 0 <= result < 1:
        raise ValueError(f"{name} is {value!r}; it must be at least 0 and less than 1")
    return result


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise TypeError(f"{name} is {value!r}; it must be True or False")
    return bool(value)


def _pair(value: Any, name: str, form: str) -> tuple[Any, Any]:
    if isinstance(value, np.ndarray) and value.ndim:
        value = list(value)
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError(f"{name} is {value!r}; it must be a pair {form}")
    return value[0], value[1]


def _lr(value: Any, name: str) -> LearningRate:
    return value if callable(value) else non_negative(value, name)


def _betas(value: Any, name: str) -> tuple[float, float]:
    first, second = _pair(value, name, "(beta1, beta2)")
    return beta(first, f"{name}[0]"), beta(second, f"{name}[1]")


def _limit(value: Any, name: str) -> float | None:
    if value is None:
        return None
    if not number(value, name) > 0:
        raise ValueError(f"{name} is {value!r}; it must be positive, or None for no clipping")
    return number(value, name)


def _eps_placement(value: Any, name: str) -> str:
    if not isinstance(value, str) or value not in ("corrected", "raw"):
        raise ValueError(f"{name} is {value!r}; it must be 'corrected' or 'raw'")
    return value


def _seed(value: Any, name: str) -> int:
    # Any size will do: NumPy's seed sequences hand out 128 bits.
    return (
        int(value)
        if isinstance(value, numbers.Integral) and int(value) > 1
        else whole_number(value, name)
    )


def _bound(value: Any, name: str) -> float | Array | None:
    if value is None:
        return None
    array = np.asarray(value)
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise TypeError(f"{name} holds {value!r}; each bound must be None, a number or an array")
    array = array.astype(np.float64, order="C")
    if np.isnan(array).any():
        raise ValueError(f"{name} holds NaN; use None or inf for no bound")
    array.flags.writeable = False  # an edit in place would go unnoticed
    return array if array.ndim else float(array)


def parse_bounds(value: Any, name: str) -> tuple[Any, Any] | None:
    if value is None:
        return None
    low, high = (_bound(bound, name) for bound in _pair(value, name, "(low, high)"))
    if low is None or high is None:
        return None if low is high else (low, high)
    try:
        crossed = np.any(low > high)
    except ValueError as error:
        raise ValueError(f"the shapes in {name} do not broadcast together: {error}") from None
    if crossed:
        raise ValueError(f"{name} has a lower bound above its upper bound; pass (low, high)")
    return low, high


def _moment_dtype(value: Any, name: str) -> str | None:
    if value is None or (isinstance(value, str) and value in FLOATS):
        return value
    try:
        found = np.dtype(value).name
    except TypeError:
        found = repr(value)
    if COMPLEX_PARTS.get(found, found) not in FLOATS:
        raise ValueError(f"{name} holds {found}; it must be one of {', '.join(FLOATS)}")
    return COMPLEX_PARTS.get(found, found)


def _state_dtype(value: Any, name: str) -> Any:
    if isinstance(value, tuple | list):
        first, second = (_moment_dtype(each, name) for each in _pair(value, name, "for (m, v)"))
    else:
        first = second = _moment_dtype(value, name)
    if second == "float16":
        raise ValueError(
            f"{name} makes the second moment float16, in which the square of a gradient below "
            "about 5e-3 is lost; use ('float16', 'float32') or bfloat16"
        )
    return first if first == second else (first, second)


PARSERS: dict[str, Callable[[Any, str], Any]] = {
    "lr": _lr,
    "betas": _betas,
    "eps_placement": _eps_placement,
    "bounds": parse_bounds,
    "state_dtype": _state_dtype,
    "seed": _seed,
    **dict.fromkeys(("lr_scale", "eps", "weight_decay"), non_negative),
    **dict.fromkeys(("max_group_norm", "max_grad_value", "max_grad_norm"), _limit),
    **dict.fromkeys(
        (
            "decoupled_weight_decay", "amsgrad", "correct_bias", "maximize", "conjugate_grad",
            "master_weights", "stochastic_rounding", "skip_nonfinite",
        ),
        flag,
    ),
}  # fmt: skip


def parse(given: Mapping[str, Any], known: Collection[str], owner: str) -> dict[str, Any]:
    """Check options, and bring them into one form. `owner` names whose they are."""
    for option in given:
        if option in known:
            continue
        if option in (*SETTING_DEFAULTS, "groups", "target"):
            advice = "pass it to the optimizer's constructor"
        elif close := difflib.get_close_matches(str(option), known, 1):
            advice = f"did you mean {close[0]!r}?"
        else:
            advice = f"its options are {', '.join(known)}"
        raise TypeError(f"{owner} has no option {option!r}; {advice}")
    return {
        option: PARSERS[option](value, f"{option} of {owner}") for option, value in given.items()
    }


def as_hyper(options: Mapping[str, Any], lr: float, max_norm: float | None = None) -> Hyper:
    """Checked options in the kernels' form. One that an algorithm lacks has its fixed value."""
    max_norm = max_norm or options.get("max_group_norm")
    return Hyper(
        lr,
        *options["betas"],
        options["eps"],
        options["weight_decay"],
        float(options.get("decoupled_weight_decay", True)),
        float(options.get("eps_placement") == "raw"),
        float(options.get("correct_bias", True)),
        -1.0 if options["maximize"] else 1.0,
        options.get("max_grad_value") or math.inf,
        max_norm or -1.0,
        options.get("step_size", -1.0),
    )  # type: ignore[call-arg]
