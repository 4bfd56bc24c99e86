"""LEAF's files, and its reference models."""

import json
import math
import re

import pytest
import torch
from PIL import Image
from torch.nn import functional

from hushtorch import zoo
from hushtorch.errors import DataError, DataWarning, UsageError
from hushtorch.federated.clients import load_leaf

pytestmark = pytest.mark.filterwarnings("ignore:.*pass split=0.1")
ROWS = ([[1, 2], [3, 4]], [4.0, 0.0])


@pytest.fixture
def write(tmp_path):
    def write(users, /, name="train/a.json", encoding="utf-8", **changes):
        content = {
            "users": [*users],
            "num_samples": [len(y) for _, y in users.values()],
            "user_data": {user: {"x": x, "y": y} for user, (x, y) in users.items()},
        }
        path = tmp_path / "data" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(content | changes), encoding)
        return path

    return write


def test_files_are_merged_and_hierarchies_stay_with_their_users(write, tmp_path):
    write({"zoe": ROWS, "abe": ([[5, 6]], [1])}, hierarchies=["z", "a"])
    write({"max": ROWS}, "train/b.json", hierarchies=[["m", "n"]])
    write({"abe": ROWS, "zoe": ROWS}, "test/a.json")
    write({"val": ROWS}, "val/a.json", hierarchies=["v"])
    for path in (tmp_path, tmp_path / "data"):
        clients = load_leaf(path)
        assert dict(clients.sizes) == {"zoe": 2, "abe": 1, "max": 2}
        assert clients.hierarchies == {"zoe": "z", "abe": "a", "max": "m,n", "val": "v"}
        assert clients["abe"][0].tolist() == [[5, 6]]
        assert (list(clients.test), list(clients.val)) == (["abe", "zoe"], ["val"])
    with pytest.raises(UsageError, match="needs no split"):
        load_leaf(tmp_path, split=0.1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_float_labels_numeric_ids_and_a_byte_order_mark(write, encoding):
    clients = load_leaf(write({7: ROWS}, encoding=encoding))
    x, y = clients["7"]
    assert (x.dtype, y.dtype, y.tolist(), clients.classes) == (
        torch.float32,
        torch.int64,
        [4, 0],
        5,
    )


def test_without_a_train_folder_it_says_how_to_split(write, tmp_path, recwarn):
    write({"a": ROWS, "b": ROWS}, "test/mytest.json")
    assert dict(load_leaf(tmp_path, split=0.5).test.sizes) == {"a": 1, "b": 1}
    assert len(load_leaf(tmp_path, split=0.5, by="user").test) == 1 and not recwarn
    with pytest.warns(DataWarning, match="no train folder.*split=0.1.*--split"):
        clients = load_leaf(tmp_path)
    assert list(clients) == ["a", "b"] and clients.test is None


def test_a_user_with_no_samples_is_skipped(write):
    with pytest.warns(DataWarning, match="a.json: skipped client 'idle'"):
        assert list(load_leaf(write({"idle": ([], []), "a": ROWS}))) == ["a"]


@pytest.mark.parametrize(
    ("samples", "changes", "message"),
    [
        (ROWS, {"num_samples": [2]}, "has none"),
        (ROWS, {"hierarchies": ["h"]}, "has none"),
        (ROWS, {"user_data": {"ann": {"x": ROWS[0], "y": ROWS[1]}}}, "no lists"),
        (([[1, 2], [3]], [0, 0]), {}, "sample 2: x has 1 values"),
        (([[1, 2, 3]], [0]), {}, "sample 1: x has 3 values"),
        (([[1, 2]], [0, 0]), {}, "y has 2"),
        (([[1, "two"]], [0]), {}, "not a list of numbers"),
        (([[1, 2], [1, math.nan]], [0, 0]), {}, "sample 2: .*NaN"),
        (([[1, None]], [0]), {}, "null"),
        (([[1, 2]], [0.5]), {}, "0.5 is not a class"),
        (([[1, 2]], [-1]), {}, "out of range"),
        (([[1, 2]], [5.0]), {}, "out of range: the classes are 0 to 4"),
    ],
)
def test_bad_content_names_the_file_and_the_user(write, samples, changes, message):
    with pytest.raises(DataError, match=rf"a\.json.*user 'bob'.*{message}"):
        load_leaf(write({"ann": ROWS, "bob": samples}, **changes), classes=5)


def test_broken_files(write, tmp_path):
    path = write({"ann": ROWS, "bob": ROWS})
    write({"bob": ROWS}, "train/b.json")
    with pytest.raises(DataError, match=r"b\.json, user 'bob'.*also listed in .*a\.json"):
        load_leaf(tmp_path)
    for text, message in [(path.read_text()[:-20], "line 1.*user 'bob'"), ("[]", "not in LEAF")]:
        path.write_text(text)
        with pytest.raises(DataError, match=rf"a\.json.*{message}"):
            load_leaf(path)
    with pytest.raises(DataError, match="no file or folder"):
        load_leaf(tmp_path / "absent")


def test_femnist(write):
    clients = load_leaf(write({"w": ([[1.0] * 784] * 2, [3, 61])}))
    assert (clients.dataset, clients.classes) == ("femnist", 62)
    assert zoo.femnist_cnn()(clients["w"][0]).shape == (2, 62)
    with pytest.raises(DataError, match="62 is out of range"):
        load_leaf(write({"w": ([[1.0] * 784], [62])}))
    with pytest.raises(DataError, match="have 784"):
        load_leaf(write({"w": ROWS}), dataset="femnist")


def test_shakespeare_is_split_between_windows(write):
    text = "a" * 90 + "b" * 90
    windows = [text[at : at + 80] for at in range(100)], [*text[80:]]
    clients = load_leaf(write({"KING": windows}), split=0.5)
    (x, y), (test_x, _) = clients["KING"], clients.test["KING"]
    assert [{clients.vocabulary[n] for n in each.flatten()} for each in (x, y, test_x)] == [
        *({"a"}, {"a"}, {"b"})
    ]
    assert zoo.shakespeare_lstm()(x[:2]).shape == (2, 80)
    with pytest.raises(DataError, match="'KING', sample 2: x has 3 characters"):
        load_leaf(write({"KING": ([text[:80], "abc"], ["a", "b"])}))


def test_shakespeare_as_leaf_splits_it_by_sample(write, tmp_path, recwarn):
    """Its script drops the 79 test windows that overlap the last training one, but counts them."""
    text = "to be or not " * 85
    x, y = [text[at : at + 80] for at in range(1000)], [*text[80:1080]]
    write(dict.fromkeys("abc", (x[:900], y[:900])))
    write(dict.fromkeys("abc", (x[979:], y[979:])), "test/a.json", num_samples=[100] * 3)
    assert dict(load_leaf(tmp_path).test.sizes) == dict.fromkeys("abc", 21)
    (warning,) = recwarn
    assert re.search("wrong for 3 users.*says 100, and there are 21", str(warning.message))


def test_hierarchies_of_users_that_leafs_split_dropped(write):
    users = {"ann": ROWS, "one": ([], []), "bob": ROWS}
    path = write(users, users=["ann", "bob"], num_samples=[2, 2], hierarchies=["a", "o", "b"])
    with pytest.warns(DataWarning, match="skipped client 'one'"):
        assert load_leaf(path).hierarchies == {"ann": "a", "bob": "b"}


def test_files_that_are_not_read_are_named(write, tmp_path):
    for name in "train/a.json", "test/a.json", "all_data/a.json", "train/b.json.gz", "valid/a.json":
        write({"ann": ROWS}, name)
    with pytest.warns(DataWarning, match="not read 'data/train/b.json.gz', 'data/valid/'. LEAF"):
        load_leaf(tmp_path)


def tweets(*texts):
    return [["1", "Mon", "NO_QUERY", "ann", text, "training"] for text in texts], [1] * len(texts)


def test_sent140_has_the_vocabulary_of_its_training_set(write, tmp_path):
    write({"ann": tweets("Good, good day", "good " * 30 + "cut")})
    write({"ann": tweets("new day")}, "test/a.json")
    clients = load_leaf(tmp_path)
    assert clients.vocabulary == ("<PAD>", "<UNK>", "good", ",", "day")
    assert clients["ann"][0].tolist() == [[0] * 21 + [2, 3, 2, 4], [2] * 25]
    assert clients.test["ann"][0][0, -2:].tolist() == [1, 4]
    assert load_leaf(tmp_path, vocabulary_size=3)["ann"][0][0, -4:].tolist() == [2, 1, 2, 1]
    assert zoo.sent140_lstm(vocabulary=5)(clients["ann"][0]).shape == (2, 2)
    clients = load_leaf(write({"ann": tweets("one", "two")}), split=0.5)
    assert (clients["ann"][0][0, -1], clients.test["ann"][0][0, -1]) == (2, 1)


def test_the_bag_of_words_counts_known_words():
    model = zoo.sent140_bag_of_words(vocabulary=4)
    torch.nn.init.normal_(model.weight)
    expected = 2 * model.weight[2] + model.weight[3] + model.bias
    torch.testing.assert_close(model(torch.tensor([[0, 2, 1, 3, 2]]))[0], expected)


def test_celeba_loads_its_images_when_asked(write, tmp_path):
    write({"1": (["a.jpg", "b.png"], [0, 1])})
    with pytest.raises(DataError, match="img_align_celeba"):
        load_leaf(tmp_path)
    (folder := tmp_path / "data/raw/img_align_celeba").mkdir(parents=True)
    Image.new("RGB", (178, 218), "red").save(folder / "a.jpg")
    with pytest.raises(DataError, match=r"user '1', sample 2: there is no image 'b\.png'"):
        load_leaf(tmp_path)
    (folder / "b.png").touch()
    clients = load_leaf(tmp_path)
    Image.new("L", (20, 20)).save(folder / "b.png")
    x, _ = clients["1"]
    assert x.shape == (2, 3, 84, 84) and x[0, 0].min() > 0 > x[0, 1].max()
    assert zoo.celeba_cnn()(x).shape == (2, 2)


def test_reddit_has_a_sample_for_each_sequence(write):
    x = [[["<BOS>", "hi", "hi"], ["you", "<PAD>", "<PAD>"]]]
    targets = [["hi", "hi", "you"], ["<EOS>", "hi", "<PAD>"]]
    y = [{"target_tokens": targets, "count_tokens": [[1, 1, 1], [1, 0, 0]]}]
    clients = load_leaf(write({"u": (x, y)}))
    assert clients.vocabulary == ("<PAD>", "<UNK>", "hi", "<BOS>", "you") and clients.classes == 5
    assert [each.tolist() for each in clients["u"]] == [
        [[3, 2, 2], [4, 0, 0]],
        [[2, 2, 4], [1, 0, 0]],
    ]
    assert zoo.reddit_lstm(5)(clients["u"][0]).shape == (2, 5, 3)
    targets[1].pop()
    with pytest.raises(DataError, match=r"user 'u', sample 1.*3 tokens"):
        load_leaf(write({"u": (x, y)}))


def test_padding_and_unknown_words_are_never_correct():
    y = torch.tensor([[2, 1, 0], [0, 0, 0]])
    perfect = functional.one_hot(y, 4).transpose(1, 2).float()
    assert [each.tolist() for each in zoo.reddit_accuracy(perfect, y)] == [[1, 0], [2, 0]]
    word_loss = math.log(math.e + 3) - 1
    assert zoo.reddit_loss(perfect, y).item() == pytest.approx((word_loss + 0) / 2)


def test_the_models_have_leafs_sizes():
    def lstm(inputs, hidden):
        return 4 * hidden * (inputs + hidden + 2) + 4 * hidden * (2 * hidden + 2)

    sizes = {
        zoo.femnist_cnn: 26 * 32 + 801 * 64 + 3137 * 2048 + 2049 * 62,
        zoo.celeba_cnn: 28 * 32 + 3 * 289 * 32 + 4 * 64 + 1153 * 2,
        zoo.logistic_regression: 61 * 10,
        zoo.shakespeare_lstm: 80 * 8 + lstm(8, 256) + 257 * 80,
        zoo.sent140_lstm: 10_000 * 100 + lstm(100, 100) + 101 * 128 + 129 * 2,
        zoo.reddit_lstm: 10_000 * 256 + lstm(256, 256) + 257 * 10_000,
    }
    assert {make: sum(each.numel() for each in make().parameters()) for make in sizes} == sizes
