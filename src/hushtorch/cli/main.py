"""Parses the command line, and turns our errors into a line or two."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from hushtorch.cli import approve, certs, demo, federate, run, worker
from hushtorch.cli.train import command as train
from hushtorch.cli.train import flags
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
    summary = "federated learning, over simulated clients or real workers"
    federate.configure(
        commands.add_parser("federate", help=summary, description=summary, allow_abbrev=False)
    )
    for name, module, summary in [
        ("worker", worker, "host data, hold shares or deal, for the coordinators in a config"),
        ("certs", certs, "make a party's key and certificate"),
        ("approve", approve, "see what waits to leave a worker, and release or refuse it"),
        ("run", run, "run a program written for PySyft"),
    ]:
        module.configure(commands.add_parser(name, help=summary, description=summary))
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
