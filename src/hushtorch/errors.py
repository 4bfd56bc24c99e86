"""Every error and warning that hushtorch raises."""

import sys
import warnings


class HushError(Exception):
    """The base of all our errors."""


class UsageError(HushError, ValueError):
    """An argument that cannot work: a bad precision, a repeated holder, an unknown worker."""


class DataError(HushError, ValueError):
    """A data or weights file that is missing, broken, ambiguous or not what the model needs."""


class ConfigError(HushError, ValueError):
    """A config, a cluster file, a key or a certificate that is missing or wrong."""


class RangeError(HushError, ValueError, OverflowError):
    """A value that fixed point cannot hold, or that lies outside a function's domain."""


class PlacementError(HushError, RuntimeError):
    """Tensors that are not where an operation needs them."""


class UnsupportedError(HushError, NotImplementedError):
    """An op that has no rule for fixed-point and shared tensors."""


class PrivacyError(HushError, RuntimeError):
    """A request that would give a secret away."""


class WorkerError(HushError, RuntimeError):
    """A worker failed to start, failed a command or is gone."""


class RangeWarning(UserWarning):
    """A result that may be wrong, as when a secret argument was outside a function's domain."""


class DataWarning(UserWarning):
    """Something about a run's data that does not stop it, such as a client with no samples."""


def warn_of_range(message: str) -> None:
    _warn(message, RangeWarning)


def warn_of_data(message: str) -> None:
    _warn(message, DataWarning)


def _warn(message: str, category: type[Warning]) -> None:
    """It reads the call stack only to point at the user's own line."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("hushtorch.", "torch.")):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)
