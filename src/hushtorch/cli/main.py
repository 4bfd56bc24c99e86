"""Parses the command line, and turns our errors into a line or two."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from hushtorch.cli import demo, federate, flags, run, train
from hushtorch.errors import HushError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "hushtorch", description="PyTorch on data that you may not see."
    )
    parser.add_argument("--version", action="version", version=version("hushtorch"))
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    summary = "train a small CNN on handwritten digits under encryption"
    demo.configure(commands.add_parser("demo", help=summary, description=summary))
    for name, summary in [
        ("train", "train a classifier on secret-shared data"),
        ("infer", "classify secret-shared data with secret weights"),
    ]:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        flags.configure(command)
        command.set_defaults(run=train.run, train=name == "train")
    summary = "simulate federated learning over many clients"
    federate.configure(
        commands.add_parser("federate", help=summary, description=summary, allow_abbrev=False)
    )
    summary = "run a program written for PySyft"
    run.configure(commands.add_parser("run", help=summary, description=summary))
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except HushError as error:
        print(f"hushtorch: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("hushtorch: interrupted", file=sys.stderr)
        return 130
    return 0
