"""Reads a data set's items in pieces of bounded size, and collates each into data and targets."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from hushtorch.data.token_labels import LABELS
from hushtorch.errors import UsageError
from hushtorch.federated.client_data import Collate

Columns = tuple[Tensor, ...]
"""The data and the targets, with a row for each item."""

PIECE_ROWS, PIECE_BYTES = 1024, 4 * 2**20
"""A piece ends when its items reach either."""


def read_pieces(
    dataset: Any, rows: range, collate_fn: Collate | None, as_columns: Callable[[Any, Any], Columns]
) -> Iterator[Columns]:
    """Yields the rows in pieces whose shapes agree, and whose dtypes can safely be promoted."""
    unread, start = iter(rows), rows.start
    first: list[Any] = []
    first_piece: Columns = ()
    kinds: tuple[set[object], ...] = set(), set()
    dtypes: tuple[set[torch.dtype], ...] = set(), set()
    while items := _read_items(dataset, unread):
        these = range(start, start + len(items))
        where = f"rows {these[0]:,} to {these[-1]:,}"
        if collate_fn is None:
            # The first item decides how torch collates a list, so it leads every piece.
            skipped, first = len(first), first or items[:1]
            pair = _collate(first[:skipped] + items, kinds, where)
            piece = tuple(each[skipped:] if skipped else each for each in as_columns(*pair))
        else:
            pair = _as_pair(collate_fn(items), "what collate_fn returns")
            piece = as_columns(*pair)
        if len(piece[0]) != len(these):
            raise UsageError(
                f"collating {len(these):,} items gave {len(piece[0]):,} rows: pass a collate_fn "
                "that returns one row for each item"
            )
        first_piece = first_piece or tuple(
            torch.empty(each.shape, dtype=each.dtype, device="meta") for each in piece
        )
        for column, name in enumerate(["data", "targets"]):
            dtypes[column].add(piece[column].dtype)
            # With three dtypes, a piece may have rounded values that the whole would have kept.
            may_promote = collate_fn is None and len(kinds[column]) <= 2
            if len(dtypes[column]) > 1 and not may_promote:
                raise UsageError(
                    f"by {where}, the {name} came in the dtypes "
                    f"{sorted(map(str, dtypes[column] | kinds[column]))}: convert them to one"
                )
            shape, expected = piece[column].shape[1:], first_piece[column].shape[1:]
            if shape != expected:
                raise UsageError(
                    f"a row of the {name} has the shape {list(shape)} in {where}, and "
                    f"{list(expected)} before them. federate() collates a piece at a time: pad "
                    "every row to one fixed shape."
                )
        start = these.stop
        del items, pair
        yield piece
        del piece


def _read_items(dataset: Any, unread: Iterator[int]) -> list[Any]:
    items, size = [], 0
    for row in unread:
        items.append(dataset[row])
        size += sum(map(_bytes_of, _leaves(items[-1])))
        if len(items) >= PIECE_ROWS or size >= PIECE_BYTES:
            break
    return items


def _collate(items: list[Any], kinds: tuple[set[object], ...], where: str) -> tuple[Any, ...]:
    """Torch's default collation. Adds the dtypes and types of the values to `kinds`."""
    pairs = [_as_pair(item, "each item") for item in items]
    keys = {frozenset(item) for item in items if isinstance(item, Mapping)}
    if len(keys) > 1:
        raise UsageError(
            f"by {where}, the items had different keys, {[*map(set, keys)]}: give all the same two"
        )
    columns = [[pair[column] for pair in pairs] for column in range(2)]
    for seen, values in zip(kinds, columns, strict=True):
        seen.update(getattr(each, "dtype", type(each)) for each in _leaves(values))
    try:
        return tuple(_rows_first(default_collate(values)) for values in columns)
    except (RuntimeError, TypeError) as error:
        error.add_note(
            f"federate() was stacking {where}. Give all the items of a chunk one shape and "
            "type, or pass a collate_fn that does."
        )
        raise


def _as_pair(item: Any, subject: str) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        if len(item) != 2 or LABELS not in item:
            raise UsageError(
                f'federate() needs {subject} to be a pair, or a dict of "labels" and one other '
                f"key, as a worker holds one tensor of data. This dict has the keys {list(item)}. "
                "Pass a collate_fn that returns (data, targets), or use fl.simulate, which takes "
                "any dict."
            )
        return next(item[key] for key in item if key != LABELS), item[LABELS]
    if not isinstance(item, Sequence) or isinstance(item, str | bytes) or len(item) != 2:
        raise UsageError(f"federate() needs {subject} to be a pair: the data and its target")
    return item[0], item[1]


def _rows_first(collated: Any) -> Any:
    """Torch collates lists into a tensor for each position, which would transpose the rows."""
    if isinstance(collated, list | tuple) and collated:
        positions = [_rows_first(each) for each in collated]
        tensors = [each for each in positions if isinstance(each, Tensor)]
        if len(tensors) == len(positions) and len({each.shape for each in tensors}) == 1:
            return torch.stack(tensors, 1)
    return collated


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | Mapping):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(each)
    else:
        yield value


def _bytes_of(value: Any) -> int:
    if isinstance(value, Tensor):  # A sparse tensor has no `nbytes`.
        return value.numel() * value.element_size()
    return int(getattr(value, "nbytes", 0)) or sys.getsizeof(value)
