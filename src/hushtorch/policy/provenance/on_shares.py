"""The provenance of a primitive's results. One that has no case here rests on all its operands."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from hushtorch import protocols
from hushtorch.policy.provenance import id_maps, risks, rules, share_steps
from hushtorch.policy.provenance.dependence import Dependence, Narrowing, RowRisk
from hushtorch.policy.provenance.id_maps import StridedView, whole_view
from hushtorch.policy.provenance.record import Provenance, SeenOperand
from hushtorch.policy.provenance.steps import StepHistory
from hushtorch.protocols import Primitive
from hushtorch.ring.bilinear import Bilinear, Convolution, Elementwise, Matmul
from hushtorch.ring.words import Shape

_Public = NDArray[Any]


def of_run(
    primitive: Primitive,
    inputs: Sequence[tuple[Provenance, StridedView]],
    payload: Sequence[Tensor],
    step_id: bytes,
) -> Callable[[Shape], Provenance]:
    """Gives that of a result from its shape, which is known once it has been computed."""
    if isinstance(primitive, share_steps.KEEPS_VALUE) and inputs:
        whole, view = inputs[0]
        if id_maps.is_all_of(
            view, whole.stored
        ):  # A check takes it flat, which would lose its axes.
            return lambda shape: whole
    operands = [whole.seen(view) for whole, view in inputs]
    factor = getattr(primitive, "factor", None)
    primitive = primitive.map if isinstance(primitive, protocols.CheckedMap) else primitive
    # The payload of `Share` is a secret.
    public = [each.cpu().numpy() for each in payload[: primitive.public_operands]]
    try:
        if len(payload) != primitive.public_operands and operands:
            raise ValueError("the rules know of no such operands")
        dependence = _dependence(primitive, operands, public)
        history = share_steps.history_of(primitive, operands, public, step_id, factor)
    except (ValueError, IndexError, TypeError):  # It is too large to follow, or will fail.
        dependence = rules.untracked([each.dependence for each in operands])
        history = share_steps.of_any(primitive, operands, step_id)
    if factor == 0:
        dependence = dependence.nothing(dependence.shape)
    return functools.partial(stored, dependence, history)


def stored(dependence: Dependence, history: StepHistory, shape: Shape) -> Provenance:
    """For a result of this shape. It may have leading axes of its own, as `LeadingDigit`'s has."""
    if shape != dependence.shape:
        own = dependence.shape
        fits = math.prod(shape) == math.prod(own) or shape[len(shape) - len(own) :] == own
        dependence = dependence.viewed(whole_view(shape)) if fits else dependence.untracked(shape)
    return Provenance(dependence, history, whole_view(shape))


def _dependence(
    primitive: Primitive, operands: Sequence[SeenOperand], public: Sequence[_Public]
) -> Dependence:
    values = [each.dependence for each in operands]
    match primitive:
        case protocols.Combine(shape, multiples):
            terms = zip(multiples, values, strict=True)
            used = [each if multiple else each.nothing(()) for multiple, each in terms]
            result = rules.elementwise(used, shape, "sum")
            return result._replace(is_constant=True) if _are_constant(operands) else result
        case protocols.Multiply(form):
            return _product(form, *operands)
        case protocols.Truncate() | protocols.Lookup() | protocols.LeadingDigit():
            (value,) = values
            return value
        case protocols.Select():
            return _product(Elementwise(), *operands)
        case protocols.Compare(relation):
            result = rules.elementwise(values, kind="extreme" if relation == "max" else "other")
            return result._replace(is_condition=relation != "max")
        case protocols.Sum(dims):
            return rules.reduced(values[0], dims or range(len(values[0].shape)))
        case protocols.PublicProduct(form, public_on_left):
            return _public_product(form, values[0], public[0], public_on_left)
        case protocols.WideMultiply():
            form = Elementwise()
            terms_ = rules.weighted(values[0], public[0]) if public else _product(form, *operands)
            return rules.reduced(terms_, range(len(terms_.shape))) if primitive.sums else terms_
        case protocols.Concatenate(dim):
            return rules.concatenated(values, dim)
        case protocols.Take():
            return rules.taken(values[0], public[0])
        case protocols.Place(strides, offset, adds):
            return rules.placed(values[0], (values[1].shape, strides, offset), values[1], adds)
        case protocols.Put(adds):
            return rules.scattered(values[0], public[0], values[1].reshaped(public[0].shape), adds)
        case protocols.Bitwise(gate):
            if gate != "xor":  # It can filter rows, as a product can.
                return _product(Elementwise(), *operands)
            return rules.elementwise(values)
        case protocols.Ranks():
            return rules.mixed_along(values[0], 0, values[0].shape)
        case protocols.MaximumAndWinner():
            return rules.reduced(values[0], [0], is_extreme=True).reshaped(values[0].shape[1:])
        case protocols.Maximum():
            return rules.reduced(values[0], [0], is_extreme=True)
        case protocols.Shuffle():
            return rules.mixed_along(values[0], 0, values[0].shape)
        case protocols.Sort() | protocols.PrefixSum():
            return _sorted(primitive, *values)
    if isinstance(primitive, share_steps.KEEPS_VALUE):
        return values[0]
    if not primitive.reads_operands:
        is_dropout = (
            isinstance(primitive, protocols.Bernoulli)
            and primitive.chance >= rules.LEAST_CHANCE * 2**63
        )
        drawn = rules.elementwise([each.nothing(()) for each in values], ())
        return drawn._replace(is_constant=is_dropout, is_bound=is_dropout)
    return rules.untracked(values)


def _are_constant(operands: Sequence[SeenOperand]) -> bool:
    """Or a repeat of one number, which can weight no row above another either."""
    return all(e.dependence.is_constant or math.prod(e.as_factor.shape) == 1 for e in operands)


def _product(form: Bilinear, left: SeenOperand, right: SeenOperand) -> Dependence:
    shape = form.shape(left.view[0], right.view[0])
    if isinstance(form, Elementwise):
        return rules.product(left.as_factor, right.as_factor, RowRisk.SECRET_WEIGHTS, shape)
    if isinstance(form, Matmul):
        return rules.matmul(left.dependence, right.dependence, RowRisk.SECRET_WEIGHTS)
    return _convolution(form, left.dependence, right.dependence)


def _public_product(
    form: Bilinear, value: Dependence, public: _Public, is_left: bool
) -> Dependence:
    if isinstance(form, Elementwise):
        return rules.weighted(value, public)
    if isinstance(form, Matmul):
        if is_left:
            return rules.matmul(public, value, RowRisk.WEIGHTS)
        return rules.matmul(value, public, RowRisk.WEIGHTS)
    pair = Dependence(public.shape), value
    return _convolution(form, *(pair if is_left else pair[::-1]))._replace(is_bound=True)


def _convolution(form: Convolution, left: Dependence, right: Dependence) -> Dependence:
    if form.computes != "weight":
        return rules.elementwise(
            [left.untracked(), rules.by_sample(right, form.result)], form.result
        )
    batches = [rules.by_sample(each, each.shape[:1]) for each in (left, right)]
    terms = rules.product(batches[0], batches[1], RowRisk.SECRET_WEIGHTS)
    return rules.reduced(terms, [0]).untracked(form.result)


def _sorted(
    primitive: Primitive, keys: Dependence, rows: Dependence, queries: Dependence | None = None
) -> Dependence:
    (lanes, count), width = keys.shape, rows.shape[2]
    # Each word of a result may come from any word of its row.
    words = [keys.unsqueezed(2), rules.mixed_along(rows, 2, (lanes, count, 1))]
    table = rules.elementwise(words, (lanes, count, 1))
    if queries is None:
        return rules.mixed_along(table, 1, (lanes, count, 2 + width))
    shape = (*queries.shape, width)
    result = rules.elementwise([rules.reduced(table, [1]), queries.unsqueezed(2)], shape)
    if queries.rows.own is None and id_maps.varies(table.rows.own, [1]):
        risk = RowRisk.EXTREME if isinstance(primitive, protocols.FindRows) else RowRisk.CONDITION
        result = risks.narrowed(result, Narrowing(1, risk))
    return result._replace(is_bound=True)
