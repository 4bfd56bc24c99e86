"""The flags of the smaller commands. `train` and `federate` have theirs in their packages."""

import argparse
from pathlib import Path

from hushtorch.cli import choices


def demo(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the curves to this file")
    parser.add_argument("--epochs", type=int, default=8, help="default: %(default)s")


def worker(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, required=True, metavar="FILE.toml")
    text = "say what the config lets out, check it with its data and code, and do not serve"
    parser.add_argument("--check", action="store_true", help=text)
    _fingerprint(parser)


def _fingerprint(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    text = "first show the study's fingerprint, and go on only if you confirm it"
    add("--confirm", action="store_true", help=text)
    add("--fingerprint", metavar="DIGITS", help="or go on only if the study has this fingerprint")


def init(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="gets a folder for each party")
    add = parser.add_argument_group("the parties").add_argument
    add("--owners", nargs="+", required=True, metavar="NAME", help="those who host data")
    add("--holders", nargs="+", metavar="NAME", help="those who keep shares (default: the owners)")
    add("--dealer", required=True, metavar="NAME", help="a third party, who supplies randomness")
    add("--coordinator", required=True, metavar="NAME", help="the party who runs the analyses")
    text = "where their .crt files are, or will be put (default: FOLDER/certificates)"
    add("--certificates", type=Path, metavar="DIR", help=text)

    network = parser.add_argument_group("the network (default: all on this machine)")
    add = network.add_mutually_exclusive_group().add_argument
    add("--relay", metavar="ADDRESS", help="all parties dial out to this host and port")
    add("--addresses", nargs="+", metavar="NAME=ADDRESS", help="or where each worker listens")

    add = parser.add_argument_group("each owner's data").add_argument
    add("--data", default="data", metavar="NAME", help="its name (default: %(default)s)")
    add("--file", metavar="PATH", help="its file, from the owner's folder (default: NAME.csv)")
    add("--schema", type=Path, metavar="FILE.json", help="its schema, which each owner gets")
    add("--label", metavar="COLUMN", help="the column to predict")
    add("--classes", nargs="+", metavar="CLASS", help="every label that may occur")
    add("--task", choices=["classification", "regression"], help="regression predicts a number")

    add = parser.add_argument_group("what leaves unasked (default: nothing)").add_argument
    add("--allow", nargs="+", default=[], metavar="ANALYSIS", help="these built-in analyses")
    text = "federated sums for this model: a built-in one, or FILE.py:NAME, which the parties get"
    add("--federated", metavar="MODEL", help=text)
    add("--epsilon", type=float, help="a privacy budget for one row, over all sessions")
    add("--delta", type=float, help="the budget's delta (default: 1e-5)")
    text = "the fewest rows that it may rest on (default: %(default)s)"
    add("--min-rows", type=int, default=10, metavar="N", help=text)


def schema(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a CSV, Excel or Parquet table")
    parser.add_argument("--label", metavar="COLUMN", help="list its whole numbers as classes")
    parser.add_argument(
        "--drop", action="append", metavar="COLUMN", help="leave this out (may be repeated)"
    )
    parser.add_argument("--encoding", help="a text file's, such as cp1252 (default: UTF-8)")
    parser.add_argument("--sheet", help="a workbook's sheet, by name or number from 1")
    parser.add_argument("--decimal", choices=[".", ","], help="if the numbers do not show it")


def certs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the party's name, as all the configs will have it")
    parser.add_argument("--dir", type=Path, default=Path(), help="where to write (default: here)")
    parser.add_argument(
        "--days",
        type=int,
        default=choices.DEFAULT_DAYS,
        help="how long it is valid (default: %(default)s)",
    )


def approve(parser: argparse.ArgumentParser) -> None:
    _state_folder(parser)
    parser.add_argument("id", nargs="?", help="a request to release. Without one, all are shown")
    action = parser.add_mutually_exclusive_group()
    for flag, meaning in [
        ("--deny", "refuse the request"),
        ("--always", "also release the results of this same plan from now on, without asking"),
        ("--plans", "list the plans that are approved in that way"),
        ("--revoke", "withdraw the approval of the plan with this id"),
    ]:
        action.add_argument(flag, action="store_true", help=meaning)
    text = "with --always, let the coordinator's secret inputs differ too"
    parser.add_argument("--free-inputs", action="store_true", help=text)
    text = "with --always, end the plan after so long, as in 12h or 30d, or on a date"
    parser.add_argument("--expires", metavar="WHEN", help=text)
    text = "with --always, end the plan after so many more releases"
    parser.add_argument("--uses", type=int, metavar="N", help=text)


def log(parser: argparse.ArgumentParser) -> None:
    _state_folder(parser)
    text = "check that no line was changed or removed, and exit with 1 if one was"
    parser.add_argument("--verify", action="store_true", help=text)


def personal(parser: argparse.ArgumentParser) -> None:
    _state_folder(parser)
    parser.add_argument("--data", required=True, metavar="NAME", help="the data set's name")
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--save", type=Path, metavar="FILE", help="where to write them: .safetensors, .pt or .pth")
    add("--list", action="store_true", help="or show the runs that are kept, the latest first")
    parser.add_argument("--run", metavar="ID", help="one from --list (default: the latest)")
    parser.add_argument(
        "--round", type=int, metavar="N", help="one from --list (default: the last)"
    )


def _state_folder(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group(required=True)
    where.add_argument("--config", type=Path, metavar="FILE.toml", help="the worker's config")
    where.add_argument("--state", type=Path, metavar="DIR", help="or its state folder")


def relay(parser: argparse.ArgumentParser) -> None:
    text = "the host and port to listen on, such as 0.0.0.0:443"
    parser.add_argument("--listen", required=True, metavar="ADDRESS", help=text)
    text = "the folder with each party's NAME.crt (default: here)"
    parser.add_argument("--certificates", type=Path, default=Path(), metavar="DIR", help=text)


def status(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group(required=True)
    where.add_argument("--cluster", type=Path, metavar="FILE.toml", help="a cluster file")
    where.add_argument("--config", type=Path, metavar="FILE.toml", help="or a worker's config")
    _fingerprint(parser)


def run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", type=Path, help="a Python file")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the program")
