"""Puts a model in the form in which it generates, and then back as it was."""

import contextlib
from collections.abc import Iterator

from torch import nn

from hushtorch.torch_internals import forward_hooks, forward_pre_hooks

_GELUS_BY_TANH = ("NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation")
"""Transformers writes these as eight ops. Torch's layer for the same formula is one table."""


@contextlib.contextmanager
def for_generation(model: nn.Module) -> Iterator[None]:
    training = [layer for layer in model.modules() if layer.training]
    gelus = [
        (parent, name, layer)
        for parent in model.modules()
        for name, layer in parent.named_children()
        if _is_gelu_by_tanh(layer)
    ]
    try:
        for parent, name, _ in gelus:
            parent.add_module(name, nn.GELU("tanh"))
        model.eval()
        yield
    finally:
        for parent, name, layer in gelus:
            parent.add_module(name, layer)
        for layer in training:
            layer.training = True


def _is_gelu_by_tanh(layer: nn.Module) -> bool:
    kind = type(layer)
    is_stock = kind.__module__ == "transformers.activations" and kind.__name__ in _GELUS_BY_TANH
    return is_stock and not (forward_hooks(layer) or forward_pre_hooks(layer))
