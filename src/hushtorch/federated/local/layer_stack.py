"""The passes of a multilayer perceptron, written out for many clients at once.

For small layers, vmap and autograd cost more than the arithmetic. A model that is only a sequence
of torch's own linear layers, activations and dropout needs neither.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from hushtorch import torch_internals as internals
from hushtorch.federated.client_data import Inputs
from hushtorch.federated.local.deferred import DeferredWeight
from hushtorch.federated.local.flat import FlatModel
from hushtorch.federated.local.interception import DropoutMasks

Factors: TypeAlias = tuple[int, Tensor, Tensor]
"""A weight's index, the gradient of its layer's output, and that layer's input."""
Backward: TypeAlias = Callable[[Tensor], Tensor]
"""From the gradient of a layer's output to that of its input."""
_aten = torch.ops.aten


class Pass:
    """What the layers of one pass read, and the gradients that they find."""

    def __init__(
        self, parameters: Sequence[Tensor], deferred: DeferredWeight | None, seeds: Sequence[int]
    ) -> None:
        self.parameters, self.deferred, self.masks = parameters, deferred, DropoutMasks(seeds)
        self.dense: list[Tensor | None] = [None] * len(parameters)
        self.factors: list[Factors] = []


_Layer: TypeAlias = Callable[[Tensor, Pass], tuple[Tensor, Backward]]
"""It takes and gives [clients, samples, features]."""


@dataclass
class _Linear:
    weight: int | Tensor
    """Its index among the parameters that train, or the tensor itself if it is frozen."""
    bias: int | Tensor | None
    is_first: bool
    """Whether nothing before it trains, so that its input needs no gradient."""

    def __call__(self, x: Tensor, state: Pass) -> tuple[Tensor, Backward]:
        weight, bias = self.weight, self.bias
        matrix = state.parameters[weight] if isinstance(weight, int) else weight
        if state.deferred and isinstance(weight, int) and weight == state.deferred.parameter:
            output = state.deferred.linear(x)
        else:
            output = torch.bmm(x, matrix.mT) if isinstance(weight, int) else x @ matrix.T
        if bias is not None:
            output += state.parameters[bias].unsqueeze(1) if isinstance(bias, int) else bias

        def backward(grad: Tensor) -> Tensor:
            if isinstance(weight, int):
                state.factors.append((weight, grad, x))
            if isinstance(bias, int):
                total, earlier = grad.sum(1), state.dense[bias]  # A bias may be tied.
                state.dense[bias] = total if earlier is None else total + earlier
            return grad if self.is_first else grad @ matrix

        return output, backward


class _Activation(NamedTuple):
    function: Callable[[Any, Tensor], Tensor]
    """It takes the module and x."""
    derivative: Callable[[Any, Tensor, Tensor, Tensor], Tensor]
    """It takes the module, the output's gradient, x and the output."""

    def run(self, module: nn.Module, x: Tensor, state: Pass) -> tuple[Tensor, Backward]:
        output = self.function(module, x)
        return output, lambda grad: self.derivative(module, grad, x, output)


_ACTIVATIONS: dict[type[nn.Module], _Activation] = {
    nn.ReLU: _Activation(
        lambda m, x: x.relu(), lambda m, g, x, y: _aten.threshold_backward(g, y, 0)
    ),
    nn.Tanh: _Activation(lambda m, x: x.tanh(), lambda m, g, x, y: _aten.tanh_backward(g, y)),
    nn.Sigmoid: _Activation(
        lambda m, x: x.sigmoid(), lambda m, g, x, y: _aten.sigmoid_backward(g, y)
    ),
    nn.SiLU: _Activation(
        lambda m, x: functional.silu(x), lambda m, g, x, y: _aten.silu_backward(g, x)
    ),
    nn.GELU: _Activation(
        lambda m, x: functional.gelu(x, approximate=m.approximate),
        lambda m, g, x, y: _aten.gelu_backward(g, x, approximate=m.approximate),
    ),
    nn.LeakyReLU: _Activation(
        lambda m, x: functional.leaky_relu(x, m.negative_slope),
        lambda m, g, x, y: _aten.leaky_relu_backward(g, x, m.negative_slope, False),
    ),
}


def _dropout(p: float, x: Tensor, state: Pass) -> tuple[Tensor, Backward]:
    masks = state.masks.draw(x[0], p)
    return x * masks, masks.mul


class LayerStack:
    """A model's layers in order. They treat each sample as one vector."""

    def __init__(self, layers: list[_Layer], flattens: bool) -> None:
        self._layers, self._flattens = layers, flattens
        linears = [each for each in layers if isinstance(each, _Linear)]
        first = [each for each in linears if each.is_first][-1]
        self._frozen = next(at for at, each in enumerate(layers) if each is first)
        """How many layers come before the first that trains."""
        weights = [each.weight for each in linears if isinstance(each.weight, int)]
        is_alone = isinstance(first.weight, int) and weights.count(first.weight) == 1
        self.deferrable = weights[0] if is_alone else None
        """The index of the weight that may be a `DeferredWeight`: the backward pass skips it."""

    @classmethod
    def of(cls, model: FlatModel) -> "LayerStack | None":
        """None if the model is anything else."""
        template, layers = model.template, list[_Layer]()
        if not _is_plain(template):
            return None
        indices = {id(template.get_parameter(name)): at for at, name in enumerate(model.names)}
        flattens, has_linear, trains = False, False, False
        for module in _in_order(template):
            if type(module) is nn.Linear:
                weight, bias = (indices.get(id(p), p) for p in (module.weight, module.bias))
                layers.append(_Linear(weight, bias, is_first=not trains))
                has_linear = True
                trains |= isinstance(weight, int) or isinstance(bias, int)
            elif activation := _ACTIVATIONS.get(type(module)):
                layers.append(functools.partial(activation.run, module))
            elif type(module) is nn.Dropout and module.p < 1:
                if module.p and (module.training or not template.training):  # Or it is frozen.
                    layers.append(functools.partial(_dropout, module.p))
            elif type(module) is nn.Flatten and (module.start_dim, module.end_dim) == (1, -1):
                flattens |= not has_linear
            elif type(module) is not nn.Identity:
                return None
        return cls(layers, flattens) if trains else None

    def takes(self, x: Inputs, leading: int = 2) -> bool:
        """Whether each sample reaches the first linear layer as a vector.

        `leading` dimensions of x count the clients and the samples.
        """
        return isinstance(x, Tensor) and (self._flattens or x.ndim == leading + 1)

    def forward(self, x: Tensor, state: Pass) -> tuple[Tensor, Callable[[Tensor], None]]:
        """The outputs, and a function that fills in `state` from their gradient."""
        x, backwards = x.flatten(2), []
        for layer in self._layers:
            x, each = layer(x, state)
            backwards.append(each)

        def backward(grad: Tensor) -> None:
            for each in reversed(backwards[self._frozen :]):
                grad = each(grad)

        return x, backward


def _in_order(module: nn.Module) -> Iterator[nn.Module]:
    if type(module) is nn.Sequential:
        for child in module:
            yield from _in_order(child)
    else:
        yield module


def _is_plain(model: nn.Module) -> bool:
    """Whether it has ordinary parameters of one real dtype, no buffers, and torch's own code."""
    kinds = {(type(each), each.dtype, each.layout) for each in model.parameters()}
    (kind, dtype, layout), *others = kinds
    if others or kind is not nn.Parameter or layout != torch.strided or not dtype.is_floating_point:
        return False
    return not [*model.buffers()] and not any(map(_is_altered, model.modules()))


def _is_altered(module: nn.Module) -> bool:
    """Whether it has a hook, another `forward` than its class's, or a tensor as an attribute."""
    return bool(
        internals.forward_hooks(module)
        or internals.forward_pre_hooks(module)
        or getattr(module.forward, "__qualname__", None) != f"{type(module).__name__}.forward"
        or any(callable(value) or isinstance(value, Tensor) for value in vars(module).values())
    )
