"""A group's options as the kernels see them, and what follows from them for one step."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._compiler.jit import jitable, specialised
from .._compiler.records import Record, accessor, record


@record
class Group(Record):
    """A group's options as numbers: 1.0 for True, 0.0 for False or None, an index for a choice."""

    lr: float
    lr_scale: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled_weight_decay: float
    eps_placement: float
    correct_bias: float
    maximize: float
    conjugate_grad: float
    complex_moment: float
    nesterov: float
    l1: float
    average: float
    max_grad_value: float
    max_group_norm: float
    max_grad_norm: float
    skip_nonfinite: float
    stochastic_rounding: float
    step_size: float  # negative for none
    schedule: int  # the address of a compiled schedule that sets `lr`, or 0
    features: int


group_at = accessor(Group)
# What changes a kernel's code. A feature that is off is compiled out.
L1, L2, CLIP, CONJUGATE, MODULUS, NESTEROV, STOCHASTIC, NO_EPS, STRIDED = (1 << b for b in range(9))
RESTING = STRIDED << 1  # an element whose gradient is −0.0 takes no step, but its average does


@jitable
def features_of(h: Group, unscales: bool) -> int:
    return (
        L2 * (h.weight_decay > 0.0 and h.decoupled_weight_decay == 0.0)
        | CLIP * (unscales or h.max_grad_value + h.max_group_norm + h.max_grad_norm > 0.0)
        | L1 * (h.l1 > 0.0)
        | CONJUGATE * (h.conjugate_grad > 0.0)
        | MODULUS * (h.complex_moment > 0.0)
        | NESTEROV * (h.nesterov > 0.0)
        | STOCHASTIC * (h.stochastic_rounding > 0.0)
        | NO_EPS * (h.eps < 2.0**-126)  # the denominator could be zero
    )


class Scalars(NamedTuple):
    """What the element rule needs for one step. The letters are those in `update.py`."""

    scale: float
    rescale: float  # a second factor on the gradient, if float32 cannot hold the whole one
    max_value: float
    l1: float  # times 1 − β1^t, which takes the bias correction back out of a
    l2: float
    beta1: float
    gain1: float
    beta2: float
    gain2: float
    k: float
    a: float
    c: float
    e: float
    # With a rate r for each element, k = 1 − r·decay and a = r·pace·(1 − r·late_decay).
    decay: float
    pace: float
    late_decay: float
    ahead: float  # with Nesterov momentum, ahead·m + (1−β1)·g takes the place of m
    average_gain: float  # 1 at a parameter's first step
    carry: float  # the sum of β1^k over the steps to come, in which a part of m still moves p


@dataclass(frozen=True)
class Rule:
    """An algorithm of the Adam family. Each is declared with its class, in `_algorithms.py`."""

    # From a group, lr, the step t, 1 − β1^t and 1 − β2^t to the update's a, c and e.
    numbers: Callable[[Group, float, int, float, float], tuple[float, float, float]]
    decays_late: bool  # after the update, so that the decay shrinks that too
    name: str = field(compare=False)
    defaults: Mapping[str, Any] = field(compare=False)  # of all the options that it takes

    def __repr__(self) -> str:
        """What its machine code depends on."""
        return f"Rule({self.numbers.__name__}, {self.decays_late})"


@functools.cache
def make_scalars(rule: Rule) -> Callable[[Group, int, float], Scalars]:
    """Complete an algorithm's rule with what all of them share."""
    numbers, decays_late = rule.numbers, rule.decays_late

    @specialised(rule)
    def scalars(h: Group, t: int, scale: float) -> Scalars:
        # 1 − β^t by repeated squaring. Working on the complements avoids the cancellation that
        # RAdam's ρ magnifies, and needs no maths library, so every target gets the same bits.
        bc1 = bc2 = 0.0
        square1, square2, bits = 1.0 - h.beta1, 1.0 - h.beta2, t
        while bits > 0:
            taken = 1.0 * (bits & 1)  # a branch here would be mispredicted half the time
            bc1 += taken * square1 * (1.0 - bc1)
            bc2 += taken * square2 * (1.0 - bc2)
            square1 += square1 * (1.0 - square1)
            square2 += square2 * (1.0 - square2)
            bits >>= 1
        lr, decoupled_decay = h.lr * h.lr_scale, h.decoupled_weight_decay * h.weight_decay
        k = 1.0 - lr * decoupled_decay
        pace, c, e = numbers(h, lr, t, bc1, bc2)
        rescale = 2.0**-100 if scale < 2.0**-100 else 2.0**100 if scale > 2.0**100 else 1.0
        max_value = h.max_grad_value if h.max_grad_value > 0.0 else math.inf
        a = k * pace if decays_late else pace
        return Scalars(
            scale=(1.0 - 2.0 * h.maximize) * scale / rescale,
            rescale=rescale,
            max_value=max_value,
            l1=h.l1 * bc1,
            l2=h.weight_decay - decoupled_decay,
            beta1=h.beta1,
            gain1=1.0 - h.beta1,
            beta2=h.beta2,
            gain2=1.0 - h.beta2,
            k=k,
            a=a,
            c=c,
            e=e,
            decay=lr * decoupled_decay,
            pace=pace,
            late_decay=lr * decoupled_decay * decays_late,
            ahead=h.beta1 * bc1 / (bc1 + (1.0 - h.beta1) * (1.0 - bc1)),
            average_gain=1.0 - h.average * (t > 1),
            carry=bc1 / (1.0 - h.beta1) - 1.0,
        )

    return scalars
