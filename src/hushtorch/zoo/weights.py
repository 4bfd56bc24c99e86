"""Weights files: safetensors, or a plain state dict. Loading one never runs code from it."""

import contextlib
import json
import math
import os
import re
import secrets
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import msgspec
import torch
from torch import Tensor, nn

from hushtorch.data.encoding import Encoding
from hushtorch.errors import DataError, UsageError
from hushtorch.extras import require_extra
from hushtorch.tensors.wrapper import WrapperTensor
from hushtorch.torch_internals import STATE_DICT_METADATA
from hushtorch.wording import some_of
from hushtorch.zoo.quantized import dequantize, is_float8

FORMAT_VERSION = 2
_NOTES = "hushtorch"
_NOTES_KEY = ".hushtorch"
"""Our key in a state dict's metadata. The other keys are module paths, which start with no dot."""
_SAFETENSORS, _STATE_DICTS = ".safetensors", (".pt", ".pth")
_WRAPPERS = ("state_dict", "model_state_dict", "model")
_PARALLEL_PREFIX = "module."


class Folded(msgspec.Struct, frozen=True):
    """The standardisation that was folded into a linear layer, and that layer's bias before."""

    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    bias: tuple[float, ...]

    def __post_init__(self) -> None:
        is_finite = all(map(math.isfinite, (*self.mean, *self.deviation, *self.bias)))
        if len(self.mean) != len(self.deviation) or not is_finite or min(self.deviation) <= 0:
            raise ValueError("each mean needs a deviation above 0")


class _Notes(msgspec.Struct, omit_defaults=True):
    """Our metadata, as JSON. Version 1 has only the names."""

    version: int
    classes: tuple[str, ...] | None
    columns: tuple[str, ...] | None
    encoding: Encoding | None = None
    task: Literal["classification", "regression"] = "classification"
    scaling: dict[str, Folded] = {}


@dataclass(frozen=True)
class Weights:
    """What a weights file holds.

    Attributes:
        source: The file's name.
        tensors: Its state dict.
        classes: The name of each output, if the file has them.
        columns: The name of each input, if the model was trained on a table.
        encoding: How that table's raw columns become the inputs, for `data.load(encoded_as=)`.
        task: "classification" or "regression".
        scaling: The standardisation of the "inputs" and "targets", which the tensors include.
    """

    source: str
    tensors: Mapping[str, Tensor] = field(repr=False)
    classes: tuple[str, ...] | None = None
    columns: tuple[str, ...] | None = None
    encoding: Encoding | None = field(default=None, repr=False)
    task: str = "classification"
    scaling: Mapping[str, Folded] = field(default_factory=dict, repr=False)

    def other_outputs(self, model: nn.Module) -> int | None:
        """Tells whether these weights were trained for another number of classes.

        Args:
            model: The model that they are meant for.

        Returns:
            The size of its last layer in this file, or None unless that differs from its own.
        """
        name = _last_parameter(model)
        found = self.tensors.get(name, self.tensors.get(_PARALLEL_PREFIX + name))
        if found is None or found.shape[:1] in ((), model.get_parameter(name).shape[:1]):
            return None
        return len(found)

    def load_into(self, model: nn.Module, *, fresh_last_layer: bool = False) -> str | None:
        """Loads all of the tensors or none.

        Args:
            model: It is changed in place.
            fresh_last_layer: Lets a last layer with another number of outputs keep its own values.

        Returns:
            The name of that layer, if it did.

        Raises:
            DataError: A tensor is missing, unexpected or of the wrong shape.
        """
        own, given = model.state_dict(), dict(self.tensors)
        if given.keys() != own.keys() and all(name.startswith(_PARALLEL_PREFIX) for name in given):
            given = {name.removeprefix(_PARALLEL_PREFIX): each for name, each in given.items()}
        # Older files lack batch norm's counters, which torch too lets pass.
        given = {name: own[name] for name in own if name.endswith("num_batches_tracked")} | given
        given = _with_ties(model, given)
        fresh = _resized_last_layer(model, given) if fresh_last_layer else {}
        given |= {name: own[name] for name in fresh}
        faults = {
            "missing": [name for name in own if name not in given],
            "unexpected": [name for name in given if name not in own],
            "wrong shape": [
                f"{name} is {list(given[name].shape)}, not {list(own[name].shape)}"
                for name in own
                if name in given and given[name].shape != own[name].shape
            ],
        }
        if found := [f"{kind}: {some_of(names)}" for kind, names in faults.items() if names]:
            raise DataError(f"{self.source!r} does not fit this model. {'; '.join(found)}")
        model.load_state_dict(given)
        return next(iter(fresh.values()), None)


def load_weights(model: nn.Module, path: str | Path) -> Weights:
    """Loads a file into the model. After an error the model is as it was.

    Args:
        model: It is changed in place.
        path: A safetensors file or a state dict.

    Returns:
        What the file holds, with the names of its classes and columns.

    Raises:
        DataError: The file cannot be read, or does not fit the model.

    Examples:
        >>> sy.zoo.save_weights(sy.zoo.mlp(2, 3), "risk.pt", classes=["ill", "well"])
        >>> sy.zoo.load_weights(sy.zoo.mlp(2, 3), "risk.pt").classes
        ('ill', 'well')
    """
    weights = read_weights(path)
    weights.load_into(model)
    return weights


def read_weights(path: str | Path) -> Weights:
    """Reads a weights file. FP8 becomes float32.

    Args:
        path: A safetensors file or a state dict, as its first bytes tell, whatever its name.

    Returns:
        What the file holds.

    Raises:
        DataError: It is missing or damaged, or holds pickled code, NaN or infinity.
    """
    name = str(path)
    try:
        with Path(path).open("rb") as file:
            start = file.read(9)
    except OSError as error:
        raise DataError(f"cannot read the weights {name!r}: {error.strerror}") from error
    # A safetensors file starts with its header's length, in eight bytes, and then the JSON.
    weights = _read_safetensors(name) if start[8:] == b"{" else _read_state_dict(name)
    weights = replace(weights, tensors=dequantize(name, weights.tensors))
    if broken := _not_finite(weights.tensors):
        raise DataError(f"{name!r} has NaN or infinity in {some_of(broken)}")
    return weights


def save_weights(
    model: nn.Module,
    path: str | Path,
    *,
    classes: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    encoding: Encoding | None = None,
    task: Literal["classification", "regression"] = "classification",
    scaling: Mapping[str, Folded] | None = None,
) -> None:
    """Writes the whole file or nothing.

    Args:
        model: A plain model.
        path: Its suffix chooses the format: .safetensors, .pt or .pth.
        classes: The name of each output.
        columns: The name of each input.
        encoding: That of the examples which it was trained on, so that `infer` takes raw rows.
        task: With "regression", `infer` gives the output itself, and not a class.
        scaling: What `hushtorch train` folded into the model.

    Raises:
        UsageError: The model is not plain, or the file cannot be written.
        DataError: The model has NaN or infinity.
    """
    path = Path(path)
    require_weights_suffix(path)
    state = model.state_dict()
    if any(isinstance(tensor, WrapperTensor) for tensor in state.values()):
        raise UsageError("only a plain model can be saved: call get() and float_precision() first")
    if broken := _not_finite(state):
        raise DataError(f"{str(path)!r} was not written: NaN or infinity in {some_of(broken)}")
    if task not in ("classification", "regression"):
        raise UsageError(f'task must be "classification" or "regression", not {task!r}')
    version = FORMAT_VERSION if encoding or scaling or task == "regression" else 1
    names = (None if each is None else tuple(each) for each in (classes, columns))
    content = _Notes(version, next(names), next(names), encoding, task, dict(scaling or {}))
    notes = json.dumps(msgspec.to_builtins(content))
    target = path.resolve()
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            if path.suffix.lower() == _SAFETENSORS:
                file.write(_as_safetensors(state, notes))
            else:
                vars(state).setdefault(STATE_DICT_METADATA, {})[_NOTES_KEY] = {_NOTES: notes}
                torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except (OSError, RuntimeError) as error:  # torch reports a full disk as a RuntimeError.
        cause = getattr(error, "strerror", error)
        raise UsageError(f"cannot write {str(path)!r}: {cause}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def require_weights_suffix(path: Path) -> None:
    if path.suffix.lower() == _SAFETENSORS:
        require_extra("train", "safetensors")
    elif path.suffix.lower() not in _STATE_DICTS:
        raise UsageError(f"cannot save to {str(path)!r}: end its name in .safetensors, .pt or .pth")


def _as_safetensors(state: Mapping[str, Tensor], notes: str) -> bytes:
    from safetensors.torch import save

    # Copies, as the format has no room for tied weights or strides.
    copies = {
        name: each.clone(memory_format=torch.contiguous_format) for name, each in state.items()
    }
    return save(copies, {"format": "pt", _NOTES: notes})


def _read_safetensors(name: str) -> Weights:
    require_extra("train", "safetensors")
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(name, framework="pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            notes = (file.metadata() or {}).get(_NOTES)
    except (SafetensorError, OSError) as error:
        raise DataError(f"{name!r} is truncated or damaged ({error})") from error
    return _with_notes(name, tensors, notes)


def _with_notes(name: str, tensors: Mapping[str, Tensor], text: str | None) -> Weights:
    if text is None:
        return Weights(name, tensors)
    try:
        content = json.loads(text)
        if (version := content["version"]) in range(1, FORMAT_VERSION + 1):
            for key in ("classes", "columns"):
                content[key] = content[key] and [*map(str, content[key])]
            notes = msgspec.convert(content, _Notes)
            return Weights(name, tensors, *msgspec.structs.astuple(notes)[1:])
    except (ValueError, KeyError, TypeError, msgspec.ValidationError) as error:
        raise DataError(f"the class and column names in {name!r} are damaged") from error
    raise DataError(
        f"{name!r} has format version {version!r}, and this hushtorch reads up to "
        f"{FORMAT_VERSION}: upgrade it"
    )


def _read_state_dict(name: str) -> Weights:
    try:
        # An open file, as torch would go by the suffix of a name.
        with warnings.catch_warnings(action="ignore"), Path(name).open("rb") as file:
            found = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # Damaged bytes can raise nearly anything.
        if pickled := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise DataError(
                f"{name!r} holds a pickled {pickled[1]}, and loading that could run any code. "
                "Save the tensors alone: torch.save(model.state_dict(), path)"
            ) from error
        raise DataError(
            f"{name!r} is truncated, damaged or no weights file: expected safetensors or a "
            "state dict"
        ) from error
    if isinstance(found, dict):
        found = next((found[key] for key in _WRAPPERS if isinstance(found.get(key), dict)), found)
    if not isinstance(found, dict):
        raise DataError(f"{name!r} holds a {type(found).__name__}, not a state dict")
    if others := [str(key) for key, each in found.items() if not _is_dense(each)]:
        raise DataError(f"{name!r} is not a state dict. Not plain tensors: {some_of(others)}")
    notes = getattr(found, STATE_DICT_METADATA, {}).get(_NOTES_KEY, {}).get(_NOTES)
    return _with_notes(name, {str(key): each for key, each in found.items()}, notes)


def _is_dense(value: object) -> bool:
    return (
        isinstance(value, Tensor)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_quantized)
    )


def _with_ties(model: nn.Module, given: dict[str, Tensor]) -> dict[str, Tensor]:
    """Transformers saves a tied weight under only one of its names."""
    own = model.state_dict(keep_vars=True)
    by_id = {id(each): given[name] for name, each in own.items() if name in given}
    return {name: by_id[id(each)] for name, each in own.items() if id(each) in by_id} | given


def _last_parameter(model: nn.Module) -> str:
    return next(reversed(dict(model.named_parameters())), "")


def _resized_last_layer(model: nn.Module, given: Mapping[str, Tensor]) -> dict[str, str]:
    """The last layer's name for each of its tensors, if only their first dimension differs."""
    parameters = dict(model.named_parameters())
    layer = _last_parameter(model).rpartition(".")[0]
    own = {name: each for name, each in parameters.items() if name.rpartition(".")[0] == layer}
    is_resized = len(own) < len(parameters) and all(
        name in given
        and given[name].shape != each.shape
        and given[name].shape[1:] == each.shape[1:]
        for name, each in own.items()
    )
    return dict.fromkeys(own, layer) if is_resized else {}


def _not_finite(tensors: Mapping[str, Tensor]) -> list[str]:
    widened = ((name, each.float() if is_float8(each) else each) for name, each in tensors.items())
    return [name for name, tensor in widened if not tensor.isfinite().all()]
