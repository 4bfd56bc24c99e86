"""Weights files in 8-bit floating point."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import hushtorch as sy
from hushtorch import zoo

E4M3 = torch.float8_e4m3fn


def load(tmp_path, tensors, rows=130, columns=260):
    save_file(tensors, tmp_path / "fp8.safetensors")
    model = nn.Sequential(nn.Linear(columns, rows, bias=False))
    zoo.load_weights(model, tmp_path / "fp8.safetensors")
    return model[0].weight.detach()


@pytest.mark.parametrize("dtype", [E4M3, torch.float8_e5m2, torch.float8_e4m3fnuz])
@pytest.mark.parametrize("suffix", [".safetensors", ".pt"])
def test_a_model_cast_to_fp8_is_saved_and_loaded(tmp_path, dtype, suffix):
    narrow, wide = nn.Linear(3, 2).to(dtype), nn.Linear(3, 2)
    zoo.save_weights(narrow, tmp_path / f"model{suffix}")
    zoo.load_weights(wide, tmp_path / f"model{suffix}")
    assert torch.equal(wide.weight, narrow.weight.float())


@pytest.mark.parametrize(
    ("name", "shape", "index"),
    [
        ("weight_scale", (), lambda row, column: ()),
        ("weight_scale", (1,), lambda row, column: 0),
        ("weight_scale", (130,), lambda row, column: row),
        ("weight_scale", (130, 1), lambda row, column: (row, 0)),
        ("weight_scale_inv", (2, 3), lambda row, column: (row // 128, column // 128)),
    ],
)
def test_scales_are_applied(tmp_path, name, shape, index):
    stored, scale = (torch.randn(130, 260) * 100).clamp(-448, 448).to(E4M3), torch.rand(shape)
    tensors = {"0.weight": stored, f"0.{name}": scale, "0.input_scale": torch.ones(())}
    places = torch.meshgrid(torch.arange(130), torch.arange(260), indexing="ij")
    assert torch.equal(load(tmp_path, tensors), stored.float() * scale[index(*places)])


@pytest.mark.parametrize(
    ("others", "cause"),
    [
        ({"0.weight_scale": torch.ones(5, 9)}, "not one scale for the tensor"),
        ({"0.weight_scale": torch.ones(260)}, "not one scale for the tensor"),
        ({"0.weight_scale": torch.tensor(127, dtype=torch.uint8)}, "not a factor"),
        ({"0.scale_weight": torch.ones(())}, "0.scale_weight is not understood"),
        ({"0.weight._scale": torch.ones(())}, "_scale is not understood"),
        ({"0.weight_scale": torch.ones(()), "0.weight_zero_point": torch.ones(())}, "zero_point"),
        ({"0.weight_scale": torch.tensor(float("inf"))}, "NaN or infinity"),
        ({"0.bias": torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)}, "4 bits"),
    ],
)
def test_what_could_load_wrongly_is_refused(tmp_path, others, cause):
    with pytest.raises(sy.DataError, match=cause):
        load(tmp_path, {"0.weight": torch.ones(130, 260).to(E4M3)} | others)


def test_hosted_integer_weights_are_not_borrowed_without_their_scale():
    stored = torch.ones(2, 2, dtype=torch.int8).tag("#weights").describe("weight")
    host = sy.VirtualWorker(id="quantized host", data=[stored])
    with pytest.raises(sy.DataError, match="quantized"):
        sy.borrow(nn.Linear(2, 2, bias=False), host)


def test_a_borrowed_model_keeps_the_buffers_that_no_file_has():
    stored = torch.full((2, 2), 3.0).to(E4M3).tag("#weights").describe("weight")
    model = nn.Linear(2, 2, bias=False)
    model.register_buffer("positions", torch.arange(2.0), persistent=False)
    sy.borrow(model, sy.VirtualWorker(id="fp8 host", data=[stored]))
    assert model(model.positions).get().tolist() == [3, 3]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_load_exactly_with_a_tied_one_under_one_name(tmp_path, dtype):
    from safetensors.torch import save_file

    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight, stored = model[0].weight, torch.randn(5, 3).to(dtype)
    save_file({"0.weight": stored}, tmp_path / "model.safetensors")
    sy.zoo.load_weights(model, tmp_path / "model.safetensors")
    assert model[1].weight is model[0].weight
    assert torch.equal(model[1].weight, stored.float())
