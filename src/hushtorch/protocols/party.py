"""What a protocol has at hand: a holder's masks, the dealer's view of them, and openings.

Note [Seeded dealing]
The dealer has a stream in common with each holder. A mask is the sum (or XOR) of what all the
holders draw, so it costs no traffic. To deal a value that depends on masks, every holder but the
last draws its share, and the dealer sends the last one the remainder. The two halves of a protocol
must therefore ask for their masks and dealt values in the same order.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from hushtorch.protocols.veils import Veiled
from hushtorch.ring.streams import Stream
from hushtorch.ring.words import Shape


class Opening(NamedTuple):
    """Shares of masked values, for all the holders to add up (or XOR) in one round."""

    shares: list[Tensor]
    xor: bool = False


Rounds: TypeAlias = Generator[Opening | None, list[Tensor], list[Tensor]]
"""A holder's run of a protocol: yields openings, is sent their values, returns its new shares.

It yields None to pause for the dealer's next chunk.
"""


@dataclass
class Holder:
    leads: bool
    """Exactly one holder leads: it adds the public terms to its shares."""
    with_dealer: Stream
    with_earlier_holders: Sequence[Stream]
    with_later_holders: Sequence[Stream]
    from_dealer: Callable[[Shape], Tensor]
    veils: Sequence[Veiled] = ()

    def mask(self, shape: Shape) -> Tensor:
        """A share of a fresh uniform value, by addition or by XOR."""
        return self.with_dealer.draw(shape)

    def dealt(self, shape: Shape) -> Tensor:
        """A share of the next value that the dealer deals. See Note [Seeded dealing]."""
        return self.mask(shape) if self.with_later_holders else self.from_dealer(shape)

    def add_dealt(self, values: Tensor) -> Tensor:
        """Adds that share in place."""
        if self.with_later_holders:
            return self.with_dealer.merge_into(values, Tensor.add_)
        return values.add_(self.from_dealer(values.shape))

    def zero(self, shape: Shape) -> Tensor:
        """A share of zero from pairwise keys, which neither dealer nor coordinator knows."""
        share = torch.zeros(shape, dtype=torch.int64)
        for stream in self.with_earlier_holders:
            stream.merge_into(share, Tensor.sub_)
        for stream in self.with_later_holders:
            stream.merge_into(share, Tensor.add_)
        return share


@dataclass
class Dealer:
    with_holders: Sequence[Stream]
    to_holder: Callable[[int, Tensor], None]
    """Sends to the holder at this place."""
    veils: Sequence[Veiled] = ()

    def mask_shares(self, shape: Shape) -> list[Tensor]:
        """What each holder's `mask` gives."""
        return [stream.draw(shape) for stream in self.with_holders]

    def tell_all(self, value: Tensor) -> None:
        for place in range(len(self.with_holders)):
            self.to_holder(place, value)

    def mask(self, shape: Shape) -> Tensor:
        total = self.with_holders[0].draw(shape)
        for stream in self.with_holders[1:]:
            stream.merge_into(total, Tensor.add_)
        return total

    def bit_mask(self, shape: Shape) -> Tensor:
        total = self.with_holders[0].draw(shape)
        for stream in self.with_holders[1:]:
            stream.merge_into(total, Tensor.bitwise_xor_)
        return total

    def deal(self, value: Tensor) -> None:
        """Shares `value` by addition, and uses it up."""
        for stream in self.with_holders[:-1]:
            stream.merge_into(value, Tensor.sub_)
        self.to_holder(-1, value)

    def deal_bits(self, value: Tensor) -> None:
        """Shares `value` by XOR, and uses it up."""
        for stream in self.with_holders[:-1]:
            stream.merge_into(value, Tensor.bitwise_xor_)
        self.to_holder(-1, value)
