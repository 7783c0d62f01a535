"""`python -m numba_optim check`: is this target right, and how fast is it?"""

import math
import platform
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numba
import numpy as np

from .. import __version__, _targets, functional
from .._algorithms import Adam, AdamW, RAdam, TransformersAdamW
from .._base.arrays import Array
from .._gradients import Patch, SparseRows
from .._kernels.formats import COMPLEX_PARTS, dtype_named
from .._native.compiling import processor
from .._optimizer import Optimizer
from ..schedules import cosine
from .placing import Place, library_placer, placer
from .reference import LIMITS, Reference, reals, relative_error
from .speed import timings

SHAPE, STEPS = (61, 101), 8  # more than one chunk, with a ragged end; RAdam changes at step 6
LIBRARIES = ("torch", "cupy", "jax")
Report = dict[str, Any]


class Case(NamedTuple):
    optimizer: type[Optimizer] = AdamW
    dtype: str = "float32"
    options: dict[str, Any] = {}  # noqa: RUF012
    gradients: str = "dense"  # or "transposed", "sparse", "patches", "scaled" and so on
    limit: float | None = None  # by default that of the dtype


ROUGH = {"master_weights": False, "state_dtype": "bfloat16", "stochastic_rounding": True}
BY_COLUMN = {"lr_scale": np.linspace(0, 2, SHAPE[1]), "frozen": np.arange(SHAPE[1]) % 3 == 0}
MODULUS = {"complex_moment": "modulus", "max_abs": 0.9}
CASES = {
    **{cls.__name__: Case(cls) for cls in (Adam, AdamW, RAdam, TransformersAdamW)},
    **{dtype: Case(dtype=dtype) for dtype in ("float64", "float16", "bfloat16", "complex64")},
    "complex128, conjugate_grad": Case(AdamW, "complex128", {"conjugate_grad": True}),
    "amsgrad, maximize": Case(options={"amsgrad": True, "maximize": True, "betas": (0.5, 0.6)}),
    "schedule, raw eps": Case(options={"lr": cosine(0.3, steps=9), "eps_placement": "raw"}),
    "bounds": Case(options={"bounds": (-np.linspace(0.2, 1, SHAPE[1]), 0.5)}),
    "max_grad_norm, max_grad_value": Case(options={"max_grad_norm": 9.0, "max_grad_value": 0.1}),
    "max_group_norm": Case(options={"max_group_norm": 9.0}),
    "stochastic rounding": Case(dtype="bfloat16", options=ROUGH, limit=1e-2),
    "float16 first moment": Case(options={"state_dtype": ("float16", None)}, limit=1e-3),
    "grad_scale, found_inf, skip_nonfinite": Case(
        options={"skip_nonfinite": True}, gradients="scaled"
    ),
    "transposed gradients": Case(gradients="transposed"),
    "nesterov, average": Case(options={"nesterov": True, "average": 0.7}),
    "packed state": Case(options={"state_dtype": "packed"}, limit=0.1),
    "patches": Case(gradients="patches"),
    "lr_scale and frozen arrays, max_abs": Case(options={**BY_COLUMN, "max_abs": 0.9}),
    "complex_moment, max_abs": Case(AdamW, "complex64", MODULUS),
    "sparse rows": Case(gradients="sparse"),
    "NumPy arrays": Case(gradients="on the host"),
    **{f"{library} arrays": Case(gradients=library) for library in LIBRARIES},
}


def _noise(dtype: str, seed: int) -> Array:
    real, imaginary = np.random.default_rng(seed).uniform(-1, 1, (2, *SHAPE))
    return np.array(real + 1j * imaginary if "complex" in dtype else real, dtype_named(dtype))


def _host(array: Any) -> object:
    return array.cpu() if hasattr(array, "cpu") else array.get() if hasattr(array, "get") else array


def _error(case: Case, target: str, place: Place) -> float:
    start, give = _noise(case.dtype, 0), place
    # JAX's arrays cannot be written, nor can torch's be parameters on the CPU.
    if case.gradients == "jax" or (case.gradients == "torch" and target == "cpu"):
        place = placer(target)
    options = {"lr": 0.1, "eps": 1e-2, "weight_decay": 0.1, **case.options}
    opt = case.optimizer(place(start), target=target, **options)
    reference = Reference(case.optimizer.__name__, opt.param_groups[0], start)
    most = options.get("max_grad_norm") or options.get("max_group_norm") or math.inf
    for step in range(STEPS):
        gradient, rows = _noise(case.dtype, 1 + step), slice(None)
        if case.gradients == "sparse":
            rows = slice(step, None, 3)
            opt.step(SparseRows(np.arange(SHAPE[0])[rows], give(gradient[rows])))
        elif case.gradients == "patches":
            rows = slice(step, step + 20)
            opt.step(Patch(rows, give(gradient[rows])))
        elif case.gradients == "scaled":
            scale, no, yes = (give(np.array([x], np.float32)) for x in (64, 0, 1))
            opt.step(give(gradient), found_inf=yes)
            opt.step(give(np.where(gradient == gradient.max(), np.float32(np.inf), gradient)))
            opt.step(give(gradient * 64), grad_scale=scale, found_inf=no)
        else:
            opt.step(give(gradient.copy("F" if case.gradients == "transposed" else "C")))
        wide = gradient[rows].astype(complex if gradient.dtype.kind == "c" else float)
        reference.step(wide * min(1, most / (float(np.linalg.norm(wide)) + 1e-6)), rows)
    state = opt.state["param"]
    if "average" in state and not relative_error(reals(state["average"]), reference.average) < 1e-5:
        return math.inf
    if opt.steps != STEPS:
        return math.inf
    return max(reference.errors(_host(opt.params), state["exp_avg"], state["exp_avg_sq"]))


def _functional_error(target: str, place: Place) -> float:
    start, gradient = _noise("float32", 0), _noise("float32", 1)
    p, m, v, *out = map(place, (start, *[np.zeros_like(start)] * 5))
    half = place(np.zeros(SHAPE, np.float16))
    functional.adamw_step(p, place(gradient), m, v, 1, 0.1, out=tuple(out), half_out=half)
    reference = Reference("AdamW", AdamW(np.zeros(1), 0.1, target="cpu").param_groups[0], start)
    reference.step(gradient)
    copied = np.array_equal(half, np.asarray(out[0], np.float16)) and np.array_equal(p, start)
    return max(reference.errors(*out)) if copied else math.inf


def _verdict(name: str, limit: float, measure: Callable[..., float], *arguments: object) -> Report:
    """One failure must not hide the other results from a bug report."""
    try:
        error = measure(*arguments)
    except Exception as failure:
        return {"name": name, "result": "failed", "detail": f"{type(failure).__name__}: {failure}"}
    result = "passed" if error <= limit else "failed"
    return {"name": name, "result": result, "detail": f"error {error:.1e}, limit {limit:.0e}"}


def _checks(target: str, only: str) -> Iterator[Report]:
    own = placer(target)
    for name, case in CASES.items():
        if only not in name:
            continue
        place: Place | None = np.array if case.gradients == "on the host" else own
        place = library_placer(case.gradients, target) if case.gradients in LIBRARIES else place
        if place is None:
            yield {"name": name, "result": "not run", "detail": "not installed for this device"}
        else:
            limit = case.limit or LIMITS[COMPLEX_PARTS.get(case.dtype, case.dtype)]
            yield _verdict(name, limit, _error, case, target, place)
    if only in (name := "functional, out, half_out"):
        yield _verdict(name, LIMITS["float32"], _functional_error, target, own)


def run(requested: str, only: str, elements: int | None) -> Report:
    target, number = _targets.choose(requested, {})
    device, toolchain = processor()[0], f"numba {numba.__version__}"
    if target != "cpu":
        vendor = _targets.GPUS[target].bind()
        device, toolchain = f"{number}: {vendor.architecture(number)}", str(vendor.toolchain())
    checks = list(_checks(target, only))
    if all(check["result"] == "not run" for check in checks):
        raise ValueError(f"--only is {only!r}, which is in the name of no check that can run")
    passed = all(check["result"] != "failed" for check in checks)
    elements = elements or (2**24 if target == "cpu" else 2**28)
    return {
        "version": __version__,
        "system": f"Python {platform.python_version()}, {platform.platform()}",
        "target": target,
        "device": device,
        "toolchain": toolchain,
        "checks": checks,
        "timings": timings(target, elements) if passed and not only else [],
        "passed": passed,
    }


def as_text(report: Report) -> str:
    lines = [
        f"numba_optim {report['version']}, {report['system']}",
        f"target {report['target']}, device {report['device']}, {report['toolchain']}",
        f"{sum(check['result'] == 'passed' for check in report['checks'])} checks passed",
    ]
    for check in report["checks"]:
        if check["result"] != "passed":
            lines.append(f"{check['result'].upper()}: {check['name']} ({check['detail']})")
    for timing in report["timings"]:
        took, rate = timing["seconds"] * 1e6, timing["gb_per_s"]
        lines.append(f"{timing['work']:<22}{timing['who']:<13}{took:12.1f} us {rate:8.1f} GB/s")
    return "\n".join([*lines, "all is well" if report["passed"] else "WRONG RESULTS"])
