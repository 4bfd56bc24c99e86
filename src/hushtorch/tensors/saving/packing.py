"""From the objects that are saved to a manifest, and a list of the shares in them."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from hushtorch.errors import UsageError
from hushtorch.runtime.aten.specs import DTYPE_NAMES
from hushtorch.runtime.coordinator.alarms import Causes
from hushtorch.runtime.transport.messages import Ref
from hushtorch.tensors import moments, public_parts
from hushtorch.tensors.modules import named_tensors
from hushtorch.tensors.optimizers import parameters_of
from hushtorch.tensors.pointer import RemoteTensor
from hushtorch.tensors.remote.optimizer_state import bring_state_to_parameters
from hushtorch.tensors.saving import manifest
from hushtorch.tensors.saving.manifest import DictItem, Item, ListItem, Plain, Secret
from hushtorch.tensors.shared import SharedTensor
from hushtorch.tensors.values.backends import SharedBackend
from hushtorch.tensors.values.value import RING_LIMIT
from hushtorch.tensors.wrapper import WrapperTensor

_MOST_DEPTH = 32


class Packer:
    def __init__(self) -> None:
        self.refs: dict[Ref, int] = {}
        """The shares to save, each with its index."""
        self.causes: dict[int, Causes] = {}
        self.bounds: dict[int, float] = {}
        self.has_public = False
        self._values: list[object] = []
        """Keeps the shares from being freed before the holders have written them."""

    def pack(self, obj: object, depth: int = 0) -> Item:
        _require_shallow(depth)
        if isinstance(obj, np.generic):
            obj = obj.item()
        if isinstance(obj, bool | int | float | str | None):
            return obj
        if isinstance(obj, Tensor):
            is_plain = not isinstance(obj, WrapperTensor)
            return Plain.of(obj) if is_plain else self._secret(obj, "a tensor")
        if isinstance(obj, nn.Module):
            return self._module(obj)
        if isinstance(obj, Optimizer):
            return self._optimizer(obj, depth)
        if isinstance(obj, Mapping):
            return self._pairs(obj, depth)
        if isinstance(obj, list | tuple):
            return ListItem([self.pack(each, depth + 1) for each in obj], isinstance(obj, tuple))
        raise UsageError(
            f"a {type(obj).__name__} cannot be saved, as nothing is pickled. Save its "
            "state_dict(), or put it as numbers, strings and tensors in dicts and lists."
        )

    def _pairs(self, mapping: Mapping[Any, object], depth: int) -> DictItem:
        pairs = []
        for key, value in mapping.items():
            if isinstance(key, bool) or not isinstance(key, int | str):
                raise UsageError(f"a saved dict's keys are strings or integers, not {key!r}")
            pairs.append((key, self.pack(value, depth + 1)))
        return DictItem(pairs)

    def _module(self, module: nn.Module) -> manifest.ModuleState:
        public, state = public_parts.recorded(module), manifest.ModuleState({})
        for name, tensor in named_tensors(module).items():
            if id(tensor) in public and not isinstance(tensor, RemoteTensor):
                state.public[name], self.has_public = manifest.digest(tensor), True
            else:
                state.tensors[name] = self._secret(tensor, name)
        return state

    def _optimizer(self, optimizer: Optimizer, depth: int) -> manifest.OptimizerState:
        for parameter in parameters_of(optimizer):
            # Only the shape of a frozen one is saved.
            if parameter.requires_grad or optimizer.state.get(parameter):
                _require_shared(parameter, "a parameter of the optimizer")
        # Momentum from before the model was shared would otherwise reach the holders in the clear.
        bring_state_to_parameters(optimizer)
        state_dict = self._pairs(optimizer.state_dict(), depth)
        return manifest.OptimizerState(type(optimizer).__name__, shapes_of(optimizer), state_dict)

    def _secret(self, tensor: Tensor, name: str) -> Secret:
        shared = _require_shared(tensor, name)
        value, precision = shared._read(), shared.precision_bits
        content: int | Plain
        if isinstance(value, Tensor):
            content, scale = Plain.of(value), precision
        else:
            value = moments.to_save(value)
            ref = value.buffer.handle.ref(value.layout)
            self._values.append(value)
            content = self.refs.setdefault(ref, len(self.refs))
            if value.buffer.handle.causes:
                self.causes[content] = value.buffer.handle.causes
            if value.buffer.bound > RING_LIMIT:
                self.bounds[content] = value.buffer.bound
            precision, scale = value.format
        is_leaf_with_grad = shared.is_leaf and shared.requires_grad
        return Secret(content, DTYPE_NAMES[shared.dtype], precision, scale, is_leaf_with_grad)


def backends_in(obj: object, depth: int = 0) -> Iterator[SharedBackend]:
    _require_shallow(depth)
    if isinstance(obj, SharedTensor) and not obj._is_consumed:
        if isinstance(obj._backend, SharedBackend):
            yield obj._backend
    elif isinstance(obj, nn.Module):
        yield from backends_in(named_tensors(obj), depth + 1)
    elif isinstance(obj, Optimizer):
        yield from backends_in(parameters_of(obj), depth + 1)
    elif isinstance(obj, Mapping | list | tuple):
        for each in obj.values() if isinstance(obj, Mapping) else obj:
            yield from backends_in(each, depth + 1)


def shapes_of(optimizer: Optimizer) -> list[list[tuple[int, ...]]]:
    return [[tuple(each.shape) for each in group["params"]] for group in optimizer.param_groups]


def _require_shared(tensor: Tensor, name: str) -> SharedTensor:
    if isinstance(tensor, SharedTensor) and isinstance(tensor._backend, SharedBackend):
        return tensor
    raise UsageError(
        f"{name} is not shared, so saving it would show it to the holders. Share it first, or use "
        "torch.save. On a pointer to something shared, call get() first."
    )


def _require_shallow(depth: int) -> None:
    if depth > _MOST_DEPTH:
        raise UsageError(
            f"this is nested more than {_MOST_DEPTH} deep, or contains itself. Flatten it."
        )
