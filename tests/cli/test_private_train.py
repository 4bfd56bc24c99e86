"""`hushtorch train --epsilon` on a file. `test_verified_fit.py` has it on hosted tables."""

import numpy as np
import pandas as pd
import pytest

from hushtorch.zoo.weights import read_weights

LOOP = "--model mlp --dataset pay.csv --batch-size 400 --epochs 4 --lr 0.5 --epsilon 30"


@pytest.fixture(autouse=True)
def frame(models):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"pay": random.normal(5e4, 1e4, 1000), "job": ["cook", "vet"] * 500})
    frame["tax"], frame["rich"] = 0.3 * frame["pay"], np.where(frame["pay"] > 5e4, "yes", "no")
    frame.loc[::20, "pay"] = None
    frame.to_csv("pay.csv", index=False)
    return frame


@pytest.mark.slow
def test_the_saved_weights_work_in_raw_units_and_hold_no_exact_mean(hushtorch, frame):
    run = hushtorch(f"train {LOOP} --label rich --fp-only --clip 2 --save w.safetensors")
    assert "at delta 1e-05; gradients clipped to 2" in run.out
    assert "pass --schema" in run.err
    assert 29.8 < run.json["privacy"]["epsilon"] <= 30
    assert run.json["accuracy"] > 0.8
    assert run.json["loss_by_epoch"] == [None] * 4
    fill = read_weights("w.safetensors").encoding.fills[0]
    hushtorch(f"train {LOOP} --label rich --public --epochs 1 --save again.safetensors")
    assert 0 < abs(fill - read_weights("again.safetensors").encoding.fills[0]) < 3000
    found = hushtorch("infer --model mlp --dataset pay.csv --load w.safetensors --public")
    assert found.json["accuracy"] > 0.8


@pytest.mark.slow
def test_a_regression_gives_its_error_in_the_labels_unit(hushtorch):
    run = hushtorch(f"train {LOOP} --label tax --task regression --fp-only --lr 0.1")
    assert "with noise" in run.out
    assert run.json["rmse"] < 2800


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--clip 2", "--clip needs --epsilon"),
        ("--epsilon 0", "--epsilon"),
        ("--epsilon 1 --delta 0.5", "delta must be a number from"),
        ("--epsilon 1 --checkpoint a", "accounted for as a whole"),
        ("--epsilon 1 --predictions p.csv", "the noise does not cover it"),
        ("--epsilon 1 --loss mse --public", "leave --loss out"),
        ("--epsilon 1 --model nets:normed --public --no-standardise", "mixes them"),
    ],
)
def test_what_it_cannot_cover_is_refused(hushtorch, flags, message):
    assert message in hushtorch(f"train {flags}", status=1).err
