"""Each row's own gradient, from each layer's input and the gradient of its output."""

import collections
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from hushtorch.errors import UsageError
from hushtorch.torch_internals import BatchNormBase, TorchDispatchMode, tree_leaves
from hushtorch.training.private.sums import MOST_WIDTH, OuterProduct
from hushtorch.training.samples import ModelInputs, outputs_of
from hushtorch.wording import listed

_LAYERS = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Embedding),
    *(nn.LayerNorm, nn.GroupNorm, nn.RMSNorm),
)
_FREEZE = "Freeze it with requires_grad_(False)"


class LayerCall(NamedTuple):
    layer: Any
    inputs: Tensor
    outputs: Tensor


class RowGradients(NamedTuple):
    parts: list[OuterProduct]
    parameters: list[Tensor]
    """What the parts stand for, in order: first each part's own, or else one flat run of them."""
    factored: int
    """How many parts are those of a linear layer, with its weight and then any bias."""


class _RefusingDraws:
    """A mixin, because a mode that defines `__torch_dispatch__` itself imports the compiler."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **(kwargs or {}))
        before, result = torch.get_rng_state(), op(*args, **(kwargs or {}))
        if not torch.equal(before, torch.get_rng_state()):
            raise UsageError(
                "with privacy, dropout's masks are secret, so gradient checkpointing cannot draw "
                "them again in the backward pass. Turn it off, as with "
                "model.gradient_checkpointing_disable(), or set the dropout to 0."
            )
        return result


class _WithoutDraws(_RefusingDraws, TorchDispatchMode):
    pass


def forward(model: nn.Module, inputs: ModelInputs) -> tuple[Tensor, list[LayerCall]]:
    """The outputs, and each call of a layer that is trained."""
    calls = []

    def record(layer: nn.Module, given: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
        # The copies are free on shares, and keep a later op from changing these in place.
        calls.append(LayerCall(layer, given[0].detach().clone(), outputs))
        return outputs.clone()

    hooks = [each.register_forward_hook(record) for each in model.modules() if _trained(each)]
    try:
        return outputs_of(model, inputs), calls
    finally:
        for hook in hooks:
            hook.remove()


def backward(calls: Sequence[LayerCall], outputs: Tensor, gradient: Tensor) -> RowGradients:
    """A linear layer on a matrix keeps its two factors. Any other gradient is multiplied out."""
    found = torch.autograd.grad(outputs, [c.outputs for c in calls], gradient, allow_unused=True)
    uses = collections.Counter(id(p) for call in calls for p in _trained(call.layer).values())
    parts, parameters, dense = [], list[Tensor](), dict[Tensor, Tensor]()
    for (layer, inputs, _), own in zip(calls, found, strict=True):
        if own is None:
            continue
        trained = _trained(layer)
        is_matrix = isinstance(layer, nn.Linear) and inputs.ndim == 2 and "weight" in trained
        is_alone = all(uses[id(each)] == 1 for each in trained.values())
        if is_matrix and is_alone and max(layer.weight.shape) < MOST_WIDTH:
            parts.append(OuterProduct(own, inputs, "bias" in trained))
            parameters += [trained[name] for name in ("weight", "bias") if name in trained]
            continue
        with torch.no_grad():
            for name, parameter in trained.items():
                rows = _dense(layer, name, inputs, own).reshape(len(outputs), parameter.numel())
                dense[parameter] = dense[parameter] + rows if parameter in dense else rows
    factored = len(parts)
    if dense:
        parts += map(OuterProduct, torch.cat([*dense.values()], 1).split(MOST_WIDTH, 1))
    return RowGradients(parts, [*parameters, *dense], factored)


def joined(chunks: Sequence[RowGradients]) -> RowGradients:
    """From the gradients of consecutive runs of rows, those of all the rows."""
    if len(chunks) == 1:
        return chunks[0]
    parts = []
    for own in zip(*(each.parts for each in chunks), strict=True):
        rights = [each.right for each in own if each.right is not None]
        left, right = torch.cat([each.left for each in own]), torch.cat(rights) if rights else None
        parts.append(OuterProduct(left, right, own[0].has_bias))
    return chunks[0]._replace(parts=parts)


def some_rows(inputs: ModelInputs, rows: Tensor | slice) -> ModelInputs:
    if isinstance(inputs, Tensor):
        return inputs[rows]
    return {name: each[rows] for name, each in inputs.items()}


def by_parameter(
    gradients: RowGradients, sums: Sequence[Any], concatenate: Callable[[Any, int], Any]
) -> Iterator[tuple[Tensor, Any]]:
    """Cuts a matrix for each part, of tensors or of values, into each parameter's own."""
    parameters = iter(gradients.parameters)
    for part, total in zip(gradients.parts[: gradients.factored], sums, strict=False):
        weight = next(parameters)
        yield weight, total[:, : weight.shape[1]]
        if part.has_bias:
            yield next(parameters), total[:, -1]
    if rest := sums[gradients.factored :]:
        flat = concatenate(rest, 0)
        for parameter in parameters:
            yield parameter, flat[: parameter.numel()]
            flat = flat[parameter.numel() :]


def require_clippable(stand_in: nn.Module, inputs: ModelInputs) -> None:
    """Refuses a model whose rows mix, or whose gradients `backward` would get wrong.

    It tries the stand-in on a few made-up rows, which differ in the first.
    """
    for name, layer in stand_in.named_modules():
        subject = f"the {type(layer).__name__} {name or 'model'!r}"
        if isinstance(layer, BatchNormBase) and (layer.training or layer.running_mean is None):
            raise UsageError(
                f"with privacy, rows must not mix, and {subject} mixes them. Use nn.LayerNorm or "
                "nn.GroupNorm, or freeze it and put it in eval mode."
            )
        if getattr(layer, "track_running_stats", False) and layer.training:
            raise UsageError(
                f"with privacy, {subject} cannot keep statistics of the rows. Give it "
                "track_running_stats=False."
            )
        if _trained(layer) and not isinstance(layer, _LAYERS):
            raise UsageError(
                f"with privacy, {subject} cannot be trained, as only these have a gradient for "
                f"each row: {listed([each.__name__ for each in _LAYERS])}. {_FREEZE}, or build it "
                "of those."
            )
    runs = []
    rows = torch.arange(len(tree_leaves(inputs)[0]))
    for chosen in (rows.clamp(min=1), rows):
        with torch.random.fork_rng([]):
            runs.append(forward(stand_in, some_rows(inputs, chosen)))
    seen = [[outputs, *(call.inputs for call in calls)] for outputs, calls in runs]
    if any(each.shape[:1] != rows.shape for each in itertools.chain(*seen)):
        raise UsageError(
            "with privacy, each layer that is trained must take a row for each sample, in its "
            f"first dimension. {_FREEZE}, or expand its input, such as positions, to the batch."
        )
    if not all(torch.allclose(a[1:].double(), b[1:].double()) for a, b in zip(*seen, strict=True)):
        raise UsageError(
            "with privacy, rows must not mix, and this model's output for a row depends on the "
            "others in its batch. Take out what works across the first dimension."
        )
    if wrong := _wrong_gradient(stand_in, *runs[-1]):
        raise UsageError(
            f"with privacy, {wrong!r} cannot be trained, as it has no gradient for each row: it is "
            f"used outside its layer's forward, or with an unusual option. {_FREEZE}, or use it "
            "only by calling its layer."
        )


def _wrong_gradient(model: nn.Module, outputs: Tensor, calls: Sequence[LayerCall]) -> str | None:
    """The name of a parameter on which `backward` and autograd differ for the first row."""
    names = {p: name for name, p in model.named_parameters() if p.requires_grad}
    if not outputs.requires_grad:
        return next(iter(names.values()))
    direction = torch.rand(outputs.shape, generator=torch.Generator().manual_seed(0)).double()
    with _WithoutDraws():  # type: ignore[no-untyped-call]
        expected = torch.autograd.grad(
            outputs[0], [*names], direction[0], retain_graph=True, materialize_grads=True
        )
    found: dict[Tensor, Tensor] = {}
    if calls:
        gradients, products = backward(calls, outputs, direction), []
        for left, right, has_bias in gradients.parts:
            own = left[0, :0] if right is None else right[0]
            products.append(torch.outer(left[0], functional.pad(own, (0, has_bias), value=1)))
        found = dict(by_parameter(gradients, products, torch.cat))
    for (parameter, name), own in zip(names.items(), expected, strict=True):
        if not torch.allclose(found.get(parameter, own * 0).reshape(own.shape), own, atol=1e-12):
            return name
    return None


def _trained(layer: nn.Module) -> dict[str, Tensor]:
    return {name: p for name, p in layer.named_parameters(recurse=False) if p.requires_grad}


def _dense(layer: Any, name: str, inputs: Tensor, gradient: Tensor) -> Tensor:
    """[rows, ...]: the gradient of the layer's weight or bias."""
    rows, is_weight = len(inputs), name != "bias"
    if isinstance(layer, nn.Conv1d | nn.Conv2d):
        if not is_weight:
            return gradient.flatten(2).sum(2)
        patches: Tensor = _patches(layer, inputs).unflatten(1, (layer.groups, -1))
        return gradient.reshape(rows, layer.groups, -1, patches.shape[-1]) @ patches.mT
    if isinstance(layer, nn.GroupNorm):
        if is_weight:
            gradient = gradient * functional.group_norm(inputs, layer.num_groups, eps=layer.eps)
        return gradient.reshape(rows, layer.num_channels, -1).sum(2)
    if isinstance(layer, nn.LayerNorm | nn.RMSNorm):
        if is_weight:
            norm: Any = (
                functional.rms_norm if isinstance(layer, nn.RMSNorm) else functional.layer_norm
            )
            gradient = gradient * norm(inputs, layer.normalized_shape, eps=layer.eps)
        return gradient.reshape(rows, -1, math.prod(layer.normalized_shape)).sum(1)
    gradient = gradient.reshape(rows, -1, gradient.shape[-1])
    if isinstance(layer, nn.Embedding):
        tokens = torch.arange(layer.num_embeddings)
        if layer.padding_idx is not None:
            tokens[layer.padding_idx] = -1
        return (inputs.reshape(rows, 1, -1) == tokens[:, None]).to(gradient.dtype) @ gradient
    return (
        gradient.mT @ inputs.reshape(rows, -1, inputs.shape[-1]) if is_weight else gradient.sum(1)
    )


def _patches(layer: nn.Conv1d | nn.Conv2d, inputs: Tensor) -> Tensor:
    """[rows, channels * kernel, places]"""
    widths = []
    for at in reversed(range(len(layer.kernel_size))):
        if isinstance(layer.padding, str):
            total = layer.dilation[at] * (layer.kernel_size[at] - 1) * (layer.padding == "same")
        else:
            total = 2 * layer.padding[at]
        widths += [total // 2, total - total // 2]
    padded = functional.pad(inputs, widths, layer.padding_mode.replace("zeros", "constant"))
    lead = (1,) * isinstance(layer, nn.Conv1d)
    kernel, dilation, stride = (lead + n for n in (layer.kernel_size, layer.dilation, layer.stride))
    return functional.unfold(padded.unsqueeze(2) if lead else padded, kernel, dilation, 0, stride)
