"""A working directory with a user's own model and table, and a way to run the command there."""

import json
import runpy
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from hushtorch.cli.main import main
from hushtorch.runtime.coordinator.directory import known_workers

MODELS = """\
import torch
from torch import nn

def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))

def normed(classes):
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, classes))

def wide():
    return nn.Linear(5, 3)

def five():
    return nn.Linear(4, 5)

def flat():
    return nn.Sequential(nn.Linear(4, 3), nn.Flatten(0))

def frozen():
    return mlp().requires_grad_(False)

def number():
    return 3

def broken():
    raise KeyError("no such layer")

class Gamma(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

    def forward(self, x):
        return torch.lgamma(super().forward(x))
"""


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """On tensors this small, threads only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def table():
    """Three clusters of 50 points in all, which flowers.csv holds."""
    labels = torch.arange(50) % 3
    inputs = ((2 * torch.eye(4)[labels] + 0.4 * torch.randn(50, 4)) * 1024).round() / 1024
    classes = ["aster", "iris", "rose"]

    def write(name, rows=range(50), columns="abcd", names=classes, scale=1):
        header = [*columns, "species"] if names else [*columns]
        lines = [",".join(header)]
        for row in rows:
            cells = [scale * inputs[row, "abcd".index(each)].item() for each in columns]
            lines.append(",".join(map(str, cells + ([names[labels[row]]] if names else []))))
        Path(name).write_text("\n".join(lines) + "\n")

    return SimpleNamespace(inputs=inputs, labels=labels, classes=classes, write=write)


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch, table):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("nets.py").write_text(MODELS)
    table.write("flowers.csv")
    workers = [*known_workers]
    yield SimpleNamespace(**runpy.run_path("nets.py"))
    sys.modules.pop("nets", None)
    known_workers[:] = workers


@pytest.fixture
def hushtorch(capsys):
    """Runs a command line on the small model and table, unless it names others."""

    def run(line, status=0):
        command, *flags = shlex.split(line)
        usual = ["--model", "nets:mlp", "--dataset", "flowers.csv", "--json", "results.json"]
        code = main([command, *usual, *flags])
        out, err = capsys.readouterr()
        assert code == status, err
        results = None if status else json.loads(Path("results.json").read_text())
        return SimpleNamespace(out=out, err=err, json=results)

    return run


@pytest.fixture
def federate(capsys):
    def run(line, status=0):
        code = main(["federate", "--num-rounds", "2", *shlex.split(line)])
        out, err = capsys.readouterr()
        assert code == status, err
        return SimpleNamespace(out=out, err=err)

    return run
