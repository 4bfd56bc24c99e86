"""A report as a row of integers, which can be secret-shared and summed exactly.

A model's update is the bulk of a row, and takes one 64-bit word for each number, with 24 fractional
bits. Everything else may be in the data's own units, such as the variance of incomes. Each of those
numbers is *wide*: an integer mod 2^116 with 40 fractional bits, held in a high and a low word.

A row has the narrow numbers, the count of samples, the high words, and then the low words. Sums
carry from the low words to the high. Summed apart, the two would reveal more than their total.

A row is twice the size of a float32 model. So rows are changed in place, and a piece at a time.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from hushtorch.federated.aggregation.accumulators import Aggregate, Parts
from hushtorch.ring.encoding import RANGE_BITS
from hushtorch.ring.prg import PRG, new_key

UPDATE = "update"
EXACT_INTEGERS = 2.0**53
"""Numbers pass through float64, which holds every integer below this."""
_NARROW_SCALE, _WIDE_SCALE = 2.0**24, 2.0**40
_LOW_BITS = 52
"""The spare bits let the low words of 2,048 processes be added before a carry."""
_PIECE = 1 << 20


class Sums(NamedTuple):
    """The sum over some clients of each part times its client's samples, and of those samples."""

    parts: dict[str, Tensor]
    samples: float

    def mean(self, clients: int) -> Aggregate:
        """It takes over the sums' memory."""
        means = {name: each.div_(self.samples) for name, each in self.parts.items()}
        return Aggregate(means, clients, self.samples)


def largest_of(rows: Tensor) -> Tensor:
    """The largest size in each row, or NaN if it has one. It makes no copy of the whole."""
    return torch.stack([piece.abs().amax(-1) for piece in rows.split(_PIECE, -1)]).amax(0)


@dataclass(frozen=True)
class RowRing:
    """Arithmetic on rows of `length` words, which end in the two halves of `wide` numbers."""

    length: int
    wide: int = 0

    def carry(self, row: Tensor) -> Tensor:
        """Brings the low words back into range after a sum or a difference, in place."""
        high, low = self._halves(row)
        high += low >> _LOW_BITS
        low &= (1 << _LOW_BITS) - 1
        return row

    def total(self, rows: Iterable[Tensor]) -> Tensor:
        """The sum. It takes over the first row's memory."""
        total = None
        with torch.inference_mode():  # A row from a peer may have been read in that mode.
            for row in rows:
                total = self.carry(row if total is None else total.add_(row))
        return self._zeros() if total is None else torch.from_numpy(total.numpy())

    def split(self, row: Tensor, holders: int) -> list[Tensor]:
        """Shares a row: it becomes the first aggregator's share, and each other gets a PRG key."""
        keys = [new_key() for _ in range(holders - 1)]
        for key in keys:
            self._add_mask(row, key, -1)
        return [row, *keys]

    def sum_shares(self, parts: Iterable[Tensor], is_first: bool) -> Tensor:
        """One aggregator's share of the sum, from what `split` made for it of each row."""
        if is_first:
            return self.total(parts)
        total = self._zeros()
        for key in parts:
            self._add_mask(total, key, 1)
        return total

    def _add_mask(self, row: Tensor, key: Tensor, sign: int) -> None:
        prg, halves = PRG(key), RowRing(2 * self.wide, self.wide)
        narrow, wide = row.split([self.length - halves.length, halves.length])
        for piece in narrow.split(_PIECE):
            piece.add_(prg.draw(piece.shape), alpha=sign)
        halves.carry(wide.add_(halves.carry(prg.draw(wide.shape)), alpha=sign))

    def _zeros(self) -> Tensor:
        return torch.zeros(self.length, dtype=torch.int64)

    def _halves(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        _, high, low = rows.split([self.length - 2 * self.wide, self.wide, self.wide], -1)
        return high, low


@dataclass(frozen=True)
class RowFormat:
    """Where each part of a report lies in a row."""

    narrow: Mapping[str, int]
    wide: Mapping[str, int]
    """Both give the parts' lengths, by name."""

    @classmethod
    def of(cls, lengths: Mapping[str, int], is_training: bool = True) -> Self:
        """Only a training report's update is narrow. Any other part is wide, whatever its name."""
        narrow = {name: each for name, each in lengths.items() if is_training and name == UPDATE}
        return cls(narrow, {name: each for name, each in lengths.items() if name not in narrow})

    @property
    def ring(self) -> RowRing:
        wide = sum(self.wide.values())
        return RowRing(sum(self.narrow.values()) + 1 + 2 * wide, wide)

    def limit(self, name: str, clients: int) -> float:
        """The bound on a value times its client's samples, so that the sum cannot overflow."""
        unit = 1 / _NARROW_SCALE if name in self.narrow else 2.0**_LOW_BITS / _WIDE_SCALE
        return 2.0**RANGE_BITS * unit / max(1, clients)

    def fits(self, parts: Parts, sizes: Tensor, clients: int) -> Tensor:
        """[clients]: whose reports are finite, and within the limits."""
        fits = torch.ones_like(sizes, dtype=torch.bool)
        for name, part in parts.items():
            if part.shape[1]:
                fits &= largest_of(part).double() * sizes < self.limit(name, clients)
        return fits

    def encode(self, parts: Parts, sizes: Tensor) -> Tensor:
        """[clients, words]: each client's parts, times its number of samples."""
        sizes = sizes.double()[:, None]
        rows = sizes.new_empty(len(sizes), self.ring.length, dtype=torch.int64)
        narrow, start = [*(parts[name] for name in self.narrow), torch.ones_like(sizes)], 0
        for piece in (each for part in narrow for each in part.split(_PIECE, 1)):
            place = slice(start, start := start + piece.shape[1])
            rows[:, place] = (piece * (sizes * _NARROW_SCALE)).round_()
        wide = torch.cat([sizes[:, :0], *(parts[name].double() for name in self.wide)], 1)
        wide = wide.mul_(sizes * _WIDE_SCALE).round_()
        high = (wide / 2.0**_LOW_BITS).floor_()
        rows[:, start:] = torch.cat([high, wide - high * 2.0**_LOW_BITS], 1)
        return rows

    def clear(self, row: Tensor, name: str) -> None:
        """Sets a wide part's words to zero. Of one share, that makes the part's sum unreadable."""
        for half in self.ring._halves(row):
            dict(zip(self.wide, half.split([*self.wide.values()]), strict=True))[name].zero_()

    def decode(self, total: Tensor) -> Sums:
        """It takes over the row's memory."""
        ring, numbers = self.ring, total.view(torch.float64)
        for words, piece in zip(total.split(_PIECE), numbers.split(_PIECE), strict=True):
            piece.copy_(words.double())
        narrow, high, low = numbers.split([ring.length - 2 * ring.wide, *[ring.wide] * 2])
        *sums, samples = narrow.div_(_NARROW_SCALE).split([*self.narrow.values(), 1])
        sums += ((high * 2.0**_LOW_BITS + low) / _WIDE_SCALE).split([*self.wide.values()])
        return Sums(dict(zip([*self.narrow, *self.wide], sums, strict=True)), float(samples))
