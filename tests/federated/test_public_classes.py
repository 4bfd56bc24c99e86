"""Under differential privacy, what is read from the samples is stated publicly, or warned of."""

import json
import warnings

import numpy as np
import pytest
from torch import nn

from hushtorch import data, zoo
from hushtorch import federated as fl
from hushtorch.cli.main import main
from hushtorch.errors import UsageError

TABLE = "ward,age,outcome\n" + "1,2,well\n2,4,ill\n" * 5
CLASSES = ["well", "ill", "rare"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tables").mkdir()
    for name in "ab":
        (tmp_path / f"tables/{name}.csv").write_text(TABLE)
    np.savez("arrays.npz", x=np.ones((4, 2)), y=np.arange(4) % 2)
    write_leaf(tmp_path / "numbers.json", [[1, 2]] * 4)
    return tmp_path


def write_leaf(path, x):
    samples = {user: {"x": x, "y": [0, 1] * (len(x) // 2)} for user in "ab"}
    path.write_text(json.dumps({"users": [*samples], "user_data": samples}))
    return path


def tweets(path, text):
    return write_leaf(path, [["1", "Mon", "NO_QUERY", "ann", text]] * 4)


def uncovered(clients, **options):
    model = nn.Linear(next(iter(clients.values()))[0].shape[1], clients.classes)
    with warnings.catch_warnings(record=True, action="always") as caught:
        fl.simulate(model, clients, rounds=0, **options)
    return [str(each.message) for each in caught if "epsilon does not cover" in str(each.message)]


@pytest.mark.parametrize(
    ("read", "classes"),
    [
        (lambda **given: fl.load_csv_folder("tables", **given).split().hold_out(0.5), CLASSES),
        (lambda **given: fl.load_csv("tables/a.csv", "ward", **given), CLASSES),
        (lambda **given: fl.partition(data.load("arrays.npz", **given).train, 2), range(3)),
        (lambda **given: fl.load_leaf("numbers.json", split=0.5, **given), 3),
    ],
)
def test_classes_that_were_read_are_warned_of(read, classes):
    privacy = fl.DifferentialPrivacy()
    (warning,) = uncovered(read(), privacy=privacy)
    assert "classes=" in warning and not uncovered(read())
    assert read(classes=classes).classes == 3
    assert not uncovered(read(classes=classes), privacy=privacy)


def test_sources_with_classes_of_their_own(folder):
    femnist = fl.load_leaf(write_leaf(folder / "f.json", [[0] * 784] * 2), split=0.5)
    assert femnist.inferred == fl.synthetic(clients=2).inferred == ()


def test_a_stated_vocabulary_does_not_depend_on_the_tweets(folder):
    path, words = tweets(folder / "t.json", "a secret day"), ["good", "day", "<UNK>", "day"]
    assert fl.load_leaf(path, split=0.5).inferred == ("vocabulary",)
    clients = fl.load_leaf(path, split=0.5, vocabulary=words)
    assert (clients.vocabulary, clients.inferred) == (("<PAD>", "<UNK>", "good", "day"), ())
    assert clients["a"][0][0, -4:].tolist() == [0, 1, 1, 3]
    with pytest.raises(UsageError, match="list of words"):
        fl.load_leaf(path, vocabulary="words.txt")
    with pytest.raises(UsageError, match="only sent140 and reddit"):
        fl.load_leaf("numbers.json", split=0.5, vocabulary=words)


def test_the_command(folder, capsys):
    tweets(folder / "t.json", "a secret day")
    (folder / "words.txt").write_text("\ufeffgood\r\n\r\nday\r\n")
    line = "federate --data t.json --model bag_log_reg --split 0.5 --dp --num-rounds 1 --save w.pt"
    assert not main(line.split())
    assert "(--vocabulary on the command)" in capsys.readouterr().err
    assert not main([*line.split(), "--vocabulary", "words.txt"])
    out, err = capsys.readouterr()
    assert "does not cover" not in err and "Scores on the other samples are exact" in out + err
    assert zoo.read_weights("w.pt").tensors["weight"].shape == (4, 2)
