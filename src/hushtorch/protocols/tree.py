"""The `tree` comparison, for any number of holders. `compare.py` has its start and its end.

Source  the millionaires' protocol of CrypTFlow2 (Rathee et al., 2020), which compares 4-bit digits
        and merges the results in a tree. Its two parties use oblivious transfer for the digits,
        where ours read dealt tables. It merges two results a round. Ours merges four, with
        multi-input AND gates like those of ABY2.0 (Patra et al., 2021).
Uses    a mask r with a table for each of its digits, AND tuples, and a daBit.
Opens   c = x + r, where x = left - right and r is a fresh uniform mask. Then 40 bits in two
        rounds, and one bit in a last round, each under a fresh uniform bit.
Rounds  4.
Bytes   13.1 an element from each holder to each other one.
        From the dealer 51.8, and 8 more for a maximum. With narrower digits 16, 24 or 28 fewer.
Range   exact for any left and right within +-2^62. `NarrowCompare` has its own.

1. Each digit of c picks a row from the table of that digit of r. That gives shares of two bits,
   less and equal, for each of the 16 digits, with no further opening.
2. Two levels of gates, each of which merges four such pairs, leave one pair for the whole number.

`NarrowCompare` opens the same, under the same masks, and only reads fewer of c's bits. For an x
that is wider than it was told, its result depends on x's low bits. So it does not stand for the
whole comparison in an approved plan: its own fields are in the digest.
"""

import math
from collections.abc import Generator, Sequence
from typing import Annotated, Any

import msgspec
from torch import Tensor

from hushtorch.protocols.compare import Compare, Relation
from hushtorch.protocols.dealing import Correlation, Derived, Mask
from hushtorch.protocols.holder import Holder, Opening, Rounds
from hushtorch.protocols.openings import OpenedOperand
from hushtorch.protocols.registry import register
from hushtorch.ring import bits
from hushtorch.ring.words import Shape, broadcast_shape

_GATES_BY_LEVEL = (bits.DIGITS // bits.FAN_IN, 1)


class DigitTables(Derived):
    """For each digit of r and each value v, XOR-shares of whether the digit is above v."""

    xor = True
    r: Mask
    window: bits.Window = bits.WHOLE_WORD

    def compute(self) -> Tensor:
        return bits.digit_tables(self.r.value, self.window)


class AndTuples(Derived):
    """AND triples for gates of several inputs: XOR-shares of the ANDs of each gate's masks."""

    xor = True
    masks: Mask

    def compute(self) -> Tensor:
        return bits.gate_products(self.masks.value)


def gate_correlations(words: int) -> list[Correlation[Any]]:
    """What `merge_pairs` consumes: each level's masks, and then its tuples."""
    return [each for gates in _GATES_BY_LEVEL for each in level_correlations(words * gates)]


def level_correlations(words: int) -> list[Correlation[Any]]:
    masks = Mask((words, bits.FAN_IN, 2), xor=True)
    return [masks, AndTuples((words, bits.GATE_PRODUCTS), masks)]


def merge_level(holder: Holder, pairs: Tensor) -> Generator[Opening, list[Tensor], Tensor]:
    """[words, 2]: one pair from each four. It overwrites them."""
    masks = holder.take(Mask)
    (opened,) = yield Opening([pairs.view(masks.shape).bitwise_xor_(masks)], xor=True)
    return bits.merge_digits(opened, masks, holder.take(AndTuples), holder.is_first)


def merge_pairs(
    holder: Holder, pairs: Tensor
) -> Generator[Opening, list[Tensor], tuple[Tensor, ...]]:
    """From the digits' pairs to those of the whole numbers: less, and equal."""
    for _level in _GATES_BY_LEVEL:
        pairs = yield from merge_level(holder, pairs)
    return pairs.unbind(1)


def tree_correlations(r: Mask, window: bits.Window) -> list[Correlation[Any]]:
    """What `compare_with_mask` consumes."""
    words = bits.packed_size(math.prod(r.shape))
    return [DigitTables((words, window.rows, bits.DIGITS), r, window), *gate_correlations(words)]


def compare_with_mask(
    holder: Holder, c: Tensor, window: bits.Window
) -> Generator[Opening, list[Tensor], tuple[Tensor, ...]]:
    """Packed XOR-shares of whether c's digits are less than r's, and of whether they are equal."""
    return merge_pairs(holder, bits.look_up(c, holder.take(DigitTables), holder.is_first, window))


def tree_words(count: int) -> list[int]:
    """What `compare_with_mask` opens in each round, for so many elements."""
    return [bits.packed_size(count) * gates * bits.FAN_IN * 2 for gates in _GATES_BY_LEVEL]


@register
class TreeCompare(Compare, frozen=True, tag="TreeCompare"):
    citation = "Rathee et al., CrypTFlow2: Practical 2-Party Secure Inference, CCS 2020"
    name = "tree"
    aliases = ("snn",)  # PySyft's name for its default.

    @classmethod
    def for_span(cls, relation: Relation, span: float, slack: float = 0) -> Compare:
        # The bit to spare allows for a bound that leaves out some rounding.
        sign = min(int(min(span, 2.0**63)).bit_length() + 1, bits.WHOLE_WORD.sign)
        may_skip = min(max(int(slack).bit_length() - 1, 0), sign - 1)
        width = math.ceil((sign - may_skip) / bits.DIGITS)
        if width == bits.WHOLE_WORD.width:
            return cls(relation)
        return NarrowCompare(relation, width, max(sign - width * bits.DIGITS, 0))

    @property
    def window(self) -> bits.Window:
        return bits.WHOLE_WORD

    @property
    def sign(self) -> int:
        return self.window.sign

    def correlations(
        self, shapes: Sequence[Shape], operands: Sequence[OpenedOperand] = ()
    ) -> list[Correlation[Any]]:
        r = Mask(broadcast_shape(*shapes))
        return [r, *tree_correlations(r, self.window), *self.b2a_correlations(r)]

    def online(self, holder: Holder, inputs: Sequence[Tensor]) -> Rounds:
        left, right = inputs
        x = left - right
        (c,) = yield Opening([holder.masked(x)])
        less, equal = yield from compare_with_mask(holder, c, self.window)
        return (
            yield from self.b2a(holder, equal if self.relation == "equal" else less, c, left, x)
        )

    def words_opened(self, shapes: Sequence[Shape]) -> list[int]:
        count = math.prod(broadcast_shape(*shapes))
        return [count, *tree_words(count), bits.packed_size(count)]


@register
class NarrowCompare(TreeCompare, frozen=True, tag="NarrowCompare"):
    """With digits of fewer bits, for operands that differ by less than 2^(16 width + skipped)."""

    width: Annotated[int, msgspec.Meta(ge=1, le=3)]
    skipped: Annotated[int, msgspec.Meta(ge=0, le=47)] = 0
    """The low bits that it leaves out. Operands that differ by less may be taken to be equal."""

    @property
    def window(self) -> bits.Window:
        return bits.Window(self.width, min(self.width * bits.DIGITS + self.skipped, 63))
