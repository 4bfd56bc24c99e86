"""What the workers that store a release's values tell one owner of their rows and steps."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from hushtorch.policy.provenance import id_maps, risks, rules, steps
from hushtorch.policy.provenance.dependence import Dependence, Narrowing, RowRisk, SourceTable
from hushtorch.policy.provenance.id_maps import IdSet, set_of, size_of
from hushtorch.policy.provenance.record import SeenOperand
from hushtorch.policy.provenance.steps import ListedStep, StepHistory


class RowFindings(NamedTuple):
    rows: dict[str, tuple[int, int]]
    """As in `Release`. It is empty if they are unknown."""
    is_bound: bool
    columns: list[str]
    numbers_in: int | None
    narrowing: Narrowing | None
    """The fewest rows that some number may tell of."""
    private_rows: dict[str, int] | None
    """The most that each owner has in it. None if some of it comes from an older save."""
    history: StepHistory


def findings_of(values: Sequence[SeenOperand], owner: str) -> RowFindings:
    parts = [*map(_as_released, values)]
    whole, history = rules.untracked(parts), _history(values)
    if whole.is_unknown:
        return RowFindings({}, True, [], None, None, None, history)
    own = [table for table in whole.tables if table.owner == owner]
    rows, names, numbers_in = dict[str, tuple[int, int]](), dict[str, None](), 0
    for (data, split, total), count in _rows_by_file(own, whole.rows.pooled).items():
        if count or data not in rows:
            before = rows[data] if rows.get(data, (0, 0))[0] else (0, 0)
            rows[data] = before[0] + count, before[1] + total
        tables = [
            each for each in own if (each.data, each.split, each.total) == (data, split, total)
        ]
        widths = _columns(tables, whole.columns.pooled) if count else {}
        names |= dict.fromkeys(widths)
        numbers_in += count * sum(widths.values())
    private_rows: Counter[str] = Counter()
    for other in sorted({table.owner for table in whole.tables}):
        theirs = [each for each in whole.tables if each.owner == other and not each.is_open]
        private_rows[other] = sum(_rows_by_file(theirs, whole.rows.pooled).values())
    keys = {id_maps.UNKNOWN_ORDER, *(table.first_id >> 32 for table in own)}
    ours = [each for each in parts if keys & each.rows.ids.keys()]
    found = [narrowing for each in ours for narrowing in _narrowings(each, keys)]
    found += filter(None, [risks.differences(e.summed for e in ours if e.rows.own is None)])
    is_bound = any(each.is_bound for each in parts)
    narrowest = min(found, default=None)
    return RowFindings(
        rows,
        is_bound,
        [*names],
        numbers_in if own else None,
        narrowest,
        dict(private_rows),
        history,
    )


def _as_released(value: SeenOperand) -> Dependence:
    if not math.prod(value.view[0]):  # Only the alarm leaves, which any row may have set.
        return value.dependence.everything()._replace(narrowing=None)
    return value.dependence.everything() if value.dependence.has_signed_zeros else value.dependence


def _rows_by_file(tables: Sequence[SourceTable], rows: IdSet) -> dict[tuple[str, str, int], int]:
    """A join's rows are among those of the file, but which they are is not known."""
    counts: dict[tuple[str, str, int], dict[int, int]] = {}
    for table in sorted(tables, key=lambda each: (each.data, each.split != "train", each.total)):
        key = table.first_id >> 32
        counts.setdefault((table.data, table.split, table.total), {})[key] = rows.get(
            key, 0
        ).bit_count()
    return {file: min(file[2], sum(each.values())) for file, each in counts.items()}


def _columns(tables: Sequence[SourceTable], used: IdSet) -> dict[str, int]:
    ordered = sorted(tables, key=lambda each: (-len(each.columns), each.columns))
    named = [column for table in ordered for column in table.columns]
    return {name: width for name, width in named if id_maps.first_id(name) >> 32 in used}


def _narrowings(value: Dependence, keys: set[int]) -> list[Narrowing]:
    found = [value.narrowing] if value.narrowing else []
    if keys & set_of(value.rows.own).keys():
        found.append(Narrowing(value.rows_each, RowRisk.OWN_ROWS))
    elif value.summed and keys & value.summed.keys():
        found.append(Narrowing(size_of(value.summed), RowRisk.FEW_ROWS))
    return found


def _history(values: Sequence[SeenOperand]) -> StepHistory:
    if len(values) == 1:
        return values[0].history(b"released")
    shown = [f"${place}" for place in range(min(len(values), 8))] + ["..."] * (len(values) > 8)
    step = ListedStep(", ".join(shown), tuple(each.in_step for each in values[:8]))
    return steps.extended([each.whole.history for each in values], b"released", step)
