"""The guarded forms of the summaries and of `glm`, against pandas and a linear program."""

import itertools
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from frames import assert_same, people, shared
from scipy.optimize import linprog

import hushtorch as sy
from hushtorch.tables import rows as rows_module
from hushtorch.tables import suppression
from hushtorch.tables.design import design_of
from hushtorch.tables.glm_analysis import Regression
from hushtorch.tables.glm_disclosure import risks
from hushtorch.tables.summary_analyses import Corr, Crosstab, Describe, GroupBy, Histogram
from hushtorch.tensors.values import primitives
from hushtorch.tensors.values.backends import CLEAR
from hushtorch.tensors.values.value import EXACT

FRAME = people(260)[["age", "income", "job", "smokes", "seen"]]
RARE = FRAME.assign(job=["vet"] * 3 + [*FRAME.job[3:]])


def guarded(kind, table, min_rows=10, hides=False, **arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = kind(min_rows=min_rows, **arguments).run(table._rows)
    assert [each.category for each in caught] == [sy.DataWarning] * hides
    return result


def fit(table, formula, family="gaussian", min_rows=10):
    options = {"offset": None, "exposure": None, "maxiter": 2}
    return guarded(Regression, table, min_rows, formula=formula, family=family, **options)


@pytest.fixture(scope="module")
def table():
    return shared(FRAME)


@pytest.fixture(scope="module")
def rare():
    return shared(RARE)


def hidden_of(table, counts, min_rows):
    cells = primitives.store(CLEAR, torch.tensor(counts)[..., None], EXACT)
    with table._rows.computing("test"):
        hidden = suppression.hidden_cells(cells, suppression.is_small(cells, min_rows), min_rows)
    return hidden.peek()[..., 0].bool().numpy()


@pytest.mark.parametrize("shape", [(2,), (6,), (2, 2), (2, 5), (4, 4), (3, 2, 3)])
def test_no_small_cell_follows_from_the_shown_ones_and_the_margins(table, shape):
    random = np.random.default_rng(len(shape) * shape[-1])
    places = np.indices(shape).reshape(len(shape), -1).T
    for _ in range(12):
        counts = random.choice([0, 1, 4, 5, 6, 30], shape, p=[0.1, 0.1, 0.1, 0.1, 0.1, 0.5])
        hidden, small = hidden_of(table, counts, 5), (counts > 0) & (counts < 5)
        assert hidden[small].all() and hidden.any() == small.any()
        if counts.sum() < 5:  # The number of rows is public.
            continue
        # The total, and each column's own table as it would be shown.
        known = [np.ones(counts.size), *np.eye(counts.size)[~hidden.ravel()]]
        for dim in range(len(shape)):
            margin = np.moveaxis(counts, dim, 0).reshape(shape[dim], -1).sum(1)
            known += [places[:, dim] == at for at in np.flatnonzero(~hidden_of(table, margin, 5))]
        known = np.array(known, float)
        for cell in np.eye(counts.size)[small.ravel()]:
            ends = [linprog(s * cell, A_eq=known, b_eq=known @ counts.ravel()).fun for s in (1, -1)]
            assert -ends[1] - ends[0] > 0.99, counts


def test_a_hidden_total_leaves_a_small_cell_free(table):
    assert hidden_of(table, np.array([50, 40, 1, 30]), 10).tolist() == [0, 0, 1, 1]
    assert hidden_of(table, np.array([50, 40, 1, 10]), 10).tolist() == [0, 1, 1, 1]
    assert not hidden_of(table, np.array([1, 0, 2]), 1).any()


def test_empty_cells_are_hidden_if_no_level_is_large(table):
    """Otherwise the number of rows would leave one way to fill the hidden cells."""
    assert hidden_of(table, np.array([1] * 12 + [0] * 3), 10).all()
    assert hidden_of(table, np.eye(12, dtype=np.int64), 10).all()


def test_large_cells_are_as_in_pandas(table):
    got = guarded(Crosstab, table, index="job", columns="smokes")
    assert_same(got, pd.crosstab(FRAME.job, FRAME.smokes))
    assert got.dtypes.eq("int64").all()
    got = guarded(Histogram, table, column="age", edges=(0, 40, 65, 120))
    assert got["count"].tolist() == np.histogram(FRAME.age, [0, 40, 65, 120])[0].tolist()
    names = ["age", "income", "smokes"]
    got = guarded(Corr, table, columns=tuple(names))
    pd.testing.assert_frame_equal(got, FRAME[names].corr(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("statistic", ["size", "count", "sum", "mean", "std"])
def test_a_small_group_and_one_other_are_hidden(rare, statistic):
    options = {"by": ("job",), "statistic": statistic, "columns": ("age", "income")}
    got = guarded(GroupBy, rare, hides=True, **options)
    expected = getattr(RARE.groupby("job")[["age", "income"]], statistic)().astype(float)
    expected.loc[["pilot", "vet"]] = np.nan
    assert_same(got, expected)


def test_groups_of_two_columns_with_dates(table):
    got = guarded(GroupBy, table, by=("job", "smokes"), statistic="count", columns=("seen",))
    assert_same(got, FRAME.groupby(["job", "smokes"])[["seen"]].count())
    got = guarded(GroupBy, shared(RARE), 10, True, by=("job",), statistic="mean", columns=("seen",))
    assert got.seen.isna().tolist() == [False, False, True, True]
    assert abs(got.seen["cook"] - RARE.groupby("job").seen.mean()["cook"]).total_seconds() < 1


def test_the_rows_in_no_group_do_not_follow_from_the_others():
    frame = pd.DataFrame({"g": [None] + ["a", "b"] * 20, "x": np.arange(41.0)})
    options = {"by": ("g",), "columns": ("x",)}
    assert guarded(GroupBy, shared(frame), statistic="size", **options).tolist() == [20, 20]
    sums = guarded(GroupBy, shared(frame), hides=True, statistic="sum", **options)
    assert sums.x.isna().tolist() == [False, True]


def test_a_mean_of_a_boolean_does_not_tell_a_small_count():
    frame = pd.DataFrame({"g": [*"abc"] * 40, "x": np.arange(120.0), "rare": np.arange(120) < 2})
    frame["ill"] = (frame.x == 0) | ((frame.g != "a") & (frame.x < 60))
    table = shared(frame)
    got = guarded(GroupBy, table, hides=True, by=("g",), statistic="mean", columns=("ill",))
    assert_same(got.ill, pd.Series([np.nan, 0.5, np.nan], pd.Index([*"abc"], name="g"), name="ill"))
    got = guarded(Corr, table, hides=True, columns=("x", "ill", "rare"))
    assert got.rare.isna().all() and got.x.ill == pytest.approx(frame.x.corr(frame.ill), abs=1e-6)
    got = guarded(Describe, table, hides=True, columns=("rare",), percentiles=None)
    assert got.rare.isna().tolist() == [False, False, True, True]


def test_the_rows_past_a_histograms_edges_are_a_cell():
    table = shared(pd.DataFrame({"x": [1] * 30 + [2] * 30 + [9]}))
    got = guarded(Histogram, table, hides=True, column="x", edges=(0, 2, 5))
    assert got["count"].fillna(-1).tolist() == [30, -1]


def test_describe_hides_extremes_and_what_has_too_few_rows():
    frame = FRAME[:60].assign(few=[1.5, 2.5, 9] + [np.nan] * 57).drop(columns="seen")
    got = guarded(Describe, shared(frame), 10, True, columns=tuple(frame), percentiles=(0.1, 0.5))
    expected = frame.describe([0.1, 0.5], include="all")
    expected.loc[["min", "max", "10%"]] = expected["few"] = np.nan
    assert_same(got, expected)


@pytest.mark.parametrize("statistic", ["size", "sum", "mean", "std"])
def test_the_revealed_words_do_not_depend_on_a_hidden_group(monkeypatch, statistic):
    """Rounding is random, so the values are whole, and their means too."""
    words, as_tensor = [], rows_module.as_tensor

    def noting(value, dtype):
        words.append(value.peek())
        return as_tensor(value, dtype)

    monkeypatch.setattr(rows_module, "as_tensor", noting)
    for size, value in [(1, 3.0), (7, 1e17)]:
        frame = pd.DataFrame({"g": ["a"] * 16 + ["b"] * size + ["c"] * (40 - size), "x": value})
        frame.loc[:15, "x"] = [1.0, 3.0] * 8
        options = {"by": ("g",), "statistic": statistic, "columns": ("x",)}
        guarded(GroupBy, shared(frame), hides=True, **options)
    is_rounded = words[0].abs() > 2**50
    assert torch.equal(words[0][~is_rounded], words[1][~is_rounded])
    torch.testing.assert_close(words[0], words[1], rtol=1e-13, atol=0)


@pytest.mark.slow
def test_a_safe_model_is_the_exact_one(table):
    formula = "age ~ np.log(income) + C(job, Treatment('nurse')) * smokes"
    got, expected = fit(table, formula), table.glm(formula)
    assert got.nobs == expected.nobs
    assert_same(got.params, expected.params, rtol=1e-5)


@pytest.mark.slow
def test_a_withheld_model_reveals_only_why(rare):
    with pytest.raises(sy.PrivacyError, match=r"withheld, as a level .* exact=True"):
        fit(rare, "smokes ~ age + job", "binomial")


@pytest.mark.parametrize(
    ("change", "formula", "family", "reason"),
    [
        ({"g": ["v"] * 3 + ["a", "b", "a"] * 19}, "y ~ g", "gaussian", "a level"),
        ({"g": ["v"] * 3 + ["a", "b", "a"] * 19}, "ill ~ x + I(g == 'a')", "binomial", "a level"),
        ({"b": [True] * 31 + [False] * 29}, "y ~ g * b", "gaussian", "a level"),
        ({"ill": [True] * 31 + [False] * 29}, "ill ~ g", "binomial", "a level"),
        ({"x": [1.0] * 4 + [0.0] * 56}, "y ~ x", "gaussian", "a level"),
        ({"x": [1e6, *range(1, 60)]}, "y ~ x", "gaussian", "an outlier"),
        ({"x": [np.nan, *range(1, 60)]}, "y ~ x", "gaussian", "gaps leave out"),
        ({"x": [np.nan] * 52 + [*range(1, 9)]}, "y ~ x", "gaussian", "fewer than 10 rows"),
    ],
)
def test_a_model_that_tells_of_few_rows_is_withheld(change, formula, family, reason):
    random = np.random.default_rng(0)
    columns = {"y": random.normal(size=60), "x": random.normal(size=60), "ill": [True, False] * 30}
    frame = pd.DataFrame(columns | {"g": ["a"] * 30 + ["b"] * 30} | change)
    rows = shared(frame)._rows
    with rows.computing("test"):
        design = design_of(rows, formula, [])
        y = design.evaluator.number(design.response)
        found = risks(rows, design, y, family == "gaussian", 10)
    assert reason in next(message for bit, message in found if bit.peek().item())


def why_asked(formula, **options):
    options = {"offset": None, "exposure": None, "maxiter": 15} | options
    analysis = Regression(min_rows=10, formula=formula, family="gaussian", **options)
    return analysis.why_disclosive(shared(FRAME[:9]).schema, 9)


def test_formulas_that_could_aim_at_a_row_need_a_person():
    for term in ["age * job", "I(center(age) ** 2)", "C(job, Sum)", "I(job != 'cook')", "."]:
        assert why_asked(f"np.log(income) ~ {term}") is None
    aimed = ["I(age == 57)", "I(age > 57)", "I(1 / (age - 57.01))", "np.exp(age)", "I(age ** 8)"]
    aimed += ["I((job == 'cook') & smokes)", "C(age, levels=[57, 58])", "C(job, [[1], [0], [0]])"]
    for term in aimed:
        assert "could single out a row" in why_asked(f"income ~ {term}")
    assert "single out" in why_asked("I(income * (age == 57)) ~ job")
    assert "offset" in why_asked("income ~ job", offset="age")
    names = ["".join(each) for each in itertools.product("abcdef", repeat=2)]
    for terms in ["*".join(names), f"({'+'.join(names)})**9", ":".join(["."] * 40)]:
        assert "too many interactions" in why_asked(f"income ~ {terms}")


@pytest.mark.parametrize("term", ["C(job, {})", "C(job, Treatment({}))", "C({})", "I({})"])
def test_a_guarded_formula_is_never_run_as_python(table, tmp_path, term):
    with pytest.raises(sy.UsageError):
        fit(table, "age ~ " + term.format(f"open({str(tmp_path / 'made')!r}, 'w')"))
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("field", "fine", "coarse"),
    [
        ({"minimum": 0, "maximum": 120}, (0, 57.5, 120), (-np.inf, 18, 65, 120.3)),
        ({"minimum": 10, "maximum": 70}, (10, 25.1, 70), tuple(np.linspace(10, 70, 8).tolist())),
        ({"minimum": 0, "maximum": 1}, (0, 0.3 + 1e-12, 1), (0, 3 * 0.1, 0.455)),
        ({}, (0, 25_001), (-1.5, 0, 25_000, np.inf)),
        ({"kind": "date"}, (19723, 19724), (19723, 19754)),
    ],
)
def test_a_histograms_edges_cannot_slide(field, fine, coarse):
    schema = sy.data.Schema((sy.data.schema.Field("x", **field),))
    assert "finer edges" in Histogram(min_rows=10, column="x", edges=fine).why_disclosive(schema, 9)
    assert Histogram(min_rows=10, column="x", edges=coarse).why_disclosive(schema, 9) is None
