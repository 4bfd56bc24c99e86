"""Checks on the numbers that users pass."""

import math
from numbers import Integral, Real

from hushtorch.errors import UsageError


def require_between(name: str, value: object, low: float, high: float = math.inf) -> None:
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not is_number or not low <= float(value) <= high:  # type: ignore[arg-type]
        bounds = f"{low:g} up" if high == math.inf else f"{low:g} to {high:g}"
        raise UsageError(f"{name} must be a number from {bounds}, not {value!r}")


def require_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise UsageError(f"{name} must be a whole number from {least} up, not {value!r}")


def require_fraction(name: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise UsageError(f"{name} must be a fraction between 0 and 1, such as 0.1, not {value!r}")
