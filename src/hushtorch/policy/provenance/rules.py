"""What the result of each kind of op rests on. See Note [Pooled and own rows].

A rule raises `ValueError` or `IndexError` for operands that it cannot follow. The caller then takes
the result to rest on all of them, with `untracked`.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hushtorch.policy.provenance import id_maps, risks
from hushtorch.policy.provenance.dependence import Dependence, Narrowing, RowRisk, Support
from hushtorch.policy.provenance.id_maps import (
    EMPTY,
    NO_ID,
    Ids,
    IdSet,
    StridedView,
    set_of,
    size_of,
    union,
    varies,
)
from hushtorch.ring.words import Shape, broadcast_shape

LEAST_CHANCE = 0.1
"""A random mask that keeps rows at least this often is taken for dropout."""


def untracked(operands: Sequence[Dependence], shape: Shape = ()) -> Dependence:
    parts = [each.untracked() for each in operands]
    whole = elementwise(parts, shape)
    is_bound = whole.is_bound or any(
        each.rows.pooled != whole.rows.pooled for each in parts if each.has_rows
    )
    return whole._replace(narrowing=risks.narrowest(parts), is_bound=is_bound)


def elementwise(
    operands: Sequence[Dependence], shape: Shape | None = None, kind: risks.MergeKind = "other"
) -> Dependence:
    if shape is None:
        shape = broadcast_shape(*(each.shape for each in operands))
    if len(operands) == 1 and (only := operands[0]).shape == shape:  # Fast path.
        return only._replace(is_constant=False) if only.is_constant else only
    with_rows = [each for each in operands if each.has_rows]
    rows, spilled = _overlaid([each.rows for each in with_rows], len(shape))
    columns, _ = _overlaid([each.columns for each in operands], len(shape))
    mapped = [each for each in with_rows if each.rows.own is not None]
    is_bound = bool(spilled) and math.prod(shape) > 1 and varies(rows.own, range(len(shape)))
    if rows.own is None:
        summed, narrowing = risks.of_sums(with_rows, kind)
    else:
        summed = risks.all_summed(mapped, spilled)
        narrowing = risks.narrowest(mapped)
        if spilled and kind == "extreme":
            narrowing = narrowing or Narrowing(1, RowRisk.EXTREME)
        if rows.own.size == 1 and (spilled or risks.extends_a_sum(with_rows, kind)):
            summed = risks.all_summed(with_rows, spilled)
            summed, rows = risks.with_summed(summed, set_of(rows.own)), Support(None, rows.ids)
    if columns.own is not None and columns.pooled and columns.ids == columns.pooled:
        columns = Support(None, columns.pooled)
    rows_each = max([each.rows_each for each in mapped], default=1)
    return _of(operands, shape, rows, columns, summed, rows_each, narrowing, is_bound)


def product(
    left: Dependence, right: Dependence, risk: RowRisk, shape: Shape | None = None
) -> Dependence:
    """Of two values that cannot be seen. `risk` is for one that weights the other's rows."""
    result = elementwise([left, right], shape)
    for rows, factor in (left, right), (right, left):
        if (own := rows.rows.own) is None or own.size == 1 or factor.is_constant:
            continue
        lengths = zip(own.shape[::-1], factor.shape[::-1], strict=False)
        if factor.rows.own is None and any(min(each) > 1 for each in lengths):
            # A short sort is a network of comparisons, in which each row meets others.
            is_sorted = bool(rows.summed) or id_maps.UNKNOWN_ORDER in rows.rows.ids
            risk = RowRisk.RANK if is_sorted and rows.rows_each == 1 else risk
            if not (factor.narrowing and factor.narrowing.risk is RowRisk.UNTRACKED):
                return risks.narrowed(result, Narrowing(rows.rows_each, risk))._replace(
                    is_bound=True
                )
        elif risks.is_filter(factor, rows):
            return risks.narrowed(result, Narrowing(1, RowRisk.CONDITION))._replace(is_bound=True)
    return result


def weighted(value: Dependence, weights: NDArray[Any]) -> Dependence:
    """The elementwise product with a public tensor."""
    shape = broadcast_shape(value.shape, weights.shape)
    is_used = weights.reshape((1,) * (len(shape) - weights.ndim) + weights.shape) != 0
    if not is_used.any():
        return value.nothing(shape)
    value = elementwise([value], shape)._replace(is_condition=False)
    axes = tuple(a for a, n in enumerate(is_used.shape) if n > 1 and varies(value.rows.own, [a]))
    others = tuple(axis for axis in range(len(shape)) if axis not in axes)
    if not is_used.all():
        rows, columns = (_where_used(each.own, is_used) for each in (value.rows, value.columns))
        is_by_row = not value.rows.pooled and (is_used == is_used.any(others, keepdims=True)).all()
        value = value.with_maps(shape, rows, columns).in_part()
        value = value._replace(is_bound=value.is_bound or not is_by_row)
    if axes:
        sizes = np.nan_to_num(np.abs(weights.astype(np.float64)), nan=1e300).reshape(is_used.shape)
        largest = sizes.max(axes, keepdims=True)
        totals = (sizes / np.where(largest > 0, largest, 1)).sum(axes)
        effective = float(totals[totals > 0].min())
        if effective * risks.LOPSIDED <= is_used.any(others).sum():
            return risks.narrowed(
                value, Narrowing(round(effective) * value.rows_each, RowRisk.WEIGHTS)
            )
    return value


def reduced(value: Dependence, dims: Iterable[int], is_extreme: bool = False) -> Dependence:
    """A sum or the like. Each of `dims` is kept, with length 1."""
    axes = tuple(sorted({range(len(value.shape))[dim] for dim in dims}))
    shape = tuple(1 if axis in axes else length for axis, length in enumerate(value.shape))
    rows, columns, summed = value.rows, value.columns, value.summed
    rows_each, narrowing, is_bound = value.rows_each, value.narrowing, value.is_bound
    if varies(columns.own, axes):
        columns = Support(None, columns.ids)
    if narrowing and narrowing.risk is RowRisk.UNTRACKED and not is_extreme:
        narrowing = None
    # A batch of one row is summed like any other.
    is_one_row = rows.own is not None and rows.own.size == 1 and 1 in [value.shape[a] for a in axes]
    if rows.own is not None and (is_one_row or varies(rows.own, axes)):
        ids, groups = set_of(rows.own), None
        if rows.own.size > math.prod(rows.own.shape[axis] for axis in axes):
            groups, fewest = _groups(rows.own, axes)
            rows_each, is_bound = rows_each * fewest, True
        else:
            narrowing = narrowing or risks.of_repeats(rows.own, size_of(ids), rows_each)
        if is_extreme:
            narrowing = narrowing or Narrowing(1, RowRisk.EXTREME)
        rows, summed = Support(groups, union(rows.pooled, ids)), risks.with_summed(summed, ids)
    fields = rows, columns, summed, rows_each, narrowing, is_bound
    return Dependence(
        shape, value.tables, *fields, is_unknown=value.is_unknown, pivots=value.pivots
    )


def matmul(
    left: Dependence | NDArray[Any], right: Dependence | NDArray[Any], risk: RowRisk
) -> Dependence:
    """Of two matrices, or two equal batches of them. An array is a public operand."""
    ndim = len(left.shape)
    if ndim < 2 or ndim != len(right.shape):
        raise ValueError("these are not matrices")
    if not isinstance(left, Dependence):
        assert isinstance(right, Dependence)
        terms = weighted(right.unsqueezed(ndim - 2), left[..., None])
    elif not isinstance(right, Dependence):
        terms = weighted(left.unsqueezed(ndim), right[..., None, :, :])
    else:
        terms = product(left.unsqueezed(ndim), right.unsqueezed(ndim - 2), risk)
    return reduced(terms, [ndim - 1]).reshaped((*left.shape[:-1], right.shape[-1]))


def by_sample(value: Dependence, shape: Shape) -> Dependence:
    """An op that mixes all the elements at each place of the first axis, as a convolution does."""
    rest = range(1, len(value.shape))
    if varies(value.rows.own, rest) or value.shape[0] != shape[0]:
        raise ValueError("it mixes rows")
    columns = Support(None, value.columns.ids)
    own = None if value.rows.own is None else id_maps.along(value.rows.own, 0, len(shape))
    return value._replace(shape=shape, rows=Support(own, value.rows.pooled), columns=columns)


def mixed_along(value: Dependence, axis: int, shape: Shape) -> Dependence:
    """A sort, a shuffle or a scan. If that is of rows, each result stands for an unknown row."""
    axis = range(len(shape))[axis]
    columns = (
        Support(None, value.columns.ids) if varies(value.columns.own, [axis]) else value.columns
    )
    value = value._replace(shape=shape, columns=columns, is_condition=False)
    if not varies(value.rows.own, [axis]):
        return value
    unknown_rows = id_maps.along(np.arange(shape[axis]), axis, len(shape))
    return value._replace(rows=Support(unknown_rows, value.rows.ids), is_bound=True)


def taken(value: Dependence, positions: Ids) -> Dependence:
    """The elements at these flat positions."""
    if not positions.size:
        return value.nothing(positions.shape)
    rows, columns = (
        None if each.own is None else id_maps.taken(each.own, value.shape, positions)
        for each in (value.rows, value.columns)
    )
    return value.with_maps(positions.shape, rows, columns).in_part()


def concatenated(operands: Sequence[Dependence], dim: int) -> Dependence:
    parts: Sequence[Dependence] = [each for each in operands if 0 not in each.shape]
    if not parts:
        return elementwise([each.nothing((0,)) for each in operands], (0,))
    axis, shapes = range(len(parts[0].shape))[dim], [each.shape for each in parts]
    shape = (*shapes[0][:axis], sum(each[axis] for each in shapes), *shapes[0][axis + 1 :])
    parts, narrowing = risks.side_by_side(parts)
    rows, columns = (
        Support(
            id_maps.joined([each.own for each in supports], shapes, axis),
            functools.reduce(union, (each.pooled for each in supports)),
        )
        for supports in ([each.rows for each in parts], [each.columns for each in parts])
    )
    is_constant = all(each.is_constant for each in parts) and (axis > 0 or len(parts) == 1)
    return _of_parts(operands, parts, shape, rows, columns, narrowing)._replace(
        is_constant=is_constant
    )


def placed(base: Dependence, view: StridedView, source: Dependence, adds: bool) -> Dependence:
    """`base`, with `source` written or added at a view of it."""
    (length, *rest), (stride, *strides), offset = view if view[0] else ((1,), (1,), view[2])
    last = offset + sum((n - 1) * each for n, each in zip(rest, strides, strict=True))
    is_by_sample = base.shape[:1] == (length,) and last < stride == math.prod(base.shape[1:])
    if is_by_sample and len(rest) > 1 and not varies(source.rows.own, range(1, len(view[0]))):
        # Fast path: a batch of images is padded, or a pooling's gradient is put back.
        parts = [by_sample(base, base.shape), by_sample(source, base.shape)]
        return elementwise(parts, base.shape, "sum")._replace(is_bound=True)
    return scattered(base, id_maps.positions_of(view), source, adds)


def scattered(base: Dependence, positions: Ids, source: Dependence, adds: bool) -> Dependence:
    """`base`, with `source` written or added at these flat positions."""
    if not positions.size:
        return base
    parts, narrowing = risks.side_by_side([base, source])
    supports = []
    for old, new in (parts[0].rows, parts[1].rows), (parts[0].columns, parts[1].columns):
        own, pooled = None, union(old.pooled, new.pooled)
        if old.own is not None or new.own is not None:
            flat, ids = (
                id_maps.expanded(old.own, base.shape).flatten(),
                id_maps.expanded(new.own, positions.shape),
            )
            before = flat[positions]
            flat[positions] = np.where(ids < 0, before, ids) if adds else ids
            for each in [ids, before] if adds else [ids]:  # Those that another took the place of.
                pooled = union(pooled, set_of(each[each != flat[positions]]))
            own = id_maps.compact(flat.reshape(base.shape), fills_gaps=True)
        supports.append(Support(own, pooled))
    result = _of_parts([base, source], parts, base.shape, supports[0], supports[1], narrowing)
    return result._replace(is_bound=True)


def _of(
    operands: Sequence[Dependence],
    shape: Shape,
    rows: Support,
    columns: Support,
    summed: IdSet | None,
    rows_each: int,
    narrowing: Narrowing | None,
    is_bound: bool,
) -> Dependence:
    tables = operands[0].tables if operands else frozenset()
    has_zeros, is_unknown, pivots = False, False, EMPTY
    for each in operands:
        if not (each.tables is tables or each.tables <= tables):
            tables = each.tables if tables <= each.tables else tables | each.tables
        is_bound |= each.is_bound
        has_zeros |= each.has_signed_zeros
        is_unknown |= each.is_unknown
        pivots = union(pivots, each.pivots)
        if (
            (own := each.rows.own) is not None
            and own.size == 1
            and varies(rows.own, range(len(shape)))
        ):
            pivots = union(pivots, set_of(own))
    fields = rows, columns, summed, rows_each, narrowing, is_bound
    return Dependence(shape, tables, *fields, False, False, has_zeros, is_unknown, pivots)


def _of_parts(
    operands: Sequence[Dependence],
    parts: Sequence[Dependence],
    shape: Shape,
    rows: Support,
    columns: Support,
    narrowing: Narrowing | None,
) -> Dependence:
    summed = risks.all_summed(parts)
    rows_each = min([each.rows_each for each in parts if each.rows.own is not None], default=1)
    has_gaps = rows.own is not None and any(each.rows.own is None for each in parts)
    is_bound = has_gaps or any(each.rows.pooled != rows.pooled for each in parts)
    return _of(operands, shape, rows, columns, summed, rows_each, narrowing, is_bound)


def _overlaid(supports: Sequence[Support], ndim: int) -> tuple[Support, IdSet]:
    """Also gives the own ids that had to be pooled, as their elements already have one."""
    pooled, spilled, own = EMPTY, EMPTY, None
    for each in supports:
        pooled = union(pooled, each.pooled)
        if each.own is None or each.own is own:
            continue
        other = id_maps.with_ndim(each.own, ndim)
        if own is None or id_maps.are_equal(own, other):
            own = other
            continue
        own, other = (own, other) if own.size >= other.size else (other, own)
        if other.size == 1 < own.size:  # One row for all, as where the first is subtracted.
            pooled = union(pooled, set_of(other))
            continue
        if np.broadcast_shapes(own.shape, other.shape) == own.shape:
            own = np.where(own < 0, other, own)
            other = np.where(own == other, NO_ID, other)
        spilled = union(spilled, set_of(other))
    return Support(own, union(pooled, spilled)), spilled


def _where_used(own: Ids | None, is_used: NDArray[np.bool_]) -> Ids | None:
    if own is None:
        return None
    axes = tuple(axis for axis, length in enumerate(own.shape) if length == 1)
    kept = np.where(is_used.any(axes, keepdims=True), own, NO_ID)
    return kept if (kept >= 0).any() else None


def _groups(own: Ids, axes: Sequence[int]) -> tuple[Ids | None, int]:
    """For a sum within groups of rows: a row to stand for each, and the size of the smallest."""
    members = np.moveaxis(own, axes, range(len(axes)))
    members = np.sort(members.reshape(math.prod(members.shape[: len(axes)]), -1), 0)
    sizes = (np.diff(members, axis=0, prepend=NO_ID) != 0).sum(0)
    return id_maps.compact(own.max(tuple(axes), keepdims=True)), int(
        sizes[sizes > 0].min(initial=len(members))
    )
