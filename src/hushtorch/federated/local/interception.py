"""Our own versions of linear, embedding, recurrent and dropout layers, for clients under vmap.

Note [Factored gradients]
A linear layer's gradient is a product of two thin matrices: its output's gradient and its input.
Writing that product out for every client costs more than the rest of a step, so it is kept as its
factors, and added to the weights by one `baddbmm_`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hushtorch import torch_internals as internals
from hushtorch.federated.local.recurrent import CELLS, Recurrence, RecurrentCell

_NO_BIAS = torch.zeros((), requires_grad=True)  # So that every linear output has a gradient.
_SALT = 0x5EED_D809  # Torch's own generator uses the plain seed for the client's other draws.


class LinearUse(NamedTuple):
    parameter: int
    inputs: Tensor
    """[clients, rows, features]"""
    output: GradientEdge


class DropoutMasks:
    """Draws each client's masks from its own seed, so the cohort does not affect them."""

    def __init__(self, seeds: Sequence[int], salt: int = _SALT) -> None:
        self._seeds, self._salt = seeds, salt

    def draw(self, like: Tensor, p: float) -> Tensor:
        """For each client, a scaled mask in the shape of `like`."""
        masks = torch.empty((len(self._seeds), *like.shape), dtype=like.dtype)
        with internals.disable_functorch():  # vmap refuses random ops.
            for mask, generator in zip(masks, self._generators, strict=True):
                mask.bernoulli_(1 - p, generator=generator)
        return masks.div_(1 - p).to(like.device)

    @functools.cached_property
    def _generators(self) -> list[torch.Generator]:
        return [torch.Generator().manual_seed(seed ^ self._salt) for seed in self._seeds]


class Interception(TorchFunctionMode):
    def __init__(self, seeds: Sequence[int], stacked: Sequence[Tensor] = ()) -> None:
        """One seed for each client. `stacked` are the parameters, if this runs under vmap."""
        super().__init__()
        self._clients, self._is_batched = len(seeds), bool(stacked)
        # A lone client's recurrent layers draw from torch's own generator, so these do the same.
        self._masks, self._recurrent_masks = DropoutMasks(seeds), DropoutMasks(seeds, salt=0)
        self._indices = {id(each): index for index, each in enumerate(stacked)}
        self._memory = {each.untyped_storage().data_ptr() for each in stacked}
        self.linear_uses: list[LinearUse] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is functional.linear and self._is_batched and not kwargs:
            return self._linear(*args)
        if func is functional.embedding and self._is_batched:
            return _embedding(*args, **(kwargs or {}))
        if func is functional.dropout:
            return self._dropout(*args, **(kwargs or {}))
        if self._is_batched and (cell := CELLS.get(func)) and not kwargs:
            return self._recurrent(cell, *args)
        return func(*args, **(kwargs or {}))

    def of_each(self, tensor: Tensor) -> Tensor:
        """All the clients' values, with the client first, even if they share one."""
        if internals.is_batched(tensor):
            return _unbatched(tensor)
        return tensor.expand(self._clients, *tensor.shape)

    def matrices(self, weight: Tensor) -> Tensor:
        """Every client's weight. It is detached if `note` will give it its gradient."""
        whole = self.of_each(weight)
        return whole if self._index_of(weight) is None else whole.detach()

    def note(self, weight: Tensor, inputs: Tensor, start: Tensor) -> None:
        """Records a use of `matrices(weight)`, whose products have the gradient of `start`."""
        if (index := self._index_of(weight)) is not None:
            # Copy an input that is itself a weight: the step changes it before it is used.
            is_a_weight = inputs.untyped_storage().data_ptr() in self._memory
            kept = inputs.detach().clone() if is_a_weight else inputs.detach()
            self.linear_uses.append(LinearUse(index, kept, get_gradient_edge(start)))

    def _index_of(self, weight: Tensor) -> int | None:
        """None unless it is a parameter that gets a gradient here."""
        if not (internals.is_batched(weight) and torch.is_grad_enabled()):
            return None
        return self._indices.get(id(internals.unwrap_batched(weight)))

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """See Note [Factored gradients]."""
        operands = [x, weight] if bias is None else [x, weight, bias]
        is_batched = all(map(internals.is_batched, operands))
        if not is_batched or self._index_of(weight) is None or weight.ndim != 2:
            return functional.linear(x, weight, bias)
        inputs, weights, *biases = map(_unbatched, operands)
        rows = inputs.reshape(len(inputs), -1, inputs.shape[-1])
        start = biases[0].unsqueeze(1) if biases else _NO_BIAS.to(rows)
        output = torch.baddbmm(start, rows, weights.detach().mT)
        self.note(weight, rows, output)
        return _batched(output if x.ndim == 2 else output.view(*inputs.shape[:-1], -1))

    def _recurrent(
        self, cell: RecurrentCell, x: Tensor, first: Any, weights: Sequence[Tensor], *options: Any
    ) -> tuple[Tensor, ...]:
        """Takes the arguments of `torch.lstm` and its kin."""
        if not isinstance(options[0], bool):
            raise NotImplementedError("a packed sequence cannot be batched")
        has_biases, layers, p, is_training, is_bidirectional, is_batch_first = options

        def dropout(rows: Tensor) -> Tensor:
            if not (is_training and p):
                return rows
            if not rows.is_cpu or p == 1:
                raise NotImplementedError("this recurrent layer's dropout cannot be batched")
            return rows * self._recurrent_masks.draw(rows[0], p)

        def swapped(sequences: Tensor) -> Tensor:
            return sequences.transpose(1, 2) if is_batch_first else sequences

        recurrence = Recurrence(cell, self, has_biases, layers, 1 + is_bidirectional, dropout)
        states = tuple(map(self.of_each, [first] if isinstance(first, Tensor) else first))
        output, *lasts = recurrence.run(swapped(self.of_each(x)), states, weights)
        return _batched(swapped(output)), *map(_batched, lasts)

    def _dropout(
        self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        # A checkpointed layer runs again outside of this mode, and must draw the same mask there.
        if not training or not 0 < p < 1 or internals.is_checkpointing():
            return functional.dropout(input, p, training, inplace)
        masks = self._masks.draw(input, p)
        scaled = _batched(masks) if self._is_batched else masks[0]
        return input.mul_(scaled) if inplace else input * scaled


def _embedding(
    input: Tensor, weight: Tensor, padding_idx: int | None = None, *rest: Any, **options: Any
) -> Tensor:
    """vmap concatenates the clients' tables, so `padding_idx` would apply only to the first."""
    rows = functional.embedding(input, weight, None, *rest, **options)
    if padding_idx is None:
        return rows
    return torch.where((input == padding_idx % len(weight)).unsqueeze(-1), rows.detach(), rows)


def _unbatched(tensor: Tensor) -> Tensor:
    """All the clients' values, with the client first."""
    whole, dim = internals.unwrap_batched(tensor), internals.batch_dim_of(tensor)
    return whole.movedim(dim, 0) if dim else whole


def _batched(whole: Tensor) -> Tensor:
    return internals.add_batch_dim(whole, 0, internals.current_vmap_level())
