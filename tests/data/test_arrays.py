import numpy as np
import pytest
import torch

from hushtorch import data
from hushtorch.errors import DataError

X = np.arange(6.0).reshape(3, 2) / 2
Y = np.array([2, 0, 1])


@pytest.fixture
def saved(tmp_path):
    def save(**arrays):
        np.savez(tmp_path / "set.npz", **arrays)
        return tmp_path / "set.npz"

    return save


@pytest.mark.parametrize("keys", ["x y", "X y", "data labels", "images labels", "arr_0 arr_1"])
def test_the_usual_keys(keys, saved, everything):
    splits = data.load(saved(**dict(zip(keys.split(), (X, Y), strict=True))))
    assert [each.tolist() for each in everything(splits.train)] == [X.tolist(), Y.tolist()]
    assert splits.test is None


@pytest.mark.parametrize(
    "keys", ["x_train y_train x_test y_test", "train_images train_labels val_images val_labels"]
)
def test_a_file_with_both_splits(keys, saved):
    splits = data.load(saved(**dict(zip(keys.split(), (X, Y, X[:1], Y[:1]), strict=True))))
    assert (splits.train.labels.tolist(), splits.test.labels.tolist()) == ([2, 0, 1], [2])


@pytest.mark.parametrize(
    "labels",
    [
        Y.astype(">f4"),
        Y[:, None],
        np.eye(3)[Y],
        np.array(["c", "a", "b"]),
        np.array([b"c", b"a", b"b"]),
    ],
)
def test_forms_of_labels(labels, saved):
    assert data.load(saved(x=X, y=labels)).train.labels.tolist() == Y.tolist()


def test_npy_is_a_table_or_unlabelled_inputs(tmp_path, everything):
    np.save(path := tmp_path / "set.npy", np.column_stack([Y, X]))
    assert everything(data.load(path, label=1).train)[0].tolist() == X.tolist()
    assert data.load(path, labelled=False).train.shape == (3,)
    with pytest.raises(DataError, match=r"row 1 .* label 0\.5 is not a whole number"):
        data.load(path)


def test_bytes_are_images_in_either_order_of_axes(saved, everything):
    images = np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)
    expected = torch.from_numpy(images).permute(0, 3, 1, 2) / 127.5 - 1
    for array in (images, images.transpose(0, 3, 1, 2)):
        torch.testing.assert_close(everything(data.load(saved(x=array, y=Y)).train)[0], expected)
    grey = data.load(saved(x=images[..., 0], y=Y), image_size=8).train
    assert grey.shape == grey[0][0].shape == (1, 8, 8)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "y": Y[:2]}, r"3 inputs, and labels of shape \(2,\)"),
        ({"x": np.where(X == 1.5, np.nan, X), "y": Y}, r"row 2 \(index 1\), value 2: .* NaN"),
        ({"x": X, "y": Y.astype(object)}, "Python objects"),
        ({"x": X.astype(str), "y": Y}, "real numbers"),
        ({"x": X[:0], "y": Y[:0]}, "real numbers"),
        ({"x": X, "extra": Y}, "no labels"),
        ({"a": X, "b": Y}, "'a', 'b', and it is not clear"),
        ({"x_train": X, "y_train": Y, "x_test": X[:, :1], "y_test": Y}, r"shape \(1,\)"),
    ],
)
def test_refusals(arrays, message, saved):
    with pytest.raises(DataError, match=message):
        data.load(saved(**arrays))


@pytest.mark.parametrize("keep", [0, 3, 60, -5])
def test_truncated_files(keep, saved, tmp_path):
    np.save(tmp_path / "set.npy", X)
    for path in (tmp_path / "set.npy", saved(x=X, y=Y)):
        path.write_bytes(path.read_bytes()[:keep])
        with pytest.raises(DataError, match=f"{path.name} is cut short"):
            data.load(path)
