"""The summaries with noise: against pandas, and against the accountant."""

import copy
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from frames import people, shared

import hushtorch as sy
from hushtorch.accounting import GaussianMechanism, epsilon_of
from hushtorch.tables import noisy_summaries, noisy_sums
from hushtorch.tables.summary_analyses import Crosstab


def ranged(name, kind, low, high):
    return {"name": name, "type": kind, "constraints": {"minimum": low, "maximum": high}}


FIELDS = [
    ranged("age", "integer", 0, 120),
    ranged("income", "number", 0, 400_000),
    ranged("level", "number", 0, 6e-5),
    ranged("turnover", "number", 3e14 - 5e6, 3e14 + 5e6),
    {"name": "job", "type": "string", "categories": ["cook", "nurse", "pilot"]},
    {"name": "smokes", "type": "boolean", "constraints": {"required": True}},
    ranged("seen", "date", "2024-01-01", "2025-06-01"),
]
FRAME = people(400)[[each["name"] for each in FIELDS]]
NUMBERS = ["age", "income", "level", "turnover"]
RADII = pd.Series([60, 200_000, 3e-5, 5e6], NUMBERS)
ONE = sy.Privacy(1.0)
CALLS = {
    "describe": lambda table: table.describe(include="all", privacy=ONE),
    "corr": lambda table: table.corr(privacy=ONE),
    "crosstab": lambda table: table.crosstab("job", "smokes", privacy=ONE),
    "histogram": lambda table: table.histogram("age", privacy=ONE),
    **{
        name: lambda table, name=name: getattr(table.groupby("job"), name)(privacy=ONE)
        for name in ("size", "count", "sum", "mean", "std")
    },
}


def typed(frame):
    return shared(frame, schema={"fields": FIELDS})


@pytest.fixture(scope="module")
def table():
    return typed(FRAME)


@pytest.fixture
def sigmas(monkeypatch):
    """Notes each draw's sigma and makes it zero, so that the rest can be checked closely."""
    drawn = []

    def silent(like, shape, sigma):
        drawn.append(sigma)
        return noisy_sums.primitives.constant(like.backend, 0, noisy_sums.EXACT, tuple(shape))

    monkeypatch.setattr(noisy_sums.noise, "gaussian", silent)
    return drawn


def test_counts_are_pandas_but_for_the_noise(table, sigmas):
    assert CALLS["crosstab"](table).equals(pd.crosstab(FRAME.job, FRAME.smokes))
    assert [*CALLS["histogram"](table)["count"]] == [*np.histogram(FRAME.age, 10, (0, 120))[0]]
    assert CALLS["size"](table).equals(FRAME.groupby("job").size())
    assert CALLS["count"](table).equals(FRAME.groupby("job").count())


@pytest.mark.parametrize("statistic", ["sum", "mean", "std"])
def test_groups_are_pandas_but_for_the_noise(table, sigmas, statistic):
    kept = table.where(table["age"] > 30)
    expected = getattr(FRAME[FRAME.age > 30].groupby("job")[NUMBERS], statistic)()
    errors = (CALLS[statistic](kept)[NUMBERS] - expected) / RADII
    assert (errors.abs() < (0.002 if statistic == "sum" else 1e-4)).all(axis=None)


def test_describe_is_pandas_but_for_the_noise_and_the_bins(table, sigmas):
    got = table.describe(include="all", privacy=sy.Privacy(100))
    expected = FRAME.describe(include="all")
    assert got.index.equals(expected.index) and got.columns.equals(expected.columns)
    assert got.loc["count"].tolist() == expected.loc["count"].tolist()
    assert got.loc[["top", "freq"], "job"].tolist() == expected.loc[["top", "freq"], "job"].tolist()
    assert got.loc[["min", "max"]].isna().all(axis=None)
    errors = ((got[NUMBERS] - expected[NUMBERS]) / RADII).abs()
    assert (errors.loc[["mean", "std"]] < 1e-4).all(axis=None)
    assert (errors.loc[["25%", "50%", "75%"]] < 2 / 64).all(axis=None)
    assert abs(got.seen["mean"] - expected.seen["mean"]) < pd.Timedelta(hours=1)


def test_corr_is_pandas_but_for_the_noise(table, sigmas):
    expected = FRAME.assign(turnover=FRAME.turnover - 3e14).corr(numeric_only=True)
    pd.testing.assert_frame_equal(CALLS["corr"](table), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("call", CALLS)
def test_the_noise_covers_the_most_that_a_row_can_do(monkeypatch, sigmas, call):
    """One row at the ends of every range, against a blank: its sums are all that is revealed."""
    seen, reveal = [], noisy_sums.reveal
    monkeypatch.setattr(noisy_sums, "reveal", lambda *x: seen.extend(reveal(*x)) or seen)
    row = [120, 0, 6e-5, 3e14 - 5e6, "cook", True, pd.Timestamp("2025-06-01")]
    CALLS[call](typed(pd.DataFrame([row], columns=FRAME.columns)))
    moved = math.hypot(*(x.double().norm() / s for x, s in zip(seen, sigmas, strict=True)))
    assert 0.99 < epsilon_of([GaussianMechanism(1 / moved)], ONE.delta) <= 1.0001


def test_the_real_noise_has_the_stated_size():
    """Of 10,000 draws, the deviation is off by 6% with a chance of under 1e-12."""
    frame = pd.DataFrame({"a": [1, 2], "b": [1, 2]})
    table = shared(frame, schema={"fields": [ranged(n, "integer", 1, 100) for n in "ab"]})
    assert table.crosstab("a", "b", privacy=ONE).shape == (100, 100)
    rows = replace(table._rows, values=None)
    with rows.computing("test"):
        counts = noisy_summaries.summaries.pair_counts(rows, "a", "b")
        (noisy,), stated = noisy_sums.reveal_with_noise([noisy_sums.BoundedSums(counts, 1, 1)], 3.7)
    assert stated == 3.7 and noisy.std() == pytest.approx(3.7, rel=0.06)
    assert abs(noisy.mean()) < 0.3


def test_a_result_states_its_noise_and_no_seed_repeats_it(table):
    results = []
    for _ in range(2):
        torch.manual_seed(0)
        results.append(table.groupby("job")["income"].sum(privacy=ONE))
    attrs = results[0].attrs
    assert (attrs["epsilon"], attrs["delta"]) == (1.0, 1e-5)
    assert attrs["count_noise"] == pytest.approx(3.73 * 2**0.5, rel=0.01)
    assert attrs["sum_noise"] == {"income": attrs["count_noise"] * 200_000}
    assert not results[0].equals(results[1])
    errors = results[0] - FRAME.groupby("job").income.sum()
    assert (errors.abs() < 7 * 2**0.5 * attrs["sum_noise"]["income"]).all()


def test_small_noisy_counts_are_hidden(table, sigmas):
    analysis = Crosstab(min_rows=60, noise_multiplier=1, index="job", columns="smokes")
    with pytest.warns(sy.DataWarning, match="noisy counts are small"):
        got = analysis.run(table._rows)
    expected = pd.crosstab(FRAME.job, FRAME.smokes)
    pd.testing.assert_frame_equal(got, expected.where(expected >= 60), check_dtype=False)


def test_a_column_needs_a_public_range():
    table = shared(FRAME[["age", "smokes"]])
    with pytest.raises(sy.UsageError, match=r"'age' could be.*\"minimum\""):
        table.describe(privacy=ONE)
    with pytest.warns(sy.DataWarning, match="leaves out 'age'"):
        assert [*table.describe(include="all", privacy=ONE)] == ["smokes"]
    with pytest.raises(sy.UsageError, match="no minimum and maximum"):
        table.histogram("age", privacy=ONE)
    with pytest.raises(sy.UsageError, match="not both"):
        table.corr(privacy=ONE, exact=True)
    with pytest.raises(sy.UsageError, match=r"sy\.Privacy"):
        table.corr(privacy=1.0)


def test_a_column_can_be_copied_and_sliced(table):
    assert (table["age"][:9] > 50).decrypt().tolist() == (FRAME.age[:9] > 50).tolist()
    with pytest.raises(sy.UsageError, match="a whole column"):
        table["age"][:9].isna()
    for duplicate in (table["age"].copy(), copy.deepcopy(table["age"])):
        assert duplicate.decrypt().tolist() == FRAME.age.tolist()
