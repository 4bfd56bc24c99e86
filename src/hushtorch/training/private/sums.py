"""Noisy sums over rows, in which no row counts for more than a bound, whatever ring values it has.

A gradient is clipped in two parts. Ordinary arithmetic proposes a factor for each row, and is not
trusted. A truncation then gives small integers for any operand, so the norm of what will be summed
is exact. A row whose norm is over the bound is left out. The sum is exact, and so is adding noise.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hushtorch import protocols
from hushtorch.accounting import GaussianMechanism
from hushtorch.errors import UsageError
from hushtorch.ring.bilinear import Elementwise, Matmul
from hushtorch.ring.encoding import RANGE_BITS
from hushtorch.ring.gaussian import LARGEST_SIGMA
from hushtorch.tables.rows import REAL, side_by_side
from hushtorch.tensors import operands
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.functions import noise
from hushtorch.tensors.functions.elementary import product_in
from hushtorch.tensors.functions.reduction import Normalised
from hushtorch.tensors.values import logic, primitives
from hushtorch.tensors.values.arithmetic import add, rescale, subtract, weighted_sum
from hushtorch.tensors.values.launching import launch, op_of
from hushtorch.tensors.values.layout import contiguous
from hushtorch.tensors.values.scheduling import shared_rounds
from hushtorch.tensors.values.value import EXACT, Format, Value

MOST_NOISE = 2.0**11
"""Of a gradient. More would leave its sum too few digits."""
INPUT_BITS = 12
"""The norm of a row's input to a linear layer may be up to 2^12."""
MOST_WIDTH = 1 << 18
_LEFT_BITS, _LEFT_SCALE, _SUM_SCALE, _NORM_SCALE = 5, 21, 35, 24
_FACTOR = Format(REAL.precision, RANGE_BITS - _LEFT_BITS - REAL.scale)
_LEAST_INPUT_BITS = -9
"""An input's squared norm counts as 2^-9 more if it has no bias, so a clipped left is under 2^5."""
_AIM = 1 - 2.0**-8
"""Clipping aims so far inside the bound, which leaves room for rounding. The sum is scaled back."""


class OuterProduct(NamedTuple):
    """A part of the gradient. For row i it is the outer product of left[i] and right[i]."""

    left: Tensor
    right: Tensor | None = None
    """None stands for no columns."""
    has_bias: bool = True
    """Whether a column of ones follows `right`."""


class NoisySums:
    """Gives as many noisy sums as the mechanism has steps, and no more."""

    def __init__(self, mechanism: GaussianMechanism) -> None:
        self.multiplier, self._left = mechanism.noise_multiplier, mechanism.steps

    def deviation(self, columns: int) -> float:
        """Of the noise in `of_columns`."""
        return self.multiplier * math.sqrt(columns)

    def of_columns(self, rows: Tensor, kept: Tensor | None = None) -> Tensor:
        """Each cell counts as from -1 to 1, and only if it is `kept`."""
        self._spend()
        cells, one = _ring(rescale(value_of(rows), REAL)), 1 << REAL.scale
        # Each step selects one of its operands, even if their difference wraps around.
        cells = _ring(logic.maximum(cells, -one))
        cells = _ring(logic.minimum(cells, one))
        cells = cells if kept is None else primitives.select(value_of(kept), cells)
        total = primitives.total(cells, [0])
        drawn = noise.gaussian(total, total.shape, self.deviation(rows.shape[1]) * one)
        return tensor_of(add(total, drawn).read_as(REAL), torch.float64)

    def of_gradients(
        self,
        parts: Sequence[OuterProduct],
        clip: float,
        kept: Tensor,
        faults: Tensor,
        weights: Tensor | None = None,
    ) -> tuple[list[Value], Value]:
        """Each part's noisy sum, in units of `clip`, and the noisy count of rows left out.

        A row that is left out adds 1 to that count and nothing else, so the count costs nothing.

        Args:
            parts: Together, each row's gradient.
            clip: The most that a row's norm counts for.
            kept: A bit for each row. The others have no effect at all.
            faults: A row is left out unless this is from -1 to 1.
            weights: From 0 to 1. They multiply each row's gradient after its clipping.
        """
        self._spend()
        scale = min(_SUM_SCALE, math.floor(math.log2(LARGEST_SIGMA / self.multiplier)))
        with shared_rounds():
            terms = [_Term(each, scale - _LEFT_SCALE) for each in parts]
            factor = _proposed_factor(terms, clip, weights)
        with shared_rounds():
            fault = _ring(rescale(value_of(faults), REAL))[:, None]
            margins = _within(fault, 1 << REAL.scale)
            norms = [each.clip(factor) for each in terms]
            margins += [margin for each in terms for margin in each.margins]
            whole = weighted_sum(*((1, each) for each in norms))
            margins += [subtract((1 << _NORM_SCALE) - len(norms), each) for each in [*norms, whole]]
            failures = primitives.total(logic.less(_ring(side_by_side(margins)), 0), [1], True)
            is_in = value_of(kept)[:, None]
            is_out = primitives.select(is_in, logic.less(0, failures))
            is_summed = logic.as_bit(subtract(is_in, is_out))
            sums = [each.total(is_summed, scale) for each in terms]
            sums.append(rescale(primitives.total(is_out, [0, 1]), EXACT, 1 << scale))
            sigma = math.ldexp(self.multiplier, scale)
            noisy = [add(each, noise.gaussian(each, each.shape, sigma)) for each in sums]
        *gradients, count = (each.read_as(Format(scale, scale)) for each in noisy)
        return gradients, count

    def _spend(self) -> None:
        if not self._left:
            raise UsageError("this takes more noisy sums than it has accounted for")
        self._left -= 1


def mean_gradient(total: Value, clip: float, rows: float, like: Tensor) -> Tensor:
    """From a part of what `of_gradients` gives, for the parameter `like`."""
    assert isinstance(like, EncodedTensor)
    format = Format(like.precision_bits, like.precision_bits + 8)
    mean = rescale(total, format, clip / _AIM / rows)
    return tensor_of(primitives.reshape(mean, like.shape), like.dtype)


class _Term:
    """One `OuterProduct` in integers, on its way into the sum."""

    def __init__(self, part: OuterProduct, finest_right: int) -> None:
        self.left, self.has_bias = _ring(rescale(value_of(part.left), REAL)), part.has_bias
        self.left_scale = min(_LEFT_SCALE, _digits(self.left.shape[1]) - _LEFT_BITS)
        self.right: Value | None = None
        self.right_scale = 0
        self.margins: list[Value] = []
        """The row is left out if one of these is negative."""
        if part.right is None:
            return
        rows, width = part.right.shape
        self.right_scale = scale = min(finest_right, _digits(width + 1) - INPUT_BITS)
        given, dropped = _ring(rescale(value_of(part.right), REAL)), REAL.scale - scale
        spare = RANGE_BITS - INPUT_BITS - REAL.scale
        right = primitives.truncate(
            rescale(given, EXACT, 1 << spare), 2.0 ** -(spare + dropped), EXACT
        )
        # A value past the range has wrapped around, and then differs by more than its rounding.
        change = primitives.total(add(given, right, times=-(1 << dropped)), [1], True)
        self.margins += _within(change, width << dropped)
        if part.has_bias:
            ones = primitives.constant(right.backend, 1 << scale, EXACT, (rows, 1))
            right = primitives.concatenate([right, ones], 1)
        self.right, self.right_norm = right, _squared_norm(right)
        self.margins.append(subtract(1 << 2 * (INPUT_BITS + scale), self.right_norm))

    def proposed_norm(self, scale: int) -> Value:
        """Squared. It is wrong if anything overflows."""
        own, bits = _squared_norm(self.left), 2 * (REAL.scale + self.right_scale) - scale
        if self.right is None:
            return rescale(own, EXACT, 2.0**-bits)
        least = 0 if self.has_bias else 1 << 2 * self.right_scale + _LEAST_INPUT_BITS
        return _product(own, add(self.right_norm, least), bits)

    def clip(self, factor: Value) -> Value:
        """Multiplies the left by the factor. Returns the result's squared norm, less up to 1."""
        dropped = REAL.scale + _FACTOR.scale - self.left_scale
        self.left = primitives.rounded_product(
            Elementwise(), self.left, factor, 2.0**-dropped, EXACT
        )
        own, bits = _squared_norm(self.left), 2 * (self.left_scale + self.right_scale) - _NORM_SCALE
        if self.right is None:
            return rescale(own, EXACT, 2.0**-bits)
        # With this margin and the right's, the product fits.
        self.margins.append(subtract(1 << 2 * (_LEFT_BITS + self.left_scale), own))
        return _product(own, self.right_norm, bits)

    def total(self, is_summed: Value, scale: int) -> Value:
        """[left's width, right's width]. Nothing is rounded."""
        left = primitives.select(is_summed, self.left)
        if self.right is None:
            total = primitives.total(left, [0])[:, None]
        else:
            total = primitives.ring_product(Matmul(), left.movedim(0, 1), self.right)
        return rescale(total, EXACT, 1 << scale - self.left_scale - self.right_scale)


def _proposed_factor(terms: Sequence[_Term], clip: float, weights: Tensor | None) -> Value:
    """[rows, 1]: about 1 / max(norm, clip)."""
    scale = max(12, REAL.scale - math.floor(2 * math.log2(clip)))
    least = round(math.ldexp(clip * clip, scale))
    squares = _ring(weighted_sum(*((1, each.proposed_norm(scale)) for each in terms)))
    squares = logic.maximum(squares, least).read_as(Format(scale, scale))
    factor = Normalised(squares, low=least.bit_length() - 1).power(-0.5, _FACTOR, times=_AIM)
    if weights is not None:
        factor = product_in(_FACTOR, factor, rescale(value_of(weights), REAL)[:, None])
    return _ring(factor)


def _digits(width: int) -> int:
    """A truncation to so many bits gives less than 4 times their range, for any ring value.

    The squares of `width` such results add up within the ring.
    """
    return (RANGE_BITS - 4 - (width - 1).bit_length()) // 2


def _squared_norm(rows: Value) -> Value:
    return primitives.total(primitives.ring_product(Elementwise(), rows, rows), [1], True)


def _product(left: Value, right: Value, bits: int) -> Value:
    op = op_of(protocols.WideMultiply(bits, checks=False), left, right)
    return launch(left.backend, op, left.shape, EXACT)


def _within(value: Value, limit: int) -> list[Value]:
    return [subtract(limit, value), add(value, limit)]


def _ring(value: Value) -> Value:
    """Its ring values, less its notes and its bound, which an overflow may have made false."""
    whole = Value.stored(value.backend, value.buffer.handle, [value.buffer.size], EXACT)
    return whole.with_layout(value.layout)


def value_of(tensor: Tensor) -> Value:
    assert isinstance(tensor, EncodedTensor)
    return tensor._read_encoded()


def tensor_of(value: Value, dtype: torch.dtype) -> Tensor:
    return operands.to_tensor(value, operands.ResultSpec(contiguous(value.shape), dtype))
