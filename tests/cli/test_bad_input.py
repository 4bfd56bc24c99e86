from pathlib import Path
from unittest import mock

import pytest
import torch

from hushtorch import zoo


@pytest.fixture(autouse=True)
def no_workers():
    with mock.patch(
        "hushtorch.cli.train.command.local_cluster", side_effect=AssertionError("started")
    ):
        yield


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--protocol fss --holders 3", "two holders"),
        ("--holders 1", "--holders must be at least 2"),
        ("--batch_size 0", "--batch-size must be at least 1"),
        ("--test-batch-size 0", "--test-batch-size must be at least 1"),
        ("--train-items -1", "--train-items must be at least 1"),
        ("--lr nan", "--lr must be a number above 0"),
        ("--momentum 1", "--momentum"),
        ("--momentum 0.5 --optimizer sgd", "sgd:momentum=0.9"),
        ("--optimizer adan", "Did you mean adam?"),
        ("--optimizer adam:eps=-1", "cannot make adam:eps=-1"),
        ("--protocol snail", "snail"),
        ("--latency-ms inf", "--latency-ms"),
        ("--bandwidth-mbps 0", "--bandwidth-mbps"),
        ("--precision-bits 41", "limit of 40"),
        ("--test-fraction 0.999", "none to train on"),
        ("--public --fp_only", "--public does not go with --fp-only"),
        ("--virtual --websockets", "does not go with"),
        ("--virtual --latency-ms 40", "only separate processes"),
        ("--fp_only --preprocess", "nothing is dealt"),
        ("--resume", "--resume needs --checkpoint"),
        ("--checkpoint runs/a", "cannot name a save"),
        ("--checkpoint a --public", "made of shares"),
        ("--checkpoint a --checkpoint-every 0", "--checkpoint-every must be at least 1"),
        ("--cluster absent.toml", "absent.toml"),
        ("--cluster c.toml --virtual", "--cluster does not go with --virtual"),
        ("--hosted patients", "--hosted does not go with --dataset"),
        ("--load hosted:north/model", "need --cluster"),
        ("--unlabelled", "training needs labels"),
        ("--classes a,a", "different names"),
        ("--save nowhere/w.pt", "cannot write"),
        ("--save w.onnx", ".safetensors"),
        ("--json .", "cannot write"),
        ("--plot c.docx", ".png"),
        ("--predictions flowers.csv", "would overwrite the file of --dataset"),
        ("--predictions p.csv --test-fraction 0", "needs a test set"),
        ("--dataset absent.csv", "absent.csv"),
        ("--dataset one.csv", "two classes"),
        (
            "--dataset huge.csv --no-standardise",
            "would fail on this data with --precision-bits 20, at 0 (Linear)",
        ),
        ("--load absent.pt", "No such file"),
        ("--load cut.safetensors", "truncated"),
        ("--load other.pt", "does not fit this model"),
        ("--model network3", "choose from network1"),
        ("--model lenet", "takes inputs of 1x28x28, but the data's are 4"),
        ("--model resnet18", "cannot take inputs of 4"),
        ("--model absent:mlp", "No module named 'absent'"),
        ("--model absent.py:mlp", "no file 'absent.py'"),
        ("--model nets:absent", "no attribute 'absent'"),
        ("--model typo:mlp", "SyntaxError"),
        ("--model script.py:mlp", "SystemExit: 2 (script.py, line 1)"),
        ("--model nets:broken", "KeyError: 'no such layer' (nets.py, line 26)"),
        ("--model nets:number", "not an nn.Module"),
        ("--model nets:wide", "cannot take inputs of 4"),
        ("--model nets:five", "5 outputs, but there are 3 classes"),
        ("--model nets:flat", "a row of class scores"),
        ("--model nets:frozen", "no parameters to train"),
        ("--model nets:Gamma", "lgamma"),
        ("--model nets:normed --batch-size 1", "cannot train on a batch of 1"),
    ],
)
def test_bad_input_is_one_line_before_anything_starts(hushtorch, table, flags, cause):
    table.write("one.csv", rows=range(0, 50, 3))
    Path("huge.csv").write_text(Path("flowers.csv").read_text() + "1e9,1e9,1e9,1e9,iris\n")
    Path("typo.py").write_text("def mlp(:")
    Path("script.py").write_text("raise SystemExit(2)")
    for name in ("cut.safetensors", "other.pt"):
        zoo.save_weights(torch.nn.Linear(2, 2), name)
    Path("cut.safetensors").write_bytes(Path("cut.safetensors").read_bytes()[:-3])

    ran = hushtorch(f"train {flags}", status=1)
    last = ran.err.splitlines()[-1]
    assert last.startswith("hushtorch: ")
    assert cause in last
    assert ran.out == ""
    assert not Path("results.json").exists()


def test_large_values_that_fit_bring_no_warning(hushtorch, table):
    table.write("large.csv", scale=2000)
    ran = hushtorch("infer --virtual --dataset large.csv --classes aster,iris,rose --batch-size 9")
    assert "Warning" not in ran.err


def test_a_missing_extra_is_named(hushtorch, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert 'pip install "hushtorch[train]"' in hushtorch("train", status=1).err
