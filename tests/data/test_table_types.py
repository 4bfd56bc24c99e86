"""Categories, gaps, dates, ids and numeric targets, where no schema says which is which."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.impute import SimpleImputer

from hushtorch import data
from hushtorch.errors import DataError, DataWarning, UsageError

pytestmark = pytest.mark.filterwarnings("error::hushtorch.errors.DataWarning")
TRAIN = "age,job,seen,outcome\n30,cook,13/02/1970,ill\n50,nurse,01/02/1970,well\n"


def inputs(examples):
    return examples.batch(torch.arange(len(examples)), torch.float64)[0].tolist()


def column_of(cells, name="a"):
    return f"{name};label\n" + "".join(f"{cell};{row % 2}\n" for row, cell in enumerate(cells))


def test_the_inputs_are_those_of_pandas_and_scikit_learn():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"income": random.normal(5e4, 2e4, 300), "job": random.choice([*"abc"], 300), "y": 0}
    )
    frame.loc[::7, "income"] = frame.loc[::11, "job"] = None
    filled = SimpleImputer(add_indicator=True).fit_transform(frame[["income"]])
    expected = np.hstack([filled, pd.get_dummies(frame["job"], dummy_na=True)])
    examples = data.load(frame).train
    np.testing.assert_allclose(inputs(examples), expected, rtol=1e-12)
    assert examples.encoding.flags == {0: 1}
    assert examples[3][0].tolist() == expected[3].astype("float32").tolist()


@pytest.mark.parametrize("mark", ["", "NA", "NaN", "?", "-", "null", "None", "#N/A", "#DIV/0!"])
def test_marks_of_a_gap_among_numbers(mark, table):
    examples = data.load(table(column_of([1, mark, 3]))).train
    assert inputs(examples) == [[1, 0], [2, 1], [3, 0]]


def test_none_is_a_category_and_missing_is_not_the_flag(table):
    examples = data.load(table(column_of(["None", "missing", "NA", " None"]))).train
    assert examples.columns == ("a=None", "a=missing", "a=(missing)")
    assert inputs(examples) == [[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 0, 0]]


@pytest.mark.parametrize("first", ["NA,NA,ill", "NA,NA,rare", "red,NA,ill"])
def test_a_headerless_first_row_of_gaps_among_categories_is_kept(first, table):
    assert len(data.load(table(f"{first}\n" + "red,big,well\nblue,small,ill\n" * 6)).train) == 13


@pytest.mark.parametrize("first", ["NA,NA,ill", ",,ill", "NA,NA,rare", ",NA,ill", "?,2,ill"])
@pytest.mark.parametrize("title", ["", "Patients\n"])
def test_a_headerless_first_row_of_gaps_is_kept(first, title, table):
    splits = data.load(table(f"{title}{first}\n" + "1,2,well\n3,2,ill\n" * 6))
    assert (len(splits.train), splits.train.columns, splits.label) == (13, None, "column 3")
    assert inputs(splits.train)[0][:3] == [2, 1, 2]


@pytest.mark.parametrize(
    ("text", "columns", "rows"),
    [
        ("red,small,ill\nred,big,well\nblue,small,ill\n", None, 3),
        ("2024-01-01,red,ill\n2024-01-02,blue,well\n", None, 2),
        ("smoker,outcome\nsmoker,ill\nnever,well\n", ("smoker=never", "smoker=smoker"), 2),
        ("2024-01-01,2024-01-02,outcome\n1,2,ill\n", ("2024-01-01", "2024-01-02"), 1),
        ("2019,2020,region\n5,6,east\n7,,west\n", ("2019", "2020", "2020=missing"), 2),
        ("1950,2010,ill\n5,6,ill\n", None, 2),
        ("2,4,red,white\n1,2,3,4,0\n5,6,7,8,1\n", None, 2),
        ("NA,outcome\n140,ill\n135,well\n", ("NA",), 2),
        ("age,mass,2019,outcome\n1,2,3,ill\n4,5,6,well\n", ("age", "mass", "2019"), 2),
        ("tags,y\na|b,ill\na;b|c,well\na|b,ill\n", ("tags=a;b|c", "tags=a|b"), 3),
    ],
)
def test_telling_a_header_from_a_row_of_words(text, columns, rows, table):
    examples = data.load(table(text)).train
    assert (examples.columns, len(examples)) == (columns, rows)


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-02-01", "2024-02-13"],
        ["2024-02-01T01:00:00+01:00", "2024-02-13 00:00"],
        ["01/02/2024", "13/02/2024"],
        ["2/1/2024", "2/13/2024 12:00 AM"],
        ["01.02.2024", "13.02.2024"],
        ["1 Feb 2024", "2024-02-13"],
        ["February 1, 2024", "February 13, 2024"],
        ["2024/02/01", "2024/02/13"],
    ],
)
def test_dates_are_days_since_1970(cells, table):
    assert inputs(data.load(table(column_of(cells))).train) == [[19754], [19766]]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["02/02/2024", "01/02/2024"], "row 3.*'01/02/2024' may have the day or the month first"),
        (["13/02/2024", "14/02/2024", "02/15/2024"], "row 4.*not a date in the format %d/%m/%Y"),
        (["2024-02-01", "2024-02-30"], "row 3.*not a date"),
        (["2024-02-01", "today"], "row 3.*not a date"),
        (["13/02/50", "14/02/50"], "row 2.*A year of two digits"),
        ([*[0, 1] * 500, "l"], "row 1002.*'l' is not a number"),
        ([*["<5"] * 9, 6, 7], "row 2.*'<5' is not a number"),
        (["12%", "15%"], "row 2.*bareNumber"),
        (["$5", "$6"], "row 2.*bareNumber"),
        ([f"{mass} kg" for mass in range(50, 70)] * 3, "row 2.*bareNumber"),
        (["male", "female", "Male"], "row 4.*'Male' is also written 'male'"),
        ([f"P{row}" for row in range(12)], r"ids or free text.*drop=\['a'\]"),
        ([f"P{row // 3}" for row in range(6000)], r"ids or free text.*drop=\['a'\]"),
    ],
    ids=range(13),
)
def test_what_would_be_misread_is_refused(cells, message, table):
    with pytest.raises(DataError, match=message):
        data.load(table(column_of(cells)))


def test_dropping_columns(table):
    path = table("id,a,b,y,note\n" + "".join(f"P{n},1,2,0,seen {n}\n" for n in range(3)))
    assert data.load(path, drop=["ID", -1, "2"]).train.columns == ("b",)
    with pytest.raises(DataError, match=r"no column 'di'. A column to drop may be one of 'id'"):
        data.load(path, drop="di")


def test_large_whole_numbers_are_exact_in_float64(table):
    with pytest.warns(DataWarning, match=r"\('id'\) has whole numbers .* drop="):
        examples = data.load(table(column_of([16_777_216, 16_777_217], "id"))).train
    assert inputs(examples) == [[16_777_216], [16_777_217]]
    labels = data.load(table(f"a,y\n1,{2**53}\n2,{2**53 + 1}\n")).train
    assert labels.classes == (str(2**53), str(2**53 + 1))


def test_regression(table):
    path = table("size;price\n1;1.250\n2;16777217,5\n")
    examples = data.load(path, task="regression").train
    assert examples.labels.tolist() == [1250, 16_777_217.5]
    assert (examples.task, examples.classes, examples.label) == ("regression", (), "price")
    assert examples[0][1].dtype == torch.float32
    with pytest.raises(DataError, match=r'not a whole number.*task="regression"'):
        data.load(path)
    with pytest.raises(DataError, match=r"row 3, column 2 .* label is missing"):
        data.load(table("a,b\n1,2.5\n3,\n"), task="regression")
    with pytest.raises(DataError, match="holds text"):
        data.load(table(TRAIN), task="regression")


def test_regression_on_arrays(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.eye(2), y=np.array([0.25, -3]))
    assert data.load(tmp_path / "a.npz", task="regression").train.labels.tolist() == [0.25, -3]


def test_whole_labels_that_look_like_a_quantity_still_load(table):
    with pytest.warns(DataWarning, match=r'40 different numbers.*task="regression"'):
        data.load(table("a,b\n" + "".join(f"1,{7 * n}\n" for n in range(40))))


def test_other_rows_are_encoded_as_the_training_rows_were(table):
    train = data.load(table(TRAIN)).train
    other = table("outcome;seen;job;age;id\nwell;02/01/1970;nurse;40,5;P1\n", "other.csv")
    stored = data.Encoding.from_json(train.encoding.to_json())
    for examples in (
        data.load(table(TRAIN), test=other).test,
        data.load(other, encoded_as=stored, classes=train.classes).train,
    ):
        assert (inputs(examples), examples.labels.tolist()) == ([[40.5, 0, 1, 1]], [1])
        assert (examples.columns, examples.label) == (train.columns, "outcome")


@pytest.mark.parametrize(
    ("row", "message", "expected"),
    [
        ("31,pilot", "row 2, column 2 .* 'pilot' is a category that the training", [31, 0, 0, 0]),
        (",cook", "row 2, column 1 .* a gap .* training data's mean", [40, 1, 0, 0]),
        ("31,", "row 2, column 2 .* a gap", [31, 0, 0, 0]),
    ],
)
def test_what_training_never_saw_is_warned_of(row, message, expected, table):
    encoding = data.load(table(TRAIN)).train.encoding
    other = table(f"age,job,seen\n{row},1970-01-01\n", "other.csv")
    with pytest.warns(DataWarning, match=message):
        assert inputs(data.load(other, labelled=False, encoded_as=encoding).train) == [expected]


@pytest.mark.parametrize(
    "options", [{"task": "ranking"}, {"task": "regression", "classes": [0]}, {"encoded_as": "{}"}]
)
def test_bad_options(options, table):
    with pytest.raises(UsageError, match=next(iter(options))):
        data.load(table(TRAIN), **options)
