"""Made-up items to try a model on. What a trial raises or counts leaves, so no row may shape it.

With no collate function all items have the same shapes, which are public, as an image's size is.
With one, the lengths of texts are private. So each array of whole numbers is taken to be a text,
and gets a fixed length, even if all the real ones happen to be equally long.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from hushtorch.data.token_labels import LABELS
from hushtorch.federated.client_data import Inputs

_TOKENS = 8


class ItemPart(NamedTuple):
    """One tensor of an item, without its values."""

    name: str | None
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.name or 'an input'} of {self.dtype} {[*self.shape]}"


Layout: TypeAlias = tuple[ItemPart, ...]
"""The inputs, and then the target."""


def layout_of(x: Inputs, y: Tensor, hides_lengths: bool) -> Layout:
    def part(name: str | None, batch: Tensor) -> ItemPart:
        shape = tuple(batch.shape[1:])
        is_text = hides_lengths and shape and not batch.is_floating_point()
        return ItemPart(name, (_TOKENS, *shape[1:]) if is_text else shape, batch.dtype)

    if isinstance(x, dict):
        return *(part(name, x[name]) for name in sorted(x)), part(LABELS, y)
    return *(part(None, each) for each in ((x,) if isinstance(x, Tensor) else x)), part(LABELS, y)


def made_up(layout: Layout, labels: Sequence[int]) -> list[Any]:
    """An item for each of these labels."""
    items: list[Any] = []
    for label in labels:
        values = [torch.full(p.shape, _filling(p, label), dtype=p.dtype) for p in layout]
        names = [each.name for each in layout]
        items.append(dict(zip(names, values, strict=True)) if all(names) else tuple(values))
    return items


def _filling(part: ItemPart, label: int) -> int:
    """1 suits a token, a length and a mask alike. A mask of zeros makes many models give NaN."""
    name = part.name or ""
    if name == LABELS:
        return 0 if part.dtype.is_floating_point else label
    if name.endswith("attention_mask"):
        return 1
    return int(not (part.dtype.is_floating_point or name.endswith(("type_ids", "padding_mask"))))
