"""The script's side of `cluster.join`. It only asks: each owner decides, in `policy/join.py`."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from msgspec.structs import replace

from hushtorch.data.schema import Field, Schema
from hushtorch.errors import DataError, PrivacyError, UsageError
from hushtorch.runtime.coordinator.group import Group
from hushtorch.runtime.coordinator.network import next_number
from hushtorch.runtime.coordinator.rpc import RpcClient
from hushtorch.runtime.coordinator.trace import refuse_while_tracing
from hushtorch.runtime.joining import JOIN, JoinReply, JoinRequest, Side
from hushtorch.tables.rows import as_tensor
from hushtorch.tables.sharing import hosts_of, roles_for
from hushtorch.tables.table import SharedTable
from hushtorch.tensors.values.backends import SharedBackend, Shares
from hushtorch.tensors.values.value import EXACT, Value
from hushtorch.wording import all_of, listed

Names: TypeAlias = str | Sequence[str] | None


def join(
    cluster: Any,
    tags: tuple[str, str],
    keys: tuple[Names, Names],
    owners: Sequence[str] | None,
    suffixes: Sequence[str],
) -> SharedTable:
    """See `Cluster.join`."""
    refuse_while_tracing("join()")
    catalogues = [hosts_of(cluster, tag) for tag in tags]
    owners = _owners(tags, [[*each] for each in catalogues], owners)
    listings = [found[owner] for found, owner in zip(catalogues, owners, strict=True)]
    left, right = map(_side, owners, listings, _keys(owners, listings, keys))
    schemas = _told_apart([*map(_fields, listings)], suffixes)
    group = Group.of(*roles_for(cluster, listings))
    results = [Shares(next_number(), group.network, group.roles) for _ in tags]
    request = JoinRequest((left, right), group.roles, (results[0].id, results[1].id))
    reply, *_ = RpcClient(group.network).call(JOIN, request, request.parties, JoinReply)
    if not reply.matches:
        raise DataError(
            f"no row of {left.data!r} at {left.owner!r} has the key of a row of {right.data!r} at "
            f"{right.owner!r}. Have the owners compare how they write {all_of(left.key)}: case, "
            "leading zeros and punctuation all count. So does a date's format, unless the schema "
            "makes it a date."
        )
    halves = []
    for schema, shares, (_, width) in zip(schemas, results, reply.shapes, strict=True):
        words = Value.stored(SharedBackend(group), shares, (reply.matches, width), EXACT)
        halves.append(SharedTable(schema, as_tensor(words, torch.int64)))
    allowed = frozenset(name for listing in listings for name in listing.allow)
    return halves[0].beside(halves[1])._with(is_shuffled=True, allowed=allowed)


def _owners(
    tags: tuple[str, str], hosts: Sequence[list[str]], named: Sequence[str] | None
) -> Sequence[str]:
    if named is None:
        if tags[0] == tags[1] and len(hosts[0]) == 2:
            return hosts[0]
        for tag, found in zip(tags, hosts, strict=True):
            if found[1:]:
                raise UsageError(
                    f"{all_of(found)} each host {tag!r}, and a join takes one table on each side. "
                    "Say whose, with owners=(left, right)."
                )
        named = [found[0] for found in hosts]
    if isinstance(named, str) or len(named) != 2:
        raise UsageError(f"owners must be two workers' names, the left one first, not {named!r}")
    for tag, found, owner in zip(tags, hosts, named, strict=True):
        if owner not in found:
            raise UsageError(f"{owner!r} hosts no data as {tag!r}. Name one of {listed(found)}.")
    if named[0] == named[1]:
        raise UsageError(
            f"{named[0]!r} owns both sides, and a join is of two owners' tables. It can merge its "
            "own files itself, and host the result."
        )
    return named


def _keys(
    owners: Sequence[str], listings: Sequence[Any], asked: tuple[Names, Names]
) -> list[tuple[str, ...]]:
    """Each side's key, in the order that pairs their columns. The owners insist on the same."""
    for owner, listing in zip(owners, listings, strict=True):
        if not listing.key:
            raise PrivacyError(
                f"the data {listing.name!r} of {owner!r} may not be joined. Its owner can allow "
                'that by naming the column of ids in its config, as in key = "id".'
            )
    left, right = (listing.key for listing in listings)
    keys = f"the key is {all_of(left)} at {owners[0]!r}, and {all_of(right)} at {owners[1]!r}"
    if len(left) != len(right):
        raise UsageError(f"{keys}. Have the owners name keys of as many columns.")
    is_by_name = {*left} == {*right}
    allowed = (sorted(left), sorted(right)) if is_by_name else (left, right)
    wanted = [left if names is None else _as_list(names) for names in asked]
    if {*itertools.zip_longest(*wanted)} != {*zip(*allowed, strict=True)}:
        fix = f"on={[*left]}" if is_by_name else f"left_on={[*left]}, right_on={[*right]}"
        raise UsageError(f"{keys}, and their configs allow no other. Pass {fix}.")
    return [*map(tuple, allowed)]


def _as_list(names: str | Sequence[str]) -> list[str]:
    return [*map(str, names)] if isinstance(names, list | tuple) else [str(names)]


def _fields(listing: Any) -> list[Field]:
    return [each for each in listing.schema.without(*listing.key).fields if each.kind != "text"]


def _side(owner: str, listing: Any, key: tuple[str, ...]) -> Side:
    return Side(owner, listing.name, key, tuple(each.name for each in _fields(listing)))


def _told_apart(sides: Sequence[list[Field]], suffixes: Sequence[str]) -> list[Schema]:
    """A name that both sides have gets each side's suffix, as in pandas' merge."""
    if isinstance(suffixes, str) or len(suffixes) != 2:
        raise UsageError(f'suffixes must be two texts, such as ("_x", "_y"), not {suffixes!r}')
    common = {each.name for each in sides[0]} & {each.name for each in sides[1]}
    renamed = [
        [replace(f, name=f"{f.name}{suffix or ''}") if f.name in common else f for f in fields]
        for fields, suffix in zip(sides, suffixes, strict=True)
    ]
    names = [each.name for fields in renamed for each in fields]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UsageError(
            f"two columns of the join would be named {repeated[0]!r}. Pass other suffixes, such "
            'as suffixes=("_left", "_right").'
        )
    return [Schema(tuple(fields)) for fields in renamed]
