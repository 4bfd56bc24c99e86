"""`hushtorch run`: a program written for PySyft, with `syft` naming this package."""

import argparse
import runpy
import sys
import traceback
from pathlib import Path

from hushtorch import pysyft
from hushtorch.errors import HushError, UsageError


def run(options: argparse.Namespace) -> None:
    program: Path = options.program
    if program.suffix == ".ipynb":
        raise UsageError(
            "this runs Python files. In a notebook, start with: "
            "import hushtorch; hushtorch.pysyft.install()"
        )
    if not program.is_file():
        raise UsageError(f"there is no file {str(program)!r}")
    pysyft.install()
    sys.argv = [str(program), *options.arguments]
    sys.path.insert(0, str(program.resolve().parent))
    try:
        runpy.run_path(str(program), run_name="__main__")
    except HushError as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(program)]
        error.args = (f"{program}, line {lines[-1]}: {error}",)
        raise
