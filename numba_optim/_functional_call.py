"""The functional steps as Python calls them: check the buffers, and run one job."""

import os
import threading
from typing import Any

import numpy as np

from . import _targets
from ._arrays import View, writable_view
from ._functional_jit import vector_step
from ._gradients import SparseRows, as_found_inf, as_grad_scale, as_gradient
from ._kernels import table
from ._kernels.element import Features
from ._kernels.scalars import Algorithm, Hyper
from ._options import as_hyper, beta, non_negative, parse, whole_number
from ._overlap import Territory
from ._targets.protocol import Job, Step, Target

INPUTS = {"param": table.PARAM, "exp_avg": table.EXP_AVG, "exp_avg_sq": table.EXP_AVG_SQ}
OUTPUTS = {"out[0]": table.PARAM_OUT, "out[1]": table.EXP_AVG_OUT, "out[2]": table.EXP_AVG_SQ_OUT}
OPERANDS = {**INPUTS, **OUTPUTS, "grad": table.GRAD, "half_out": table.HALF_OUT}
SMALL = 2**15  # elements; from here on a step may use threads, and releases the GIL
REALS = {np.dtype(name): name for name in ("float32", "float64")}

_local = threading.local()


def _target_for(arrays: dict[str, View]) -> Target:
    """One for each thread and device, kept for its buffers and what it has learned."""
    targets, choice = vars(_local), _targets.choose("auto", arrays)
    key = f"{choice[0]}:{choice[1]}"
    if key not in targets:
        targets[key] = _targets.create(*choice)
    target: Target = targets[key]
    return target


def take_step(
    name: str, algorithm: Algorithm, param: Any, grad: Any, exp_avg: Any, exp_avg_sq: Any,
    step: Any, beta1: Any, beta2: Any, grad_scale: Any, found_inf: Any, out: Any, half_out: Any,
    lr: Any, step_size: Any = None, **given: Any,
) -> None:  # fmt: skip
    step = whole_number(step, "step, which counts from 1,", least=1)
    options = {**parse(given, given, name), "betas": (beta(beta1, "beta1"), beta(beta2, "beta2"))}
    if step_size is not None:
        options["step_size"] = non_negative(step_size, "step_size")
    hyper = as_hyper(options, non_negative(lr, "lr"))
    plain = out is None and half_out is None and grad_scale is None and found_inf is None
    if plain and _small_step(algorithm, hyper, step, (param, grad, exp_avg, exp_avg_sq)):
        return

    arrays = dict(zip(INPUTS, (param, exp_avg, exp_avg_sq), strict=True))
    if out is not None:
        if not isinstance(out, tuple | list) or len(out) != len(OUTPUTS):
            raise ValueError("out must be a tuple of three arrays: (param, exp_avg, exp_avg_sq)")
        arrays.update(zip(OUTPUTS, out, strict=True))
    if half_out is not None:
        arrays["half_out"] = half_out
    read_only = INPUTS if out is not None else {}
    views = {
        label: writable_view(a, label, written=label not in read_only)
        for label, a in arrays.items()
    }
    _check_buffers(views)
    target = _target_for(views)

    if grad is None or isinstance(grad, SparseRows):
        raise TypeError(
            f"grad is {type(grad).__name__}; {name} takes a dense array, the classes take both"
        )
    scale = 1.0 if grad_scale is None else as_grad_scale(grad_scale, target.download)
    found = found_inf is not None and as_found_inf(found_inf, target.download)
    views["grad"] = as_gradient(grad, views["param"], "param", target.download).values
    scalars = {
        k: v for k, v in (("grad_scale", scale), ("found_inf", found)) if isinstance(v, View)
    }
    target.refuse_strangers({"grad": views["grad"], **scalars})
    _refuse_overlap(views, in_place=out is None)

    operands: list[View | None] = [None] * table.ELEMENT
    for label, view in views.items():
        operands[OPERANDS[label]] = view
    job = Job(operands, Features.of(hyper), step=step)
    target.run(Step(algorithm, [job], [hyper], grad_scale=scale, found_inf=found))


def _small_step(algorithm: Algorithm, hyper: Hyper, step: int, arrays: tuple[Any, ...]) -> bool:
    """Try the `@njit` form, since planning a step on a small array takes longer than running it."""
    param = arrays[0]
    if type(param) is not np.ndarray or param.size >= SMALL or os.environ.get(_targets.SETTING):
        return False
    dtype, shape = param.dtype, param.shape
    for array in arrays:
        alike = type(array) is np.ndarray and array.dtype == dtype and array.shape == shape
        if not (alike and array.flags.carray):
            return False
    if dtype not in REALS or _targets.obstacle("cpu"):
        return False
    run = vector_step(algorithm, REALS[dtype], Features.of(hyper).l2)
    try:
        run(*[array.ravel() for array in arrays], hyper, step)
    except ValueError:  # they overlap, which the ordinary path explains better
        return False
    return True


def _check_buffers(views: dict[str, View]) -> None:
    param = views["param"]
    for label, view in views.items():
        if view.shape != param.shape:
            raise ValueError(
                f"{label} has shape {view.shape}; it must be {param.shape}, like param"
            )
        if view.on_device != param.on_device:
            raise ValueError(f"only one of {label} and param is on a GPU; move them to one device")
        if (view.dtype.kind == "c") != (param.dtype.kind == "c"):
            raise TypeError(
                f"{label} is {view.dtype} and param {param.dtype}; "
                "both must be real, or both complex"
            )
        if label == "half_out" and view.dtype.itemsize != 2:
            raise TypeError(f"half_out is {view.dtype}; it must be float16 or bfloat16")
        if label in ("exp_avg_sq", "out[2]") and view.dtype.char == "e":
            raise ValueError(
                f"{label} is float16, in which the square of a gradient below about 5e-3 is lost; "
                "use float32 or bfloat16"
            )


def _refuse_overlap(views: dict[str, View], in_place: bool) -> None:
    """What is read may be exactly the array that replaces it, and may touch nothing else."""
    results = list(INPUTS if in_place else OUTPUTS)
    written = {label: views[label] for label in (*results, "half_out") if label in views}
    replaced_by = {"grad": results[0], **dict(zip(INPUTS, results, strict=True))}
    Territory(written).refuse_overlap(
        (label, views[label])
        for label, result in replaced_by.items()
        if label != result and not views[label].same_elements(views[result])
    )
