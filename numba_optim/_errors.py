"""The package's own exceptions, and its way to warn."""

import inspect
import warnings

_MIDDLEMEN = ("numba_optim", "contextlib", "copy", "functools", "pickle")


class CheckpointError(ValueError):
    """A state dict or checkpoint is damaged, or does not fit the optimizer that loads it.

    >>> import numpy as np
    >>> from numba_optim import Adam
    >>> try:
    ...     Adam(np.zeros(2)).load_state_dict(Adam(np.zeros(3)).state_dict())
    ... except CheckpointError as error:
    ...     print(str(error).partition(";")[0])
    exp_avg of 'param' was saved as float64 (3,) and is float64 (2,) here
    """


class TargetUnavailableError(RuntimeError):
    """A target that was asked for by name cannot run on this machine.

    The message says what is missing. To fall back instead, list several targets.

    >>> import numpy as np
    >>> from numba_optim import Adam, available_targets
    >>> try:
    ...     opt = Adam(np.zeros(2), target="hip")
    ... except TargetUnavailableError:
    ...     opt = Adam(np.zeros(2), target="cpu")
    >>> opt.target in available_targets()
    True
    """


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's line, however deep in the package the cause was found."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _MIDDLEMEN:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)
