"""The commands on tables in raw units, with categories, gaps and dates."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_wine
from sklearn.metrics import roc_auc_score

import hushtorch as sy
from hushtorch import zoo
from hushtorch.cli.main import main

ROWS = 120
TRAIN = "train --model mlp --dataset people.csv --drop id --epochs 6 --batch-size 24 --lr 0.05"
CLASSIFY, REGRESS = f"{TRAIN} --drop cost", f"{TRAIN} --drop outcome --task regression"


@pytest.fixture(autouse=True)
def people(models):
    draw = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "id": [f"P{number}" for number in range(ROWS)],
            "income": draw.normal(6e5, 2e5, ROWS).round(),
            "job": draw.choice(["cook", "nurse", "clerk"], ROWS),
            "seen": pd.Timestamp("2024-01-01") + pd.to_timedelta(draw.integers(0, 60, ROWS), "D"),
            "stamp": 1_700_000_000 + draw.integers(0, 100, ROWS) + 0.5,
        }
    )
    signal = (frame["income"] - 6e5) / 2e5 + (frame["job"] == "cook") + (frame["stamp"] % 1000) / 50
    frame["cost"] = 2e6 + 1e4 * signal
    frame["outcome"] = np.where(signal + draw.normal(0, 0.5, ROWS) > 2.2, "ill", "well")
    frame.loc[[3, 50, 77], "income"] = np.nan
    frame.to_csv("people.csv", index=False)
    return frame


def predictions():
    return pd.read_csv("out.csv")


def in_plain_torch(frame, outputs):
    """The saved model in float64, on raw units."""
    weights = zoo.read_weights("m.pt")
    weights.load_into(model := zoo.mlp(outputs, len(weights.columns)))
    rows = sy.data.load(frame, encoded_as=weights.encoding, labelled=False).train
    return model.double()(rows.batch(torch.arange(len(rows)), torch.float64)[0]).detach()


def test_wine_is_learned_from_its_raw_units(hushtorch):
    load_wine(as_frame=True).frame.to_csv("wine.csv", index=False)
    ran = hushtorch("train --model mlp --dataset wine.csv --fp-only")
    assert ran.json["accuracy"] > 0.93 and ran.json["auc"] > 0.99
    assert "target; to choose another, pass --label" in ran.out
    raw = hushtorch("train --model mlp --dataset wine.csv --public --no-standardise --lr 0.001")
    assert raw.json["accuracy"] < 0.7


def test_infer_takes_raw_rows_in_another_format_and_order(hushtorch, people):
    ran = hushtorch(f"{CLASSIFY} --public --save m.pt --predictions out.csv")
    assert "'stamp' varies so little" in ran.err and ran.json["label"] == "outcome"
    tested = predictions()
    new = people.iloc[tested["item"] - 1, ::-1]
    new.to_excel("new.xlsx", sheet_name="later", index=False)
    line = "infer --model mlp --load m.pt --virtual --predictions out.csv"
    again = hushtorch(f"{line} --dataset new.xlsx --sheet later")
    assert predictions()["prediction"].tolist() == tested["prediction"].tolist()
    assert again.json["accuracy"] == ran.json["accuracy"] > 0.7
    assert again.json["auc"] == pytest.approx(ran.json["auc"], abs=1e-5)

    new.drop(columns=["outcome", "cost"]).to_parquet("bare.parquet", index=False)
    assert "no labels" in hushtorch(f"{line} --dataset bare.parquet").err
    assert predictions()["prediction"].tolist() == tested["prediction"].tolist()


def test_a_saved_model_takes_raw_units_with_the_training_mean_in_a_gap(hushtorch, people):
    ran = hushtorch(f"{CLASSIFY} --drop stamp --public --save m.pt --predictions out.csv")
    test = people.iloc[predictions()["item"] - 1]
    assert zoo.read_weights("m.pt").encoding.fills[0] == pytest.approx(
        people.drop(test.index)["income"].mean()
    )
    chances = in_plain_torch(test, 2).softmax(1)[:, 1]
    assert ran.json["auc"] == pytest.approx(roc_auc_score(test["outcome"] == "well", chances))


def test_a_regression_reports_and_predicts_in_raw_units(hushtorch, people):
    ran = hushtorch(f"{REGRESS} --fp-only --save m.pt --predictions out.csv")
    tested = predictions()
    assert tested["label"].tolist() == pytest.approx(people["cost"][tested["item"] - 1].tolist())
    error = ((tested["prediction"] - tested["label"]) ** 2).mean() ** 0.5
    assert ran.json["rmse"] == pytest.approx(error, rel=1e-3) and error < people["cost"].std() / 2
    people.drop(columns="cost").iloc[tested["item"] - 1].to_csv("new.csv.gz", index=False)
    hushtorch("infer --model mlp --load m.pt --dataset new.csv.gz --virtual --predictions out.csv")
    assert predictions()["prediction"].tolist() == pytest.approx(
        tested["prediction"].tolist(), abs=1
    )


def test_a_classifier_is_fine_tuned_for_a_label_in_raw_units(hushtorch, people):
    hushtorch(f"{CLASSIFY} --public --save m.pt")
    line = f"{REGRESS} --public --load m.pt"
    assert hushtorch(f"{line} --label cost --save m.pt").json["rmse"] < people["cost"].std() / 2
    assert zoo.read_weights("m.pt").encoding.label == "cost"
    assert "is an input of m.pt" in hushtorch(f"{line} --label income", status=1).err


def test_class_weights_are_those_of_torch(hushtorch, table):
    table.write("few.csv", rows=[*range(0, 50, 3), 1, 4, 7, 2])
    rows = [*range(0, 50, 3), 1, 4, 7, 2]
    x, y = table.inputs[rows], table.labels[rows]
    line = "train --dataset few.csv --epochs 1 --test-fraction 0 --no-standardise --virtual"
    for flag, weight in [("balanced", 1 / y.bincount()), ("1,2,5", torch.tensor([1.0, 2, 5]))]:
        ran = hushtorch(f"{line} --model mlp --class-weight {flag}")
        torch.manual_seed(0)
        expected = torch.nn.functional.cross_entropy(zoo.mlp(3, 4)(x), y, weight).item()
        assert ran.json["loss_by_epoch"] == pytest.approx([expected], abs=1e-4)


def test_columns_are_chosen_and_text_is_decoded_as_told(hushtorch, people):
    people.rename(columns={"job": "zaměstnání"}).to_csv("cz.csv", index=False, encoding="cp1250")
    flags = "--dataset cz.csv --encoding cp1250 --columns zaměstnání,seen --label outcome"
    hushtorch(f"train --model mlp {flags} --public --epochs 1 --save m.pt")
    assert zoo.read_weights("m.pt").encoding.columns == ("zaměstnání", "seen")


def test_a_model_that_cannot_hold_the_scaling_is_saved_for_raw_columns(hushtorch):
    Path("bare.py").write_text("import torch\ndef make(): return torch.nn.Linear(4, 3, False)")
    ran = hushtorch("train --model bare.py:make --public --epochs 1 --save m.pt")
    assert "not standardised" in ran.err and not zoo.read_weights("m.pt").scaling


def test_weights_that_were_changed_after_saving_are_used_as_they_are(hushtorch):
    hushtorch("train --model mlp --public --epochs 1 --save m.pt")
    state = torch.load("m.pt")
    state["1.bias"].fill_(-100)  # No hidden unit fires, so all the rows get one class.
    torch.save(state, "m.pt")
    hushtorch("infer --model mlp --load m.pt --public --predictions out.csv")
    assert predictions()["prediction"].nunique() == 1


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"{REGRESS} --class-weight balanced", "--class-weight is for classes"),
        (f"{REGRESS} --loss cross-entropy", "cross-entropy is for classes"),
        (f"{CLASSIFY} --class-weight 1,2,3", "a weight for each of 'ill', 'well'"),
        (f"{CLASSIFY} --class-weight heavy", "balanced, or numbers above 0"),
        (f"{CLASSIFY} --auc --test-fraction 0", "--auc needs a test set"),
        (f"{CLASSIFY} --join shop", "--join needs --hosted"),
        ("train --model nets:mlp --label a --task regression --drop species", "cannot take"),
    ],
)
def test_what_cannot_work_is_refused(hushtorch, line, cause):
    assert cause in hushtorch(f"{line} --public", status=1).err


@pytest.mark.parametrize(
    ("flags", "outputs"),
    [("--label outcome --class-weight balanced", 2), ("--label level --task regression", 1)],
)
def test_weights_from_federate_take_raw_rows_too(hushtorch, capsys, people, flags, outputs):
    people["dose"], people["level"] = people["income"] / 1e6, people["cost"] / 1e6
    Path("sites").mkdir()
    for number in range(3):
        people[number::3].to_parquet(f"sites/{number}.parquet", index=False)
    line = f"federate --data sites --model mlp --columns job,dose --rounds 2 --save m.pt {flags}"
    assert main(line.split()) == 0
    assert flags.split()[1] in capsys.readouterr().out
    people.to_csv("new.csv", index=False)
    hushtorch("infer --model mlp --load m.pt --dataset new.csv --public --predictions out.csv")
    expected = in_plain_torch(people, outputs)
    wanted = (
        expected[:, 0].tolist()
        if outputs == 1
        else [["ill", "well"][i] for i in expected.argmax(1)]
    )
    assert predictions()["prediction"].tolist() == pytest.approx(wanted, abs=1e-5)
    assert json.loads(Path("results.json").read_text())["label"] == flags.split()[1]


def test_a_private_federated_run_saves_no_column_means():
    line = "federate --data flowers.csv --clients 5 --model mlp --rounds 1 --save m.pt"
    assert main(f"{line} --dp --classes aster,iris,rose".split()) == 0
    assert zoo.read_weights("m.pt").encoding is None
