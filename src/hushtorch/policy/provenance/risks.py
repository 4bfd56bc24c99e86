"""Estimates of whether a value tells of few rows. They never change which rows it rests on."""

from collections.abc import Iterable, Sequence
from typing import Literal, TypeAlias

import numpy as np

from hushtorch.policy.provenance import id_maps
from hushtorch.policy.provenance.dependence import Dependence, Narrowing, RowRisk, Support
from hushtorch.policy.provenance.id_maps import (
    EMPTY,
    Ids,
    IdSet,
    set_of,
    size_of,
    union,
    without,
)

MergeKind: TypeAlias = Literal["sum", "extreme", "other"]
LOPSIDED = 4
"""Weights are lopsided if they act like equal ones on so many times fewer rows."""
_HANDFUL = 10


def narrowed(value: Dependence, narrowing: Narrowing) -> Dependence:
    return value._replace(narrowing=min(narrowing, value.narrowing or narrowing))


def differences(sums: Iterable[IdSet | None]) -> Narrowing | None:
    """What subtracting one of these sums from another could leave."""
    distinct: list[IdSet] = []
    for each in sums:
        if each and each not in distinct and len(distinct) < 16:
            distinct.append(each)
    sizes = [
        size_of(without(one, other)) + size_of(without(other, one))
        for place, one in enumerate(distinct)
        for other in distinct[:place]
        if id_maps.overlap(one, other)
    ]
    return Narrowing(min(sizes), RowRisk.DIFFERENCE) if sizes else None


def side_by_side(parts: Sequence[Dependence]) -> tuple[Sequence[Dependence], Narrowing | None]:
    """Sums over different rows each get a row to stand for them, until they are summed in turn."""
    sums = [each.summed for each in parts if each.rows.own is None and each.summed]
    found = [each for each in (narrowest(parts), differences(sums)) if each]
    if any(each != sums[0] for each in sums) or any(each.rows.own is not None for each in parts):
        parts = [*map(_with_own_row, parts)]
    return parts, min(found, default=None)


def _with_own_row(value: Dependence) -> Dependence:
    if value.rows.own is not None or not value.summed:
        return value
    own = np.full((1,) * len(value.shape), id_maps.lowest(value.summed), np.int64)
    return value._replace(rows=Support(own, value.rows.pooled), rows_each=size_of(value.summed))


def of_sums(sums: Sequence[Dependence], kind: MergeKind) -> tuple[IdSet | None, Narrowing | None]:
    """For operands in which no element has its own row."""
    if not sums:
        return EMPTY, None
    summed, narrowing = sums[0].summed, narrowest(sums)
    if len(sums) == 1:
        return summed, narrowing
    is_plain = all(each.summed == each.rows.pooled for each in sums)
    for other in (each.summed for each in sums[1:]):
        if summed is None or other is None:
            summed = None
        elif summed == other or not (summed and other):
            summed = summed or other
        elif not id_maps.overlap(summed, other):
            summed = union(summed, other) if is_plain else None
        else:
            rest, smaller = (
                union(without(summed, other), without(other, summed)),
                min(summed, other, key=size_of),
            )
            is_subtracted = kind == "sum" and is_plain and size_of(smaller) >= _HANDFUL
            summed = rest if is_subtracted or size_of(rest) < size_of(smaller) else smaller
    if narrowing and narrowing.risk is not RowRisk.SECRET_WEIGHTS:
        # A table's numbers are scaled by their largest, and a model hides one step among many.
        is_scale = narrowing.risk is RowRisk.EXTREME and not all(each.narrowing for each in sums)
        narrowing = None if is_scale or summed is None else narrowing
    return summed, narrowing


def extends_a_sum(operands: Sequence[Dependence], kind: MergeKind) -> bool:
    """Whether one more row is added to a sum, as in a loop, or a pivot is added back."""
    if kind != "sum" or len(operands) != 2:
        return False
    total, row = sorted(operands, key=lambda each: each.rows.own is not None)
    is_new = not (row.rows.pooled or id_maps.overlap(total.rows.pooled, row.rows.ids))
    is_pivot = id_maps.overlap(total.pivots, set_of(row.rows.own))
    return total.rows.own is None and (is_pivot or (is_new and total.summed == total.rows.pooled))


def is_filter(factor: Dependence, rows: Dependence) -> bool:
    """Whether a condition on some columns chooses among the plain values of others."""
    is_plain = not (rows.rows.pooled or rows.columns.pooled or rows.is_condition)
    return factor.is_condition and is_plain and bool(without(rows.columns.ids, factor.columns.ids))


def with_summed(first: IdSet | None, second: IdSet | None) -> IdSet | None:
    return None if first is None or second is None else union(first, second)


def all_summed(operands: Sequence[Dependence], start: IdSet = EMPTY) -> IdSet | None:
    summed: IdSet | None = start
    for each in operands:
        summed = with_summed(summed, each.summed)
    return summed


def narrowest(operands: Sequence[Dependence]) -> Narrowing | None:
    return min([each.narrowing for each in operands if each.narrowing], default=None)


def of_repeats(own: Ids, distinct: int, rows_each: int) -> Narrowing | None:
    """A row that is in a sum many times weighs that much more."""
    if distinct == own.size or not distinct:
        return None
    counts = np.unique(own[own >= 0], return_counts=True)[1]
    effective = round(counts.sum() / counts.max())
    return (
        Narrowing(effective * rows_each, RowRisk.WEIGHTS)
        if effective * LOPSIDED <= distinct
        else None
    )
