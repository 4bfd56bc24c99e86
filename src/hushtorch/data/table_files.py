"""Which files are tables, judged by their names."""

from pathlib import Path

from hushtorch.data.text_files import COMPRESSIONS, zipped_files

CSV = (".csv", ".tsv")
OTHER_TEXT = (".tab", ".txt", ".data", ".dat")
EXCEL = (".xlsx", ".xlsm", ".xls")
PARQUET = (".parquet", ".pq")
SUFFIXES = (*CSV, *OTHER_TEXT, *EXCEL, *PARQUET)


def table_suffix(path: Path) -> str | None:
    """Such as ".csv", also for a.csv.gz. None if the name is not a table's."""
    suffix = path.suffix.lower()
    if suffix in COMPRESSIONS:
        inner = Path(path.stem).suffix.lower()
        return inner if inner in (*CSV, *OTHER_TEXT) else None
    return suffix if suffix in SUFFIXES else None


def is_table(path: Path) -> bool:
    """A file with no suffix is taken for one, and so is a zip of one text table."""
    if path.suffix.lower() == ".zip" and path.is_file():
        names = zipped_files(path)
        return len(names) == 1 and names[0].lower().endswith((*CSV, *OTHER_TEXT))
    return table_suffix(path) is not None or (
        not path.suffix and path.exists() and not path.is_dir()
    )


def stem(path: Path) -> str:
    """As in north, for north.csv.gz."""
    return Path(path.stem).stem if path.suffix.lower() in COMPRESSIONS else path.stem
