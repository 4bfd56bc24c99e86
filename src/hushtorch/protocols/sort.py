"""Sorting after a shuffle, and the sums and searches that one sort makes cheap.

Source  Hamada et al. (2012) shuffle, and then run quicksort with its comparisons opened. We insert
        by binary search instead (`insertion.py`), whose steps have sizes that the dealer can know.
Uses    what `shuffle.py` does, and what `tree.py` does for each comparison, less the daBit.
Opens   what those two open, and the outcome of each comparison. See Note [Opened comparisons].
Rounds  4 a step, or 5 for wide keys. 5,000 keys take 31 steps, and a million 150.
Bytes   in all, with two holders: 42 to 70 a comparison, by the keys' bits, or 115 for wide keys.
        From 5,000 keys on, each takes 16 to 20. Rows take 24 an element, or 48 there and back.
Range   any keys of `bits` bits, with the sign. Of others it may read only that many. Any rows.

Note [Opened comparisons]
The holders compare pairs of a key and its position, which they number themselves. So no two pairs
are equal. They reduce each key to the width of the comparison first, so no difference wraps around,
and the outcomes follow one strict order whatever the operands are. The pairs are shuffled before
that, in the same run, in an order that no party knows. So the outcomes are those of a uniform
permutation, and so are the choice of what to compare and the chance that a sort fails. None of
this rests on anything that the coordinator says about the operands.

It does rest on the holders using one dealing. A holder that was given another command could work
out how its messages shift each comparison, and the outcomes would then tell it the keys. So under
a policy the holders first compare their commands. A holder that cheats can still shift them.

A key is *wide* if it leaves no room for its position in 63 bits. The two are then compared apart,
and one more gate merges the outcomes before any is opened.
"""

import functools
import math
from collections.abc import Generator, Sequence
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from hushtorch.protocols import insertion, shuffle, tree
from hushtorch.protocols.dealing import Correlation, Derived, Mask
from hushtorch.protocols.holder import Holder, Opening, Rounds
from hushtorch.protocols.openings import OpenedOperand
from hushtorch.protocols.primitive import Primitive, product_bound
from hushtorch.protocols.registry import register
from hushtorch.protocols.shuffle import Holders, Permutation
from hushtorch.ring import bits
from hushtorch.ring.bits import WHOLE_WORD, Window
from hushtorch.ring.prg import KEY_SHAPE
from hushtorch.ring.words import Shape, wrap


class MaskSigns(Derived):
    """XOR-shares of a mask's bits at one place."""

    xor = True
    r: Mask
    place: int

    def compute(self) -> Tensor:
        return bits.bits_at(self.r.value, self.place)


def _sign_correlations(count: int, windows: Sequence[Window]) -> list[Correlation[Any]]:
    words, masks = bits.packed_size(count), [Mask((count,)) for _ in windows]
    needed: list[Correlation[Any]] = [*masks]
    for r, window in zip(masks, windows, strict=True):
        tables = tree.DigitTables((words, window.rows, bits.DIGITS), r, window)
        needed += tables, MaskSigns((words,), r, window.sign)
    return needed + tree.gate_correlations(words * len(windows))


def _signs(
    holder: Holder, values: Sequence[Tensor], windows: Sequence[Window]
) -> Generator[Opening, list[Tensor], tuple[Tensor, Tensor]]:
    """[windows, words]: XOR-shares of each value's sign, and of whether all below that is zero."""
    opened = yield Opening([*map(holder.masked, values)])
    pairs, signs = [], []
    for c, window in zip(opened, windows, strict=True):
        pairs.append(bits.look_up(c, holder.take(tree.DigitTables), holder.is_first, window))
        signs.append(holder.take(MaskSigns) ^ bits.bits_at(c, window.sign) * holder.is_first)
    borrows, is_zero = yield from tree.merge_pairs(holder, torch.cat(pairs))
    shape = len(windows), len(signs[0])
    return torch.stack(signs) ^ borrows.view(shape), is_zero.view(shape)


def _sign_words(count: int, windows: Sequence[Window]) -> list[int]:
    return [len(windows) * each for each in (count, *tree.tree_words(count))]


def _window(width: int) -> Window:
    """The narrowest that compares numbers of so many bits, with no sign."""
    digit = max(1, math.ceil(width / bits.DIGITS))
    return Window(digit, min(digit * bits.DIGITS, WHOLE_WORD.sign))


class _Sorting(Primitive, frozen=True):
    """Its first operands are keys, [lanes, count], and their rows, [lanes, count, width]."""

    citation = (
        "Hamada, Kikuchi, Ikarashi, Chida and Takahashi, Practically Efficient Multi-party Sorting "
        "Protocols from Comparison Sort Algorithms, ICISC 2012"
    )
    opens_outcomes = runs_on_cpu = True

    holders: Holders
    bits: Annotated[int, msgspec.Meta(ge=1, le=64)]

    def sizes(self, shapes: Sequence[Shape]) -> tuple[int, int, int]:
        """The lanes, count and width of all that it sorts."""
        keys, (lanes, count, width) = shapes
        if keys != (lanes, count) or not lanes * count:
            raise ValueError("a sort needs one key for each row, and at least one")
        return lanes, count, width

    def correlations(
        self, shapes: Sequence[Shape], operands: Sequence[OpenedOperand] = ()
    ) -> list[Correlation[Any]]:
        lanes, count, width = self.sizes(shapes)
        permutation, windows = Permutation(count, lanes), self._windows(count)
        shuffling = shuffle.permute_correlations(permutation, (lanes * count, 2 + width))
        needed = [permutation, *shuffling, *_sign_correlations(lanes * count, windows[:1])]
        for size in insertion.steps(count, lanes):
            needed += _sign_correlations(size, windows)
            needed += tree.level_correlations(bits.packed_size(size)) if windows[1:] else []
        return needed

    def words_opened(self, shapes: Sequence[Shape]) -> Sequence[float]:
        lanes, count, width = self.sizes(shapes)
        windows, table = self._windows(count), (lanes * count, 2 + width)
        words = [*KEY_SHAPE, *shuffle.permute_words(table, self.holders)]
        words += _sign_words(lanes * count, windows[:1])
        for size in insertion.steps(count, lanes):
            packed = bits.packed_size(size)
            merging = [packed * bits.FAN_IN * 2] if windows[1:] else []
            words += [*_sign_words(size, windows), *merging, packed]
        return words

    def sort(self, holder: Holder, keys: Tensor, rows: Tensor) -> Rounds:
        """Gives the sorted [key, position, *row], flat, and the three orders that led to that."""
        lanes, count = keys.shape
        table = _table(keys, torch.arange(count).expand(lanes, count) * holder.is_first, rows)
        joint = yield from shuffle.joint_order(holder, count, lanes)
        factor = holder.take(Permutation)
        table = yield from shuffle.permute(holder, factor, table.flatten(0, 1)[joint])
        windows = self._windows(count)
        operands = yield from self._reduced(holder, table[:, 0], table[:, 1], windows)
        is_less = functools.partial(_is_less, holder, operands, windows)
        order = yield from insertion.find_order(count, lanes, is_less)
        return [table[order], joint, factor, order]

    def as_read(self, keys: Tensor, count: int) -> Tensor:
        """The keys as a sort of so many reads them."""
        unread = 0 if self._windows(count)[1:] else 64 - self.bits
        return ((keys << unread) >> unread).contiguous()

    def _windows(self, count: int) -> list[Window]:
        """One for the key and its position together, or for a wide key one for each."""
        position = (count - 1).bit_length()
        is_wide = self.bits + position > WHOLE_WORD.sign
        return [WHOLE_WORD, _window(position)] if is_wide else [_window(self.bits + position)]

    def _reduced(
        self, holder: Holder, keys: Tensor, positions: Tensor, windows: Sequence[Window]
    ) -> insertion.Finding:
        """A row for each key, with a number that fits each window, and a wide key's top bit."""
        sign, is_wide = windows[0].sign, len(windows) > 1
        unsigned = keys + wrap(1 << (63 if is_wide else self.bits - 1)) * holder.is_first
        if not is_wide:
            unsigned = (unsigned << sign - self.bits) + positions
        packed, _ = yield from _signs(holder, [unsigned], windows[:1])
        top = bits.unpack(packed[0], keys.shape)
        reduced = unsigned + (top << sign)  # In the last place that is read, XOR is addition.
        return torch.stack([reduced, positions, top], 1) if is_wide else reduced[:, None]


def _table(keys: Tensor, positions: Tensor, rows: Tensor) -> Tensor:
    return torch.cat([keys[..., None], positions[..., None], rows], 2)


def _is_less(
    holder: Holder, operands: Tensor, windows: Sequence[Window], left: Tensor, right: Tensor
) -> insertion.Finding:
    others = operands.index_select(0, right)
    differences = operands.index_select(0, left).sub_(others).unbind(1)
    less, equal = yield from _signs(holder, differences[: len(windows)], windows)
    outcome = less[0]
    if windows[1:]:
        # The top bits decide if they differ. If not, the second pair cancels the first one's term.
        top, zero = bits.bits_at(others[:, 2], 0), torch.zeros_like(outcome)
        is_top_equal = bits.bits_at(differences[2], 0) ^ -int(holder.is_first)
        pairs = [top, is_top_equal, top ^ less[0], equal[0], less[1], zero, zero, zero]
        outcome = (yield from tree.merge_level(holder, torch.stack(pairs, 1)))[:, 0]
    (opened,) = yield Opening([outcome], xor=True)
    return bits.unpack(opened, left.shape)


@register
class Sort(_Sorting, frozen=True, tag="Sort"):
    """[lanes, count, 2 + width]: each key, its position and its row, in the keys' stable order."""

    def online(self, holder: Holder, inputs: Sequence[Tensor]) -> Rounds:
        keys, rows = inputs
        table, *_ = yield from self.sort(holder, keys, rows)
        return [table.view(*keys.shape, -1)]

    def clear(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        keys, rows = inputs
        order = self.as_read(keys, keys.shape[1]).argsort(stable=True)
        return [_table(keys.gather(1, order), order, _rows_at(rows, order))]

    def bound(self, bounds: Sequence[float], shapes: Sequence[Shape]) -> float:
        return max(*bounds, shapes[0][1])


@register
class PrefixSum(_Sorting, frozen=True, tag="PrefixSum"):
    """For each of a third operand's queries, the sum of the rows whose keys are at most that.

    It sorts the keys and the queries together, adds up along that order, and undoes the sort.
    """

    def terms(self, rows: Tensor) -> Tensor:
        return rows

    def sizes(self, shapes: Sequence[Shape]) -> tuple[int, int, int]:
        *sources, queries = shapes
        lanes, count, width = super().sizes(sources)
        if len(queries) != 2 or queries[0] != lanes:
            raise ValueError("each lane needs a vector of queries")
        return lanes, count + queries[1], width

    def correlations(
        self, shapes: Sequence[Shape], operands: Sequence[OpenedOperand] = ()
    ) -> list[Correlation[Any]]:
        lanes, count, width = self.sizes(shapes)
        permutation, *_ = needed = super().correlations(shapes)
        assert isinstance(permutation, Permutation)
        return needed + shuffle.permute_correlations(permutation, (lanes * count, width), True)

    def online(self, holder: Holder, inputs: Sequence[Tensor]) -> Rounds:
        keys, rows, queries = inputs
        terms = torch.constant_pad_nd(self.terms(rows), (0, 0, 0, queries.shape[1]))
        table, joint, factor, order = yield from self.sort(
            holder, torch.cat([keys, queries], 1), terms
        )
        sums = table[:, 2:].view(terms.shape).cumsum(1).flatten(0, 1)
        sums = yield from shuffle.permute(holder, factor, sums[shuffle.inverse(order)], undoes=True)
        return [sums[shuffle.inverse(joint).view(terms.shape[:2])[:, keys.shape[1] :]].contiguous()]

    def clear(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        keys, rows, queries = inputs
        count = keys.shape[1] + queries.shape[1]
        keys, order = self.as_read(keys, count).sort(stable=True)
        sums = torch.constant_pad_nd(_rows_at(self.terms(rows), order).cumsum(1), (0, 0, 1, 0))
        return [_rows_at(sums, torch.searchsorted(keys, self.as_read(queries, count), right=True))]

    def bound(self, bounds: Sequence[float], shapes: Sequence[Shape]) -> float:
        return product_bound(bounds[1], shapes[0][1])

    def words_opened(self, shapes: Sequence[Shape]) -> Sequence[float]:
        back = shuffle.permute_words(self.sizes(shapes), self.holders)
        return [*super().words_opened(shapes), *back]


@register
class FindRows(PrefixSum, frozen=True, tag="FindRows"):
    """For keys in order: the row of the last key that is at most each query, or else zeros."""

    def terms(self, rows: Tensor) -> Tensor:
        """Each row less the one before. They may wrap around, and then their sums wrap back."""
        return torch.cat([rows[:, :1], rows[:, 1:] - rows[:, :-1]], 1)

    def bound(self, bounds: Sequence[float], shapes: Sequence[Shape]) -> float:
        return bounds[1]


def _rows_at(rows: Tensor, positions: Tensor) -> Tensor:
    return rows.gather(1, positions[..., None].expand(-1, -1, rows.shape[2]))
