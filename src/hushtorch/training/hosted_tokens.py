"""Token arrays that their owners host, pooled as one dict of shared tensors for each split."""

from typing import Any

import torch
from torch import Tensor

from hushtorch.errors import DataError
from hushtorch.tensors.remote.movement import get
from hushtorch.training.placement import Placement

TOKENS = "#tokens"
"""The tag of each array of a data set of `kind = "tokens"`. Its description is its name."""


class HostedTokens:
    """Pointers to the owners' arrays. It is false if they host none under this tag."""

    def __init__(self, cluster: Any, tag: str) -> None:
        listings = cluster.catalogue(tag)
        self.parts: dict[str, dict[str, dict[str, Tensor]]] = {}
        """By split, owner and name."""
        for split in ("train", "test"):
            for owner in sorted(o for o, each in listings.items() if each.shape == ()):
                if found := cluster[owner].search(tag, TOKENS, f"#{split}"):
                    arrays = {vars(each)["description"]: each for each in found}
                    self.parts.setdefault(split, {})[owner] = dict(sorted(arrays.items()))
        if not self.parts:
            return
        cluster._require_none_lost(tag)
        if others := sorted(listings.keys() - self.parts["train"].keys()):
            raise DataError(
                f'{others[0]!r} hosts {tag!r} without kind = "tokens", and another owner with it. '
                "Have them all write it in their configs."
            )
        for by_owner in self.parts.values():
            _require_alike(by_owner)

    def __bool__(self) -> bool:
        return bool(self.parts)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of one training row."""
        return _shapes(next(iter(self.parts["train"].values())))

    def sizes(self) -> list[str]:
        return [
            f"{len(next(iter(arrays.values()))):,} {split} rows at {owner}"
            for split, by_owner in self.parts.items()
            for owner, arrays in by_owner.items()
        ]

    def share(self, split: str, placement: Placement) -> dict[str, Tensor]:
        """Has the owners share their rows straight to the holders, in the order of their names."""
        owners = self.parts[split].values()
        return {
            name: torch.cat([get(placement.put(arrays[name])) for arrays in owners])
            for name in next(iter(owners))
        }


def _shapes(arrays: dict[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(each.shape[1:]) for name, each in arrays.items()}


def _require_alike(by_owner: dict[str, dict[str, Tensor]]) -> None:
    def described(arrays: dict[str, Tensor]) -> str:
        return ", ".join(f"{n} of {[*x.shape[1:]]} {x.dtype}" for n, x in arrays.items())

    (first, own), *others = by_owner.items()
    for owner, arrays in others:
        if described(arrays) != described(own):
            raise DataError(
                f"a row of {first!r} has {described(own)}, and one of {owner!r} "
                f"{described(arrays)}. Have the owners save the same arrays, from one tokenizer "
                'with padding="max_length" and the same max_length.'
            )
