"""Which spellings of a key are one person, and which keys are the owner's error."""

import pandas as pd
import pytest

from hushtorch.data.keys import as_key, keys_of
from hushtorch.data.schema import Schema
from hushtorch.data.table import read_table
from hushtorch.errors import DataError


def keys(kind, **columns):
    fields = Schema.of({"fields": [{"name": name, "type": kind} for name in columns]}).fields
    schema = Schema(tuple(map(as_key, fields)))
    return keys_of(read_table(pd.DataFrame(columns), schema=schema), [*columns])


@pytest.mark.parametrize(
    ("kind", "value", "text"),
    [
        ("integer", 123, "123"),
        ("integer", -5, "-5.0"),
        ("integer", 2**62 + 1, "4611686018427387905"),
        ("number", 123.0, "123"),
        ("string", "123.0", "123"),
        ("string", "123,0", "123"),
        ("string", " A-1\xa0\t", "A-1"),
        ("string", "Jose\u0301", "Jos\xe9"),
        ("date", "1931-02-28", "1931-02-28"),
        ("boolean", True, "true"),
    ],
)
def test_spellings_of_one_key(kind, value, text):
    assert keys(kind, id=[value]) == keys("string", id=[text])


def test_what_could_be_different_people_stays_apart():
    ids = ["7", "007", "+7", "7.00", "\uff17", "ab", "AB", "a b", "Jos\xe9", "Jose", "1e3", "1000"]
    assert len({*keys("string", id=ids)}) == len(ids)
    assert len({*keys("integer", id=[2**53, 2**53 + 1])}) == 2


def test_the_parts_of_a_key_do_not_run_together():
    assert len({*keys("string", a=["1", "12", "1,", "1"], b=["23", "3", "2", ",2"])}) == 4


@pytest.mark.parametrize(
    ("kind", "ids", "problem"),
    [
        ("string", ["a", None], "empty"),
        ("string", ["a", "  "], "empty"),
        ("integer", [1, None], "empty"),
        ("number", [1.0, 2.5], "lost digits"),
        ("number", [1.0, 1234567890123456.0], "lost digits"),
        ("string", ["a", "1234567890123456.0"], "lost digits"),
        ("string", ["a", "1.23457E+11"], "lost digits"),
    ],
)
def test_keys_that_name_nobody_for_sure(kind, ids, problem):
    with pytest.raises(DataError, match=f"2.*'id'.*{problem}"):
        keys(kind, id=ids)


def test_a_repeated_key_is_shown_by_its_rows_and_not_quoted():
    with pytest.raises(DataError, match=r"row 3 .* same 'id' as .* row 1 .* 1 more") as caught:
        keys("string", id=["Zed", "x", "Zed ", "x"])
    assert "Zed" not in str(caught.value)


def test_a_key_that_is_no_column():
    with pytest.raises(DataError, match="the key 'ID' is not one of the columns, 'id'"):
        keys_of(read_table(pd.DataFrame({"id": [1]})), ["ID"])


def test_a_key_whose_values_the_schema_lists():
    schema = {"fields": [{"name": "id", "type": "string", "categories": ["a", "b"]}]}
    with pytest.raises(DataError, match="a schema is public"):
        keys_of(read_table(pd.DataFrame({"id": ["a", "b"]}), schema=schema), ["id"])
