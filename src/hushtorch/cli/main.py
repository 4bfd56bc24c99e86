"""Parses the command line, and turns our errors into a line or two.

Importing torch takes seconds, so a command's code is imported only once its flags are accepted.
"""

import argparse
import importlib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from hushtorch import __version__
from hushtorch.cli import flags
from hushtorch.cli.federate import flags as federate_flags
from hushtorch.cli.generate import flags as generate_flags
from hushtorch.cli.train import flags as train_flags
from hushtorch.errors import HushError


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        _confirm_study(options)
        importlib.import_module(options.module).run(options)
    except HushError as error:
        print(f"hushtorch: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("hushtorch: interrupted", file=sys.stderr)
        return 130
    return 0


def _confirm_study(options: argparse.Namespace) -> None:
    """Any command that talks to other parties may be a party's first."""
    config = options.config if "fingerprint" in options else None
    if path := config or getattr(options, "cluster", None):
        from hushtorch.cli.confirm import require_confirmed

        expected, asks = getattr(options, "fingerprint", None), getattr(options, "confirm", False)
        require_confirmed(Path(path), bool(config), expected, asks)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "hushtorch", description="PyTorch on data that you may not see."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    def add(
        name: str,
        module: str,
        configure: Callable[[argparse.ArgumentParser], None],
        summary: str,
        allow_abbrev: bool = True,
    ) -> argparse.ArgumentParser:
        """`module` is the one in this package whose `run` takes the parsed flags."""
        command = commands.add_parser(
            name, help=summary, description=summary, allow_abbrev=allow_abbrev
        )
        configure(command)
        command.set_defaults(module=f"hushtorch.cli.{module}")
        return command

    add("demo", "demo", flags.demo, "train a small CNN on handwritten digits under encryption")
    for name, summary in [
        ("train", "train a model on secret-shared data"),
        ("infer", "run a model with secret weights on secret-shared data"),
    ]:
        command = add(name, "train.command", train_flags.configure, summary, allow_abbrev=False)
        command.set_defaults(train=name == "train")
    summary = "continue a secret prompt with a Hugging Face model"
    add("generate", "generate.command", generate_flags.configure, summary, allow_abbrev=False)
    summary = "federated learning, over simulated clients or real workers"
    add("federate", "federate.command", federate_flags.configure, summary, allow_abbrev=False)
    summary = "host data, hold shares or deal, for the coordinators in a config"
    add("worker", "worker", flags.worker, summary)
    add(
        "schema", "schema", flags.schema, "print a draft of a table's schema, for its owner to edit"
    )
    summary = "write each party's config, and its next steps"
    add("init", "init", flags.init, summary, allow_abbrev=False)
    add("certs", "certs", flags.certs, "make a party's key and certificate")
    summary = "see what waits to leave a worker, and release or refuse it"
    add("approve", "approve", flags.approve, summary)
    add("log", "log", flags.log, "show what has left a worker, and the privacy budget that is left")
    summary = "write the layers that this owner keeps from a federated run"
    add("personal", "personal", flags.personal, summary, allow_abbrev=False)
    add("status", "status", flags.status, "show who is up, and what waits for approval")
    add("relay", "relay", flags.relay, "connect parties that can only dial out")
    add("run", "run", flags.run, "run a program written for PySyft")
    return parser
