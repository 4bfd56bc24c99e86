"""The provenance of an ATen op's results. One that has no case here rests on all its operands.

Only a tensor with no taint label is ever read, and those are public.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hushtorch.policy.provenance import id_maps, pointer_steps, risks, rules, step_text, steps
from hushtorch.policy.provenance.dependence import Dependence, Narrowing, RowRisk
from hushtorch.policy.provenance.id_maps import StridedView
from hushtorch.policy.provenance.pointer_steps import public_array
from hushtorch.policy.provenance.record import Provenance, SeenOperand
from hushtorch.policy.provenance.steps import ListedStep, StepHistory, StepOperand
from hushtorch.ring.words import Shape
from hushtorch.runtime.aten import guards, templates
from hushtorch.runtime.aten.allowed import is_view
from hushtorch.runtime.aten.execution import PreparedCall
from hushtorch.torch_internals import schema_of


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ELEMENTWISE = _names("_to_copy clone floor_divide native_dropout native_dropout_backward")
_CONSTANT = _names("zero fill zeros_like ones_like full_like new_zeros new_ones new_full")
_DRAWS = _names("empty_like new_empty rand_like randn_like bernoulli normal uniform random")
_COMPARISONS = _names("lt le gt ge eq ne")
_LOGICAL = _names(
    "_to_copy clone logical_and logical_or logical_not bitwise_and bitwise_or bitwise_not"
)
_SUMS = _names(
    "sum mean nansum prod var std var_mean std_mean any all count_nonzero linalg_vector_norm"
)
_EXTREMES = _names(
    "max min amax amin aminmax argmax argmin median nanmedian mode kthvalue logsumexp"
)
_ALONG_A_DIM = _names(
    "_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data cumsum cumprod "
    "logcumsumexp cummax cummin sort topk"
)
_GATHERS = _names("index index_select gather take flip roll repeat")
_PRODUCTS = _names("mm bmm mv dot addmm addmv baddbmm")
_BY_SAMPLE = _names("convolution max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d")
_LOSSES = _names(
    "nll_loss_forward mse_loss smooth_l1_loss huber_loss binary_cross_entropy "
    "binary_cross_entropy_with_logits"
)
_SUMS_AFTER_FIRST = _names(
    "convolution_backward native_batch_norm native_batch_norm_backward _native_batch_norm_legit "
    "native_layer_norm_backward native_group_norm_backward"
)
_KEEPS_ZEROS = _names("add sub neg mul round _to_copy clone sum mean")
_LARGEST_GATHER = 1 << 25


class CallResult(NamedTuple):
    dependence: Dependence
    history: StepHistory
    name: str

    @property
    def anywhere(self) -> Provenance:
        """For memory that it shares with an operand in a way that is not followed."""
        return Provenance(self.dependence, self.history, ((), (), 0)).of_anything()

    def in_new(self, view: StridedView, dtype: torch.dtype, is_first: bool = True) -> Provenance:
        """For a tensor that is all of its memory."""
        shape, strides, offset = view
        order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        dense = id_maps.whole_view(tuple(shape[axis] for axis in order))[1]
        if offset or any(strides[a] != dense[i] and shape[a] > 1 for i, a in enumerate(order)):
            return self.anywhere
        return Provenance(self._shaped(shape, is_first).permuted(order), self.history, view, dtype)

    def written(self, view: StridedView, dtype: torch.dtype, before: Provenance) -> Provenance:
        """For all the memory of an operand that the op writes to."""
        if before.dtype is not dtype:
            return self.anywhere
        if math.prod(before.stored[0]) == math.prod(view[0]):
            return self.in_new(view, dtype, is_first=False)
        old, new = before.dependence, self._shaped(view[0], is_first=False)
        try:
            value = rules.scattered(old, id_maps.positions_of(view), new, adds=False)
        except ValueError:
            value = rules.untracked([old, new], old.shape)
        except IndexError:
            return self.anywhere
        operands = (
            StepOperand(before.history.last, before.stored, before.stored),
            StepOperand(self.history.last, view, view),
        )
        step = ListedStep(f"write($1, into=$0{step_text.of_view(before.stored, view)})", operands)
        history = steps.extended([before.history, self.history], self.history.last + b"w", step)
        return before._replace(dependence=value, history=history)

    def _shaped(self, shape: Shape, is_first: bool) -> Dependence:
        value = self.dependence
        if not is_first and self.name in _SUMS_AFTER_FIRST:
            value = rules.reduced(value.untracked(), [])
        try:
            return value.reshaped(shape)
        except ValueError:
            return value.untracked(shape)


def of_call(
    prepared: PreparedCall,
    operands: Sequence[SeenOperand | Tensor],
    numbers: Sequence[templates.Scalar],
    step_id: bytes,
) -> CallResult:
    """Each of `operands` is a view of a labelled tensor, or else a public tensor."""
    name = prepared.template.name.removesuffix("_")
    labelled = [each for each in operands if isinstance(each, SeenOperand)]
    arguments = _arguments(prepared, operands, numbers)
    values = [each.dependence for each in labelled]
    reads_memory = is_view(prepared.op) or "as_strided" in name
    if reads_memory or (name not in _KEEPS_ZEROS and any(e.has_signed_zeros for e in values)):
        dependence = rules.untracked(values).everything()
    else:
        try:
            dependence = _dependence(prepared, name, arguments)
        except (ValueError, IndexError, TypeError, KeyError, AttributeError, RuntimeError):
            dependence = rules.untracked(values)
        if name in _SUMS | _PRODUCTS and not dependence.has_rows and any(map(_may_be_nan, values)):
            dependence = rules.untracked(values).everything()
        if any(not each.tables <= dependence.tables or each.is_unknown for each in values):
            labels = [each.nothing(()) for each in values]
            dependence = rules.elementwise([dependence, *labels], dependence.shape)
    return CallResult(
        dependence, pointer_steps.history_of(name, arguments, labelled, step_id), name
    )


def _may_be_nan(value: Dependence) -> bool:
    """Zero times infinity is NaN, so a sum of rows with the weight 0 still tells of them."""
    return value.has_rows or value.has_signed_zeros


def _arguments(
    prepared: PreparedCall, operands: Sequence[Any], numbers: Sequence[templates.Scalar]
) -> dict[str, Any]:
    def filled(item: Any) -> Any:
        if isinstance(item, templates.Items):
            return [*map(filled, item.items)]
        if isinstance(item, templates.Operand):
            return operands[item.index]
        return templates.decode(numbers[item.index] if isinstance(item, templates.Number) else item)

    given = dict(zip(_argument_names(prepared), prepared.template.args, strict=False))
    given |= prepared.template.kwargs
    # The rules go by position, and keywords may come in any order.
    return {name: filled(given[name]) for name in _argument_names(prepared) if name in given}


@functools.lru_cache(maxsize=1024)
def _argument_names(prepared: PreparedCall) -> list[str]:
    return [each.name for each in schema_of(prepared.op).arguments]


def _dependence(prepared: PreparedCall, name: str, arguments: dict[str, Any]) -> Dependence:
    first, *rest = [each for key, each in arguments.items() if key != "out"]
    tensors = [each for each in (first, *rest) if isinstance(each, SeenOperand | Tensor)]
    results = prepared.template.results
    shape = results[0].shape if results and results[0] else None
    listed = [each for item in (first, *rest) if isinstance(item, list) for each in item]
    if name not in ("cat", "stack", "index") and any(isinstance(e, SeenOperand) for e in listed):
        raise ValueError("a list of tensors is not followed")
    if any(isinstance(each, Tensor) and each.is_sparse for each in tensors):
        raise ValueError("a sparse tensor is not followed")
    if name in _CONSTANT | _DRAWS and len(tensors) == 1 and not _reads_self(name, prepared):
        is_dropout = name == "bernoulli" and arguments.get("p", 0.5) >= rules.LEAST_CHANCE
        return (
            _of(first)
            .nothing(())
            ._replace(is_constant=name in _CONSTANT or is_dropout, is_bound=is_dropout)
        )
    if name == "_assert_async":  # Nothing that comes of it is ever released unless it is true.
        is_true = pointer_steps.is_check(first)
        return _of(first).nothing(())._replace(is_constant=True) if is_true else _of(first)
    if name == "copy":
        return rules.elementwise([_of(rest[0])], _of(first).shape)
    if name == "mul":
        return _product(first, rest[0])
    if name in ("where", "masked_fill") and isinstance(
        mask := arguments.get("condition", arguments.get("mask")), Tensor
    ):
        chosen, other = (rest[0], rest[1]) if name == "where" else (rest[1], first)
        parts = [
            rules.weighted(_of(chosen), public_array(mask)),
            rules.weighted(_of(other), ~public_array(mask)),
        ]
        return rules.elementwise(parts)
    if name == "div" and isinstance(rest[0], Tensor) and isinstance(first, SeenOperand):
        with np.errstate(all="ignore"):
            return rules.weighted(
                first.dependence, 1 / np.minimum(np.abs(public_array(rest[0]) * 1.0), 1e300)
            )
    if name in _SUMS | _EXTREMES and len(tensors) == 1:
        dims = arguments.get("dim")
        if dims is None and "dim" in _argument_names(prepared) and name in ("mode", "kthvalue"):
            dims = -1
        dims = [dims] if isinstance(dims, int) else dims or range(len(_of(first).shape))
        is_extreme = name in _EXTREMES or not 0 <= arguments.get("ord", 2) <= 2
        return rules.reduced(_of(first), dims, is_extreme)
    if name in _ELEMENTWISE or torch.Tag.pointwise in prepared.op.tags:
        return _elementwise(name, [*map(_of, tensors)], arguments.get("dtype"))
    if name in _ALONG_A_DIM:
        value = rules.elementwise([*map(_of, tensors)])
        return rules.mixed_along(value, arguments.get("dim", -1), shape or value.shape)
    if name in _GATHERS:
        return _gathered(prepared, arguments)
    if name in ("cat", "stack"):
        parts, dim = [*map(_of, first)], arguments.get("dim", 0)
        if name == "stack":
            parts = [each.unsqueezed(dim % (len(each.shape) + 1)) for each in parts]
        return rules.concatenated(parts, dim)
    if name in _PRODUCTS:
        result = _matmul(*tensors[-2:])
        return rules.elementwise([result, *map(_of, tensors[:-2])], result.shape)
    if name in _BY_SAMPLE and shape and len(shape) > 2:
        weights = [_of(each).untracked() for each in tensors[1:]]
        return rules.elementwise([rules.by_sample(_of(first), shape), *weights], shape)
    if name in _LOSSES and arguments.get("reduction", 1):
        return _loss([*map(_of, tensors)])
    raise ValueError("no rule follows this op")


def _reads_self(name: str, prepared: PreparedCall) -> bool:
    """As bernoulli(p) and normal(mean) do, and their in-place forms do not."""
    return name in ("bernoulli", "normal") and not prepared.template.name.endswith("_")


def _of(argument: Any) -> Dependence:
    if isinstance(argument, SeenOperand):
        return argument.dependence
    return Dependence(tuple(argument.shape) if isinstance(argument, Tensor) else ())


def _elementwise(name: str, values: Sequence[Dependence], dtype: object) -> Dependence:
    is_extreme = name in ("maximum", "minimum", "fmax", "fmin")
    kind: risks.MergeKind = (
        "sum" if name in ("add", "sub") else "extreme" if is_extreme else "other"
    )
    result = rules.elementwise(values, kind=kind)
    return result._replace(
        is_constant=all(each.is_constant for each in values) and "dropout" not in name,
        is_bound=result.is_bound or "dropout" in name,
        is_condition=name in _COMPARISONS or (name in _LOGICAL and values[0].is_condition),
        has_signed_zeros=result.has_signed_zeros and dtype is not torch.int64,
    )


def _product(left: Any, right: Any) -> Dependence:
    if isinstance(left, SeenOperand) and isinstance(right, SeenOperand):
        shape = np.broadcast_shapes(left.view[0], right.view[0])
        return rules.product(left.as_factor, right.as_factor, RowRisk.WEIGHTS, shape)
    value, public = (left, right) if isinstance(left, SeenOperand) else (right, left)
    weights = public_array(public)
    result = rules.weighted(_of(value), weights)
    has_zeros = _of(value).has_signed_zeros or (_of(value).has_rows and not weights.all())
    return result._replace(has_signed_zeros=has_zeros)


def _matmul(left: SeenOperand | Tensor, right: SeenOperand | Tensor) -> Dependence:
    ours, theirs = (
        e.dependence if isinstance(e, SeenOperand) else public_array(e) for e in (left, right)
    )
    shape = (*ours.shape[:-1], *theirs.shape[-1:][: len(theirs.shape) - 1])
    if len(ours.shape) == 1:
        ours = ours.unsqueezed(0) if isinstance(ours, Dependence) else ours[None]
    if len(theirs.shape) == 1:
        theirs = theirs.unsqueezed(1) if isinstance(theirs, Dependence) else theirs[:, None]
    if not (isinstance(ours, Dependence) or isinstance(theirs, Dependence)):
        return Dependence(shape)
    return rules.matmul(ours, theirs, RowRisk.WEIGHTS).reshaped(shape)


def _gathered(prepared: PreparedCall, arguments: dict[str, Any]) -> Dependence:
    """Runs the op itself on the maps, if its indices are public."""
    if "out" in arguments:
        raise ValueError("the maps must not be written there")
    (_, source), *rest = arguments.items()
    indices = [e for _, item in rest for e in (item if isinstance(item, list) else [item])]
    if private := [each.dependence for each in indices if isinstance(each, SeenOperand)]:
        result = rules.untracked([_of(source), *private])
        is_of_rows = _of(source).rows.own is not None
        return risks.narrowed(result, Narrowing(1, RowRisk.CONDITION)) if is_of_rows else result
    options = templates.map_tensors(Tensor.cpu, dict(rest))
    value, results, maps = _of(source), prepared.template.results, []
    if results and results[0] and math.prod(results[0].shape) > _LARGEST_GATHER:
        raise id_maps.MapTooLargeError
    for own in value.rows.own, value.columns.own:
        ids = torch.tensor(id_maps.NO_ID) if own is None else torch.from_numpy(own.copy())
        moved = guards.guarded(prepared.op)(ids.expand(value.shape), **options)
        maps.append(id_maps.compact(moved.numpy()))
    return value.with_maps(tuple(moved.shape), *maps).in_part()


def _loss(values: Sequence[Dependence]) -> Dependence:
    """A sum of one term for each sample. Public weights may leave any of them out."""
    totals = [rules.reduced(each, range(len(each.shape))).untracked() for each in values]
    return rules.elementwise(totals, ())._replace(is_bound=True)
