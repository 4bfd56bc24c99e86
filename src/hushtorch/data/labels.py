"""From labels as they are written to class numbers."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from hushtorch.data.decimals import is_number
from hushtorch.data.parts import Part, Place
from hushtorch.errors import DataError, UsageError
from hushtorch.wording import listed

_WHOLE = re.compile(r"-?[0-9]{1,30}")
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]+)?", re.IGNORECASE)
_MISSING = {"", "?", "-", "na", "n/a", "<na>", "nan", "null", "inf", "+inf", "-inf"}
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|[A-Z/0]+!)")
# Above this, sparse labels are codes or years, and a model has no output for each number.
_MOST_UNUSED_NUMBERS = 1000
REGRESSION_FIX = (
    'To predict a quantity, pass task="regression" (--task regression on the command). If the '
    "label is another column, name it with label= (--label)."
)


def class_name(label: object) -> str:
    """One spelling for each class: " cat " is "cat", and "4.0" is "4"."""
    text = " ".join(unicodedata.normalize("NFC", str(label)).split())
    number = text.replace("\N{MINUS SIGN}", "-")
    if _NUMBER.fullmatch(number):
        if _WHOLE.fullmatch(number):
            return str(int(number))
        if (value := float(number.replace(",", "."))).is_integer():
            return str(int(value))
    return text


def checked_labels(written: Iterable[object], place: Place, *, trusted: bool) -> list[str]:
    """Refuses what would otherwise become a class by accident, unless the classes are known."""
    texts = list(map(str, written))
    names = {text: class_name(text) for text in set(texts)}
    labels = [names[text] for text in texts]
    if not trusted and (doubt := _first_problem(list(dict.fromkeys(labels)))):
        name, cause = doubt
        raise DataError(f"{place(labels.index(name))}: {cause}")
    return labels


def _first_problem(names: list[str]) -> tuple[str, str] | None:
    fix = "Correct it, or list the classes if it is meant."
    spellings: dict[str, str] = {}
    for name in names:
        if name.lower() in _MISSING or _SPREADSHEET_ERROR.fullmatch(name):
            return name, f"the label is missing ({name!r}). Fill it in, or delete the row."
        if _NUMBER.fullmatch(name) and not _WHOLE.fullmatch(name):
            return name, f"the label {name} is not a whole number or text. {REGRESSION_FIX}"
        # Single letters are spared, as "a" and "A" are two classes of handwriting.
        loosely = unicodedata.normalize("NFKC", name).casefold().removesuffix(".")
        other = spellings.setdefault(loosely, name)
        if other != name and len(name) > 1:
            return name, f"the label {name!r} is also written {other!r}. {fix}"
    words = [name for name in names if not _WHOLE.fullmatch(name)]
    numbers = [name for name in names if _WHOLE.fullmatch(name)]
    if words and numbers:
        odd = min(words, numbers, key=len)[0]
        fix += f" {REGRESSION_FIX}" * is_number(odd if odd in words else "")
        return odd, f"the labels mix numbers and text, as in {numbers[0]} and {words[0]!r}. {fix}"
    return None


def given_classes(classes: Sequence[object]) -> tuple[str, ...]:
    names = tuple(map(class_name, classes))
    if isinstance(classes, str) or not names or len(set(names)) < len(names):
        raise UsageError(f"classes must be a list of different names, not {classes!r}")
    return names


def found_classes(first: Part, *others: Part) -> tuple[str, ...]:
    """Text that only the other parts have is left out, so that a slip there is an error."""
    if first.classes is not None:
        return first.classes
    names = set(first.labels or ())
    if not names or not all(map(_WHOLE.fullmatch, names)):
        return tuple(sorted(names))
    names.update(*(part.labels or () for part in others))
    return whole_classes(sorted(int(name) for name in names if _WHOLE.fullmatch(name)))


def whole_classes(numbers: Sequence[int]) -> tuple[str, ...]:
    """Sorted labels keep their own numbers if few would go unused."""
    keeps_numbers = numbers[0] >= 0 and numbers[-1] - len(numbers) < _MOST_UNUSED_NUMBERS
    return tuple(map(str, range(numbers[-1] + 1) if keeps_numbers else numbers))


def as_targets(labels: list[str], place: Place) -> Tensor:
    """For regression on a source that is not a table."""
    for row, label in enumerate(labels):
        if not _NUMBER.fullmatch(label):
            raise DataError(
                f"{place(row)}: the label {label!r} is not a number, as regression needs"
            )
    return torch.tensor([float(label.replace(",", ".")) for label in labels], dtype=torch.float64)


def numbered(labels: list[str], classes: Sequence[str], place: Place) -> Tensor:
    numbers = {name: number for number, name in enumerate(classes)}
    try:
        return torch.tensor([numbers[label] for label in labels], dtype=torch.int64)
    except KeyError as error:
        label = error.args[0]
        raise DataError(
            f"{place(labels.index(label))}: the label {label!r} is not one of the classes, "
            f"{listed(classes)}. Correct it, or list it among the classes."
        ) from None
