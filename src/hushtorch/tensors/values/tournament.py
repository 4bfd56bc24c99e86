"""The maximum along the first dimension, by knock-out: 4 rounds for each halving.

Neighbours meet and the left one wins a tie, so the first maximum wins, as in torch.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hushtorch.tensors.values import primitives
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.value import EXACT, Value


@dataclass
class Bracket:
    """Who won each match."""

    entrants: int
    right_won: list[Value]

    def spread(self, prize: Value) -> Value:
        """[entrants, ...]: the prize at the winner's place, and zero elsewhere. A round a level."""
        shares = prize[None]
        for right_won in reversed(self.right_won):
            matches = right_won.shape[0]
            played, bye = shares[:matches], shares[matches:]
            right = multiply(right_won, played)
            terms = [(1, played), (-1, right)]
            left = primitives.combine(prize.backend, terms, 0, right.shape, prize.format)
            pairs = primitives.concatenate([left[:, None], right[:, None]], 1)
            shares = primitives.reshape(pairs, (2 * matches, *prize.shape))
            if bye.shape[0]:
                shares = primitives.concatenate([shares, bye], 0)
        return shares

    def winner(self, best: Value, labels: Callable[[], Tensor]) -> Value:
        """The winner's label, out of [entrants, ...]. It is computed only if something reads it."""
        backend, shape = best.backend, best.shape

        def compute() -> object:
            one_hot = self.spread(primitives.constant(backend, 1, EXACT, shape))
            label = primitives.total(multiply(one_hot, labels()), [0])
            return primitives.compact(label).buffer.handle

        label = Value.deferred(backend, compute, shape, EXACT, torch.int64)
        label.buffer.notes["bracket"] = self
        return label


def play(entrants: Value) -> tuple[Value, Bracket]:
    bracket = Bracket(entrants.shape[0], [])
    while (count := entrants.shape[0]) > 1:
        paired = count - count % 2
        winners, right_won = primitives.larger(entrants[:paired:2], entrants[1:paired:2])
        bracket.right_won.append(right_won)
        entrants = primitives.concatenate([winners, entrants[paired:]], 0) if count % 2 else winners
    return entrants[0], bracket
