"""Poisson samples of rows that no party knows, at the cost of a batch of a fixed size.

A Poisson sample is a uniform subset whose size is binomial. So each step shuffles the rows in
secret, takes the first few, and counts only as many of those as a secret binomial draw says. The
batch has room for every size but those that a whole run reaches with a chance under 2^-60.
"""

import decimal
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from hushtorch.accounting import GaussianMechanism
from hushtorch.tensors.functions import noise
from hushtorch.tensors.values import checks, logic, primitives
from hushtorch.tensors.values.arithmetic import add
from hushtorch.tensors.values.value import EXACT, Value
from hushtorch.training.private.sums import tensor_of, value_of

_WORD, _TAIL_BITS = 60, 60
_SORT_COST = 100
"""Of sorting one row, in words that are shuffled."""


def size_tails(rows: int, mechanism: GaussianMechanism) -> list[int]:
    """For each place j in the batch, 2^120 times the chance that a sample has more than j rows.

    It uses decimals, so that an owner's replay gets the same digits on any machine.
    """
    with decimal.localcontext(decimal.Context(prec=60, Emin=decimal.MIN_EMIN)):
        rate, tails = decimal.Decimal(mechanism.sampling_rate), list[int]()
        chance = (1 - rate) ** rows
        tail = 1 - chance
        while len(tails) < rows and tail * mechanism.steps * 2**_TAIL_BITS > 1:
            tails.append(int(tail * 2 ** (2 * _WORD)))
            chance *= rate / (1 - rate) * (rows + 1 - len(tails)) / len(tails)
            tail -= chance
    return tails


class PoissonSampler:
    def __init__(self, tensors: Sequence[Tensor], mechanism: GaussianMechanism) -> None:
        """The tensors have a row for each sample. The first is a bit: whether it counts."""
        self._tensors, self._values = tensors, [*map(value_of, tensors)]
        rows = len(tensors[0])
        self._tails = size_tails(rows, mechanism) if mechanism.sampling_rate < 1 else None
        self._widths = [math.prod(each.shape[1:]) for each in tensors]
        pairs = zip(self._values, self._widths, strict=True)
        columns = [primitives.reshape(each, (rows, n)).read_as(EXACT) for each, n in pairs]
        self._words = primitives.concatenate(columns, 1)

    def batches(self, count: int) -> Iterator[Sequence[Tensor]]:
        """The tensors' rows for each step. The first is 0 in the places past the sample's end."""
        if self._tails is None:
            yield from [self._tensors] * count
            return
        subsets = self._subsets(count, len(self._tails))
        for words, places in zip(subsets, self._places(count, self._tails), strict=True):
            batch = []
            for value, width in zip(self._values, self._widths, strict=True):
                own, words = primitives.compact(words[:, :width]), words[:, width:]
                own = checks.bounded(own.read_as(value.format, value.dtype), value.bound)
                batch.append(primitives.reshape(own, (len(self._tails), *value.shape[1:])))
            batch[0] = logic.as_bit(primitives.select(places, batch[0]))
            yield [tensor_of(v, t.dtype) for v, t in zip(batch, self._tensors, strict=True)]

    def _subsets(self, count: int, size: int) -> Iterator[Value]:
        """For many steps or wide rows, it shuffles their numbers, and fetches all in one sort."""
        rows, width = self._words.shape
        if (rows + count * size) * (_SORT_COST + 3 * width) > count * rows * (width - 1):
            yield from (primitives.shuffle(self._words)[:size] for _ in range(count))
            return
        numbers = primitives.store(self._words.backend, torch.arange(rows), EXACT, is_public=True)
        # This gives them the rows' owners. Otherwise the script could reveal the sample unasked.
        numbers = checks.with_alarm_of(numbers, self._words[:, 0])
        chosen = [
            primitives.compact(primitives.shuffle(numbers[:, None])[:size]) for _ in range(count)
        ]
        queries = primitives.concatenate(chosen, 0)[None, :, 0]
        found = primitives.find_rows(
            numbers[None], self._words[None], queries, rows.bit_length() + 1
        )
        yield from (found[0, step * size : (step + 1) * size] for step in range(count))

    def _places(self, count: int, tails: Sequence[int]) -> list[Value]:
        """For each step, whether a uniform number of two words is under each tail."""
        high, low = torch.tensor([divmod(each, 1 << _WORD) for each in tails]).T.contiguous()
        drawn = noise.uniform(self._words, (2, count, 1), _WORD).read_as(EXACT)
        is_in = logic.less(drawn[0], add(logic.less(drawn[1], low), high))
        return [is_in[step] for step in range(count)]
