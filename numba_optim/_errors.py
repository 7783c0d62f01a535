"""The package's own exceptions."""


class CheckpointError(ValueError):
    """A state dict or checkpoint is damaged, or does not fit the optimizer that loads it."""


class TargetUnavailableError(RuntimeError):
    """A target that was asked for by name cannot run on this machine."""
