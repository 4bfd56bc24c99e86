"""Gives a column the type of a field, and checks every value against the field."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from hushtorch.data.columns import Column, Mask
from hushtorch.data.dates import read_dates
from hushtorch.data.encoding import TypedColumn
from hushtorch.data.gaps import GAPS, NUMBER_GAPS
from hushtorch.data.labels import class_name
from hushtorch.data.numeric import DecimalMark, read_integers, read_numbers
from hushtorch.data.schema import ROUNDED, Field, Notation, tidy
from hushtorch.wording import listed

_TRUE, _FALSE = ("true", "1"), ("false", "0")


def gaps_in(column: Column, field: Field) -> Mask:
    marks: Collection[str] | None = field.notation.missing
    if marks is None:
        usual = GAPS if field.kind in ("category", "text") else NUMBER_GAPS
        marks = usual.difference(field.levels, field.notation.codes)
    return column.among(marks)


def cast(column: Column, field: Field, decimal: DecimalMark) -> TypedColumn:
    """`decimal` is the file's mark, for a field that states none."""
    notation, gaps = field.notation, gaps_in(column, field)
    if notation.is_key:
        column.require_none(column.may_be_rounded() & ~gaps, f"the key {ROUNDED}")
    values: NDArray[Any]
    match field.kind:
        case "number" | "integer":
            if notation.decimal:
                decimal = DecimalMark(notation.decimal, "as the schema says")
            gaps = gaps | _numeric_gaps(column, notation, gaps, decimal)
            read = read_numbers if field.kind == "number" else read_integers
            values = read(bare(column, notation), gaps, decimal)
        case "date":
            values = read_dates(column, gaps, notation.date_format)
        case "boolean":
            values = _booleans(column, gaps, notation)
        case "category":
            values = _level_indices(column, gaps, field)
        case "text":
            values = _texts(column, gaps, notation)
    if field.is_required:
        column.require_none(
            gaps,
            "the value is missing (CELL), and the schema requires one. Fill it in, delete the row, "
            'or take "required" out of the schema.',
        )
    for name, bound, is_past in [
        ("below the schema's minimum", field.minimum, np.less),
        ("above the schema's maximum", field.maximum, np.greater),
    ]:
        if bound is not None:
            column.require_none(
                is_past(values, bound) & ~gaps,
                f"CELL is {name}, {field.shown(bound)}. Correct it, or widen the range.",
            )
    return TypedColumn(values, gaps)


def bare(column: Column, notation: Notation) -> Column:
    """Without the units, and with a usual mark for thousands in place of the schema's own."""
    if not column.is_text:
        return column
    text = column.text
    if notation.has_units:
        # A sign before a currency stays. Brackets stay too, as they may mean a minus.
        text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
        text = pc.replace_substring_regex(text, r"^(?:\pL+\.)?(-?)[^\d.,(-]*(.*)$", r"\1\2")
        text = pc.replace_substring_regex(text, r"(\d)[^\d)-]+$", r"\1")
        text = pc.if_else(column.matching(r"\d"), text, column.text)
    if notation.group not in (None, ".", ","):
        text = pc.replace_substring(text, notation.group, "'")
    return column if text is column.text else replace(column, values=text)


def _numeric_gaps(column: Column, notation: Notation, gaps: Mask, decimal: DecimalMark) -> Mask:
    """A mark such as -99 is still one after a program has written it as -99.0."""
    marks = [mark for mark in notation.missing or () if re.fullmatch(r"-?\d+", mark)]
    if not marks:
        return gaps
    return column.matching(f"^({'|'.join(marks)})[{decimal.mark}]0+$")


def _booleans(column: Column, gaps: Mask, notation: Notation) -> NDArray[np.bool_]:
    true, false = notation.true or _TRUE, notation.false or _FALSE
    # A stored boolean is written True or False, whatever words the schema has.
    meanings = {"true": 1, "false": 0} | dict.fromkeys(true, 1) | dict.fromkeys(false, 0)
    loosely = {class_name(word).casefold(): value for word, value in meanings.items()}
    cells, indices = column.distinct
    found = [meanings.get(cell, loosely.get(class_name(cell).casefold(), -1)) for cell in cells]
    values = np.array(found)[indices]
    column.require_none(
        (values < 0) & ~gaps,
        f"CELL is not one of {listed([*true, *false])}. Correct it, or list it in the schema's "
        '"trueValues", "falseValues" or "missingValues".',
    )
    is_true: Mask = values == 1
    return is_true


def _level_indices(column: Column, gaps: Mask, field: Field) -> NDArray[np.int32]:
    spelling = class_name if field.notation.has_numeric_codes else tidy
    known = {tidy(level): index for index, level in enumerate(field.levels)}
    codes = field.notation.codes or field.levels
    known |= {spelling(code): index for index, code in enumerate(codes)}
    cells, indices = column.distinct
    values = np.array([known.get(spelling(cell), -1) for cell in cells], np.int32)[indices]
    column.require_none(
        (values < 0) & ~gaps,
        f"CELL is not one of the schema's categories, {listed(codes)}. Correct it, or list it "
        'among them or in "missingValues".',
    )
    return np.where(gaps, np.int32(-1), values)


def _texts(column: Column, gaps: Mask, notation: Notation) -> NDArray[np.object_]:
    values: NDArray[np.object_] = column.text.to_numpy(zero_copy_only=False)
    shortest, longest = notation.min_length or 0, notation.max_length or np.inf
    lengths = pc.utf8_length(column.text).to_numpy()
    column.require_none(
        ((lengths < shortest) | (lengths > longest)) & ~gaps,
        'CELL is outside the schema\'s "minLength" or "maxLength". Correct one of them.',
    )
    if notation.pattern is not None:
        fits = np.array([re.fullmatch(notation.pattern, cell) is not None for cell in values])
        column.require_none(
            ~fits & ~gaps,
            f"CELL does not match the schema's pattern, {notation.pattern}. Correct one of them.",
        )
    return values
