"""Progress, on standard error: a bar on a terminal, and lines in a log."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from tqdm import tqdm


class Progress:
    def __init__(self, title: str, total: int, bar: "tqdm[NoReturn]", is_verbose: bool) -> None:
        self._title, self._total, self._bar = title, total, bar
        self._writes_lines = is_verbose or bar.disable
        self.done = 0

    def advance(self, items: int) -> None:
        self.done += items
        self._bar.update(items)

    def show(self, status: str) -> None:
        self._bar.set_postfix_str(status)
        if self._writes_lines:
            line = f"{self._title}  {self.done:,}/{self._total:,}  {status}"
            self._bar.write(line.rstrip(), file=sys.stderr)


@contextlib.contextmanager
def progress(title: str, total: int, is_verbose: bool, unit: str = "item") -> Iterator[Progress]:
    from tqdm import tqdm

    with tqdm(desc=title, total=total, unit=unit, leave=False, disable=None) as bar:
        yield Progress(title, total, bar, is_verbose)
