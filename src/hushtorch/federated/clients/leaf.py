"""The sets of Caldas et al., "LEAF: A Benchmark for Federated Settings"."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

from hushtorch.data.decimals import is_number
from hushtorch.data.images import SUFFIXES
from hushtorch.errors import DataError, DataWarning, UsageError
from hushtorch.federated.client_data import Pair, Rows
from hushtorch.federated.clients.clients import Clients
from hushtorch.federated.clients.leaf_files import (
    User,
    find_files,
    nothing_found,
    read_users,
    warn_of_other_files,
)
from hushtorch.federated.clients.leaf_inputs import Characters, Images, Numbers, Reader
from hushtorch.federated.clients.leaf_words import Comments, Tweets, Words
from hushtorch.federated.clients.samples import SampleSet, quoted_clients
from hushtorch.federated.history import ClientId
from hushtorch.ranges import require_count, require_fraction
from hushtorch.wording import counted, listed

LEAF_SETS = ("femnist", "shakespeare", "sent140", "celeba", "synthetic", "reddit")
_FEMNIST_PIXELS, _FEMNIST_CLASSES = 28 * 28, 62


def load_leaf(
    path: str | PathLike[str],
    *,
    dataset: str | None = None,
    split: float | None = None,
    by: str = "sample",
    seed: int = 0,
    classes: int | None = None,
    vocabulary_size: int = 10_000,
    images: str | PathLike[str] | None = None,
    vocabulary: Sequence[str] | None = None,
) -> Clients:
    """Reads one of LEAF's data sets.

    Args:
        path: The set's folder, its data folder, or one JSON file.
        dataset: Which of LEAF's sets it is. By default the content tells.
        split: If the files have no train and test sets, the fraction to set aside for testing.
        by: "sample" or "user", as in `Clients.split`.
        seed: Fixes the split.
        classes: How many there are. By default the set's own number, or as many as occur.
        vocabulary_size: For sent140 and reddit, how many of the commonest words to keep.
        images: celeba's folder of images. By default data/raw/img_align_celeba.
        vocabulary: The words to use, in place of the training set's commonest.

    Returns:
        The clients, whose ids are strings.

    Raises:
        DataError: If the files are missing or malformed.
        UsageError: If an option is invalid, or does not apply to this set.
    """
    if dataset is not None and dataset not in LEAF_SETS:
        raise UsageError(f"dataset must be one of {listed(LEAF_SETS)}, not {dataset!r}")
    require_count("vocabulary_size", vocabulary_size, least=3)
    if classes is not None:
        require_count("classes", classes)
    if vocabulary is not None and not _is_list_of_words(vocabulary):
        raise UsageError(f"vocabulary must be a list of words, not {vocabulary!r:.60}")
    if split is not None:
        require_fraction("split", split)
    path = Path(path).expanduser()
    folder, files = find_files(path)
    if not files:
        raise nothing_found(path)
    if split is not None and {"train", "test"} <= files.keys():
        raise UsageError(f"{path} has train and test folders already, so it needs no split")
    warn_of_other_files(path, folder, files)
    picture_folder = Path(images).expanduser() if images else folder / "raw" / "img_align_celeba"

    reader, hierarchies = None, dict[ClientId, str]()
    stored: dict[str, dict[ClientId, Pair]] = {name: {} for name in files}
    miscounted: list[User] = []
    for name, paths in files.items():
        empty: dict[Path, list[str]] = {}
        for user in read_users(paths):
            if user.miscount:
                miscounted.append(replace(user, x=[], y=[]))
            if user.x:
                dataset = dataset or _kind_of(user)
                reader = reader or _reader(dataset, classes, picture_folder)
            if reader and user.x and len((pair := reader.read(user))[1]):
                stored[name][user.id] = pair
                if user.hierarchy is not None:
                    hierarchies.setdefault(user.id, user.hierarchy)
            else:
                empty.setdefault(user.path, []).append(user.id)
        for file, ids in empty.items():
            warnings.warn(f"{file}: skipped {quoted_clients(ids)}, with no samples", DataWarning, 2)

    if miscounted:
        warnings.warn(_what_is_miscounted(miscounted), DataWarning, stacklevel=2)
    first = next(iter(stored))
    if reader is None or not stored[first]:
        raise DataError(f"{files[first][0]}: no user has any samples")
    sets = {name: _samples(pairs, reader) for name, pairs in stored.items()}
    train = sets.pop(first)
    clients = Clients(train, sets.get("test"), val=sets.get("val"), hierarchies=hierarchies)
    if split is not None:
        clients = clients.split(split, by, seed)
    elif clients.test is None:
        warnings.warn(_what_is_missing(path, first), DataWarning, stacklevel=2)
    if isinstance(reader, Words):
        if vocabulary is None:
            clients.inferred = ("vocabulary",)
            vocabulary = reader.commonest((x for x, _ in clients.values()), vocabulary_size)
        reader.use_vocabulary(vocabulary)
    elif vocabulary is not None:
        raise UsageError(f"only sent140 and reddit take a vocabulary, and {path} is {dataset}")
    elif dataset == "synthetic" and classes is None:
        clients.inferred = ("classes",)
    clients.classes, clients.vocabulary = reader.classes, reader.vocabulary
    clients.dataset = dataset
    return clients


def _is_list_of_words(words: Sequence[str]) -> bool:
    is_list = not isinstance(words, str | PathLike) and len(words) > 0
    return is_list and all(isinstance(word, str) for word in words)


def _kind_of(user: User) -> str:
    x, y = user.x[0], user.y[0]
    if isinstance(y, dict):
        return "reddit"
    if isinstance(x, str):
        is_image = x.lower().endswith(SUFFIXES)
        return "celeba" if is_image else "shakespeare"
    if not isinstance(x, list):
        return "synthetic"
    if len(x) in (5, 6) and any(isinstance(field, str) and not is_number(field) for field in x):
        return "sent140"
    return "femnist" if len(x) == _FEMNIST_PIXELS else "synthetic"


def _reader(dataset: str, classes: int | None, pictures: Path) -> Reader:
    match dataset:
        case "femnist":
            return Numbers(classes or _FEMNIST_CLASSES, (_FEMNIST_PIXELS,))
        case "shakespeare":
            return Characters()
        case "sent140":
            return Tweets(classes or 2)
        case "celeba":
            return Images(classes or 2, pictures)
        case "reddit":
            return Comments(None)
    return Numbers(classes)


def _samples(pairs: dict[ClientId, Pair], reader: Reader) -> SampleSet:
    def fetch(client: ClientId, rows: Rows) -> Pair:
        x, y = pairs[client]
        return reader.expand(x[rows], y[rows])

    return SampleSet({client: len(y) for client, (_, y) in pairs.items()}, fetch, reader.overlap)


def _what_is_miscounted(users: list[User]) -> str:
    first, count = users[0], len({user.id for user in users})
    return (
        f"num_samples is wrong for {counted(count, 'user')}, so the samples that are there are "
        f"used. For {first.id!r} in {first.path} it {first.miscount}. LEAF's own scripts write "
        "such counts for shakespeare's test set and for reddit."
    )


def _what_is_missing(path: Path, found: str) -> str:
    lack = {
        "": "has no train and test folders, so every sample is for training",
        "train": "has no test samples",
    }.get(found, f"has no train folder, so the samples in {found}/ are used for training")
    return f"{path} {lack}. To set some aside for testing, pass split=0.1 (--split on the command)."
