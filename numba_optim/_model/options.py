"""Every option, each declared once: as a row of `OPTIONS`, and for type checkers."""

import difflib
import math
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypedDict, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .._base.arrays import Array
from .._base.values import beta, flag, non_negative, number, pair, whole_number
from .._kernels.formats import COMPLEX_PARTS, FLOATS, DType
from .._kernels.scalars import Group
from . import elementwise as each
from .bounds import adapt_bounds, bound_operands, parse_bounds

LearningRate = float | Callable[[int], Any]
T = TypeVar("T")
ByName: TypeAlias = T | Mapping[str, T]  # one value, or one for each name or pattern
Rates = ByName[LearningRate]


class Options(TypedDict, total=False):
    """The options of every optimizer."""

    lr_scale: ByName[ArrayLike]
    average: ByName[float | None]
    frozen: ByName[ArrayLike]
    max_abs: ByName[ArrayLike | None]
    complex_moment: ByName[Literal["parts", "modulus"]]
    betas: ByName[tuple[float, float]]
    eps: ByName[float]
    weight_decay: ByName[float]
    maximize: ByName[bool]
    conjugate_grad: ByName[bool]
    bounds: Any  # (low, high), SciPy's `Bounds` or None, or those by name
    max_group_norm: float | None
    max_grad_value: ByName[float | None]
    master_weights: ByName[bool]
    state_dtype: ByName[DTypeLike | tuple[DTypeLike | None, DTypeLike | None] | None]
    stochastic_rounding: ByName[bool]
    max_grad_norm: float | None
    seed: int
    skip_nonfinite: bool
    groups: Sequence[Mapping[str, Any]] | None
    target: str | Sequence[str]


class AdamWOptions(Options, total=False):
    eps_placement: ByName[Literal["corrected", "raw"]]
    amsgrad: ByName[bool]
    nesterov: ByName[bool]


class AdamOptions(AdamWOptions, total=False):
    decoupled_weight_decay: ByName[bool]


class RAdamOptions(Options, total=False):
    decoupled_weight_decay: ByName[bool]
    eps_placement: ByName[Literal["corrected", "raw"]]


class TransformersOptions(Options, total=False):
    correct_bias: ByName[bool]


def parse_lr(value: Any, name: str) -> LearningRate:
    is_sound = type(value) is float and 0.0 <= value < math.inf  # as it is at every step of a loop
    return value if is_sound or callable(value) else non_negative(value, name)


def _betas(value: Any, name: str) -> tuple[float, float]:
    first, second = pair(value, name, "(beta1, beta2)")
    return beta(first, name + "[0]"), beta(second, name + "[1]")


def _limit(value: Any, name: str) -> float | None:
    if value is None:
        return None
    if not number(value, name) > 0:
        raise ValueError(f"{name} is {value!r}; it must be positive, or None for no clipping")
    return number(value, name)


def _one_of(*choices: str) -> Callable[[Any, str], str]:
    def parser(value: Any, name: str) -> str:
        if not isinstance(value, str) or value not in choices:
            raise ValueError(f"{name} is {value!r}; it must be {' or '.join(map(repr, choices))}")
        return str(value)

    return parser


def _seed(value: Any, name: str) -> int:
    # Any size will do: NumPy's seed sequences hand out 128 bits.
    large = isinstance(value, numbers.Integral) and int(value) > 1
    return int(value) if large else whole_number(value, name)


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


def _average(value: Any, name: str) -> float | None:
    if value is not None and not 0 <= number(value, name) <= 1:
        raise ValueError(f"{name} is {value!r}; it must be a decay from 0 to 1, or None")
    return None if value is None else number(value, name)


def _state_dtype(value: Any, name: str) -> Any:
    if isinstance(value, str) and value == "packed":
        return value
    if isinstance(value, Sequence) and not isinstance(value, str):
        first, second = (_moment_dtype(side, name) for side in pair(value, name, "for (m, v)"))
    else:
        first = second = _moment_dtype(value, name)
    if second == "float16":
        raise ValueError(
            f"{name} makes the second moment float16, in which the square of a gradient below "
            "about 5e-3 is lost; use ('float16', 'float32') or bfloat16"
        )
    return first if first == second else (first, second)


class Option(NamedTuple):
    default: object
    parse: Callable[[Any, str], object]
    # What it changes. A "number" goes into the group's record for the kernels, and so does a
    # "joint" one, which `Groups.check` holds against others. "rows" changes the operands of the
    # group's parameters, and "state" decides what state there is, once and for all.
    effect: Literal["number", "joint", "rows", "state"] = "number"
    # From its value, a parameter's dtype and that parameter's label to constant operands.
    operands: Callable[[Any, DType, str], dict[int, Array]] | None = None
    # From its value as given, the members of its group and its label to the value to parse.
    adapt: Callable[[Any, list[Any], str], object] | None = None
    scope: Literal["group", "optimizer"] = "group"
    only: tuple[str, ...] = ()  # the classes that take it, if not all. For others it is `default`
    own: Mapping[str, object] = {}  # the classes' own defaults
    in_every_save: bool = False  # else saves from before it existed lack it, and get `default`


_ADAMS = "Adam", "AdamW"
_FIRST_RELEASE = {
    "lr": Option(1e-3, parse_lr),
    "lr_scale": Option(1.0, each.parse_lr_scale, operands=each.rate_operands),
    "betas": Option((0.9, 0.999), _betas),
    "eps": Option(1e-8, non_negative),
    "weight_decay": Option(0.0, non_negative, own={"AdamW": 1e-2}),
    "maximize": Option(False, flag),
    "conjugate_grad": Option(False, flag),
    "bounds": Option(None, parse_bounds, "rows", operands=bound_operands, adapt=adapt_bounds),
    "max_group_norm": Option(None, _limit, "joint"),
    "max_grad_value": Option(None, _limit),
    "master_weights": Option(True, flag, "state"),
    "state_dtype": Option(None, _state_dtype, "state"),
    "stochastic_rounding": Option(False, flag, "rows"),
    "decoupled_weight_decay": Option(True, flag, only=("Adam", "RAdam"), own={"Adam": False}),
    "eps_placement": Option("corrected", _one_of("corrected", "raw"), only=(*_ADAMS, "RAdam")),
    "amsgrad": Option(False, flag, "state", only=_ADAMS),
    "correct_bias": Option(True, flag, only=("TransformersAdamW",)),
    "max_grad_norm": Option(None, _limit, scope="optimizer"),
    "seed": Option(0, _seed, "rows", scope="optimizer"),
    "skip_nonfinite": Option(False, flag, scope="optimizer"),
}
OPTIONS = {
    **{name: option._replace(in_every_save=True) for name, option in _FIRST_RELEASE.items()},
    "frozen": Option(False, each.parse_frozen, "rows", operands=each.frozen_operands),
    "max_abs": Option(None, each.parse_max_abs, "rows", operands=each.max_abs_operands),
    "nesterov": Option(False, flag, only=_ADAMS),
    "average": Option(None, _average, "joint"),
    "complex_moment": Option("parts", _one_of("parts", "modulus")),
}
_FIELDS = frozenset(Group.__annotations__)
SETTINGS = tuple(name for name, option in OPTIONS.items() if option.scope == "optimizer")
STRUCTURAL = tuple(name for name, option in OPTIONS.items() if option.effect == "state")


def changes_rows(name: str, *values: object) -> bool:
    return OPTIONS[name].effect == "rows" or np.ndarray in map(type, values)


def defaults_of(owner: str) -> dict[str, Any]:
    """The options that the class of this name takes, and their defaults."""
    return {
        name: option.own.get(owner, option.default)
        for name, option in OPTIONS.items()
        if owner in option.only or not option.only
    }


def parse(given: Mapping[str, Any], known: Collection[str], owner: str) -> dict[str, Any]:
    """Check options, and bring them into one form. `owner` names whose they are."""
    for name in given:
        if name in known:
            continue
        if name in (*SETTINGS, "groups", "target"):
            advice = "pass it to the optimizer's constructor"
        elif close := difflib.get_close_matches(str(name), known, 1):
            advice = f"did you mean {close[0]!r}?"
        else:
            advice = f"its options are {', '.join(known)}"
        raise TypeError(f"{owner} has no option {name!r}; {advice}")
    return {name: OPTIONS[name].parse(value, f"{name} of {owner}") for name, value in given.items()}


def encode(group: Group, name: str, value: Any) -> None:
    """Write one checked option into a group's record, if that has a field of its name."""
    if name == "betas":
        group.beta1, group.beta2 = value
    elif name in _FIELDS:
        setattr(group, name, value if type(value) is float else _as_number(name, value))


def _as_number(name: str, value: object) -> bool:
    if isinstance(value, str):  # one of two choices
        return value != OPTIONS[name].default
    # An array's factors come as an operand, and a schedule writes its own at each step.
    return value is not None and value is not False


def as_record(options: Mapping[str, Any]) -> Group:
    """Checked options in the kernels' form."""
    group = Group(step_size=options.get("step_size", -1.0))
    for name, option in OPTIONS.items():
        encode(group, name, options.get(name, option.default))
    return group
