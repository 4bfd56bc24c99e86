"""Workers in processes of their own, and the commands."""

import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from clinics import LABELS, NORTH, ROLES, hosted, shared, table, withheld
from parties import Parties, wait_for
from support import assert_matches, reals

import hushtorch as sy
from hushtorch import federated as fl
from hushtorch import zoo
from hushtorch.cli.main import main
from hushtorch.ring import limbs


def require_on(device, worker):
    """The script cannot see a worker's device, but this refusal names it."""
    writing = sy.func2plan([(1,)])(lambda rows: rows.zero_() + 1).send(worker)
    with pytest.raises(sy.WorkerError, match=f"on {device}, a plan"):
        writing(torch.ones(2).send(worker)[1:]).get()


def test_a_clusters_holders_may_be_on_different_devices(device):
    values = reals(4, 4)
    with sy.local_cluster("near", "far", device={"far": device}) as holders:
        x = sy.share(values, *holders)
        assert_matches((x @ x).relu(), (values @ values).relu())
        require_on(device, holders[1])


@pytest.fixture(scope="module")
def parties(device, tmp_path_factory):
    root = tmp_path_factory.mktemp("parties")
    code = {"models": {"line": "log_reg"}}
    data = {
        "patients": table(root / "north.csv", NORTH, **ROLES),
        "free": table(root / "free.csv", NORTH, policy="open", **code),
    }
    workers = {
        "north": {"device": device, "data": data, "inbox": "inbox"},
        "south": {},
        "dealer": {"device": device},
    }
    with Parties(root, workers, **ROLES) as started:
        yield started


@pytest.fixture(scope="module")
def clinics(parties):
    with sy.connect(parties.cluster_file()) as cluster:
        yield cluster


def test_a_config_names_the_device(device, clinics):
    require_on(device, clinics["north"])


def test_private_data_is_shared_and_a_result_released(parties, clinics):
    x = shared(clinics, hosted(clinics))
    result = (x.T @ x).relu()
    with withheld(parties):
        result.get()
    with parties.answering("north"):
        assert_matches(result, (NORTH.T @ NORTH).relu().float())
        result.reveal_to(clinics["north"])
    (path,) = wait_for(lambda: [*(parties.root / "north/inbox").glob("*.npy")])
    assert np.array_equal(np.load(path), (NORTH.T @ NORTH).relu())


COPIES = {
    "a detour": lambda x: x[torch.tensor([1, 0])],
    "a plan's input": lambda x: sy.func2plan([(2, 2)])(lambda rows: rows.T).send(x.location)(x[2:]),
}


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES.keys())
def test_a_copy_of_private_data_is_private(parties, clinics, copy):
    result = copy(hosted(clinics))
    with withheld(parties):
        result.get()


def test_a_fault_on_private_data_stays_hidden(parties, clinics):
    x = hosted(clinics)
    with parties.logging("north", "failed on private data"):
        (x[x[:, 1].long()] + x).sum()
        assert (torch.ones(2).send(x.location) + 1).get().tolist() == [2, 2]


def test_an_owner_trains_as_the_simulator_does(clinics):
    model, options = zoo.logistic_regression(2, 2), {"rounds": 2, "lr": 0.01, "batch_size": 2}
    got = fl.train(
        model, [clinics["north"]], fl.Scaffold(), data="free", model_name="line", **options
    )
    expected = fl.simulate(model, {"north": (NORTH, LABELS)}, fl.Scaffold(), **options)
    torch.testing.assert_close(got.model.state_dict(), expected.model.state_dict())


def weights(path):
    return dict(zoo.read_weights(path).tensors)


def test_federate_gives_the_cpus_weights(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = "--data synthetic --clients 3 --batch-size 0 --num-rounds 2"
    for place, name in ("cpu", "here.pt"), (str(device), "there.pt"):
        assert main(["federate", *flags.split(), "--device", place, "--save", name]) == 0
    torch.testing.assert_close(weights("there.pt"), weights("here.pt"))


def test_train_has_the_weights_of_plain_training(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    table(tmp_path / "rows.csv", NORTH)
    Path("line.py").write_text("import torch\ndef model(): return torch.nn.Linear(2, 2)")
    flags = "train --model line:model --dataset rows.csv --epochs 1 --batch-size 4 --loss mse"
    assert main([*flags.split(), "--public", "--save", "here.pt"]) == 0
    with mock.patch.object(limbs, "bmm", wraps=limbs.bmm) as bmm:
        assert main([*flags.split(), "--virtual", f"--device={device}", "--save", "there.pt"]) == 0
    assert {call.args[0].device for call in bmm.call_args_list} == {device}
    torch.testing.assert_close(weights("there.pt"), weights("here.pt"))
