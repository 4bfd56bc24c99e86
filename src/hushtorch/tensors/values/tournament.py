"""The maximum along the first dimension, by a tournament tree: 4 rounds for each halving.

Neighbours are compared and the left one wins a tie, so the first maximum wins, as in torch.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hushtorch.tensors.values import checks, primitives
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.value import EXACT, Value


@dataclass
class Bracket:
    """The result of each comparison in the tree, by level."""

    candidates: int
    right_won: list[Value]

    @checks.proven()
    def route(self, value: Value) -> Value:
        """[candidates, ...]: the value where the winner is, zero elsewhere. A round a level."""
        shares = value[None]
        for right_won in reversed(self.right_won):
            matches = right_won.shape[0]
            paired, bye = shares[:matches], shares[matches:]
            right = multiply(right_won, paired)
            terms = [(1, paired), (-1, right)]
            left = primitives.combine(value.backend, terms, 0, right.shape, value.format)
            pairs = primitives.concatenate([left[:, None], right[:, None]], 1)
            shares = primitives.reshape(pairs, (2 * matches, *value.shape))
            if bye.shape[0]:
                shares = primitives.concatenate([shares, bye], 0)
        return checks.bounded(shares, value.bound) if self.right_won else shares

    def winner(self, best: Value, labels: Callable[[], Tensor]) -> Value:
        """The winner's label, out of [candidates, ...]. It is computed only if it is read."""
        backend, shape = best.backend, best.shape

        @checks.proven()
        def compute() -> object:
            one_hot = self.route(primitives.constant(backend, 1, EXACT, shape))
            label = primitives.total(multiply(one_hot, labels()), [0])
            return primitives.compact(label).buffer.handle

        label = Value.deferred(backend, compute, shape, EXACT, torch.int64)
        label.buffer.notes["bracket"] = self
        return label


def maximum(candidates: Value) -> tuple[Value, Bracket]:
    bracket = Bracket(candidates.shape[0], [])
    while (count := candidates.shape[0]) > 1:
        paired = count - count % 2
        winners, right_won = primitives.larger(candidates[:paired:2], candidates[1:paired:2])
        bracket.right_won.append(right_won)
        candidates = (
            primitives.concatenate([winners, candidates[paired:]], 0) if count % 2 else winners
        )
    return candidates[0], bracket
