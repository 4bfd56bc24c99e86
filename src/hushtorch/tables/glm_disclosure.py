"""When a regression could tell of a few rows: by its formula, or by the rows themselves.

The limits on the rows are those of DataSHIELD's `ds.glm`, with leverage and interactions added.
"""

import ast
import math
from typing import NamedTuple

from formulaic.errors import FormulaicError
from formulaic.parser.algos.tokenize import tokenize

from hushtorch.data.schema import Schema
from hushtorch.errors import UsageError
from hushtorch.tables import irls, scores, suppression
from hushtorch.tables.design import MOST_COLUMNS, Design, expressions_of, parse
from hushtorch.tables.expressions import Expression, called
from hushtorch.tables.floating import Floating
from hushtorch.tables.group_statistics import combinations
from hushtorch.tables.rows import Rows, side_by_side
from hushtorch.tensors.functions.elementary import product_in
from hushtorch.tensors.values import checks, logic, primitives
from hushtorch.tensors.values.arithmetic import subtract
from hushtorch.tensors.values.value import Value

_MOST_CHARACTERS, _MOST_CROSSINGS = 4000, 6
_FUNCTIONS = "log", "log2", "log10", "log1p", "sqrt", "center", "standardize"
_SIGNS = "operator", "context", "value"
_ROWS_PER_COLUMN = 3
_MOST_LEVERAGE = 0.45
"""A row with more has nearly half of the say in its own fitted value. One of a pair has 0.5."""


class Risk(NamedTuple):
    bit: Value
    message: str


def why_disclosive(schema: Schema, formula: str) -> str | None:
    """It reads a formula from a peer, so it bounds the work before it parses one."""
    if len(formula) > _MOST_CHARACTERS or not formula.replace("\n", " ").isprintable():
        return f"its formula is not plain text of up to {_MOST_CHARACTERS:,} characters"
    try:
        if _may_expand_far(formula):
            return "its formula has too many interactions to check. Write the terms out"
        response, terms = parse(schema.names, formula)
        sources = [response, *(each for term in terms for each in expressions_of(term))]
        for source in sources:
            if not _is_plain(schema, source):
                return f"the formula's {source.text} could single out a row"
    except (FormulaicError, SyntaxError, RecursionError, MemoryError) as error:
        raise UsageError(f"the formula {formula!r:.200} cannot be read: {error}") from None
    return None


def _may_expand_far(formula: str) -> bool:
    tokens = [t.token for t in tokenize(formula) if t.kind and t.kind.value in _SIGNS]
    signs = "".join(tokens)
    groups, crossings = signs.count("(") + signs.count("."), signs.count("*")
    is_odd = "**" in tokens or any(sign in signs for sign in ("^", "/", "in", "[", "|"))
    crosses_groups = groups > 1 and (crossings > 0 or ":" in signs)
    return is_odd or crosses_groups or crossings > _MOST_CROSSINGS


def _is_plain(schema: Schema, source: Expression) -> bool:
    """Whether it has no number of the script's choice, which could be aimed at a row."""

    def is_number(node: ast.AST) -> bool:
        match node, called(node):
            case ast.BinOp(left=base, op=ast.Pow(), right=ast.Constant(value=2 | 3)), _:
                return is_simple(base)
        return is_simple(node)

    def is_simple(node: ast.AST) -> bool:
        match called(node):
            case name, [argument] if name in _FUNCTIONS and not getattr(node, "keywords", None):
                node = argument
        return source.column(node) is not None

    match source.tree:
        case ast.Compare(left=left, ops=[ast.Eq() | ast.NotEq()], comparators=[ast.Constant()]):
            name = source.column(left)
            return name is not None and _is_discrete(schema, name)
        case ast.Call(args=[column, *_], keywords=keywords) if source.is_contrast:
            is_read = source.contrast() is not None and source.column(column) is not None
            has_table = any(
                isinstance(n, ast.List | ast.Dict | ast.Tuple) for n in ast.walk(source.tree)
            )
            return is_read and not (keywords or has_table)
    return is_number(source.tree)


def _is_discrete(schema: Schema, name: str) -> bool:
    return schema[name].kind == "category" or suppression.has_few_values(schema[name])


@checks.proven()
def risks(rows: Rows, design: Design, y: Floating, is_linear: bool, min_rows: int) -> list[Risk]:
    """Each bit is [1, 1]."""
    is_used, width = design.is_used, len(design.names)
    count, least = scores.count(is_used), max(min_rows, _ROWS_PER_COLUMN * width)
    found = [
        (logic.less(count, least), f"it rests on fewer than {least} rows"),
        (
            _has_small_cell(rows, design, y, is_linear, min_rows),
            f"a level or a combination of levels has fewer than {min_rows} rows",
        ),
        (_has_high_leverage(design), "it has an outlier, or a term that rests on a row or two"),
    ]
    if is_linear:  # The fit and `describe` would give the mean outcome of those rows.
        has_outcome = rows.bits(rows.having(*design.response.columns()))[:, None]
        left_out = suppression.is_small(subtract(scores.count(has_outcome), count), min_rows)
        found.append((left_out, f"gaps leave out some rows, but fewer than {min_rows}"))
    advice = "Change the terms, or pass exact=True to ask the data's owners."
    return [Risk(bit, f"the model is withheld, as {why}. {advice}") for bit, why in found]


def _has_small_cell(
    rows: Rows, design: Design, y: Floating, is_linear: bool, min_rows: int
) -> Value:
    schema = rows.schema

    def discrete(sources: list[Expression]) -> list[str]:
        named = [(each, name) for each in sources for name in each.columns()]
        return [name for each, name in named if each.is_contrast or _is_discrete(schema, name)]

    tables, outcome = [*map(discrete, design.terms)], discrete([design.response])
    is_discrete = all(len(own) == len(term) for own, term in zip(tables, design.terms, strict=True))
    # Such a fit gives the outcome's counts in each of a term's cells.
    crossed = outcome if is_linear or is_discrete else []
    tables = [outcome, *([*own, *crossed] for own in tables)]
    hits = {n: rows.cells(n).one_hot(rows.levels(n)) for own in tables for n in own}
    # A column of numbers may be an indicator all the same.
    is_zero = Floating.concatenate([design.matrix, y.blocked(0)], 1).is_zero()
    columns = [logic.invert(is_zero)]
    for own in dict.fromkeys(tuple(dict.fromkeys(each)) for each in tables if each):
        if math.prod(hits[name].shape[1] for name in own) > 10 * MOST_COLUMNS:
            raise UsageError("a term has too many cells to check. Pass exact=True.")
        columns.append(combinations([hits[name] for name in own]))
    counts = scores.dots(side_by_side(columns), design.is_used)
    rest = subtract(scores.count(design.is_used), counts)
    small = suppression.is_small(primitives.concatenate([counts, rest], 0), min_rows)
    return suppression.either(scores.count(small))


def _has_high_leverage(design: Design) -> Value:
    columns = irls.orthonormal(design.scores()[1].values).columns
    leverage = primitives.total(product_in(scores.SCORE, columns, columns), [1], keepdim=True)
    return suppression.either(scores.count(logic.less(_MOST_LEVERAGE, leverage)))
