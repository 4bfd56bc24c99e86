"""The distributions of secret draws, and what a party could know of them."""

import decimal
import itertools
import math
from decimal import Decimal

import msgspec
import numpy as np
import pytest
import torch
from scipy import stats
from support import sharer
from test_registry import run

import hushtorch as sy
from hushtorch import protocols as p
from hushtorch.protocols import draws, gaussian
from hushtorch.ring.gaussian import CELLS, CENTRE, terms
from hushtorch.ring.prg import new_key
from hushtorch.tensors.functions import noise

FALSE_ALARM = 1e-9
COUNT = 40_000
SIGMAS = [256, 300.5, 2**13, 1e7 / 3, 2**40]
DRAWS = [p.Uniform((COUNT,), 20), p.Bernoulli((COUNT,), 2**62), p.DiscreteGaussian((COUNT,), 1e6)]
NOTHING = [torch.zeros(0, dtype=torch.int64)]


@pytest.fixture(params=["two", "three", "fss", "fixed"])
def like(request):
    encode = {"two": sharer(2), "three": sharer(3), "fss": sharer(2, "fss")}
    return encode.get(request.param, sy.fix_precision)(torch.ones(3))._read()


def is_even(values, bins):
    return stats.chisquare(np.bincount(values.long(), minlength=bins)).pvalue > FALSE_ALARM


def is_normal(values, sigma):
    """By its shape, its variance, its kurtosis and its tails."""
    z = values.double().numpy() / sigma
    variance = stats.chi2.cdf((z * z).sum(), len(z))
    tails = stats.binomtest(int((abs(z) > 3).sum()), len(z), 2 * stats.norm.sf(3))
    others = stats.kstest(z, "norm"), stats.kurtosistest(z), tails
    return min(variance, 1 - variance, *(each.pvalue for each in others)) > FALSE_ALARM


def correlation(a, b):
    return abs(np.corrcoef(a.double(), b.double())[0, 1])


BY_CHANCE = 6.5 / math.sqrt(COUNT)


def weights_of(term):
    """Each cell's chance, times 2^71."""
    weights = term.thresholds.tolist()
    for threshold, alias in zip(term.thresholds.tolist(), term.aliases.tolist(), strict=True):
        weights[alias] += 2**63 - threshold
    return weights


def distance_from_gaussian(chances, variance):
    density = {z: (-(Decimal(z) ** 2) / (2 * variance)).exp() for z in chances}
    pi = Decimal("3.14159265358979323846264338327950288")
    true = {z: each / (2 * pi * variance).sqrt() for z, each in density.items()}
    return (sum(abs(true[z] - chances[z]) for z in chances) + abs(1 - sum(true.values()))) / 2


@pytest.mark.parametrize("sigma", [256, 300.5, 2000])
def test_the_tables_add_up_to_the_gaussian_exactly(sigma):
    counts, parts = np.array([1], object), terms(sigma)
    for term in parts[::-1]:
        wider = np.zeros(len(counts) + (CELLS - 1) * term.factor, object)
        for cell, weight in enumerate(weights_of(term)):
            wider[cell * term.factor :][: len(counts)] += counts * weight
        counts = wider
    lowest = -CENTRE * sum(term.factor for term in parts)
    with decimal.localcontext(prec=36):
        chances = {z: Decimal(n) / 2 ** (71 * len(parts)) for z, n in enumerate(counts, lowest)}
        variance = Decimal(sigma) ** 2 + Decimal("2.56")
        assert distance_from_gaussian(chances, variance) < len(parts) * 2**-63.8
    assert all(chances[z] for z in range(-9 * int(sigma), 9 * int(sigma)))


@pytest.mark.parametrize("sigma", [*(2 ** (8 + i * 1.28) for i in range(25)), 2.0**40])
def test_every_sigma_meets_the_conditions_of_the_bound(sigma):
    parts = terms(sigma)
    assert len(parts) <= 13
    variances = []
    for term in parts:
        weights = weights_of(term)
        variances.append(sum(w * (x - CENTRE) ** 2 for x, w in enumerate(weights)) / 2**71)
        assert sum(weights) == 2**71 and variances[-1] <= 13.5**2 + 1e-9
    scaled = [each * term.factor**2 for each, term in zip(variances, parts, strict=True)]
    assert sum(scaled) == pytest.approx(sigma**2 + 2.56, rel=1e-13)
    for place, term in enumerate(parts[:-1]):
        assert variances[place] >= 6.5**2
        assert sum(scaled[place + 1 :]) == pytest.approx((1.6 * term.factor) ** 2, rel=1e-13)
    assert 1.0068 < math.sqrt(sum(scaled) + sum(scaled[1:])) / sigma < 1.008
    assert p.DiscreteGaussian((), sigma).bound([], []) < 14 * sigma


@pytest.mark.parametrize("sigma", SIGMAS)
def test_gaussian_noise_has_its_shape_and_even_low_bits(like, sigma):
    value = noise.gaussian(like, (COUNT,), sigma)
    z = value.peek().long()
    assert value.scale == 0 and is_normal(z, sigma * 1.007)
    for shift in range(0, int(math.log2(sigma)) - 5, 6):
        assert is_even(z >> shift & 63, 64)
    factor = terms(sigma)[0].factor
    assert is_even(z % factor, factor) if factor < 1000 else is_even(z % factor * 16 // factor, 16)
    assert max(correlation(z[lag:], z[:-lag]) for lag in (1, 64)) < BY_CHANCE


def test_each_cell_is_drawn_with_its_chance_on_shares():
    """So narrow a Gaussian is one term, and each of its values can be counted."""
    (z,), _ = run(p.DiscreteGaussian((400_000,), 13.0), NOTHING)
    counts = np.bincount(z.clamp(-45, 45) + 45)
    density = np.exp(-(np.arange(-200, 201) ** 2) / (2 * (169 + 2.56)))
    expected = np.bincount(np.arange(-200, 201).clip(-45, 45) + 45, density / density.sum())
    assert stats.chisquare(counts, expected * len(z)).pvalue > FALSE_ALARM


@pytest.mark.parametrize("bits", [1, 20, 53])
def test_each_bit_of_a_uniform_draw_is_fair(like, bits):
    u = noise.uniform(like, (100, 100), bits).peek().flatten()
    assert 0 <= u.min() <= u.max() < 1
    width, whole = min(bits, 4), (u * 2**bits).long()
    assert all(is_even(whole >> i & 2**width - 1, 2**width) for i in range(bits - width + 1))


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-2, 1), (5, 12), (0, 16)])
def test_integers_are_even_up_to_both_ends(like, low, high):
    drawn = noise.integers(like, (5000,), low, high).peek() - low
    assert drawn.unique().tolist() == [*range(high - low)]
    assert high - low == 1 or is_even(drawn, high - low)


@pytest.mark.parametrize("chance", [0, 1e-3, 1 / 3, 0.5, 0.999, 1])
def test_a_bit_has_its_chance(like, chance):
    bits = noise.bernoulli(like, (COUNT,), chance)
    assert bits.dtype is torch.bool
    assert stats.binomtest(int(bits.peek().sum()), COUNT, chance).pvalue > FALSE_ALARM


def test_a_coin_is_its_first_digit_that_is_not_skipped(monkeypatch):
    """No count could show a wrong digit far down."""
    chance, places = 0x5A5A_1234_F00F_C3A5, torch.arange(64)
    skipped = (-1 << places) ^ 1 << places  # Element j takes digit j.
    shares = iter([skipped[:, None], torch.zeros(64, 1, dtype=torch.int64)])
    monkeypatch.setattr(draws, "own_bits", lambda *shape: next(shares))
    (bits,), _ = run(p.Bernoulli((64,), chance), NOTHING)
    assert bits.tolist() == [*map(int, f"{chance:063b}0")]


def test_a_chance_is_rounded_down(like, monkeypatch):
    seen = []
    monkeypatch.setattr(noise, "_draw", lambda like, draw: seen.append(draw.chance) or like)
    noise.bernoulli(like, (), 1.75 * 2**-63)
    assert seen == [1]


@pytest.mark.parametrize("draw", DRAWS, ids=lambda draw: draw.tag())
def test_the_same_dealing_gives_another_draw(draw, monkeypatch):
    """So the dealer does not know it, and preprocessing cannot repeat it."""
    keys = [new_key() for _ in range(3)]  # Two with the dealer, and one between the holders.
    monkeypatch.setattr("test_registry.new_key", itertools.cycle(keys).__next__)
    (first,), (second,) = (run(draw, NOTHING)[0] for _ in range(2))
    assert correlation(first, second) < BY_CHANCE


@pytest.mark.parametrize("honest", range(3))
@pytest.mark.parametrize("draw", DRAWS[:2], ids=lambda draw: draw.tag())
def test_any_one_holders_bits_make_a_draw_random(draw, honest, monkeypatch):
    turns, own = itertools.cycle(range(3)), draws.own_bits
    monkeypatch.setattr(draws, "own_bits", lambda *shape: own(*shape) * (next(turns) == honest))
    (drawn,), _ = run(draw, NOTHING, holders=3)
    assert is_even(drawn & 1, 2)


def test_less_a_partys_own_terms_the_noise_is_still_the_whole_gaussian(monkeypatch):
    known, sample = [], gaussian._sample

    def recorded(*args):
        known.append(sample(*args))
        return known[-1].clone()

    monkeypatch.setattr(gaussian, "_sample", recorded)
    (z,), _ = run(p.DiscreteGaussian((COUNT,), 1e6), NOTHING)
    of_dealer, of_holder = known
    factor = terms(1e6)[0].factor
    assert not ((z - of_dealer - of_holder) % factor).any()
    for own in known:
        assert is_normal(z - own, 1e6) and is_even((z - own) % factor * 16 // factor, 16)
        assert correlation(z - own, own) < BY_CHANCE

    known.clear()
    run(p.DiscreteGaussian((100,), 1e6, shares_all=True), NOTHING)
    assert not any(each.any() for each in known)


def test_a_draw_has_no_alarm_of_its_operand(share, monkeypatch):
    monkeypatch.setattr("hushtorch.runtime.coordinator.group.Group.peek", lambda group, ref: None)
    x = share(torch.full((3,), 4e12))
    wrapped = x * x
    assert not noise.gaussian(wrapped._read(), (3,), 256).buffer.handle.causes
    assert torch.rand_like(wrapped).decrypt().max() < 1
    with pytest.raises(sy.RangeError):
        wrapped.decrypt()


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (65,)])
def test_any_shape(like, shape):
    for draw, argument in (noise.uniform, 9), (noise.bernoulli, 0.5), (noise.gaussian, 256):
        assert draw(like, shape, argument).peek().shape == shape


@pytest.mark.parametrize(
    ("draw", "arguments"),
    [
        (noise.uniform, [0, 63]),
        (noise.bernoulli, [-0.1, 1.1, math.nan]),
        (noise.gaussian, [255, 2.0**41, math.nan]),
    ],
)
def test_an_argument_out_of_range_is_refused(like, draw, arguments):
    for argument in arguments:
        with pytest.raises(sy.RangeError):
            draw(like, (1,), argument)


@pytest.mark.parametrize(
    "fields",
    [
        ["Gaussian", [1], math.nan],
        ["Gaussian", [1], 1e300],
        ["Gaussian", [-1], 300.0],
        ["Uniform", [1], 64],
        ["Bernoulli", [1], 2**63],
    ],
)
def test_a_worker_decodes_no_draw_that_is_out_of_range(fields):
    with pytest.raises(msgspec.ValidationError):
        msgspec.msgpack.decode(msgspec.msgpack.encode(fields), type=p.Operation)
