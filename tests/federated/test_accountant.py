"""The epsilon of client-level differential privacy, against oracles that share no code with it."""

import math

import dp_accounting as dp
import numpy as np
import pytest
from scipy import optimize, stats

from hushtorch import federated as fl
from hushtorch.federated.aggregation.privacy import Accountant


def epsilon(rate, noise, rounds, delta=1e-5):
    accountant = Accountant(fl.DifferentialPrivacy(noise_multiplier=noise, delta=delta), rate)
    accountant.rounds.update(rounds)
    return accountant.epsilon()


def solved(delta_at, delta):
    return optimize.brentq(lambda eps: delta_at(eps) - delta, 0, 600, xtol=1e-13)


def gaussian_delta(eps, noise):
    """Balle and Wang (2018), Theorem 8."""
    half, shift = 0.5 / noise, eps * noise
    return stats.norm.cdf(half - shift) - np.exp(eps + stats.norm.logcdf(-half - shift))


def sampled_delta(eps, rate, noise):
    """One round's hockey-stick divergence for removing a client, at any real epsilon."""
    ratio = 1 + np.expm1(eps) / rate
    inner = rate * gaussian_delta(np.log(np.maximum(ratio, 1e-300)), noise)
    return np.where(ratio > 0, inner, -np.expm1(eps))


@pytest.mark.parametrize("rate", [1, 1 - 1e-9])  # The second goes through the FFT.
@pytest.mark.parametrize(
    ("noise", "rounds", "delta"),
    [(1, 1, 1e-5), (2, 30, 1e-15), (50, 100_001, 1e-15), (1e4, 7, 1e-9), (0.3, 10, 1e-3)],
)
def test_with_every_client_it_is_the_analytic_gaussian_mechanism(rate, noise, rounds, delta):
    exact = solved(lambda eps: gaussian_delta(eps, noise / math.sqrt(rounds)), delta)
    assert 1 - 1e-8 < epsilon(rate, noise, {1: rounds}, delta) / exact < 1.005


@pytest.mark.parametrize(
    ("rate", "noise", "delta"),
    [(0.3, 1, 1e-5), (0.01, 0.7, 1e-15), (0.001, 1, 1e-10), (0.05, 30, 1e-7), (0.5, 0.2, 1e-5)],
)
def test_one_sampled_round_has_its_closed_form(rate, noise, delta):
    exact = solved(lambda eps: sampled_delta(eps, rate, noise), delta)
    assert 1 <= epsilon(rate, noise, {1: 1}, delta) / exact < 1.005


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "noise", "delta"), [(0.2, 1.5, 1e-5), (0.02, 2, 1e-13)])
def test_three_sampled_rounds_match_the_integrated_divergence(rate, noise, delta):
    """The first two rounds release 1 and 2 parts, and are integrated. The third has 1 again."""
    z, loss, mass = np.linspace(-11, 12, 1200), 0, 1
    for deviation, shape in (noise, (-1, 1)), (noise / math.sqrt(2), (1, -1)):
        absent = stats.norm.pdf(z)
        present = (1 - rate) * absent + rate * stats.norm.pdf(z - 1 / deviation)
        loss = loss + np.log(present / absent).reshape(shape)
        mass = mass * (present * (z[1] - z[0])).reshape(shape)
    exact = solved(lambda eps: (mass * sampled_delta(eps - loss, rate, noise)).sum(), delta)
    assert 1 <= epsilon(rate, noise, {0: 4, 1: 2, 2: 1}, delta) / exact < 1.005


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rate", "noise", "rounds"), [(0.1, 1, 100), (0.01, 1, 1025), (0.001, 0.8, 50_000)]
)
def test_long_runs_match_the_librarys_fine_grid_and_beat_renyi(rate, noise, rounds):
    event = dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise))
    fine = dp.pld.PLDAccountant(value_discretization_interval=rate / 50).compose(event, rounds)
    renyi = dp.rdp.RdpAccountant().compose(event, rounds)
    ours = epsilon(rate, noise, {1: rounds})
    assert ours == pytest.approx(fine.get_epsilon(1e-5), rel=0.005)
    assert ours < renyi.get_epsilon(1e-5)


def test_epsilon_never_falls_and_depends_on_the_rounds_alone():
    accountant, seen = Accountant(fl.DifferentialPrivacy(), 0.05), []
    assert accountant.epsilon() == epsilon(0.05, 1, {0: 3, 1: 0}) == 0
    for rounds in [*range(1, 40), *range(1010, 1040)]:
        accountant.rounds[1] = rounds
        seen.append(accountant.epsilon())
    assert seen == sorted(seen)
    assert seen[20] == epsilon(0.05, 1, {1: 21})
    assert epsilon(0.05, 1, {1: 5, 2: 3}) == epsilon(0.05, 1, {2: 3, 1: 5})


@pytest.mark.slow
@pytest.mark.parametrize("rate", [1e-7, 0.01, 1])
@pytest.mark.parametrize("noise", [0.001, 0.05, 1, 1e6])
def test_extremes_give_a_positive_finite_epsilon_that_grows(rate, noise):
    few, many = (epsilon(rate, noise, {1: rounds}, 1e-15) for rounds in (1, 100_000))
    assert 0 < few < many < math.inf
