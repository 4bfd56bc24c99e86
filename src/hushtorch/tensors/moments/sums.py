"""Recognises the sums, totals and maxima that make a moment. See Note [Moments]."""

import functools
import math
from collections.abc import Sequence

from torch import Tensor

from hushtorch.protocols.alarm_checks import SURELY_IN_RANGE
from hushtorch.ring.encoding import limit
from hushtorch.tensors.moments.record import (
    FINE_SQUARES,
    MEAN_BITS,
    NOTE,
    SMALL_WEIGHT,
    Bound,
    Kind,
    Moment,
    Note,
    add_up,
    deferred,
    derived,
    finest,
    format_for,
    is_in_use,
    kind_of,
    noted,
    resolve,
    stored,
    total_bound,
    weak,
)
from hushtorch.tensors.values import arithmetic, primitives
from hushtorch.tensors.values.arithmetic import Term, as_number
from hushtorch.tensors.values.call import current_call
from hushtorch.tensors.values.value import RING_LIMIT, Format, Number, Operand, Value

_SMALL_CONSTANT = 2.0**-10
"""Beside a larger constant, a square's lost digits do not change the root."""


def note_sum(result: Value, *terms: Term) -> Value:
    """Notes on the result that it is the sum of `factor * operand`, if that may be a moment."""
    for factor, each in terms:
        if isinstance(each, Value) and (-1 < factor < 1 or NOTE in each.buffer.notes):
            break
    else:
        return result  # Fast path: most sums have no term that could be part of a moment.
    secrets = [(factor, each) for factor, each in terms if factor and isinstance(each, Value)]
    if not result.scale or not secrets or not all(each.scale for _, each in secrets):
        return result
    publics = [(factor, as_number(each)) for factor, each in terms if not isinstance(each, Value)]
    if any(isinstance(each, Tensor) for _, each in publics):
        return result
    parts = [resolve(factor, each) for factor, each in secrets]
    if len(terms) == 1:
        return _note_multiple(result, secrets[0][1], *parts[0])
    constants = [factor * each for factor, each in publics if isinstance(each, Number)]
    moment = _sum(parts, sum(constants) if constants else None, result)
    return noted(result, moment) if moment else result


def note_maximum(result: Value, left: Operand, right: Operand) -> Value:
    """Notes a maximum of second moments, as AMSGrad takes, or of a root and an epsilon."""
    operands = [as_number(left), as_number(right)]
    kinds = {kind_of(each) for each in operands if not isinstance(each, Number)}
    if kinds & {Kind.COARSE, Kind.LOST} or (None in kinds and Kind.SECOND in kinds):
        return noted(result, Moment(Kind.LOST if Kind.COARSE not in kinds else Kind.COARSE))
    if kinds - {Kind.STORED} not in ({Kind.SECOND}, {Kind.ROOT}):
        return result
    parts = [resolve(1, each) for each in operands if isinstance(each, Value)]
    sources = [(factor, each) for factor, each in parts if isinstance(each, Moment)]
    floors = [each for each in operands if isinstance(each, Number)]
    size = max([*map(abs, floors), *(abs(factor) * each.bound.size for factor, each in sources)])
    format = format_for(size, result.format.precision)

    def compute() -> Value:
        pair = [each.times(factor, format) for factor, each in sources]
        ring_floors = [round(math.ldexp(each, format.scale)) for each in floors]
        pair += [primitives.constant(result_backend, each, format) for each in ring_floors]
        return primitives.larger(*pair)[0]

    result_backend, kind = result.backend, Kind.ROOT if Kind.ROOT in kinds else Kind.SECOND
    moment = derived(kind, compute, result, format, sources, {Bound(size): 1})
    return noted(result, moment) if moment else result


def note_total(result: Value, x: Value, dims: Sequence[int], factor: float = 1) -> Value:
    """Notes a sum of squared gradients over dimensions, times `factor`."""
    multiple, source = resolve(1, x) if current_call.get().on_gradients else (1, x)
    if not (isinstance(source, Moment) and source.kind in FINE_SQUARES and result.scale):
        return result
    size = math.prod(x.shape[dim] for dim in dims) * abs(factor * multiple) * source.bound.size
    format, shape = format_for(min(size, limit(result.scale)), x.format.precision), result.shape

    def compute() -> Value:
        # The fine terms' sum could overflow. What rounding took off them is small, and cannot.
        fine, parts = finest(x), [x]
        if fine.scale > x.scale:
            terms = [(1, fine), (-(1 << fine.scale - x.scale), x)]
            parts.append(primitives.combine(x.backend, terms, 0, x.shape, fine.format))
        totals = [(factor, stored(primitives.total(each, dims))) for each in parts]
        return primitives.reshape(add_up(totals, 0, format), shape)

    kind = Kind.TOTAL if factor == 1 else source.kind
    return noted(result, stored(deferred(compute, result, format), kind))


def note_stack(result: Value, parts: Sequence[Operand]) -> Value:
    """Notes a vector of totals of squares, which is about to be summed."""
    if result.ndim != 1 or any(kind_of(each) is not Kind.TOTAL for each in parts):
        return result
    resolved = [resolve(1, each) for each in parts if isinstance(each, Value)]
    totals = [(factor, each) for factor, each in resolved if isinstance(each, Moment)]
    size = max(abs(factor) * each.bound.size for factor, each in totals)
    format = format_for(size, result.format.precision)

    def stack() -> Value:
        return primitives.concatenate([each.times(f, format)[None] for f, each in totals], 0)

    return noted(result, stored(deferred(stack, result, format), Kind.TOTAL))


def _note_multiple(result: Value, operand: Value, factor: float, source: Moment | Value) -> Value:
    if result.buffer is operand.buffer:  # A power of two, which only changed the scale.
        return result
    if isinstance(source, Value) and source.format.extra_bits > source.format.precision:
        source = stored(source)  # The multiple has fewer bits, so it must keep the source.
    if isinstance(source, Moment) or abs(factor) < 1:
        result.buffer.notes[NOTE] = Note(result.layout, result.scale, factor, weak(source))
    return result


def _sum(
    parts: Sequence[tuple[float, Moment | Value]], constant: float | None, like: Value
) -> Moment | None:
    """The moment that these terms and this public constant add up to, if they make one."""
    kinds = {each.kind for _, each in parts if isinstance(each, Moment)}
    if kinds & {Kind.SQUARES, Kind.SECOND, Kind.TOTAL, Kind.COARSE, Kind.LOST}:
        return _sum_of_squares(parts, constant, like, kinds)
    moments = [each for _, each in parts if isinstance(each, Moment)]
    whole = [each for factor, each in parts if isinstance(each, Value) and abs(factor) >= 1]
    follows_fine = any(each.kind is Kind.FIRST and is_in_use(each) for each in moments)
    # AdaBelief squares g - m, which can be far smaller than m. An update, p - lr * m, is left out.
    is_unweighted = all(abs(factor) >= 1 for factor, _ in parts)
    is_deviation = is_unweighted and kinds == {Kind.FIRST} and current_call.get().on_gradients
    precision = like.format.precision
    if kinds == {Kind.ROOT} and len(parts) == 1:
        kind, root = Kind.ROOT, moments[0].fine
        assert root is not None
        extra_bits = arithmetic.extra_bits_after(parts[0][0], root.format.extra_bits)
        room = MEAN_BITS + arithmetic.extra_bits_after(constant) if constant else precision
        extra_bits = min(extra_bits, room, precision)
    elif Kind.ROOT not in kinds and not constant and (follows_fine or is_deviation or not whole):
        if not kinds and constant is None:
            return None
        kind, extra_bits = Kind.FIRST, max(MEAN_BITS, like.format.extra_bits)
    else:
        return None
    sources = [(f, each if isinstance(each, Moment) else stored(each)) for f, each in parts]
    format = Format(precision, precision + extra_bits)
    compute = functools.partial(add_up, sources, constant or 0, format)
    return derived(kind, compute, like, format, sources, {Bound(limit(format.scale)): 1})


def _sum_of_squares(
    parts: Sequence[tuple[float, Moment | Value]],
    constant: float | None,
    like: Value,
    kinds: set[Kind],
) -> Moment | None:
    precision = like.format.precision
    sources = [(factor, each) for factor, each in parts if _is_bounded(factor, each, precision)]
    moments = [(f, each if isinstance(each, Moment) else stored(each)) for f, each in sources]
    has_root = any(isinstance(each, Moment) and each.has_root for _, each in parts)
    is_weighted = any(abs(f) < SMALL_WEIGHT for f, each in moments if each.kind is not Kind.TOTAL)
    if len(sources) < len(parts):
        if current_call.get().on_gradients and kinds & {*FINE_SQUARES, Kind.LOST}:
            return Moment(Kind.LOST)
        # A multiple whose source is gone has a factor of 1 here, but it still has its note.
        is_mean = is_weighted and all(
            abs(factor) < 1 or (isinstance(each, Value) and NOTE in each.buffer.notes)
            for factor, each in parts
        )
        grows = has_root and sum(isinstance(each, Moment) for _, each in parts) > 1
        is_lost = Kind.LOST in kinds or grows or is_mean
        return Moment(Kind.LOST if is_lost and Kind.TOTAL not in kinds else Kind.COARSE)

    is_small = constant is not None and abs(constant) < _SMALL_CONSTANT
    if Kind.TOTAL in kinds:
        kind = Kind.TOTAL
    elif kinds != {Kind.SQUARES} or has_root or is_small or (is_weighted and constant is None):
        kind = Kind.SECOND
    else:
        kind = Kind.SQUARES
    weights = {Bound(abs(constant)): 1.0} if constant else {}
    for factor, each in moments:
        if factor < 0 and kind is Kind.SECOND and kind_of(each.square_of or 0) is Kind.FIRST:
            continue  # A variance, v - m * m, is no larger than v.
        for bound, weight in ({each.bound: 1} if each.is_computed else each.weights).items():
            weights[bound] = weights.get(bound, 0) + factor * weight
    if total_bound(weights) > limit(like.scale):  # The ordinary result has to fit too.
        weights = {Bound(limit(like.scale)): 1}
    # A check may refuse values just below the limit. No gradient comes near it, but data may.
    margin = 1 if current_call.get().on_gradients else RING_LIMIT / SURELY_IN_RANGE
    format = format_for(total_bound(weights) * margin, precision)
    compute = functools.partial(add_up, moments, constant or 0, format)
    moment = derived(kind, compute, like, format, moments, weights)
    is_lost = kind is not Kind.SQUARES and (is_weighted or current_call.get().on_gradients)
    return moment or Moment(Kind.LOST if is_lost else Kind.COARSE)


def _is_bounded(factor: float, source: Moment | Value, precision: int) -> bool:
    """Whether a term leaves room for a square's digits."""
    if isinstance(source, Value):
        return source.scale >= 2 * precision
    if source.kind is Kind.STORED and source.fine and abs(factor) < 1:
        return source.fine.scale >= 2 * precision - 2  # A plain sum's scale falls as it grows.
    return source.kind not in (Kind.FIRST, Kind.ROOT, Kind.COARSE, Kind.LOST)
