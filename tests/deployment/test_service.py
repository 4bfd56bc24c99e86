"""Follows the inference service of docs/policy.md, with its configs and scripts."""

import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from parties import Parties, wait_for
from torch import nn

from hushtorch.zoo import save_weights

PAGE = (Path(__file__).parents[2] / "docs" / "policy.md").read_text()
FILES = dict(re.findall(r'```\w+ title="(.*?)"\n(.*?)```', PAGE, re.DOTALL))
QUESTIONS = torch.tensor([[1.5, -2.0], [-3.0, 0.5], [0.25, 4.0], [-1.0, -2.5]])
WEIGHT = torch.tensor([[1.0, 0], [0, 1], [-1, -1]])
ANSWERS = (QUESTIONS @ WEIGHT.T).argmax(1)


def net():
    return nn.Linear(2, 3, bias=False)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    root = tmp_path_factory.mktemp("service")
    north, client = (tomllib.loads(FILES[f"{name}/worker.toml"]) for name in ("north", "client"))
    workers = {"north": north, "south": {}, "dealer": {}, "client": client}
    parties = Parties(root, workers, holders=["north", "south"], dealer="dealer")
    trained = net()
    trained.load_state_dict({"weight": WEIGHT})
    save_weights(trained, root / "north" / "model.safetensors")
    rows = [f"{dose},{level}" for dose, level in QUESTIONS.tolist()]
    (root / "client" / "questions.csv").write_text("\n".join(["dose,level", *rows]))
    with parties:
        yield parties


def test_a_client_that_coordinates_waits_only_once(service, monkeypatch, capsys):
    monkeypatch.chdir(service.root / "analyst")
    with service.answering("north", always=True) as asked:
        exec(FILES["client.py"], {"Net": net, "inputs": QUESTIONS.split(1)})
    assert [*map(int, re.findall(r"tensor\(\[(\d)\]\)", capsys.readouterr().out))] == [*ANSWERS]
    assert len(asked) == 1


def test_a_broker_has_the_predictions_put_in_the_clients_inbox(service, monkeypatch):
    monkeypatch.chdir(service.root / "analyst")
    with service.answering() as asked:
        exec(FILES["broker.py"], {"Net": net})
    assert [(owner, each.release.recipient) for owner, each in asked] == [
        ("north", "the worker client")
    ]
    (file,) = wait_for(lambda: [*(service.root / "client" / "inbox").iterdir()])
    assert file.name.endswith("-1.npy")
    assert np.load(file).tolist() == ANSWERS.tolist()
