"""The Python expressions in a formula, such as `np.log(income)`, on shared columns."""

import ast
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from formulaic.transforms import TRANSFORMS
from formulaic.utils.code import sanitize_variable_names

from hushtorch.errors import UsageError
from hushtorch.tables import scores
from hushtorch.tables.cells import Relation
from hushtorch.tables.floating import Floating
from hushtorch.tables.rows import Rows
from hushtorch.tensors.functions.tables import WORKING
from hushtorch.tensors.values import logic
from hushtorch.tensors.values.arithmetic import add, subtract
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.value import Format, Value

_RELATIONS: dict[type, Relation] = {
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
}
_ARITHMETIC: dict[type, Callable[[Floating, Floating], Floating]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_LOG_BASES = {"log": math.e, "log2": 2, "log10": 10}
_MOST_PRODUCTS = 8
_CONTRASTS = "Treatment", "Sum", "Helmert", "Diff", "Poly"


class Expression:
    """One factor of a formula. It is read as a tree, and never run as Python."""

    def __init__(self, text: str, is_name: bool) -> None:
        self.text = text
        self._aliases: dict[str, str] = {}
        code = "" if is_name else sanitize_variable_names(text, {}, self._aliases)
        self.tree = ast.Name(text) if is_name else ast.parse(code, mode="eval").body
        while (call := called(self.tree)) and len(call[1]) == 1:
            if not (call[0] == "I" or (call[0] == "C" and _is_condition(call[1][0]))):
                break
            self.tree = call[1][0]

    def column(self, node: ast.AST) -> str | None:
        """The column that this part of it stands for, if any."""
        match node, called(node):
            case ast.Name(id=name), _:
                return self._aliases.get(name, name)
            case _, ("Q", [ast.Constant(value=str(name))]):
                return name
        return None

    def columns(self, node: ast.AST | None = None) -> list[str]:
        node = node or self.tree
        if name := self.column(node):
            return [name]
        parts = ast.iter_child_nodes(node)
        if isinstance(node, ast.Call):
            parts = iter(node.args[:1] if self.is_contrast else node.args)
        return [name for part in parts for name in self.columns(part)]

    @property
    def is_contrast(self) -> bool:
        """Whether it is `C(...)`."""
        return (called(self.tree) or [None])[0] == "C"

    def contrast(self) -> Callable[[Any], Any] | None:
        """For `C(column, ...)` with a named contrast and constants: what codes a Series so."""
        if not (isinstance(call := self.tree, ast.Call) and self.is_contrast and call.args):
            return None
        try:
            arguments, options = _arguments(call.args[1:], call.keywords, _contrast_argument)
        except (TypeError, ValueError):
            return None
        return lambda series: TRANSFORMS["C"](series, *arguments, **options)

    @property
    def is_condition(self) -> bool:
        return _is_condition(self.tree)

    def refusal(self, node: ast.AST) -> UsageError:
        return UsageError(
            f"the formula's {self.text} cannot be computed on shares, because of "
            f"{ast.unparse(node)}. It may have columns, numbers, + - * / **, log, log2, log10, "
            "log1p, exp, sqrt, abs, center and standardize; comparisons with & | ~; and C(column)."
        )


class Evaluator:
    """Computes expressions as [rows, 1], and notes the rows where they have no value."""

    def __init__(self, rows: Rows, names: list[str]) -> None:
        self._rows, self._names = rows, [n for n in names if rows.kind(n) != "category"]
        self.undefined: dict[str, Value] = {}
        """By an expression's text: a count for each row."""

    @functools.cached_property
    def _numbers(self) -> Floating:
        return self._rows.numbers(self._names)[0]

    def number(self, source: Expression, node: ast.AST | None = None) -> Floating:
        node = node or source.tree
        if name := source.column(node):
            if name not in self._names:
                raise UsageError(
                    f"the formula's {source.text} computes with {name!r}, which is a category. "
                    f"Compare it instead, as in I({name} == {self._rows.levels(name)[0]!r})."
                )
            return self._numbers[:, (at := self._names.index(name)) : at + 1]
        if _is_condition(node):
            return Floating.of(self.condition(source, node), blocks=[0])
        if isinstance(value := _constant(node), int | float):
            return Floating.constant(self._rows.backend, value)[None, None]
        match node:
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -self.number(source, operand)
            case ast.BinOp(left=base, op=ast.Pow(), right=exponent):
                return self._power(source, self.number(source, base), exponent)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
                a, b = self.number(source, left), self.number(source, right)
                if isinstance(op, ast.Div):
                    self.note_undefined(source, b.is_negligible())
                return _ARITHMETIC[type(op)](a, b)
        match None if getattr(node, "keywords", None) else called(node):
            case "power", [base, exponent]:
                return self._power(source, self.number(source, base), exponent)
            case ("center" | "standardize") as name, [argument]:
                return self._centred(self.number(source, argument), name == "standardize")
            case name, [argument]:
                return self._function(source, node, name, argument)
        raise source.refusal(node)

    def condition(self, source: Expression, node: ast.AST | None = None) -> Value:
        match node := node or source.tree:
            case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in _RELATIONS:
                return self._comparison(source, left, _RELATIONS[type(op)], right)
            case ast.UnaryOp(op=ast.Invert(), operand=operand):
                return logic.invert(self.condition(source, operand))
            case ast.BinOp(left=left, op=ast.BitAnd() | ast.BitOr() as op, right=right):
                a, b = self.condition(source, left), self.condition(source, right)
                both = multiply(a, b)
                return (
                    both if isinstance(op, ast.BitAnd) else logic.as_bit(subtract(add(a, b), both))
                )
        if (name := source.column(node)) and self._rows.kind(name) == "boolean":
            return logic.as_bit(self._rows.stored(name).whole)[:, None]
        raise source.refusal(node)

    def note_undefined(self, source: Expression, bits: Value) -> None:
        bits = bits.expand((self._rows.count, 1))
        before = self.undefined.get(source.text)
        self.undefined[source.text] = add(before, bits) if before else bits

    def _comparison(
        self, source: Expression, left: ast.AST, relation: Relation, right: ast.AST
    ) -> Value:
        """Only of stored values, as a computed one is rounded, and could fall on the wrong side."""
        name, other = source.column(left), source.column(right)
        value = self._rows.stored(other) if other else _constant(right)
        if name is None or value is None:
            raise UsageError(
                f"the formula's {source.text} must compare a column, on the left, with a constant "
                "or another column"
            )
        return self._rows.stored(name).compare(relation, value)[:, None]

    def _function(self, source: Expression, node: ast.AST, name: str, of: ast.AST) -> Floating:
        if name not in ("I", "abs", "sqrt", "square", "exp", "log1p", *_LOG_BASES):
            raise source.refusal(node)
        x = self.number(source, of)
        if name in ("sqrt", "square"):
            return self._power(source, x, ast.Constant(0.5 if name == "sqrt" else 2))
        if name == "exp":
            return Floating.exp(x.fixed(Format(48, 48)))
        if name in ("I", "abs"):
            return abs(x) if name == "abs" else x
        x = x + 1 if name == "log1p" else x
        self.note_undefined(source, logic.invert(is_positive := x.is_positive()))
        self.note_undefined(source, x.is_negligible())
        logarithm = logic.select(is_positive, x.log()).read_as(WORKING)
        return Floating.of(logarithm, blocks=[0]) / math.log(_LOG_BASES.get(name, math.e))

    def _centred(self, x: Floating, standardises: bool) -> Floating:
        """Over the rows that the model uses."""
        is_used = self._rows.bits(self._rows.kept)[:, None]
        x = (x - scores.mean(x.blocked(0).where(is_used), is_used)).blocked(0).where(is_used)
        return x * scores.mean(x * x, is_used).power(-0.5) if standardises else x

    def _power(self, source: Expression, x: Floating, node: ast.AST) -> Floating:
        if not isinstance(exponent := _constant(node), int | float) or not exponent:
            raise source.refusal(node)
        if exponent < 0:
            self.note_undefined(source, x.is_negligible())
        if exponent == int(exponent) and abs(exponent) <= _MOST_PRODUCTS:
            power = functools.reduce(operator.mul, [x] * int(abs(exponent)))
            return power if exponent > 0 else power.reciprocal()
        self.note_undefined(source, (-x).is_positive())
        return x.power(exponent)


def called(node: ast.AST) -> tuple[str, list[ast.expr]] | None:
    """A call's function, less any `np.`, and its arguments."""
    match node:
        case ast.Call(func=ast.Name(id=name), args=arguments):
            return name, arguments
        case ast.Call(func=ast.Attribute(ast.Name(id="np" | "numpy"), name), args=arguments):
            return name, arguments
    return None


def _arguments(
    arguments: list[ast.expr], keywords: list[ast.keyword], read: Callable[[ast.expr], Any]
) -> tuple[list[Any], dict[str, Any]]:
    return [*map(read, arguments)], {str(each.arg): read(each.value) for each in keywords}


def _contrast_argument(node: ast.expr) -> Any:
    match node:
        case ast.Name(id=name) if name in _CONTRASTS:
            return TRANSFORMS[name]() if name == "Treatment" else TRANSFORMS[name]
        case ast.Call(func=ast.Name(id=name)) if name in _CONTRASTS:
            arguments, options = _arguments(node.args, node.keywords, ast.literal_eval)
            return TRANSFORMS[name](*arguments, **options)
    return ast.literal_eval(node)


def _is_condition(node: ast.AST) -> bool:
    is_logical = isinstance(getattr(node, "op", None), ast.BitAnd | ast.BitOr | ast.Invert)
    return is_logical or isinstance(node, ast.Compare)


def _constant(node: ast.AST) -> Any:
    try:
        return ast.literal_eval(node)
    except ValueError:
        return None
