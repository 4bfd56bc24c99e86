"""A shared table's columns, as tensors and as masks."""

import operator

import numpy as np
import pandas as pd
import pytest
import torch
from frames import people, shared

import hushtorch as sy

FRAME = people(40)
RELATIONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


@pytest.fixture(scope="module")
def table():
    return shared(FRAME)


def plain(tensor):
    return tensor.decrypt().tolist()


@pytest.mark.parametrize("relation", RELATIONS)
def test_comparisons_are_exact_and_treat_gaps_as_pandas_does(table, relation):
    constants = {"age": 50.5, "income": FRAME.income[1], "turnover": FRAME.turnover[0]}
    constants |= {"level": FRAME.level[0], "seen": str(FRAME.seen[2]), "visits": 2, "ill": np.inf}
    for name, constant in constants.items():
        assert plain(relation(table[name], constant)) == relation(FRAME[name], constant).tolist()
    for one, other in [("visits", "ill"), ("level", "income"), ("ill", "level")]:
        expected = relation(FRAME[one], FRAME[other]).tolist()
        assert plain(relation(table[one], table[other])) == expected


def test_categories_go_by_name(table):
    job = table["job"]
    assert plain(job == "nurse") == (FRAME.job == "nurse").tolist()
    assert plain(job != "nurse") == (FRAME.job != "nurse").tolist()
    assert plain(job.isin(["cook", "pilot", "cook"])) == FRAME.job.isin(["cook", "pilot"]).tolist()
    assert plain(job.isna()) == FRAME.job.isna().tolist()
    with pytest.raises(sy.UsageError, match="no category 'Nurse', only 'cook'"):
        job.isin(["Nurse"])
    with pytest.raises(sy.UsageError, match="use ==, != or isin"):
        assert job < "nurse"


def test_a_category_is_its_place_in_the_schema_unless_it_is_an_integer():
    fields = [
        {"name": "size", "categories": ["small", "large"]},
        {"name": "grade", "type": "integer", "categories": [10, 2]},
    ]
    frame = pd.DataFrame({"size": ["large", None, "small"], "grade": [2, 10, 10]})
    table = shared(frame, schema={"fields": fields})
    assert plain(table["size"].fillna("large")) == [1, 1, 0]
    assert plain(table["grade"]) == [2, 10, 10]
    assert plain(table["grade"] > 2) == [False, True, True]
    assert table.features() == [
        *("size=small", "size=large", "size=missing", "grade=10", "grade=2", "grade=missing")
    ]
    assert plain(table.tensor()) == [[0, 1, 0, 0, 1, 0], [0, 0, 1, 1, 0, 0], [1, 0, 0, 1, 0, 0]]


def test_ids_stay_exact():
    frame = pd.DataFrame({"small": [16777217, 3], "large": [2**60 + 1, -(2**53) - 1]})
    table = shared(frame)
    assert [plain(table[name]) for name in table] == frame.T.to_numpy().tolist()
    assert plain(table["large"] == 2**60) == [False, False]


def test_a_gap_is_never_quietly_a_zero(table):
    with pytest.warns(sy.RangeWarning, match="'income' has gaps"):
        (table["income"] / 2).decrypt()
    with pytest.warns(sy.RangeWarning, match="left out"):
        table.where(table["smokes"])["age"].max().decrypt()
    assert plain(table["income"].fillna(-1)) == pytest.approx(FRAME.income.fillna(-1), abs=2e-6)
    kept, rows = table.where(table["smokes"]), FRAME[FRAME.smokes]
    assert plain(kept["income"].mean()) == pytest.approx(rows.income.mean(), rel=1e-9)
    assert plain(kept["income"].sum()) == pytest.approx(rows.income.sum(), rel=1e-9)
    assert plain(kept["smokes"].sum()) == len(rows)


def test_a_column_that_was_written_to_compares_its_new_values(table):
    age = table["age"]
    age -= 30
    assert plain(age < 20) == (FRAME.age < 50).tolist()
    assert plain(table["age"]) == FRAME.age.tolist()


def test_a_value_past_fixed_point_raises(table):
    with pytest.raises(sy.RangeError):
        table["turnover"].decrypt()


@pytest.mark.parametrize("standardise", [False, True])
def test_a_models_inputs(table, standardise):
    rows = FRAME[FRAME.age > 30]
    expected = pd.DataFrame({"income": rows.income.fillna(rows.income.mean())})
    expected["income=missing"] = rows.income.isna()
    expected = expected.join(pd.get_dummies(rows.job.fillna("~"), prefix="job", prefix_sep="="))
    expected = expected.rename(columns={"job=~": "job=missing"}).astype(float)
    expected["seen"] = (rows.seen - pd.Timestamp(0)).dt.days
    if standardise:
        expected = (expected - expected.mean()) / expected.std(ddof=0)
    kept, names = table.where(table["age"] > 30), ("income", "job", "seen")
    assert kept.features(*names) == [*expected]
    got = kept.tensor(*names, standardise=standardise).decrypt()
    expected = torch.tensor(expected.reindex(FRAME.index).fillna(expected.mean()).to_numpy())
    torch.testing.assert_close(got, expected.float(), rtol=1e-6, atol=1e-5)


def test_a_plain_mask_is_shared_too(table):
    mask = torch.arange(len(FRAME)) % 3 == 0
    assert plain(table.where(mask).has("income")) == (mask.numpy() & FRAME.income.notna()).tolist()
    assert table.has("age") is None


@pytest.mark.parametrize(("value", "fix"), [(1e19, "larger unit"), (1e-12, "smaller unit")])
def test_a_column_that_the_words_cannot_hold_is_refused(value, fix):
    with pytest.raises(sy.DataError, match=f"column 'x'.*{fix}"):
        shared(pd.DataFrame({"x": [0, value]}))


def test_a_gap_is_not_above_or_below_a_secret_threshold(table):
    income = table["income"]
    assert plain(income < income.mean()) == (FRAME.income < FRAME.income.mean()).tolist()
    assert plain(income != torch.tensor(0.0)) == [True] * len(FRAME)
    assert plain(income.between(3e4, 6e4)) == FRAME.income.between(3e4, 6e4).tolist()
