"""Data sets whose rows are on workers."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from hushtorch.errors import UsageError
from hushtorch.federated.client_data import Collate
from hushtorch.federated.pointers.pieces import read_pieces
from hushtorch.runtime.coordinator.directory import Party, find_worker, id_of
from hushtorch.runtime.coordinator.placement import placement_error
from hushtorch.runtime.coordinator.worker_proxy import BaseWorker
from hushtorch.runtime.transport.messages import Metadata, WorkerId
from hushtorch.tensors import conversions
from hushtorch.tensors.keywords import keyword_aliases
from hushtorch.tensors.pointer import RemoteTensor, confirm_all, place_of
from hushtorch.tensors.remote import identity, movement
from hushtorch.tensors.wrapper import WrapperTensor


class BaseDataset(Dataset[tuple[Tensor, Tensor]]):
    """Rows of data and their targets. Its conversions change it in place, as a module's do.

    Args:
        data: A tensor, a pointer, or anything else that converts to a tensor.
        targets: One for each row, in the same place as the data.
        transform: Is applied to each row of data.
        owner: Has no effect. PySyft programs pass it.

    Raises:
        UsageError: If the two differ in length, or are not rows of numbers.
        PlacementError: If they are in different places.
    """

    def __init__(
        self,
        data: Any,
        targets: Any,
        transform: Callable[..., Any] | None = None,
        owner: object = None,
    ) -> None:
        self.data, self.targets = _as_rows("data", data), _as_rows("targets", targets)
        self.transform = transform
        if len(self.data) != len(self.targets):
            raise UsageError(
                f"there are {len(self.data)} rows of data and {len(self.targets)} targets: "
                "each row needs one"
            )
        if movement.location_of(self.data) != movement.location_of(self.targets):
            data_at, targets_at = place_of(self.data), place_of(self.targets)
            message = f"the data is {data_at} and the targets are {targets_at}."
            raise placement_error(f"{message} Send both to one worker.", data_at, targets_at)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: Any) -> tuple[Tensor, Tensor]:
        row = self.data[index]
        return row if self.transform is None else self._transformed(row), self.targets[index]

    def batch(self, rows: slice | Tensor) -> tuple[Tensor, Tensor]:
        """Copies some rows, in a number of commands that does not grow with the batch.

        Args:
            rows: A slice, or a tensor of indices.

        Returns:
            The transformed data, and the targets.
        """
        data, targets = (
            each[rows].clone() if isinstance(rows, slice) else each.index_select(0, rows)
            for each in (self.data, self.targets)
        )
        if self.transform is None:
            return data, targets
        try:
            return torch.vmap(self.transform, randomness="different")(data), targets
        except (RuntimeError, ValueError):  # It branches on values, or vmap lacks one of its ops.
            return torch.stack([self._transformed(row) for row in data]), targets

    @property
    def location(self) -> BaseWorker | None:
        return movement.location_of(self.data)

    @keyword_aliases(location="worker")
    def send(self, worker: Party) -> Self:
        """Sends the rows to a worker. Local rows are transformed first, once and for all.

        Args:
            worker: The worker, or its id.

        Returns:
            This data set.
        """
        if self.transform is None or isinstance(self.data, RemoteTensor):
            return self._convert(self.data, movement.send, worker)
        data = (
            torch.stack([self._transformed(row) for row in self.data]) if len(self) else self.data
        )
        self._convert(data, movement.send, worker).transform = None
        return self

    def get(self) -> Self:
        """Fetches the rows from their worker, or reveals their shares.

        Returns:
            This data set.
        """
        return self._convert(self.data, movement.get)

    def fix_precision(self, *args: Any, **kwargs: Any) -> Self:
        """Converts the rows to fixed point.

        Args:
            *args: As for a module's `fix_precision`.
            **kwargs: Likewise.

        Returns:
            This data set.
        """
        return self._convert(self.data, conversions.fix_precision, *args, **kwargs)

    def float_precision(self) -> Self:
        """Converts the rows back from fixed point.

        Returns:
            This data set.
        """
        return self._convert(self.data, conversions.float_precision)

    def share(self, *holders: Party, **kwargs: Any) -> Self:
        """Secret-shares the rows.

        Args:
            *holders: The workers that hold the shares.
            **kwargs: As for `sy.share`.

        Returns:
            This data set.
        """
        return self._convert(self.data, conversions.share, *holders, **kwargs)

    fix_prec, float_prec = fix_precision, float_precision

    def _convert(
        self, data: Tensor, convert: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Self:
        # A module converts both or neither. It holds aliases, to leave the caller's tensors alone.
        pair, targets = nn.Module(), self.targets
        for name, tensor, like in ("data", data, self.data), ("targets", targets, targets):
            pair.register_buffer(name, identity.relabel(tensor.detach(), Metadata.of(like)))
        self.data, self.targets = convert(pair, *args, **kwargs).buffers()
        return self

    def _transformed(self, row: Tensor) -> Tensor:
        assert self.transform is not None
        try:
            return torch.as_tensor(self.transform(row))
        except TypeError:  # One written for PySyft, such as ToTensor, takes an array.
            return torch.as_tensor(self.transform(row.numpy()))


class FederatedDataset:
    """One data set on each of several workers, indexed by worker id.

    Args:
        datasets: Data sets that have been sent, each to a different worker.

    Raises:
        UsageError: If one is local, or two are on the same worker.
    """

    def __init__(self, datasets: Iterable[BaseDataset]) -> None:
        self.datasets: dict[WorkerId, BaseDataset] = {}
        for dataset in datasets:
            if not isinstance(dataset, BaseDataset) or dataset.location is None:
                raise UsageError(
                    "a FederatedDataset is made of BaseDatasets on workers: call send() on each"
                )
            if dataset.location.id in self.datasets:
                raise UsageError(
                    f"two of the data sets are on {dataset.location.id!r}: join them with torch.cat"
                )
            self.datasets[dataset.location.id] = dataset

    @property
    def workers(self) -> list[WorkerId]:
        return list(self.datasets)

    def __getitem__(self, worker: Party) -> BaseDataset:
        worker_id = id_of(worker)
        if worker_id not in self.datasets:
            raise UsageError(f"{worker_id!r} has none of this data set, which is on {self.workers}")
        return self.datasets[worker_id]

    def get_dataset(self, worker: Party) -> BaseDataset:
        """Fetches one worker's data set, and removes it from this one.

        Args:
            worker: The worker, or its id.

        Returns:
            The data set, which is now local.

        Raises:
            UsageError: If the worker has none.
        """
        dataset = self[worker].get()
        del self.datasets[id_of(worker)]
        return dataset

    __iter__ = None  # Or Python would iterate by trying the ids 0, 1, 2...

    def __len__(self) -> int:
        return sum(map(len, self.datasets.values()))

    def __repr__(self) -> str:
        rows = {worker_id: len(dataset) for worker_id, dataset in self.datasets.items()}
        return f"FederatedDataset(rows by worker: {rows})"


def federate(
    dataset: Any, workers: Sequence[Party], *, collate_fn: Collate | None = None
) -> FederatedDataset:
    """Cuts a data set into contiguous chunks, and sends one to each worker.

    It reads and sends a piece at a time, so the data set need not fit in this script's memory.

    Args:
        dataset: Any map-style data set. An item is a (data, target) pair, or a dict of "labels"
            and one other key.
        workers: The workers, or their ids.
        collate_fn: Turns a list of items of any kind into such a pair or dict, with a row for each
            item. It gets one piece at a time, and must give each the same dtypes and row shapes.

    Returns:
        The chunks, by worker.

    Raises:
        UsageError: If a worker is named twice, there are too few rows, an item is neither such a
            pair nor such a dict, or the pieces do not fit together.
    """
    found = [find_worker(worker) for worker in workers]
    if not found or len(set(found)) < len(found):
        raise UsageError("federate() needs one or more different workers, as in [alice, bob]")
    if not hasattr(dataset, "__len__") or len(dataset) < len(found):
        raise UsageError(
            f"federate() needs a data set with a length, and a row for each of {len(found)} workers"
        )
    if collate_fn is not None and not callable(collate_fn):
        raise UsageError(f"collate_fn must be a function of a list of items, not {collate_fn!r}")
    size, longer = divmod(len(dataset), len(found))
    starts = [number * size + min(number, longer) for number in range(len(found) + 1)]
    return FederatedDataset(
        _send_chunk(dataset, range(start, stop), worker, collate_fn)
        for worker, start, stop in zip(found, starts[:-1], starts[1:], strict=True)
    )


def _send_chunk(
    dataset: Any, rows: range, worker: BaseWorker, collate_fn: Collate | None
) -> BaseDataset:
    """Writes each piece into its place on the worker. Joining them there would hold them twice."""
    pieces = read_pieces(dataset, rows, collate_fn, _as_columns)
    piece = next(pieces)
    if len(piece[0]) == len(rows):
        return BaseDataset(piece[0], piece[1]).send(worker)
    if any(isinstance(each, WrapperTensor) or each.layout != torch.strided for each in piece):
        # Pointers, encoded tensors and sparse tensors cannot be written into a plain tensor.
        data, targets = map(torch.cat, zip(piece, *pieces, strict=True))
        return BaseDataset(data, targets).send(worker)
    chunk = [
        movement.send(each[:0].detach(), worker).new_empty(len(rows), *each.shape[1:])
        for each in piece
    ]
    start = 0
    while piece:
        stop = start + len(piece[0])
        for column, whole in enumerate(chunk):
            chunk[column] = whole.to(torch.promote_types(whole.dtype, piece[column].dtype))
            chunk[column][start:stop].copy_(movement.send(piece[column].detach(), worker))
        confirm_all(chunk)  # Or the pieces would pile up on their way to a slow worker.
        start, piece = stop, ()  # Frees this piece before the next is read.
        piece = next(pieces, ())
    return BaseDataset(chunk[0], chunk[1])


def _as_columns(data: Any, targets: Any) -> tuple[Tensor, ...]:
    pair = BaseDataset(data, targets)
    return pair.data, pair.targets


def _as_rows(name: str, rows: Any) -> Tensor:
    try:
        is_list_of_tensors = isinstance(rows, list | tuple) and rows and isinstance(rows[0], Tensor)
        tensor = torch.stack(list(rows)) if is_list_of_tensors else torch.as_tensor(rows)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"the {name} must be numbers in rows of one shape: {error}") from None
    if tensor.ndim == 0:
        raise UsageError(f"the {name} must have rows, and this is a single number")
    return tensor
