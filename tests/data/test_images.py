import pickle
import shutil
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

from hushtorch import data
from hushtorch.errors import DataError

IMAGENET_RED = torch.tensor([(1 - 0.485) / 0.229, -0.456 / 0.224, -0.406 / 0.225]).view(3, 1, 1)


def assert_red(image):
    torch.testing.assert_close(image, IMAGENET_RED.expand_as(image), atol=0.02, rtol=0)


def test_class_folders(tmp_path, write_images):
    write_images(tmp_path, "train/1.png", "bus/1.JPG", "bus/2.bmp", "bus/.hidden.png")
    (tmp_path / "bus/Thumbs.db").touch()
    splits = data.load(tmp_path)
    assert (splits.train.classes, splits.train.labels.tolist()) == (("bus", "train"), [0, 0, 1])
    assert (splits.train.shape, splits.test) == ((3, 8, 8), None)
    assert splits.train.place(1).endswith("bus/2.bmp")
    assert_red(splits.train[2][0])


@pytest.mark.parametrize("held_out", ["val", "test", "Validation"])
def test_splits_share_their_numbering(held_out, tmp_path, write_images):
    write_images(tmp_path, "train/ant/1.png", "train/bee/1.png", f"{held_out}/bee/1.png")
    assert data.load(tmp_path).test.labels.tolist() == [1]
    assert data.load(tmp_path / "train", test=tmp_path / held_out).test.labels.tolist() == [1]


def test_grey_images_have_one_channel_unless_some_have_colour(tmp_path, write_images):
    write_images(tmp_path, "10/a.png", "2/a.png", mode="L", colour=128)
    Image.fromarray(np.full((8, 8), 128 << 8, np.uint16)).save(tmp_path / "2/deep.png")
    examples = data.load(tmp_path).train
    assert (examples.shape, examples.labels.tolist()) == ((1, 8, 8), [10, 2, 2])
    assert torch.equal(examples[1][0], examples[2][0])
    assert data.load(write_images(tmp_path, "2/b.png")).train.shape == (3, 8, 8)


def test_other_sizes_need_an_image_size_and_are_cropped_to_the_centre(tmp_path, write_images):
    write_images(tmp_path, "a/1.png")
    wide = Image.new("RGB", (60, 20), "blue")
    wide.paste("red", (20, 0, 40, 20))
    wide.save(tmp_path / "a/2.png")
    with pytest.raises(DataError, match=r"2\.png is 60x20 pixels, .* Set an image size"):
        data.load(tmp_path)
    image, _ = data.load(tmp_path, image_size=4).train[1]
    assert image.shape == (3, 4, 4)
    assert_red(image)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff"])
def test_a_photograph_is_turned_upright(suffix, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (16, 8)).save(path := tmp_path / f"photo.{suffix}", exif=exif)
    examples = data.load(path, labelled=False).train
    assert examples.shape == examples[0].shape == (3, 16, 8)


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp"])
@pytest.mark.parametrize("keep", [0, 20, -100])
def test_load_finds_a_truncated_image(suffix, keep, tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    Image.fromarray(noise).save(path := tmp_path / f"bad.{suffix}")
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(DataError, match=rf"bad\.{suffix} is cut short"):
        data.load(tmp_path, labelled=False)


def test_loose_images_have_no_labels(tmp_path, write_images):
    write_images(tmp_path, "1.png", "a/2.png")
    examples = data.load(tmp_path, labelled=False).train
    assert (len(examples), examples.labels) == (2, None)
    with pytest.raises(DataError, match=r"1\.png has no label"):
        data.load(tmp_path)


@pytest.fixture
def tiny_imagenet(tmp_path, write_images):
    names = ["train/n01/images/a", "train/n02/images/b", "val/images/v0", "val/images/v1"]
    names = [f"{name}.JPEG" for name in (*names, "test/images/t")]
    root = write_images(tmp_path / "tiny-imagenet-200", *names, size=(64, 64), mode="L")
    (root / "val/val_annotations.txt").write_text(
        "v1.JPEG\tn01\t0\t0\t9\t9\nv0.JPEG\tn02\t0\t0\t9\t9\n"
    )
    return root


@pytest.mark.parametrize("zipped", [False, True])
def test_tiny_imagenet(zipped, tiny_imagenet, tmp_path):
    if zipped:
        shutil.make_archive(tiny_imagenet, "zip", tmp_path, tiny_imagenet.name)
        shutil.rmtree(tiny_imagenet)
    splits = data.load("tiny-imagenet", data_dir=tmp_path)
    assert (splits.train.labels.tolist(), splits.test.labels.tolist()) == ([0, 1], [1, 0])
    assert splits.test.shape == (3, 64, 64)
    copy = pickle.loads(pickle.dumps(splits.test))  # As a DataLoader's workers may get it.
    assert torch.equal(copy[0][0], splits.test[0][0])


def test_annotations_and_images_must_agree(tiny_imagenet):
    (tiny_imagenet / "val/images/v1.JPEG").rename(tiny_imagenet / "val/images/v2.JPEG")
    with pytest.raises(DataError, match=r"no line for v2\.JPEG"):
        data.load(tiny_imagenet)
    (tiny_imagenet / "val/images/v2.JPEG").unlink()
    with pytest.raises(DataError, match=r"lists v1\.JPEG, which is missing"):
        data.load(tiny_imagenet)


def test_hymenoptera(tmp_path, write_images):
    names = ["train/ants/1.jpg", "train/bees/1.jpg", "val/bees/1.jpg"]
    write_images(tmp_path / "hymenoptera_data", *names, size=(50, 30))
    image, label = data.load("hymenoptera", data_dir=tmp_path).test[0]
    assert (image.shape, label) == ((3, 224, 224), 1)
    assert_red(image)


def test_cifar_as_images_is_not_taken_for_another_set(tmp_path, write_images):
    write_images(tmp_path, "train/cat/1.png", "test/dog/1.png", size=(32, 32))
    image, label = data.load("cifar10", data_dir=tmp_path).test[0]
    assert (image[:, 0, 0].tolist(), label) == ([1, -1, -1], 5)
    for name in ("hymenoptera", "tiny-imagenet"):
        with pytest.raises(DataError, match=f"{name} is not in"):
            data.load(name, data_dir=tmp_path)


def test_a_zip_writes_nothing_and_is_checked(tmp_path, write_images):
    image = write_images(tmp_path, "1.png") / "1.png"
    archive = tmp_path / "inside/set.zip"
    archive.parent.mkdir()
    with zipfile.ZipFile(archive, "w") as file:
        for name in ("set/a/1.png", "../escaped.png", "__MACOSX/set/a/1.png"):
            file.writestr(name, image.read_bytes())
    assert data.load(archive).train.classes == ("a",)
    assert set(tmp_path.rglob("*")) == {image, archive, archive.parent}
    archive.write_bytes(archive.read_bytes()[:-30])
    with pytest.raises(DataError, match=r"set\.zip is cut short"):
        data.load(archive)
