"""Makes what federated jobs read a batch at a time: images, arrays, tokens or an owner's items."""

import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hushtorch.data.examples import Examples
from hushtorch.data.images import ImageFiles
from hushtorch.deployment.config import DataConfig
from hushtorch.errors import DataError
from hushtorch.federated.client_data import LazySamples, as_lazy
from hushtorch.policy.datasets import GuardedDataset
from hushtorch.policy.federation import allowed_code
from hushtorch.policy.item_sets import ItemSet
from hushtorch.policy.lazy_rows import LazyRows
from hushtorch.policy.trial_items import ItemPart, Layout
from hushtorch.runtime.aten.execution import seeded


def lazy_rows(data: GuardedDataset, examples: Examples) -> LazyRows:
    # The ledger compares the rows once a session, so it would miss a file that changes later.
    is_watched = data.rules.limits_rows and isinstance(examples._inputs, ImageFiles)
    checksums: dict[int, int] = {}

    def read(rows: Tensor) -> Tensor:
        with data.hiding_read_errors(), torch.inference_mode(False):
            x = examples.batch(rows)[0]
            for row, image in zip(rows.tolist(), x.numpy(), strict=True) if is_watched else ():
                checksum = zlib.crc32(image.tobytes())
                if checksums.setdefault(row, checksum) != checksum:
                    raise DataError(
                        f"{examples.place(row)} has changed since this session first read it. "
                        "Connect again."
                    )
            return x

    return LazyRows(read, (len(examples), *examples.shape))


def of_tokens(data: GuardedDataset, config: DataConfig, arrays: Mapping[str, Tensor]) -> ItemSet:
    layout = tuple(
        ItemPart(name, tuple(each.shape[1:]), each.dtype) for name, each in arrays.items()
    )
    return _item_set(data, config, LazySamples(_TokenRows(arrays), repr(data.name)), layout)


def of_loader(data: GuardedDataset, config: DataConfig, path: Path) -> ItemSet:
    assert config.loader
    with seeded(0):  # A random split must give every session the same rows.
        dataset = allowed_code.load(config.loader)(path)
    if (samples := as_lazy(dataset, repr(data.name))) is None:
        raise DataError(
            f"{config.loader} returned a {type(dataset).__name__}. Return a map-style data set, "
            "such as a list of items or TensorDataset(x, y)."
        )
    if not len(samples):
        raise DataError(f"{config.loader} found no items in {path}")
    return _item_set(data, config, samples, None)


def _item_set(
    data: GuardedDataset, config: DataConfig, samples: LazySamples, layout: Layout | None
) -> ItemSet:
    if config.collate_fn:
        samples = replace(samples, collate=allowed_code.load(config.collate_fn))
    example = allowed_code.load(config.example) if config.example else None
    classes = len(data.listing().classes or ())
    return ItemSet(samples, data.hiding_read_errors, config.limits_rows, example, classes, layout)


class _TokenRows:
    """Unlike `Columns`, it needs no labels, as a collate function may make them."""

    def __init__(self, arrays: Mapping[str, Tensor]) -> None:
        self._arrays = arrays

    def __len__(self) -> int:
        return len(next(iter(self._arrays.values())))

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Copies, as a collate function may write to them."""
        return {name: each[index].clone() for name, each in self._arrays.items()}
