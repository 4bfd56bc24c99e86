"""Permuting shared rows: what comes out, and who could know the order."""

import collections

import pytest
import torch
from scipy import stats
from support import ring_values
from test_privacy import FALSE_ALARM
from test_registry import run

from hushtorch import protocols as p
from hushtorch.protocols import shuffle
from hushtorch.ring.prg import PRG, new_key


@pytest.mark.parametrize("holders", [2, 3, 5])
def test_rows_take_the_order_that_the_dealer_chose_and_can_be_put_back(holders):
    order, rows = torch.randperm(50), ring_values(50, 3)

    class ThereAndBack(p.Primitive, frozen=True):
        def correlations(self, shapes, operands=()):
            chosen = shuffle.ChosenPermutation(50, order=order)
            there, back = (
                shuffle.permute_correlations(chosen, shapes[0], u) for u in (False, True)
            )
            return [chosen, *there, *back]

        def online(self, holder, inputs):
            factor = holder.take(shuffle.Permutation)
            assert not torch.equal(factor, order)
            there = yield from shuffle.permute(holder, factor, inputs[0])
            return [there, (yield from shuffle.permute(holder, factor, there, undoes=True))]

    (there, back), cost = run(ThereAndBack(), [rows], holders=holders)
    assert torch.equal(there, rows[order]) and torch.equal(back, rows)
    assert cost.rounds == 2 * holders and cost.dealer_bytes == 8 * 50 + 2 * rows.nbytes


def test_a_shuffle_is_uniform_even_to_a_dealer_that_knows_its_own_permutation(monkeypatch):
    key = new_key()
    monkeypatch.setattr("test_registry.new_key", lambda: key)
    rows = torch.arange(3)
    seen = collections.Counter(tuple(run(p.Shuffle(2), [rows])[0][0].tolist()) for _ in range(240))
    assert len(seen) == 6 and stats.chisquare([*seen.values()]).pvalue > FALSE_ALARM


def test_a_random_order_keeps_to_its_lanes():
    order = shuffle.random_order(PRG(new_key()), 100, lanes=3).view(3, 100)
    assert torch.equal(order.sort().values, torch.arange(300).view(3, 100))
    assert not torch.equal(order[0], order[1] - 100)
