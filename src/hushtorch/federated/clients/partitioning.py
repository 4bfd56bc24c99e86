"""Partitions one data set among many clients. Only indices are stored.

An *assignment* is an array with the index of a client for each sample.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

from hushtorch.errors import DataError, UsageError
from hushtorch.federated.client_data import Collate, Rows, Samples
from hushtorch.federated.clients.clients import Clients
from hushtorch.federated.clients.samples import SampleSet
from hushtorch.federated.clients.sources import IndexedDataset, indexed
from hushtorch.federated.history import ClientId
from hushtorch.federated.rng import generator_for
from hushtorch.ranges import require_count
from hushtorch.wording import listed

Integers: TypeAlias = NDArray[np.int64]
PARTITIONS = ("iid", "dirichlet", "shards", "column")
_EXACT_BELOW = {torch.float32: 2**24, torch.float64: 2**53}


def partition(
    dataset: Any,
    clients: int = 100,
    by: str = "iid",
    *,
    alpha: float = 0.5,
    shards: int = 2,
    column: Any = None,
    test: Any = None,
    test_column: Any = None,
    seed: int = 0,
    collate_fn: Collate | None = None,
) -> Clients:
    """Divides a data set among clients.

    Args:
        dataset: Any map-style data set of tuples or dicts, or a pair of tensors.
        clients: How many clients to make. Their ids are 0, 1, and so on.
        by: "iid" for equal random parts, "dirichlet", "shards" or "column".
        alpha: For "dirichlet": the smaller it is, the fewer classes each client has.
        shards: For "shards": how many runs of the samples, sorted by label, each client gets.
        column: For "column": a feature's name, its index in x, or one key for each sample.
            Each distinct value is a client, and `clients` is not used.
        test: A test set. It is divided by the same feature, by `test_column`, or else so that
            each client gets the mix of labels that it trains on.
        test_column: One key for each test sample.
        seed: Fixes the partition.
        collate_fn: Makes a batch of a list of items. With it, or with dict items, a client is a
            data set that is read a batch at a time. Otherwise it is loaded whole, as (x, y).

    Returns:
        The clients, which load their samples on demand.

    Raises:
        UsageError: If an option is invalid, or there are too few samples.
        DataError: If the data set is empty or malformed, or a sample has no key.

    Examples:
        >>> fl.partition((torch.randn(100, 4), torch.arange(100) % 5), 10, by="dirichlet")
        Clients(10 clients with 100 samples; 5 classes)
    """
    if by not in PARTITIONS:
        raise UsageError(f"by must be one of {listed(PARTITIONS)}, not {by!r}")
    if (by == "column") != (column is not None):
        raise UsageError('by="column" and column= go together: a feature, or a key for each sample')
    source, random = indexed(dataset, collate_fn), generator_for(seed, "partition")
    ids: Sequence[ClientId]
    if by == "column":
        ids, assignment = _keyed(source, column)
    else:
        require_count("clients", clients)
        if clients > len(source):
            raise UsageError(f"{len(source):,} samples are too few for {clients:,} clients")
        ids = range(clients)
        if by == "iid":
            assignment = _iid(len(source), clients, random)
        elif not source.has_classes:
            raise UsageError(f'by="{by}" needs a class for each sample. Use "iid" or "column".')
        elif by == "dirichlet":
            assignment = _dirichlet(_classes(source), clients, alpha, random)
        else:
            assignment = _shards(_classes(source), clients, shards, random)

    sources, test_samples = [source], None
    if test is not None:
        sources.append(other := indexed(test, collate_fn))
        keys = column if test_column is None and isinstance(column, str | int) else test_column
        if keys is not None:
            test_samples = _partitioned(other, *_keyed(other, keys))
        else:
            mixed = _alike(_classes(other), _classes(source), assignment, random)
            test_samples = _partitioned(other, ids, mixed)
    classes = None
    if source.class_names is None and not source.labels.is_floating_point():
        classes = max(0, *(int(each.labels.max()) for each in sources)) + 1
    return Clients(
        _partitioned(source, ids, assignment),
        test_samples,
        classes=classes,
        class_names=source.class_names,
        columns=source.columns,
        inferred=source.inferred,
        encoding=source.encoding,
    )


def _classes(source: IndexedDataset) -> Integers:
    """Each sample's class. Targets that are not classes all count as class 0."""
    if not source.has_classes:
        return np.zeros(len(source), np.int64)
    return source.labels.flatten().long().cpu().numpy()


def _partitioned(
    source: IndexedDataset, ids: Sequence[ClientId], assignment: Integers
) -> SampleSet:
    order = torch.from_numpy(np.argsort(assignment, kind="stable"))
    counts = np.bincount(assignment, minlength=len(ids))
    starts = dict(zip(ids, (np.cumsum(counts) - counts).tolist(), strict=True))
    sizes = {client: size for client, size in zip(ids, counts.tolist(), strict=True) if size}

    def fetch(client: ClientId, rows: Rows) -> Samples:
        return source.take(order[starts[client] : starts[client] + sizes[client]][rows])

    return SampleSet(sizes, fetch)


def _keyed(source: IndexedDataset, column: Any) -> tuple[list[ClientId], Integers]:
    keys = _feature(source, column) if isinstance(column, str | int) else np.asarray(column)
    if keys.shape != (len(source),):
        raise UsageError(
            f"column needs one key for each of the {len(source):,} samples, and has shape "
            f"{keys.shape}"
        )
    if keys.dtype.kind in "fO":
        for row, key in enumerate(keys.tolist()):
            if key is None or key != key:
                raise DataError(f"sample {row} has no key ({key}), so it belongs to no client")
    values, assignment = np.unique(
        keys.astype(str) if keys.dtype == object else keys, return_inverse=True
    )
    if values.dtype.kind == "f":
        return [int(key) if key.is_integer() else str(key) for key in values], assignment
    return [key if type(key) is int else str(key) for key in values.tolist()], assignment


def _feature(source: IndexedDataset, column: str | int) -> Any:
    if isinstance(column, str):
        if (levels := _levels(source, column)) is not None:
            return levels
        if column not in (source.columns or ()):
            known = f"The features are {listed(source.columns)}." if source.columns else ""
            raise UsageError(f"there is no column {column!r}. {known or 'Give its index in x.'}")
        column = (source.columns or ()).index(column)
    shape = source.take(torch.tensor([0]))[0].shape[1:]
    if len(shape) != 1 or not -shape[0] <= column < shape[0]:
        raise UsageError(f"inputs of shape {tuple(shape)} have no column {column}")
    values = source.feature(column)
    if source.encoding and (flag := source.encoding.flags.get(column % shape[0])):
        values = values.masked_fill(source.feature(flag) == 1, math.nan)
    if values.dtype in _EXACT_BELOW and values.abs().max() >= _EXACT_BELOW[values.dtype]:
        raise DataError(
            f"column {column} has values too large for {str(values.dtype).removeprefix('torch.')} "
            "to tell apart, so clients would merge. Give column= one key for each sample, or read "
            "a table with load_csv."
        )
    return values.cpu().numpy()


def _levels(source: IndexedDataset, name: str) -> Any:
    """Each sample's category, if a table's column of this name is one-hot. None in a gap."""
    if (encoding := source.encoding) is None or name not in encoding.columns:
        return None
    at = encoding.columns.index(name)
    if not (levels := encoding.fields[at].levels):
        return None
    first = [feature.column for feature in encoding.features].index(at)
    keys = np.full(len(source), None)
    for rows in torch.arange(len(source)).split(4096):
        is_set, level = source.take(rows)[0][:, first : first + len(levels)].max(1)
        keys[rows.numpy()] = np.where(
            is_set.numpy() == 1, np.array(levels, object)[level.numpy()], None
        )
    return keys


def _iid(samples: int, clients: int, random: Generator) -> Integers:
    return random.permutation(samples) % clients


def _dirichlet(labels: Integers, clients: int, alpha: float, random: Generator) -> Integers:
    """Each class is divided in shares drawn from Dirichlet(alpha)."""
    if not 0 < alpha < math.inf:
        raise UsageError(f"alpha must be above 0, not {alpha!r}")
    assignment = np.empty_like(labels)
    for rows in _by_class(labels, random).values():
        ends = np.cumsum(random.dirichlet(np.full(clients, alpha)))
        assignment[rows] = np.searchsorted(ends[:-1], _spread(len(rows), random))
    # A client that drew nothing takes one sample from a client that can spare it.
    empty = np.flatnonzero(np.bincount(assignment, minlength=clients) == 0)
    order = random.permutation(len(assignment))
    spare = np.delete(order, np.unique(assignment[order], return_index=True)[1])
    assignment[spare[: len(empty)]] = empty
    return assignment


def _shards(labels: Integers, clients: int, each: int, random: Generator) -> Integers:
    """The samples are sorted by label and cut into equal shards, which are assigned at random."""
    require_count("shards", each)
    if (count := clients * each) > len(labels):
        raise UsageError(
            f"{len(labels):,} samples cannot make {each} shards for each of {clients:,} clients"
        )
    order = np.concatenate(list(_by_class(labels, random).values()))
    assignment = np.empty_like(labels)
    assignment[order] = _iid(count, clients, random)[np.arange(len(order)) * count // len(order)]
    return assignment


def _alike(
    labels: Integers, like: Integers, like_assignment: Integers, random: Generator
) -> Integers:
    """Each client gets the share of each class that it has in `like`, to within a sample."""
    assignment = np.empty_like(labels)
    known = _by_class(like, random)
    for label, rows in _by_class(labels, random).items():
        pool = np.sort(like_assignment[known[label]] if label in known else like_assignment)
        assignment[rows] = pool[(_spread(len(rows), random) * len(pool)).astype(int)]
    return assignment


def _spread(count: int, random: Generator) -> NDArray[np.float64]:
    """Evenly spaced in [0, 1), from a random start so that rounding favours no client."""
    return (np.arange(count, dtype=np.float64) + random.random()) / count


def _by_class(labels: Integers, random: Generator) -> dict[int, Integers]:
    """The rows of each class, shuffled."""
    order = random.permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    classes, starts = np.unique(labels[order], return_index=True)
    return dict(zip(classes.tolist(), np.split(order, starts[1:]), strict=True))
