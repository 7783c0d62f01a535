"""The targets, and the choice among them."""

import functools
import os
from collections.abc import Mapping, Sequence

import numba

from ._bind.plan import Target
from ._compiler.cpython import layout_problem
from ._compiler.process import uninterrupted
from ._cpu.cpu_target import Cpu
from ._errors import TargetUnavailableError
from ._gpu import cuda, gpu_target, hip
from ._inputs.arrays import View

SETTING = "NUMBA_OPTIM_TARGET"
GPUS = {"hip": hip, "cuda": cuda}
NAMES = ("cpu", *GPUS)


@functools.cache  # a failing import is slow, and would be tried again at every functional step
def why_unavailable(name: str) -> str | None:
    """Why a target cannot run, or None if it can."""
    if numba.config.DISABLE_JIT:
        return f"target {name!r} cannot run: NUMBA_DISABLE_JIT forbids compiling; unset it"
    if problem := layout_problem():
        return f"target {name!r} cannot run: {problem}"
    try:
        if name != "cpu":
            with uninterrupted():  # any exception in there counts as the target's failure
                GPUS[name].bind()
    except TargetUnavailableError as error:
        return str(error)
    return None


def available_targets() -> list[str]:
    """The targets that can run on this machine.

    >>> "cpu" in available_targets()
    True
    """
    # Importing a GPU package takes seconds, so first look for a sign of its driver.
    return [n for n in NAMES if (n == "cpu" or GPUS[n].may_be_present()) and not why_unavailable(n)]


def preferences(requested: object) -> tuple[str, ...]:
    """The names in a `target=` option, in order, with the environment's in place of "auto"."""
    source = "target"
    if isinstance(requested, str) and requested == "auto" and os.environ.get(SETTING):
        requested, source = [name.strip() for name in os.environ[SETTING].split(",")], SETTING
    names = (requested,) if isinstance(requested, str) else requested
    if not (isinstance(names, Sequence) and names and all(n in (*NAMES, "auto") for n in names)):
        raise ValueError(
            f"{source} is {requested!r}; it must be 'auto', one of {NAMES}, or several in order "
            "of preference"
        )
    return tuple(names)


def choose(requested: object, arrays: Mapping[str, View]) -> tuple[str, int]:
    """The first requested target that can update the labelled arrays: its name and device."""
    on_device = {label: view for label, view in arrays.items() if view.on_device}
    names: list[str] = []
    for name in preferences(requested):
        names += [name] if name != "auto" else list(GPUS) if on_device else ["cpu"]
    problems, fault, advice = [], None, None
    for name in names:
        if name != "cpu" and "cpu" in names and not on_device and not GPUS[name].may_be_present():
            continue  # a machine with no GPU should not pay for importing a GPU package
        if problem := why_unavailable(name):
            problems.append(problem)
        elif name == "cpu":
            if not on_device:
                return name, 0
        else:
            vendor = GPUS[name].bind()
            filled = [view for view in on_device.values() if view.size]
            if not filled or vendor.device_holding(filled[0].address) is not None:
                return name, gpu_target.device_for(vendor, on_device)
            fault, advice = f"is not in the memory of a {name!r} device", vendor.runtime_warning()
    if problems and not fault:
        raise TargetUnavailableError("\n".join(problems))
    raise ValueError(
        f"{next(iter(on_device))} {fault or 'is on a GPU, which the CPU cannot reach'}; "
        + (advice or "use the target of the device that holds it, or copy it to the host")
    )


def create(name: str, device: int) -> Target:
    return Cpu() if name == "cpu" else gpu_target.Gpu(GPUS[name].bind(), device)
