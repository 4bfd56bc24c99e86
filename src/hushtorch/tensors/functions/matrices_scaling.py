"""Scales the rows and columns of matrices in raw units by secret powers of two.

That is exact, and leaves entries of about 1, so that every bit of the working scale counts.
"""

import math
from typing import NamedTuple

import torch

from hushtorch.protocols.wide_multiply import MOST_BITS
from hushtorch.ring.bilinear import Elementwise, Matmul
from hushtorch.ring.encoding import RANGE_BITS
from hushtorch.tensors.functions.matrices import bits, magnitude, times, transposed
from hushtorch.tensors.functions.reduction import Intervals, Normalised
from hushtorch.tensors.values import checks, primitives, tournament
from hushtorch.tensors.values.arithmetic import add, rescale, subtract
from hushtorch.tensors.values.launching import in_range
from hushtorch.tensors.values.scheduling import shared_rounds
from hushtorch.tensors.values.value import Format, Value

_LOGS = bits(12)
_LOG_OF_ZERO = -150
_LARGEST_LOG = 500
_POWERS = range(-64, 65)
_RUIZ_STEPS = 6
"""Each halves the logarithm of the imbalance, which starts at 62 bits or less."""


class Exponents(NamedTuple):
    """A secret power of two for each row or column, as [batch, count]. `-` gives the inverses."""

    logs: Value
    """The natural logarithms that the powers were rounded up from."""
    intervals: Intervals
    sign: int = 1

    @staticmethod
    def above(logs: Value) -> "Exponents":
        edges = [round(math.ldexp(power * math.log(2), _LOGS.scale)) for power in _POWERS[:-1]]
        return Exponents(logs, Intervals.between(_as_log(logs), edges))

    def __neg__(self) -> "Exponents":
        return self._replace(sign=-self.sign)

    @property
    def powers(self) -> list[int]:
        """The exponent that each interval stands for."""
        return [self.sign * each for each in _POWERS]

    def total(self) -> Value:
        """The sum of each matrix's exponents."""
        return primitives.total(self.intervals.pick(self.powers)[0], [1])


def ldexp(
    x: Value, format: Format, rows: Exponents | None = None, columns: Exponents | None = None
) -> Value:
    """x times its row's and its column's power of two. It sets the alarm if that does not fit."""
    with checks.proven():
        up, down = _factors(format.scale - x.scale, rows, columns)
    with checks.proven(False):
        raised = primitives.ring_product(Elementwise(), x.read_as(format), up)
        raised = in_range(raised)
    return times(raised, down.read_as(bits(MOST_BITS)), format.scale).read_as(format)


def _factors(shift: int, rows: Exponents | None, columns: Exponents | None) -> tuple[Value, Value]:
    """Each power as a whole factor and a fraction, of which one is 1. No word has both ranges."""
    powers = torch.tensor([each.powers if each else [0] * len(_POWERS) for each in (rows, columns)])
    sums = shift + powers[1, :, None] + powers[0]
    up = 1 << sums.clamp(0, RANGE_BITS - 1)
    tables = torch.stack([up, (1 << MOST_BITS) >> (-sums).clamp(0, RANGE_BITS)])
    if rows and columns:
        # A row's one-hot vector picks a column of the tables, and a column's then picks the entry.
        picked = rows.intervals.pick(*tables.flatten(0, 1).tolist())
        batch, height = picked.shape[1:]
        by_row = primitives.reshape(picked, (2, len(_POWERS), batch, height)).permute([2, 0, 3, 1])
        by_row = primitives.reshape(by_row, (batch, 2 * height, len(_POWERS)))
        one_hots = columns.intervals.pick(*torch.eye(len(_POWERS), dtype=torch.int64).tolist())
        both = primitives.ring_product(Matmul(), by_row, one_hots.movedim(0, 1))
        return both[:, :height], both[:, height:]
    if rows:
        both = rows.intervals.pick(*tables[:, 0].tolist())[..., None]
    else:
        assert columns is not None
        both = columns.intervals.pick(*tables[:, :, 0].tolist())[:, :, None]
    return both[0], both[1]


def log_sizes(x: Value) -> Value:
    """The natural logarithm of each magnitude, to 12 bits. 9 rounds."""
    return Normalised(in_range(x), is_signed=True).log(_LOGS, _LOG_OF_ZERO)


@checks.proven()
def largest_log(logs: Value, dim: int) -> Value:
    return tournament.highest(_as_log(logs).movedim(dim, 0))


@checks.proven()
def equilibrate(a: Value) -> tuple[Exponents, Exponents]:
    """The powers to divide rows and columns by, so that the largest entry of each is about 1.

    This is Ruiz's iteration, on logarithms. One pass over the rows and one over the columns would
    leave a covariance matrix in raw units ill-conditioned.
    """
    batch, size, _ = a.shape
    logs, both = log_sizes(a), primitives.constant(a.backend, 0, _LOGS, (batch, 2 * size))
    for _ in range(_RUIZ_STEPS):
        scaled = subtract(subtract(logs, both[:, :size, None]), both[:, None, size:])
        largest = largest_log(primitives.concatenate([scaled, transposed(scaled)], 1), 2)
        both = add(both, rescale(largest, _LOGS, 0.5))
    with shared_rounds():
        return Exponents.above(both[:, :size]), Exponents.above(both[:, size:])


@checks.proven()
def column_norms(a: Value) -> Exponents:
    """The powers that bring each column's length to between 1/2 and 1. For up to 2^22 rows."""
    batch, height, width = a.shape
    largest = Exponents.above(log_sizes(tournament.highest(magnitude(a).movedim(1, 0))))
    coarse = transposed(ldexp(a, bits(19), columns=-largest))
    vectors = primitives.reshape(coarse, (batch * width, 1, height))
    squares = primitives.ring_product(Matmul(), vectors, transposed(vectors))
    halves = rescale(log_sizes(primitives.reshape(squares, (batch, width))), _LOGS, 0.5)
    whole = largest.intervals.pick(largest.powers)[0]
    return Exponents.above(add(halves, rescale(whole, _LOGS, math.log(2))))


def frobenius_norm(a: Value) -> Exponents:
    """One such power for each matrix. It serves as that of any number of rows or columns."""
    return column_norms(primitives.reshape(a, (a.shape[0], a.shape[1] * a.shape[2], 1)))


def _as_log(logs: Value) -> Value:
    """With the bound that lets its comparisons be narrow."""
    return checks.bounded(logs, _LARGEST_LOG)
