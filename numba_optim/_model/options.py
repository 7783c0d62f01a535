"""Every option, each declared once: as a row of `OPTIONS`, and for type checkers."""

import difflib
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


class TransformersAdamWOptions(Options, total=False):
    correct_bias: ByName[bool]


def _lr(value: Any, name: str) -> LearningRate:
    return value if callable(value) else non_negative(value, name)


def _betas(value: Any, name: str) -> tuple[float, float]:
    first, second = pair(value, name, "(beta1, beta2)")
    return beta(first, f"{name}[0]"), beta(second, f"{name}[1]")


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
    # What it changes. A "number" goes into the group's record for the kernels, "rows" changes the
    # operands of the group's parameters, and "state" decides what state there is, once and for all.
    effect: Literal["number", "rows", "state"] = "number"
    # Writes it into that record. By default it goes to the field of its own name, if there is one.
    encode: Callable[[Group, Any], None] | None = None
    # From its value, a parameter's dtype and that parameter's label to constant operands.
    operands: Callable[[Any, DType, str], dict[int, Array]] | None = None
    # From its value as given, the members of its group and its label to the value to parse.
    adapt: Callable[[Any, list[Any], str], object] | None = None
    scope: Literal["group", "optimizer"] = "group"
    only: tuple[str, ...] = ()  # the classes that take it, if not all. For others it is `default`
    own_defaults: Mapping[str, object] = {}  # by class
    in_every_save: bool = False  # else saves from before it existed lack it, and get `default`


def _encode_lr(group: Group, lr: LearningRate) -> None:
    group.lr = 0.0 if callable(lr) else lr  # a schedule writes it anew at each step


def _encode_betas(group: Group, betas: tuple[float, float]) -> None:
    group.beta1, group.beta2 = betas


def _encode_placement(group: Group, placement: str) -> None:
    group.raw_eps = placement == "raw"


def _encode_moment(group: Group, moment: str) -> None:
    group.modulus = moment == "modulus"


_FIRST_RELEASE = {
    "lr": Option(1e-3, _lr, encode=_encode_lr),
    "lr_scale": Option(1.0, each.parse_lr_scale, operands=each.rate_operands),
    "betas": Option((0.9, 0.999), _betas, encode=_encode_betas),
    "eps": Option(1e-8, non_negative),
    "weight_decay": Option(0.0, non_negative, own_defaults={"AdamW": 1e-2}),
    "maximize": Option(False, flag),
    "conjugate_grad": Option(False, flag),
    "bounds": Option(None, parse_bounds, "rows", operands=bound_operands, adapt=adapt_bounds),
    "max_group_norm": Option(None, _limit),
    "max_grad_value": Option(None, _limit),
    "master_weights": Option(True, flag, "state"),
    "state_dtype": Option(None, _state_dtype, "state"),
    "stochastic_rounding": Option(False, flag, "rows"),
    "decoupled_weight_decay": Option(
        True, flag, only=("Adam", "RAdam"), own_defaults={"Adam": False}
    ),
    "eps_placement": Option(
        "corrected",
        _one_of("corrected", "raw"),
        encode=_encode_placement,
        only=("Adam", "AdamW", "RAdam"),
    ),
    "amsgrad": Option(False, flag, "state", only=("Adam", "AdamW")),
    "correct_bias": Option(True, flag, only=("TransformersAdamW",)),
    "max_grad_norm": Option(None, _limit, scope="optimizer"),
    "seed": Option(0, _seed, "rows", scope="optimizer"),
    "skip_nonfinite": Option(False, flag, scope="optimizer"),
}
OPTIONS = {
    **{name: option._replace(in_every_save=True) for name, option in _FIRST_RELEASE.items()},
    "frozen": Option(False, each.parse_frozen, "rows", operands=each.frozen_operands),
    "max_abs": Option(None, each.parse_max_abs, "rows", operands=each.max_abs_operands),
    "nesterov": Option(False, flag, only=("Adam", "AdamW")),
    "average": Option(None, _average),
    "complex_moment": Option("parts", _one_of("parts", "modulus"), encode=_encode_moment),
}
SETTINGS = tuple(name for name, option in OPTIONS.items() if option.scope == "optimizer")
STRUCTURAL = tuple(name for name, option in OPTIONS.items() if option.effect == "state")


def changes_rows(name: str, value: object) -> bool:
    return OPTIONS[name].effect == "rows" or isinstance(value, np.ndarray)


def defaults_of(owner: str) -> dict[str, Any]:
    """The options that the class of this name takes, and their defaults."""
    return {
        name: option.own_defaults.get(owner, option.default)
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
    """Write one checked option into a group's record."""
    if special := OPTIONS[name].encode:
        special(group, value)
    elif hasattr(Group, name):
        # An array's factors come as an operand.
        setattr(group, name, 1.0 if isinstance(value, np.ndarray) else value or 0.0)


def as_record(options: Mapping[str, Any]) -> Group:
    """Checked options in the kernels' form."""
    group = Group(step_size=options.get("step_size", -1.0))
    for name, option in OPTIONS.items():
        encode(group, name, options.get(name, option.default))
    return group
