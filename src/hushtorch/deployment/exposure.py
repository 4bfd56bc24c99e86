"""Finds where a config protects less than it seems to. Each finding is a key and a sentence.

These follow from the config's own terms. `exposure_on_disk.py` looks at the state and the keys.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import msgspec

from hushtorch.data.schema import Schema
from hushtorch.deployment.config import DataConfig, WorkerConfig
from hushtorch.deployment.toml_files import joined
from hushtorch.errors import HushError
from hushtorch.policy.datasets import DEFAULT_MIN_ROWS, DataPolicy
from hushtorch.wording import all_of, counted, listed

Gaps: TypeAlias = Iterator[tuple[str, str]]
_SMALL_MIN_ROWS, _LARGE_EPSILON = 5, 10
_NEED_RANGES = {"describe", "groupby", "corr"}
_NO_TERMS = {"columns", "models", "algorithms", "plans"}


def of_terms(config: WorkerConfig) -> Gaps:
    """It reads no data, so a server may call it before it forks."""
    for name, data in config.data.items():
        if data.policy == "open":
            found = [*_open(config, data)]
        else:
            found = [*_double_roles(config, data), *of_data(data)]
        yield from ((f"{joined('data', name)}.{key}", problem) for key, problem in found)
    yield from _hosted_twice(config)


def of_data(data: DataConfig) -> Gaps:
    """For one private data set. The keys are those within its table."""
    if data.kind != "weights":
        yield from _min_rows(data)
    checks = (_sums, _budget) if data.has_items else (_sums, _analyses, _budget, _joins)
    for check in checks if data.is_federated else ():
        yield from check(data)


def of_rows(name: str, data: DataConfig, rows: int) -> Gaps:
    key = joined("data", name)
    if data.policy == "open":
        return
    if data.min_rows and data.min_rows > rows:
        yield (
            f"{key}.min_rows",
            f"it is {data.min_rows:,}, and the data has only {counted(rows, 'row')}, so what rests "
            "on these rows alone is refused or hidden. Host more rows, or lower it.",
        )
    if data.privacy and data.privacy.delta * rows >= 1:
        yield (
            f"{key}.privacy.delta",
            f"with {counted(rows, 'row')}, a delta of {data.privacy.delta:g} would allow a whole "
            f"row to be published. Write delta = 1e-{len(str(rows)) + 1}, or less.",
        )


def _open(config: WorkerConfig, data: DataConfig) -> Gaps:
    is_default = config.version > 1 and data.min_rows == DEFAULT_MIN_ROWS
    limits = {"allow": data.allow, "privacy": data.privacy, "pointers": not data.pointers}
    for key, value in (limits | {"min_rows": data.min_rows and not is_default}).items():
        if value and data.kind != "weights":
            yield (
                key,
                'it protects nothing, as policy = "open" lets every row leave unasked. Remove it, '
                'or write policy = "ask".',
            )


def _double_roles(config: WorkerConfig, data: DataConfig) -> Gaps:
    for name in [name for name in config.coordinators_of(data) if name != config.name]:
        fix = "Let a party with no other role coordinate."
        if name in data.holders:
            yield (
                "holders",
                f"{name!r} both holds shares and coordinates, so the data is safe only if it runs "
                f"hushtorch unchanged. {fix}",
            )
        if name == data.dealer and len(config.coordinators_of(data)) > 1:  # Alone, it is a mistake.
            yield (
                "dealer",
                f"{name!r} both deals and coordinates. It knows the masks, so its own sessions "
                f"cannot compute on shares of this data. {fix}",
            )
        if name in data.owners:
            yield (
                "owners",
                f"{name!r} is both an owner and a coordinator. It can subtract its own rows from a "
                f"result, or make them up, so they do not hide yours. {fix}",
            )


def _min_rows(data: DataConfig) -> Gaps:
    if data.min_rows is None:
        gaps = ["nothing but your own care stops a request for a single row"]
        if data.policy == "aggregate":
            gaps = [
                "a sum that leaves unasked may rest on one of your rows",
                "two sums may differ by one row, or by your report alone",
            ]
        elif data.owners or data.at_least:
            gaps.append("`owners` and `at_least` do not limit a sum")
        yield (
            "min_rows",
            f"it is not set, so {', and '.join(gaps)}. Add min_rows = {DEFAULT_MIN_ROWS}, or "
            "write version = 2 at the top of the file.",
        )
    elif data.min_rows < _SMALL_MIN_ROWS:
        yield (
            "min_rows",
            f"a result may rest on {counted(data.min_rows, 'row')}, which hides nobody. Write "
            f"{_SMALL_MIN_ROWS} or more.",
        )


def _sums(data: DataConfig) -> Gaps:
    if data.policy != "aggregate" or data.privacy:
        return
    if data.models:
        yield (
            "policy",
            "with no `privacy`, sums of updates leave unasked and with no noise. A coordinator "
            "that chooses the weights can read single rows from them, whatever `min_rows` is. Add "
            'privacy = { epsilon = 3.0 }, or write policy = "ask".',
        )
    if data.at_least and data.at_least < len(data.owners):
        yield (
            "at_least",
            f"it is {data.at_least} of {len(data.owners)} owners, so a coordinator can ask for "
            "nearly the same sum with you and without you, and subtract. Write "
            f"at_least = {len(data.owners)}.",
        )


def _analyses(data: DataConfig) -> Gaps:
    if not data.allow:
        return
    if not (data.holders and data.dealer):
        yield (
            "allow",
            "analyses run on shares, so none can run without `holders` and a `dealer`. Name them.",
        )
    if data.privacy:
        if "glm" in data.allow:
            yield (
                "allow",
                '"glm" has no noise, so under `privacy` it still waits for you, and the budget '
                "does not count it. Remove it from the list.",
            )
        return
    fix = "Add privacy = { epsilon = 3.0 }"
    if "fit" in data.allow:
        yield (
            "allow",
            '"fit" has no `privacy`, and a model that is trained without noise can give away the '
            f'rows that it saw. {fix}, or remove "fit".',
        )
    if {*data.allow} - {"fit"}:
        yield (
            "allow",
            "with no `privacy`, the answers are exact and their number has no limit. `min_rows` "
            "hides a small group in each, but the difference of two answers can still be one row. "
            f"{fix}, or allow them only to coordinators whom you trust.",
        )


def _budget(data: DataConfig) -> Gaps:
    if not data.privacy:
        return
    if data.has_pointers:
        yield (
            "pointers",
            "a coordinator may run ops on the plain rows, and can read them from the time that "
            f"those take, whatever the budget. For {'fl.train' if data.has_items else 'a table'}, "
            "write pointers = false.",
        )
    if data.privacy.epsilon > _LARGE_EPSILON:
        yield (
            "privacy.epsilon",
            f"an epsilon of {data.privacy.epsilon:g} promises almost nothing about a row. Usual "
            f"budgets are from 1 to {_LARGE_EPSILON}.",
        )
    if data.has_items or not _NEED_RANGES.intersection(data.allow):
        return
    why = "Noise is scaled to a column's range, so no mean, deviation or correlation of"
    if not data.schema:
        yield (
            "privacy",
            f"there is no `schema`, so no column has a range. {why} a column can leave unasked. "
            "Draft one with `hushtorch schema`.",
        )
    elif unbounded := _without_range(data, data.schema):
        yield (
            "privacy",
            f"the schema gives no range to {listed(unbounded)}. {why} such a column can leave "
            'unasked. Give each a "minimum" and a "maximum".',
        )


def _without_range(data: DataConfig, path: Path) -> list[str]:
    try:
        schema = Schema.of(path).without(*data.drop, *data.key_names)
    except HushError:
        return []  # Reading the data reports it.
    return [
        field.name
        for field in schema.fields
        if field.kind in ("number", "integer", "date") and None in (field.minimum, field.maximum)
        if not data.columns or field.name in (*data.columns, data.label)
    ]


def _joins(data: DataConfig) -> Gaps:
    if not data.key or data.join_with == []:
        return
    if data.join_with is None:
        yield (
            "key",
            "any other owner may join with this table, and a join tells unasked how many keys "
            "match. With a table of one key, that says whether a person is in yours. Name whom "
            'you trust, as in join_with = ["shop"].',
        )
    if data.privacy:
        yield (
            "key",
            "a join tells unasked how many keys match. That count has no noise, and `privacy` does "
            "not cover it. If you need no join, write join_with = [].",
        )


def _hosted_twice(config: WorkerConfig) -> Gaps:
    for (one, first), (other, second) in itertools.combinations(config.data.items(), 2):
        if not _files(first) & _files(second):
            continue
        same = f"it has a file of {joined('data', one)}"
        differing = [
            field.name
            for field in msgspec.structs.fields(DataPolicy)
            if field.name not in _NO_TERMS
            and getattr(first, field.name) != getattr(second, field.name)
        ]
        if differing:
            yield (
                joined("data", other),
                f"{same}, with another {all_of(differing)}. A coordinator can pick the weaker "
                "terms. Host each file once.",
            )
        if first.privacy and second.privacy:
            total = first.privacy.epsilon + second.privacy.epsilon
            yield (
                joined("data", other),
                f"{same}, and each name has a budget of its own, so a row may lose up to epsilon "
                f"{total:g}. Host each file once.",
            )


def _files(data: DataConfig) -> set[tuple[int, int]]:
    """By inode, so that a link is seen to be the same file."""
    found = [path.stat() for path in (data.path, data.test) if path and path.exists()]
    return {(each.st_dev, each.st_ino) for each in found}
