import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hushtorch import data
from hushtorch.data.decimals import parse
from hushtorch.errors import DataError, UsageError

CLEAN = "size,mass,kind\n1.5,1200,tea\n-2.25,30,café\n4,0.5,tea\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
BODY = CLEAN.partition("\n")[2]
VALUES = [[1.5, 1200], [-2.25, 30], [4, 0.5]]

SAVED = {
    "clean": CLEAN,
    "semicolons and decimal commas": GERMAN,
    "tabs": CLEAN.replace(",", "\t"),
    "aligned with spaces": CLEAN.replace(",", "   "),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "sep line": "sep=;\n" + GERMAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,\n"),
    "title": "Drinks, 2024\n\n" + GERMAN,
    "padded titles": "Drinks;;\nYear;2024;\n;;\n" + GERMAN,
    "quoted decimal commas": re.sub(r"[^;\n]+", r'"\g<0>"', GERMAN).replace(";", ","),
    "thousands": GERMAN.replace("1200", "1.200"),
    "thousands with a space": GERMAN.replace("1200", "1\u202f200").replace("-", "\u2212"),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "empty first column": "".join(f",{line}\n" for line in CLEAN.splitlines()),
    "index": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
    "stray spaces": CLEAN.replace(",", " , ").replace("tea\n", "tea \n", 1),
    "savetxt": "# " + CLEAN,
    "joined files": CLEAN.replace("café\n", "café\nsize,mass,kind\n"),
}


@pytest.mark.parametrize("saved", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(saved, table, everything):
    splits = data.load(table(SAVED[saved]))
    inputs, labels = everything(splits.train)
    assert (inputs.tolist(), labels.tolist()) == (VALUES, [1, 0, 1])
    assert (inputs.dtype, labels.dtype) == (torch.float32, torch.int64)
    assert (splits.train.columns, splits.train.classes) == (("size", "mass"), ("café", "tea"))
    assert splits.test is None


@pytest.mark.parametrize("title", ["", "Drinks\n"])
@pytest.mark.parametrize("first_label", ["tea", "none", "target"])
def test_without_a_header_the_first_row_is_data(title, first_label, table, everything):
    examples = data.load(table(title + BODY.replace("tea", first_label))).train
    assert everything(examples)[0].tolist() == VALUES
    assert examples.columns is None


@pytest.mark.parametrize(
    "text", ["400,410,420,label\n5,6,7,1\n", ",0,1,2,3\n0,5,6,7,1\n"], ids=["named", "pandas"]
)
def test_a_header_may_hold_numbers(text, table, everything):
    assert everything(data.load(table(text)).train)[0].tolist() == [[5, 6, 7]]


REFUSED = [
    (CLEAN.replace("30", "3O"), r"row 3, column 2 \('mass'\): '3O' is not a number"),
    (CLEAN.replace("30", "-inf"), "row 3, column 2 .* infinite"),
    (CLEAN.replace("30", "1e39"), "row 3, column 2 .* too large"),
    (CLEAN.replace("30", "3_0"), "row 3, column 2 .* not a number"),
    ("Title\n\n" + CLEAN.replace("30", "3 kg"), "row 5, column 2 .* '3 kg' is not a number"),
    ("sep=;\n" + GERMAN.replace("30", "x"), "row 3, column 2"),
    (BODY.replace("1.5", "x"), "row 1, column 1: 'x' is not a number"),
    (CLEAN.replace(".", ","), "row 2 has 4 cells"),
    (CLEAN[:-7], "row 4, column 3 .* ends after 2 of 3"),
    (CLEAN[:-2], "row 4: 'te' looks like 'tea' cut short"),
    (CLEAN.replace("café", '"café'), "row 3: a quotation mark"),
    (GERMAN.replace("0,5", "0.5"), "row 4, column 2 .* decimal mark is ',', as in '1,5'"),
    ("a;label\n7;0\n1.234;1\n", r"row 3, column 1 .* may be 1\.234 or 1234"),
    ('a,label\n"1,234",1\n', r"row 2, column 1 .* may be 1234 or 1\.234"),
    (CLEAN.replace("café", "N/A"), "row 3, column 3 .* label is missing"),
    (CLEAN.replace("café", "Tea"), "row 3, column 3 .* also written 'tea'"),
    (CLEAN.replace("café", "\uff54ea."), "row 3, column 3 .* also written 'tea'"),
    ("a,b\n1,0\n2,0.5\n", "row 3, column 2 .* not a whole number"),
    ("a,b\n1,0\n2,1\n3,l\n", "row 4, column 2 .* mix numbers and text"),
    (CLEAN + "3.25,1230.5,Total\n", "row 5: 'Total' looks like a sum"),
    ("0,1,2\n5,6,1\n", "row 1: .* may be a header or data"),
    ("400,410,kind\n" + BODY * 4, "row 1 may be a header or data"),
    ("label,target,a\n0,1,2.5\n", "column 1 .* and column 2 .* may be the label"),
    ("a\n1\n2\n", "only one column"),
    (";2.5\n", "only one column"),
    ("Unnamed: 0,\n1,\n", "no columns of data"),
    ("size,mass,kind\n", "no rows of data"),
    ("", "no rows of data"),
    (b"PK\x03\x04\x00\x00", "not a text table"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=range(len(REFUSED)))
def test_a_refusal_names_the_place_and_the_cause(content, message, table):
    with pytest.raises(DataError, match=rf"table\.csv.*{message}"):
        data.load(table(content))


def test_rows_past_the_sample_are_checked_too(table):
    with pytest.raises(DataError, match=r"row 202, column 2: '7' is in a column that is empty"):
        data.load(table("a,,label\n" + "1,,0\n" * 200 + "1,7,0\n"))


@pytest.mark.parametrize(
    ("last", "decimal", "first"),
    [("2", ".", 1.25), ("2", ",", 1250), ("2.5", None, 1.25), ("2,5", None, 1250)],
)
def test_an_option_or_a_later_number_settles_the_decimal_mark(last, decimal, first, table):
    examples = data.load(table(f"a;label\n1.250;0\n7;0\n{last};1\n"), decimal=decimal).train
    assert [examples[row][0].item() for row in (0, 1)] == [first, 7]


@given(st.integers(-(10**12), 10**12), st.sampled_from([".,", ",.", ", ", ".'"]))
def test_grouped_numbers(cents, marks):
    written = f"{cents / 100:,.2f}".translate(str.maketrans(".,", marks))
    assert parse(written, marks[0]) == cents / 100


@pytest.mark.parametrize(
    ("header", "label", "columns"),
    [
        ("a,Target,c", None, ("a", "c")),
        ("a,y,c", None, ("a", "c")),
        ("x,y,c", None, ("x", "y")),
        ("a,b,c", "B", ("a", "c")),
        ("a,b,c", 1, ("b", "c")),
        ("a,b,c", "2", ("a", "c")),
        ("a,b,c", -3, ("b", "c")),
    ],
)
def test_choosing_the_label(header, label, columns, table):
    assert data.load(table(f"{header}\n5,6,7\n"), label=label).train.columns == columns


@pytest.mark.parametrize("label", ["colour", 0, 4])
def test_an_unknown_label_column_lists_the_choices(label, table):
    with pytest.raises(DataError, match="'size', 'mass', 'kind', or a number from 1 to 3"):
        data.load(table(CLEAN), label=label)


@pytest.mark.parametrize(
    ("written", "classes", "numbers"),
    [
        (["3", "1.0", "1"], ("0", "1", "2", "3"), [3, 1, 1]),
        (["1", "-1", "10"], ("-1", "1", "10"), [1, 0, 2]),
        (["2024", "1999"], ("1999", "2024"), [1, 0]),
    ],
)
def test_numbering_whole_labels(written, classes, numbers, table):
    examples = data.load(table("a,b\n" + "".join(f"0.5,{each}\n" for each in written))).train
    assert (examples.classes, examples.labels.tolist()) == (classes, numbers)


def test_classes_fix_the_numbering(table):
    examples = data.load(table(CLEAN), classes=["tea", "milk", "café"]).train
    assert examples.labels.tolist() == [0, 2, 0]
    with pytest.raises(DataError, match="row 3: the label 'café' is not one of"):
        data.load(table(CLEAN), classes=["tea"])


@pytest.mark.parametrize("text", ["kind;mass;size;note\ntea;7;0,5;x\n", "0.5,7,tea\n"])
def test_a_test_file_has_the_same_columns_and_numbering(text, table, everything):
    inputs, labels = everything(data.load(table(CLEAN), test=table(text, "test.csv")).test)
    assert (inputs.tolist(), labels.tolist()) == ([[0.5, 7]], [1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("size,kind\n1,tea\n", "no column 'mass'"),
        ("size,mass\n1,2\n", "no column 'kind'"),
        ("1,tea\n", "1 features and a label"),
        ("size,mass,kind\n1,2,milk\n", "row 2: the label 'milk'"),
    ],
)
def test_a_test_file_that_does_not_match(text, message, table):
    with pytest.raises(DataError, match=rf"test\.csv.*{message}"):
        data.load(table(CLEAN), test=table(text, "test.csv"))


def test_unlabelled_tables(table, everything):
    inputs, labels = everything(data.load(table("a,b\n1.5,TRUE\n"), labelled=False).train)
    assert (inputs.tolist(), labels) == ([[1.5, 1]], None)
    assert data.load(table("a,label\n1,\n2,\n"), labelled=False).train.columns == ("a",)
    chosen = data.load(table(CLEAN), labelled=False, columns=["mass", "size"]).train
    assert chosen[0].tolist() == [1200, 1.5]


def test_subsets_batches_and_loaders(table):
    examples = data.load(table(CLEAN)).train
    subset = examples.subset(torch.tensor([2, 1, 0])).subset(torch.tensor([1, 2]))
    assert (len(subset), subset.shape, subset.labels.tolist()) == (2, (2,), [0, 1])
    assert subset.place(0).endswith("table.csv, row 3")
    subset.batch(torch.tensor([0]))[0].zero_()
    batches = list(torch.utils.data.DataLoader(examples, batch_size=2))
    assert [inputs.tolist() for inputs, _ in batches] == [VALUES[:2], VALUES[2:]]


@pytest.mark.parametrize(
    "option", [{"decimal": ";"}, {"classes": "ab"}, {"classes": ["a", "a"]}, {"image_size": 0}]
)
def test_bad_options(option, table):
    with pytest.raises(UsageError, match=next(iter(option))):
        data.load(table(CLEAN), **option)


def test_unknown_sources(table):
    with pytest.raises(DataError, match="Did you mean cifar10"):
        data.load("CIFAR-10")
    with pytest.raises(DataError, match="Save a table as CSV"):
        data.load(table("", "table.ods"))


def test_a_known_feature_is_not_taken_for_the_label(table):
    examples = data.load(table("class,fare,lived\n3,7.25,1\n"), columns=["class", "fare"]).train
    assert [each.tolist() for each in examples[0]] == [[3, 7.25], 1]
