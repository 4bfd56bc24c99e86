"""Training on tables that owners host with a schema, pooled or joined."""

import json
import shlex
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from parties import Parties
from sklearn.metrics import roc_auc_score

import hushtorch as sy
from hushtorch import federated as fl
from hushtorch import zoo
from hushtorch.cli.main import main

pytestmark = pytest.mark.slow
ROLES = {"holders": ["north", "south"], "dealer": "notary"}
FIELDS = {
    "id": {"type": "string"},
    "income": {"type": "integer"},
    "job": {"type": "string", "categories": ["cook", "nurse"], "constraints": {"required": True}},
    "seen": {"type": "date", "constraints": {"required": True}},
    "cost": {"type": "number", "constraints": {"required": True}},
    "outcome": {"type": "string", "categories": ["ill", "well"]},
}
_draw = np.random.default_rng(0)
PEOPLE = pd.DataFrame(
    {
        "id": [f"P{number}" for number in range(60)],
        "income": pd.array(_draw.normal(6e5, 2e5, 60).round(), "Int64"),
        "job": _draw.choice(["cook", "nurse"], 60),
        "seen": pd.Timestamp("2024-01-01") + pd.to_timedelta(_draw.integers(0, 60, 60), "D"),
    }
)
PEOPLE["cost"] = 2e6 + PEOPLE["income"].astype(float) / 10 + 2e4 * (PEOPLE["job"] == "cook")
PEOPLE["outcome"] = np.where(PEOPLE["cost"] + _draw.normal(0, 1e4, 60) > 2.07e6, "ill", "well")
PEOPLE.loc[[2, 30, 55], "income"] = PEOPLE.loc[[4, 33, 50], "outcome"] = None
LOOP = "--epochs 3 --batch-size 64 --lr 0.2 --save m.pt"


@pytest.fixture(scope="module")
def parties(tmp_path_factory):
    root = tmp_path_factory.mktemp("owners")

    def hosted(name, frame, changes=None, **more):
        fields = [{"name": each, **FIELDS[each], **(changes or {}).get(each, {})} for each in frame]
        (root / f"{name}.json").write_text(json.dumps({"fields": fields}))
        frame.to_excel(root / f"{name}.xlsx", index=False)
        files = {"path": root / f"{name}.xlsx", "schema": root / f"{name}.json"}
        return {**files, "key": "id", "models": {"own": "mlp"}, **ROLES, **more}

    PEOPLE[48:].to_parquet(test := root / "test.parquet")
    mirrored = {"job": {"categories": ["nurse", "cook"]}}
    own = {"label": "outcome", "drop": ["cost"]}
    costs = {"label": "cost", "task": "regression", "columns": ["job"], "policy": "open"}
    zoo.save_weights(zoo.mlp(2, 2), root / "model.pt", columns=["job=clerk", "job=cook"])
    north = {
        "model": {"kind": "weights", "path": root / "model.pt", **ROLES},
        "patients": hosted("north", PEOPLE[:24], **own, test=test),
        "unlike": hosted("north", PEOPLE[:24], **own),
        "costs": hosted("north", PEOPLE[:24], **costs),
        "bank": hosted("bank", PEOPLE[["id", "income", "seen"]][:50]),
    }
    south = {
        "patients": hosted("south", PEOPLE.iloc[24:48, ::-1], mirrored, **own),
        "unlike": hosted(
            "unlike", PEOPLE[24:48], {"income": {"constraints": {"minimum": 0}}}, **own
        ),
        "costs": hosted("south", PEOPLE.iloc[24:48, ::-1], mirrored, **costs),
        "shop": hosted("shop", PEOPLE[["id", "job", "cost"]][:9:-1], label="cost"),
    }
    workers = {"north": {"data": north}, "south": {"data": south}, "notary": {}}
    with Parties(root, workers, **ROLES) as running:
        yield running


@pytest.fixture
def hushtorch(parties, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        command, *flags = shlex.split(line)
        flags += ["--cluster", str(parties.cluster_file())] * ("hosted" in line)
        flags += ["--json", "out.json"] * (command != "federate")
        with parties.answering("north", "south") as asked:
            code = main([command, "--model", "mlp", *flags])
        out, err = capsys.readouterr()
        assert code == status, err
        results = json.loads(Path("out.json").read_text()) if Path("out.json").exists() else None
        return SimpleNamespace(out=out, err=err, json=results, asked=sorted(a for a, _ in asked))

    return run


def predicted(hushtorch, frame):
    frame.to_csv("new.csv", index=False)
    hushtorch("infer --dataset new.csv --load m.pt --fp-only --predictions out.csv")
    return pd.read_csv("out.csv")["prediction"].tolist()


def test_pooled_rows_train_as_the_same_rows_do_in_the_clear(hushtorch, parties):
    ran = hushtorch(f"train --hosted patients --class-weight balanced {LOOP}")
    assert ran.asked == ["north", "south"] and ran.json["label"] == "outcome"
    found = predicted(hushtorch, PEOPLE.drop(columns="outcome").iloc[:, ::-1])
    assert hushtorch("infer --hosted patients --load m.pt").json["auc"] == pytest.approx(
        ran.json["auc"], abs=1e-4
    )

    PEOPLE[:48].dropna(subset="outcome").to_csv("train.csv", index=False)
    PEOPLE[48:].dropna(subset="outcome").to_csv("test.csv", index=False)
    files = f"--dataset train.csv --test-data test.csv --schema {parties.root / 'north.json'}"
    clear = hushtorch(f"train {files} --drop id,cost --public --class-weight balanced {LOOP}").json
    for key in ("loss_by_epoch", "accuracy_by_epoch", "auc"):
        assert ran.json[key] == pytest.approx(clear[key], abs=3e-4)
    assert found == predicted(hushtorch, PEOPLE.drop(columns="outcome"))


def test_a_join_trains_a_regression_whose_weights_take_raw_rows(hushtorch):
    ran = hushtorch(f"train --hosted bank --join shop --test-fraction 0 {LOOP}")
    assert (ran.asked, ran.json["train_items"]) == (["north", "south"], 40)
    found = predicted(hushtorch, PEOPLE.drop(columns="cost"))

    PEOPLE[10:50].to_csv("both.csv", index=False)
    flags = "--columns income,seen,job --label cost --task regression --test-fraction 0 --public"
    clear = hushtorch(f"train --dataset both.csv {flags} {LOOP}")
    assert ran.json["loss_by_epoch"] == pytest.approx(clear.json["loss_by_epoch"], abs=3e-4)
    assert found == pytest.approx(predicted(hushtorch, PEOPLE.drop(columns="cost")), abs=30)


def test_a_run_on_a_join_resumes_with_the_rows_that_it_held_out(hushtorch):
    line = "train --hosted bank --join shop --epochs 1 --checkpoint joined --predictions out.csv"
    hushtorch(line)
    first = pd.read_csv("out.csv")["prediction"].tolist()
    assert hushtorch(f"{line} --resume").json["training"] is None
    assert pd.read_csv("out.csv")["prediction"].tolist() == pytest.approx(first, abs=1)


def test_fit_reveals_its_auc_with_one_approval_each(parties):
    with sy.connect(parties.cluster_file()) as cluster:
        table, test = cluster.table("patients"), cluster.table("patients", split="test")
        options = {"epochs": 2, "lr": 0.5, "test": test}
        result = sy.fit(torch.nn.LazyLinear(2), table, label="outcome", **options)
        assert result.history[-1].auc is None
        with parties.answering("north", "south") as asked:
            (logits,) = result.reveal(sy.predict(result.model, test))
        pooled = sy.HostedDataset(cluster, "patients", classes=["well", "ill"])
        assert pooled.columns == result.model.encoding.names
        assert sy.fit(torch.nn.LazyLinear(1), pooled).model.classes == ("well", "ill")
    assert sorted(owner for owner, _ in asked) == ["north", "south"]
    known = PEOPLE["outcome"][48:].notna().tolist()
    expected = roc_auc_score(PEOPLE["outcome"][48:][known] == "well", logits.softmax(1)[known, 1])
    assert result.history[-1].auc == pytest.approx(expected, abs=1e-4)


def test_a_federated_regression_saves_the_owners_encoding(hushtorch):
    hushtorch("federate --hosted costs --rounds 1 --lr 1e-9 --save m.pt")
    weights = zoo.read_weights("m.pt")
    assert (weights.task, weights.encoding.names) == ("regression", ("job=cook", "job=nurse"))


def test_hosted_weights_refuse_other_categories(hushtorch):
    PEOPLE[["job", "outcome"]].dropna().to_csv("own.csv", index=False)
    ran = hushtorch(
        "infer --dataset own.csv --load hosted:north/model --classes ill,well", status=1
    )
    assert "takes the inputs 'job=clerk', 'job=cook'" in ran.err


def test_owners_whose_schemas_differ_are_refused_with_the_difference(hushtorch, parties):
    cause = "'income' has the minimum none at 'north' and 0 at 'south'"
    for command in ("train", "federate"):
        assert cause in hushtorch(f"{command} --hosted unlike", status=1).err
    with sy.connect(parties.cluster_file()) as cluster:
        with pytest.raises(sy.DataError, match=cause):
            sy.fit(zoo.mlp(2, 5), sy.HostedDataset(cluster, "unlike"))
        with pytest.raises(sy.DataError, match=cause):
            fl.train(zoo.mlp(2, 5), cluster, data="unlike", rounds=1)
