import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from support import counting_reveals, values_in
from torch import nn

from hushtorch import zoo


def plain_training(model, table, loss_name, batch_size, epochs, folds=False, optimizer=None):
    """The mean loss of each epoch, in float64, in the order that seed 0 gives."""
    model.double()
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    generator, losses = torch.Generator().manual_seed(0), []
    for _ in range(epochs):
        order, total = torch.randperm(50, generator=generator), 0
        for rows in order.tensor_split(list(range(batch_size, 49 if folds else 50, batch_size))):
            logits, labels = model(table.inputs[rows].double()), table.labels[rows]
            if loss_name == "mse":
                loss = ((logits - torch.eye(3)[labels]) ** 2).sum() / len(rows)
            else:
                loss = nn.functional.cross_entropy(logits, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item() * len(rows)
        losses.append(total / 50)
    return losses


def assert_saved(model, atol=2e-4):
    saved = safetensors.torch.load_file("out.safetensors")
    torch.testing.assert_close(saved, model.state_dict(), rtol=0, atol=atol, check_dtype=False)


@pytest.mark.parametrize(
    ("mode", "loss"),
    [
        ("--public", "mse"),
        ("--fp_only", "cross-entropy"),
        ("--virtual", "cross-entropy"),
        ("--virtual --holders 3 --precision-bits 22", "mse"),
        ("--virtual --protocol fss", "mse"),
        ("--virtual --preprocess", "cross-entropy"),
        pytest.param("--websockets --protocol fss --preprocess", "mse", marks=pytest.mark.slow),
    ],
)
def test_every_mode_matches_a_plain_loop(hushtorch, models, table, mode, loss):
    model = models.mlp()
    torch.save(model.state_dict(), "start.pt")
    ran = hushtorch(
        f"train {mode} --loss {loss} --test-data flowers.csv --batch_size 16 --epochs 2 "
        "--log_interval 3 --load start.pt --save out.safetensors"
    )
    losses = plain_training(model, table, loss, batch_size=16, epochs=2)
    assert_saved(model)
    assert ran.json["loss_by_epoch"] == pytest.approx(losses, abs=2e-4)
    right = (model(table.inputs.double()).argmax(1) == table.labels).sum().item()
    assert ran.json["accuracy"] == right / 50
    assert (ran.json["training"]["items"], ran.json["training"]["batches"]) == (100, 8)


def test_another_optimizer_is_spelled_as_for_federate(hushtorch, models, table):
    model = models.mlp()
    torch.save(model.state_dict(), "start.pt")
    run = "train --virtual --test-fraction 0 --batch-size 25 --load start.pt --checkpoint run"
    spec = "adamw:weight_decay=0.5,betas=(0.8,0.9)"
    hushtorch(f"{run} --epochs 1 --optimizer {spec}")
    assert "--optimizer was" in hushtorch(f"{run} --resume --optimizer adamw", status=1).err
    ran = hushtorch(f"{run} --epochs 2 --resume --optimizer {spec} --save out.safetensors")
    adamw = torch.optim.AdamW(model.double().parameters(), 0.01, (0.8, 0.9), weight_decay=0.5)
    plain_training(model, table, "cross-entropy", batch_size=25, epochs=2, optimizer=adamw)
    assert_saved(model)
    assert (ran.json["settings"]["optimizer"], ran.json["settings"]["momentum"]) == (spec, None)


def test_batch_norm_gets_no_last_batch_of_one(hushtorch, models, table):
    model = models.normed(3)
    torch.save(model.state_dict(), "start.pt")
    ran = hushtorch(
        "train --virtual --model nets.py:normed --test-fraction 0 --batch-size 7 --epochs 1 "
        "--load start.pt --save out.safetensors"
    )
    plain_training(model, table, "cross-entropy", batch_size=7, epochs=1, folds=True)
    assert_saved(model)
    assert ran.json["training"]["batches"] == 7
    assert ran.json["accuracy"] is None


def test_only_what_is_shown_is_revealed(hushtorch, models):
    def revealed(flags):
        with counting_reveals() as frames:
            hushtorch(f"train --virtual --batch-size 8 --epochs 1 --log-interval 3 {flags}")
        return values_in(frames) // 2

    sums = 2 + 1 + 1  # Of five batches' losses, of two test batches' right answers, and the AUC.
    assert revealed("") == sums == revealed("--no-auc") + 1
    assert revealed("--save w.pt") == sums + sum(map(torch.numel, models.mlp().parameters()))


def test_a_seeded_fraction_is_held_out_and_stated(hushtorch):
    def run(seed):
        ran = hushtorch(f"train --public --epochs 2 --seed {seed} --predictions p.csv")
        return ran, [line.partition(",")[0] for line in Path("p.csv").read_text().splitlines()]

    (first, held_out), (again, same), (other, others) = map(run, (1, 1, 2))
    assert "10 of the 50 items are held out" in first.err
    assert (first.json["train_items"], first.json["test_items"]) == (40, 10)
    assert held_out == same != others
    assert first.json["loss_by_epoch"] == again.json["loss_by_epoch"] != other.json["loss_by_epoch"]


def test_online_and_offline_time_are_apart_only_if_they_were(hushtorch):
    live, ahead = (hushtorch(f"train --virtual --epochs 1 {flag}") for flag in ("", "--preprocess"))
    assert "includes the dealer" in live.out
    assert "online" not in live.out
    assert re.search(r"s an item online, and .*s offline", ahead.out)
    for part in ("training", "inference"):
        live_costs, costs = live.json[part], ahead.json[part]
        assert live_costs.keys() == costs.keys()
        assert live_costs["online_seconds_per_item"] is None
        assert costs["seconds_per_item"] == pytest.approx(
            costs["online_seconds_per_item"] + costs["offline_seconds_per_item"]
        )
        assert costs["rounds_per_batch"] == live_costs["rounds_per_batch"]
        assert costs["dealer_bytes_per_item"] == pytest.approx(
            live_costs["dealer_bytes_per_item"], rel=0.1
        )


@pytest.mark.parametrize(("model", "loss"), [("network1", "mse"), ("network2", "cross-entropy")])
def test_ariann_defaults_and_a_table_of_pixels(hushtorch, model, loss):
    rows = np.hstack([torch.rand(12, 784).numpy(), np.arange(12)[:, None] % 3])
    np.savetxt("pixels.csv", rows, delimiter=",", fmt="%.3f")
    ran = hushtorch(f"infer --train --public --model {model} --dataset pixels.csv --plot c.png")
    expected = {"batch_size": 128, "epochs": 15, "lr": 0.01, "momentum": 0.9, "loss": loss}
    assert expected.items() <= ran.json["settings"].items()
    assert len(ran.json["accuracy_by_epoch"]) == 15
    assert ran.json["classes"] == ["0", "1", "2"]
    assert Image.open("c.png").format == "PNG"


def test_ariann_flags_show_more(hushtorch):
    ran = hushtorch(
        "train --train --test --virtual --epochs 1 --verbose --comm_info --test_batch_size 4"
    )
    assert ran.json["inference"]["batches"] == 3
    assert "to and from this script" in ran.out
    assert re.search(r"1 \(ReLU\) .*\n", ran.err)


def test_pretrained_resnet18_is_tuned_to_other_classes(hushtorch):
    for name, colour in [("ants", "red"), ("bees", "yellow")]:
        Path("insects", name).mkdir(parents=True)
        for number in range(3):
            Image.new("RGB", (40 + number, 40), colour).save(f"insects/{name}/{number}.png")
    pretrained = zoo.resnet18().state_dict()
    safetensors.torch.save_file(pretrained, "imagenet.safetensors")
    ran = hushtorch(
        "train --public --model resnet18 --dataset insects --image-size 32 --epochs 1 --lr 1e-7 "
        "--load imagenet.safetensors --save tuned.pt"
    )
    assert "fc, starts afresh" in ran.err
    tuned = zoo.read_weights("tuned.pt")
    assert (tuned.classes, tuned.tensors["fc.bias"].shape) == (("ants", "bees"), (2,))
    name = "layer4.1.conv2.weight"
    torch.testing.assert_close(tuned.tensors[name], pretrained[name], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "mode", ["--public", "--fp-only", pytest.param("--websockets", marks=pytest.mark.slow)]
)
def test_a_run_that_diverges_stops_with_advice(hushtorch, mode):
    ran = hushtorch(f"train {mode} --loss mse --lr 50 --batch-size 4 --save w.pt", status=1)
    assert "stopped in epoch 1" in ran.err
    assert "Lower --lr" in ran.err
    assert not Path("w.pt").exists()
