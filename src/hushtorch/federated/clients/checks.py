"""Checks of arguments, and the random streams that a seed stands for."""

import zlib
from numbers import Integral, Real

import numpy as np

from hushtorch.errors import UsageError


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise UsageError(f"{name} must be a whole number, {least} or more, not {value!r}")


def require_fraction(name: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise UsageError(f"{name} must be a fraction between 0 and 1, such as 0.1, not {value!r}")


def stream(seed: int, *purpose: str | int) -> np.random.Generator:
    """A generator of its own for each purpose, the same in every process."""
    require_count("seed", seed, least=0)
    words = [zlib.crc32(part.encode()) if isinstance(part, str) else part for part in purpose]
    return np.random.default_rng([int(seed), *words])
