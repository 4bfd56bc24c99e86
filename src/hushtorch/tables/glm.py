"""Fits a generalised linear model, and reveals its coefficients, or else why there are none."""

from dataclasses import replace
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from hushtorch.errors import DataError, PrivacyError, RangeError, UsageError, warn_of_data
from hushtorch.ranges import require_count
from hushtorch.tables import glm_disclosure, irls, scores
from hushtorch.tables.design import INTERCEPT, Design, design_of
from hushtorch.tables.expressions import Expression
from hushtorch.tables.families import FAMILIES, LINEAR, MEAN, Family, Gaussian, Poisson
from hushtorch.tables.floating import Floating
from hushtorch.tables.glm_result import GLMResult
from hushtorch.tables.rows import Rows, reveal
from hushtorch.tensors.functions import matrices
from hushtorch.tensors.values import logic, primitives
from hushtorch.tensors.values.arithmetic import add, subtract
from hushtorch.tensors.values.scheduling import shared_rounds
from hushtorch.tensors.values.value import Value
from hushtorch.wording import listed

_SMALL_STEP = 0.01
"""A step's change to the predictor, as a norm over all rows. Under separation it stays above 1."""
_LOST_STEP = 0.05
_SMALL_DECREMENT = 0.01
"""A step's squared length in standard errors. What is left after it is far less."""
_MOST_NOISE = 0.003**2
"""The variance that rounding may add to a coefficient, over that of its estimate."""


class _Problem(NamedTuple):
    bits: Value
    message: str
    """With {} for the names of the terms whose bits are set, if there is one for each."""
    error: type[Exception] = DataError


class _RoundingNoise(NamedTuple):
    """The variance that rounding adds to the fit."""

    in_errors: Floating
    """In squared standard errors, times the dispersion."""
    in_step: Floating


def glm(
    rows: Rows,
    formula: str,
    family: str,
    offset: str | None,
    exposure: str | None,
    maxiter: int,
    min_rows: int | None = None,
) -> GLMResult:
    require_options(rows, family, offset, exposure, maxiter)
    family = family.lower()
    design = design_of(rows, formula, [name for name in (offset, exposure) if name is not None])
    if not design.names:
        raise UsageError(f"the formula has no column to fit: {formula!r}")
    y, shift = _outcome(rows, design, family), _offset(design, offset, exposure)
    withheld = []
    if min_rows:
        risks = glm_disclosure.risks(rows, design, y, family == "gaussian", min_rows)
        withheld = [_Problem(bit, message, PrivacyError) for bit, message in risks]
        # It then fits no rows, so that not even an alarm depends on them.
        is_safe = logic.invert(_any(primitives.concatenate([bit for bit, _ in risks], 0)))
        design = replace(design, is_used=logic.as_bit(logic.select(is_safe, design.is_used)))
        shift = shift and shift.where(design.is_used)
    if shift and family == "gaussian":
        y, shift = y - shift, None
    own = FAMILIES[family](y.blocked(0).where(design.is_used), design.is_used, design.has_intercept)
    try:
        problems, secrets = _fit(design, own, shift, 2 if family == "gaussian" else maxiter)
        params, variances, is_rounded, count = _release(withheld + problems, secrets, design.names)
    except RangeError as error:
        raise DataError(
            "the fit diverged, or a value that it rests on overflowed. Look for outliers, and for "
            f"terms that predict the outcome perfectly (separation). The cause: {error}"
        ) from error
    if is_rounded:
        warn_of_data(
            "the standard errors are NaN, as they are too small to tell from rounding. The model "
            "may fit the outcome exactly."
        )
    errors = variances.sqrt() + (torch.nan if is_rounded else 0)
    columns = (pd.Series(each.numpy(), design.names) for each in (params, errors))
    return GLMResult(formula, family, own.link, int(count), *columns)


def require_options(
    rows: Rows, family: str, offset: str | None, exposure: str | None, maxiter: int
) -> None:
    if not isinstance(family, str) or (family := family.lower()) not in FAMILIES:
        raise UsageError(f"family must be one of {listed([*FAMILIES])}, not {family!r}")
    if exposure is not None and family != "poisson":
        raise UsageError('exposure is for family="poisson". Other families take an offset.')
    require_count("maxiter", maxiter, least=2)
    rows.only([name for name in (offset, exposure) if name is not None])


def _outcome(rows: Rows, design: Design, family: str) -> Floating:
    source = design.response
    name = source.column(source.tree)
    if name is None or rows.kind(name) != "category":
        return design.evaluator.number(source)
    first, *others = rows.levels(name)
    example = f"I({name if name.isidentifier() else f'Q({name!r})'} == {first!r}) ~ ..."
    if family != "binomial" or len(others) != 1:
        raise UsageError(
            f'the outcome {name!r} is a category. Name the event, as in "{example}", with '
            'family="binomial".'
        )
    warn_of_data(
        f"as in statsmodels, the event is the first category of {name!r}, {first!r}. To choose it "
        f'yourself, write "{example}".'
    )
    return Floating.of(rows.stored(name).one_hot([first]), blocks=[0])


def _offset(design: Design, offset: str | None, exposure: str | None) -> Floating | None:
    sources = [] if offset is None else [Expression(offset, is_name=True)]
    sources += [] if exposure is None else [Expression(f"log(Q({exposure!r}))", is_name=False)]
    parts = [design.evaluator.number(each) for each in sources]
    return sum(parts[1:], parts[0]).where(design.is_used) if parts else None


def _fit(
    design: Design, family: Family, offset: Floating | None, steps: int
) -> tuple[list[_Problem], list[Floating | Value]]:
    is_used, width = design.is_used, len(design.names)
    count, z = design.scores()
    basis = irls.orthonormal(z.values)
    shift, level = _shift(design, family, offset)
    found = irls.solve(basis.columns, family, shift, is_used, steps)

    with shared_rounds():
        transform, coefficients = Floating.of(basis.transform), Floating.of(found.coefficients)
        dispersion = family.dispersion(found.predictor, Floating.of(count) - width)
        to_raw = z.gain.transposed() * transform
        if design.has_intercept:  # The intercept takes the centres.
            to_raw = Floating.concatenate([to_raw[:1] - z.centre @ to_raw, to_raw[1:]], 0)
        variances = ((to_raw @ Floating.of(found.inverse)) * to_raw).sum(1) * dispersion
        params, variances = family.in_raw_units(to_raw @ coefficients, variances)
        if level:
            params = Floating.concatenate([params[:1] + level, params[1:]], 0)

        noise = _rounding_noise(found, transform @ coefficients, coefficients)
        is_rounded = (noise.in_errors - dispersion * _MOST_NOISE).is_positive()
        problems = _problems_of_data(design, family, count, basis)
        if not isinstance(family, Gaussian):
            problems += _problems_of_fit(design, family, found, transform, dispersion, noise)
        return problems, [params, variances.where(logic.invert(is_rounded)), is_rounded, count]


def _shift(
    design: Design, family: Family, offset: Floating | None
) -> tuple[Value | None, Floating | None]:
    """The offset plus a first guess at the intercept, and that guess.

    Large counts have a large intercept, which would magnify the rounding of its column.
    """
    shift = offset.fixed(LINEAR) if offset else None
    if not (isinstance(family, Poisson) and design.has_intercept):
        return shift, None
    rest = Floating.of(logic.select(design.is_used, subtract(family.start, shift or 0)), blocks=[0])
    level = scores.mean(rest, design.is_used).fixed(LINEAR)
    return add(level, shift or 0), Floating.of(level)


def _rounding_noise(
    found: irls.Solution, of_scores: Floating, of_basis: Floating
) -> _RoundingNoise:
    """Rounding moves the predictor, which counts where weights are large, and the gradient."""
    weights, inverses = (
        Floating.of(matrices.diagonal(each)[:, None], blocks=[0]).sum(0)
        for each in (found.hessian, found.inverse)
    )
    in_scores, in_residuals = 4.0**-scores.SCORE.scale / 6, 4.0**-MEAN.scale / 3
    in_predictor = (_squared_norm(of_scores) + _squared_norm(of_basis) + 1) * in_scores
    in_gradient = _squared_norm(Floating.of(found.residuals, blocks=[0])) * in_scores + in_residuals
    in_errors = in_predictor * (weights / of_basis.shape[0]) + in_gradient * inverses
    return _RoundingNoise(in_errors, in_gradient * (inverses * inverses))


def _problems_of_data(
    design: Design, family: Family, count: Value, basis: irls.Basis
) -> list[_Problem]:
    too_few = (
        f"the model has {len(design.names)} columns, and needs more rows than that. A row counts "
        "only if it has no gap in any column of the formula."
    )
    problems = [_Problem(logic.less(count, len(design.names) + 1), too_few)]
    for text, bits in design.evaluator.undefined.items():
        undefined = (
            f"{text} is not defined in some row: there is a logarithm or a root outside its "
            "domain, a zero divisor, or a level that is not listed. A value below 1e-12 of its "
            "column's largest counts as zero. Leave such rows out with where()."
        )
        problems.append(_Problem(_any(logic.select(design.is_used, bits)), undefined))
    invalid = f"the outcome {design.response.text} must be {family.domain} for this family"
    collinear = (
        "collinear columns: {} can be computed from the columns before, or never varies. Leave "
        "out such a term. If it is a category, perhaps no row has one of its levels, even the "
        "first: list the others, with C(name, levels=[...]). If it is a power, centre it, as in "
        "I(center(year) ** 2)."
    )
    return [
        *problems,
        _Problem(_any(family.is_invalid), invalid),
        _Problem(logic.invert(basis.is_kept), collinear),
    ]


def _problems_of_fit(
    design: Design,
    family: Family,
    found: irls.Solution,
    transform: Floating,
    dispersion: Floating,
    noise: _RoundingNoise,
) -> list[_Problem]:
    step = Floating.of(found.step)
    decrement = (step * Floating.of(found.gradient)).sum(0)
    is_rising = (decrement - dispersion * _SMALL_DECREMENT).is_positive()
    failures = [
        is_rising,
        (_squared_norm(step) - _SMALL_STEP**2).is_positive(),
        # Under separation the steps do end, once the weights are down to rounding.
        (noise.in_step - _LOST_STEP**2).is_positive(),
        _any(logic.invert(found.has_weight)[:, None]),
    ]
    if isinstance(family, Poisson):
        failures.append(_any(logic.select(design.is_used, family.is_beyond(found.predictor))))
    has_failed = _any(primitives.concatenate(failures, 0))
    moves = (abs(transform @ step) - _SMALL_STEP).is_positive()
    cause = (
        "the fit did not converge{}. The usual cause is separation: a term predicts the outcome "
        "perfectly, in all rows or in one group, so that its coefficient is infinite. Leave it "
        "out, or leave out that group. If none does, raise maxiter."
    )
    return [
        _Problem(logic.select(has_failed, moves), cause.format(", as {} kept changing")),
        _Problem(has_failed, cause.format("")),
    ]


def _release(
    problems: list[_Problem], secrets: list[Floating | Value], names: list[str]
) -> list[Tensor]:
    """Reveals the first problem alone, or else the secrets."""
    is_clear, firsts = logic.invert(_any(problems[0].bits)), [problems[0].bits]
    for bits, *_ in problems[1:]:
        firsts.append(logic.select(is_clear, bits))
        is_clear = logic.as_bit(subtract(is_clear, _any(firsts[-1])))
    hidden = [
        each.where(is_clear) if isinstance(each, Floating) else logic.select(is_clear, each)
        for each in secrets
    ]
    revealed = [each.flatten() for each in reveal(*firsts, *hidden)]
    for (_, message, error), shown in zip(problems, revealed, strict=False):
        if shown.any():
            terms = [name for name, bit in zip(names, shown, strict=False) if bit]
            terms = [name for name in terms if name != INTERCEPT] or terms
            raise error(message.replace("{}", listed(terms)))
    return revealed[len(problems) :]


def _any(counts: Value) -> Value:
    """[1, 1], for a column."""
    return logic.less(0, primitives.total(counts, [0], keepdim=True))


def _squared_norm(column: Floating) -> Floating:
    return (column * column).sum(0)
