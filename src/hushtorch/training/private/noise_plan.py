"""How a run's epsilon is shared out among the gradients, the scaling, the classes and the test."""

import math
from collections.abc import Sequence

import msgspec

from hushtorch.accounting import GaussianMechanism, Privacy, calibrate
from hushtorch.errors import UsageError
from hushtorch.training.private.scales import Range, sums_needed
from hushtorch.training.private.sums import MOST_NOISE

MOST_STEPS = 200_000
_LEAST_ROWS_PER_NOISE = 8
"""With fewer, a search for a column's size would often go astray."""


class NoisePlan(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Every noisy sum that a run may take. An owner decodes it from a script that may lie."""

    clip: float
    gradients: GaussianMechanism
    scaling: GaussianMechanism | None = None
    """None if nothing is scaled, or if the schema's ranges must do."""
    classes: GaussianMechanism | None = None
    test: GaussianMechanism | None = None

    def __post_init__(self) -> None:
        Privacy(1, clip=self.clip)
        if any(each.sampling_rate < 1 for each in self.mechanisms[1:]):
            raise UsageError("only the gradients are sampled")
        if not self.gradients.noise_multiplier <= MOST_NOISE:
            raise UsageError(
                "at this epsilon, the noise would drown the gradients. Raise epsilon, or lower "
                "epochs or batch_size."
            )
        require_few_steps(
            max(self.gradients.steps, round(min(1 / self.gradients.sampling_rate, 1e9)))
        )

    @property
    def mechanisms(self) -> list[GaussianMechanism]:
        return [*filter(None, [self.gradients, self.scaling, self.classes, self.test])]


def require_few_steps(steps: int) -> None:
    if steps > MOST_STEPS:
        raise UsageError(
            f"with privacy, a run has at most {MOST_STEPS:,} steps, and this has {steps:,}. Raise "
            "batch_size, or lower epochs."
        )


def plan_noise(
    privacy: Privacy,
    rows: int,
    batch_size: int,
    epochs: int,
    ranges: Sequence[Range],
    is_balanced: bool,
    test_rows: int,
) -> NoisePlan:
    """`ranges` has one for each column to scale. The gradients get what the others leave."""
    steps = -(-rows // batch_size)
    require_few_steps(steps * epochs)
    whole = calibrate(privacy).noise_multiplier

    def share(sums: int, noise: float, least: float, most: float) -> float:
        """The part of the whole, in 1 / noise^2, that gives so many sums this noise."""
        return min(max(sums * (whole / noise) ** 2, least), most)

    def mechanism(sums: int, part: float) -> GaussianMechanism:
        return GaussianMechanism(whole * math.sqrt(sums / part), 1.0, sums)

    scaling = classes = test = None
    if ranges:
        sums, spread = sums_needed(ranges), rows / math.sqrt(len(ranges))
        part = max(share(sums, spread / 400, 0.02, 0.1), share(sums, spread / 50, 0.02, 0.3))
        scaling = mechanism(sums, part)
        if (shortfall := _LEAST_ROWS_PER_NOISE * scaling.noise_multiplier / spread) > 1:
            if None in ranges:
                raise UsageError(
                    f"at epsilon {privacy.epsilon:g}, finding the scales of {len(ranges)} columns "
                    f"takes {math.ceil(shortfall * rows):,} rows, and there are {rows:,}. Give "
                    "each number a minimum and a maximum in the table's schema, use fewer "
                    "columns, raise epsilon, or pass standardise=False if they are all near 1."
                )
            scaling = None
    if is_balanced:
        classes = mechanism(1, share(1, rows / 400, 0.005, 0.05))
    if test_rows:
        test = mechanism(1, share(1, test_rows / 400, 0.01, 0.05))
    beside = tuple(filter(None, [scaling, classes, test]))
    gradients = calibrate(privacy, 1 / steps, steps * epochs, beside)
    return NoisePlan(
        clip=float(privacy.clip), gradients=gradients, scaling=scaling, classes=classes, test=test
    )
