"""`hushtorch train` and `infer` on two hospitals' raw tables, which only their workers read."""

import csv
import functools
import hashlib
import itertools
import json
import re
import shlex
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from parties import Parties
from torch import nn

import hushtorch as sy
from hushtorch import zoo
from hushtorch.cli.main import main
from hushtorch.training.loop import Loop

COLUMNS, CLASSES = ["age", "income", "marker"], ["ill", "well"]
ROLES = {"holders": ["north", "south"], "dealer": "notary"}
TRAIN = "train --hosted patients --epochs 2 --batch-size 20 --lr 0.1"
_generator = torch.Generator().manual_seed(1)
_SCORES = torch.randn(80, 3, generator=_generator)
RAW = _SCORES * torch.tensor([15, 3e4, 0.1]) + torch.tensor([55, 9e4, 0.4])
LABELS = (_SCORES @ torch.tensor([1.0, -1, 1]) > 0).long()
ROWS = {"north": range(30), "south": range(30, 60), "north-test": range(60, 70)}
ROWS["south-test"] = range(70, 80)


def write(path, rows, columns=COLUMNS, classes=CLASSES, values=RAW):
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*columns, "outcome"])
        for row in rows:
            cells = [
                values[row, COLUMNS.index(name.replace("years", "age"))].item() for name in columns
            ]
            writer.writerow([*cells, classes[LABELS[row]]])
    return path


@pytest.fixture(scope="module")
def parties(tmp_path_factory):
    root = tmp_path_factory.mktemp("hospitals")

    def hosted(name, rows, columns=COLUMNS, spelling=CLASSES, **more):
        path = write(root / f"{name}.csv", ROWS[rows], columns, spelling)
        return {"path": path, "label": "outcome", "classes": spelling, **ROLES, **more}

    def patients(owner, columns, classes):
        test = write(root / f"{owner}-test.csv", ROWS[f"{owner}-test"], columns)
        return hosted(owner, owner, columns, test=test, classes=classes)

    torch.manual_seed(3)
    zoo.save_weights(zoo.mlp(2, 3), root / "model.pt")
    north = {"patients": patients("north", COLUMNS, CLASSES)}
    north |= dict.fromkeys(["renamed", "respelt", "unsplit"], hosted("north", "north"))
    north["model"] = {"kind": "weights", "path": root / "model.pt", **ROLES}
    south = {
        "patients": patients("south", COLUMNS[::-1], CLASSES[::-1]),
        "renamed": hosted("renamed", "south", ["years", "income", "marker"]),
        "respelt": hosted("respelt", "south", COLUMNS, ["sick", "well"]),
        "unsplit": hosted("unsplit", "south"),
    }
    workers = {"north": {"data": north}, "south": {"data": south}, "notary": {}}
    with Parties(root, workers, **ROLES) as running:
        yield running


@pytest.fixture
def hushtorch(parties, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0, approves=True):
        command, *flags = shlex.split(line)
        usual = ["--model", "mlp", "--cluster", str(parties.cluster_file()), "--json", "out.json"]
        with parties.answering("north", "south", approves=approves) as asked:
            code = main([command, *usual, *flags])
        out, err = capsys.readouterr()
        assert code == status, err
        results = None if status else json.loads(Path("out.json").read_text())
        return SimpleNamespace(out=out, err=err, json=results, asked=sorted(a for a, _ in asked))

    return run


@pytest.fixture(scope="module")
def oracle():
    """TRAIN in float64, on the pooled rows. It gives the losses, and the logits of all the rows."""
    deviation, mean = torch.std_mean(RAW[:60].double(), 0, correction=0)
    scores, order = (RAW - mean) / deviation, torch.Generator().manual_seed(0)
    torch.manual_seed(0)
    model, losses = zoo.mlp(2, 3).double(), [0, 0]
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    for epoch in range(2):
        for rows in torch.randperm(60, generator=order).split(20):
            loss = nn.functional.cross_entropy(model(scores[rows]), LABELS[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses[epoch] += loss.item() / 3
    return SimpleNamespace(losses=losses, logits=model(scores).detach())


def assert_as_in_the_clear(ran, oracle):
    assert ran.json["loss_by_epoch"] == pytest.approx(oracle.losses, abs=2e-4)
    assert ran.json["accuracy"] == (oracle.logits.argmax(1) == LABELS)[60:].sum().item() / 20
    weights = zoo.load_weights(model := zoo.mlp(2, 3), "risk.pt")
    assert (weights.columns, weights.classes) == (tuple(COLUMNS), tuple(CLASSES))
    torch.testing.assert_close(model(RAW).double(), oracle.logits, atol=1e-3, rtol=0)


def predictions():
    with Path("out.csv").open() as file:
        return [*csv.DictReader(file)]


def test_one_approval_each_gives_a_model_for_raw_columns(hushtorch, parties, oracle):
    ran = hushtorch(f"{TRAIN} --save risk.pt --predictions out.csv")
    assert ran.asked == ["north", "south"]
    assert_as_in_the_clear(ran, oracle)
    expected = [CLASSES[each] for each in oracle.logits[60:].argmax(1)]
    assert [row["prediction"] for row in predictions()] == expected
    assert predictions()[10] == {
        "item": "11",
        "source": "south, item 1",
        "prediction": expected[10],
    }
    assert not [*parties.root.glob("*/*-state/saves/analyst/unnamed-*")]

    line = "infer --hosted patients --load risk.pt"
    # At another precision the scaling stays folded into the weights.
    coarse = hushtorch(f"{line} --precision-bits 19").err
    for flags in ("", re.search(r"'income'.*(--precision-bits \d+)", coarse)[1]):
        ran = hushtorch(f"{line} {flags}")
        assert ran.asked == ["north", "south"] and "'income'" not in ran.err
        assert ran.json["accuracy"] == (oracle.logits.argmax(1) == LABELS)[60:].sum().item() / 20
        assert ran.json["auc"] is None  # It would change a plan that an owner may have approved.


def test_a_refusal_reveals_nothing_and_loses_nothing(hushtorch, parties, oracle):
    refused = hushtorch(f"{TRAIN} --save risk.pt", status=1, approves=False)
    printed = (refused.out + refused.err).replace("each epoch's loss [2]", "")  # What was asked.
    assert "loss" not in printed and not Path("risk.pt").exists()
    name = re.search(r"--checkpoint (\S+) --resume", refused.err)[1]
    with (
        sy.connect(parties.cluster_file()) as cluster,
        parties.answering(approves=False),
        pytest.raises(sy.PrivacyError),
    ):
        sy.load(name, workers=cluster.holders)["model"]["1.bias"].get()  # A load launders nothing.
    ran = hushtorch(f"{TRAIN} --save risk.pt --checkpoint {name} --resume")
    assert (ran.asked, ran.json["training"]) == (["north", "south"], None)
    assert_as_in_the_clear(ran, oracle)


def test_a_checkpoint_describes_hosted_data_as_version_1_does(hushtorch, parties):
    hushtorch("train --hosted patients --epochs 1 --checkpoint described")
    with sy.connect(parties.cluster_file()) as cluster:
        saved = sy.load("described", workers=cluster.holders)
    parts = [(tuple(CLASSES), tuple(COLUMNS)), ([*range(60)], None), ([*range(20)], None)]
    assert saved["data"] == hashlib.sha256("".join(map(repr, parts)).encode()).hexdigest()
    assert saved["position"].keys() == {"order", "losses", "rights", "batches", "loss"}


def test_a_run_goes_on_after_a_holder_is_killed(hushtorch, parties, oracle):
    batches, learn = itertools.count(1), Loop._learn

    def killing(*arguments):
        if next(batches) == 6:
            parties.kill("south")
        return learn(*arguments)

    line = f"{TRAIN} --save risk.pt --checkpoint study --checkpoint-every 2"
    with mock.patch.object(Loop, "_learn", killing):
        stopped = hushtorch(line, status=1)
    parties.start("south")
    assert "'south'" in stopped.err and stopped.asked == []
    ran = hushtorch(f"{line} --resume")
    assert (ran.asked, ran.json["training"]["batches"]) == (["north", "south"], 1)
    assert_as_in_the_clear(ran, oracle)


def test_rows_are_held_out_where_no_owner_has_a_test_file(hushtorch):
    ran = hushtorch("train --hosted unsplit --epochs 3 --batch-size 24 --lr 0.3 --preprocess")
    assert (ran.json["train_items"], ran.json["test_items"]) == (48, 12)
    assert ran.asked == ["north", "south"] and ran.json["accuracy"] >= 10 / 12


def test_a_divergence_that_nobody_could_see_writes_no_model(hushtorch):
    ran = hushtorch(f"{TRAIN} --no-standardise --save risk.pt", status=1)
    assert "stopped at the results: overflow" in ran.err and "Lower --lr" in ran.err
    assert ran.asked == ["north", "south"] and not Path("risk.pt").exists()


def test_the_scripts_own_data_needs_no_approval_and_hosted_weights_need_one(hushtorch, parties):
    write(Path("own.csv"), range(40), values=_SCORES)
    line = "train --dataset own.csv --epochs 2"
    ran = hushtorch(line)
    assert (ran.asked, ran.json["settings"]["mode"]) == ([], "cluster")
    assert main([*line.split(), "--model", "mlp", "--public", "--json", "clear.json"]) == 0
    clear = json.loads(Path("clear.json").read_text())
    assert ran.json["loss_by_epoch"] == pytest.approx(clear["loss_by_epoch"], abs=2e-4)

    weights = "--load hosted:north/model --classes ill,well"
    assert hushtorch(f"infer --dataset own.csv {weights} --predictions out.csv").asked == ["north"]
    zoo.load_weights(model := zoo.mlp(2, 3), parties.root / "model.pt")
    expected = [CLASSES[each] for each in model(_SCORES[:40]).argmax(1)]
    assert [row["prediction"] for row in predictions()] == expected and len({*expected}) == 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--hosted renamed", "only 'north' has 'age', and only 'south' has 'years'"),
        ("--hosted respelt", "only 'north' has 'ill', and only 'south' has 'sick'"),
        ("--hosted respelt --classes ill,well", "'south' has the classes sick"),
        ("--hosted nobody", "hosts data as 'nobody'"),
        ("--hosted patients --precision-bits 16", "--no-standardise"),
        (
            "--hosted patients --model bare.py:make --save risk.pt",
            "needs a bias. Change it",
        ),
        ("--hosted patients --holders 3", "names 2 holders"),
    ],
)
def test_what_cannot_work_is_refused_before_training(hushtorch, monkeypatch, flags, cause):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("bare.py").write_text("import torch\ndef make(): return torch.nn.Linear(3, 2, False)")
    ran = hushtorch(f"train {flags}", status=1)
    assert cause in ran.err and (ran.out, ran.asked) == ("", [])


def test_fit_pools_the_owners_rows_and_asks_only_at_the_reveal(parties, oracle):
    torch.manual_seed(0)
    model, sgd = zoo.mlp(2, 3), functools.partial(torch.optim.SGD, momentum=0.9)
    with sy.connect(parties.cluster_file()) as cluster:
        patients = sy.HostedDataset(cluster, "patients")
        assert (patients.columns, patients.classes) == (tuple(COLUMNS), tuple(CLASSES))
        with parties.answering("north", "south", approves=False) as asked:
            result = sy.fit(model, patients, epochs=2, batch_size=20, optimizer=sgd, lr=0.1)
            assert asked == [] and "secret" in repr(result)
            with pytest.raises(sy.PrivacyError):
                result.reveal()
        assert result.history == [(1, None, None, None, None), (2, None, None, None, None)]
        with parties.answering("north", "south") as asked:
            (trained,) = result.reveal(result.model)
        with pytest.raises(sy.DataError, match="scores for 3 classes, and the data has 2"):
            sy.fit(zoo.mlp(3, 3), patients)
    assert sorted(owner for owner, _ in asked) == ["north", "south"]
    assert [each.loss for each in result.history] == pytest.approx(oracle.losses, abs=2e-4)
    assert result.history[-1].accuracy == (oracle.logits.argmax(1) == LABELS)[60:].sum().item() / 20
    torch.testing.assert_close(trained(RAW).double(), oracle.logits, atol=1e-3, rtol=0)


def test_a_hosted_column_is_the_target_of_a_regression(parties):
    model, adam = nn.Linear(2, 1), torch.optim.Adam
    with sy.connect(parties.cluster_file()) as cluster:
        patients = sy.HostedDataset(cluster, "patients", label="income")
        assert (patients.columns, patients.shape) == (("age", "marker"), (2,))
        result = sy.fit(model, patients, epochs=2, batch_size=None, optimizer=adam, lr=0.1)
        with parties.answering("north", "south"):
            (incomes,) = result.reveal(sy.predict(result.model, patients))
        with pytest.raises(sy.DataError, match="no column 'outcome' among its features"):
            sy.HostedDataset(cluster, "patients", label="outcome")
    deviation, mean = torch.std_mean(RAW[:60].double(), 0, correction=0)
    scores, optimizer = (RAW - mean) / deviation, adam(model.double().parameters(), 0.1)
    for record in result.history:
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(model(scores[:60, ::2]), scores[:60, 1:2])).backward()
        optimizer.step()
        assert record.loss == pytest.approx(loss.item(), abs=2e-4)
    expected = model(scores[:, ::2])
    torch.testing.assert_close(
        (incomes.double() - mean[1]) / deviation[1], expected, atol=1e-3, rtol=0
    )
