"""What `--data` names, as clients."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hushtorch import data
from hushtorch.cli.federate import own_data
from hushtorch.cli.options import class_names, flag, given
from hushtorch.cli.printing import note
from hushtorch.data.loading import holds_a_data_set
from hushtorch.data.parts import reading
from hushtorch.data.table_files import is_table
from hushtorch.errors import DataError, UsageError
from hushtorch.federated import clients as readers
from hushtorch.federated.clients import Clients
from hushtorch.federated.clients.files import files_in
from hushtorch.federated.clients.leaf_files import find_files, nothing_found
from hushtorch.federated.clients.plays import is_play
from hushtorch.federated.clients.table_folders import find_tables

_TABLE = ("label", "classes", "decimal", "drop", "columns", "schema", "encoding", "sheet", "task")
_OWN = (*own_data.PARTITIONING, "classes", "task")
_DATA_SET = (*_TABLE, *own_data.PARTITIONING, "data_dir", "test_data", "image_size")
EVERY_FLAG = (*_DATA_SET, "beta", "images", "vocabulary", "vocabulary_size", "stride")
_USUAL_SPLIT = 0.1


def load_clients(options: Namespace) -> Clients:
    options.data = options.data or _leafs_own_folder(options.dataset)
    options.data = _only_text_in(Path(options.data)) or options.data
    kind, load, flags = _reader(options)
    for name in given(options, *EVERY_FLAG):
        if name not in flags:
            raise UsageError(f"{flag(name)} does not apply to {options.data}, which is {kind}")
    clients = load(options)
    if options.hold_out:
        clients = clients.hold_out(options.hold_out, options.seed)
    is_scored = options.eval_every != 0 and (clients.test or clients.val or clients.held_out)
    is_noisy = options.dp or options.epsilon
    if is_noisy and is_scored and options.data not in data.NAMES and load is not _synthetic:
        note("Epsilon covers only the training samples. Scores on the other samples are exact.")
    return clients


def _leafs_own_folder(dataset: str | None) -> str:
    """LEAF's command runs in its models folder, beside its data folder."""
    if dataset is None:
        raise UsageError("name the clients' data with --data. To try it out: --data synthetic")
    places = [Path("..", "data", dataset), Path("data", dataset), Path(dataset)]
    if found := next((place for place in places if find_files(place)[1]), None):
        return str(found.absolute())
    raise DataError(f"there is no {dataset} in ../data, ./data or here: name it with --data")


def _only_text_in(folder: Path) -> str | None:
    """A folder that holds nothing but one text file stands for that file."""
    texts = files_in(folder, ".txt")
    return str(texts[0]) if texts and len([*folder.iterdir()]) == 1 else None


def _reader(options: Namespace) -> tuple[str, Callable[[Namespace], Clients], tuple[str, ...]]:
    path = Path(options.data).expanduser()
    if own_data.is_function(options.data):
        return "a function", _function, _OWN
    if path.suffix.lower() == ".npz" and own_data.has_tokens(path):
        return "a file of tokens", _tokens, (*_OWN, "test_data")
    if options.data == "synthetic" and not find_files(path)[1]:
        return "generated", _synthetic, ("alpha", "beta", "clients", "classes")
    if options.data not in data.NAMES:
        if path.suffix.lower() == ".txt" and path.is_file() and _is_play(path, options):
            return "a play", _play, ("stride", "encoding")
        if (
            path.is_dir()
            and not options.partition
            and _has_tables(path, options)
            and not _is_leaf(path)
        ):
            return "a folder of clients' tables", _tables, _TABLE
        if options.dataset or (_is_leaf(path) and not options.partition):
            return "in LEAF's format", _leaf, ("classes", "images", "vocabulary", "vocabulary_size")
        if path.is_dir() and not options.partition and any(map(_is_leaf, path.glob("*/"))):
            raise nothing_found(path)
    return "a data set to partition", _data_set, _DATA_SET


def _is_leaf(path: Path) -> bool:
    if path.is_file():
        return path.suffix.lower() == ".json"
    sets = find_files(path)[1]
    is_a_note = "" in sets and find_tables(path, only_csv=True)  # One beside the tables.
    return bool(sets) and not is_a_note


def _has_tables(folder: Path, options: Namespace) -> bool:
    """Text files of numbers also come with images, as their labels or boxes."""
    if find_tables(folder, only_csv=True):
        return True
    return bool(find_tables(folder, encoding=options.encoding)) and not holds_a_data_set(folder)


def _is_play(path: Path, options: Namespace) -> bool:
    return options.dataset == "shakespeare" or (
        not options.partition and is_play(path, options.encoding)
    )


def _leaf(options: Namespace) -> Clients:
    return readers.load_leaf(
        options.data,
        split=options.split or None,
        by=options.split_by,
        classes=_class_count(options),
        vocabulary=_words(options),
        **given(options, "dataset", "seed", "images", "vocabulary_size"),
    )


def _words(options: Namespace) -> list[str] | None:
    if (path := options.vocabulary) is None:
        return None
    if options.vocabulary_size is not None:
        raise UsageError("--vocabulary does not go with --vocabulary-size: drop one of them")
    with reading(path, "a list of words in UTF-8"):
        lines = [line.split() for line in path.read_text("utf-8-sig").splitlines()]
    for number, words in enumerate(lines, 1):
        if len(words) > 1:
            raise DataError(f"{path}, line {number} has {len(words)} words: write one on each line")
    if not any(lines):
        raise DataError(f"{path} has no words: write one on each line")
    return [words[0] for words in lines if words]


def _synthetic(options: Namespace) -> Clients:
    settings = given(options, "alpha", "beta", "clients", "seed")
    if classes := _class_count(options):
        settings["classes"] = classes
    if options.split_by == "user":
        return _split(readers.synthetic(**settings, test_fraction=0), options)
    fraction = _USUAL_SPLIT if options.split is None else options.split
    return readers.synthetic(**settings, test_fraction=fraction)


def _play(options: Namespace) -> Clients:
    settings = given(options, "stride", "encoding")
    clients = readers.shakespeare(options.data, test_fraction=0, **settings)
    return _split(clients, options)


def _tables(options: Namespace) -> Clients:
    return _split(readers.load_csv_folder(options.data, **_table_settings(options)), options)


def _function(options: Namespace) -> Clients:
    return _split(_with_classes(own_data.from_function(options), options), options)


def _tokens(options: Namespace) -> Clients:
    return _split(_with_classes(own_data.from_tokens(options), options), options)


def _with_classes(clients: Clients, options: Namespace) -> Clients:
    if (count := _class_count(options)) is None:
        return clients
    if count < (clients.classes or 1) or count != len(clients.class_names or range(count)):
        raise UsageError(
            f"--classes is {count}, and {options.data} has {clients.classes or 'more'}"
        )
    clients.classes = count
    clients.inferred = tuple(each for each in clients.inferred if each != "classes")
    return clients


def _data_set(options: Namespace) -> Clients:
    if (by := own_data.partition_kind(options)) == "column":
        return _split(_by_column(options), options)
    splits = data.load(
        options.data,
        test=options.test_data,
        **_table_settings(options),
        **given(options, "data_dir", "image_size"),
    )
    train, test = (splits.train, splits.test) if splits.train else (splits.test, None)
    if not splits.train:
        note(f"{options.data} has only a test set, so that is divided among the clients.")
    settings = given(options, "clients", "alpha", "shards", "seed")
    return _split(readers.partition(train, by=by, test=test, **settings), options)


def _by_column(options: Namespace) -> Clients:
    if is_table(Path(options.data).expanduser()):
        return readers.load_csv(options.data, options.column, **_table_settings(options))
    if not options.column.isdecimal() or int(options.column) < 1:
        raise UsageError(f"{options.data} is not a table, so --column must be a number from 1")
    splits = data.load(options.data, **_table_settings(options), **given(options, "data_dir"))
    column = int(options.column) - 1
    return readers.partition(splits.train, by="column", column=column, test=splits.test)


def _split(clients: Clients, options: Namespace) -> Clients:
    if options.split == 0 or (options.split is None and clients.test is not None):
        return clients
    if options.split is None and not clients.dataset:
        note("There is no test set, so a tenth is set aside. To change that, pass --split.")
    return clients.split(options.split or _USUAL_SPLIT, options.split_by, options.seed)


def _table_settings(options: Namespace) -> dict[str, Any]:
    settings = given(options, *_TABLE)
    if (text := options.classes) is not None:
        settings["classes"] = [*range(int(text))] if text.isdecimal() else class_names(text)
    return settings


def _class_count(options: Namespace) -> int | None:
    if options.classes is not None and not options.classes.isdecimal():
        raise UsageError(f"the labels of {options.data} are numbers, so --classes is their count")
    return None if options.classes is None else int(options.classes)
