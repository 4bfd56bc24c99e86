"""Under torchrun, every process ends with the result of one process alone."""

import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

PROGRAM = """
import os, sys, warnings
import torch
from torch import nn
from hushtorch import federated as fl

warnings.simplefilter("ignore")
torch.manual_seed(0)
layers = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)
model = nn.Sequential(*layers).double()
x = torch.randn(90, 3).double()
items = [{"input": row, "labels": int(row.argmax())} for row in x]
clients = fl.partition(items, 5).split(0.3)
usual = dict(rounds=4, batch_size=4, lr=0.1, metrics=["auc"], eval_sets=["test"])
usual["evaluate"] = lambda round, model: {"norm": model[0].weight.norm()}
ends = []
for options in [
    dict(local=["1"], compress=fl.TopK(0.3), clients_per_round=3),
    dict(algorithm=fl.Ditto(), clients_per_round=1),
    dict(algorithm=fl.FedBuff(3, 4), local=["2"], secure=fl.SecureAggregation("a", "b")),
]:
    result = fl.simulate(model, clients, **usual | options)
    scores, last = result.scores["test"], result.history[-1]
    own = [each.metrics for each in scores.clients or ()]
    sent = [each.bytes_written for each in last.costs or ()]
    numbers = [scores.loss, scores.metrics, own, last.metrics, last.clock or 0, sent]
    ends.append([result.model.state_dict(), result.personal, numbers])
torch.save(ends, os.path.join(sys.argv[1], os.environ.get("RANK", "alone")))
"""


@pytest.mark.slow
def test_data_sets_local_layers_metrics_compression_and_fedbuff(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    (program := tmp_path / "program.py").write_text(PROGRAM)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    for launcher in [], [*torchrun, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]:
        command = [sys.executable, *launcher, program, tmp_path]
        ran = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert ran.returncode == 0, ran.stderr
    for rank in "01":
        assert_close(torch.load(tmp_path / rank), torch.load(tmp_path / "alone"), equal_nan=True)
