"""A stock model and a stock optimizer as data, so that no code goes to an owner."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal, TypeAlias, get_args

import msgspec
import numpy as np
import torch
from msgspec import Meta
from torch import nn
from torch.optim import Optimizer

from hushtorch.errors import UsageError
from hushtorch.torch_internals import forward_hooks, forward_pre_hooks
from hushtorch.wording import listed

MOST_WEIGHTS = 1 << 20
_Width: TypeAlias = Annotated[int, Meta(ge=0, le=1 << 16)]
Amount: TypeAlias = Annotated[float, Meta(ge=0, le=1e6)]
_NUMBERS = {
    **dict.fromkeys(("Linear", "ReLU", "Tanh", "Sigmoid", "SiLU", "GELU", "Identity", "Flatten")),
    "LayerNorm": "eps",
    "LeakyReLU": "negative_slope",
    "ELU": "alpha",
    "Dropout": "p",
}
"""The layers, each with the name of its one option. Every one of them keeps the rows apart."""
_OptimizerName: TypeAlias = Literal["SGD", "Adam", "AdamW", "RMSprop", "Adagrad"]
_OPTIMIZERS = get_args(_OptimizerName)
_AMOUNTS = (
    *("momentum", "dampening", "weight_decay", "eps"),
    *("alpha", "lr_decay", "initial_accumulator_value"),
)
_SWITCHES = ("nesterov", "amsgrad", "maximize", "centered", "decoupled_weight_decay")


class UnverifiableError(Exception):
    """A run that an owner could not replay. The text says why."""


class LayerSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    kind: str
    inputs: _Width = 0
    outputs: _Width = 0
    has_bias: bool = False
    number: Annotated[float, Meta(ge=0, le=100)] = 0.0

    @property
    def size(self) -> int:
        own = self.outputs * (self.inputs if self.kind == "Linear" else 1)
        return (own + self.outputs * self.has_bias) * (self.kind in ("Linear", "LayerNorm"))

    def build(self) -> nn.Module:
        if self.kind == "Linear":
            return nn.Linear(self.inputs, self.outputs, self.has_bias)
        if self.kind == "LayerNorm":
            return nn.LayerNorm(self.outputs, self.number, bias=self.has_bias)
        layer: nn.Module = getattr(nn, self.kind)(*[self.number] * bool(_NUMBERS[self.kind]))
        return layer


class SequentialSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    layers: Annotated[tuple[LayerSpec, ...], Meta(min_length=1, max_length=64)]
    frozen: tuple[int, ...] = ()
    """The places of the parameters that are not trained."""
    weights: bytes | None = None
    """Little-endian float32. None if they are to be drawn under encryption."""

    def __post_init__(self) -> None:
        if any(each.kind not in _NUMBERS for each in self.layers):
            raise ValueError("a layer is not one that can be verified")
        if any(each.kind in ("Linear", "LayerNorm") and not each.size for each in self.layers):
            raise ValueError("a layer has no width")
        if not 0 < self.size <= MOST_WEIGHTS:
            raise ValueError(f"a model that is verified has 1 to {MOST_WEIGHTS:,} weights")
        count = sum(1 + each.has_bias for each in self.layers if each.size)
        if not {*range(count)} - {*self.frozen}:
            raise ValueError("no weight is trained")
        if self.weights is not None and len(self.weights) != 4 * self.size:
            raise ValueError("the weights do not fit the layers")

    @staticmethod
    def of(model: nn.Module, has_weights: bool) -> "SequentialSpec":
        layers, parameters = [*_leaves(model)], [*model.parameters()]
        if any(type(each) is not nn.Parameter for each in parameters):
            raise UnverifiableError("the model's weights are secret already")
        if any(each.dtype is not torch.float32 for each in parameters):
            raise UnverifiableError("the model is not in float32")
        if len(parameters) != sum(len([*each.parameters()]) for each in layers):
            raise UnverifiableError("the model's layers share weights")
        flat = nn.utils.parameters_to_vector(parameters).detach().numpy().astype("<f4")
        frozen = tuple(at for at, each in enumerate(parameters) if not each.requires_grad)
        specs = tuple(_spec_of(each, model.training) for each in layers)
        try:
            return SequentialSpec(specs, frozen, flat.tobytes() if has_weights else None)
        except ValueError as error:
            raise UnverifiableError(str(error)) from None

    @property
    def size(self) -> int:
        return sum(each.size for each in self.layers)

    def build(self) -> nn.Sequential:
        model = nn.Sequential(*(each.build() for each in self.layers)).float()
        if self.weights is not None:
            flat = torch.from_numpy(np.frombuffer(self.weights, "<f4").astype(np.float32))
            sizes = [each.numel() for each in model.parameters()]
            for each, own in zip(model.parameters(), flat.split(sizes), strict=True):
                each.data.copy_(own.view(each.shape))
        for at, each in enumerate(model.parameters()):
            each.requires_grad_(at not in self.frozen)
        return model


class OptimizerSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    kind: _OptimizerName
    rates: Annotated[tuple[Amount, ...], Meta(min_length=1, max_length=10_000)]
    """One for each epoch."""
    numbers: dict[str, Amount]
    switches: tuple[str, ...]
    """The options that are True."""
    betas: Annotated[tuple[Amount, ...], Meta(max_length=2)]
    """Apart from the numbers, as msgspec 0.23 crashes on a union of a tuple and a bounded float."""

    def __post_init__(self) -> None:
        if self.numbers.keys() - {*_AMOUNTS} or {*self.switches} - {*_SWITCHES}:
            raise ValueError("the optimizer has an option that cannot be verified")

    @staticmethod
    def of(by_epoch: Sequence[Optimizer], model: nn.Module) -> "OptimizerSpec":
        kind, groups = type(by_epoch[0]), by_epoch[0].param_groups
        name: Any = kind.__name__
        if name not in _OPTIMIZERS or kind is not getattr(torch.optim, name):
            raise UnverifiableError(f"its optimizer is none of {listed(_OPTIMIZERS)}")
        trained = {id(each) for each in model.parameters() if each.requires_grad}
        if groups[1:] or trained - {*map(id, groups[0]["params"])}:
            raise UnverifiableError("its optimizer does not have one group of all the parameters")
        numbers = {key: float(groups[0][key]) for key in _AMOUNTS if key in groups[0]}
        takes = inspect.signature(kind).parameters
        switches = tuple(key for key in _SWITCHES if key in takes and groups[0].get(key))
        rates = tuple(float(each.param_groups[0]["lr"]) for each in by_epoch)
        return OptimizerSpec(
            name, rates, numbers, switches, (*map(float, groups[0].get("betas", ())),)
        )

    @property
    def factory(self) -> Callable[..., Optimizer]:
        options: dict[str, Any] = self.numbers | dict.fromkeys(self.switches, True)
        options |= {"betas": self.betas} if self.betas else {}
        return functools.partial(getattr(torch.optim, self.kind), **options)

    def rate(self, epoch: int) -> float:
        return self.rates[epoch - 1]


def require_runnable(model: SequentialSpec, optimizer: OptimizerSpec, width: int) -> None:
    try:
        with torch.random.fork_rng([]):
            built = model.build()
            built(torch.zeros(2, width, dtype=torch.float32))
        optimizer.factory(built.parameters(), lr=optimizer.rates[0])
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        raise UsageError(f"the claimed model cannot be trained: {error}") from None


def _leaves(module: nn.Module) -> Iterator[nn.Module]:
    name = type(module).__name__
    if name not in (*_NUMBERS, "Sequential") or type(module) is not getattr(nn, name):
        raise UnverifiableError(
            f"the model has a {name}, and only an nn.Sequential of these can be verified: "
            + ", ".join(_NUMBERS)
        )
    if forward_hooks(module) or forward_pre_hooks(module) or "forward" in vars(module):
        raise UnverifiableError(f"the model's {name} has a hook")
    if isinstance(module, nn.Sequential):
        for each in module:
            yield from _leaves(each)
    else:
        yield module


def _spec_of(layer: Any, keeps_modes: bool) -> LayerSpec:
    kind, has_bias = type(layer).__name__, getattr(layer, "bias", None) is not None
    number = float(getattr(layer, _NUMBERS[kind] or "", 0))
    if kind == "Dropout" and keeps_modes and not layer.training:
        number = 0.0
    outputs = len(layer.weight) if getattr(layer, "weight", None) is not None else 0
    spec = LayerSpec(kind, getattr(layer, "in_features", 0), outputs, has_bias, number)
    with torch.random.fork_rng([]):
        stock, own = (
            each.extra_repr().replace("inplace=True", "") for each in (spec.build(), layer)
        )
    if kind in ("LayerNorm", "GELU", "Flatten") and stock != own:
        raise UnverifiableError(f"the model's {kind} has options that cannot be verified")
    return spec
