"""LSTM, GRU and RNN layers for many clients at once, as vmap has no rule for torch's own.

Every tensor here has the clients first. Sequences are [clients, time, samples, features].
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor, nn

_State: TypeAlias = tuple[Tensor, ...]
"""h, and for an LSTM c too. Each is [clients, samples, features]."""
_WIDEST_FUSED, _WIDEST = 32, 256
"""The widest layers that gain from batching: those that oneDNN can run, and the others."""


class Products(Protocol):
    """Keeps the weights' gradients as factors. See Note [Factored gradients] in interception.py."""

    def matrices(self, weight: Tensor) -> Tensor:
        """[clients, outputs, inputs], which is detached if its gradient comes from `note`."""

    def note(self, weight: Tensor, inputs: Tensor, start: Tensor) -> None:
        """Says that the products of the weight with these inputs were added to `start`."""

    def of_each(self, tensor: Tensor) -> Tensor:
        """Every client's value."""


class RecurrentCell(NamedTuple):
    step: Callable[[Tensor, Tensor, _State], _State]
    """It takes the input's term, the hidden state's term, and the state."""
    sums_terms: bool
    """Whether it reads only their sum, which it then gets as the second."""


def _lstm(_: Tensor, gates: Tensor, state: _State) -> _State:
    enter, forget, new, leave = gates.chunk(4, -1)
    c = torch.addcmul(forget.sigmoid() * state[1], enter.sigmoid(), new.contiguous().tanh())
    return leave.sigmoid() * c.tanh(), c


def _gru(of_input: Tensor, of_hidden: Tensor, state: _State) -> _State:
    sizes = [2 * (width := state[0].shape[-1]), width]
    (x_gates, x_new), (h_gates, h_new) = of_input.split(sizes, -1), of_hidden.split(sizes, -1)
    reset, keep = (x_gates + h_gates).sigmoid().chunk(2, -1)
    return (torch.lerp(torch.addcmul(x_new, reset, h_new).tanh(), state[0], keep),)


CELLS: dict[Callable[..., Any], RecurrentCell] = {
    torch.lstm: RecurrentCell(_lstm, True),
    torch.gru: RecurrentCell(_gru, False),
    torch.rnn_tanh: RecurrentCell(lambda _, total, state: (total.tanh(),), True),
    torch.rnn_relu: RecurrentCell(lambda _, total, state: (total.relu(),), True),
}
"""By the function that torch's module calls."""


def is_faster_alone(model: nn.Module) -> bool:
    """Whether a recurrent layer is so wide that its products outweigh the cost of calling them."""

    def widest(layer: nn.RNNBase) -> int:
        # oneDNN has a fused kernel for this case alone.
        is_fused = isinstance(layer, nn.LSTM) and not layer.proj_size
        is_fused &= all(p.is_cpu and p.dtype != torch.float64 for p in layer.parameters())
        return _WIDEST_FUSED if is_fused else _WIDEST

    layers = [each for each in model.modules() if isinstance(each, nn.RNNBase)]
    return any(each.hidden_size > widest(each) for each in layers)


class Recurrence(NamedTuple):
    """One call of a recurrent module."""

    cell: RecurrentCell
    products: Products
    has_biases: bool
    layers: int
    directions: int
    dropout: Callable[[Tensor], Tensor]

    def run(self, x: Tensor, first: _State, weights: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, and then the last states. States have the layer as their dimension 1."""
        count, lasts = len(weights) // (self.layers * self.directions), list[_State]()
        for layer in range(self.layers):
            x, outputs = self.dropout(x) if layer else x, []
            for direction in range(self.directions):
                at = layer * self.directions + direction
                own, state = weights[at * count :][:count], tuple(each[:, at] for each in first)
                output, state = self._direction(x.flip(1) if direction else x, state, own)
                outputs.append(output.flip(1) if direction else output)
                lasts.append(state)
            x = torch.cat(outputs, -1) if outputs[1:] else outputs[0]
        return [x, *(torch.stack(each, 1) for each in zip(*lasts, strict=True))]

    def _direction(
        self, x: Tensor, state: _State, weights: Sequence[Tensor]
    ) -> tuple[Tensor, _State]:
        products, (w_input, w_hidden, *rest), time = self.products, weights, x.shape[1:3]
        rows, zero = x.flatten(1, 2), x.new_zeros((), requires_grad=True)
        biases = [products.of_each(b)[:, None] for b in rest[:2]] if self.has_biases else []
        b_input, b_hidden = (each + zero for each in biases or (0, 0))
        projection = rest[-1] if len(rest) % 2 else None
        if self.cell.sums_terms:
            b_input = b_input + b_hidden
        of_input = torch.baddbmm(b_input, rows, products.matrices(w_input).mT)
        products.note(w_input, rows, of_input)
        # Each step adds its product to a slice of one tensor, whose gradient then covers them all.
        start = of_input if self.cell.sums_terms else b_hidden.expand_as(of_input)
        starts = start.unflatten(1, time).unbind(1)
        inputs = starts if self.cell.sums_terms else of_input.unflatten(1, time).unbind(1)
        matrices, hidden = products.matrices(w_hidden).mT, [state[0]]
        for x_term, h_start in zip(inputs, starts, strict=True):
            state = self.cell.step(x_term, torch.baddbmm(h_start, state[0], matrices), state)
            if projection is not None:
                projected = torch.bmm(state[0], products.matrices(projection).mT)
                products.note(projection, state[0], projected)
                state = projected, state[1]
            hidden.append(state[0])
        every = torch.stack(hidden, 1)
        products.note(w_hidden, every[:, :-1].flatten(1, 2), start)
        return every[:, 1:], state
