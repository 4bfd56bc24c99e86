"""A module as a function of one vector of weights, which is how algorithms see it."""

import copy
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hushtorch.data.token_labels import logits_of
from hushtorch.errors import UsageError
from hushtorch.federated.client_data import Inputs
from hushtorch.federated.model_copies import copy_of, load_tensors, view_of
from hushtorch.runtime.devices import without_backend
from hushtorch.torch_internals import BUFFERS, NON_PERSISTENT_BUFFERS, PARAMETERS

_Slot = tuple[dict[str, Any], str, int]


class Snapshot(NamedTuple):
    weights: Tensor
    """All the trainable parameters, flattened and concatenated."""
    buffers: list[Tensor]

    @property
    def filled_buffers(self) -> list[int]:
        """The indices of the buffers that are not empty."""
        return [index for index, buffer in enumerate(self.buffers) if buffer.numel()]


class FlatModel:
    def __init__(self, model: nn.Module) -> None:
        """Keeps `model` as its unchanged template, so the caller must not change it either."""
        # A call swaps the parameters that train for others, so the copy needs none of its own.
        self.template, self._module = model, view_of(model)
        named = _trainable(self._module)
        parameters, buffers = [*named.values()], _state_buffers(self._module)
        if not parameters:
            raise UsageError("the model has no parameters to train")
        dtypes = [each.dtype for each in parameters]
        if len({(each.is_complex(), each.device) for each in parameters}) > 1:
            raise UsageError("the parameters must have one dtype and device: call model.float()")
        self.names, self.shapes = [*named], [each.shape for each in parameters]
        self.buffer_names = [*buffers]
        self.aliases = _aliases(self._module, named | buffers)
        """Maps every name of those parameters and buffers to the one in the lists above."""
        self._sizes = [each.numel() for each in parameters]
        self.size = sum(self._sizes)
        self.takes_logits = False
        """Whether a call gives the output's `logits` in its place."""
        dtype = functools.reduce(torch.promote_types, dtypes)
        # The vector has the widest dtype, so a bfloat16 head beside float32 adapters loses no step.
        self._narrower = {at: each for at, each in enumerate(dtypes) if each != dtype}
        self._is_training: bool | None = None
        # If the model is training, a submodule in eval mode was frozen on purpose.
        self._kept_in_eval = [
            m for m in self._module.modules() if model.training and not m.training
        ]
        self.frozen: list[Tensor] = [p for p in self._module.parameters() if not p.requires_grad]
        """The parameters that do not train. Writing to them changes what the passes compute."""
        self.nbytes = self.size * dtype.itemsize
        self._like = parameters[0].new_empty(0, dtype=dtype)
        # cuDNN would move a recurrent layer's weights into its own buffer, and miss our updates.
        is_recurrent = any(isinstance(each, nn.RNNBase) for each in model.modules())
        self._avoids_cudnn = is_recurrent and self._like.is_cuda
        self._parameter_slots = self._slots(PARAMETERS, parameters)
        self._buffer_slots = self._slots(BUFFERS, buffers.values())

    def start(self) -> Snapshot:
        parameters, buffers = _trainable(self.template), _state_buffers(self.template)
        weights = torch.cat([each.detach().flatten() for each in parameters.values()])
        return Snapshot(weights, [each.detach().clone() for each in buffers.values()])

    @property
    def layout(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of a snapshot's weights, and of each of its buffers."""
        buffers = _state_buffers(self.template).values()
        return [((self.size,), self._like.dtype), *((each.shape, each.dtype) for each in buffers)]

    def split(self, weights: Tensor) -> list[Tensor]:
        """A view for each parameter, of one client's weights or of several rows of them."""
        parts = zip(weights.split(self._sizes, -1), self.shapes, strict=True)
        return [part.view(weights.shape[:-1] + shape) for part, shape in parts]

    def join(self, stacked: Sequence[Tensor]) -> Tensor:
        """[clients, weights], from each parameter of several clients."""
        return torch.cat([each.reshape(each.shape[0], -1) for each in stacked], 1)

    def zeros(self, clients: int) -> Tensor:
        return self._like.new_zeros(clients, self.size)

    def set_training(self, is_training: bool) -> None:
        if self._is_training != is_training:
            self._is_training = is_training
            self._module.train(is_training)
            for module in self._kept_in_eval:
                module.training = False

    def __call__(self, parameters: Sequence[Tensor], buffers: Sequence[Tensor], x: Inputs) -> Any:
        output = self.run(parameters, buffers, x)
        if not self.takes_logits:
            return output
        logits = logits_of(output)
        is_narrow = isinstance(logits, Tensor) and logits.dtype in (torch.bfloat16, torch.float16)
        return logits.to(self._like.dtype) if is_narrow else logits

    def run(
        self, parameters: Sequence[Tensor], buffers: Sequence[Tensor], x: Inputs, **keywords: Tensor
    ) -> Any:
        """Runs the model on these tensors, like `functional_call` but with far less overhead."""
        if narrower := self._narrower:
            parameters = [p.to(narrower.get(at, p.dtype)) for at, p in enumerate(parameters)]
        arguments = (x,) if isinstance(x, Tensor) else () if isinstance(x, dict) else x
        keywords = x | keywords if isinstance(x, dict) else keywords
        for registry, name, index in self._parameter_slots:
            registry[name] = parameters[index]
        for registry, name, index in self._buffer_slots:
            registry[name] = buffers[index]
        if self._avoids_cudnn:
            with without_backend("cudnn"):
                output = self._module(*arguments, **keywords)
        else:
            output = self._module(*arguments, **keywords)
        for registry, name, index in self._buffer_slots:
            if registry[name] is not buffers[index]:
                buffers[index].copy_(registry[name].detach())
        return output

    def release(self) -> None:
        """Lets go of the last call's parameters, which would otherwise stay until the next."""
        first = [*_trainable(self.template).values()]
        for registry, name, index in self._parameter_slots:
            registry[name] = first[index].detach()

    def by_name(self, snapshot: Snapshot) -> dict[str, Tensor]:
        """Views of its parameters and buffers."""
        values = [*self.split(snapshot.weights), *snapshot.buffers]
        return dict(zip([*self.names, *self.buffer_names], values, strict=True))

    def with_tensors(self, snapshot: Snapshot, own: Mapping[str, Tensor]) -> Snapshot:
        """A snapshot in which these parameters and buffers take the place of its own."""
        if not own:
            return snapshot
        changed = Snapshot(snapshot.weights.clone(), [each.clone() for each in snapshot.buffers])
        targets = self.by_name(changed)
        for name, value in own.items():
            targets[name].copy_(value)
        return changed

    def module_with(self, snapshot: Snapshot, shares_frozen: bool = False) -> nn.Module:
        model = copy_of(self.template) if shares_frozen else copy.deepcopy(self.template)
        return load_tensors(model, self.by_name(snapshot))

    def _slots(self, kind: str, tensors: Iterable[Tensor]) -> list[_Slot]:
        """Where each of these tensors is registered. A tied weight is in several modules."""
        indices = {id(tensor): index for index, tensor in enumerate(tensors)}
        registries = [getattr(module, kind) for module in self._module.modules()]
        return [
            (registry, name, indices[id(tensor)])
            for registry in registries
            for name, tensor in registry.items()
            if id(tensor) in indices
        ]


def buffer_change(now: Tensor, before: Tensor) -> Tensor:
    """A value that stays at -inf, as in a mask, changes by 0 and not by NaN."""
    now, before = now.double(), before.double()
    return torch.where(now == before, 0, now - before)


def device_of(model: nn.Module) -> torch.device:
    return next((each.device for each in _trainable(model).values()), torch.device("cpu"))


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def _trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def _state_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Leaves out those that Transformers derives from a config, such as rotary frequencies."""
    derived = {
        id(buffer)
        for module in model.modules()
        if type(module).__module__.startswith("transformers.")
        for name, buffer in module.named_buffers(recurse=False)
        if name in getattr(module, NON_PERSISTENT_BUFFERS)
    }
    return {name: each for name, each in model.named_buffers() if id(each) not in derived}


def _aliases(model: nn.Module, named: Mapping[str, Tensor]) -> dict[str, str]:
    names = {id(each): name for name, each in named.items()}
    every = *model.named_parameters(remove_duplicate=False), *model.named_buffers("", True, False)
    return {alias: names[id(each)] for alias, each in every if id(each) in names}
