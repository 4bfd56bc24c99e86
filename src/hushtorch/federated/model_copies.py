"""Copies of a model that cost only as much memory as its trainable part."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor, nn


def copy_of(model: nn.Module) -> nn.Module:
    """A deep copy that shares the frozen parameters, which may be most of the model."""
    return copy.deepcopy(model, {id(p): p for p in model.parameters() if not p.requires_grad})


def view_of(model: nn.Module) -> nn.Module:
    """A deep copy whose parameters have the original's memory. Do not write to them."""
    plain = (each for each in model.parameters() if type(each) is nn.Parameter)
    return copy.deepcopy(model, {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in plain})


def named_tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    return [*model.named_parameters(), *model.named_buffers()]


def load_tensors(model: nn.Module, values: Mapping[str, Tensor]) -> nn.Module:
    """Overwrites these parameters and buffers. Unlike a state dict, they may be any of them."""
    targets = dict(named_tensors(model))
    with torch.no_grad():
        for name, value in values.items():
            targets[name].copy_(value)
    return model
