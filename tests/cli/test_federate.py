import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from hushtorch import federated as fl
from hushtorch import zoo
from hushtorch.cli.federate import specs

SMALL = "--data synthetic --clients 4 --batch-size 0"


def stat(path="metrics/metrics_stat.csv"):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def weights(path):
    return dict(zoo.read_weights(path).tensors)


def write_leaf(folder, x, y):
    Path(folder).mkdir(parents=True)
    samples = {user: {"x": x, "y": y} for user in "ab"}
    content = {"users": [*samples], "num_samples": [len(y)] * 2, "user_data": samples}
    Path(folder, "all.json").write_text(json.dumps(content))


def test_it_gives_what_simulate_gives(federate):
    flags = "--algorithm fedprox:mu=1+rfa --num_epochs 2 -lr 0.1 --lr-decay 0.5 --seed 3"
    ran = federate(f"{SMALL} {flags} --clients-per-round 3 --save w.pt --plot p.png")
    torch.manual_seed(3)
    result = fl.simulate(
        *(zoo.logistic_regression(), fl.synthetic(clients=4, seed=3), fl.FedProx(mu=1) + fl.RFA()),
        rounds=2,
        clients_per_round=3,
        epochs=2,
        batch_size=None,
        seed=3,
        lr=lambda number: 0.2 / 2**number,
    )
    torch.testing.assert_close(weights("w.pt"), dict(result.model.state_dict()))
    scores = result.scores["test"]
    line = ran.out.split("Round 2")[1].split("test")[1]
    assert all(f"{v:.2%}" in line for v in [scores.accuracy, *scores.accuracy_percentiles.values()])
    assert len(stat()) == 3 * 2 * 4 and len(stat("metrics/metrics_sys.csv")) == 2 * 3
    assert Path("p.png").exists() and ran.err == ""


def test_leafs_own_command_line(federate):
    for name in ("train", "test", "val"):
        write_leaf(f"data/synthetic/data/{name}", [[0, 1], [1, 0]], [0.0, 1.0])
    flags = "--eval-every 2 --minibatch 0.5 --metrics-name run --metrics-dir a/b --use-val-set"
    ran = federate(f"-dataset synthetic -model log_reg -lr 0.1 -t small {flags}")
    assert "2 rounds of 2 clients" in ran.out
    rows = {(row["round_number"], row["set"]) for row in stat("a/b/run_stat.csv")}
    assert rows == {(number, name) for number in "02" for name in ("train", "val")}


def test_a_missing_train_folder_is_one_line_and_can_be_split(federate):
    write_leaf("set/test", [[0, 1], [1, 0]], [0.0, 1.0])
    (warning,) = federate("--data set").err.splitlines()
    assert "no train folder" in warning and "--split" in warning
    assert federate("--data set --split").err == ""
    assert {row["set"] for row in stat()} == {"train", "test"}


@pytest.mark.parametrize(
    ("x", "y", "flag", "model"),
    [
        (["1", "Mon", "-", "a", "so good"], 1, "", "sent140.stacked_lstm"),
        (["1", "Mon", "-", "a", "so good"], 1, "-model bag_log_reg", "sent140.bag_log_reg"),
        ([["a", "b"]], {"target_tokens": [["b", "c"]], "count_tokens": [[1, 1]]}, "", "reddit"),
        ([0.5] * 784, 3, "--model network1", "network1"),
    ],
)
def test_the_model_follows_the_set(federate, x, y, flag, model):
    write_leaf("set/train", [x] * 2, [y] * 2)
    assert f"Model       {model}" in federate(f"--data set --split 0.5 --rounds 1 {flag}").out
    if model == "reddit":
        assert max(float(row["accuracy"]) for row in stat()) <= 0.5


def test_a_play(federate):
    Path("plays").mkdir()
    Path("plays/all.txt").write_text(
        "".join(f"{name}:\n{'to be or not ' * 20}\n\n" for name in "AB")
    )
    assert "shakespeare" in federate("--data plays --stride 81 --rounds 1 --no-batching").out
    assert {row["client_id"] for row in stat()} == {"A", "B"}


def test_a_folder_of_tables_learns_and_keeps_its_names(federate, table):
    Path("sites").mkdir()
    table.write("sites/=north.csv", range(25))
    table.write("sites/south.csv", range(25, 50), columns="dcba")
    federate("--data sites --model nets:mlp --optimizer adam --lr 0.05 --epochs 5 --save w.pt")
    last = {row["client_id"]: float(row["accuracy"]) for row in stat() if row["set"] == "train"}
    assert last.keys() == {"'=north", "south"} and min(last.values()) > 0.8
    saved = zoo.read_weights("w.pt")
    assert (saved.classes, saved.columns) == (tuple(table.classes), tuple("abcd"))
    refusal = federate("--data sites --model nets:mlp --load w.pt --classes rose,iris,aster", 1)
    assert "was trained with the classes" in refusal.err


def test_data_sets_are_partitioned(federate):
    ran = federate("--data flowers.csv --partition dirichlet --clients 5 --hold-out 0.2")
    assert "held_out: 1 client" in ran.out and "a tenth is set aside" in ran.err
    np.savez("images.npz", x=np.zeros((8, 6, 6), np.uint8), y=np.arange(8) % 2)
    assert "74 parameters" in federate("--data images.npz --partition shards --clients 2").out
    Path("all.csv").write_text("site,a,label\nleeds,1,0\nyork,2,1\nleeds,3,1\n")
    federate("--data all.csv --partition column --column site --split 0")
    assert {(row["client_id"], row["num_samples"]) for row in stat()} == {
        *(("leeds", "2"), ("york", "1"))
    }


def test_a_resumed_run_ends_as_an_unbroken_one(federate):
    flags = f"{SMALL} --algorithm scaffold --lr-decay 0.9 --dropouts 0.2 --eval-every 1"
    federate(f"{flags} --rounds 3 --save whole.pt --metrics-name whole")
    federate(f"{flags} --checkpoint run.ckpt")
    federate(f"{flags} --checkpoint run.ckpt --resume --rounds 3 --save resumed.pt")
    torch.testing.assert_close(weights("resumed.pt"), weights("whole.pt"), rtol=0, atol=0)
    assert stat() == stat("metrics/whole_stat.csv")


@pytest.mark.parametrize("flags", ["--secure --quorum 3", "--dp --clip 0.5 --bounds loss=5"])
def test_private_runs_report_no_client(federate, flags):
    ran = federate(f"{SMALL} {flags}")
    assert {row["client_id"] for row in stat()} == {""} and "percentiles" not in ran.out
    assert ("epsilon" in ran.out) == ("--dp" in flags)


def test_only_the_first_process_prints_and_writes(federate, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    ran = federate("--data flowers.csv --clients 2 --save w.pt --plot p.png")
    assert (ran.out, ran.err) == ("", "")
    assert not any(Path(name).exists() for name in ("w.pt", "p.png", "metrics"))


def test_algorithms_and_optimizers_are_spelled_with_their_settings():
    Path("mine.py").write_text("from hushtorch.federated import FedProx as Mine")
    assert specs.algorithm("FedProx:mu=1e+2") == specs.algorithm("mine.py:Mine:mu=100")
    assert specs.algorithm("trimmed-mean") == fl.TrimmedMean()
    make = specs.optimizer("adam:betas=(0.5,0.6),amsgrad=true")
    defaults = make([torch.zeros(1)], lr=1).defaults
    assert (defaults["betas"], defaults["amsgrad"]) == ((0.5, 0.6), True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--data"),
        ("-dataset femnist", "no femnist"),
        ("--data absent", "no file, folder or data set"),
        (f"{SMALL} --algorithm fedporx", "Did you mean fedprox"),
        (f"{SMALL} --algorithm fedprox:nu=1", "It has mu"),
        (f"{SMALL} --algorithm fedprox:mu", "name=value"),
        (f"{SMALL} --algorithm fedprox:mu=big", "must be a number"),
        (f"{SMALL} --algorithm nets:number", "not an algorithm"),
        (f"{SMALL} --algorithm median --secure", "only a sum"),
        (f"{SMALL} --optimizer sgd:momentum=-1", "optimizer"),
        (f"{SMALL} --model cnn", "choose from log_reg"),
        (f"{SMALL} --model nets:mlp", "cannot take inputs of 60"),
        (f"{SMALL} --loss nets:number", "the loss cannot"),
        (f"{SMALL} --partition shards", "does not apply"),
        (f"{SMALL} --resume", "needs --checkpoint"),
        (f"{SMALL} --clip 1", "needs --dp"),
        (f"{SMALL} --minibatch 0.5 --num-epochs 2", "does not go with"),
        (f"{SMALL} --use-val-set", "has none"),
        (f"{SMALL} --lr nan", "--lr"),
        (f"{SMALL} --stragglers 90", "stragglers"),
        (f"{SMALL} --save absent/w.pt", "cannot write"),
        (f"{SMALL} --metrics-dir flowers.csv/metrics", "cannot write"),
        (f"{SMALL} --save w.pt --checkpoint w.pt", "overwrite"),
        ("--data flowers.csv --alpha 1", "--partition dirichlet"),
        ("--data flowers.csv --clients 2 --split 0 --classes a,b,c,aster,iris,rose "
         "--model nets:five", "has the label 5"),
    ],
)  # fmt: skip
def test_mistakes_are_one_line_before_any_training(federate, flags, message):
    ran = federate(flags, status=1)
    assert message in ran.err and len(ran.err.splitlines()) == 1
    assert "Round" not in ran.out and not Path("metrics").exists()
