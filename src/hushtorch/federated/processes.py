"""The processes that share a simulation under `torchrun`. Only plain tensors pass between them."""

import atexit
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor, distributed

from hushtorch.runtime.aten.specs import DTYPES

_Item = TypeVar("_Item")


class ProcessGroup:
    """Each process trains its shard of the clients, and repeats all of the server's work."""

    def __init__(self, alone: bool = False) -> None:
        is_launched = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ
        if is_launched and not alone and not distributed.is_initialized():
            distributed.init_process_group("gloo")
            atexit.register(_leave)
        is_joined = not alone and distributed.is_available() and distributed.is_initialized()
        self.rank = distributed.get_rank() if is_joined else 0
        self.count = distributed.get_world_size() if is_joined else 1

    def shard(self, items: Sequence[_Item]) -> Sequence[_Item]:
        return items[self.rank :: self.count]

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums over the processes, in place. With zeros in the others' rows, this gathers."""
        if self.count > 1:
            distributed.all_reduce(tensor)
        return tensor

    def gather(self, own: Mapping[int, Tensor], limit: int) -> dict[int, Tensor]:
        """Gives every process the tensors of all. Their keys differ, and are below `limit`."""
        if self.count == 1:
            return {**own}
        dtypes = [*DTYPES.values()]
        most = torch.tensor(max((each.ndim for each in own.values()), default=0))
        distributed.all_reduce(most, distributed.ReduceOp.MAX)
        layouts = torch.zeros(limit, 3 + int(most), dtype=torch.int64)
        for key, each in own.items():
            layout = [1 + dtypes.index(each.dtype), each.nbytes, each.ndim, *each.shape]
            layouts[key, : len(layout)] = torch.tensor(layout)
        rows = {key: row for key, row in enumerate(self.all_reduce(layouts).tolist()) if row[0]}
        sizes = [row[1] for row in rows.values()]
        whole = torch.zeros(sum(sizes), dtype=torch.uint8)
        parts = dict(zip(rows, whole.split(sizes), strict=True))
        for key, each in own.items():
            parts[key].copy_(each.contiguous().view(-1).view(torch.uint8))
        self.all_reduce(whole)
        return {
            key: parts[key].clone().view(dtypes[dtype - 1]).view(shape[:ndim])
            for key, (dtype, _, ndim, *shape) in rows.items()
        }

    def union(self, own: Iterable[int], limit: int) -> set[int]:
        """The union of each process's own numbers, which are below `limit`."""
        counts = torch.zeros(limit, dtype=torch.int64)
        counts[[*own]] = 1
        return {*self.all_reduce(counts).nonzero()[:, 0].tolist()}

    def agree_on(self, number: int) -> bool:
        return not self.all_reduce((self.broadcast(torch.tensor(number)) != number).long())

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Gives every process the first one's values, in place."""
        if self.count > 1:
            sent = tensor.detach().contiguous()
            distributed.broadcast(sent.view(torch.uint8) if sent.dtype is torch.bool else sent, 0)
            tensor.detach().copy_(sent)
        return tensor


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
