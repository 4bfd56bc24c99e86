"""Correlated randomness: what a type of it is, how the dealer makes it and how a holder gets it.

Note [Seeded dealing]
The dealer has a PRG in common with each holder. A mask is the sum (or XOR) of what all the holders
draw, so it costs no traffic. To share a value that depends on masks, every holder but one draws
its share, and the dealer sends that one the remainder. The holder that has been sent the least
gets the next remainder, which spreads the load. Both sides must draw in the same order, so both
follow the one list that `Primitive.correlations` gives.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import msgspec
import torch
from torch import Tensor

from hushtorch.ring import field, words
from hushtorch.ring.field import Residues
from hushtorch.ring.prg import PRG
from hushtorch.ring.words import PIECE, Shape, pieces

Received = TypeVar("Received")


class Correlation(msgspec.Struct, Generic[Received], eq=False):
    """One type of correlated randomness. It depends on shapes and earlier masks, never on data."""

    is_chunk: ClassVar[bool] = False
    """Whether all parties pause after it, so that only a few are in memory at a time."""

    def deal(self, dealer: "Dealer") -> None:
        """Makes it, on the dealer."""
        raise NotImplementedError

    def receive(self, source: "DealerSource") -> Received:
        """A holder's part of what `deal` made."""
        raise NotImplementedError

    def words_sent(self) -> int:
        """The ring elements that the dealer sends for it, to all holders together."""
        return 0


class Mask(Correlation[Tensor]):
    """Shares of a fresh uniform tensor, by addition or by XOR."""

    shape: Shape
    xor: bool = False
    value: Any = None
    """The whole mask, on the dealer alone. The correlations that follow are made from it."""

    def deal(self, dealer: "Dealer") -> None:
        self.value = dealer.mask(self.shape, self.xor)

    def receive(self, source: "DealerSource") -> Tensor:
        return source.mask(self.shape)


class Derived(Correlation[Tensor]):
    """Shares of one tensor that is a function of earlier masks."""

    xor: ClassVar[bool] = False

    shape: Shape

    def compute(self) -> Tensor:
        """The whole tensor. Sharing overwrites it."""
        raise NotImplementedError

    def deal(self, dealer: "Dealer") -> None:
        dealer.share(self.compute(), Tensor.bitwise_xor_ if self.xor else Tensor.sub_)

    def receive(self, source: "DealerSource") -> Tensor:
        return source.share(self.shape)

    def words_sent(self) -> int:
        return math.prod(self.shape)


class DerivedResidues(Correlation[Residues]):
    """As `Derived`, but in the field. See Note [Checksums]."""

    shape: Shape

    def compute(self) -> Residues:
        raise NotImplementedError

    def deal(self, dealer: "Dealer") -> None:
        dealer.share_in_field(self.compute())

    def receive(self, source: "DealerSource") -> Residues:
        return source.share_in_field(self.shape)

    def words_sent(self) -> int:
        return field.packed_size(math.prod(self.shape))


class CorrelationSource:
    """Where a holder gets its correlated randomness. A new source needs only `take`."""

    def take(self, correlation: Correlation[Received]) -> Received:
        """This holder's part of it."""
        raise NotImplementedError

    def masked(self, mask: Mask, share: Tensor) -> Tensor:
        """A new tensor: `share` plus this holder's share of the mask."""
        return self.take(mask).view(share.shape).add_(share)

    def add_to(self, derived: Derived, out: Tensor) -> Tensor:
        """Adds this holder's share of it in place."""
        return out.add_(self.take(derived))


class DealerSource(CorrelationSource):
    """A holder's end of the dealing, for one run of a primitive. See Note [Seeded dealing]."""

    def __init__(
        self, prg: PRG, from_dealer: Callable[[Shape], Tensor], index: int, holders: int
    ) -> None:
        self.prg, self.from_dealer, self.index, self.holders = prg, from_dealer, index, holders
        self._sent = [0] * holders

    def take(self, correlation: Correlation[Received]) -> Received:
        return correlation.receive(self)

    def mask(self, shape: Shape) -> Tensor:
        """Its share of `Dealer.mask`."""
        return self.prg.draw(shape)

    def share(self, shape: Shape) -> Tensor:
        """Its share of what `Dealer.share` was given."""
        is_sent = _next_recipient(self._sent, shape) == self.index
        return self.from_dealer(shape) if is_sent else self.prg.draw(shape)

    def mask_in_field(self, shape: Shape) -> Residues:
        return field.draw(self.prg, shape)

    def share_in_field(self, shape: Shape) -> Residues:
        packed = (field.packed_size(math.prod(shape)),)
        if _next_recipient(self._sent, packed) == self.index:
            return field.unpack(self.from_dealer(packed), shape)
        return self.mask_in_field(shape)

    # These two draw a large tensor in pieces that stay in the processor's cache.

    def masked(self, mask: Mask, share: Tensor) -> Tensor:
        if share.numel() <= PIECE or not (words.is_cpu_int64(share) and share.is_contiguous()):
            return self.mask(share.shape).add_(share)
        total = torch.from_numpy(words.allocate(share.shape))
        for part, out in zip(pieces(share), pieces(total), strict=True):
            torch.add(self.mask(part.shape), part, out=out)
        return total

    def add_to(self, derived: Derived, out: Tensor) -> Tensor:
        if _next_recipient(self._sent, derived.shape) == self.index:
            return out.add_(self.from_dealer(derived.shape))
        return merge_draws(out, [self.prg], Tensor.add_)


class Dealer:
    """The dealer's end, for one run. It has each holder's PRG, and `send` takes their index."""

    def __init__(self, prgs: Sequence[PRG], send: Callable[[int, Tensor], None]) -> None:
        self.prgs, self.send, self._sent = prgs, send, [0] * len(prgs)

    def mask(self, shape: Shape, xor: bool = False) -> Tensor:
        """The sum, or the XOR, of what the holders draw."""
        first, *others = self.prgs
        return merge_draws(first.draw(shape), others, Tensor.bitwise_xor_ if xor else Tensor.add_)

    def share(
        self, value: Tensor, subtract: Callable[[Tensor, Tensor], object] = Tensor.sub_
    ) -> None:
        """Overwrites `value` with its remainder after the other holders' draws, and sends that."""
        index = _next_recipient(self._sent, value.shape)
        self.send(
            index, merge_draws(value, [*self.prgs[:index], *self.prgs[index + 1 :]], subtract)
        )

    def mask_in_field(self, shape: Shape) -> Residues:
        return functools.reduce(field.add_, (field.draw(prg, shape) for prg in self.prgs))

    def share_in_field(self, residues: Residues) -> None:
        index = _next_recipient(self._sent, (field.packed_size(residues.size),))
        for prg in [*self.prgs[:index], *self.prgs[index + 1 :]]:
            field.add_(residues, field.draw(prg, residues.shape), subtracts=True)
        self.send(index, field.pack(residues))


def _next_recipient(sent: list[int], shape: Shape) -> int:
    """The last of the holders that have been sent the fewest elements. It updates their counts."""
    index = len(sent) - 1 - sent[::-1].index(min(sent))
    sent[index] += math.prod(shape)
    return index


def merge_draws(
    values: Tensor, prgs: Sequence[PRG], merge: Callable[[Tensor, Tensor], object]
) -> Tensor:
    """Merges one draw from each PRG into `values`, in place."""
    for piece in pieces(values):
        for prg in prgs:
            merge(piece, prg.draw(piece.shape))
    return values
