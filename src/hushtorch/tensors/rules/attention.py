"""Attention, and the fused layers that torch uses for a Transformer in eval mode."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hushtorch.ring import encoding
from hushtorch.ring.bilinear import Matmul
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.operands import to_operand
from hushtorch.tensors.rules.statistics import as_tensor_like
from hushtorch.tensors.rules.table import aten, composite, on_values, tensor_rule
from hushtorch.tensors.values import segments
from hushtorch.tensors.values.arithmetic import minus_infinity, real_format
from hushtorch.tensors.values.primitives import rounded_product
from hushtorch.tensors.values.value import Value
from hushtorch.torch_internals import OpOverload


@composite(aten.scaled_dot_product_attention.default)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    multiply: Callable[..., Tensor] = _for_each_group if enable_gqa else operator.call
    scores = multiply(partial(_scores, scale=_scale(query, scale)), query, key)
    weights = _masked_softmax(scores, _causal_mask(scores) if is_causal else attn_mask)
    return multiply(torch.matmul, functional.dropout(weights, dropout_p), value)


@tensor_rule(aten._scaled_dot_product_flash_attention_for_cpu.default)
def fused_attention(
    op: OpOverload,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Under `vmap`, torch picks this kernel before `attention` sees the call. It has no dropout."""
    scores = _for_each_group(partial(_scores, scale=_scale(query, scale)), query, key)
    mask = _causal_mask(scores) if is_causal else attn_mask
    result = _for_each_group(torch.matmul, _masked_softmax(scores, mask), value)
    return result, _masked(scores, mask).logsumexp(-1)


@tensor_rule(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def fused_attention_backward(
    op: OpOverload,
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    scale, groups = _scale(query, scale), key.shape[-3]
    scores = _for_each_group(partial(_scores, scale=scale), query, key)
    weights = _masked_softmax(scores, _causal_mask(scores) if is_causal else attn_mask)
    for_weights = _for_each_group(torch.matmul, grad, value.mT)
    for_scores = weights * (for_weights - (grad * result).sum(-1, keepdim=True)) * scale
    return (
        _for_each_group(torch.matmul, for_scores, key),
        _grouped(for_scores, groups).mT @ _grouped(query, groups),
        _grouped(weights, groups).mT @ _grouped(grad, groups),
    )


def _for_each_group(multiply: Callable[..., Tensor], rows: Tensor, common: Tensor) -> Tensor:
    """Heads that have their keys and values in common go as one, so those are opened once."""
    result = multiply(_grouped(rows, common.shape[-3]), common)
    return result.reshape(*result.shape[:-3], *rows.shape[-3:-1], result.shape[-1])


def _grouped(rows: Tensor, groups: int) -> Tensor:
    return torch.unflatten(rows, -3, (groups, -1)).flatten(-3, -2)


def _scale(query: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if scale is None else scale


def _causal_mask(scores: Tensor) -> Tensor:
    return torch.ones(scores.shape[-2:], dtype=torch.bool).tril()


def _scores(query: Tensor, key: Tensor, scale: float) -> Tensor:
    """Where no gradient is needed, the product's own truncation applies the scale."""
    needs_grad = torch.is_grad_enabled() and (query.requires_grad or key.requires_grad)
    if needs_grad or not (0 < scale <= 1 and query.numel() and query.shape[:-2] == key.shape[:-2]):
        return query @ key.mT * scale
    batches = [each.flatten(0, -3) if each.ndim > 2 else each[None] for each in (query, key)]
    with on_values(aten.bmm.default, query, key):
        left, right = map(to_operand, batches)
        if isinstance(left, Value) and isinstance(right, Value):
            format = real_format(left)
            if left.format == right.format == format:
                factor = math.ldexp(scale, -format.scale)
                multiply = partial(rounded_product, Matmul(), factor=factor, format=format)
                right = right.movedim(1, 2)
                scores = segments.product(left, right, multiply) or multiply(left, right)
                return as_tensor_like(scores, query, (*query.shape[:-1], key.shape[-2]))
    return query @ key.mT * scale


def _masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return scores
    return scores.masked_fill(~mask, -math.inf) if mask.dtype is torch.bool else scores + mask


def _masked_softmax(scores: Tensor, mask: Tensor | None) -> Tensor:
    """As in torch, a row that is all -inf gives zeros, and one that is all finfo.min is uniform."""
    masked = _masked(scores, mask)
    if mask is None or not mask.numel():
        return masked.softmax(-1)
    known = mask._read() if isinstance(mask, EncodedTensor) else mask
    if isinstance(known, Value):
        if mask.dtype is torch.bool or known.buffer.has_infinity:
            weights: Tensor = aten._safe_softmax(masked, -1)
            return weights
        if known.buffer.mask_size >= encoding.limit(0):
            stand_in = minus_infinity(real_format(known).precision)
            is_absorbed = mask.amax(-1, keepdim=True) < stand_in / 2
            masked = masked - masked.detach() * is_absorbed
        return masked.softmax(-1)
    largest = known.amax(-1, keepdim=True)
    if mask.dtype is torch.bool:
        return masked.softmax(-1) * largest
    if (is_absorbed := largest <= -encoding.limit(0)).any():  # A float sum would lose the scores.
        masked = masked - masked.detach() * is_absorbed
    return masked.softmax(-1) * (largest > -math.inf)


@tensor_rule(aten._native_multi_head_attention.default)
def multi_head(
    op: OpOverload | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    averages_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    if query is key is value:  # One product opens the input once, and keeps the weight's opening.
        projected = functional.linear(query, in_weight, in_bias).chunk(3, -1)
    else:
        parts = (query, key, value), in_weight.chunk(3), in_bias.chunk(3)
        projected = tuple(map(functional.linear, *parts))
    query, key, value = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in projected)
    scores = _scores(query, key, 1 / math.sqrt(width // heads))
    if mask is not None:
        is_padding = mask_type == 1
        scores = scores.masked_fill((mask[:, None, None] if is_padding else mask) != 0, -math.inf)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return result, None
    return result, weights.mean(1) if averages_weights else weights


@tensor_rule(aten._transformer_encoder_layer_fwd.default)
def encoder_layer(op: OpOverload, x: Tensor, *args: Any) -> Tensor:
    projections, (uses_gelu, is_norm_first, epsilon) = args[:6], args[6:9]
    first_norm, second_norm, widen, narrow = args[9:11], args[11:13], args[13:15], args[15:17]
    mask, mask_type = (*args[17:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        return multi_head(None, x, x, x, *projections, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed_forward(x: Tensor) -> Tensor:
        activation = functional.gelu if uses_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *widen)), *narrow)

    for block, (weight, bias) in (attend, first_norm), (feed_forward, second_norm):
        if is_norm_first:
            x = x + block(functional.layer_norm(x, x.shape[-1:], weight, bias, epsilon))
        else:
            x = functional.layer_norm(x + block(x), x.shape[-1:], weight, bias, epsilon)
    return x


@tensor_rule(aten._nested_tensor_from_mask_left_aligned.default)
def is_left_aligned(op: OpOverload, x: Tensor, mask: Tensor) -> bool:
    """Keeps TransformerEncoder off its path for nested tensors, whose shapes are the lengths."""
    return False
