"""From a formula to a shared design matrix.

Formulaic parses the formula, and codes its categories on a small public table that has each
combination of their levels. A term's columns are then the row of that coding which a secret row's
levels choose, times its numeric factors.
"""

import ast
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import formulaic
import pandas as pd
import torch
from formulaic.errors import FormulaicError
from formulaic.parser.types import Factor, Term

from hushtorch.errors import UsageError
from hushtorch.ring.bilinear import Matmul
from hushtorch.tables import scores
from hushtorch.tables.expressions import Evaluator, Expression
from hushtorch.tables.floating import Floating
from hushtorch.tables.group_statistics import combinations
from hushtorch.tables.rows import Rows, side_by_side
from hushtorch.tensors.values import checks, logic, primitives
from hushtorch.tensors.values.arithmetic import encode, encode_public, subtract
from hushtorch.tensors.values.value import EXACT, Value

INTERCEPT = "Intercept"
MOST_COLUMNS = 200
_CODING_DIGITS = 13


@dataclass(frozen=True)
class Design:
    names: list[str]
    """Of the matrix's columns."""
    matrix: Floating
    response: Expression
    evaluator: Evaluator
    """For other columns of the same rows."""
    is_used: Value
    """[rows, 1]: whether the row is kept, and has no gap in any column of the formula."""
    terms: list[list[Expression]]

    @property
    def has_intercept(self) -> bool:
        return self.names[0] == INTERCEPT

    def scores(self) -> tuple[Value, scores.UnitScores]:
        """The number of rows, and the columns. An intercept lets the others be centred."""
        is_used = self.is_used
        x, count = self.matrix.where(is_used), scores.count(is_used)
        is_centred = (torch.arange(len(self.names)) > 0)[None] & self.has_intercept
        centre = scores.mean(x, is_used).where(encode(is_centred, EXACT, is_used.backend))
        return count, scores.scores(x, is_used, centre)


@dataclass(frozen=True)
class _Category:
    column: str
    """Its name in the public table."""
    levels: list[Any]


def design_of(rows: Rows, formula: str, also_needs: list[str]) -> Design:
    response, terms = parse([*rows.columns], formula)
    factors = {each.expr: _expression(each) for term in terms for each in _factors(term)}
    names = [name for each in (response, *factors.values()) for name in each.columns()]
    names = [*dict.fromkeys([*names, *also_needs])]
    categories = {text: own for text, e in factors.items() if (own := _category(rows, e))}
    terms = _in_order(terms, categories)
    codings = _codings(formula, terms, factors, categories)

    used = replace(rows, kept=rows.having(*names))
    evaluator = Evaluator(used, names)
    hits = {text: _one_hot(used, evaluator, factors[text], own) for text, own in categories.items()}
    columns = []
    for term, coding in zip(terms, codings, strict=True):
        texts = [each.expr for each in _factors(term)]
        parts = [evaluator.number(factors[text]) for text in texts if text not in hits]
        own_hits = [hits[text] for text in texts if text in hits]
        if own_hits or not parts or coding.iat[0, 0] != 1:
            parts.append(_coded(combinations(own_hits or [rows.bits(None)[:, None]]), coding))
        columns.append(functools.reduce(operator.mul, parts).blocked(0))
    return Design(
        [name for coding in codings for name in coding],
        Floating.concatenate(columns, 1),
        response,
        evaluator,
        rows.bits(used.kept)[:, None],
        [*map(expressions_of, terms)],
    )


def expressions_of(term: Any) -> list[Expression]:
    return [*map(_expression, _factors(term))]


def parse(columns: Sequence[str], formula: str) -> tuple[Expression, list[Any]]:
    context = {"__formulaic_variables_available__": [*columns]}
    try:
        parsed = formulaic.Formula.from_spec(str(formula), ordering="none", context=context)
    except (FormulaicError, SyntaxError) as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(f"the formula {formula!r} cannot be read: {reason}") from None
    sides = [getattr(parsed, side, None) for side in ("lhs", "rhs")]
    if not all(isinstance(side, formulaic.SimpleFormula) and len(side) for side in sides):
        raise UsageError(f'the formula needs an outcome and terms, as in "y ~ a + b": {formula!r}')
    left, right = parsed.lhs, parsed.rhs
    if len(left) != 1 or len(left[0].factors) != 1 or not _factors(left[0]):
        raise UsageError(
            f"the formula needs one outcome, and {formula!r} has several. For a sum, write "
            "I(a + b). Counts of successes and failures need a row for each trial."
        )
    return _expression(left[0].factors[0]), [*right]


def _factors(term: Any) -> list[Any]:
    return [each for each in term.factors if each.eval_method is not Factor.EvalMethod.LITERAL]


def _expression(factor: Any) -> Expression:
    return Expression(factor.expr, is_name=factor.eval_method is Factor.EvalMethod.LOOKUP)


def _category(rows: Rows, source: Expression) -> _Category | None:
    """As in statsmodels, booleans and comparisons count as categories."""
    if source.is_condition:
        return _Category(source.text, [False, True])
    if isinstance(call := source.tree, ast.Call) and source.is_contrast:
        if not call.args or not (name := source.column(call.args[0])):
            raise source.refusal(call)
        try:
            given = [ast.literal_eval(each.value) for each in call.keywords if each.arg == "levels"]
            return _Category(name, [*given[0]] if given else rows.levels(name))
        except UsageError as error:
            raise UsageError(f"{error} In a formula, write C({name}, levels=[1, 2]).") from None
        except (TypeError, ValueError):
            raise source.refusal(call) from None
    if (name := source.column(source.tree)) and rows.field(name).kind in ("category", "boolean"):
        is_indicator = rows.kind(name) == "integer" and rows.levels(name) == [0, 1]
        return None if is_indicator else _Category(source.text, rows.levels(name))
    return None


def _in_order(terms: list[Any], categories: dict[str, _Category]) -> list[Any]:
    """As statsmodels has them: by their numeric factors, none first, and then by their degree."""

    def numeric(term: Any) -> frozenset[str]:
        return frozenset(each.expr for each in _factors(term) if each.expr not in categories)

    order = [*dict.fromkeys([frozenset[str](), *map(numeric, terms)])]
    return sorted(terms, key=lambda term: (order.index(numeric(term)), len(_factors(term))))


def _codings(
    formula: str, terms: list[Any], factors: dict[str, Expression], categories: dict[str, _Category]
) -> list[Any]:
    """For each term, a DataFrame of its columns, with a row for each combination of its levels."""
    own = [[categories[f.expr] for f in _factors(term) if f.expr in categories] for term in terms]
    sizes = [math.prod(len(each.levels) for each in its) for its in own]
    if sum(sizes) > 2 * MOST_COLUMNS:
        raise _too_wide()
    levels = {each.column: each.levels for each in categories.values()}
    if twice := [text for text in factors if text in levels and text not in categories]:
        raise UsageError(f"the formula has both {twice[0]} and C({twice[0]}). Keep one of them.")
    firsts = dict.fromkeys(factors, 1.0) | {name: its[0] for name, its in levels.items()}
    public = pd.DataFrame(
        firsts | {each.column: level for each, level in zip(its, chosen, strict=True)}
        for its in own
        for chosen in itertools.product(*(each.levels for each in its))
    )

    # Formulaic would run a contrast as Python. That is left only for those that cannot be read.
    contrasts = {text: code for text, each in factors.items() if (code := each.contrast())}

    def public_factor(factor: Any) -> Any:
        source = factors.get(factor.expr)
        is_kept = source is None or (source.is_contrast and factor.expr not in contrasts)
        return factor if is_kept else Factor(factor.expr, eval_method="lookup")

    spec = formulaic.SimpleFormula(
        [Term(map(public_factor, term.factors)) for term in terms], _ordering="none"
    )
    try:
        public = public.astype({name: pd.CategoricalDtype(its) for name, its in levels.items()})
        coded = {text: code(public[categories[text].column]) for text, code in contrasts.items()}
        matrix = formulaic.model_matrix(spec, public.drop(columns=[*coded]), context=coded)
    except (FormulaicError, TypeError, ValueError) as error:
        raise UsageError(f"the categories of {formula!r} cannot be coded: {error}") from None
    if matrix.shape[1] > MOST_COLUMNS:
        raise _too_wide()
    ends = itertools.accumulate(sizes)
    return [
        pd.DataFrame(matrix).iloc[end - size : end][structure.columns]
        for size, end, structure in zip(sizes, ends, matrix.model_spec.structure, strict=True)
    ]


def _too_wide() -> UsageError:
    return UsageError(
        f"the formula has over {MOST_COLUMNS} columns. Leave out a category with many levels, or "
        "an interaction."
    )


def _one_hot(rows: Rows, evaluator: Evaluator, source: Expression, category: _Category) -> Value:
    if source.is_condition:
        holds = evaluator.condition(source)
        return logic.as_bit(side_by_side([logic.invert(holds), holds]))
    hits = rows.stored(source.columns()[0]).one_hot(category.levels)
    if source.is_contrast:
        misses = subtract(1, primitives.total(hits, [1], keepdim=True))
        evaluator.note_undefined(source, logic.as_bit(misses))
    return hits


@checks.proven()
def _coded(hits: Value, coding: Any) -> Floating:
    table = torch.tensor(coding.to_numpy("float64"))
    largest = float(table.abs().max()) if table.numel() else 1
    exponent = math.ceil(math.log(largest or 1, 16)) - _CODING_DIGITS
    words = encode_public((table * 16.0**-exponent).round().long(), EXACT)
    mantissa = checks.bounded(primitives.ring_product(Matmul(), hits, words), 16.0**_CODING_DIGITS)
    return Floating(mantissa, primitives.constant(hits.backend, exponent, EXACT, (1, 1)))
