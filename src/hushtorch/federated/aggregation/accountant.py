"""Epsilon of Poisson-sampled Gaussian rounds, quickly enough to report it after every round.

It is the PLD (privacy loss distribution) accountant of dp-accounting, with the pessimistic
"connect the dots" rounding. The library gives one round's privacy loss. Its composition takes a
quarter of a second, so the rounds are composed here, by one FFT of a cached distribution.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hushtorch.accounting import GaussianMechanism, epsilon_of, without_absl_warnings

_Array: TypeAlias = np.typing.NDArray[np.float64]
_Rounds: TypeAlias = tuple[tuple[float, int], ...]
"""Pairs of a noise multiplier and its number of rounds."""

_MOST_POINTS = 2**17
_LEAST_NOISE = 0.05
"""With less, one round's loss overflows `exp`, and epsilon is in the hundreds."""
_LEFT_OUT = 1e-11
"""The mass of one round beyond its grid, as a share of delta. It counts as an infinite loss."""
_ORDERS = 2.0 ** (np.arange(-57, 4) / 3)
"""The exponents that Chernoff bounds try, per step of the grid."""


class _Losses(NamedTuple):
    """One round's privacy loss, in steps of a grid."""

    points: np.typing.NDArray[np.int64]
    log_masses: _Array
    log_moments: _Array
    """[2, orders]: log E[exp(order * point)], and the same for -order."""


def epsilon_after(rounds: Mapping[float, int], rate: float, delta: float) -> float:
    """An upper bound on epsilon, never above Renyi's. `rounds` counts them by noise multiplier."""
    exact = tuple(sorted(rounds.items()))
    if not exact:
        return 0.0
    if rate == 1:
        tight = epsilon_of([GaussianMechanism(noise, 1, count) for noise, count in exact], delta)
    elif min(rounds) >= _LEAST_NOISE:
        tight = _by_pld(tuple((noise, _rounded_up(count)) for noise, count in exact), rate, delta)
    else:
        tight = math.inf
    return min(tight, _by_renyi(exact, rate, delta))


def _rounded_up(count: int) -> int:
    """To 10 significant bits, at most 0.2% more, so that most rounds of a long run are cached."""
    unit = 1 << max(count.bit_length() - 10, 0)
    return -(-count // unit) * unit


def _by_renyi(rounds: _Rounds, rate: float, delta: float) -> float:
    from dp_accounting.rdp import compute_epsilon

    each = [(_renyi_of_one(noise, rate), count) for noise, count in rounds]
    # Rounding can take a tiny divergence to 0 or below, which would read as an epsilon of 0.
    total = sum(count * np.maximum(one.rdp, 1e-13) for one, count in each)
    return float(compute_epsilon(each[0][0].orders, total, delta)[0])


@functools.lru_cache(maxsize=64)
def _renyi_of_one(noise: float, rate: float) -> Any:
    import dp_accounting as dp

    with without_absl_warnings():
        event = dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise))
        return dp.rdp.RdpAccountant().compose(event)


@functools.lru_cache(maxsize=64)
def _by_pld(rounds: _Rounds, rate: float, delta: float) -> float:
    return max(_one_way(rounds, rate, delta, way) for way in ("REMOVE", "ADD"))


def _one_way(rounds: _Rounds, rate: float, delta: float, way: str) -> float:
    """Epsilon for removing a client, or for adding one, on the finest grid that fits."""
    steps = [_finest_step(noise, rate, delta, way) for noise, _ in rounds]
    step, tail = max(min(steps), max(steps) / 4), delta * 1e-4
    while step < 100:
        each = [(_one_round(noise, rate, delta, way, step), count) for noise, count in rounds]
        rising, falling = sum((count * one.log_moments for one, count in each), np.zeros((2, 1)))
        # Half the order of the best Chernoff bound lifts the tail well above the FFT's rounding.
        tilt = max(int(np.argmin((rising - math.log(delta)) / _ORDERS)) - 3, 0)
        low = math.floor(np.max((math.log(tail) - falling) / _ORDERS))
        # Less than `tail` lies above the window, even once wrapping around has magnified it.
        reach = (rising - _ORDERS * low - math.log(tail))[tilt + 1 :]
        size = math.ceil(np.min(reach / (_ORDERS[tilt + 1 :] - _ORDERS[tilt]))) + 1
        if size <= _MOST_POINTS:
            spare = delta - tail - delta * _LEFT_OUT * sum(count for _, count in rounds)
            return _epsilon_at(spare, *_composed(each, low, size, tilt), low, step)
        step *= 2
    return math.inf


@functools.lru_cache(maxsize=64)
def _finest_step(noise: float, rate: float, delta: float, way: str) -> float:
    """A twelfth of the deviation of one round's loss, which adds about 0.1% to epsilon."""
    x, weights = np.polynomial.hermite_e.hermegauss(32)
    present, absent = (
        np.log1p(rate * np.expm1(x / noise + half / noise**2)) for half in (0.5, -0.5)
    )
    deviation = math.sqrt(rate * np.average(present - absent, weights=weights))
    bounds = _privacy_loss(noise, rate, delta, way).connect_dots_bounds()
    span = float(bounds.epsilon_upper - bounds.epsilon_lower)
    return max(min(deviation / 12, 0.05), span / _MOST_POINTS)


def _privacy_loss(noise: float, rate: float, delta: float, way: str) -> Any:
    from dp_accounting.pld.privacy_loss_mechanism import AdjacencyType, GaussianPrivacyLoss

    return GaussianPrivacyLoss(
        noise,
        log_mass_truncation_bound=math.log(delta * _LEFT_OUT),
        sampling_prob=rate,
        adjacency_type=AdjacencyType[way],
    )


@functools.lru_cache(maxsize=32)
def _one_round(noise: float, rate: float, delta: float, way: str, step: float) -> _Losses:
    """Splits the mass between two grid points so that delta is exact at both, and more between."""
    from scipy.special import logsumexp

    loss = _privacy_loss(noise, rate, delta, way)
    bounds, ends = loss.connect_dots_bounds(), loss.privacy_loss_tail()
    first = math.floor(bounds.epsilon_lower / step)
    points = np.arange(first, max(math.ceil(bounds.epsilon_upper / step), first + 1) + 1)
    # The loss falls as the mechanism's output rises.
    inner = map(loss.inverse_privacy_loss, (points[1:-1] * step).tolist())
    outputs = np.array([ends.upper_x_truncation, *inner, ends.lower_x_truncation])
    between = np.maximum(-np.diff(loss.mu_upper_cdf(outputs)), 0)
    on_neighbour = -np.diff(np.exp(loss.mu_lower_log_cdf(outputs)))
    raised = (between - np.exp(points[:-1] * step) * on_neighbour) / -math.expm1(-step)
    raised = raised.clip(0, between)
    masses = np.append(between - raised, 0) + np.append(0, raised)
    points, logs = points[masses > 0], np.log(masses[masses > 0])
    moments = [[logsumexp(logs + order * points) for order in side] for side in (_ORDERS, -_ORDERS)]
    return _Losses(points, logs, np.array(moments))


def _composed(
    each: list[tuple[_Losses, int]], low: int, size: int, tilt: int
) -> tuple[_Array, _Array]:
    """The masses of the rounds' total loss, from the point `low` up, and a margin for each point.

    The margin covers the floating-point error in the masses from that point up.
    The FFT works on masses times exp(order * point). What wraps around only adds mass.
    """
    from scipy import fft

    size, order = fft.next_fast_len(size, real=True), _ORDERS[tilt]
    spectrum, log_scale, rounds = np.ones(size // 2 + 1, complex), 0.0, 0
    for one, count in each:
        tilted = np.exp(one.log_masses + order * one.points - one.log_moments[0, tilt])
        spectrum *= fft.rfft(np.bincount(one.points % size, tilted, size)) ** count
        log_scale, rounds = log_scale + count * one.log_moments[0, tilt], rounds + count
    tilted = np.roll(fft.irfft(spectrum, size), -low)
    scales = np.exp((log_scale - order * np.arange(low, low + size)).clip(-300, 300))
    # The L2 norm of the error grows with the power. Cauchy-Schwarz turns it into a bound on a sum.
    error = 1e-15 * (rounds + 20) * math.sqrt(np.square(tilted).sum())
    return (tilted * scales).clip(0, 1), error * np.sqrt(np.square(scales)[::-1].cumsum()[::-1])


def _epsilon_at(delta: float, masses: _Array, margins: _Array, low: int, step: float) -> float:
    """Solves E[max(0, 1 - exp(epsilon - loss))] = delta."""
    from scipy.signal import lfilter

    if delta <= 0:
        return math.inf
    # From the top point down, by a recurrence that neither overflows nor cancels.
    deltas = lfilter([0, -math.expm1(-step)], [1, -math.exp(-step)], masses[::-1].cumsum())
    deltas += margins[::-1]
    below = int(np.searchsorted(deltas, delta, side="right"))
    if not below:
        return math.inf
    if below == len(deltas):
        return max(low * step, 0.0)
    # Between two points, delta is linear in exp(epsilon).
    share = (deltas[below] - delta) / (deltas[below] - deltas[below - 1])
    point = low + len(deltas) - 1 - below
    return max(point * step + math.log1p(share * math.expm1(step)), 0.0)
