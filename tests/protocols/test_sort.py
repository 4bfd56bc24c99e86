"""The sort after a shuffle: its order for any keys, what it opens, and the chance that it fails."""

import collections

import numpy as np
import pytest
import torch
from scipy import special, stats
from support import ring_values, sharer
from test_privacy import (
    DEALER,
    FALSE_ALARM,
    are_distinguishable,
    has_reused_mask,
    looks_uniform,
    public_part,
    wiretap,
)
from test_registry import run

import hushtorch as sy
from hushtorch import protocols as p
from hushtorch.protocols import insertion, shuffle, sort

ENDS = torch.tensor([-(2**63), 2**63 - 1, -(2**62), 2**62, -1, 0, 1])


def no_rows(keys):
    return keys.new_zeros(*keys.shape, 0)


@pytest.mark.parametrize("holders", [2, 3])
@pytest.mark.parametrize("bits", [1, 6, 22, 38, 53, 54, 64])
def test_the_order_is_stable_for_any_keys_of_its_bits(bits, holders):
    keys = torch.cat([ENDS[torch.randint(7, (2, 350))], ring_values(2, 350)], 1) >> 64 - bits
    (table,), cost = run(primitive := p.Sort(holders, bits), [keys, no_rows(keys)])
    assert cost == pytest.approx(primitive.cost([(2, 700), (2, 700, 0)]), rel=1e-12)
    expected = keys.sort(stable=True)
    assert torch.equal(table, torch.stack([*expected], 2))


@pytest.fixture
def outcomes(monkeypatch):
    """What each step of a sort opens of its comparisons."""
    seen, is_less = [], sort._is_less

    def noting(holder, *args):
        opened = yield from is_less(holder, *args)
        seen.extend([tuple(opened.tolist())] * holder.is_first)
        return opened

    monkeypatch.setattr(sort, "_is_less", noting)
    return seen


def are_those_of_a_uniform_order(outcomes):
    """For lanes of three keys, which take one step. A cycle would be a seventh or eighth kind."""
    (opened,) = outcomes
    counts = collections.Counter(zip(*[iter(opened)] * 3, strict=True))
    return len(counts) == 6 and stats.chisquare([*counts.values()]).pvalue > FALSE_ALARM


@pytest.mark.parametrize("bits", [2, 14, 61, 64])
@pytest.mark.parametrize(
    "keys",
    [(0, 0, 0), (1, 2, 3), (5, 5, -1), (0, 2**64 // 3, -(2**64) // 3), (0, 5461, 10922)],
    ids=["ties", "rising", "one tie", "round the ring", "round 14 bits"],
)
def test_the_opened_comparisons_are_those_of_a_uniform_order_for_any_keys(keys, bits, outcomes):
    lanes = torch.tensor(keys).expand(600, 3)
    run(p.Sort(2, bits), [lanes, no_rows(lanes)])
    assert are_those_of_a_uniform_order(outcomes)


def test_a_sort_with_no_shuffle_is_caught(outcomes, monkeypatch):
    monkeypatch.setattr(shuffle, "random_order", lambda prg, n, lanes: torch.arange(n * lanes))
    lanes = torch.arange(3).expand(600, 3)
    run(p.Sort(2, 64), [lanes, no_rows(lanes)])
    assert not are_those_of_a_uniform_order(outcomes)


def tapped(secret, holders):
    x, index = map(sharer(holders), (secret, secret.long()))
    with wiretap() as tap, pytest.MonkeyPatch.context() as patch:
        patch.setattr("hushtorch.runtime.coordinator.group.Group.peek", lambda group, ref: None)
        x.sort(), x[index], x.index_add(0, index, x)
    return tap


@pytest.mark.slow
@pytest.mark.parametrize("holders", [2, 3])
def test_all_else_that_a_holder_sees_is_uniform(holders, monkeypatch):
    """The outcomes are left out. The test above covers them, and their bits are correlated."""
    unpack, left_out = sort.bits.unpack, set()

    def noting(packed, shape):
        left_out.add((len(packed),))
        return unpack(packed, shape)

    monkeypatch.setattr(sort.bits, "unpack", noting)
    ties, falling = tapped(torch.zeros(270), holders), tapped(torch.arange(270.0).flip(0), holders)
    assert {p.Sort, p.FindRows, p.PrefixSum} <= {type(c.primitive) for c in ties.commands[DEALER]}
    assert ties.received[DEALER] == ties.received["me"] == []
    for holder in (f"holder{i}" for i in range(holders)):
        assert public_part(ties.commands[holder]) == public_part(falling.commands[holder])
        views = [tap.view(holder) for tap in (ties, falling)]
        assert [x.shape for x in views[0]] == [x.shape for x in views[1]]
        large = [[x for x in view if x.shape not in left_out and x.numel() > 200] for view in views]
        assert not are_distinguishable(*large) and looks_uniform(large[0])
    ties.opened = [each for each in ties.opened if each[0].shape not in left_out]
    assert not has_reused_mask(ties)


def log_chance_of_more_pairs(stage):
    """Chernoff's bound, which holds as the gaps' sizes are negatively associated."""
    sizes = np.arange(stage.inserted + 1)
    logs = stats.betabinom.logpmf(sizes, stage.inserted, 1, stage.gaps - 1)
    gaps, pairs = stage.lanes * stage.gaps, sizes * (sizes - 1) / 2
    tails = np.logaddexp.accumulate(logs[::-1])[::-1] + np.log(gaps)
    likely = tails > np.log(2.0**-41)  # Any fuller gap counts as a failure.
    rates = np.geomspace(1e-3, 1e3, 200)[:, None] / pairs[likely][-1]
    moments = special.logsumexp(logs[likely] + rates * pairs[likely], 1)
    chernoff = (gaps * moments - rates[:, 0] * stage.most_pairs).min()
    return np.logaddexp(chernoff, np.log(2.0**-41))


@pytest.mark.parametrize("lanes", [1, 7, 3000])
def test_a_stage_has_too_many_pairs_with_a_chance_below_two_to_the_minus_forty(lanes):
    counts = [3, 40, 257, 300, 1000, 1024, 5000, 20_000, 100_000, 1_000_000 // lanes]
    stages = {stage for count in counts for stage in insertion.stages(count, lanes)}
    padded = [s for s in stages if s.most_pairs < s.lanes * s.inserted * (s.inserted - 1) // 2]
    assert len(padded) > 5
    assert max(map(log_chance_of_more_pairs, padded)) < np.log(2.0**-40)


def test_an_unlucky_shuffle_is_an_error_and_never_a_wrong_order(share, monkeypatch):
    monkeypatch.setattr(shuffle, "random_order", lambda prg, n, lanes: torch.arange(n * lanes))
    with pytest.raises(sy.WorkerError, match="run it again"):
        share(torch.arange(2000)).sort().values.get()
