"""The cost of Gaussian noise in differential privacy, by dp-accounting's PLD accountant.

Two data sets are neighbours if one has a blank in place of a row of the other. That has the
sensitivity of adding or removing a row, and lets the number of rows be public.
"""

import collections
import contextlib
import functools
import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from hushtorch.errors import UsageError
from hushtorch.extras import require_extra
from hushtorch.ranges import require_between

MOST_EPSILON, LEAST_DELTA = 100, 1e-12
_LEAST_NOISE, _MOST_NOISE = 0.01, 1e7


@dataclass(frozen=True)
class Privacy:
    """Differential privacy for one row: how much one analysis may tell about it.

    Args:
        epsilon: What the analysis costs, in all. Less means more noise.
        delta: The chance that it tells more. It should be well under 1 / rows.
        clip: For `fit`, the largest L2 norm of one row's gradient.

    Raises:
        UsageError: A setting is out of range.
    """

    epsilon: float
    delta: float = 1e-5
    clip: float = 1.0

    def __post_init__(self) -> None:
        require_between("epsilon", self.epsilon, 0.001, MOST_EPSILON)
        require_between("delta", self.delta, LEAST_DELTA, 0.1)
        require_between("clip", self.clip, 0.001, 1000)


class GaussianMechanism(msgspec.Struct, frozen=True):
    """Sums with Gaussian noise, one for each step."""

    noise_multiplier: Annotated[float, Meta(ge=_LEAST_NOISE, le=_MOST_NOISE)]
    """The noise's deviation, over the most that one row can change the sum in the L2 norm."""
    sampling_rate: Annotated[float, Meta(gt=0, le=1)] = 1.0
    """Each row's chance to be in a step. It is 1 unless every party is blind to the sample."""
    steps: Annotated[int, Meta(ge=1, le=10**7)] = 1


def epsilon_of(mechanisms: Iterable[GaussianMechanism], delta: float) -> float:
    """An upper bound on what they cost together."""
    require_extra("privacy", "dp_accounting")
    steps: collections.Counter[tuple[float, float]] = collections.Counter()
    precision = 0.0  # Those with no sampling add up to one Gaussian, exactly.
    for each in mechanisms:
        if each.sampling_rate == 1:
            precision += each.steps / each.noise_multiplier**2
        else:
            steps[each.noise_multiplier, each.sampling_rate] += each.steps
    return _epsilon(precision, tuple(sorted(steps.items())), delta)


def calibrate(
    privacy: Privacy,
    sampling_rate: float = 1.0,
    steps: int = 1,
    beside: tuple[GaussianMechanism, ...] = (),
) -> GaussianMechanism:
    """The least noise, to within 0.2%, that costs at most `privacy`, with those `beside` it."""

    low, high = _LEAST_NOISE, _MOST_NOISE
    noise, tried = max(1, 5 * sampling_rate * steps**0.5 / privacy.epsilon), []
    while high > 1.002 * low:
        noise = min(max(noise, 1.001 * low), high / 1.001)
        cost = epsilon_of([GaussianMechanism(noise, sampling_rate, steps), *beside], privacy.delta)
        low, high = (low, noise) if cost <= privacy.epsilon else (noise, high)
        tried.append((math.log(noise), math.log(max(cost / privacy.epsilon, 1e-9))))
        # Each try takes a while. In logarithms the curve is nearly straight, so secants save most.
        (x0, y0), (x1, y1) = tried[-2:][0], tried[-1]
        slope = min((y1 - y0) / (x1 - x0), -0.1) if tried[1:] else -1.5
        noise = math.exp(x1 - min(max(y1 / slope, -2), 2))
        if tried[8:] or not low / 1.001 < noise < high * 1.001:
            noise = (low * high) ** 0.5
    if high == _MOST_NOISE:
        raise UsageError(f"no noise keeps {steps:,} steps within {privacy}. Raise epsilon.")
    return GaussianMechanism(high, sampling_rate, steps)


@functools.lru_cache(maxsize=256)
def _epsilon(
    precision: float, sampled: tuple[tuple[tuple[float, float], int], ...], delta: float
) -> float:
    import dp_accounting as dp

    if not sampled:
        with np.errstate(divide="ignore"):  # Its search takes the logarithm of a delta of 0.
            return float(dp.get_epsilon_gaussian(precision**-0.5, delta)) if precision else 0.0
    events: list[Any] = [dp.GaussianDpEvent(precision**-0.5)] if precision else []
    for (noise, rate), steps in sampled:
        step = dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise))
        events.append(dp.SelfComposedDpEvent(step, steps))
    whole = dp.ComposedDpEvent(events)
    with without_absl_warnings():
        renyi = float(dp.rdp.RdpAccountant().compose(whole).get_epsilon(delta))
        if not 0 < renyi < 2 * MOST_EPSILON:  # Past that, the PLD would fill the memory.
            return renyi
        # Any grid gives an upper bound. This one is within about 0.1% of the finest.
        accountant = dp.pld.PLDAccountant(value_discretization_interval=max(renyi, 0.1) * 1e-4)
        return min(renyi, float(accountant.compose(whole).get_epsilon(delta)))


@contextlib.contextmanager
def without_absl_warnings() -> Iterator[None]:
    """dp-accounting logs each Renyi order that it leaves out. The others still bound epsilon."""
    absl, root, handler = logging.getLogger("absl"), logging.getLogger(), logging.NullHandler()
    was_disabled, absl.disabled = absl.disabled, True
    root.addHandler(handler)  # absl configures the user's root logger if that has no handler.
    try:
        yield
    finally:
        root.removeHandler(handler)
        absl.disabled = was_disabled
