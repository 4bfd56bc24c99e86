"""Clients from plays and from tables."""

import pytest

from hushtorch.errors import DataError, DataWarning
from hushtorch.federated.clients import load_csv, load_csv_folder, shakespeare

PLAY = """\
A title

ROMEO:
It is the east,
And I say this:
the sun.

First Maid:
Ay, isn't it so?

ROMEO:
She speaks.
"""
ROMEO = "It is the east, And I say this: the sun. She speaks."


def spelled(clients, numbers):
    return "".join(clients.vocabulary[number] for number in numbers)


def text_of(clients, x, y):
    return spelled(clients, [*x[0], *y])


@pytest.mark.parametrize(
    "content",
    [
        PLAY.encode(),
        PLAY.replace("\n", " \r\n").encode("utf-8-sig"),
        PLAY.replace("speaks", "sp\N{LATIN SMALL LETTER E WITH GRAVE}aks").encode(),
        PLAY.replace("'", "\N{RIGHT SINGLE QUOTATION MARK}").encode(),
        PLAY.replace("ROMEO:\n", "ROMEO: ").encode(),
    ],
)
def test_a_play_has_a_client_for_each_speaker(tmp_path, content):
    (tmp_path / "play.txt").write_bytes(content)
    clients = shakespeare(tmp_path / "play.txt", window=8, test_fraction=0)
    texts = {speaker: text_of(clients, *pair) for speaker, pair in clients.items()}
    assert texts == {"ROMEO": ROMEO, "First Maid": "Ay, isn't it so?"}
    assert clients.classes == len(set(clients.vocabulary)) == 80


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_play_in_another_encoding_needs_the_option(tmp_path, encoding):
    (path := tmp_path / "play.txt").write_text(PLAY.replace("'", "\u2019"), encoding)
    with pytest.raises(DataError, match="encoding="):
        shakespeare(path)
    clients = shakespeare(path, window=8, test_fraction=0, encoding=encoding)
    assert text_of(clients, *clients["First Maid"]) == "Ay, isn't it so?"


@pytest.mark.parametrize("stride", [1, 3, 8, 9])
def test_no_character_is_in_both_sets(tmp_path, stride):
    letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"
    (tmp_path / "play.txt").write_text(f"ONE:\n{letters}\n")
    clients = shakespeare(tmp_path / "play.txt", window=8, stride=stride, test_fraction=0.3)
    train, test = (
        {*x.flatten().tolist(), *y.tolist()} for x, y in (clients["ONE"], clients.test["ONE"])
    )
    assert train and test and not train & test
    assert len(train | test) > len(letters) - 2 * stride


def test_speakers_who_say_too_little_are_skipped(tmp_path):
    (path := tmp_path / "play.txt").write_text(PLAY + ROMEO * 4)
    with pytest.warns(DataWarning, match="'First Maid', with fewer than 81"):
        clients = shakespeare(path)
    assert list(clients) == ["ROMEO"] and clients["ROMEO"][0].shape[1] == 80
    for text, message in [(PLAY, "no speaker has the 81"), ("Only prose.", "no speakers")]:
        path.write_text(text)
        with pytest.raises(DataError, match=message):
            shakespeare(path)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "north.csv").write_text("age,dose,outcome\n1,2,well\n3,4,well\n")
    return tmp_path


def test_tables_are_matched_by_column_name_and_share_their_classes(folder):
    (folder / "south.CSV").write_text("\ufeffOutcome;Dose;Age\nill;6,5;5\nwell;8;7\n")
    (folder / "._north.csv").write_bytes(b"\0")
    clients = load_csv_folder(folder)
    assert {k: (x.tolist(), y.tolist()) for k, (x, y) in clients.items()} == {
        "north": ([[1, 2], [3, 4]], [1, 1]),
        "south": ([[5, 6.5], [7, 8]], [0, 1]),
    }
    assert (clients.class_names, clients.columns) == (("ill", "well"), ("age", "dose"))
    assert dict(load_csv_folder(folder, split=0.5).test.sizes) == {"north": 1, "south": 1}


@pytest.mark.parametrize("content", ["", "age,dose,outcome\n", "Title\n\nage,dose,outcome\n,,\n"])
def test_a_table_with_no_rows_is_skipped(folder, content):
    (folder / "east.csv").write_text(content)
    with pytest.warns(DataWarning, match="east.csv"):
        assert list(load_csv_folder(folder)) == ["north"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("age,outcome\n1,ill\n", "north.csv has 'dose'. Give .*south.csv the same"),
        ("age,dose,size,outcome\n1,2,3,ill\n", "south.csv has 'size'. Give .* as .*north.csv"),
        ("age,dose,outcome\n1,2,Well\n", "south.csv, row 2.*also written 'well'"),
        ("age,dose,outcome\n1,2,ill\n1,x,ill\n", "south.csv, row 3, column 2"),
    ],
)
def test_tables_that_disagree_are_named(folder, content, message):
    (folder / "south.csv").write_text(content)
    with pytest.raises(DataError, match=message):
        load_csv_folder(folder)


def test_the_label_is_not_guessed_where_the_last_columns_differ(tmp_path):
    (tmp_path / "a.csv").write_text("ill,age\n1,30\n")
    (tmp_path / "b.csv").write_text("age,ill\n40,0\n")
    with pytest.raises(DataError, match="either may be the label"):
        load_csv_folder(tmp_path)
    assert load_csv_folder(tmp_path, label="ill")["a"][0].item() == 30
    (tmp_path / "a.csv").write_text("ill,age\nyes,30\n")
    (tmp_path / "b.csv").write_text("age,ill\n40,no\n")
    assert load_csv_folder(tmp_path).class_names == ("no", "yes")


def test_train_and_test_folders_of_tables(tmp_path):
    for name, label in [("train", 1), ("test", 2.0)]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "007.csv").write_text(f"a,label\n5,{label}\n")
    clients = load_csv_folder(tmp_path)
    assert (clients["007"][1].item(), clients.test["007"][1].item(), clients.classes) == (1, 2, 3)


def test_one_table_with_a_column_of_clients(tmp_path):
    (path := tmp_path / "all.csv").write_text("age,outcome,site\n1,ill,b\n\n2,well,007\n3,ill,b\n")
    clients = load_csv(path, "site")
    assert {k: x.tolist() for k, (x, _) in clients.items()} == {"007": [[2]], "b": [[1], [3]]}
    with pytest.raises(DataError, match="needs one column 'town'"):
        load_csv(path, "town")
    path.write_text("site,age,outcome\nb,1,ill\n,2,ill\n")
    with pytest.raises(DataError, match=r"row 3, column 1 .* no client"):
        load_csv(path, "site")
