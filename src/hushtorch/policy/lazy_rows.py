"""The inputs of an image folder or an array file, which become float32 only when indexed."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from hushtorch.federated.client_data import Rows

_CHUNK_NUMBERS = 1 << 20


@dataclass(frozen=True)
class LazyRows:
    """It stands in for the x of a pair (x, y), wherever that is only indexed by row."""

    read: Callable[[Tensor], Tensor]
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Rows) -> Tensor:
        if isinstance(rows, slice):
            rows = torch.tensor(range(len(self))[rows], dtype=torch.int64)
        return self.read(rows).reshape(len(rows), *self.shape[1:])

    def reshape(self, *shape: int) -> "LazyRows":
        return LazyRows(self.read, shape)


HostedPair: TypeAlias = tuple[Tensor | LazyRows, Tensor]


def in_chunks(x: Tensor | LazyRows) -> Iterator[Tensor]:
    size = max(1, _CHUNK_NUMBERS // max(1, math.prod(x.shape[1:])))
    return (x[start : start + size] for start in range(0, len(x), size))
