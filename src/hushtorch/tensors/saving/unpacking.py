"""From a manifest and restored shares back to objects. All that can fail is checked first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hushtorch.errors import DataError, PlacementError, UsageError
from hushtorch.ring.words import Shape
from hushtorch.runtime.aten.specs import DTYPES
from hushtorch.tensors import moments, public_parts
from hushtorch.tensors.fixed import with_grad_flag
from hushtorch.tensors.modules import convert_in_place, named_tensors
from hushtorch.tensors.pointer import RemoteTensor
from hushtorch.tensors.saving import manifest
from hushtorch.tensors.saving.manifest import DictItem, Item, ListItem, Plain, Secret
from hushtorch.tensors.saving.packing import shapes_of
from hushtorch.tensors.shared import SharedTensor
from hushtorch.tensors.storage import Storage
from hushtorch.tensors.values.backends import SharedBackend, Shares
from hushtorch.tensors.values.layout import Layout
from hushtorch.tensors.values.value import Format, Value

_KINDS: dict[type, str] = {
    manifest.ModuleState: "a module",
    manifest.OptimizerState: "an optimizer",
    DictItem: "a dict",
    ListItem: "a list",
    Secret: "a tensor",
}


def require_fit(item: Item, into: object, shapes: Sequence[Shape], place: str) -> None:
    if into is None:
        return
    if not isinstance(into, nn.Module | Optimizer | Mapping | list | tuple):
        raise UsageError(
            f"load() fills modules and optimizers, not a {type(into).__name__}. It returns all "
            "else: leave this out, and name the holders with workers=."
        )
    if isinstance(into, nn.Module) and isinstance(item, manifest.ModuleState):
        _require_same_tensors(item, into, shapes, place)
    elif isinstance(into, Optimizer) and isinstance(item, manifest.OptimizerState):
        if item.kind != type(into).__name__ or item.shapes != shapes_of(into):
            raise DataError(
                f"{place} does not fit this {type(into).__name__}: it is the state of {item.kind} "
                f"over parameters of the shapes {item.shapes}. Build the optimizer as it was."
            )
    elif isinstance(into, Mapping) and isinstance(item, DictItem):
        saved = dict(item.pairs)
        for key, each in into.items():
            if key not in saved:
                raise DataError(f"{place} has no {key!r}: its keys are {[*saved]}")
            require_fit(saved[key], each, shapes, f"{place}[{key!r}]")
    elif isinstance(into, list | tuple) and isinstance(item, ListItem):
        if len(into) != len(item.items):
            raise DataError(f"{place} has {len(item.items)} items, not {len(into)}")
        for number, each in enumerate(into):
            require_fit(item.items[number], each, shapes, f"{place}[{number}]")
    else:
        raise DataError(
            f"{place} is {_KINDS.get(type(item), 'a plain value')}, which cannot be loaded into "
            f"a {type(into).__name__}. Give `into` the form of what was saved."
        )


def _require_same_tensors(
    item: manifest.ModuleState, module: nn.Module, shapes: Sequence[Shape], place: str
) -> None:
    own = named_tensors(module)
    if any(isinstance(tensor, RemoteTensor) for tensor in own.values()):
        raise PlacementError("this model is on a worker: load into one that is plain or shared")
    faults = [f"it lacks {name}" for name in own if name not in item.tensors | item.public]
    for name, secret in item.tensors.items():
        content = secret.content
        shape = content.shape if isinstance(content, Plain) else shapes[content]
        if name not in own:
            faults.append(f"the model has no {name}")
        elif own[name].shape != shape:
            faults.append(f"its {name} is {list(shape)}, not {list(own[name].shape)}")
        elif own[name].is_floating_point() != DTYPES[secret.dtype].is_floating_point:
            faults.append(f"its {name} is {secret.dtype}, not {own[name].dtype}")
    if faults:
        raise DataError(
            f"{place} does not fit this model: {'; '.join(faults[:3])}. Build the model as it was."
        )
    for name, digest in item.public.items():
        if fault := _public_fault(own.get(name), digest):
            raise DataError(
                f"{place} was saved with {name} public, and so without its values. In this model "
                f"it {fault}. Load into a model with the same frozen weights, which is plain or "
                "was shared with the same only=."
            )


def _public_fault(tensor: Tensor | None, digest: bytes) -> str | None:
    if tensor is None:
        return "is missing"
    if isinstance(tensor, SharedTensor):
        return "is shared"
    if tensor.requires_grad:
        return "is not frozen"
    return None if manifest.digest(tensor) == digest else "has other values"


@dataclass(frozen=True)
class Unpacker:
    backend: SharedBackend
    shares: Sequence[Shares]
    shapes: Sequence[Shape]
    bounds: Mapping[int, float]

    def unpack(self, item: Item, into: Any = None) -> Any:
        match item:
            case Plain():
                return item.tensor()
            case Secret():
                return with_grad_flag(self._tensor(item, DTYPES[item.dtype]), item.requires_grad)
            case ListItem():
                targets = into or [None] * len(item.items)
                return (tuple if item.is_tuple else list)(map(self.unpack, item.items, targets))
            case DictItem():
                return {key: self.unpack(each, (into or {}).get(key)) for key, each in item.pairs}
            case manifest.ModuleState() if into is None:
                tensors = item.tensors.items()
                return {name: self._tensor(each, DTYPES[each.dtype]) for name, each in tensors}
            case manifest.ModuleState():
                self._fill(into, item)
                return into
            case manifest.OptimizerState() if into is None:
                return self.unpack(item.state_dict)
            case manifest.OptimizerState():
                into.load_state_dict(self.unpack(item.state_dict))
                return into
        return item

    def _fill(self, module: nn.Module, item: manifest.ModuleState) -> None:
        named = named_tensors(module)
        saved = {id(named[name]): secret for name, secret in item.tensors.items()}

        def restore(own: Tensor) -> Tensor:
            return self._tensor(saved[id(own)], own.dtype) if id(own) in saved else own

        module.zero_grad()  # The gradients were those of other weights.
        convert_in_place(module, lambda tensors: [*map(restore, tensors)])
        public_parts.record(module, {id(named[name]) for name in item.public})

    def _tensor(self, secret: Secret, dtype: torch.dtype) -> Tensor:
        if isinstance(secret.content, Plain):
            constant = secret.content.tensor().to(dtype)
            storage = Storage(constant, self.backend, secret.precision)
            return SharedTensor._over(storage, Layout.of(constant), dtype)
        place, format = secret.content, Format(secret.precision, secret.scale)
        value = Value.stored(self.backend, self.shares[place], self.shapes[place], format, dtype)
        value.buffer.bound = self.bounds.get(place, value.buffer.bound)
        return SharedTensor._over(Storage.of(moments.note_loaded(value)), value.layout, dtype)
