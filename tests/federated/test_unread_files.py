"""A folder's reader takes what it can, and names what it does not."""

import pytest
from PIL import Image

from hushtorch import data
from hushtorch.cli.main import main
from hushtorch.errors import DataError, DataWarning
from hushtorch.federated.clients import load_csv_folder

pytestmark = pytest.mark.filterwarnings("error::hushtorch.errors.DataWarning")
TABLE = "age,dose,outcome\n1,2,well\n3,4,ill\n"
README = "Three hospitals, 2024\n\nExported on 3 May, by the ward's office.\n1. age\n2. dose\n"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (4, 4)).save(folder / name)
        else:
            (folder / name).write_text(content)
    return folder


def test_text_tables_are_clients_and_a_readme_is_not(tmp_path):
    east = "outcome\tdose\tage\nwell\t6\t5\n"
    files = {"north.csv": TABLE, "east.TXT": east, "west.dat": TABLE, "README.txt": README}
    clients = load_csv_folder(write(tmp_path, files))
    assert dict(clients.sizes) == {"north": 2, "east": 1, "west": 2}
    assert [each.tolist() for each in clients["east"]] == [[[5, 6]], [1]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("south.ods", "PK\0", "did not read 'south.ods'.*Save a spreadsheet as CSV"),
        ("south.xlsx", "PK\0", "not read as a client.*not an Excel workbook"),
        ("notes.txt", README, "did not read 'notes.txt'"),
        ("south.dat", "\0\1", "did not read 'south.dat'"),
        ("validation/south.csv", TABLE, "did not read 'validation/'"),
        ("test/south.npz", "PK", "did not read 'test/south.npz'"),
        ("log.txt", "1 0.9 0\n2 0.7 1\n", "log.txt is not read as a client.*no header"),
        ("south.txt", TABLE.replace("dose", "bmi"), "not read as a client.*north.csv has 'dose'"),
        ("south.txt", TABLE + "5,6,ill\nx,1,ill\n", "not read as a client.*row 5"),
        ("south.txt", "who,age,dose,outcome\nann,1,2,ill\n", "not read as a client.*'who'"),
        ("north.txt", TABLE, "not read as a client.*the same client"),
    ],
)
def test_what_is_not_read_is_named(tmp_path, name, content, message):
    with pytest.warns(DataWarning, match=message):
        assert [*load_csv_folder(write(tmp_path, {"north.csv": TABLE, name: content}))] == ["north"]


def test_tables_beside_a_train_folder_are_named(tmp_path):
    with pytest.warns(DataWarning, match="did not read 'south.csv'"):
        load_csv_folder(write(tmp_path, {"train/north.csv": TABLE, "south.csv": TABLE}))


def test_with_no_csv_file_a_fault_is_an_error(tmp_path):
    with pytest.raises(DataError, match=r"no CSV files.*'north\.ods'.*Save a spreadsheet"):
        load_csv_folder(write(tmp_path, {"north.ods": "PK"}))
    write(tmp_path, {"a.txt": TABLE, "b.txt": TABLE.replace("dose", "bmi")})
    with pytest.warns(DataWarning, match="ods"), pytest.raises(DataError, match="columns differ"):
        load_csv_folder(tmp_path)


def test_an_image_folder_names_other_files_and_folders(tmp_path):
    files = dict.fromkeys(["train/cat/a.png", "val/cat/b.png", "test/c.png"])
    data.load(write(tmp_path, files | {"train/cat/boxes.txt": "", "train/cat/Thumbs.db": ""}))
    write(tmp_path, dict.fromkeys(["train/cat/d.gif", "more/cat/e.png", "more/cat/f.png"]))
    with pytest.warns(DataWarning, match="did not read 'more/', 'train/cat/d.gif'. Images"):
        assert len(data.load(tmp_path).train) == 1


def test_the_command_tells_text_tables_from_an_image_folders_boxes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    texts = dict.fromkeys(["texts/a.txt", "texts/b.txt"], TABLE) | {"texts/README.txt": README}
    images = dict.fromkeys(["images/cat/a.png", "images/dog/b.png"])
    write(tmp_path, texts | images | {"images/boxes.txt": "1 2 3\n4 5 6\n"})
    for source in "texts", "images --clients 2":
        assert not main(f"federate --num-rounds 1 --split 0 --data {source}".split())
        assert "2 clients with" in capsys.readouterr().out


@pytest.mark.parametrize(
    "source", ["texts", "texts/a.txt --clients 2", pytest.param("play.txt", marks=pytest.mark.slow)]
)
def test_the_commands_encoding_reaches_every_text_file(source, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts").mkdir()
    play = "".join(f"{name}:\n{'words ' * 14}\n\n" for name in ("ONE", "TWO"))
    for name, text in {"texts/a.txt": TABLE, "texts/b.txt": TABLE, "play.txt": play}.items():
        (tmp_path / name).write_text(text, "utf-16")
    assert not main(f"federate --num-rounds 1 --split 0 --encoding utf-16 --data {source}".split())
    assert "2 clients with" in capsys.readouterr().out
