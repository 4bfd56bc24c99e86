"""Sums of squares that are too wide for the ring: variances and norms of raw data.

At 20 bits, a dot product overflows from 4e6, and a variance of 1e-5 has one digit. So each ring
value is cut into hi * 2^20 + lo, and the three sums hi*hi, hi*lo and lo*lo are kept apart. They are
put together twice: finely for a small total, and coarsely for a large one. A secret bit picks one.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hushtorch.ring.bilinear import Elementwise, Matmul
from hushtorch.ring.encoding import RANGE_BITS, limit
from hushtorch.tensors.functions import wide_matmul
from hushtorch.tensors.functions.elementary import FINE_SCALE, plain
from hushtorch.tensors.functions.reduction import Normalised, fits
from hushtorch.tensors.values import checks, dots, logic, primitives
from hushtorch.tensors.values.arithmetic import (
    add,
    encode_public,
    real_format,
    rescale,
    subtract,
    weighted_sum,
)
from hushtorch.tensors.values.products import product
from hushtorch.tensors.values.value import EXACT, Format, Value

_CUT = 20
_LARGE = 1 << 36
_LARGEST = 31 << RANGE_BITS - 5
_TOO_LARGE = "overflow: a variance is beyond the limit. Scale the data down"
_ROOT_CUT, _LARGE_FOR_ROOT = 38, 1 << 21
"""A root's coarse total is coarser still, as only the root has to fit."""
_CHUNK = 1 << 19
"""So many terms of up to 2^42 cannot overflow."""


def mean(x: Value, dims: Sequence[int], format: Format, count: float) -> Value:
    """The sum over `count`, keeping the dimensions. The sum itself need not fit."""
    return _scaled_total(_chunk_totals(x, dims), format, 1 / count)


class MeanSquare:
    """The sum of x^2 over `count`, keeping the dimensions.

    At 20 bits, its value and its inverse root need it below 2^42, and its root below 2^60.
    """

    def __init__(self, x: Value, dims: Sequence[int], count: float) -> None:
        self._format, self._count = real_format(x), count
        ring = _as_rows(plain(x).read_as(EXACT), dims)
        hi = self._hi = primitives.truncate(ring, 2.0**-_CUT, EXACT)
        with checks.proven():
            lo = self._lo = checks.bounded(add(ring, hi, times=-(1 << _CUT)), 1 << _CUT)
        shape = [1 if dim in dims else length for dim, length in enumerate(x.shape)]
        highs = _chunk_dots(hi, hi, shape)
        with checks.proven():  # By Cauchy and Schwarz, these fit if that one does.
            lows = _chunk_dots(lo, lo, shape)
            self._sums = [highs, _chunk_dots(hi, lo, shape), lows]

    @classmethod
    def of_differences(cls, left: Value, right: Value | Tensor) -> "MeanSquare":
        """The sum along the last dimension, with no broadcast difference ever formed.

        It expands (a - b)^2 in whole numbers, limb by limb, so nothing cancels. The operands' own
        sums of squares must fit. Both have one format, and a public one is given as ring values.
        """
        self = cls.__new__(cls)
        self._format, self._count, last = real_format(left), 1, [left.ndim + 1]

        def products(a: Value, b: Value) -> Value:
            """[..., 2, 2, 1]: the dot product of each limb of a with each limb of b."""
            return dots.contract(a[..., None, :], b[..., None, :, :], last)

        ours = wide_matmul.limbs(left[..., None, :], _CUT)
        if isinstance(right, Value):
            theirs = wide_matmul.limbs(right[..., None, :], _CUT)
            own: Value | Tensor = products(theirs, theirs)
        else:
            limbs = torch.stack([right & (1 << _CUT) - 1, right >> _CUT], -2)
            theirs, own = encode_public(limbs, EXACT), (limbs @ limbs.mT)[..., None]
        mixed = products(ours, theirs)
        terms = (1, products(ours, ours)), (1, own), (-1, mixed), (-1, mixed.movedim(-2, -3))
        sums = weighted_sum(*terms)[None]
        self._sums = [sums[..., 1, 1, :], sums[..., 0, 1, :], sums[..., 0, 0, :]]
        return self

    @functools.cached_property
    def _coarse(self) -> Value:
        return self._combine(self._sums, 2.0**-_CUT)

    def value(self) -> Value:
        if self._format.scale < _CUT:  # The coarse total has too few digits.
            return self._combine(self._sums, 2.0**-self._format.scale).read_as(self._format)
        return rescale(self._coarse, self._format, 2.0 ** (_CUT - 2 * self._format.scale))

    def root(self) -> Value:
        coarse, half = self._combine(self._sums, 2.0**-_ROOT_CUT), _ROOT_CUT // 2
        with checks.proven():
            is_large = logic.less(_LARGE_FOR_ROOT, coarse)
            normalised = self._normalise(self._sums, coarse, is_large)
            fine = normalised.power(0.5, self._format._replace(scale=self._format.scale + half))
            root = logic.where(is_large, fine.read_as(self._format), rescale(fine, self._format))
        return checks.bounded(root, 2.0 ** (RANGE_BITS / 2 + half - self._format.scale) * 1.01)

    def inverse_root(self, epsilon: float) -> Value:
        """1 / sqrt(it + epsilon), with up to 20 extra bits."""
        if self._sums[0].shape[0] > 1:
            sums, coarse = self._sums, self._coarse
            is_large = flagged = logic.less(_LARGE, coarse)
        else:  # One comparison picks the total and checks its range, while it is put together.
            sums = [checks.taken_as_in_range(self._sums[0]), *self._sums[1:]]
            is_large, overflows = self._classify(sums[0][0])
            flagged = checks.flag(is_large, overflows, _TOO_LARGE, is_error=True)
            with checks.proven():
                coarse = self._combine(sums, 2.0**-_CUT)
        with checks.proven():
            normalised = self._normalise(sums, coarse, is_large, epsilon)
            return _inverse_root(normalised, flagged, self._format.precision, epsilon / 2)

    @checks.proven()
    def rows_times(self, inverse: Value) -> Value:
        """x, as `_as_rows` has it, times its inverse root. It must fit at `product_scale`.

        The two parts are open already, and the low one needs fewer of the inverse's bits.
        """
        scale = product_scale(self._format)
        shift = scale - self._format.scale - inverse.scale
        column = primitives.reshape(inverse.read_as(EXACT), (self._hi.shape[0], 1))
        high = primitives.ring_product(Elementwise(), self._hi, column)
        coarse = rescale(column, EXACT, 2.0**shift)
        both = add(
            primitives.ring_product(Elementwise(), self._lo, coarse), high, 1 << shift + _CUT
        )
        return rescale(both.read_as(self._format._replace(scale=scale)), self._format)

    @checks.proven()
    def _classify(self, highs: Value) -> tuple[Value, Value]:
        """Whether the total is large, and a count that is zero if it is in range.

        A sum of squares that passed its check, but is out of range, may look negative.
        """
        unit = self._count * 2.0**-_CUT
        edges = torch.tensor([-1, round(unit * _LARGE), round(min(unit, 1) * _LARGEST)])
        stored = primitives.store(
            highs.backend, edges.view(-1, *[1] * highs.ndim), EXACT, is_public=True
        )
        is_above = primitives.compare("less", stored, highs)
        return primitives.compact(is_above[1]), weighted_sum(
            (1, 1), (-1, is_above[0]), (1, is_above[2])
        )

    def _normalise(
        self, sums: Sequence[Value], coarse: Value, is_large: Value, epsilon: float = 0
    ) -> Normalised:
        """The coarse total where that is large, and otherwise the fine one."""
        is_small, scale = logic.invert(is_large), 2 * self._format.scale
        stacked = primitives.concatenate([each[None] for each in sums], 0)
        masked = primitives.ring_product(Elementwise(), stacked, is_small)
        either = weighted_sum(
            (1, self._combine([masked[0], masked[1], masked[2]], 1)),
            (1, primitives.ring_product(Elementwise(), coarse, is_large)),
            (round(math.ldexp(epsilon, scale)), is_small),
            (round(math.ldexp(epsilon, scale - _CUT)), is_large),
        )
        return Normalised(either.read_as(Format(self._format.precision, scale)))

    def _combine(self, sums: Sequence[Value], factor: float) -> Value:
        weights = (2.0 ** (2 * _CUT), 2.0 ** (_CUT + 1), 1.0)
        pairs = zip(sums, weights, strict=True)
        return weighted_sum(
            *((1, _scaled_total(each, EXACT, factor * w / self._count)) for each, w in pairs)
        )


def product_scale(format: Format) -> int:
    return format.scale + max(format.scale, _CUT)


def standardise(
    x: Value, dims: Sequence[int], epsilon: float
) -> tuple[Value, Value, Value, MeanSquare]:
    """The standard scores, and their mean, inverse deviation and variance."""
    x, count = plain(x), math.prod(x.shape[dim] for dim in dims)
    # If x or its sum is out of range, the deviations from the wrong mean are at least 2^64 / count
    # on average, and the check of their squares finds that. So these need no checks of their own.
    is_checked_later = 4 <= count <= _CHUNK
    x = checks.taken_as_in_range(x) if is_checked_later else x
    with checks.proven(is_checked_later):
        centre = mean(x, dims, x.format, count)
        deviations = subtract(x, centre)
    variance = MeanSquare(deviations, dims, count)
    inverse, largest = variance.inverse_root(epsilon), 2 * math.sqrt(count)
    if largest < limit(product_scale(x.format)):
        scores = _from_rows(variance.rows_times(inverse), x.shape, dims)
    else:
        scores = product(Elementwise(), deviations, inverse, is_narrow=True, most_extra_bits=0)
    return checks.bounded(scores, largest), checks.with_alarm_of(centre, inverse), inverse, variance


@checks.proven()
def inverse_root(x: Value, epsilon: float) -> Value:
    """1 / sqrt(x + epsilon), for an x of any size and an epsilon finer than its precision."""
    x = plain(x)
    fine = Format(x.scale, x.scale + _CUT)
    is_large = logic.less(math.ldexp(_LARGE, -x.scale), x)
    factor = add(1 << _CUT, is_large, times=1 - (1 << _CUT))
    shifted = primitives.ring_product(
        Elementwise(), add(x, _times(is_large, epsilon, x.format)), factor
    )
    either = add(shifted.read_as(fine), _times(logic.invert(is_large), epsilon, fine))
    return _inverse_root(Normalised(either), is_large, x.scale, epsilon / 2)


def _inverse_root(
    normalised: Normalised, is_large: Value, precision: int, least: float = 0
) -> Value:
    """Of a value that was divided by 2^20 where it is large, with up to 20 extra bits."""
    assert normalised.digits is not None
    factors = normalised.by_exponent(lambda e: 2.0 ** (-e / 2), 0)
    factors += [each * 2.0 ** (-_CUT / 2) for each in factors]
    normalised.digits.split(is_large)
    largest = max(least, normalised.smallest) ** -0.5
    scales = range(precision + _CUT, FINE_SCALE, -1)
    scale = next((each for each in scales if fits(largest, each)), min(scales.start, FINE_SCALE))
    format = Format(precision, scale)
    return normalised.digits.scale(normalised.mantissa_power(-0.5), factors, format, largest)


def _times(bit: Value, number: float, format: Format) -> Value:
    return weighted_sum((round(math.ldexp(number, format.scale)), bit)).read_as(format)


def _chunk_totals(x: Value, dims: Sequence[int]) -> Value:
    """[chunks, ...], where the rest is the shape with 1 for each of `dims`."""
    count = math.prod(x.shape[dim] for dim in dims)
    if count <= _CHUNK:
        return primitives.total(x, dims, keepdim=True)[None]
    rows = _as_rows(x, dims)
    totals = [
        primitives.total(rows[None, :, at : at + _CHUNK], [2]) for at in range(0, count, _CHUNK)
    ]
    shape = [1 if dim in dims else length for dim, length in enumerate(x.shape)]
    return primitives.reshape(primitives.concatenate(totals, 0), (len(totals), *shape))


def _chunk_dots(left: Value, right: Value, shape: Sequence[int]) -> Value:
    """The same for the products of two `_as_rows`. A dot product is cheaper to check than a sum."""
    parts = [slice(at, at + _CHUNK) for at in range(0, max(1, left.shape[1]), _CHUNK)]
    dots = [
        primitives.ring_product(Matmul(), left[:, None, part], right[:, part, None])
        for part in parts
    ]
    joined = dots[0] if len(dots) == 1 else primitives.concatenate(dots, 0)
    return primitives.reshape(joined, (len(dots), *shape))


def _as_rows(x: Value, dims: Sequence[int]) -> Value:
    """A matrix, with all of `dims` along each row."""
    kept = [dim for dim in range(x.ndim) if dim not in dims]
    sizes = [math.prod(x.shape[dim] for dim in each) for each in (kept, dims)]
    return primitives.reshape(x.permute([*kept, *dims]), sizes)


def _from_rows(rows: Value, shape: Sequence[int], dims: Sequence[int]) -> Value:
    order = [*(dim for dim in range(len(shape)) if dim not in dims), *dims]
    permuted = primitives.reshape(rows, [shape[dim] for dim in order])
    return permuted.permute([order.index(dim) for dim in range(len(shape))])


def _scaled_total(chunks: Value, format: Format, factor: float) -> Value:
    scaled = rescale(chunks, format, factor)
    return scaled[0] if chunks.shape[0] == 1 else primitives.total(scaled, [0])
