"""Writes a weights file that has only some of a model's tensors."""

import collections
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from hushtorch.zoo import save_weights


class _Tensors(nn.Module):
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def state_dict(self, *args: Any, **options: Any) -> Any:
        # Copies, as torch saves all the memory behind a view, which may have other clients' rows.
        copies = {name: each.detach().cpu().clone() for name, each in self._tensors.items()}
        return collections.OrderedDict(copies)


def save_tensors(tensors: Mapping[str, Tensor], path: Path, **notes: Any) -> None:
    """`notes` are the keywords of `save_weights`."""
    save_weights(_Tensors(tensors), path, **notes)
