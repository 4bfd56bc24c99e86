import copy
import json
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch import nn

import hushtorch as sy
from hushtorch import zoo

SUFFIXES = [".safetensors", ".pt"]


def small(classes=2, hidden=4):
    return nn.Sequential(nn.Linear(3, hidden), nn.BatchNorm1d(hidden), nn.Linear(hidden, classes))


def assert_same(model, state):
    torch.testing.assert_close(dict(model.state_dict()), dict(state), rtol=0, atol=0)


def assert_refused(path, cause):
    model = small()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(sy.DataError, match=cause) as raised:
        zoo.load_weights(model, path)
    assert path.name in str(raised.value)
    assert "\n" not in str(raised.value)
    assert_same(model, before)


@pytest.mark.parametrize(
    ("suffix", "read"), [(".safetensors", safetensors.torch.load_file), (".pth", torch.load)]
)
def test_a_saved_file_is_an_ordinary_one_that_also_has_the_names(tmp_path, suffix, read):
    saved, path = small(), tmp_path / f"w{suffix}"
    zoo.save_weights(saved, path, classes=["né", "b"], columns=["x", "y", "z"])
    theirs, ours = small(), small()
    theirs.load_state_dict(read(path))
    weights = zoo.load_weights(ours, path)
    assert_same(theirs, saved.state_dict())
    assert_same(ours, saved.state_dict())
    assert (weights.classes, weights.columns) == (("né", "b"), ("x", "y", "z"))
    assert [*tmp_path.iterdir()] == [path]


def test_tied_weights_can_be_saved(tmp_path):
    layer = nn.Linear(2, 2)
    zoo.save_weights(nn.Sequential(layer, layer), tmp_path / "w.safetensors")
    assert torch.equal(zoo.read_weights(tmp_path / "w.safetensors").tensors["1.bias"], layer.bias)


@pytest.mark.parametrize(
    "wrap",
    [
        dict,
        lambda state: {"state_dict": state, "epoch": 3},
        lambda state: {"model": {f"module.{name}": each for name, each in state.items()}},
        lambda state: {name: each for name, each in state.items() if "batches" not in name},
    ],
)
def test_other_programs_state_dicts_load(tmp_path, wrap):
    state, model = small().state_dict(), small()
    torch.save(wrap(state), tmp_path / "w.bin")
    assert zoo.load_weights(model, tmp_path / "w.bin").classes is None
    assert_same(model, state)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("kept", [0, 5, 50, -5])
def test_a_truncated_file_is_refused(tmp_path, suffix, kept):
    path = tmp_path / f"w{suffix}"
    zoo.save_weights(small(), path)
    path.write_bytes(path.read_bytes()[:kept])
    assert_refused(path, "truncated")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda state: small(), r"pickled .*Sequential.*state_dict\(\)"),
        (lambda state: [*state.values()], "holds a list"),
        (lambda state: state | {"epoch": 3}, "Not plain tensors: epoch"),
        (lambda state: state | {"2.bias": torch.tensor([1, torch.nan])}, "NaN .* in 2.bias"),
        (lambda state: state | {"extra": torch.ones(1)}, "unexpected: extra"),
        (lambda state: dict([*state.items()][:-1]), "missing: 2.bias"),
        (lambda state: small(classes=5).state_dict(), r"2.weight is \[5, 4\], not \[2, 4\]"),
    ],
)
def test_what_is_not_this_models_weights_is_refused(tmp_path, content, cause):
    torch.save(content(small().state_dict()), tmp_path / "w.pt")
    assert_refused(tmp_path / "w.pt", cause)


def test_a_missing_file_or_a_later_format_is_refused(tmp_path):
    path = tmp_path / "w.safetensors"
    assert_refused(path, "No such file")
    safetensors.torch.save_file(
        small().state_dict(), path, {"hushtorch": json.dumps({"version": 3})}
    )
    assert_refused(path, "version 3")


def test_only_the_last_layer_may_start_afresh(tmp_path):
    pretrained, model = small(classes=5), small()
    last = copy.deepcopy(model[2])
    zoo.save_weights(pretrained, tmp_path / "w.pt")
    weights = zoo.read_weights(tmp_path / "w.pt")
    assert weights.load_into(model, fresh_last_layer=True) == "2"
    assert_same(model[0], pretrained[0].state_dict())
    assert_same(model[2], last.state_dict())
    with pytest.raises(sy.DataError, match=r"0\.weight"):
        weights.load_into(small(hidden=6), fresh_last_layer=True)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_failed_save_leaves_the_old_file(tmp_path, suffix):
    path = tmp_path / f"w{suffix}"
    path.write_text("old")
    with (
        mock.patch("os.fsync", side_effect=OSError(28, "No space left on device")),
        pytest.raises(sy.UsageError, match="No space"),
    ):
        zoo.save_weights(small(), path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_saving_reveals_no_secret(tmp_path, share):
    with pytest.raises(sy.UsageError, match=r"get\(\)"):
        zoo.save_weights(share(small()), tmp_path / "w.pt")
