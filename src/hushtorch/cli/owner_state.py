"""Finds the state folder for `approve` and `log`, without a key and without importing torch."""

import argparse
import contextlib
import os
import tomllib
from pathlib import Path

from hushtorch.errors import UsageError
from hushtorch.policy.state_folder import StateFolder


def open_state(options: argparse.Namespace) -> StateFolder:
    folder = options.state or _usual_folder(options.config)
    if folder is None:
        from hushtorch.deployment.config_files import read_state_folder

        folder = read_state_folder(options.config)
    if not os.access(folder, os.F_OK):
        raise UsageError(
            f"there is no {str(folder)!r}: start the worker first, and run this as its account"
        )
    # A folder that cannot be read would look like one in which nothing waits.
    if not (os.access(folder, os.R_OK | os.X_OK) and folder.is_dir()):
        raise UsageError(f"cannot read {str(folder)!r}. Run this as the worker's account.")
    return StateFolder(folder)


def _usual_folder(config: Path) -> Path | None:
    """None if anything is amiss. The full reader, which takes seconds to import, then says what."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RuntimeError):
        with config.open("rb") as file:
            keys = tomllib.loads(file.read(1 << 20).decode())
        named = Path(keys.get("state") or keys["name"] + "-state").expanduser()
        if (folder := config.absolute().parent / named).is_dir():
            return folder
    return None
