"""What a rule can say about its values: that they fit, or that they must."""

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar

from hushtorch.errors import RangeError
from hushtorch.tensors.values.value import Value

is_proven: ContextVar[bool] = ContextVar("is_proven", default=False)


@contextlib.contextmanager
def proven() -> Iterator[None]:
    """For ops whose every result fits the ring by construction. They run narrow and unchecked."""
    token = is_proven.set(True)
    try:
        yield
    finally:
        is_proven.reset(token)


def bounded(value: Value, limit: float) -> Value:
    """For a new value that is at most `limit` in size by construction, whatever the inputs."""
    value.buffer.bound = min(value.buffer.bound, math.ldexp(limit, value.scale))
    return value


def flag(value: Value, violations: Value, problem: str, is_error: bool = False) -> Value:
    """The value, with an alarm that is set unless all the violations, whole counts, are zero."""
    if (seen := violations.peek()) is not None and seen.any():
        raise RangeError(problem)
    return value


def require_below(value: Value, limit: float, problem: str) -> Value:
    """The value, with that bound, and with an alarm that is set if it does not keep to it."""
    if (seen := value.peek()) is not None and (seen.abs() > limit).any():
        raise RangeError(problem)
    return bounded(value.alias(), limit)
