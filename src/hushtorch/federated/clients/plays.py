"""A play in plain text, as one client for each speaker."""

import re
import unicodedata
import warnings
from collections import defaultdict
from os import PathLike
from pathlib import Path

from hushtorch.data.text_files import open_text
from hushtorch.errors import DataError, DataWarning
from hushtorch.federated.client_data import Pair, Rows
from hushtorch.federated.clients.alphabet import ALPHABET, OTHER, WINDOW, encoded
from hushtorch.federated.clients.clients import Clients
from hushtorch.federated.clients.samples import SampleSet, quoted_clients
from hushtorch.federated.history import ClientId
from hushtorch.ranges import require_count

_HEADING = re.compile(r"([^\W_][\w .,'&-]{0,39}?) ?:(.*)")
_ACCENT = re.compile("[\u0300-\u036f]")
_MOST_WORDS_IN_A_NAME = 5
_TYPED = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2013\u2014", "''\"\"---", "\0\u200b\ufeff")


def shakespeare(
    path: str | PathLike[str],
    *,
    test_fraction: float = 0.1,
    window: int = WINDOW,
    stride: int = 1,
    min_samples: int = 1,
    encoding: str | None = None,
) -> Clients:
    """Makes a client of each speaker in a play, for predicting the next character.

    Args:
        path: A text file with `SPEAKER:` above each speech, and a blank line after it.
        test_fraction: How much of the end of each speaker's text is the test set. No character
            is in both sets.
        window: How many characters x has. y is the one after them.
        stride: The number of characters from the start of one sample to the next.
        min_samples: Speakers with fewer samples are skipped.
        encoding: The file's encoding, such as "cp1252". By default UTF-8.

    Returns:
        The clients, by speaker.

    Raises:
        DataError: If the file cannot be read, or no speaker says enough.
        UsageError: If a number is out of range.
    """
    for name, count in {"window": window, "stride": stride, "min_samples": min_samples}.items():
        require_count(name, count)
    path = Path(path).expanduser()
    texts = {speaker: encoded(text) for speaker, text in _parts(path, encoding).items()}
    sizes = {speaker: len(range(window, len(text), stride)) for speaker, text in texts.items()}
    short = [speaker for speaker, size in sizes.items() if size < min_samples]
    needed = window + 1 + (min_samples - 1) * stride
    if len(short) == len(sizes):
        raise DataError(f"{path}: no speaker has the {needed:,} characters that a client needs")
    if short:
        notice = f"{path}: skipped {quoted_clients(short)}, with fewer than {needed:,} characters"
        warnings.warn(notice, DataWarning, stacklevel=2)
    foreign = sum(int((text == OTHER).sum()) for text in texts.values())
    if foreign > 0.01 * sum(map(len, texts.values())):
        notice = f"{path}: {foreign:,} characters are not in LEAF's alphabet, and read as '}}'"
        warnings.warn(notice, DataWarning, stacklevel=2)

    def fetch(speaker: ClientId, rows: Rows) -> Pair:
        windows = texts[speaker].unfold(0, window + 1, stride)[rows]
        return windows[:, :-1].long(), windows[:, -1].long()

    kept = {speaker: size for speaker, size in sizes.items() if size >= min_samples}
    samples = SampleSet(kept, fetch, overlap=window // stride)
    clients = Clients(samples, classes=len(ALPHABET), vocabulary=ALPHABET, dataset="shakespeare")
    return clients.split(test_fraction) if test_fraction else clients


def is_play(path: Path, encoding: str | None = None) -> bool:
    """Whether a text file is a play, and not a table, whose lines are mostly digits."""
    with open_text(path, encoding, "plain text") as file:
        start = file.read(10_000)
    return sum(map(str.isalpha, start)) > 10 * sum(map(str.isdigit, start))


def _parts(path: Path, encoding: str | None) -> dict[ClientId, str]:
    """Each speaker's lines, joined by spaces. What comes before the first speaker is a title."""
    with open_text(path, encoding, "plain text") as file:
        text = file.read()
    words: dict[ClientId, list[str]] = defaultdict(list)
    speaker, follows_a_gap = None, True
    for written in unicodedata.normalize("NFKC", text).translate(_TYPED).splitlines():
        line = " ".join(written.split())
        if heading := _heading(line, follows_a_gap):
            speaker, speech = heading
            words[speaker] += speech.split()
        elif speaker is not None:
            words[speaker] += line.split()
        follows_a_gap = not line
    if not words:
        raise DataError(
            f"{path} has no speakers. Put a line such as 'HAMLET:' above each speech, and a "
            "blank line after it."
        )
    return {speaker: _unaccented(" ".join(spoken)) for speaker, spoken in words.items()}


def _unaccented(text: str) -> str:
    return _ACCENT.sub("", unicodedata.normalize("NFD", text))


def _heading(line: str, follows_a_gap: bool) -> tuple[str, str] | None:
    """Verse also ends in colons, so a name needs capitals, or a gap and a line to itself."""
    if (match := _HEADING.fullmatch(line)) is None:
        return None
    name, speech = match.groups()
    stands_alone = follows_a_gap and not speech and len(name.split()) <= _MOST_WORDS_IN_A_NAME
    return (name, speech) if stands_alone or (name.isupper() and len(name) > 2) else None
