"""NumPy's scalars as clients' ids and as settings."""

import contextlib
import json
import sqlite3

import msgspec
import numpy as np
import pytest
import regression
import torch
from regression import weights_of

from hushtorch import federated as fl

PAIRS = [*regression.CLIENTS.values()]
FAULTY = {"stragglers": 0.3, "dropouts": 0.3, "corrupted": 0.2, "attack": "nan", "eval_every": 1}


@pytest.mark.parametrize("wrap", [dict, lambda pairs: fl.Clients(pairs, pairs)])
@pytest.mark.parametrize("ids", [np.arange(5), np.arange(5, dtype=np.uint8), np.array([*"abcde"])])
def test_numpys_ids_act_as_pythons(tmp_path, ids, wrap):
    clients, options = (
        wrap(dict(zip(ids, PAIRS, strict=True))),
        FAULTY | {"checkpoint": tmp_path / "run"},
    )
    regression.simulate(clients=clients, rounds=2, **options)
    result = regression.simulate(clients=clients, resume=True, **options)
    plain = regression.simulate(clients=dict(zip(ids.tolist(), PAIRS, strict=True)), **FAULTY)
    assert torch.equal(weights_of(result), weights_of(plain))
    for record in json.loads(msgspec.json.encode(result.history)):
        assert [row[0] for row in record["scores"]["train"]["clients"]] == ids.tolist()


@pytest.mark.parametrize("make", [np.float64, lambda n: ("north", n), lambda n: 2**64 + n])
def test_any_other_id_comes_back_from_a_checkpoint(tmp_path, make):
    clients = {make(number): pair for number, pair in enumerate(PAIRS)}
    options = FAULTY | {"clients": clients, "checkpoint": tmp_path / "run"}
    first = regression.simulate(**options)
    assert regression.simulate(resume=True, **options).history == first.history


@pytest.mark.parametrize("secure", [None, fl.SecureAggregation("a", "b", quorum=np.int64(2))])
def test_numpys_settings_act_as_pythons(tmp_path, secure):
    counts = {"seed": 3, "rounds": 2, "clients_per_round": 4, "epochs": 2, "batch_size": 3}
    plain = counts | {"eval_every": 1, "eval_clients": 3, "lr": 0.125, "stragglers": 0.25}
    numpys = {
        name: (np.uint8 if value >= 1 else np.float32)(value) for name, value in plain.items()
    }
    options = {"checkpoint": tmp_path / "run", "secure": secure}
    first = regression.simulate(fl.FixedSteps(np.int64(2), np.float32(0.5)), **numpys, **options)
    plain["rounds"], algorithm = 3, fl.FixedSteps(2, 0.5)
    resumed = regression.simulate(algorithm, **plain, **options, resume=True)
    straight = regression.simulate(algorithm, **plain, secure=secure)
    assert resumed.history[:2] == first.history
    assert torch.equal(weights_of(resumed), weights_of(straight))


def test_numpys_privacy_settings_and_a_checkpoint_that_names_them(tmp_path):
    privacy = fl.DifferentialPrivacy(
        np.float32(0.3), np.float32(1.1), np.float32(1e-5), np.int64(2)
    )
    options = {"checkpoint": tmp_path / "run", "privacy": privacy}
    regression.simulate(rounds=1, **options)
    with contextlib.closing(sqlite3.connect(tmp_path / "run")) as database:
        assert "0.3" in dict(database.execute("SELECT * FROM settings"))["privacy"]
    assert type(regression.simulate(resume=True, **options).epsilon) is float


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_float_model_counts_its_samples_exactly(dtype):
    class Counting(fl.Algorithm):
        def local_update(self, clients):
            seen.append((clients.sizes.tolist(), clients.full_gradient().unique().tolist()))
            return clients.update

    seen, model = [], torch.nn.Linear(1, 1).to(dtype)
    clients = {"a": (torch.ones(65_536 + 256, 1, dtype=dtype), torch.zeros(65_536 + 256))}
    fl.simulate(model, clients, Counting(), rounds=1, loss=lambda out, y: out.mean(), eval_every=0)
    assert seen == [([65_792], [1])]
