"""A `where` mask as a short program of comparisons, which an owner can replay.

Each step reads only a row's own cells, so a filter adds nothing to a sum's sensitivity.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import Meta

from hushtorch.data.schema import tidy
from hushtorch.errors import UsageError
from hushtorch.tables import layout
from hushtorch.tables.cells import Cells, Relation
from hushtorch.tables.rows import Rows
from hushtorch.tensors.values import logic, primitives
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.value import Value

_MOST_STEPS, _MOST_VALUES = 200, 1000
Test: TypeAlias = Relation | Literal["isin", "notna"]
Connective: TypeAlias = Literal["~", "&", "|"]


class FilterStep(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    op: Test | Connective
    column: str = ""
    values: Annotated[tuple[int | float | str, ...], Meta(max_length=_MOST_VALUES)] = ()


Steps: TypeAlias = Annotated[tuple[FilterStep, ...], Meta(max_length=_MOST_STEPS)]
"""In postfix order."""


@dataclass(frozen=True, eq=False)
class Filter:
    steps: Steps
    columns: Mapping[str, Cells]
    """Those that it reads, which the table may drop later."""
    origin: Any
    within: Value | None
    """The rows that its columns' table had kept. It says nothing true of the others."""

    @staticmethod
    def of(rows: Rows, name: str, test: Test, values: Sequence[object] = ()) -> "Filter | None":
        if rows.origin is None or len(values) > _MOST_VALUES:
            return None
        cells = rows.stored(name)
        step = FilterStep(test, name, tuple(_plain(cells, each) for each in values))
        return Filter((step,), {name: cells}, rows.origin, rows.kept)

    def inverted(self) -> "Filter | None":
        steps = (*self.steps, FilterStep("~"))
        return replace(self, steps=steps) if len(steps) <= _MOST_STEPS else None

    def joined(self, connective: Connective, other: "Filter | None") -> "Filter | None":
        if other is None or other.origin is not self.origin:
            return None
        steps = (*self.steps, *other.steps, FilterStep(connective))
        if len(steps) > _MOST_STEPS or len({self.within, other.within} - {None}) > 1:
            return None
        columns = {**self.columns, **other.columns}
        return Filter(steps, columns, self.origin, self.within or other.within)


def narrowed(rows: Rows, mask: Filter | None) -> Filter | None:
    """The filter of `rows.where(mask)`, if it has one."""
    if mask is None or mask.origin is not rows.origin or mask.within not in (None, rows.kept):
        return None
    mask = replace(mask, within=None)
    return mask.joined("&", rows.filter) if rows.kept else mask


def evaluate(rows: Rows, steps: Steps) -> Value:
    stack: list[Value] = []
    for step in steps:
        if len(stack) < {"~": 1, "&": 2, "|": 2}.get(step.op, 0):
            break
        match step.op, step.values:
            case "~", ():
                stack.append(logic.invert(stack.pop()))
            case "&", ():
                stack.append(multiply(stack.pop(), stack.pop()))
            case "|", ():
                stack.append(logic.invert(multiply(*(logic.invert(stack.pop()) for _ in "ab"))))
            case "notna", ():
                stack.append(rows.bits(rows.having(step.column)))
            case "isin", (_, *_):
                stack.append(is_in(rows.cells(step.column), step.values))
            case ("<" | "<=" | ">" | ">=" | "==" | "!=") as relation, (value,):
                stack.append(rows.cells(step.column).compare(relation, value))
            case _:
                break
    else:
        if len(stack) == 1:
            return logic.as_bit(stack[0])
    raise UsageError("the filter is malformed")


def is_in(cells: Cells, values: Sequence[object]) -> Value:
    """Values that have the same words count once, so that the result is a bit."""
    distinct = {cells.words_of(each): each for each in values}
    return logic.as_bit(primitives.total(cells.one_hot([*distinct.values()]), [1]))


def text_of(steps: Steps) -> str:
    """For steps that `evaluate` takes."""
    stack: list[str] = []
    for step in steps:
        if step.op in ("~", "&", "|"):
            right, left = "".join(stack[-1:]), "".join(stack[-2:-1])
            is_unary = step.op == "~"
            stack[-1 if is_unary else -2 :] = [
                f"~{right}" if is_unary else f"({left} {step.op} {right})"
            ]
        else:
            words = [repr(step.column), step.op, ", ".join(map(repr, step.values))]
            stack.append(f"({' '.join(words).strip()})")
    return "".join(stack)


def _plain(cells: Cells, value: object) -> int | float | str:
    if not layout.has_numbers(cells.field):
        return tidy(value)
    return min(max(cells.number_of(value), -layout.LARGEST), layout.LARGEST)
