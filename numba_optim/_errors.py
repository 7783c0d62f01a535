"""The package's own exceptions, and its way to warn."""

import inspect
import warnings

_MIDDLEMEN = ("numba_optim", "contextlib", "copy", "functools", "pickle")


class CheckpointError(ValueError):
    """A state dict or checkpoint is damaged, or does not fit the optimizer that loads it."""


class TargetUnavailableError(RuntimeError):
    """A target that was asked for by name cannot run on this machine."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's line, however deep in the package the cause was found."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _MIDDLEMEN:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)
