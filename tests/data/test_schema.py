"""Frictionless Table Schemas: reading them, checking tables against them, and drafting them."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from hushtorch import data
from hushtorch.cli.main import main
from hushtorch.data.table import read_table
from hushtorch.errors import DataError

AGE = {"name": "age", "type": "integer", "constraints": {"minimum": 0, "maximum": 120}}
JOB = {
    "name": "job",
    "type": "string",
    "constraints": {"enum": ["nurse", "cook"], "required": True},
}
OUTCOME = {"name": "outcome", "type": "string", "categories": ["well", "ill", "rare"]}
SCHEMA = {"fields": [AGE, JOB, OUTCOME]}
FRUIT = [{"value": 1, "label": "fig"}, {"value": 2, "label": "plum"}]


def inputs(examples):
    return examples.batch(torch.arange(len(examples)))[0].tolist()


@pytest.fixture
def read(table):
    def read_column(field, cells, **others):
        path = table("a\tb\n" + "".join(f"{cell}\t0\n" for cell in cells))
        schema = {"fields": [{"name": "a", **field}, {"name": "b", "type": "integer"}], **others}
        column = read_table(path, schema=schema).frame["a"]
        return [None if pd.isna(value) else value for value in column]

    return read_column


@pytest.mark.parametrize(
    ("field", "cells", "expected"),
    [
        ({"type": "number", "decimalChar": ",", "groupChar": "."}, ["1.250"], [1250]),
        ({"type": "integer", "groupChar": ","}, ["1,250", "NA"], [1250, None]),
        ({"type": "integer", "groupChar": "_"}, ["1_250", "4.0"], [1250, 4]),
        ({"type": "number", "bareNumber": False}, ["95%", "-€5", "EUR -2.5"], [95, -5, -2.5]),
        ({"type": "number", "missingValues": ["-99"]}, ["-99", "-99.0", "", 9], [*[None] * 3, 9]),
        ({"type": "year"}, [2024], [2024]),
        ({"type": "boolean"}, ["TRUE", "0"], [True, False]),
        ({"type": "boolean", "trueValues": ["ja"], "falseValues": ["1"]}, ["Ja", 1], [True, False]),
        ({"type": "date", "format": "%m/%d/%y"}, ["01/02/70", "1970-01-03"], [1, 2]),
        ({"type": "date", "format": "%Y%m%d"}, [19700102], [1]),
        ({"type": "datetime"}, ["1970-01-01T12:00:00Z"], [0.5]),
        ({"type": "yearmonth"}, ["1970-02"], [31]),
        ({"type": "integer", "categories": FRUIT}, ["2.0", 1], ["plum", "fig"]),
        ({"type": "string", "categories": ["NA", "01", "1"]}, ["NA", "01", ""], ["NA", "01", None]),
        ({"type": "string"}, ["00123", 2**53 + 1], ["00123", "9007199254740993"]),
        ({"type": "geopoint"}, ["1, 2"], ["1, 2"]),
        ({}, ["1.50"], ["1.50"]),
    ],
)
def test_values_are_read_as_the_field_says(field, cells, expected, read):
    assert read(field, cells) == expected


@pytest.mark.parametrize(
    ("field", "cells", "message"),
    [
        ({**AGE, "name": "a"}, [1, 121], "'121' is above the schema's maximum, 120"),
        ({**AGE, "name": "a"}, [1, 1.5], "'1.5' is not a whole number"),
        ({"type": "integer"}, [1, 2**63], "does not fit 64 bits"),
        ({"type": "number", "constraints": {"exclusiveMinimum": 0}}, [1, 0], "'0' is below"),
        ({"type": "number", "missingValues": [""]}, [1, "NA"], "'NA' is not a number"),
        ({"type": "number", "bareNumber": False}, [1, "(5)"], "is not a number"),
        ({**JOB, "name": "a"}, ["cook", "Cook"], "'Cook' is not one of .* 'nurse', 'cook'"),
        ({**JOB, "name": "a"}, ["cook", ""], "the value is missing"),
        ({"type": "boolean"}, ["1", "yes"], "'yes' is not one of .* \"trueValues\""),
        (
            {"type": "date", "constraints": {"minimum": "2020-01-01"}},
            ["2020-01-01", "2019-12-31"],
            "minimum, 2020-01-01",
        ),
        ({"type": "string", "constraints": {"pattern": "P\\d"}}, ["P1", "P12"], "pattern"),
        ({"type": "string", "constraints": {"maxLength": 2}}, ["P1", "P12"], "maxLength"),
        ({"type": "integer", "constraints": {"unique": True}}, [7, "7.0"], "repeats"),
    ],
)
def test_a_value_outside_the_schema_is_an_error_at_its_cell(field, cells, message, read):
    with pytest.raises(DataError, match=rf"row 3, column 1 \('a'\): .*{message}"):
        read(field, cells)


def test_a_primary_key_is_required_and_unique(read):
    assert read({}, ["x", "y"], primaryKey="a") == ["x", "y"]
    for cells, message in [(["x", "x"], "repeats"), (["x", ""], "missing")]:
        with pytest.raises(DataError, match=message):
            read({}, cells, primaryKey=["a", "b"])


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ({"type": "float"}, "no type 'float'"),
        ({"type": "number", "minimum": 0}, "belongs in .*constraints"),
        ({"type": "number", "constraints": {"maximun": 1}}, "unknown field `maximun`"),
        ({"type": "string", "catagories": ["a"]}, 'Did you mean "categories"'),
        ({"type": "string", "categories": ["a", "a "]}, "each once"),
        ({"type": "string", "constraints": {"minimum": 1}}, "cannot bound"),
        ({"type": "number", "constraints": {"minimum": 2, "maximum": 1}}, "above the maximum"),
        ({"type": "date", "format": "DD/MM/YYYY"}, "as for strptime"),
        ({"type": "date", "format": "%Y %Q"}, "not strptime's"),
        ({"type": "number", "decimalChar": ",", "groupChar": ","}, "also the decimal mark"),
    ],
)
def test_a_schema_that_would_be_misread_is_refused(field, message):
    with pytest.raises(DataError, match=f"field 'a'.*{message}"):
        data.Schema.of({"fields": [{"name": "a", **field}]})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_file_may_be_a_data_package(encoding, table):
    path = table(json.dumps({"resources": [{"schema": SCHEMA}]}).encode(encoding), "s.json")
    assert data.Schema.of(path) == data.Schema.of(SCHEMA)


def test_the_difference_between_two_schemas():
    def difference(*fields):
        return data.Schema.of(SCHEMA).difference(data.Schema.of({"fields": fields}), "n", "s")

    assert difference({**OUTCOME, "categories": ["ill", "rare", "well"]}, JOB, AGE) is None
    assert difference(AGE, JOB) == "only 'n' has 'outcome'"
    assert difference({**AGE, "constraints": {"minimum": 0, "required": True}}, JOB, OUTCOME) == (
        "'age' has the maximum 120 at 'n' and none at 's'; 'age' is required only at 's'"
    )
    assert "only 'n' has 'rare'" in difference(AGE, JOB, {**OUTCOME, "categories": ["ill", "well"]})


@pytest.mark.parametrize(
    "text", ["job,Age,outcome\ncook,,ill\ncook,30,ill\n", ",cook,ill\n30,cook,ill\n"]
)
def test_with_a_schema_nothing_comes_from_the_values(text, table):
    examples = data.load(table(text), schema=SCHEMA).train
    assert examples.columns == ("age", "age=missing", "job=nurse", "job=cook")
    assert inputs(examples) == [[60, 1, 0, 1], [30, 0, 0, 1]]
    assert (examples.classes, examples.labels.tolist()) == (("well", "ill", "rare"), [1, 1])
    assert not examples.classes_are_inferred and not examples.encoding.is_inferred


def test_the_table_and_the_schema_need_the_same_columns(table):
    extra = table("id,age,job,outcome\nP1,3,cook,ill\n")
    with pytest.raises(DataError, match=r"\('id'\) is not in the schema.*drop="):
        data.load(extra, schema=SCHEMA)
    assert data.load(extra, schema=SCHEMA, drop=["id", "Job"]).train.shape == (2,)
    assert data.load(extra, schema=SCHEMA | {"fieldsMatch": "subset"}).train.shape == (4,)
    with pytest.raises(DataError, match=r"'id' is text .* drop="):
        data.load(extra, schema={"fields": [{"name": "id"}, *SCHEMA["fields"]]})
    for reader in data.load, read_table:
        with pytest.raises(DataError, match="no column 'job', which the schema has"):
            reader(table("age,outcome\n3,ill\n"), schema=SCHEMA)


def test_new_rows_keep_to_the_schema_that_was_trained_with(table):
    encoding = data.load(table("age,job,outcome\n3,cook,ill\n"), schema=SCHEMA).train.encoding
    options = {"labelled": False, "encoded_as": encoding}
    assert inputs(data.load(table("job,age\nnurse,\n"), **options).train) == [[60, 1, 1, 0]]
    with pytest.raises(DataError, match="'pilot' is not one of the schema's categories"):
        data.load(table("job,age\npilot,3\n"), **options)


def test_a_draft_fits_its_table_and_shows_no_ones_values(tmp_path, capsys):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "patient_id": 700 + np.arange(60) // 2,
            "surname": [f"Secret{n // 2 * 3 + n % 2}" for n in range(60)],
            "person": [f"P{n // 6:03}" for n in range(60)],
            "income": random.uniform(18_250, 93_417, 60).round(2),
            "age": [20, 90, *random.integers(21, 90, 58)],
            "change": random.uniform(-0.031, 0.024, 60),
            "born": pd.date_range("1950-01-01", periods=60, freq="97D").strftime("%d/%m/%Y"),
            "ward": ["A", "B", None] * 19 + ["A", "B", "rare"],
            "label": [0, 1, 2] * 20,
        }
    )
    frame.to_csv(path := tmp_path / "t.csv", index=False, na_rep="NA")
    assert not main(["schema", str(path)])
    out, err = capsys.readouterr()
    schema = data.Schema.of(json.loads(out))
    ranges = {f.name: (f.shown(f.minimum), f.shown(f.maximum)) for f in schema.fields[3:7]}
    assert ranges == {
        "income": ("10000", "100000"),
        "age": ("10", "100"),
        "change": ("-0.04", "0.03"),
        "born": ("1945-01-01", "1970-01-01"),
    }
    assert [field.kind for field in schema.fields[:3]] == ["text"] * 3
    assert (schema["ward"].levels, schema["label"].levels) == (("A", "B", "rare"), ("0", "1", "2"))
    assert "Secret" not in out and "fewer than 5 rows of 'rare'" in err
    assert len(read_table(path, schema=schema)) == 60


def test_a_column_that_cannot_be_read_is_drafted_with_a_note(table, capsys):
    assert not main(["schema", str(table("seen,children\n01/02/2024,1\n03/02/2024,3+\n"))])
    out, err = capsys.readouterr()
    assert [field["type"] for field in json.loads(out)["fields"]] == ["date", "number"]
    assert "day or the month first" in err and "'3+' is not a number" in err
