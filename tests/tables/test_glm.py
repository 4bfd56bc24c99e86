"""Regressions on shares, against statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from frames import people, shared

import hushtorch as sy
from hushtorch.tables import glm

FRAME = people(150).rename(columns={"level": "blood level"})


@pytest.fixture(scope="module")
def table():
    return shared(FRAME)


def oracle(frame, formula, family="gaussian", **columns):
    columns = {option: frame[name] for option, name in columns.items()}
    model = smf.glm(formula, frame, family=getattr(sm.families, family.title())(), **columns)
    return model.fit(tol=1e-11)


def assert_agrees(got, expected, within=1e-3):
    assert [*got.params.index] == [*expected.params.index]
    assert ((got.params - expected.params) / expected.bse).abs().max() < within
    assert (got.bse / expected.bse - 1).abs().max() < within
    assert got.nobs == expected.nobs


def test_the_whole_result(table):
    formula = "income ~ age + job"
    got, expected = table.glm(formula), oracle(FRAME, formula)
    assert_agrees(got, expected)
    pd.testing.assert_series_equal(got.pvalues, expected.pvalues, rtol=1e-4)
    pd.testing.assert_frame_equal(got.conf_int(0.1), expected.conf_int(0.1), rtol=1e-4)
    assert f"{expected.params['job[T.nurse]']:.4g}" in got.summary()
    assert f"{expected.nobs} rows" in got.summary()


@pytest.mark.parametrize(
    "formula",
    [
        "np.log(income) ~ age * job + smokes + Q('blood level')",
        pytest.param(
            "age ~ 0 + C(job, Treatment('nurse')):smokes + np.sqrt(income) + I(1 / (visits + 1))",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "income ~ I(age ** 2) + age + I((age > 60) & (job != 'cook')) + C(job, Sum) + C(ill)",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "visits ~ center(age) + I(center(age) ** 2) + standardize(ill / 7) + C(age > 70)"
            " + np.power(age, 3)",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "I(income / 12) ~ np.log1p(visits) + np.exp(-age / 20) + abs(age - 50) + I(age ** 0.3)",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_formulas(table, formula):
    assert_agrees(table.glm(formula), oracle(FRAME, formula))


def test_binomial_on_some_rows(table):
    got = table.where(table["age"] > 30).glm("ill ~ age + income", "binomial", maxiter=6)
    assert_agrees(got, oracle(FRAME[FRAME.age > 30], "ill ~ age + income", "binomial"))


@pytest.mark.slow
def test_poisson_with_an_exposure(table):
    got = table.glm("visits ~ smokes", "poisson", exposure="age", offset="ill", maxiter=6)
    assert_agrees(got, oracle(FRAME, "visits ~ smokes", "poisson", exposure="age", offset="ill"))


@pytest.mark.slow
def test_a_category_as_the_outcome_says_which_is_the_event():
    frame = FRAME[["age"]].assign(state=np.where(FRAME.ill, "ill", "well"))
    with pytest.warns(sy.DataWarning, match="the event is the first category of 'state', 'ill'"):
        got = shared(frame).glm("state ~ .", "binomial", maxiter=6)
    assert_agrees(got, oracle(frame, "state ~ age", "binomial"))


def hard_cases():
    random = np.random.default_rng(1)
    x, group = random.normal(size=4000), np.arange(4000) < 30
    frame = pd.DataFrame({"x": x, "group": group, "year": random.integers(2000, 2020, 4000)})
    frame["wealth"] = random.lognormal(10, 2.5, 4000)
    frame["site"] = random.choice([*"abcdefghijkl"], 4000)
    cases = {
        "wide, rare": (
            "binomial",
            "x + site + group",
            random.logistic(size=4000) < 2 * x - 6 + 6 * group,
        ),
        "wide counts": (
            "poisson",
            "x + site + group",
            random.poisson(np.exp(8 + 2 * x - 9 * group)),
        ),
        "wide close fit": ("gaussian", "x + site", 1e5 * x + 10 * random.normal(size=4000)),
        "rare": ("binomial", "x + group", random.random(4000) < np.where(group, 0.6, 0.001)),
        "steep": (
            "binomial",
            "x + wealth",
            random.logistic(size=4000) < 12 * x + frame.wealth / 1e5,
        ),
        "large counts": ("poisson", "x + group", random.poisson(np.exp(10 + 2 * x))),
        "skewed counts": ("poisson", "x + group", random.negative_binomial(0.05, 1e-3, 4000)),
        "close fit": ("gaussian", "x", 1e9 + 1e5 * x + 10 * random.normal(size=4000)),
        "powers": ("gaussian", "year + I(year ** 2)", frame.year + random.normal(size=4000)),
    }
    for name, (family, terms, y) in cases.items():
        yield pytest.param(frame.assign(y=y * 1), f"y ~ {terms}", family, id=name)
    fair = sm.datasets.fair.load_pandas().data
    formula = "I((affairs > 0) * 1) ~ rate_marriage + age + yrs_married + educ + C(occupation)"
    yield pytest.param(fair, formula, "binomial", id="fair")
    visits = sm.datasets.randhie.load_pandas().data
    yield pytest.param(visits, f"mdvis ~ {'+'.join(visits.columns[1:])}", "poisson", id="randhie")


@pytest.mark.slow
@pytest.mark.parametrize(("frame", "formula", "family"), [*hard_cases()])
def test_hard_and_real_data_on_processes(cluster, frame, formula, family):
    table = sy.share_table(frame, *cluster[:2], crypto_provider=cluster[2])
    # The closest fits are near the limit of the precision, where random rounding reaches 1e-3.
    assert_agrees(table.glm(formula, family), oracle(frame, formula, family), within=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formula", "family", "message"),
    [
        (
            "income ~ age + I(age * 12 + 6) + ill",
            "gaussian",
            r"collinear columns: 'I\(age \* 12 \+",
        ),
        (
            "visits ~ age + I(age > 200)",
            "gaussian",
            r"collinear columns: 'I\(age > 200\)\[T.True\]' c",
        ),
        ("I(age > 50) ~ age", "binomial", "as 'age' kept changing. The usual cause is separation"),
        ("visits ~ I(visits == 0)", "poisson", "separation"),
        ("visits ~ age", "binomial", "the outcome visits must be from 0 to 1"),
        ("I(visits - 1) ~ age", "poisson", "must be at least 0"),
        ("age ~ np.log(visits)", "gaussian", r"np.log\(visits\) is not defined in some row"),
        ("age ~ C(job, levels=['cook', 'nurse'])", "gaussian", "a level that is not listed"),
    ],
)
def test_a_fit_that_fails_reveals_only_why(table, formula, family, message, monkeypatch):
    shown, reveal = [], glm.reveal
    monkeypatch.setattr(glm, "reveal", lambda *secrets: shown.extend(reveal(*secrets)) or shown)
    with pytest.raises(sy.DataError, match=message):
        table.glm(formula, family, maxiter=4)
    assert sum(bool(each.any()) for each in shown) == 1


@pytest.mark.slow
@pytest.mark.parametrize("maxiter", [15, 32])
@pytest.mark.parametrize("terms", ["age", "smokes + I(age > 80)"])
def test_separation_is_found_after_any_number_of_steps(table, terms, maxiter):
    with pytest.raises(sy.DataError, match="separation"):
        table.glm(f"I(age > 50) ~ {terms}", "binomial", maxiter=maxiter)


@pytest.mark.slow
def test_too_few_steps_or_rows_are_reported(table):
    with pytest.raises(sy.DataError, match=r"did not converge.*raise maxiter"):
        table.glm("ill ~ age", "binomial", maxiter=2)
    with pytest.raises(sy.DataError, match="needs more rows"):
        table.where(table["age"] > 200).glm("ill ~ age")


@pytest.mark.slow
def test_an_exact_fit_has_no_standard_errors(table):
    with pytest.warns(sy.DataWarning, match="too small to tell from rounding"):
        got = table.glm("I(2 * age + 1) ~ age")
    assert got.params.tolist() == pytest.approx([1, 2], abs=1e-5)
    assert got.bse.isna().all()


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("age + income", "needs an outcome"),
        ("age + ill ~ income", "one outcome"),
        ("age ~ (ill", "cannot be read"),
        ("age ~ Income", "no column 'Income'"),
        ("age ~ np.log(job)", "'job', which is a category"),
        ("age ~ bs(income)", "cannot be computed on shares"),
        ("age ~ open(age)", "cannot be computed on shares"),
        ("age ~ I(income / 12 > 5)", "must compare a column"),
        ("age ~ C(seen)", r"write C\(seen, levels="),
        ("age ~ C(income):job:smokes", "over 200 columns"),
        ("job ~ age", "Name the event"),
    ],
)
def test_a_formula_that_cannot_work_is_refused(table, formula, message):
    with pytest.raises(sy.UsageError, match=message):
        table.glm(formula)
