"""`federate` with personal layers, compression, clocks, metrics, and the user's own data sets."""

import csv
import json
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hushtorch import federated as fl
from hushtorch import zoo
from hushtorch.cli.federate import specs

SMALL = "--data synthetic --clients 4 --batch-size 0"
IDS = ["../up", "/root", "North", "north", "a\0b", "x" * 300, 1, "1"]
OWN = f"""\
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from hushtorch import federated as fl

def pair(count=48):
    x = torch.randn(count, 4)
    return x, x[:, :3].argmax(1)

def sites():
    return {{name: pair(6) for name in {IDS!r}}}

def clients():
    return fl.Clients(sites(), sites())

def items():
    return [*zip(*pair())]

def lazy_sites():
    return {{name: items() for name in "ab"}}

def splits():
    return {{"train": items(), "test": items()[:7]}}

def unclear():
    return {{"train": items(), "unsupervised": items()}}

def texts():
    return [{{"ids": torch.randint(9, [2 + at % 4]), "labels": at % 2}} for at in range(24)]

def pad(items):
    ids = pad_sequence([each["ids"] for each in items], batch_first=True)
    return {{"ids": ids, "labels": torch.tensor([each["labels"] for each in items])}}

class Bag(nn.Embedding):
    def __init__(self):
        super().__init__(9, 2)

    def forward(self, ids):
        return super().forward(ids).mean(1)

def largest(outputs, labels):
    return outputs.max()

def size(round, model):
    return {{"norm": sum(each.square().sum() for each in model.parameters())}}

def gpt():
    import transformers
    sizes = dict(vocab_size=9, n_positions=6, n_embd=8, n_layer=1, n_head=1)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))

def lora(rank=2):
    import peft
    config = peft.LoraConfig(r=rank, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(gpt(), config)

def wider():
    return lora(3)

def thawed():
    (model := lora()).transformer.ln_f.requires_grad_()
    return model
"""


@pytest.fixture
def own():
    Path("own.py").write_text(OWN)
    ids = np.random.default_rng(0).integers(9, size=(12, 6))
    np.savez("tokens.npz", input_ids=ids, labels=ids)
    np.savez("sites.npz", input_ids=ids, labels=ids, site=np.arange(12) % 3 + 7)
    np.savez("prompts.npz", input_ids=ids)
    return SimpleNamespace(**runpy.run_path("own.py"))


@pytest.fixture
def federate(federate, own):
    return federate


def seeded(make):
    torch.manual_seed(0)
    return make()


def weights(path):
    return dict(zoo.read_weights(path).tensors)


def assert_same(tensors, model):
    torch.testing.assert_close(dict(tensors), dict(model.state_dict()), rtol=0, atol=0)


def simulate(algorithm=None, **options):
    model, clients = seeded(zoo.logistic_regression), fl.synthetic(clients=4)
    return fl.simulate(model, clients, algorithm, rounds=2, batch_size=None, **options)


def rows(name):
    with Path(f"metrics/metrics_{name}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_fedbuff_with_a_clock_and_compression_is_as_in_python(federate, monkeypatch):
    plots = []
    monkeypatch.setattr(fl, "plot", lambda result, path, by: plots.append(by))
    flags = "--algorithm fedbuff:buffer=2,concurrency=3 --slow 0.5 --slowdown 3 --jitter 0.2"
    ran = federate(f"{SMALL} {flags} --compress topk:0.1 --save w.pt --plot p.png")
    clock = fl.Clock(slow=0.5, slowdown=3, jitter=0.2)
    result = simulate(fl.FedBuff(2, 3), clock=clock, compress=fl.TopK(0.1))
    assert_same(weights("w.pt"), result.model)
    assert "2 rounds of 2 updates, with 3 clients at a time" in ran.out
    assert f"simulated time {result.history[-1].clock:.1f} s" in ran.out
    assert f"sent {2 * 2 * 61 * 8:,} bytes" in ran.out and "metrics_pooled.csv" in ran.out
    ran = federate(f"{SMALL} --plot p.png")
    assert plots == ["time", "round"] and "pooled" not in ran.out and "an earlier run" in ran.err


def test_enough_clients_train_to_fill_a_large_buffer(federate):
    ran = federate("--data own.py:items --clients 16 --algorithm fedbuff:buffer=12")
    assert "of 12 updates, with 12 clients at a time" in ran.out


def test_compressors_have_a_short_and_a_long_spelling():
    assert specs.compressor("topk:fraction=0.5") == specs.compressor("top-k:0.5") == fl.TopK(0.5)
    assert specs.compressor("quantize:4,error_feedback=false") == fl.Quantize(4, False)
    assert specs.compressor("quantize") == specs.compressor("quantize:bits=8") == fl.Quantize(8)


def test_metrics_are_printed_and_written(federate, own):
    ran = federate(f"{SMALL} --metrics auc,own.py:largest --evaluate own.py:size")
    result = simulate(metrics=[fl.auc, own.largest], evaluate=own.size)
    expected = result.scores["test"].metrics | result.history[-1].metrics
    printed = [line.split()[1:] for line in ran.out.split("Round 2")[1].splitlines()]
    assert all([name, f"{value:.4f}"] in printed for name, value in expected.items())
    last = [row for row in rows("pooled") if row["round_number"] == "2" and row["set"] != "train"]
    assert {row["metric"]: float(row["value"]) for row in last} == expected


def test_the_third_file_is_checked_first(federate):
    Path("metrics/metrics_pooled.csv").mkdir(parents=True)
    ran = federate(f"{SMALL} --metrics auc", status=1)
    assert "cannot write" in ran.err and not ran.out


def test_the_clipping_bound_adapts(federate):
    flags = "--dp --clip 50 --clip-quantile 0.5 --clip-lr 2 --noise-multiplier 0.001"
    ran = federate(f"{SMALL} {flags} --compress quantize:8")
    # Every update fits, so each round divides the bound by exp(2 * 0.5).
    assert 6 < float(ran.out.split("next clip ")[-1].split()[0]) < 7.5
    assert "Traffic     not shown" in ran.out


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--local 1,2.bias", {"local": ["1", "2.bias"]}),
        ("--algorithm ditto", {"algorithm": fl.Ditto()}),
    ],
)
def test_each_clients_file_completes_the_shared_model(federate, own, models, flags, options):
    flags += " --data own.py:clients --model nets:normed --save w.pt"
    assert federate(flags).err.count("--save-personal DIR") == 2  # Before the run, and after it.
    assert "only the shared model" in federate(f"{flags} --save-personal kept").err
    model = seeded(lambda: models.normed(3))
    result = fl.simulate(model, seeded(own.clients), rounds=2, **options)
    index = json.loads(Path("kept/clients.json").read_text())
    assert [*index.values()] == IDS and len({name.lower() for name in index}) == len(IDS)
    assert {each.name for each in Path("kept").iterdir()} == {*index, "clients.json"}
    for name, client in index.items():
        tensors = torch.load(Path("kept", name))
        assert_same(weights("w.pt") | tensors, result.model_for(client))
        assert all(each.untyped_storage().nbytes() == each.nbytes for each in tensors.values())
    assert "not empty" in federate(f"{flags} --save-personal kept", status=1).err


@pytest.mark.parametrize(
    ("flags", "description"),
    [
        ("own.py:sites", "8 clients with 40 samples; test: 8 clients with 8 samples; 3 classes"),
        ("own.py:pair --clients 3 --partition shards --split 0", "3 clients with 48 samples; 3 c"),
        ("own.py:splits --clients 1", "1 client with 48 samples; test: 1 client with 7 samples"),
        ("own.py:lazy_sites --classes 3 --class-weight balanced", "2 clients with 86 samples"),
    ],
)
def test_a_function_gives_clients_or_a_data_set(federate, flags, description):
    assert description in federate(f"--data {flags}").out


def test_dict_items_are_collated(federate, own):
    flags = "--collate-fn own.py:pad --model own.py:Bag --clients 3 --split 0 --save w.pt"
    federate(f"--data own.py:texts {flags}")
    clients = fl.partition(seeded(own.texts), 3, collate_fn=own.pad)
    assert_same(weights("w.pt"), fl.simulate(seeded(own.Bag), clients, rounds=2).model)


@pytest.mark.slow
def test_a_peft_model_trains_on_tokens_and_saves_only_its_adapters(federate, own):
    peft = pytest.importorskip("peft")
    flags = "--data tokens.npz --clients 2 --split 0 --model own.py:lora --lr 1"
    clients = fl.partition(dict(np.load("tokens.npz")), 2)
    first = fl.simulate(seeded(own.lora), clients, rounds=2, lr=1).model
    second = fl.simulate(first, clients, rounds=2, lr=1).model
    for name in ("w.safetensors", "adapter"):
        assert "without the frozen base" in federate(f"{flags} --save {name}").out
        federate(f"{flags} --load {name} --save again.pt")
        assert all("lora_" in each for each in weights("again.pt"))
        assert_same(seeded(own.lora).state_dict() | weights("again.pt"), second)
    assert_same(peft.PeftModel.from_pretrained(seeded(own.gpt), "adapter").state_dict(), first)

    # The factory cannot make a base that came from a file, so that one is saved.
    zoo.save_weights(first, "whole.pt")
    federate(f"{flags} --load whole.pt --save again.pt")
    assert_same(weights("again.pt"), second)
    for more, message in [
        ("--load whole.pt --save other", "would lack the base"),
        ("--model own.py:thawed --save other", "would lack base_model.model.transformer.ln_f"),
        ("--model own.py:wider --load adapter", "differ from the model's"),
    ]:
        assert message in federate(f"{flags} {more}", status=1).err
    federate("--data sites.npz --column site --model own.py:gpt")
    assert {row["client_id"] for row in rows("stat")} == {"7", "8", "9"}


@pytest.mark.slow
def test_two_processes_write_what_one_does(federate):
    flags = "--data own.py:clients --model nets:mlp --keep-local 2 --compress topk:0.5 --rounds 3"
    flags += " --algorithm fedbuff:buffer=3+ditto --slow 0.2 --evaluate own.py:size --metrics auc"
    alone = federate(f"{flags} --save-personal one")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0"]
    torchrun += ["--local-addr", "127.0.0.1", "--nproc-per-node", "2", "-m", "hushtorch"]
    command = [*torchrun, "federate", *flags.split(), "--save-personal", "two"]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert ran.returncode == 0, ran.stderr
    assert [line for line in ran.stdout.splitlines() if "Traffic" in line] == [
        line for line in alone.out.splitlines() if "Traffic" in line
    ]
    index = Path("one/clients.json").read_text()
    assert index == Path("two/clients.json").read_text()
    for name in json.loads(index):
        torch.testing.assert_close(weights(f"two/{name}"), weights(f"one/{name}"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{SMALL} --local head", "matches no buffer"),
        (f"{SMALL} --local ''", "empty name"),
        (f"{SMALL} --save-personal kept", "needs --local"),
        (f"{SMALL} --algorithm ditto --save-personal flowers.csv", "cannot write"),
        (f"{SMALL} --algorithm ditto --save-personal a.pt --checkpoint a.pt", "overwrite"),
        (f"{SMALL} --save model", "end its name in"),
        (f"{SMALL} --compress zip", "topk:FRACTION"),
        (f"{SMALL} --compress topk:many", "must be a number"),
        (f"{SMALL} --compress quantize:99", "bits"),
        (f"{SMALL} --compress topk --secure", "does not go with a secure sum"),
        (f"{SMALL} --algorithm fedbuff:concurrency=3 --clients-per-round 2", "given already"),
        (f"{SMALL} --metrics roc", "Choose from auc"),
        (f"{SMALL} --metrics auc,auc", "two called"),
        (f"{SMALL} --metrics auc --eval-every 0", "scores no round"),
        (f"{SMALL} --evaluate nets:broken", "(round, model)"),
        (f"{SMALL} --slowdown 3", "needs --slow"),
        (f"{SMALL} --slow 0.1 --dp", "a clock would show"),
        (f"{SMALL} --clip-quantile 0.5", "needs --dp"),
        (f"{SMALL} --dp --clip-lr 0.5", "needs --clip-quantile"),
        ("--data nets:number", "must return fl.Clients"),
        ("--data nets:broken", "nets.py, line"),
        ("--data own.py:unclear", "splits or clients"),
        ("--data own.py:clients --clients 3", "which gives clients"),
        ("--data own.py:clients --classes 2", "has 3"),
        ("--data own.py:lazy_sites --split 0", "pass --classes"),
        ("--data own.py:texts --clients 2 --split 0 --model own.py:Bag", "collate_fn"),
        ("--data tokens.npz --clients 2 --split 0", "name your own"),
        ("--data prompts.npz", 'no "labels"'),
        ("--data tokens.npz --column site", "has no 'site'"),
    ],
)
def test_mistakes_are_one_line_before_any_training(federate, flags, message):
    ran = federate(flags, status=1)
    assert message in ran.err and len(ran.err.splitlines()) == 1
    assert "Round" not in ran.out and not Path("metrics").exists()
