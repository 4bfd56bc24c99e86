"""Makes a `SharedTable` of rows that the script has, or that owners host."""

from collections.abc import Sequence
from typing import Any

import torch
from msgspec.structs import replace

from hushtorch.data.matching import require_same_schema
from hushtorch.data.schema import Schema, SchemaLike
from hushtorch.data.table import read_table
from hushtorch.errors import DataError, UsageError
from hushtorch.extras import require_extra
from hushtorch.runtime.coordinator.directory import Party
from hushtorch.runtime.coordinator.group import Group
from hushtorch.tables.analysis import Origin, TablePart, words_tag
from hushtorch.tables.layout import word_names, words_of
from hushtorch.tables.rows import as_tensor
from hushtorch.tables.table import SharedTable
from hushtorch.tensors.conversions import share
from hushtorch.tensors.remote.movement import get
from hushtorch.tensors.values.backends import SharedBackend
from hushtorch.tensors.values.value import EXACT, Value
from hushtorch.wording import listed


def share_table(
    frame: Any,
    *holders: Party,
    crypto_provider: Party | None = None,
    schema: "SchemaLike | None" = None,
    drop: Sequence[str] = (),
    encoding: str | None = None,
    sheet: str | int | None = None,
    decimal: str | None = None,
) -> SharedTable:
    """Splits a table that this script has into secret shares.

    Args:
        frame: A DataFrame, or a CSV, Excel or Parquet file.
        *holders: Two or more workers, or their ids.
        crypto_provider: The dealer. By default this script deals.
        schema: A Frictionless Table Schema. By default the values show the types, and the holders
            can then tell how many levels a category has, and which columns have a gap.
        drop: Columns to leave out.
        encoding: A text file's, if it is not UTF-8.
        sheet: A workbook's sheet.
        decimal: A text file's decimal mark.

    Returns:
        The table, less any columns of free text.

    Raises:
        DataError: The file cannot be read, or a value is outside the schema.

    Examples:
        >>> import pandas as pd
        >>> sy.share_table(pd.DataFrame({"age": [61, 35]}), alice, bob).columns
        ['age']
    """
    options: dict[str, Any] = {"encoding": encoding, "sheet": sheet, "decimal": decimal}
    table = read_table(frame, schema=schema, drop=drop, **options)
    _require_words(table.schema, "the table")
    words = share(words_of(table, table.schema.names), *holders, crypto_provider=crypto_provider)
    values = {
        field.name: table.frame[field.name].dropna().drop_duplicates().sort_values().tolist()
        for field in table.schema.fields
        if field.kind in ("number", "integer", "date")
    }
    fields = table.schema.fields
    if schema is None:  # The levels are then sorted, or in the order of a DataFrame's Categorical.
        fields = tuple(replace(field, is_ordered=True) for field in fields)
    return SharedTable(Schema(fields), words, values)


def pooled_table(cluster: Any, tag: str, owners: Sequence[str] | None, split: str) -> SharedTable:
    """The owners' rows, in the order of their names, with the first one's order of columns."""
    require_extra("tables", "pandas")
    if split not in ("train", "test"):
        raise UsageError(f'split must be "train" or "test", not {split!r}')
    listings = hosts_of(cluster, tag, needs_all=owners is None)
    if split == "test":
        listings = {owner: each for owner, each in listings.items() if each.has_test}
        if not listings:
            raise DataError(f"no owner's config gives {tag!r} a `test` file")
    if isinstance(owners, str) or (owners is not None and not owners):
        raise UsageError('owners must list their names, as in owners=["north", "south"]')
    names = sorted(listings if owners is None else {getattr(each, "id", each) for each in owners})
    for name in names:
        if name not in listings:
            raise DataError(f"{name!r} hosts no data as {tag!r}. Only {listed([*listings])} do.")
        if listings[name].schema is None:
            raise DataError(f"what {name!r} hosts as {tag!r} is not a table with a header")
    schemas = {name: listings[name].schema.without(*listings[name].key) for name in names}
    schema = schemas[names[0]]
    require_same_schema(schemas)
    _require_words(schema, repr(tag))
    holders, dealer = roles_for(cluster, [listings[name] for name in names])
    parts, order = [], word_names(schema.fields)
    for name in names:
        (pointer,) = cluster[name].search(words_tag(listings[name].name, split))
        if listings[name].pointers:  # Approved plans have the ops that encode it.
            words = get(share(pointer, *holders, crypto_provider=dealer))
        else:
            backend = SharedBackend(Group.of(holders, dealer))
            shares = backend.distribute_from(pointer._live_handle)
            words = as_tensor(Value.stored(backend, shares, pointer.shape, EXACT), torch.int64)
        own = word_names(schemas[name].fields)
        parts.append(words if own == order else words[:, [*map(own.index, order)]])
    table = SharedTable(schema, torch.cat(parts))
    if any(listings[name].policy == "open" for name in names):
        return table
    hosted = tuple(
        TablePart(name, listings[name].name, len(words), schemas[name])
        for name, words in zip(names, parts, strict=True)
    )
    return table._with(origin=Origin(cluster, hosted, split, {n: listings[n] for n in names}))


def hosts_of(cluster: Any, tag: str, needs_all: bool = False) -> dict[str, Any]:
    """The listing of each owner who hosts it."""
    listings: dict[str, Any] = cluster.catalogue(tag)
    if needs_all or not listings:
        cluster._require_none_lost(tag)
    if not listings:
        raise DataError(
            f"no worker of the cluster hosts data as {tag!r}. Ask the owners for the name or a tag "
            "that their configs give it."
        )
    return listings


def roles_for(cluster: Any, listings: Sequence[Any]) -> tuple[Sequence[Party], Party]:
    """The cluster file's holders and dealer, or else those that an owner's config names."""
    named = next((each for each in listings if each.holders and each.dealer), None)
    holders = cluster.holders or [cluster[name] for name in (named.holders if named else ())]
    dealer = cluster.dealer or (named and cluster[named.dealer])
    if not holders or dealer is None:
        raise UsageError(
            "a table needs holders and a dealer. Name them in the cluster file, as in "
            'holders = ["north", "south"] and dealer = "dealer".'
        )
    return holders, dealer


def _require_words(schema: Schema, subject: str) -> None:
    if not word_names(schema.fields):
        raise DataError(f"{subject} has only columns of text. Give one its categories in a schema.")
