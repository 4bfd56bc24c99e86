"""The same table reads alike from text in any encoding, Excel, Parquet and a DataFrame."""

import datetime
import pickle
import subprocess
import sys

import openpyxl
import pandas as pd
import pytest
import torch

from hushtorch import data
from hushtorch.data.table import read_table
from hushtorch.errors import DataError, DataWarning, UsageError

pytestmark = pytest.mark.filterwarnings("error::hushtorch.errors.DataWarning")
FRAME = pd.DataFrame(
    {
        "ward": ["B", "A", None, "A"],
        "dose": [1.125, None, 2.5, 8.375],
        "seen": pd.to_datetime(["1970-01-02", "2024-03-01", "1969-12-31", "1970-01-01"]),
        "smokes": [True, False, False, True],
        "outcome": ["ill", "well", "well", "ill"],
    }
)
NAMES = ("ward=A", "ward=B", "ward=missing", "dose", "dose=missing", "seen", "smokes")
INPUTS = [
    [0, 1, 0, 1.125, 0, 1, 1],
    [1, 0, 0, 4, 1, 19783, 0],
    [0, 0, 1, 2.5, 0, -1, 0],
    [1, 0, 0, 8.375, 0, 0, 1],
]
ROWS = [["ward", "dose", "outcome"], ["A", 1.125, "ill"], ["B", 2, "well"], ["A", 3, "well"]]
ROWS_AS_INPUTS = [[1, 0, 1.125], [0, 1, 2], [1, 0, 3]]


def inputs(source, **options):
    examples = data.load(source, **options).train
    return examples.batch(torch.arange(len(examples)))[0].tolist()


@pytest.fixture
def workbook(tmp_path):
    def write(**sheets):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return write


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize(
    "name", [None, "t.csv", "t.csv.gz", "t.csv.bz2", "t.csv.xz", "t.zip", "t.xlsx", "t.parquet"]
)
def test_every_format_gives_the_same_examples(name, index, tmp_path):
    source = FRAME.set_axis([7, 3, 5, 1])
    if name:
        save = {"t.xlsx": source.to_excel, "t.parquet": source.to_parquet}.get(name, source.to_csv)
        zipped = {"compression": {"method": "zip", "archive_name": "t.csv"}}
        save(source := tmp_path / name, index=index, **zipped if name == "t.zip" else {})
    splits = data.load(source)
    assert (splits.train.columns, splits.label, inputs(source)) == (NAMES, "outcome", INPUTS)
    assert (splits.train.classes, splits.train.labels.tolist()) == (("ill", "well"), [0, 1, 1, 0])


@pytest.mark.parametrize(
    ("encoding", "word"),
    [
        ("cp1250", "Łódź"),
        ("cp1251", "Москва"),
        ("gbk", "北京"),
        ("cp1252", "café"),
        ("utf-16", "é"),
    ],
)
def test_another_encoding_needs_the_option_and_is_never_garbled(encoding, word, table):
    path = table(f"{word};kind\n1,5;{word}\n".encode(encoding))
    with pytest.raises(DataError, match=r"table\.csv is not in UTF-8.*encoding="):
        data.load(path)
    examples = data.load(path, encoding=encoding).train
    assert (examples.columns, examples.classes) == ((word,), (word,))


def test_the_name_of_an_encoding(table):
    path = table("a,b\n1,2\n".encode("utf-8-sig"))
    assert data.load(path, encoding="utf-8").train.columns == ("a",)
    with pytest.raises(UsageError, match="encoding must be a name"):
        data.load(path, encoding="windows")


@pytest.mark.parametrize("name", ["t.csv.gz", "t.xlsx", "t.xls", "t.parquet"])
def test_a_damaged_file_is_named(name, table):
    with pytest.raises(DataError, match=f"{name} is cut short, damaged"):
        data.load(table("a,b\n1,2\n", name))


@pytest.mark.parametrize(
    "footer",
    [
        [["Total", 6.125], [], ["Source: the ward's register"]],
        [["Sum:", 6.1, 3], ["Mean", 2.04]],
        [["Total (all wards)", 6.125], [], ["Confidential"]],
    ],
)
def test_a_sheet_with_titles_totals_and_notes(footer, workbook):
    titles = [["Ward report"], ["Exported", datetime.date(2024, 3, 1)], []]
    path = workbook(Data=[[None, *row] for row in titles + ROWS + footer])
    with pytest.warns(DataWarning, match="row 8: the rows from here on are left out"):
        assert inputs(path) == ROWS_AS_INPUTS


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (["Total", 99, None], "row 8: 'Total' looks like a sum .* does not add up"),
        ([None, 32.25, None], "row 8 has gaps, and its numbers are the sums"),
        (["A", "3 mg", "ill"], r"row 8, column 2 \('dose'\): '3 mg' is not a number"),
    ],
)
def test_a_sheets_faults_have_its_row_numbers(last, message, workbook):
    with pytest.raises(DataError, match=message):
        read_table(workbook(Data=[*ROWS, *ROWS[1:3], ["B", 23, "ill"], last]))


def test_a_row_that_may_not_be_a_total_is_kept(workbook):
    assert len(read_table(workbook(Data=[*ROWS, ["Total hip", 2, "ill"]]))) == 4
    with pytest.warns(DataWarning, match="has the category 'Subtotal'"):
        assert len(read_table(workbook(Data=[*ROWS, ["Subtotal", 6.125], ROWS[1]]))) == 5


def test_formulas_that_were_never_calculated_are_warned_of(workbook):
    with pytest.warns(DataWarning, match=r"\('b'\) has no values"):
        data.load(workbook(Data=[["a", "b", "y"], [1, "=2*A2", 0]]))


def test_examples_can_go_to_a_loaders_processes(workbook):
    examples = pickle.loads(pickle.dumps(data.load(workbook(Data=ROWS)).train))
    assert (examples[1][0].tolist(), examples.place(1)[-5:]) == (ROWS_AS_INPUTS[1], "row 3")


def test_a_merged_cell_is_the_value_of_each_of_its_rows(tmp_path):
    frame = pd.DataFrame(ROWS[1:], columns=ROWS[0]).sort_values("ward")
    frame.set_index(["ward", "dose"]).to_excel(tmp_path / "t.xlsx", merge_cells=True)
    assert inputs(tmp_path / "t.xlsx") == [[1, 0, 1.125], [1, 0, 3], [0, 1, 2]]


def test_numbers_typed_as_text_beside_stored_ones(workbook):
    path = workbook(Data=[["a", "y"], [1.125, 0], ["2,5", 1], ["1.200", 0]])
    assert inputs(path) == [[1.125], [2.5], [1200]]


def test_choosing_a_sheet(workbook):
    other = [["size", "y"], [5, 0]]
    path = workbook(**{"Read me": [["About this file"]], "Data": ROWS, "2024": other})
    with pytest.warns(DataWarning, match="read the sheet 'Data', and not '2024'"):
        assert inputs(path) == ROWS_AS_INPUTS
    assert inputs(path, sheet="data") == inputs(path, sheet=2) == ROWS_AS_INPUTS
    assert inputs(path, sheet="2024") == [[5]]
    with pytest.raises(DataError, match=r"no sheet 0.*'Read me', 'Data', '2024', or a number"):
        data.load(path, sheet=0)


def test_a_frames_own_types_are_kept():
    frame = pd.DataFrame(
        {
            "stage": pd.Categorical([3, 1], categories=[3, 2, 1]),
            "count": pd.array([None, 4], "Int8"),
            "stay": pd.to_timedelta(["36h", "0h"]),
            "at": pd.to_datetime(["1970-01-02 01:00+01:00"] * 2),
            "mixed": [1.125, "2.5"],
            "y": [1.0, 0.0],
        }
    )
    before = frame.copy()
    assert data.load(frame).train.columns[:3] == ("stage=3", "stage=2", "stage=1")
    assert inputs(frame) == [[1, 0, 0, 4, 1, 1.5, 1, 1.125], [0, 0, 1, 4, 0, 0, 1, 2.5]]
    pd.testing.assert_frame_equal(frame, before)


def test_a_frames_columns_may_be_named_by_numbers():
    assert inputs(pd.DataFrame([[5, 6, 7, 8]]), label=1, drop=0) == [[7, 8]]


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_ids_stay_exact(suffix, tmp_path):
    large = [16_777_217, 2**53 + 1, None]
    frame = pd.DataFrame({"n": pd.array(large, "Int64"), "code": ["00123", "123", "0123"]})
    path = (tmp_path / "ids").with_suffix(suffix)
    (frame.to_csv if suffix == ".csv" else frame.to_parquet)(path, index=False)
    found = read_table(path).frame
    assert found["n"].tolist() == [*large[:2], pd.NA]
    assert found["code"].tolist() == ["00123", "123", "0123"]


def test_an_id_that_was_rounded_is_refused(table):
    schema = {"fields": [{"name": "id", "type": "integer"}, {"name": "a", "type": "number"}]}
    for source in table("id,a\n1.23457E+17,1\n"), pd.DataFrame({"id": [2.0**60], "a": [1]}):
        with pytest.raises(DataError, match="lost its last digits"):
            read_table(source, schema=schema)


@pytest.mark.slow
def test_without_pandas_only_tables_are_refused(table):
    script = (
        "import sys; sys.modules['pandas'] = sys.modules['pyarrow'] = None\n"
        "from hushtorch import data, federated; import hushtorch.cli.federate.sources\n"
        f"data.load({str(table('a,b'))!r})"
    )
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert 'pip install "hushtorch[tables]"' in errors
