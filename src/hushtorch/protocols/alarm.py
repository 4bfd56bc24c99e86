"""The secret record of whether a value came of an overflow, or of an argument outside a domain.

Note [Alarms]
A check leaves the holders with shares of a residue that is zero if all was well. Each holder keeps
its part beside the op's results, and an op's results get a combination of its operands' alarms.
So an alarm follows the data, at no cost in traffic, and nobody knows what it says until a reveal.

An alarm has two elements of the field with p^2 elements, one for errors and one for warnings. Each
is a pair of residues, which multiply as complex numbers do. The coefficients of a combination
change from step to step, so alarms that are set cancel with a chance of 2^-64.
"""

import hashlib
import struct
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from hushtorch.ring.field import centred

_PACKED = struct.Struct("<4i")
ALARM_BYTES = _PACKED.size


class Alarm(NamedTuple):
    """An alarm, or a holder's additive share of one."""

    error_real: int = 0
    error_imaginary: int = 0
    warning_real: int = 0
    warning_imaginary: int = 0

    @property
    def is_error(self) -> bool:
        return any(self[:2])

    @property
    def is_warning(self) -> bool:
        return any(self[2:])

    def to_bytes(self) -> bytes:
        """Always of one length, as others can see the size of what holds a share."""
        return _PACKED.pack(*self)

    @staticmethod
    def from_bytes(packed: bytes) -> "Alarm":
        return Alarm(*_PACKED.unpack(packed))

    def plus(self, other: Sequence[int]) -> "Alarm":
        return Alarm(*(centred(a + b) for a, b in zip(self, other, strict=True)))

    def times(self, other: Sequence[int]) -> "Alarm":
        (a, b, c, d), (e, f, g, h) = self, other
        return Alarm(*map(centred, (a * e - b * f, a * f + b * e, c * g - d * h, c * h + d * g)))


class BlindedAlarm(Alarm):
    """One that `Blind` made. Only such an alarm may leave its holder."""


def combined(alarms: Sequence[Alarm], seed: bytes) -> Alarm:
    """One that is set if any of these is. Every holder must give the same order and seed."""
    total, *others = alarms
    drawn = _PACKED.unpack(hashlib.blake2b(seed, digest_size=ALARM_BYTES).digest())
    for each in others:
        total = total.times(drawn).plus(each)
    return total


def alarm_of(share: Tensor) -> Alarm | None:
    """It is kept on the share itself, so it cannot outlive that or pass to another with its id."""
    return vars(share).get("alarm")


def with_alarm(share: Tensor, alarm: Alarm | None) -> Tensor:
    vars(share)["alarm"] = alarm
    return share
