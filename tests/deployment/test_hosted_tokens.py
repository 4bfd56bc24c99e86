"""Owners who host tokens, or 16-bit weights, on real workers."""

import numpy as np
import pytest
import torch
from lora_models import CLASSES, INPUTS, TEXTS, assert_same_update, lora, plain_loop, rows_of
from parties import Parties, toml
from safetensors.torch import save_file
from torch import nn

import hushtorch as sy
from hushtorch.cli.main import main
from hushtorch.data.tokens import read_tokens
from hushtorch.deployment import keys

ROLES = {"holders": ["north", "south"], "dealer": "east"}
OWN_ROWS = {"north": slice(0, 3), "south": slice(3, 8)}
WEIGHTS = {"weight": torch.tensor([[300.0, -0.004], [1.5, 0.25]]), "bias": torch.tensor([2.0, -7])}
NARROW = {"bfloat16": torch.bfloat16, "float16": torch.float16}


@pytest.fixture(scope="module")
def parties(tmp_path_factory):
    root, workers = tmp_path_factory.mktemp("tokens"), {"east": {}}
    for owner, rows in OWN_ROWS.items():
        uneven = {name: each[:, : rows.stop] for name, each in TEXTS.items()}
        data = {}
        for name, arrays in {"texts": TEXTS, "classes": CLASSES, "uneven": uneven}.items():
            np.savez(path := root / f"{owner}-{name}.npz", **rows_of(arrays, rows))
            data[name] = {"kind": "tokens", "path": path, "min_rows": 3, **ROLES}
        workers[owner] = {"version": 2, "data": data}
    np.savez(root / "test.npz", **TEXTS)
    workers["south"]["data"]["texts"]["test"] = root / "test.npz"
    for name, dtype in NARROW.items():
        save_file(
            {k: v.to(dtype) for k, v in WEIGHTS.items()}, path := root / f"{name}.safetensors"
        )
        workers["north"]["data"][name] = {"kind": "weights", "path": path, **ROLES}
    with Parties(root, workers, **ROLES) as running:
        yield running


@pytest.fixture
def connected(parties):
    with sy.connect(parties.cluster_file()) as cluster:
        yield cluster


@pytest.mark.slow
def test_two_owners_tune_an_adapter_resume_and_approve_once(parties, connected):
    model, texts = lora("gpt2"), sy.HostedDataset(connected, "texts")
    assert texts.columns == ("attention_mask", "input_ids", "labels") and texts.shape == (5,)
    assert "3 train rows at north, 5 train rows at south, 8 test rows at south" in repr(texts)
    options = {"only": "trainable", "lr": 0.5, "checkpoint": "tuning", "resume": True}
    with parties.answering() as asked:
        sy.fit(model, texts, **options)
        result = sy.fit(model, texts, epochs=2, **options)
        assert not asked and result.history[-1].loss is None
        (tuned,) = result.reveal(result.model)
    assert len({request.id for _, request in asked}) == 1
    assert parties.releases("north")[-1]["release"]["rows"] == {"texts": [3, 3]}
    expected, losses = plain_loop(model, TEXTS, 8, 0.5, epochs=2)
    assert_same_update(tuned, expected, model)
    assert [each.loss for each in result.history] == pytest.approx(losses, rel=1e-4)
    assert result.history[-1].test_loss == pytest.approx(expected(**TEXTS).loss.item(), rel=1e-4)


@pytest.mark.slow
def test_a_private_run_and_predictions_need_approval_too(parties, connected):
    classes, model = sy.HostedDataset(connected, "classes"), lora("bert")
    result = sy.fit(model, classes, only="trainable", privacy=sy.Privacy(3), lr=0.1)
    logits = sy.predict(result.model, classes)
    with parties.answering(approves=False), pytest.raises(sy.PrivacyError):
        result.reveal(result.model)
    with parties.answering():
        tuned, logits = result.reveal(result.model, logits)
    assert result.epsilon <= 3
    assert torch.allclose(logits, tuned(**INPUTS).logits, atol=1e-3)
    assert not torch.allclose(logits, model(**INPUTS).logits, atol=1e-3)


@pytest.mark.slow
def test_fewer_texts_than_min_rows_are_refused_unasked(parties, connected):
    ids = connected["north"].search("classes")[1]
    shares = sy.get(sy.share(ids, *connected.holders, crypto_provider=connected.dealer))
    with parties.answering() as asked:
        for few in (connected["north"].search("classes")[1][0], shares[:2]):
            with pytest.raises(sy.PrivacyError, match="fewer than min_rows = 3"):
                few.get()
    assert not asked


@pytest.mark.slow
def test_what_cannot_be_pooled_is_refused(parties, connected, capsys):
    with pytest.raises(sy.DataError, match=r"input_ids of \[3\].*same max_length"):
        sy.HostedDataset(connected, "uneven")
    with pytest.raises(sy.UsageError, match="are for tables"):
        sy.HostedDataset(connected, "texts", label="labels")
    flags = ["--cluster", str(parties.cluster_file()), "--hosted", "texts", "--model", "mlp"]
    assert main(["train", *flags])
    assert "only sy.fit and sy.predict" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize("is_widened", [False, True])
def test_hosted_16_bit_weights_are_shared_exactly(parties, connected, name, is_widened):
    model = nn.Linear(2, 2, dtype=torch.float32 if is_widened else NARROW[name])
    x = torch.tensor([[0.5, 3.0]], dtype=model.weight.dtype)
    sy.borrow(model, connected["north"], name)
    for each in (model, x):
        shared = sy.share(each, *connected.holders, crypto_provider=connected.dealer)
    with parties.answering():
        outputs = sy.decrypt(sy.get(model)(shared).double())
    exact = {k: v.to(NARROW[name]).double() for k, v in WEIGHTS.items()}
    assert torch.allclose(
        outputs, x.double() @ exact["weight"].T + exact["bias"], rtol=0, atol=1e-5
    )


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"input_ids": np.ones((3, 2)), "labels": np.ones(2)}, "a row for each text"),
        ({"input_ids": np.ones((2, 2)), "labels": np.array(["a", "b"])}, "Number any classes"),
        ({"input_ids": np.ones((2, 2)), "labels": np.array([np.nan, 1])}, "NaN"),
        ({"input_ids": np.array([[1, 2], [3]], dtype=object)}, 'padding="max_length"'),
        ({"labels": np.array([[5, -100]]).astype(np.uint16)}, "cannot hold -100"),
        ({"arr_0": np.ones((2, 2))}, "not the name of a model's argument"),
        ({}, "a row for each text|cannot be read|NumPy"),
    ],
)
def test_a_bad_file_of_tokens_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "tokens.npz", **arrays)
    with pytest.raises(sy.DataError, match=message):
        read_tokens(tmp_path / "tokens.npz")


def test_check_describes_tokens_and_warns_of_keys_for_tables(tmp_path, capsys):
    for name in ("north", "analyst"):
        keys.make_keys(name, tmp_path)
    np.savez(tmp_path / "tokens.npz", **TEXTS)
    data = {"notes": {"kind": "tokens", "path": "tokens.npz", "label": "labels", "min_rows": 2}}
    config = {"version": 2, "name": "north", "coordinators": {"analyst": {}}, "data": data}
    (tmp_path / "worker.toml").write_text(toml(config))
    assert not main(["worker", "--config", str(tmp_path / "worker.toml"), "--check"])
    printed = capsys.readouterr()
    assert "tensors of [8, 5], [8, 5], [8, 5]" in printed.out
    assert "the names and shapes of its arrays" in printed.out
    assert 'label: it has no effect with kind = "tokens"' in printed.err
    assert "data.notes.min_rows" in printed.err


def test_check_promises_no_budget_for_tokens(tmp_path, capsys):
    for name in ("north", "analyst"):
        keys.make_keys(name, tmp_path)
    np.savez(tmp_path / "tokens.npz", **TEXTS)
    data = {"notes": {"kind": "tokens", "path": "tokens.npz", "privacy": {"epsilon": 3}}}
    config = {"version": 2, "name": "north", "coordinators": {"analyst": {}}, "data": data}
    (tmp_path / "worker.toml").write_text(toml(config))
    assert not main(["worker", "--config", str(tmp_path / "worker.toml"), "--check"])
    printed = capsys.readouterr()
    assert 'privacy: it has no effect with kind = "tokens"' in printed.err
    assert "Privacy budget" not in printed.out and "pointers = false" not in printed.err
