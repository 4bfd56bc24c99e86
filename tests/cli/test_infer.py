import csv
from pathlib import Path

import pytest
import safetensors.torch
import torch
from PIL import Image

import hushtorch as sy


def predictions():
    with Path("p.csv").open(newline="") as file:
        return [*csv.DictReader(file)]


@pytest.fixture
def expected(hushtorch, models, table):
    """Trains w.safetensors. Gives the class that plain torch then predicts for each row."""
    hushtorch("train --public --lr 0.05 --batch-size 10 --save w.safetensors")
    model = models.mlp()
    model.load_state_dict(safetensors.torch.load_file("w.safetensors"))
    torch.save(model.state_dict(), "nameless.pt")
    return [table.classes[number] for number in model(table.inputs).argmax(1)]


@pytest.mark.parametrize("flags", ["", "--protocol fss --preprocess"])
def test_predictions_are_plain_torchs(hushtorch, expected, flags):
    ran = hushtorch(
        f"infer --virtual {flags} --load w.safetensors --batch_size 16 --test "
        "--predictions p.csv --plot p.png"
    )
    rows = predictions()
    assert [row["prediction"] for row in rows] == expected
    assert (rows[0]["item"], rows[0]["source"]) == ("1", "flowers.csv, row 2")
    right = sum(row["prediction"] == row["label"] for row in rows)
    assert ran.json["accuracy"] == ran.json["clear_accuracy"] == right / 50
    assert ran.json["training"] is None
    assert Image.open("p.png").format == "PNG"


def test_the_costs_are_those_of_the_same_ops_by_hand(hushtorch, expected, models, table, share):
    costs = hushtorch("infer --virtual --load w.safetensors --batch-size 25").json["inference"]
    model, inputs, labels = map(share, [models.mlp(), table.inputs[:50], table.labels[:50]])
    with sy.traffic() as sent, torch.no_grad():
        batches = zip(inputs.split(25), labels.split(25), strict=True)
        sum(model(x).argmax(1).eq(y).sum() for x, y in batches).get()
    assert costs["rounds_per_batch"] == sent.rounds / 2
    assert costs["holder_bytes_per_item"] == pytest.approx(sent.bytes / 50, rel=0.02)
    assert costs["dealer_bytes_per_item"] == pytest.approx(sent.dealer_bytes / 50, rel=0.02)


def test_labels_and_columns_are_matched_by_name(hushtorch, expected, table):
    rows = [row for row in range(50) if table.labels[row] > 0]
    table.write("later.csv", rows, columns="dbac")
    ran = hushtorch("infer --fp-only --load w.safetensors --dataset later.csv --predictions p.csv")
    assert [row["prediction"] for row in predictions()] == [expected[row] for row in rows]
    assert ran.json["accuracy"] > 0.9


@pytest.mark.parametrize("flag", ["", "--unlabelled"])
def test_a_table_needs_no_labels(hushtorch, expected, table, flag):
    table.write("new.csv", columns="dcba", names=None)
    ran = hushtorch(
        f"infer --virtual --load w.safetensors --dataset new.csv --predictions p.csv {flag}"
    )
    assert [row["prediction"] for row in predictions()] == expected
    assert "label" not in predictions()[0]
    assert ran.json["accuracy"] is None


def test_a_sample_keeps_its_items_numbers(hushtorch, expected):
    hushtorch("infer --public --load w.safetensors --test-items 7 --predictions p.csv")
    rows = predictions()
    assert len(rows) == 7
    assert all(row["prediction"] == expected[int(row["item"]) - 1] for row in rows)


def test_weights_with_no_names_need_numbers_or_classes(hushtorch, expected, table):
    command = "infer --public --load nameless.pt"
    assert "--classes" in hushtorch(command, status=1).err
    assert hushtorch(f"{command} --classes aster,iris,rose").json["accuracy"] > 0.9
    table.write("numbers.csv", rows=range(1, 50, 3), names="012")
    assert hushtorch(f"{command} --dataset numbers.csv").json["accuracy"] > 0.9
    table.write("numbers.csv", names="123")
    assert "'3'" in hushtorch(f"{command} --dataset numbers.csv", status=1).err


@pytest.mark.parametrize(
    ("table_options", "flags", "cause"),
    [
        ({"names": ["aster", "iris", "tulip"]}, "", "'tulip'"),
        ({"columns": "abd"}, "", "column 'c'"),
        ({}, "--classes rose,iris,aster", "trained with it as output 2"),
    ],
)
def test_data_that_the_weights_do_not_know_is_refused(
    hushtorch, expected, table, table_options, flags, cause
):
    table.write("odd.csv", **table_options)
    ran = hushtorch(f"infer --public --load w.safetensors --dataset odd.csv {flags}", status=1)
    assert cause in ran.err


def test_training_on_some_of_the_classes_keeps_their_numbers(hushtorch, expected, table):
    table.write("later.csv", [row for row in range(50) if table.labels[row] > 0])
    ran = hushtorch("train --public --load w.safetensors --dataset later.csv --epochs 1")
    assert ran.json["classes"] == table.classes
    assert ran.json["accuracy"] > 0.8


def test_class_names_stay_text_in_a_spreadsheet(hushtorch, table):
    table.write("odd.csv", names=["=1+1", "@home", "-1"])
    hushtorch("train --public --dataset odd.csv --classes ' =1+1,@home,-1' --predictions p.csv")
    assert {row["label"] for row in predictions()} == {"'=1+1", "'@home", "-1"}


def test_weights_can_come_from_hugging_face(hushtorch, expected, monkeypatch):
    files = {("owner/net", "model.safetensors"): "w.safetensors"}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *place: files[place])
    assert hushtorch("infer --public --load hf:owner/net").json["accuracy"] > 0.9
    assert "cannot fetch" in hushtorch("infer --public --load hf:owner/other", status=1).err
