"""All that is public about a save. It is stored with each holder's shares."""

import hashlib
from typing import Literal, TypeAlias

import msgspec
import numpy as np
import torch
from torch import Tensor

from hushtorch.errors import DataError, UsageError
from hushtorch.ring.words import Shape
from hushtorch.runtime.aten.specs import DTYPES, Spec
from hushtorch.runtime.coordinator.alarms import Causes
from hushtorch.runtime.transport.messages import WorkerId
from hushtorch.tensors.fixed import FixedTensor

MOST_BYTES = 1 << 23


class _SavedItem(msgspec.Struct, frozen=True, tag=True):
    """The tags and field names of these are written into saves, so they never change."""


class Plain(_SavedItem, frozen=True, tag="Plain"):
    dtype: str
    shape: Shape
    values: bytes

    @staticmethod
    def of(tensor: Tensor) -> "Plain":
        dtype = Spec.of(tensor).dtype
        dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach().to_dense())
        return Plain(dtype, tuple(tensor.shape), dense.view(-1).view(torch.uint8).numpy().tobytes())

    def tensor(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=DTYPES[self.dtype])
        tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(self.values, np.uint8)
        return tensor


class Secret(_SavedItem, frozen=True, tag="Secret"):
    content: int | Plain
    """An index into the save's shares, or the value itself if it is a public constant."""
    dtype: str
    precision: int
    scale: int
    requires_grad: bool


class ListItem(_SavedItem, frozen=True, tag="Items"):
    items: list["Item"]
    is_tuple: bool


class DictItem(_SavedItem, frozen=True, tag="Pairs"):
    pairs: list[tuple[int | str, "Item"]]


class ModuleState(_SavedItem, frozen=True, omit_defaults=True, tag="ModuleState"):
    tensors: dict[str, Secret]
    public: dict[str, bytes] = {}
    """The digest of each tensor that `share(only=...)` left public. Its values are not saved."""


class OptimizerState(_SavedItem, frozen=True, tag="OptimizerState"):
    kind: str
    shapes: list[list[Shape]]
    """The shapes of the parameters in each group."""
    state_dict: DictItem


_Scalar: TypeAlias = bool | int | float | str | None
Item: TypeAlias = _Scalar | Plain | Secret | ListItem | DictItem | ModuleState | OptimizerState


class Manifest(msgspec.Struct, frozen=True, omit_defaults=True):
    version: Literal[1, 2, 3]
    """The lowest that has every field that is set, so that a reader that would ignore one refuses.

    2 has the fields below that have defaults, and 3 a module's public tensors.
    """
    root: Item
    dealer: WorkerId
    compares_by_fss: bool
    other_comparison: str | None = None
    """The name of a comparison protocol that is neither "tree" nor "fss"."""
    causes: dict[int, Causes] = {}
    """By the index of a share that has an alarm, the checks that can have set it."""
    bounds: dict[int, float] = {}
    """By the index of a share that is not yet known to be in range, its public bound."""

    @property
    def comparison(self) -> str:
        return self.other_comparison or ("fss" if self.compares_by_fss else "tree")


def digest(tensor: Tensor) -> bytes:
    """Of a public tensor's shape and values. A 16-bit float counts as the same in float32."""
    plain = (tensor.float_precision() if isinstance(tensor, FixedTensor) else tensor).detach().cpu()
    if plain.is_floating_point() and plain.element_size() < 4:
        plain = plain.float()
    found = hashlib.sha256(repr([*plain.shape]).encode())
    found.update(plain.to_dense().contiguous().numpy().data)
    return found.digest()


def encode(
    root: Item,
    dealer: WorkerId,
    comparison: str,
    causes: dict[int, Causes],
    bounds: dict[int, float],
    has_public: bool = False,
) -> bytes:
    other = None if comparison in ("tree", "fss") else comparison
    version: Literal[1, 2, 3] = 3 if has_public else 2 if other or causes or bounds else 1
    manifest = Manifest(version, root, dealer, comparison == "fss", other, causes, bounds)
    try:
        encoded = msgspec.msgpack.encode(manifest)
    except (OverflowError, UnicodeError, TypeError) as error:
        raise UsageError(f"a plain value cannot be saved: {error}") from None
    if len(encoded) > MOST_BYTES:
        raise UsageError(
            f"the plain part of this save has {len(encoded):,} bytes, and the limit is "
            f"{MOST_BYTES >> 20} MiB. Share its large tensors, or keep them with torch.save."
        )
    return encoded


def decode(encoded: bytes, name: str) -> Manifest:
    try:
        return msgspec.msgpack.decode(encoded, type=Manifest)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise DataError(
            f"{name!r} was saved by a newer hushtorch ({error}). Upgrade this one."
        ) from None
