"""Matches the columns of two tables by name, as each file has an order of its own."""

import itertools
from collections.abc import Mapping, Sequence

from hushtorch.data.schema import Schema
from hushtorch.errors import DataError
from hushtorch.wording import difference


def positions(names: Sequence[str], among: Sequence[str]) -> list[int] | None:
    """The index of each name in `among`, or None unless each has one of its own.

    If the exact spellings do not match, case is ignored.
    """
    for spelling in (str, str.casefold):
        known = {spelling(name): index for index, name in enumerate(among)}
        found = [known.get(spelling(name), -1) for name in names]
        if -1 not in found and len({*found}) == len(found) and len(known) == len(among):
            return found
    return None


def require_same_schema(schemas: Mapping[str, Schema]) -> None:
    """`schemas` has each owner's, by the owner's name."""
    for (first, one), (owner, other) in itertools.pairwise(schemas.items()):
        if how := one.difference(other, first, owner):
            raise DataError(f"the owners' schemas differ: {how}. Have them agree on one schema.")


def column_order(
    wanted: Sequence[str] | None,
    wanted_by: str,
    own: Sequence[str] | None,
    owner: str,
    fix: str = "Give them the same names.",
) -> list[int] | None:
    """The indices that put a table's columns, `own`, in the `wanted` order.

    It is None if they need not move, or if either side has no names. If the two sides have
    different columns, a `DataError` calls them `wanted_by` and `owner`, and ends with `fix`.
    """
    if not (own and wanted) or [*own] == [*wanted]:
        return None
    order = positions(wanted, own)
    if order is None or len(order) != len(own):
        how = difference(wanted_by, wanted, owner, own)
        how = how or f"{owner} or {wanted_by} has two columns of one name"
        raise DataError(f"the columns differ: {how}. {fix}")
    return None if order == sorted(order) else order
