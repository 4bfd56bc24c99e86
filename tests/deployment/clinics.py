"""Two clinics with private tables, a dealer and a bystander, for the tests of the policy."""

import contextlib

import pytest
import torch
from parties import Parties
from torch import nn

import hushtorch as sy
from hushtorch.zoo import save_weights

NORTH = torch.tensor([[1.5, 7.25], [3.0, -4.5], [5.75, 31.125], [-2.0, 0.5]])
SOUTH = torch.tensor([[2.5, 1.0], [-1.25, 6.0], [4.0, 2.0], [0.5, -3.0]])
LABELS = torch.tensor([0, 1, 0, 1])
ROLES = {"holders": ["north", "south"], "dealer": "dealer"}


def served_model():
    with torch.random.fork_rng():
        torch.manual_seed(5)
        return nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 2))


def table(path, inputs, **keys):
    names = [["ill", "well"][label] for label in LABELS]
    rows = [f"{a},{b},{name}" for (a, b), name in zip(inputs.tolist(), names, strict=True)]
    path.write_text("\n".join(["dose,level,outcome", *rows]))
    return {"path": path, "label": "outcome", "classes": ["ill", "well"]} | keys


@pytest.fixture(scope="module")
def parties(tmp_path_factory):
    root = tmp_path_factory.mktemp("clinics")
    save_weights(served_model(), root / "model.pt")
    (root / "broken.csv").write_text("dose,level,outcome\n1,2,ill\n3,Jones,well\n")
    north = {
        "patients": table(root / "north.csv", NORTH, **ROLES),
        "public": table(root / "public.csv", SOUTH, policy="open"),
        "unshared": table(root / "unshared.csv", NORTH),
        "summed": table(
            root / "summed.csv",
            NORTH,
            policy="aggregate",
            owners=["north", "south"],
            at_least=2,
            **ROLES,
        ),
        "model": {"path": root / "model.pt", "kind": "weights", **ROLES},
        "broken": {"path": root / "broken.csv", "label": "outcome", "classes": ["ill", "well"]},
    }
    workers = {
        "north": {"data": north},
        "south": {"data": {"patients": table(root / "south.csv", SOUTH, **ROLES)}},
        "dealer": {},
        "other": {"inbox": "inbox", "limits": {"approval_seconds": 1}},
    }
    with Parties(root, workers, ("analyst", "dealer", "south"), **ROLES) as started:
        yield started


@pytest.fixture
def clinics(parties):
    with sy.connect(parties.cluster_file()) as cluster:
        yield cluster


def hosted(cluster, owner="north", name="patients", part="#inputs"):
    (pointer,) = cluster[owner].search(name, part)
    return pointer


def shared(cluster, tensor):
    secret = tensor.fix_precision().share(*cluster.holders, crypto_provider=cluster.dealer)
    return secret.get() if isinstance(tensor, sy.RemoteTensor) else secret


@contextlib.contextmanager
def withheld(parties, *owners):
    """The block must ask the first owner once, and fail when it says no. The others say yes."""
    denying, *others = owners or ["north"]
    with (
        parties.answering(denying, approves=False) as asked,
        parties.answering(*others) if others else contextlib.nullcontext(),
        pytest.raises(sy.PrivacyError, match=f"to '{denying}' was denied"),
    ):
        yield asked
    assert len(asked) == 1
