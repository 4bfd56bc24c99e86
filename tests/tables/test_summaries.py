"""Summaries of shared tables, against pandas."""

import numpy as np
import pandas as pd
import pytest
from frames import assert_same, people, shared

import hushtorch as sy
from hushtorch.runtime.coordinator.group import Group

FRAME = people().drop(columns="seen")


@pytest.fixture(scope="module")
def table():
    return shared(FRAME)


def test_describe_in_raw_units(table):
    assert_same(table.describe(), FRAME.describe())


def test_describe_with_options_and_dates():
    frame = people(40)[["job", "seen", "income", "smokes"]]
    got = shared(frame).describe([0.025, 1 / 3], include="all")
    expected = frame.describe([0.025, 1 / 3], include="all")
    for each in (got, expected):
        each["seen"] = each["seen"].map(lambda x: x.round("s") if hasattr(x, "date") else x)
    assert_same(got, expected)


def test_describe_of_few_rows_and_of_none():
    frame = pd.DataFrame({"one": [np.nan, -2.5, np.nan], "same": 3.3, "zero": 0, "a": [1, 2, 4]})
    table = shared(frame, holders=3)
    assert_same(table.describe(), frame.describe().replace({frame["same"].std(): 0}))
    assert_same(table.where(table["a"] > 9).describe(), frame[frame.a > 9].describe())


def test_corr_is_over_the_rows_that_each_pair_has(table):
    expected = FRAME.assign(turnover=FRAME.turnover - 3e14).corr(numeric_only=True)
    pd.testing.assert_frame_equal(table.corr(), expected, rtol=0, atol=1e-6)


def test_corr_with_a_constant_is_nan():
    frame = pd.DataFrame({"a": [1, 2, 4, 9], "b": [5, 5, 5, 7], "c": [1, 3, 2, None], "d": 0.25})
    assert_same(shared(frame).corr(), frame.corr())


def test_crosstab(table):
    assert_same(table.crosstab("job", "smokes"), pd.crosstab(FRAME.job, FRAME.smokes))
    few = FRAME[(FRAME.job != "cook") & (FRAME.visits < 3)]
    kept = table.where((table["job"] != "cook") & (table["visits"] < 3))
    assert_same(kept.crosstab("visits", "job"), pd.crosstab(few.visits, few.job))


@pytest.mark.parametrize("bins", [7, 10, [0.1, 0.3, 0.7], [-np.inf, 0.3, np.inf]])
def test_a_value_on_an_edge_falls_as_in_numpy(bins):
    values = np.array([*(np.arange(11) / 10), np.nan, 0.1 + 0.2])
    counts, edges = np.histogram(values[~np.isnan(values)], bins)
    got = shared(pd.DataFrame({"x": values})).histogram("x", bins)
    assert got["count"].tolist() == counts.tolist()
    assert got.index.left.tolist() == edges[:-1].tolist()


def test_histogram_of_dates():
    frame = people(30)
    got = shared(frame).histogram("seen", ["2024-01-01", "2024-07-01", "2026-01-01"])
    assert got["count"].tolist() == [
        (frame.seen < "2024-07").sum(),
        (frame.seen >= "2024-07").sum(),
    ]
    assert got.index[1].left == pd.Timestamp("2024-07-01")


@pytest.mark.parametrize("method", ["mean", "sum", "std"])
def test_groups(table, method):
    expected = getattr(FRAME[FRAME.age > 40].groupby("job"), method)(numeric_only=True)
    assert_same(getattr(table[table["age"] > 40].groupby("job"), method)(), expected)


def test_groups_of_two_columns_leave_out_those_with_no_rows(table):
    rows = FRAME[(FRAME.job != "cook") | FRAME.smokes]
    kept = table.where((table["job"] != "cook") | table["smokes"]).groupby(["job", "smokes"])
    assert_same(kept.count(), rows.groupby(["job", "smokes"]).count())
    assert_same(kept.size(), rows.groupby(["job", "smokes"]).size())
    assert_same(kept["income"].mean(), rows.groupby(["job", "smokes"])["income"].mean())


def test_a_small_groups_deviation_is_not_lost_beside_a_large_ones():
    frame = pd.DataFrame({"g": [*"aaabbbcd"], "x": [1e-3, 2e-3, 4e-3, 1e6, 5e6, 9e6, 1, None]})
    assert_same(shared(frame).groupby("g").std(), frame.groupby("g").std(), rtol=1e-5)


@pytest.mark.parametrize(
    "ask",
    [
        lambda table: table.describe(),
        lambda table: table.corr(),
        lambda table: table.crosstab("job", "ill"),
        lambda table: table.histogram("age"),
        lambda table: table.groupby("job").mean(),
        lambda table: table.glm("visits ~ 1", "poisson", maxiter=4),
    ],
)
def test_each_answer_is_one_release(ask, monkeypatch):
    table, reveals, reveal = shared(people(20)[["age", "job", "ill", "visits"]]), [], Group.reveal
    monkeypatch.setattr(Group, "reveal", lambda *args: reveals.append(1) or reveal(*args))
    ask(table)
    assert len(reveals) == 1


SCHEMA = {"fields": [{"name": "x", "type": "number"}, {"name": "job", "categories": ["a", "b"]}]}


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda table: table["X"], "no column 'X'. Its columns are 'x', 'job'"),
        (lambda table: table.histogram("job", 3), "groupby"),
        (lambda table: table.histogram("x", [2, 1]), "must rise"),
        (lambda table: table.histogram("x", 0), "from 1 to 1000"),
        (lambda table: table.groupby("x")["job"].mean(), "'job' is a category"),
        (lambda table: table.groupby(["job", "job"]), "each once"),
        (lambda table: table.describe([2]), "percentiles"),
        (lambda table: table.where(table["x"]), "bool tensor"),
        (lambda table: table[["job"]].corr(), "no columns of numbers"),
    ],
)
def test_a_question_that_cannot_work_is_refused(ask, message):
    table = shared(pd.DataFrame({"x": [1.5, 2.5], "job": ["a", "b"]}), schema=SCHEMA)
    with pytest.raises(sy.UsageError, match=message):
        ask(table)


@pytest.mark.parametrize("is_ordered", [False, True])
def test_categories_are_sorted_unless_their_order_has_a_meaning(is_ordered):
    levels, frame = ["low", "high"], pd.DataFrame({"dose": ["high", "low", "low"]})
    field = {"name": "dose", "categories": levels, "categoriesOrdered": is_ordered}
    declared = frame.astype(pd.CategoricalDtype(levels)) if is_ordered else frame
    expected = [*declared.groupby("dose", observed=True).size().items()]
    for table in (shared(frame, schema={"fields": [field]}), shared(declared)):
        assert [*table.groupby("dose").size().items()] == expected


def test_a_row_in_no_group_leaves_no_trace_in_the_rounding():
    frame = pd.DataFrame({"g": ["a", None], "x": [0.1, 5e12]})
    assert_same(shared(frame).groupby("g").sum(), frame.groupby("g").sum(), rtol=1e-14)


@pytest.mark.parametrize(
    "column",
    [
        ["250.1", "250.10", "250.1", None],
        ["01", "1", "10", "01"],
        ["NA", "EU", "NA", None],
        pd.Categorical([1, 3, 3, 2], [3, 2, 1], ordered=True),
    ],
)
def test_a_dataframes_codes_stay_as_they_are(column):
    frame = pd.DataFrame({"code": column})
    expected = frame.groupby("code", observed=True).size()
    table = shared(frame)
    assert [*table.groupby("code").size().items()] == [*expected.items()]
    with pytest.raises(sy.UsageError, match="is a category"):
        assert table["code"] > 2
