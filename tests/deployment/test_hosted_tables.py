"""What an owner hosts follows from its schema and its config, and never from its values."""

import json

import msgspec
import numpy as np
import pandas as pd
import pytest
import torch
from parties import toml

from hushtorch.cli.main import main
from hushtorch.deployment import keys
from hushtorch.deployment.config_files import read_setup
from hushtorch.deployment.hosting import HostedData
from hushtorch.errors import ConfigError, WorkerError

SCHEMA = {
    "fields": [
        {"name": "id", "type": "string"},
        {"name": "income", "type": "integer", "constraints": {"minimum": 0}},
        {"name": "job", "type": "string", "categories": ["cook", "nurse"]},
        {"name": "outcome", "type": "string", "categories": ["well", "ill"]},
    ]
}
FULL = "id,income,job,outcome\nA1,16777217,cook,ill\nA2,20,nurse,well\n"
GAPS = "id,income,job,outcome\nA1,,cook,\nA2,20,,ill\n"
NUMBERS = "id,income,days\nA1,16777217,1.5\nA2,20,3\n"
TYPED = {"schema": "schema.json", "key": "id", "label": "outcome"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("owner")
    for name in ("north", "analyst"):
        keys.make_keys(name, made)
    (made / "schema.json").write_text(json.dumps(SCHEMA))
    return made


@pytest.fixture
def host(folder):
    def hosted(rows, **options):
        (folder / "rows.csv").write_text(rows)
        data = {"patients": {"path": "rows.csv", **options}}
        config = {"name": "north", "coordinators": {"analyst": {}}, "data": data}
        (folder / "worker.toml").write_text(toml(config))
        config = read_setup(folder / "worker.toml").config.data["patients"]
        return HostedData("north", "patients", config)

    return hosted


def tensor(hosted, tag):
    return next((each for each, about in hosted.tensors() if tag in about.tags), None)


def test_categories_and_gaps_change_no_listing_or_shape(host):
    def public(hosted):
        shapes = [(each.shape, each.dtype, about) for each, about in hosted.tensors()]
        return msgspec.msgpack.encode(hosted.listing()), shapes

    full = public(host(FULL, **TYPED))
    gaps = host(GAPS, **TYPED)
    assert public(gaps) == full
    listing = gaps.listing()
    assert listing.columns == ("income", "income=missing", "job=cook", "job=nurse", "job=missing")
    assert (listing.classes, listing.label, listing.key) == (("well", "ill"), "outcome", ("id",))
    assert tensor(gaps, "#inputs").tolist() == [[0, 1, 1, 0, 0], [20, 0, 0, 0, 1]]
    assert tensor(gaps, "#labels").tolist() == [-100, 1]
    x, y = gaps.samples("train")
    assert (x.dtype, x.tolist(), y.tolist()) == (torch.float32, [[20, 0, 0, 0, 1]], [1])


def test_a_key_is_in_the_table_and_in_no_tensor_and_no_label_is_assumed(host):
    hosted = host(NUMBERS, key="id")
    kinds = [(each.name, each.kind, each.is_required) for each in hosted.listing().schema.fields]
    assert kinds == [("id", "text", True), ("income", "number", True), ("days", "number", True)]
    assert hosted.table().frame["id"].tolist() == ["A1", "A2"]
    assert tensor(hosted, "#inputs").tolist() == [[2**24 + 1, 1.5], [20, 3]]
    assert tensor(hosted, "#labels") is None


def test_a_number_is_a_label_for_regression(host):
    hosted = host(NUMBERS, drop=["id"], label="days", task="regression")
    assert (hosted.listing().columns, hosted.listing().classes) == (("income",), ())
    assert tensor(hosted, "#labels").tolist() == [1.5, 3]


def test_a_plain_table_keeps_its_tensors_and_its_table_is_exact(host):
    hosted = host("income,y\n16777217,1\n20,0\n", classes=[0, 1], label="y")
    assert tensor(hosted, "#inputs").dtype == torch.float32
    assert hosted.listing().schema["y"].levels == ("0", "1")
    assert hosted.table().frame["income"].tolist() == [2**24 + 1, 20]


def test_columns_choose_and_order_the_features(host):
    hosted = host(FULL, **TYPED, columns=["job"])
    assert hosted.listing().schema.names == ("job", "id", "outcome")
    assert tensor(hosted, "#inputs").tolist() == [[1, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (FULL.replace("cook", "spy"), TYPED, "'job'"),
        (FULL.replace("20", "-20"), TYPED, "'income'"),
        (FULL.replace("A2", "A1"), TYPED, "has the same 'id'"),
        (FULL.replace("A2", ""), TYPED, "it is empty"),
        (NUMBERS.replace("A2", ""), {"key": "id"}, "it is empty"),
        ("NA,refused,140\n1,2,3\n", {"label": 3, "task": "regression"}, "must name a column"),
        (FULL, {"key": "id"}, "hushtorch schema rows.csv"),
        (FULL, {"drop": ["id"], "classes": ["ill", "well"]}, "hushtorch schema rows.csv"),
        (NUMBERS.replace("20", ""), {"key": "id"}, "hushtorch schema rows.csv"),
        (FULL, TYPED | {"label": "result"}, "'result'"),
        (FULL, TYPED | {"label": "id"}, "is a key"),
        (FULL, TYPED | {"label": "income"}, 'task = "regression"'),
        (FULL, TYPED | {"task": "regression"}, "not a number"),
        (FULL, TYPED | {"classes": ["ill", "sick"]}, "only the config has"),
    ],
)
def test_only_the_owner_hears_what_is_wrong_with_its_table(host, caplog, rows, options, cause):
    with pytest.raises(WorkerError) as raised:
        host(rows, **options).check()
    assert str(raised.value) == "worker 'north' cannot read its data 'patients'. Its log says why."
    assert cause in caplog.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"key": ["id", "id"]}, "each column once"),
        ({"key": "id", "classes": [0, 1]}, "name the column to predict"),
        ({"key": "id", "label": "days"}, "list every label"),
        ({"task": "regression"}, "name the column to predict"),
        ({"schema": "lost.json"}, "schema: cannot read"),
    ],
)
def test_a_config_that_cannot_work_is_refused(host, options, cause):
    with pytest.raises(ConfigError, match=cause):
        host(NUMBERS, **options)


def test_check_names_the_label(host, folder, capsys, monkeypatch):
    monkeypatch.setattr("hushtorch.cli.worker.log_to_stderr", lambda: None)
    host(FULL, **TYPED)
    assert main(["worker", "--config", str(folder / "worker.toml"), "--check"]) == 0
    assert "the label is 'outcome', of 'well', 'ill'; the key is 'id'" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["integer", "number", "string"])
@pytest.mark.parametrize(
    ("name", "ids"),
    [
        ("ids.csv", ["7", "1.23457E+11"]),
        ("ids.xlsx", [7, 1234567890123450]),
        ("ids.parquet", np.float32([7, 2**24 + 1])),
    ],
)
def test_a_key_that_may_have_been_rounded_is_refused(host, folder, caplog, kind, name, ids):
    frame = pd.DataFrame({"id": ids, "x": [1, 2]})
    save = {"csv": frame.to_csv, "xlsx": frame.to_excel, "parquet": frame.to_parquet}
    save[name.removeprefix("ids.")](folder / name, index=False)
    fields = [{"name": "id", "type": kind}, {"name": "x", "type": "number"}]
    (folder / "ids.json").write_text(json.dumps({"fields": fields}))
    with pytest.raises(WorkerError):
        host("", path=name, schema="ids.json", key="id").check()
    assert "may have lost digits" in caplog.text
