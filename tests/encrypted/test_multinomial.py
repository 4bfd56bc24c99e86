"""Secret draws of a category. They cannot be seeded, so a chi-square test may fail by chance."""

import itertools

import pytest
import torch
from scipy import stats
from support import plain, sharer

import hushtorch as sy

FALSE_ALARM = 1e-11
WEIGHTS = torch.tensor([0, 5, 0, 0, 1, 3, 2, 0], dtype=torch.float64)


def require_distribution(drawn, weights):
    counts = drawn.flatten().bincount(minlength=len(weights)).double()
    assert len(counts) == len(weights) and not counts[weights == 0].any()
    expected = weights[weights > 0] / weights.sum() * counts.sum()
    assert stats.chisquare(counts[weights > 0], expected).pvalue > FALSE_ALARM


def spread_out(length):
    """The weights among zeros, with one at each end and two side by side."""
    weights = torch.zeros(length, dtype=torch.float64)
    weights[[0, length // 2, length // 2 + 1, -1]] = WEIGHTS[WEIGHTS > 0]
    return weights


@pytest.mark.parametrize("unit", [2**-20, 1, 3e11])
def test_chances_follow_weights_in_any_unit(hide, unit):
    drawn = hide(WEIGHTS * unit).multinomial(3000, replacement=True)
    assert (drawn.shape, drawn.dtype) == ((3000,), torch.int64)
    require_distribution(plain(drawn), WEIGHTS)


@pytest.mark.parametrize(("length", "count"), [(5, 500), (3001, 800), (3001, 4000)])
def test_a_row_of_any_length(share, length, count):
    weights = spread_out(length)
    require_distribution(plain(share(weights).multinomial(count, True)), weights)


def test_each_row_has_its_own_weights_and_its_own_draw(hide):
    rows = torch.stack([WEIGHTS, WEIGHTS.flip(0) * 1000]).repeat(1000, 1)
    drawn = plain(hide(rows).multinomial(1))
    assert drawn.shape == (2000, 1)
    require_distribution(drawn[::2], WEIGHTS)
    require_distribution(drawn[1::2], WEIGHTS.flip(0))


def test_without_replacement_each_draw_is_from_what_is_left(hide):
    drawn = plain(hide(WEIGHTS.expand(3000, -1)).multinomial(2))
    chances = torch.zeros(8, 8, dtype=torch.float64)
    for first, second in itertools.permutations(range(8), 2):
        chances[first, second] = WEIGHTS[first] * WEIGHTS[second] / (WEIGHTS.sum() - WEIGHTS[first])
    require_distribution(drawn[:, 0] * 8 + drawn[:, 1], chances.flatten())


@pytest.mark.parametrize("length", [5, 9, 2500, 3001])
def test_without_replacement_it_can_draw_all_that_have_weight(hide, length):
    weights = spread_out(length)
    assert plain(hide(weights).multinomial(4)).sort()[0].equal(weights.nonzero()[:, 0])


def test_one_category_and_no_rows(hide):
    assert plain(hide(torch.tensor([7.0])).multinomial(3, True)).tolist() == [0, 0, 0]
    assert plain(hide(torch.tensor([7.0])).multinomial(1)).tolist() == [0]
    assert plain(hide(torch.ones(0, 3)).multinomial(2)).shape == (0, 2)


def test_a_softmax_gives_no_chance_to_what_was_masked(hide):
    logits = torch.randn(4, 3000) * 8
    is_masked = torch.rand(4, 3000) < 0.9
    chances = hide(logits).masked_fill(is_masked, -torch.inf).softmax(1)
    assert not plain(chances)[is_masked].any()
    assert not is_masked.gather(1, plain(chances.multinomial(100, True))).any()


def test_a_distribution_takes_chances_whose_sum_was_rounded(hide):
    chances = hide(torch.randn(20, 300)).softmax(1)
    assert plain(torch.distributions.Multinomial(7, chances).sample()).sum(1).tolist() == [7] * 20
    with pytest.raises(sy.RangeError, match="below zero"):
        torch.distributions.Categorical(hide(torch.tensor([3.0, -1]))).sample()


def test_out_takes_the_draw(share):
    weights, out = share(torch.tensor([0.0, 2])), share(torch.zeros(3).long())
    assert plain(torch.multinomial(weights, 3, True, out=out)).tolist() == [1, 1, 1]
    with pytest.raises(sy.UnsupportedError, match=r"the shape \[1\]"):
        torch.multinomial(weights, 1, out=out)


def test_no_seed_repeats_a_draw(share):
    x, draws = share(torch.ones(1000)), []
    for weights in x, x, torch.ones_like(x), torch.ones_like(x):
        before = torch.manual_seed(1).get_state()
        draws.append(tuple(plain(weights.multinomial(8, True)).tolist()))
        assert torch.equal(torch.get_rng_state(), before)
    assert len(set(draws)) == 4
    with pytest.warns(UserWarning, match="ignores its generator"):
        x.multinomial(1, generator=torch.Generator())


OUTSIDE = [
    ("below zero", [[1.0, 2], [9, -1e-6]], 1),
    ("all zero", [[1.0, 2], [0, 0]], 1),
    ("fewer above zero", [[1.0, 2, 3], [0, 4, 0]], 2),
]


@pytest.mark.parametrize(("problem", "weights", "count"), OUTSIDE)
def test_weights_outside_the_domain_raise_where_they_are_seen(hide, problem, weights, count):
    with pytest.raises(sy.RangeError, match=problem):
        hide(torch.tensor(weights)).multinomial(count)


def test_on_processes_they_set_the_alarm(cluster):
    ann, ben, _, dee = cluster
    for problem, weights, count in OUTSIDE:
        drawn = sy.share(torch.tensor(weights), ann, ben, crypto_provider=dee).multinomial(count)
        with pytest.warns(sy.RangeWarning, match=problem):
            drawn.get()
    too_heavy = sy.share(torch.full((5,), 4e12), ann, ben, crypto_provider=dee)
    with pytest.raises(sy.RangeError, match="overflow"):
        too_heavy.multinomial(1).get()


def test_mistakes_get_torchs_errors(share):
    with pytest.raises(RuntimeError, match="without replacement"):
        share(torch.ones(3)).multinomial(4)
    with pytest.raises(RuntimeError, match="1 or 2 dim"):
        share(torch.ones(2, 2, 2)).multinomial(1)


def test_a_draw_that_was_dealt_ahead_is_still_random(ann, ben, dee):
    weights = sy.share(WEIGHTS, ann, ben, crypto_provider=dee)
    sy.preprocess(lambda: weights.multinomial(2000, True))
    with sy.traffic() as sent:
        drawn = weights.multinomial(2000, True)
        sy.synchronize()
    assert sent.dealer_bytes == 0
    require_distribution(plain(drawn), WEIGHTS)


def test_the_cost_for_a_vocabulary():
    chances = sharer(2)(torch.randn(50_257)).softmax(0)
    with sy.traffic() as sent:
        chances.multinomial(1)
    assert sent.rounds <= 22 and sent.bytes < 2.2e6
