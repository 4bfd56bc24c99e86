"""One column's shared words, and exact comparisons of them. See `layout.py`."""

import functools
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np
import torch

from hushtorch.data.schema import Field, tidy
from hushtorch.errors import UsageError
from hushtorch.tables import layout
from hushtorch.tables.floating import BITS, MANTISSA
from hushtorch.tensors.values import checks, logic, primitives
from hushtorch.tensors.values.arithmetic import add, rescale
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.value import EXACT, Format, Value
from hushtorch.wording import listed

Relation: TypeAlias = Literal["<", "<=", ">", ">=", "==", "!="]
Mask: TypeAlias = Value | None
"""A bit for each row. None stands for all the rows."""


@dataclass(frozen=True, eq=False)
class Cells:
    """The words are zero in a gap."""

    field: Field
    whole: Value
    fraction: Value | None
    is_present: Mask

    @staticmethod
    def of(field: Field, words: dict[layout.Word, Value]) -> "Cells":
        """The schema's bounds make comparisons of the words narrow."""
        whole = checks.bounded(words[field.name, "whole"].alias(), _largest(field))
        fraction, present = (words.get((field.name, part)) for part in ("fraction", "present"))
        fraction = fraction and checks.bounded(fraction.alias(), 2.0 ** (BITS - 1))
        return Cells(field, whole, fraction, present and logic.as_bit(present))

    def within(self, kept: Mask) -> "Cells":
        """With gaps in the other rows."""
        if kept is None:
            return self
        whole = logic.select(kept, self.whole)
        fraction = self.fraction and logic.select(kept, self.fraction)
        return Cells(self.field, whole, fraction, both(kept, self.is_present))

    def fixed(self, format: Format) -> Value:
        whole = rescale(self.whole, format)
        if self.fraction is None:
            return whole
        return add(whole, rescale(self.fraction.read_as(MANTISSA), format))

    def compare(self, relation: Relation, other: object) -> Value:
        """With a constant or another column. As in pandas, a gap is only ever unequal."""
        if relation not in ("==", "!=") and not _has_numeric_order(self.field):
            raise UsageError(f"{self.field.name!r} is a category: use ==, != or isin")
        that = self._like(other) if isinstance(other, Cells) else self._constants([other])[0]
        if relation in ("==", "!="):
            holds = self._equal(that)
        else:
            holds = self._less(that) if relation in ("<", ">=") else that._less(self)
            holds = logic.invert(holds) if "=" in relation else holds
        holds = _unless_gap(holds, self, that)
        return logic.invert(holds) if relation == "!=" else holds

    def one_hot(self, levels: Sequence[object]) -> Value:
        """[rows, levels]: whether the row has that value."""
        return _unless_gap(self[:, None]._equal(self._constants(levels)), self[:, None])

    def reaches(self, edges: Sequence[object]) -> Value:
        """[rows, edges]: whether the row has at least that value."""
        is_below = self[:, None]._less(self._constants(edges))
        return _unless_gap(logic.invert(is_below), self[:, None])

    def __getitem__(self, slices: Any) -> "Cells":
        fraction, present = (each and each[slices] for each in (self.fraction, self.is_present))
        return Cells(self.field, self.whole[slices], fraction, present)

    def number_of(self, value: object) -> float:
        """What stands in this column for a category's name, a date or a number."""
        import pandas as pd

        field = self.field
        if field.levels and (isinstance(value, str) or not layout.has_numbers(field)):
            if (code := layout.codes(field).get(tidy(value))) is None:
                raise UsageError(
                    f"{field.name!r} has no category {value!r}, only {listed(field.levels)}"
                )
            return code
        if field.kind == "date" and not isinstance(value, numbers.Real):
            try:
                moment = pd.to_datetime(value, format="ISO8601", utc=True)
                value = (moment - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)
            except (TypeError, ValueError):
                raise UsageError(f'{value!r} is not a date such as "2024-01-31"') from None
        if isinstance(value, numbers.Integral | np.bool_):
            return int(value)
        if not isinstance(value, numbers.Real) or math.isnan(value):
            raise UsageError(
                f"{field.name!r} holds numbers, and {value!r} is not one. For gaps, use isna()."
            )
        return float(value)

    def words_of(self, value: object) -> tuple[int, int]:
        """A constant's whole part and fraction."""
        clamped = min(max(self.number_of(value), -layout.LARGEST), layout.LARGEST)
        whole, fraction = layout.split(np.array(clamped))
        return int(whole), int(fraction)

    def _like(self, other: "Cells") -> "Cells":
        are_numbers = layout.has_numbers(self.field) and layout.has_numbers(other.field)
        if not are_numbers and {*self.field.levels} != {*other.field.levels}:
            raise UsageError(
                f"{self.field.name!r} and {other.field.name!r} do not have the same categories"
            )
        return other

    def _constants(self, values: Sequence[object]) -> "Cells":
        """They are shared too, so the holders learn no threshold unless owners must verify it."""
        words = torch.tensor([*map(self.words_of, values)])
        whole, fraction = (primitives.store(self.whole.backend, w, EXACT) for w in words.T.clone())
        if max(abs(self.number_of(each)) for each in values) <= (largest := _largest(self.field)):
            whole = checks.bounded(whole, largest + 1)
        is_whole = self.fraction is None and not words[:, 1].any()
        return replace(self, whole=whole, fraction=None if is_whole else fraction, is_present=None)

    def _less(self, other: "Cells") -> Value:
        if not (self.fraction or other.fraction):
            return logic.less(self.whole, other.whole)
        carry = logic.less(self.fraction or 0, other.fraction or 0)
        return logic.less(self.whole, add(other.whole, carry))

    def _equal(self, other: "Cells") -> Value:
        same = primitives.compare("equal", self.whole, other.whole)
        if not (self.fraction or other.fraction):
            return same
        return multiply(same, logic.equal(self.fraction or 0, other.fraction or 0))


def both(*masks: Mask) -> Mask:
    """The rows that are in all of them."""
    given = dict.fromkeys(each for each in masks if each)
    return functools.reduce(multiply, given) if given else None


def _unless_gap(bits: Value, *operands: Cells) -> Value:
    return both(bits, *(each.is_present for each in operands)) or bits


def _has_numeric_order(field: Field) -> bool:
    codes = [*layout.codes(field).values()]
    return layout.has_numbers(field) and (not field.is_ordered or codes == sorted(codes))


def _largest(field: Field) -> float:
    if field.kind in ("category", "boolean"):
        return float(max([1, *(abs(code) for code in layout.codes(field).values())]))
    if field.minimum is None or field.maximum is None:
        return layout.LARGEST
    return float(min(max(-field.minimum, field.maximum) + 1, layout.LARGEST))
