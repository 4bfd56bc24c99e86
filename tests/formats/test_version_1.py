"""What version 1 stored, as literals and files that no later writer may regenerate.

`test_released_files.py` has the files that a release wrote.
"""

import contextlib
import json
import shutil
import sqlite3
import struct
import zlib
from collections import OrderedDict
from pathlib import Path
from unittest import mock

import msgspec
import pytest
import torch
from safetensors.torch import save_file

from hushtorch import zoo
from hushtorch.cli.main import main
from hushtorch.policy.approval_queue import ApprovalQueue
from hushtorch.policy.federation.ledger import Ledger
from hushtorch.policy.lineage import DataSource
from hushtorch.policy.node import GuardedNode
from hushtorch.policy.release import DataIssue
from hushtorch.policy.state_folder import StateFolder
from hushtorch.policy.store import GuardedStore
from hushtorch.runtime.coordinator.directory import known_workers
from hushtorch.runtime.transport.messages import Ref, ReleaseSpec

NOTES = '{"version": 1, "classes": ["ill", "well"], "columns": ["age"]}'
OWNERS_STATE = """
CREATE TABLE turns (turn BLOB PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE sums (contribution BLOB PRIMARY KEY, company BLOB) WITHOUT ROWID;
CREATE TABLE states (data TEXT, lineage INTEGER, round INTEGER, name TEXT, dtype TEXT, shape TEXT,
    crc32 INTEGER, bytes BLOB, PRIMARY KEY (data, lineage, round, name));
INSERT INTO turns VALUES (x'01');
INSERT INTO sums VALUES (x'02', x'03');
PRAGMA user_version = 1;
"""


@pytest.mark.parametrize("name", ["risk.safetensors", "risk.pt"])
def test_weights_keep_their_names(tmp_path, name):
    state = OrderedDict(weight=torch.tensor([[1.0], [2.0]]))
    if name.endswith(".pt"):
        state._metadata = {".hushtorch": {"hushtorch": NOTES}}
        torch.save(state, tmp_path / name)
    else:
        save_file(state, tmp_path / name, {"format": "pt", "hushtorch": NOTES})
    weights = zoo.read_weights(tmp_path / name)
    assert (weights.classes, weights.columns) == (("ill", "well"), ("age",))
    assert weights.tensors["weight"].tolist() == [[1.0], [2.0]]


def test_an_owner_remembers_its_reports_sums_and_state(tmp_path):
    path, control = tmp_path / "federated.sqlite", struct.pack("<2f", 0.5, -2)
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.executescript(OWNERS_STATE)
        row = "INSERT INTO states VALUES ('patients', 7, 3, 'control', 'float32', '2', ?, ?)"
        database.execute(row, [zlib.crc32(control), control])
    ledger = Ledger(path)
    assert not ledger.record_report(b"\1")
    assert ledger.record_sum([b"\2"], b"\3") and not ledger.record_sum([b"\2"], b"\4")
    assert ledger.recall("patients", (7, 3), None)["control"].tolist() == [0.5, -2]


def test_a_note_of_a_failure_still_warns(tmp_path):
    (tmp_path / "troubles").mkdir()
    note = '{"version":1,"sharing":2,"trouble":{"text":"it failed","is_fault":true}}\n'
    (tmp_path / "troubles" / ("73" * 16)).write_text(note)
    approvals = ApprovalQueue(
        StateFolder(tmp_path), "north", "analyst", (), 1, lambda seconds: False
    )
    assert approvals.issues({b"s" * 16: b"\4"}) == [DataIssue("it failed", is_fault=True)]


def test_a_saved_share_stays_its_owners():
    source = ["north", "patients", False, ["north", "south"], "notary"]
    lineage = [[source], {"north": b"r" * 16}, ["Share"], [], 1, {b"s" * 16: b"\1"}]
    node = GuardedNode(GuardedStore("south"), mock.Mock(), mock.Mock())
    node.restore(1, torch.zeros(1, dtype=torch.int64), msgspec.msgpack.encode([lineage, b"seal"]))
    (value,) = node.outgoing(ReleaseSpec("me", shares=[Ref(1, (1,), (1,), 0)]))
    assert value.lineage.sources == {DataSource(*source[:3], ("north", "south"), "notary")}
    assert not value.is_granted


def test_a_checkpoint_of_train_goes_on_as_plain_torch_does(tmp_path, monkeypatch, request):
    workers = [*known_workers]
    request.addfinalizer(lambda: known_workers.__setitem__(slice(None), workers))
    shutil.copytree(Path(__file__).with_name("train_checkpoint_1"), tmp_path / "saves")
    monkeypatch.setenv("HUSHTORCH_SAVES", "saves")
    monkeypatch.chdir(tmp_path)
    rows = [f"{row % 2 * 2 - 1},{row / 8},{['no', 'yes'][row % 2]}\n" for row in range(8)]
    Path("t.csv").write_text("a,b,kind\n" + "".join(rows))

    def train(flags):
        usual = "train --model mlp --dataset t.csv --test-fraction 0 --batch-size 4 --lr 0.1"
        assert main(f"{usual} --epochs 2 --json out.json {flags}".split()) == 0
        return json.loads(Path("out.json").read_text())

    resumed, plain = (
        train("--virtual --checkpoint run --resume"),
        train("--public --no-standardise"),
    )
    assert resumed["training"]["batches"] == 2
    assert resumed["loss_by_epoch"] == pytest.approx(plain["loss_by_epoch"], abs=1e-4)
