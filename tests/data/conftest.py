import gzip
import struct
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from hushtorch.data.catalogue import SETS


@pytest.fixture(autouse=True)
def no_mirrors(monkeypatch, tmp_path):
    """So that no test reaches a real host or the user's own cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name, named in SETS.items():
        monkeypatch.setitem(SETS, name, replace(named, mirrors=(f"{tmp_path.as_uri()}/nowhere/",)))


@pytest.fixture
def everything():
    return lambda examples: examples.batch(torch.arange(len(examples)))


@pytest.fixture
def write_idx():
    """Makes the four files, with 6 and 3 images. Returns the training images."""

    def write(folder, suffix=".gz"):
        folder.mkdir(parents=True, exist_ok=True)
        images = np.random.default_rng(0).integers(256, size=(6, 28, 28), dtype=np.uint8)
        for split, count in (("train", 6), ("t10k", 3)):
            labels = np.arange(count, dtype=np.uint8)
            for kind, array in (("images-idx3", images[:count]), ("labels-idx1", labels)):
                header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
                content = header + array.tobytes()
                content = gzip.compress(content) if suffix else content
                (folder / f"{split}-{kind}-ubyte{suffix}").write_bytes(content)
        return torch.from_numpy(images)

    return write


@pytest.fixture
def write_images():
    def write(root, *names, size=(8, 8), mode="RGB", colour="red"):
        for name in names:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            Image.new(mode, size, colour).save(root / name)
        return root

    return write


@pytest.fixture
def table(tmp_path):
    def write(content, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write
