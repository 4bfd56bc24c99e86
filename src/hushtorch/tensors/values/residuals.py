"""Keeps what rounding leaves out of a value, for the functions that need it near zero.

Note [Residuals]
At 20 bits, `p + 1e-8` is p, an exponential of -20 is zero, and so is the square of 1e-4. That is
less than a step off, and harmless until a logarithm, a root or a division magnifies it. So such a
result has a note on its buffer of its *residual*: the true value minus the stored one.

A small constant's residual is public. A secret one is computed only when something reads it, so it
costs other programs nothing. Views, copies, sums with a number, public multiples, clamps, `where`,
totals, means and square roots pass a residual on. Any other op drops it.

The functions that read it first `refine` their argument: where that is small, it moves to a finer
scale, and the residual is added. Where it is large, the residual is below a millionth of it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from hushtorch.ring.bilinear import Elementwise
from hushtorch.ring.encoding import RANGE_BITS, limit
from hushtorch.tensors.values import arithmetic, checks, lazy, logic, primitives
from hushtorch.tensors.values.arithmetic import Term, add, as_number, rescale, weighted_sum
from hushtorch.tensors.values.call import current_call, is_in_backward
from hushtorch.tensors.values.value import EXACT, Number, Operand, Value

_NOTE = "residual"
_SMALL_CONSTANT = 2.0**-6
_DIGITS = 41
"""The bits of the largest residual at the finer scale. That leaves 20 for the value itself."""
_MAX_SIZE = 2.0**20
_MAX_DEPTH = 8
"""A secret residual keeps its operands alive, so it is dropped after so many ops."""


@dataclass(frozen=True)
class Residual:
    """`constant + secret / 2^secret_bits`. All sizes are in steps of the value's scale."""

    size: float
    """About the most that it can be."""
    constant: float = 0
    secret: Value | None = None
    secret_bits: int = 0
    epsilon: float = 0
    """The small constant that keeps the value from zero, if there is one."""
    has_floor: bool = False
    """Whether the true value is known to be at least `epsilon`."""
    gap: float = 0
    """The true value is zero or at least this, as a square is. 0 if that is not known."""
    is_from_clamp: bool = False
    """Whether it is zero except where the value was clamped."""
    logit: Value | None = None
    """The argument, if the value is a sigmoid."""
    depth: int = 0

    @property
    def bits(self) -> int:
        """How much finer a scale `refine` uses."""
        return math.floor(_DIGITS - math.log2(self.size))

    @property
    def is_positive(self) -> bool:
        """Whether the refined value is sure to be above zero, despite its own rounding."""
        return self.has_floor and math.ldexp(self.epsilon, self.bits) >= 16

    @property
    def smallest(self) -> float:
        """A refined value that is not zero is at least this in size."""
        if self.is_positive:
            return 0.75 * self.epsilon
        gap = self.gap if self.secret else abs(self.constant - round(self.constant))
        unit = math.ldexp(1, -self.bits)
        return 0.75 * gap if gap >= 16 * unit else unit

    @property
    def is_computed(self) -> bool:
        return self.secret is not None and "handle" in vars(self.secret.buffer)

    def times(self, factor: float, bits: int) -> Value | int:
        """A multiple of it, in whole units of 2^-bits steps. A constant never becomes zero."""
        constant = _away_from_zero(math.ldexp(self.constant * factor, bits))
        if self.secret is None:
            return constant
        multiple = math.ldexp(factor, bits - self.secret_bits)
        return add(rescale(self.secret, EXACT, multiple), constant)


def of(operand: Operand) -> Residual | None:
    """The operand's residual, in the same view."""
    residual: Residual | None = (
        operand.buffer.notes.get(_NOTE) if isinstance(operand, Value) else None
    )
    if not (residual and residual.secret and isinstance(operand, Value)):
        return residual
    secret, logit = residual.secret.with_layout(operand.layout), residual.logit
    return replace(residual, secret=secret, logit=logit and logit.with_layout(operand.layout))


@checks.proven()
def refine(x: Value, residual: Residual) -> tuple[Value, Value]:
    """Whole ring values, and the bit that says where they are at the finer scale."""
    ring, room = x.read_as(EXACT), RANGE_BITS - 1 - residual.bits
    is_small = _is_within(ring, 1 << max(0, room))
    small = _times(is_small, ring)
    gain = 1 << residual.bits if room > 0 else 0  # With no room, only zero is small.
    rest = _times(is_small, residual.times(1, residual.bits))
    return add(add(add(ring, small, times=-1), rest), small, times=gain), is_small


def noted(result: Value, residual: Residual, secret: Callable[[], Value] | None = None) -> Value:
    """The result with that note, in a buffer of its own. `secret` computes the secret part."""
    result = primitives.for_notes(result)
    result.buffer.notes.pop(_NOTE, None)
    if 0 < residual.size <= _MAX_SIZE and residual.depth <= _MAX_DEPTH:
        _attach(result, residual, secret)
    return result


def carry_over(value: Value, copy: Value) -> None:
    """Gives a copy in another layout the note of the value."""
    if (residual := of(value)) and residual.depth < _MAX_DEPTH:
        secret, depth = residual.secret, residual.depth + bool(residual.secret)
        _attach(copy, replace(residual, depth=depth), (lambda: secret) if secret else None)


def note_sum(result: Value, *terms: Term) -> Value:
    """Notes the residual of the sum of `factor * operand`."""
    if not any(_NOTE in each.buffer.notes for _, each in terms if isinstance(each, Value)):
        numbers = [(f, as_number(each)) for f, each in terms if not isinstance(each, Value)]
        constant = sum(f * each for f, each in numbers if isinstance(each, Number))
        if not (0 < constant < _SMALL_CONSTANT or 1 < constant < 1 + _SMALL_CONSTANT):
            return result  # Fast path: most sums have no residual.
    return _note_sum(result, terms)


def note_maximum(result: Value, left: Operand, right: Operand) -> Value:
    """Of two secrets, only a constant that rounded to zero is kept, as in Adamax."""
    left, right = as_number(left), as_number(right)
    for x, other in (left, right), (right, left):
        if isinstance(x, Value) and isinstance(other, Number):
            return _note_clamp(result, x, other, side=1)
    epsilon = max(
        math.ldexp(lost_epsilon(each), result.scale - each.scale) if isinstance(each, Value) else 0
        for each in (left, right)
    )
    return noted(result, Residual(epsilon, epsilon, epsilon=epsilon)) if epsilon else result


def note_minimum(result: Value, left: Operand, right: Operand) -> Value:
    left, right = as_number(left), as_number(right)
    for x, other in (left, right), (right, left):
        if isinstance(x, Value) and isinstance(other, Number):
            return _note_clamp(result, x, other, side=-1)
    return result


def note_choice(result: Value, condition: Operand, if_true: Operand, if_false: Operand) -> Value:
    if not result.scale or current_call.get().on_gradients or is_in_backward():
        return result
    pair = [_at_scale(as_number(each), result.scale) for each in (if_true, if_false)]
    if not (found := [each for each in pair if each]):
        return result
    after = Residual(max(each.size for each in found), depth=1 + max(each.depth for each in found))

    def compute() -> Value:
        return logic.where(condition, *(each.times(1, after.bits) if each else 0 for each in pair))

    return noted(result, replace(after, secret_bits=after.bits), compute)


def note_square(result: Value, x: Value) -> Value:
    """An optimizer's squares are left to Note [Moments]."""
    cut = 2 * x.scale - result.scale
    if not 0 < cut < RANGE_BITS // 2 or current_call.get().on_gradients or is_in_backward():
        return result

    def compute() -> Value:
        # With x = high * 2^cut + low, no product is larger than the square itself.
        high = primitives.truncate(x.read_as(EXACT), 2.0**-cut, EXACT)
        low = add(x.read_as(EXACT), high, times=-(1 << cut))
        upper = _times(high, add(x.read_as(EXACT), low))
        return add(_times(low, low), add(upper, result.read_as(EXACT), times=-1), times=1 << cut)

    return noted(
        result, Residual(1, secret_bits=cut, has_floor=True, gap=2.0**-cut, depth=1), compute
    )


def note_total(result: Value, x: Value, dims: Sequence[int], is_mean: bool = False) -> Value:
    before, count = of(x), math.prod(x.shape[dim] for dim in dims)
    if not (before and count and result.scale == x.scale):
        return result
    terms, kept = 1 if is_mean else count, [1 if d in dims else n for d, n in enumerate(x.shape)]
    after = Residual(
        before.size * terms + is_mean,
        before.constant * terms,
        epsilon=before.epsilon * terms,
        has_floor=before.has_floor,
        gap=before.gap * terms / count if before.has_floor else 0,
        depth=before.depth + 1,
    )
    if not (before.secret or is_mean):
        return noted(result, after)
    # The terms are added at a scale that leaves room for their sum.
    bits = after.bits - max(0, (count // terms).bit_length() + _DIGITS + 2 - RANGE_BITS)

    def compute() -> Value:
        parts = [(1, replace(before, constant=0).times(1, bits))]
        if is_mean:  # The deviations from a rounded mean add up to its error, times the count.
            mean = primitives.reshape(result, kept).read_as(EXACT)
            deviations = primitives.total(add(x.read_as(EXACT), mean, times=-1), dims)
            parts.append((1, rescale(deviations, EXACT, math.ldexp(1 / count, bits))))
        if isinstance(rest := parts[0][1], Value):
            parts[0] = 1, rescale(primitives.total(rest, dims), EXACT, terms / count)
        return primitives.reshape(weighted_sum(*parts), result.shape)

    return noted(result, replace(after, secret_bits=bits), compute)


def as_value(x: Value, residual: Residual) -> Value:
    """The residual of x as a number of its own, at the finer scale."""
    with checks.proven():
        ring = arithmetic.secret(residual.times(1, residual.bits)).alias()
    rest = checks.bounded(ring, math.ldexp(4 * residual.size, residual.bits))
    return rest.read_as(x.format._replace(scale=x.scale + residual.bits))


def lost_epsilon(operand: Operand) -> float:
    """The constant that keeps the operand from zero, in steps, if it rounded to zero. Or else 0."""
    residual = of(operand)
    return residual.epsilon if residual and residual.epsilon <= 0.5 else 0


def less(left: Operand, right: Operand) -> Value | None:
    """Compares with a number as finely as a clamp did, where a backward pass needs that."""
    x, number = (left, right) if isinstance(left, Value) else (right, left)
    if not (isinstance(x, Value) and isinstance(number, Number) and is_in_backward()):
        return None
    residual = of(x)
    if not (x.scale and abs(number) <= 1):
        return None
    if not ((residual and residual.is_computed) or 0 < 1 - number <= 2.0 ** -(x.scale + 1)):
        return None
    difference = _note_sum(add(left, right, times=-1), [(1, left), (-1, right)])
    residual = of(difference)
    return logic.less(refine(difference, residual)[0] if residual else difference, 0)


def _at_scale(operand: Operand, scale: int) -> Residual | None:
    """That of a value of this scale, or of a small constant once it is encoded at it."""
    if isinstance(operand, Value):
        return of(operand) if operand.scale == scale else None
    if not (isinstance(operand, Number) and 0 < operand < _SMALL_CONSTANT):
        return None
    steps = math.ldexp(operand, scale)
    return Residual(abs(lost), lost) if (lost := steps - round(steps)) else None


def _note_sum(result: Value, terms: Sequence[Term]) -> Value:
    terms = [(factor, as_number(each)) for factor, each in terms]
    number = sum(factor * each for factor, each in terms if isinstance(each, Number))
    others = [(factor, each) for factor, each in terms if not isinstance(each, Number)]
    if not (result.scale and abs(number) < limit(result.scale)):
        return result
    parts = [
        (math.ldexp(factor, result.scale - each.scale), each, residual)
        for factor, each in others
        if isinstance(each, Value) and factor and (residual := of(each))
    ]
    added, is_whole = math.ldexp(number, result.scale), len(parts) == len(others)
    # A secret part is followed only if it is the whole residual, and not in an optimizer.
    is_followed = is_whole and not current_call.get().on_gradients
    is_exact = all(multiple.is_integer() for multiple, _, _ in parts)
    has_secret = any(each.secret for _, _, each in parts)
    is_rounded = not is_exact and is_followed and len(parts) == 1 and not number
    has_floor = bool(parts) and is_followed and number >= 0 and (is_exact or is_rounded)
    epsilon = sum(multiple * each.epsilon for multiple, _, each in parts if multiple > 0)
    lost = added - round(added)
    after = Residual(
        abs(lost) + sum(abs(multiple) * each.size for multiple, _, each in parts) + is_rounded,
        lost + sum(multiple * each.constant for multiple, _, each in parts),
        epsilon=epsilon + (math.ldexp(number % 1, result.scale) if number > 0 else 0),
        has_floor=has_floor and all(m > 0 and each.has_floor for m, _, each in parts),
        is_from_clamp=is_whole and not lost and all(each.is_from_clamp for _, _, each in parts),
    )
    if after.has_floor and number >= 1 and not lost:  # It is far from zero, as 1 + exp(x) is.
        return result
    if after.has_floor and not number:
        after = replace(after, gap=min(multiple * each.gap for multiple, _, each in parts))
    if not (is_rounded or (has_secret and is_followed)):
        constant = after.epsilon if has_secret and after.epsilon <= 0.5 else after.constant
        after = replace(after, size=abs(constant), constant=constant, is_from_clamp=False)
        return noted(result, after)
    bits = after.bits if after.size else 0

    def compute() -> Value:
        secrets = [replace(each, constant=0).times(m, bits) for m, _, each in parts]
        if is_rounded:
            secrets.append(_rounding_error(result, parts[0][1], parts[0][0], bits))
        return weighted_sum(*((1, each) for each in secrets))

    depth = 1 + max(each.depth for _, _, each in parts)
    return noted(result, replace(after, secret_bits=bits, depth=depth), compute)


def _rounding_error(result: Value, x: Value, multiple: float, bits: int) -> Value:
    """What rounding took off a multiple of x's ring values, where that multiple is small."""
    ring = x.read_as(EXACT)
    reach = math.ldexp(1 / abs(multiple), RANGE_BITS - 2 - bits)
    is_small = _is_within(ring, math.ceil(min(reach, 1 << RANGE_BITS)))
    exact = rescale(_times(is_small, ring), EXACT, math.ldexp(multiple, bits))
    return add(exact, _times(is_small, result.read_as(EXACT)), times=-(1 << bits))


def _note_clamp(result: Value, x: Value, number: Number, side: int) -> Value:
    """Notes the maximum of x and a number, or for a side of -1 the minimum."""
    before = of(x)
    distances = [number] if side > 0 else [1 - number, -number]
    is_small = any(0 < each < _SMALL_CONSTANT for each in distances)
    if not ((before or is_small) and result.scale == x.scale > 0 and abs(number) < limit(x.scale)):
        return result if x.scale or not is_small else _note_whole_clamp(result, x, number, side)
    edge = math.ldexp(number, x.scale)
    lost, floor = edge - round(edge), before.epsilon if before and before.has_floor else -math.inf
    floor = max(floor, edge) if side > 0 else min(floor, edge)
    after = Residual(
        max(abs(lost), before.size if before else 0),
        epsilon=floor if floor >= 0 else before.epsilon if before else 0,
        has_floor=floor >= 0,
        is_from_clamp=not before or before.is_from_clamp,
        depth=before.depth + 1 if before else 1,
    )
    bits = after.bits if after.size else 0

    def compute() -> Value:
        ring, at_edge = x.read_as(EXACT), _away_from_zero(math.ldexp(lost, bits))
        if before is None:
            is_clamped = logic.less(ring, edge) if side > 0 else logic.less(edge, ring)
            return _times(is_clamped, at_edge)
        # How far x is inside the clamp. Beyond a few steps, no residual changes the outcome.
        reach, middle = math.ceil(2 * after.size), round(edge)
        near = logic.minimum(logic.maximum(ring, middle - reach), middle + reach)
        inside, step = weighted_sum((side, near), (-side, middle)), 1 << min(bits, _DIGITS + 2)
        finely = weighted_sum((step, inside), (1, before.times(side, bits)))
        gained = add(logic.maximum(finely, side * at_edge), logic.maximum(inside, 0), times=-step)
        return weighted_sum((side, gained))

    return noted(result, replace(after, secret_bits=bits), compute)


def _note_whole_clamp(result: Value, x: Value, number: Number, side: int) -> Value:
    """For integers, such as a count of tokens, which the clamp has given fractional bits."""
    return _note_clamp(result, rescale(x, result.format), number, side) if result.scale else result


def _attach(value: Value, residual: Residual, secret: Callable[[], Value] | None) -> None:
    """For a value that fills its buffer. The secret parts are stored in the same order."""
    backend, layout = value.backend, value.layout

    def deferred(compute: Callable[[], Value], like: Value) -> Value:
        def laid_out() -> Value:
            with checks.proven():
                return primitives.lay_out(compute().expand(layout.shape), layout)

        return lazy.deferred(laid_out, backend, layout.shape, like.format)

    logit = residual.logit
    value.buffer.notes[_NOTE] = replace(
        residual,
        secret=deferred(secret, value.read_as(EXACT)) if secret else None,
        logit=deferred(lambda: logit, logit) if logit else None,
    )


def _is_within(ring: Value, size: int) -> Value:
    return logic.as_bit(add(logic.less(ring, size), logic.less(ring, 1 - size), times=-1))


def _times(left: Value, right: Value | int) -> Value:
    """The product of whole numbers."""
    if isinstance(right, int):
        return weighted_sum((right, left))
    return primitives.ring_product(Elementwise(), left, right)


def _away_from_zero(number: float) -> int:
    return round(number) or int(math.copysign(bool(number), number))
