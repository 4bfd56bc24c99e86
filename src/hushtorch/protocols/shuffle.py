"""Permuting shared rows: in an order that only the dealer knows, or in one that nobody knows.

Source  the permute-and-share of Chase, Ghosh and Poburinnaya (2020), in which one party permutes
        the other's masked share. They make its correlation by oblivious transfer, and ours is
        dealt. The rows pass along all the holders, so one correction serves every permutation.
Uses    a permutation for each holder, a mask for each message, and shares of the permuted masks.
Opens   to each holder in turn, the rows under masks of the other holders. Each mask is fresh and
        uniform. `Shuffle` first opens a random key to all holders.
Rounds  one for each holder. `Shuffle` takes one more.
Bytes   16 an element for each holder but one, in all. From the dealer 8, and 8 a row if it
        chooses the order.
Range   any ring element.

1. The others send the first holder their masked shares, and it adds them to its own.
2. Each holder in turn permutes what it has, masks it again, and sends it to the next.
3. The last keeps the permuted rows plus masks. The dealer, who can follow the masks, shares their
   negative.

The order is the product of the holders' permutations, so it is uniform to any group of holders but
all of them. The dealer knows it, and no command has it. To hide it from the dealer too, `Shuffle`
has all holders first permute their shares in one order that they draw together.
"""

import functools
import itertools
import math
from collections.abc import Generator, Sequence
from typing import Annotated, Any, TypeAlias

import msgspec
import numpy as np
import torch
from torch import Tensor

from hushtorch.protocols.dealing import Correlation, Dealer, DealerSource, Derived, merge_draws
from hushtorch.protocols.holder import Holder, Opening, Rounds
from hushtorch.protocols.openings import OpenedOperand
from hushtorch.protocols.primitive import Primitive
from hushtorch.protocols.registry import register
from hushtorch.ring.prg import KEY_SHAPE, PRG, new_key
from hushtorch.ring.words import Shape

Permuting: TypeAlias = Generator[Opening, list[Tensor], Tensor]
Holders: TypeAlias = Annotated[int, msgspec.Meta(ge=2, le=1024)]
"""How many there are, in a primitive whose cost depends on that."""


def random_order(prg: PRG, count: int, lanes: int = 1) -> Tensor:
    """[lanes * count]: a uniform permutation of each run of `count` positions."""
    while True:
        draws = prg.draw((lanes, count)).numpy()
        order = (draws.argsort() + count * np.arange(lanes)[:, None]).ravel()
        if np.diff(draws.take(order)).all():  # A tie would favour one order.
            return torch.from_numpy(order)


def inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order)))


class Permutation(Correlation[Tensor]):
    """A uniform permutation within each lane of `count` rows. A holder gets one factor of it."""

    count: int
    lanes: int = 1
    factors: Any = None
    """Each holder's, on the dealer alone."""

    def deal(self, dealer: Dealer) -> None:
        self.factors = [random_order(prg, self.count, self.lanes) for prg in dealer.prgs]

    def receive(self, source: DealerSource) -> Tensor:
        return random_order(source.prg, self.count, self.lanes)


class ChosenPermutation(Permutation):
    """One that the dealer chooses, for one lane. The last holder is sent its factor."""

    order: Any = None
    """On the dealer alone: row i of the result is row `order[i]` of the operand."""
    kept: int | None = None
    """The length of the order, if it leaves some rows out."""

    def deal(self, dealer: Dealer) -> None:
        drawn = [random_order(prg, self.count) for prg in dealer.prgs[:-1]]
        so_far = functools.reduce(lambda order, factor: order[factor], drawn)
        self.factors = [*drawn, inverse(so_far)[self.order]]
        dealer.send(len(drawn), self.factors[-1])

    def receive(self, source: DealerSource) -> Tensor:
        is_last = source.index == source.holders - 1
        return source.from_dealer((self.words_sent(),)) if is_last else super().receive(source)

    def words_sent(self) -> int:
        return self.count if self.kept is None else self.kept


class RelayMasks(Correlation[list[Tensor]]):
    """A mask for each message that a holder sends: two, but one for the first and the last."""

    shape: Shape
    permutation: Permutation
    undoes: bool
    gathers: bool = True
    """False if the first has the rows whole, so that the others send it nothing."""
    total: Any = None
    """On the dealer alone: what the masks add to the rows that the last holder keeps."""

    def deal(self, dealer: Dealer) -> None:
        prgs, factors = dealer.prgs, self.permutation.factors
        if self.undoes:
            prgs, factors = prgs[::-1], [*map(inverse, factors[::-1])]
        total = torch.zeros(self.shape, dtype=torch.int64)
        merge_draws(total, prgs[1:] if self.gathers else [], Tensor.add_)
        for prg, factor in zip(prgs[:-1], factors, strict=False):
            total = total.index_select(0, factor).add_(prg.draw(self.shape))
        self.total = total.index_select(0, factors[-1])

    def receive(self, source: DealerSource) -> list[Tensor]:
        if not self.gathers:
            return [source.mask(self.shape)] if source.index < source.holders - 1 else []
        is_at_an_end = source.index in (0, source.holders - 1)
        return [source.mask(self.shape) for _ in range(2 - is_at_an_end)]


class RelayCorrection(Derived):
    masks: RelayMasks

    def compute(self) -> Tensor:
        total: Tensor = self.masks.total
        return total.neg_()


def permute_correlations(
    permutation: Permutation, shape: Shape, undoes: bool = False
) -> list[Correlation[Any]]:
    """What `permute` consumes. The permutation comes before them, and may serve many times."""
    masks = RelayMasks(shape, permutation, undoes)
    return [masks, RelayCorrection(shape, masks)]


def permute(holder: Holder, factor: Tensor, rows: Tensor, undoes: bool = False) -> Permuting:
    """Shares of `rows[order]`, from this holder's factor of the order. Or else the reverse."""
    turns = range(holder.holders)[:: -1 if undoes else 1]
    first, masks = turns[0], holder.take(RelayMasks)
    factor = inverse(factor) if undoes else factor
    if holder.index != first:
        rows = masks.pop(0).add_(rows)
    (rows,) = yield Opening([rows], links=[(each, first) for each in turns[1:]])
    for sender, recipient in itertools.pairwise(turns):
        if holder.index == sender:
            rows = masks.pop().add_(rows.index_select(0, factor))
        elif holder.index == recipient:
            rows = torch.zeros_like(rows)
        (rows,) = yield Opening([rows], links=[(sender, recipient)])
    correction = holder.take(RelayCorrection)
    is_last = holder.index == turns[-1]
    return correction.add_(rows.index_select(0, factor)) if is_last else correction


def permute_words(shape: Shape, holders: int) -> list[float]:
    """What `permute` opens in each round."""
    gathered = math.prod(shape) / holders
    return [gathered, *[gathered / (holders - 1)] * (holders - 1)]


def joint_order(holder: Holder, count: int, lanes: int = 1) -> Permuting:
    """A `random_order` that all holders know, and neither the dealer nor the coordinator."""
    (key,) = yield Opening([new_key()])
    return random_order(PRG(key), count, lanes)


@register
class Shuffle(Primitive, frozen=True, tag="Shuffle"):
    """The rows of its operand, in a uniform order that no party knows."""

    citation = "Chase, Ghosh and Poburinnaya, Secret-Shared Shuffle, ASIACRYPT 2020"
    runs_on_cpu = True

    holders: Holders

    def correlations(
        self, shapes: Sequence[Shape], operands: Sequence[OpenedOperand] = ()
    ) -> list[Correlation[Any]]:
        (shape,) = shapes
        permutation = Permutation(shape[0])
        return [permutation, *permute_correlations(permutation, shape)]

    def online(self, holder: Holder, inputs: Sequence[Tensor]) -> Rounds:
        (rows,) = inputs
        order = yield from joint_order(holder, len(rows))
        return [(yield from permute(holder, holder.take(Permutation), rows.index_select(0, order)))]

    def clear(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        (rows,) = inputs
        return [rows[random_order(PRG(new_key()), len(rows))].contiguous()]

    def bound(self, bounds: Sequence[float], shapes: Sequence[Shape]) -> float:
        return bounds[0]

    def words_opened(self, shapes: Sequence[Shape]) -> Sequence[float]:
        return [*KEY_SHAPE, *permute_words(shapes[0], self.holders)]
