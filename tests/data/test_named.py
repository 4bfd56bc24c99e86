import gzip
import hashlib
import socket
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import torch

from hushtorch import data
from hushtorch.data import download
from hushtorch.data.catalogue import SETS
from hushtorch.errors import DataError

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("subfolder", ["", "mnist", "MNIST/raw"])
def test_mnist_is_found_and_normalised(subfolder, suffix, tmp_path, write_idx, everything):
    images = write_idx(tmp_path / subfolder, suffix)
    for splits in (data.load("mnist", data_dir=tmp_path), data.load(tmp_path / subfolder)):
        inputs, labels = everything(splits.train)
        torch.testing.assert_close(inputs, (images[:, None] / 255 - 0.1307) / 0.3081)
        assert (labels.tolist(), len(splits.test)) == ([0, 1, 2, 3, 4, 5], 3)


def test_fashion_mnist_in_the_default_folder(tmp_path, write_idx):
    write_idx(tmp_path / "cache/hushtorch/FashionMNIST/raw")
    examples = data.load("fashion-mnist").train
    assert (examples.classes[1], examples.labels.tolist()) == ("Trouser", [0, 1, 2, 3, 4, 5])


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        ("", lambda content: content[:-1], "header promises 4720"),
        ("", lambda content: content[:6], "does not start like one"),
        ("", lambda content: b"<html>" + content, "does not start like one"),
        (".gz", lambda content: content[:-9], "cut short"),
    ],
)
def test_broken_idx_files(suffix, damage, message, tmp_path, write_idx):
    write_idx(tmp_path, suffix)
    path = tmp_path / (IMAGES + suffix)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DataError, match=f"{IMAGES}.*{message}"):
        data.load("mnist", data_dir=tmp_path)


def test_mismatched_and_missing_idx_files(tmp_path, write_idx):
    write_idx(tmp_path, "")
    (tmp_path / LABELS).write_bytes((tmp_path / "t10k-labels-idx1-ubyte").read_bytes())
    with pytest.raises(DataError, match=r"has 6 images, .* has 3 labels"):
        data.load("mnist", data_dir=tmp_path)
    (tmp_path / LABELS).unlink()
    with pytest.raises(DataError, match=f"only part of mnist. Put {LABELS}"):
        data.load("mnist", data_dir=tmp_path)
    with pytest.raises(DataError, match=f"lacks {LABELS}"):
        data.load(tmp_path)


@pytest.mark.parametrize("name", data.NAMES)
def test_offline_the_error_says_which_files_to_put_where(name, tmp_path):
    with pytest.raises(DataError) as caught:
        data.load(name, data_dir=tmp_path)
    assert f"Put these files in {tmp_path / name}:" in str(caught.value)
    assert all(f"/{each.name}\n" in str(caught.value) for each in SETS[name].downloads)
    assert list(tmp_path.iterdir()) == []


@pytest.fixture
def published(tmp_path, write_idx, monkeypatch):
    """A folder on a loopback server, as the second of two mirrors of a small MNIST."""
    write_idx(folder := tmp_path / "served/good")
    downloads = tuple(
        replace(each, checksum=hashlib.md5(gzip.decompress(path.read_bytes())).hexdigest())
        for each in SETS["mnist"].downloads
        for path in [folder / each.name]
    )
    monkeypatch.setenv("no_proxy", "*")
    handler = partial(SimpleHTTPRequestHandler, directory=folder.parent)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        mirrors = tuple(f"http://127.0.0.1:{server.server_port}/{at}/" for at in ("gone", "good"))
        named = replace(SETS["mnist"], mirrors=mirrors, downloads=downloads)
        monkeypatch.setitem(SETS, "mnist", named)
        yield folder
        server.shutdown()


def test_a_set_is_downloaded_once(published, tmp_path):
    assert len(data.load("mnist", data_dir=tmp_path / "new").train) == 6
    for path in published.iterdir():
        path.unlink()
    assert len(data.load("mnist", data_dir=tmp_path / "new").train) == 6


def test_a_bad_download_leaves_nothing_and_the_next_resumes(published, tmp_path):
    good = (labels := published / f"{LABELS}.gz").read_bytes()
    labels.write_bytes(gzip.compress(b"something else"))
    with pytest.raises(DataError, match="md5 checksum is not"):
        data.load("mnist", data_dir=tmp_path)
    assert [path.name for path in (tmp_path / "mnist").iterdir()] == [f"{IMAGES}.gz"]
    labels.write_bytes(good)
    (published / f"{IMAGES}.gz").unlink()
    assert len(data.load("mnist", data_dir=tmp_path).train) == 6


def test_the_real_mnist_is_not_taken_for_fashion_mnist(published):
    with pytest.raises(DataError, match="fashion-mnist is not in"):
        data.load("fashion-mnist", data_dir=published)


def test_a_silent_server_times_out(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as server:
        mirrors = (f"http://127.0.0.1:{server.getsockname()[1]}/",)
        monkeypatch.setitem(SETS, "cifar10", replace(SETS["cifar10"], mirrors=mirrors))
        with pytest.raises(DataError, match="timed out"):
            data.load("cifar10", data_dir=tmp_path)
