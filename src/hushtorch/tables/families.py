"""The families of a generalised linear model, each with its canonical link.

A family works on the outcome in a unit of its own, in which means and weights are at most 1.
"""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

from hushtorch.tables import scores
from hushtorch.tables.floating import BITS, MANTISSA, Floating, fine_exp
from hushtorch.tables.scores import SCORE
from hushtorch.tensors.functions.elementary import product_in
from hushtorch.tensors.functions.reduction import Normalised
from hushtorch.tensors.values import checks, logic, primitives
from hushtorch.tensors.values.arithmetic import add, negate, rescale, subtract
from hushtorch.tensors.values.value import EXACT, Format, Value

LINEAR = Format(36, 36)
"""Of predictors and coefficients."""
MEAN = Format(40, 40)
"""Of outcomes, means and residuals."""
_LOWEST = -64
"""A weight is zero long before its logarithm is this low."""


class Family(ABC):
    """For vectors of [rows, 1]. `y` is zero in the rows that are not used."""

    link: ClassVar[str]
    domain: ClassVar[str] = ""
    """What an outcome must be."""
    least_weight: ClassVar[float]
    """Where the weights are lower still, the steps are too short."""

    outcome: Value
    start: Value
    """The first predictor."""
    is_invalid: Value
    """Where `y` is outside the domain."""

    @abstractmethod
    def __init__(self, y: Floating, is_used: Value, centres: bool) -> None: ...

    @abstractmethod
    def at(self, predictor: Value) -> tuple[Value, Value]:
        """The mean, and the root of the weight."""

    @abstractmethod
    def dispersion(self, predictor: Value, degrees: Floating) -> Floating:
        """An outcome's variance over its weight."""

    def in_raw_units(self, params: Floating, variances: Floating) -> tuple[Floating, Floating]:
        """Undoes the outcome's unit, where that is in the predictor too."""
        return params, variances


class Gaussian(Family):
    link, least_weight = "identity", 0.99

    def __init__(self, y: Floating, is_used: Value, centres: bool) -> None:
        self._scores = scores.scores(y, is_used, scores.mean(y, is_used) * float(centres))
        self.outcome = rescale(self._scores.values, MEAN)
        self.start = primitives.constant(is_used.backend, 0, LINEAR, y.shape)
        self.is_invalid = self.start.read_as(EXACT)

    def at(self, predictor: Value) -> tuple[Value, Value]:
        one = primitives.constant(predictor.backend, 1 << SCORE.scale, SCORE, predictor.shape)
        return rescale(predictor, MEAN), one

    def dispersion(self, predictor: Value, degrees: Floating) -> Floating:
        errors = Floating.of(subtract(self.outcome, predictor), blocks=[0])
        return (errors * errors).sum(0) / degrees

    def in_raw_units(self, params: Floating, variances: Floating) -> tuple[Floating, Floating]:
        unit = self._scores.gain.reciprocal()
        params = params * unit
        intercept = params[:1] + self._scores.centre
        return Floating.concatenate([intercept, params[1:]], 0), variances * (unit * unit)


class Binomial(Family):
    link, domain, least_weight = "logit", "from 0 to 1", 2.0**-22

    def __init__(self, y: Floating, is_used: Value, centres: bool) -> None:
        self.is_invalid = add((-y).is_positive(), (y - 1).is_positive())
        is_valid = logic.equal(primitives.total(self.is_invalid, [0], keepdim=True), 0)
        self.outcome = checks.bounded(y.where(is_valid).fixed(MEAN), 1.001)
        self.start = rescale(subtract(self.outcome, 0.5), LINEAR, 2 * math.log(3))

    @checks.proven()
    def at(self, predictor: Value) -> tuple[Value, Value]:
        """From exp(-|x| / 2), as a sigmoid's table would lose the digits of a rare outcome."""
        size, sign = logic.magnitude_and_sign(predictor)
        root = fine_exp(rescale(logic.maximum(negate(size), _LOWEST), MANTISSA, 0.5))
        odds = product_in(MANTISSA, root, root)
        larger = Normalised(add(odds, 1), BITS, BITS + 2).power(-1, MANTISSA)
        from_half = subtract(0.5, product_in(MEAN, rescale(odds, MEAN), larger))
        mean = add(0.5, product_in(MEAN, from_half, sign))
        return checks.bounded(mean, 1.001), product_in(SCORE, rescale(root, SCORE), larger)

    def dispersion(self, predictor: Value, degrees: Floating) -> Floating:
        return Floating.constant(predictor.backend, 1)[None, None]


class Poisson(Family):
    link, domain, least_weight = "log", "at least 0", 2.0**-32

    def __init__(self, y: Floating, is_used: Value, centres: bool) -> None:
        self.is_invalid = (-y).is_positive()
        y, bits = abs(y), BITS + 4
        # The unit leaves room for a fitted mean of 16 times the largest outcome.
        self._unit = Floating(primitives.constant(is_used.backend, 1, EXACT, (1, 1)), y.exponent)
        self._log_unit = rescale(add(y.exponent, bits // 4), LINEAR, math.log(16))
        self.outcome = rescale(y.mantissa.read_as(Format(bits, bits)), MEAN)
        middle = (y + scores.mean(y, is_used)) * 0.5
        self.start = rescale(logic.select(middle.is_positive(), middle.log()), LINEAR)

    @checks.proven()
    def at(self, predictor: Value) -> tuple[Value, Value]:
        clamped = logic.maximum(logic.minimum(subtract(predictor, self._log_unit), 0), _LOWEST)
        root = fine_exp(rescale(checks.bounded(clamped, -_LOWEST), MANTISSA, 0.5))
        return rescale(product_in(MANTISSA, root, root), MEAN), rescale(root, SCORE)

    def is_beyond(self, predictor: Value) -> Value:
        """Where the mean would be past its unit."""
        return logic.less(self._log_unit, predictor)

    def dispersion(self, predictor: Value, degrees: Floating) -> Floating:
        return self._unit.reciprocal() * 2.0 ** -(BITS + 4)


FAMILIES: dict[str, type[Family]] = {"gaussian": Gaussian, "binomial": Binomial, "poisson": Poisson}
