import io
import os
import pickle
import shutil
import struct
import tarfile

import numpy as np
import pytest
import torch

from hushtorch import data
from hushtorch.errors import DataError

IMAGES = np.random.default_rng(0).integers(256, size=(2, 3072), dtype=np.uint8)
LABELS = [3, 9]
BATCHES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
BINARY = np.column_stack([np.uint8(LABELS), IMAGES]).tobytes()
# Opcode by opcode, as Python 2 wrote the official batches.
PYTHON_2 = (
    b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
    b"(K\x01K\x02M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
    b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T"
    + struct.pack("<I", IMAGES.size)
    + IMAGES.tobytes()
    + b"tbU\x06labels](K\x03K\x09eu."
)
CONTENTS = {
    "binary": BINARY,
    "python 2": PYTHON_2,
    **{f"protocol {n}": pickle.dumps({b"data": IMAGES, b"labels": LABELS}, n) for n in (2, 4, 5)},
    "fortran": pickle.dumps({"data": np.asfortranarray(IMAGES), "labels": LABELS}),
}


def write(root, content, packed=False):
    is_binary = content is BINARY
    folder = root / f"cifar-10-batches-{'bin' if is_binary else 'py'}"
    folder.mkdir()
    for name in BATCHES:
        (folder / (name + ".bin" * is_binary)).write_bytes(content)
    if not packed:
        return folder
    archive = root / f"cifar-10-{'binary' if is_binary else 'python'}.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(folder, folder.name)
    shutil.rmtree(folder)
    return archive


def test_the_python_2_sample_is_a_real_pickle():
    assert (pickle.loads(PYTHON_2, encoding="bytes")[b"data"] == IMAGES).all()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("version", CONTENTS)
def test_every_version_gives_the_same(version, packed, tmp_path, everything):
    path = write(tmp_path, CONTENTS[version], packed)
    for splits in (data.load("cifar10", data_dir=tmp_path), data.load(path), data.load(tmp_path)):
        inputs, labels = everything(splits.test)
        torch.testing.assert_close(inputs, torch.from_numpy(IMAGES).view(2, 3, 32, 32) / 127.5 - 1)
        assert [splits.test.classes[label] for label in labels] == ["cat", "truck"]
        assert len(splits.train) == 10


class Runs:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("route", ["os", "eval", "numpy", "object array"])
def test_a_hostile_batch_runs_nothing(route, tmp_path):
    proof = str(tmp_path / "proof.npy")
    payload = {
        "os": Runs(os.mkdir, (proof,)),
        "eval": Runs(eval, (f"open({proof!r}, 'w')",)),
        "numpy": Runs(np.save, (proof, 1)),
        "object array": np.array([Runs(os.mkdir, (proof,))]),
    }[route]
    folder = write(tmp_path, pickle.dumps({b"data": payload, b"labels": LABELS}))
    with pytest.raises(DataError, match=r"data_batch_1 asks to run .* Nothing was run"):
        data.load(folder)
    assert list(tmp_path.iterdir()) == [folder]


def test_an_archive_writes_nothing(tmp_path):
    archive = tmp_path / "inside/cifar-10-binary.tar.gz"
    archive.parent.mkdir()
    with tarfile.open(archive, "w:gz") as tar:
        member = tarfile.TarInfo("../test_batch.bin")
        member.size = len(BINARY)
        tar.addfile(member, io.BytesIO(BINARY))
    assert len(data.load(archive).test) == 2
    assert set(tmp_path.rglob("*")) == {archive, archive.parent}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("test_batch.bin", BINARY[:-1], "multiple of 3073"),
        ("test_batch.bin", b"", "0 labels"),
        ("test_batch.bin", b"\x0a" + BINARY[1:], "from 0 to 9"),
        ("test_batch", PYTHON_2[:-20], "cut short"),
        ("test_batch", pickle.dumps({"data": IMAGES, "labels": [1]}), "1 labels"),
        ("test_batch", pickle.dumps({"data": IMAGES / 2, "labels": LABELS}), "not bytes"),
        (
            "test_batch",
            pickle.dumps({"data": IMAGES.astype(object), "labels": LABELS}),
            "not bytes",
        ),
        ("data_batch_2", PYTHON_2, "lacks data_batch_1"),
    ],
    ids=range(8),
)
def test_broken_batches(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        data.load(tmp_path)


@pytest.mark.parametrize("keep", [0, 100, -4])
def test_a_truncated_archive(keep, tmp_path):
    archive = write(tmp_path, BINARY, packed=True)
    archive.write_bytes(archive.read_bytes()[:keep])
    with pytest.raises(DataError, match=r"binary\.tar\.gz is cut short"):
        data.load("cifar10", data_dir=tmp_path)
