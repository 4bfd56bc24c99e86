"""What the readers of folders have in common."""

from pathlib import Path

from hushtorch.data.parts import reading

SETS = ("train", "test", "val")


def files_in(folder: Path, *suffixes: str) -> list[Path]:
    """Sorted, and without the hidden and lock files that systems and spreadsheets leave."""
    with reading(folder, "a folder"):
        found = sorted(folder.iterdir()) if folder.is_dir() else []
        return [
            path
            for path in found
            if path.suffix.lower() in suffixes and not path.name.startswith((".", "~$"))
        ]
