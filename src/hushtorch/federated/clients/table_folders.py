"""Which files in a folder are clients' tables. It needs no pandas."""

from pathlib import Path

from hushtorch.data import table_files
from hushtorch.data.cells import TextRows, sample_of
from hushtorch.data.decimals import is_number
from hushtorch.data.table_files import table_suffix
from hushtorch.errors import DataError
from hushtorch.federated.clients.files import SETS, entries_of


def find_tables(
    path: Path, only_csv: bool = False, encoding: str | None = None
) -> dict[str, list[Path]]:
    """Each set's files, the surest first, so that those decide the order of the columns."""

    def tables_in(folder: Path) -> list[Path]:
        files = [file for file in entries_of(folder) if table_suffix(file)]
        if only_csv:
            return [*filter(is_csv, files)]
        return sorted((file for file in files if _may_be_a_table(file, encoding)), key=doubt)

    sets = {name: files for name in SETS if (files := tables_in(path / name))}
    beside = tables_in(path)
    if "train" in sets and all(doubt(sets["train"][0]) <= doubt(file) for file in beside):
        return sets
    return {"train": [], **sets} | {"train": beside} if beside else {}


def is_csv(path: Path) -> bool:
    return path.suffix.lower() in table_files.CSV


def doubt(path: Path) -> int:
    """Beside CSV files, other text may be a log, and a workbook the original of a CSV file."""
    return 0 if is_csv(path) else 1 if path.suffix.lower() in table_files.OTHER_TEXT else 2


def _may_be_a_table(path: Path, encoding: str | None) -> bool:
    """In a .txt file, at least half of the first rows must be half numbers. Prose is not."""
    if table_suffix(path) not in table_files.OTHER_TEXT:
        return True
    try:
        rows = [row.cells for row in sample_of(TextRows(path, encoding))]
    except DataError:
        return False
    numeric = sum(2 * sum(map(is_number, cells)) >= len(cells) > 1 for cells in rows)
    return numeric > 0 and 2 * numeric >= len(rows)
