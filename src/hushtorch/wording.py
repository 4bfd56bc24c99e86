"""Counts and lists, as messages give them."""

from collections.abc import Sequence


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def some_of(names: Sequence[str], most: int = 3) -> str:
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest} more" if rest > 0 else "")


def listed(names: Sequence[str]) -> str:
    """In quotes, and up to a dozen."""
    return some_of([*map(repr, names)], most=12)


def in_series(names: Sequence[str], word: str = "and") -> str:
    return f" {word} ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def all_of(names: Sequence[object]) -> str:
    return in_series([*map(repr, names)])


def difference(one: str, ones: Sequence[str], other: str, others: Sequence[str]) -> str:
    """As in: only 'north' has 'age', and only 'south' has 'Alter'."""
    return ", and ".join(
        f"only {subject} has {some_of(extra)}"
        for subject, own, theirs in [(one, ones, others), (other, others, ones)]
        if (extra := [repr(name) for name in own if name not in theirs])
    )
