"""The `tree` comparison, for any number of holders.

Opens   c = x + r, where x = left - right and r is a fresh uniform mask. Then 40 bits in two
        rounds, and one bit in a last round, each under a fresh uniform bit.
Rounds  4.
Bytes   13.1 an element from each holder to each other one.
        From the dealer 51.8, and 8 more for a maximum.
Range   exact for any left and right within +-2^62.

As x = c - r, the sign of x is c's top bit XOR r's top bit XOR the borrow from the 63 bits under
them, and there is a borrow when those bits of c are less than r's. And x is 0 when they are equal.

1. The dealer shares a table for each 4-bit digit of r. The digits of c pick rows from it, which
   gives shares of a verdict (less, equal) on each digit with no further opening.
2. Two levels of gates, each merging four verdicts, turn the 16 into one.
3. The wanted bit is opened under a bit `flip`. The dealer shares `hidden` in the ring: flip, XOR
   r's top bit if the sign is wanted. The answer is hidden or 1 - hidden, as the opened bits say.
4. For a maximum the dealer also shares hidden * r. Then hidden * x = hidden * c - hidden * r, so
   the selection needs no round of its own.
"""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from hushtorch.protocols.operation import Cost, Primitive
from hushtorch.protocols.party import Dealer, Holder, Opening, Rounds
from hushtorch.ring import bits
from hushtorch.ring.words import Shape, broadcast_shape


def _gates_by_level(words: int) -> tuple[int, int]:
    return words * bits.FAN_IN, words


class Compare(Primitive, frozen=True):
    """Gives the bit `left < right` or `left == right`. "max" gives the first and the maximum."""

    relation: Literal["less", "equal", "max"]

    def hold(self, holder: Holder, inputs: Sequence[Tensor]) -> Rounds:
        left, right = inputs
        x = left - right
        words = bits.packed_size(x.numel())
        (c,) = yield Opening([holder.mask(x.shape).add_(x)])

        table_shape = (words, bits.TABLE_ROWS, bits.DIGITS)
        verdicts = bits.look_up(c, holder.dealt(table_shape), holder.leads)
        for gates in _gates_by_level(words):
            masks = holder.mask((gates, bits.FAN_IN, 2))
            (opened,) = yield Opening([verdicts.view(masks.shape) ^ masks], xor=True)
            products = holder.dealt((gates, bits.GATE_PRODUCTS))
            verdicts = bits.merge_digits(opened, masks, products, holder.leads)

        less, equal = verdicts.unbind(1)
        wanted = equal if self.relation == "equal" else less
        (inverted,) = yield Opening([wanted ^ holder.mask((words,))], xor=True)
        if self.relation != "equal":
            inverted ^= bits.top_bits(c)

        hidden = holder.dealt(x.shape)
        if self.relation != "max":
            return [bits.complement(inverted, hidden, whole=int(holder.leads))]
        hidden_times_x = holder.dealt(x.shape).addcmul_(hidden, c)
        answer = bits.complement(inverted, hidden, whole=int(holder.leads))
        answer_times_x = bits.complement(inverted, hidden_times_x, whole=x)
        return [answer, torch.sub(left, answer_times_x, out=answer_times_x)]

    def deal(self, dealer: Dealer, shapes: Sequence[Shape]) -> None:
        shape = broadcast_shape(*shapes)
        words = bits.packed_size(math.prod(shape))
        r = dealer.mask(shape)
        dealer.deal_bits(bits.digit_tables(r))
        for gates in _gates_by_level(words):
            dealer.deal_bits(bits.gate_products(dealer.bit_mask((gates, bits.FAN_IN, 2))))

        flip = dealer.bit_mask((words,))
        if self.relation != "equal":
            flip ^= bits.top_bits(r)
        hidden = bits.complement(flip, torch.zeros_like(r), whole=1)
        dealt = [hidden, r.mul_(hidden).neg_()] if self.relation == "max" else [hidden]
        for value in dealt:
            dealer.deal(value)

    def clear(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        left, right = inputs
        results = [(left == right if self.relation == "equal" else left < right).long()]
        if self.relation == "max":
            results.append(torch.maximum(left, right))
        return [result.contiguous() for result in results]

    def cost(self, shapes: Sequence[Shape]) -> Cost:
        count = math.prod(broadcast_shape(*shapes))
        words, in_ring = bits.packed_size(count), count * (1 + (self.relation == "max"))
        gates = sum(_gates_by_level(words))
        tables = words * bits.TABLE_ROWS * bits.DIGITS
        opened = count + gates * bits.FAN_IN * 2 + words
        return Cost(4, 8 * opened, 8 * (tables + gates * bits.GATE_PRODUCTS + in_ring))
