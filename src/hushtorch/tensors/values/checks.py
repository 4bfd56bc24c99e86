"""What a rule can say about its values: that they fit, or that they must. See Note [Bounds]."""

import contextlib
import math
from collections.abc import Iterator

from hushtorch import protocols
from hushtorch.errors import RangeError
from hushtorch.runtime.coordinator.alarms import Cause
from hushtorch.tensors.values.backends import SharedBackend
from hushtorch.tensors.values.call import current_call, is_proven, is_unchecked
from hushtorch.tensors.values.launching import in_range, launch, op_of
from hushtorch.tensors.values.value import EXACT, RING_LIMIT, Value


@contextlib.contextmanager
def proven(holds: bool = True) -> Iterator[None]:
    """For ops whose every result fits the ring by construction. They run narrow and unchecked."""
    token = is_proven.set(holds)
    try:
        yield
    finally:
        is_proven.reset(token)


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    """For ops that must set no alarm, as differential privacy would not cover it.

    An overflow then gives a wrong value, and bounds hold only if there was none. The caller must
    find such values itself. Where they can be seen, it still raises at once.
    """
    token = is_unchecked.set(True)
    try:
        yield
    finally:
        is_unchecked.reset(token)


def bounded(value: Value, limit: float) -> Value:
    """For a new value that is at most `limit` in size by construction, whatever the inputs."""
    value.buffer.bound = min(value.buffer.bound, math.ldexp(limit, value.scale))
    return value


def taken_as_in_range(value: Value) -> Value:
    """Spares it the check of its range, for a rule that finds or allows for a value out of it."""
    if value.ring_bound <= RING_LIMIT:
        return value
    return bounded(value.alias(), math.ldexp(RING_LIMIT, -value.scale))


def with_alarm_of(value: Value, other: Value) -> Value:
    """For a value that is right only if another one is. That must broadcast to its shape."""
    op = op_of(protocols.Combine(value.shape, (1, 0)), value, other)
    return launch(value.backend, op, value.shape, value.format, value.dtype)


def flag(
    value: Value, violations: Value, problem: str, is_error: bool = False, at_once: bool = True
) -> Value:
    """The value, with an alarm that is set unless all the violations, whole counts, are zero.

    Where they can be seen, it raises instead, unless `at_once` is false.
    """
    if at_once and (seen := violations.peek()) is not None and seen.any():
        raise RangeError(problem)
    if is_unchecked.get():
        return value.alias()
    whole, cause = value.whole_buffer, Cause(current_call.get().op_name, problem, is_error)
    op = op_of(protocols.Flag(is_error), whole, violations)
    return _in_place_of(value, launch(value.backend, op, whole.shape, EXACT, cause=cause))


def fit_to_reveal(value: Value) -> Value:
    """The value, with a check of its range if it may have wrapped around."""
    return in_range(value) if value.ring_bound > 2 * RING_LIMIT else value


def blinded(value: Value) -> Value:
    """The value with an alarm that may be revealed."""
    if not isinstance(value.backend, SharedBackend) or not value.buffer.handle.causes:
        return value
    whole = value.whole_buffer
    op = op_of(protocols.Blind(), whole)
    return _in_place_of(value, launch(value.backend, op, whole.shape, EXACT))


def _in_place_of(value: Value, same: Value) -> Value:
    """The view of `value`, on a buffer with the same ring values and another alarm.

    Its notes stay behind, as the values in them do not have that alarm.
    """
    return Value(same.buffer, value.layout, value.format, value.dtype)
