"""`hushtorch init`: a folder for each party. It makes no keys, and overwrites nothing."""

import argparse
import os
import ssl
import sys
import typing
from collections.abc import Sequence
from pathlib import Path

import msgspec

from hushtorch.accounting import LEAST_DELTA, MOST_EPSILON
from hushtorch.cli import init_texts
from hushtorch.data.schema import Schema
from hushtorch.data.table_files import table_suffix
from hushtorch.deployment import exposure, keys
from hushtorch.deployment.config import DataConfig
from hushtorch.deployment.config_files import Address
from hushtorch.deployment.keys import STUDY_FILE
from hushtorch.deployment.study import CERTIFICATES, Study
from hushtorch.errors import ConfigError, UsageError
from hushtorch.outputs import writing
from hushtorch.policy.datasets import AnalysisName, PrivacyBudget
from hushtorch.policy.federation.allowed_code import BUILT_IN_MODELS
from hushtorch.wording import listed

_FIRST_PORT = 8771
_RELAY = "relay"


def run(options: argparse.Namespace) -> None:
    _require_printable(options)
    study, data = _study(options), _data(options)
    collection = (options.certificates or options.folder / CERTIFICATES).absolute()
    certificates = _collected(study, collection)
    if options.certificates and not certificates:
        study.certificates = collection
    relay = options.relay and _address("--relay", options.relay)
    outline = init_texts.StudyOutline(
        study, options.data, data, relay, _addresses(options, study), bool(certificates)
    )
    folders = {name: _files_of(name, outline, options) for name in study.parties}
    if relay:
        folders[_RELAY] = {"NEXT.txt": init_texts.relay_steps(outline).encode()}
    for files in folders.values():
        for name, certificate in certificates.items():
            files[f"{CERTIFICATES}/{name}.crt"] = ssl.DER_cert_to_PEM_cert(certificate).encode()
    _write(options.folder, folders, None if certificates else collection)
    print(init_texts.organiser_steps(outline, options.folder, [*folders], collection))
    if certificates:
        print(f"The study's fingerprint is {study.fingerprint(certificates)}")
    for key, problem in exposure.of_data(data):
        print(f"warning: {key}: {problem}", file=sys.stderr)


def _require_printable(options: argparse.Namespace) -> None:
    for flag, value in vars(options).items():
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, str | Path) and not (str(each) and str(each).isprintable()):
                name = "FOLDER" if flag == "folder" else f"--{flag}"
                raise UsageError(f"{name} needs one line of printable text, not {str(each)!r}")


def _study(options: argparse.Namespace) -> Study:
    owners, dealer, coordinator = options.owners, options.dealer, options.coordinator
    holders = options.holders or owners
    study = Study(owners=owners, holders=holders, dealer=dealer, coordinator=coordinator)
    for name in study.parties:
        keys.require_name(name)
    for flag, names in [("--owners", owners), ("--holders", holders)]:
        if repeated := [name for name in names if names.count(name) > 1]:
            raise UsageError(f"{flag} has {repeated[0]!r} twice. Name each party once.")
    if len(holders) < 2:
        raise UsageError(
            f"shares need two or more holders, as one would see everything. Name another owner, or "
            f"another party, as in --holders {holders[0]} notary."
        )
    if dealer in (*owners, *holders):
        role = "a holder" if dealer in holders else "an owner"
        raise UsageError(
            f"{dealer!r} cannot be both the dealer and {role}: the dealer knows the masks that "
            "hide the data. Name a third party as --dealer."
        )
    if coordinator in study.workers:
        raise UsageError(
            f"{coordinator!r} cannot be both the coordinator and the study's "
            f"{study.roles_of(coordinator)[0]}, as the workers' checks are meant to limit the "
            "coordinator. Name a party with no other role as --coordinator."
        )
    # Some file systems ignore case.
    taken = {name: name for name in [CERTIFICATES, *[_RELAY] * bool(options.relay)]}
    for name in study.parties:
        if name.lower() in taken:
            raise UsageError(
                f"the party {name!r} would share its folder with {taken[name.lower()]!r}. Give it "
                "another name."
            )
        taken[name.lower()] = name
    return study


def _data(options: argparse.Namespace) -> DataConfig:
    """What each owner's `[data.NAME]` says."""
    if not options.label and (options.classes or options.task):
        raise UsageError("name the column to predict too, as in --label outcome")
    if options.label and not (options.classes or options.task or options.schema):
        raise UsageError(
            "list every class that may occur, as in --classes ill well: which ones do occur is "
            "private. For a number to predict, give --task regression."
        )
    if options.classes and options.task == "regression":
        raise UsageError("--task regression has no classes. Remove one of the two flags.")
    if options.classes and len({*options.classes}) < max(2, len(options.classes)):
        raise UsageError("--classes needs two or more classes, each once")
    if options.schema:
        schema = Schema.of(options.schema)
        if options.label and options.label not in schema:
            raise UsageError(f"--label must be one of the schema's {listed(schema.names)}")
    analyses = typing.get_args(AnalysisName)
    if unknown := [name for name in options.allow if name not in analyses]:
        raise UsageError(f"--allow takes {', '.join(analyses)}, and not {unknown[0]!r}")
    if options.min_rows < 1:
        raise UsageError(f"--min-rows must be 1 or more, not {options.min_rows}")
    data = DataConfig(
        path=Path(options.file or f"{options.data}.csv"),
        schema=options.schema,
        label=options.label,
        classes=options.classes,
        task=options.task,
        holders=options.holders or options.owners,
        dealer=options.dealer,
        min_rows=options.min_rows,
        allow=options.allow,
        privacy=_budget(options),
    )
    data.pointers = table_suffix(data.path) is None
    if options.federated:
        if len(options.owners) < 2 or not options.label:
            raise UsageError("--federated needs two or more --owners, and a --label")
        if not data.privacy:
            raise UsageError(
                "--federated needs a budget, such as --epsilon 3: with no noise, a coordinator can "
                "read single rows from a sum of updates"
            )
        data.policy, data.models = "aggregate", _model(options.federated)
        data.owners, data.at_least = options.owners, len(options.owners)
    return data


def _budget(options: argparse.Namespace) -> PrivacyBudget | None:
    given = {key: getattr(options, key) for key in ("epsilon", "delta")}
    if not (given := {key: value for key, value in given.items() if value is not None}):
        return None
    try:
        return msgspec.convert(given, PrivacyBudget)
    except msgspec.ValidationError:
        raise UsageError(
            f"a budget needs an --epsilon from 0.001 to {MOST_EPSILON:g}, and its --delta must be "
            f"from {LEAST_DELTA:g} to 0.1"
        ) from None


def _model(text: str) -> dict[str, str]:
    if text in BUILT_IN_MODELS:
        return {text: text}
    file, _, name = text.rpartition(":")
    if not (file.endswith(".py") and Path(file).stem.isidentifier() and name.isidentifier()):
        raise UsageError(
            "--federated takes a file and its function, as in nets.py:risk, or one of "
            f"{', '.join(BUILT_IN_MODELS)}, and not {text!r}"
        )
    return {name: f"{Path(file).stem}:{name}"}


def _address(flag: str, text: str) -> Address:
    try:
        address = Address.of(text)
    except ConfigError as error:
        raise UsageError(f"{flag}: {error}") from None
    if not address.port or address.host in ("0.0.0.0", "::"):
        raise UsageError(f"{flag}: {address} cannot be dialled. Write what the others connect to.")
    return address


def _addresses(options: argparse.Namespace, study: Study) -> dict[str, Address]:
    if options.relay:
        return {}
    if not options.addresses:
        return {n: Address.of(str(port)) for port, n in enumerate(study.workers, _FIRST_PORT)}
    pairs = [each.partition("=") for each in options.addresses]
    if sorted(name for name, _, _ in pairs) != sorted(study.workers):
        raise UsageError(
            f"--addresses needs one for each of {listed(study.workers)} and no other, as in "
            f"{study.workers[0]}=10.0.0.1:8777. For parties that can only dial out, use --relay."
        )
    addresses = {name: _address("--addresses", text) for name, _, text in pairs}
    if len({*addresses.values()}) < len(addresses):
        raise UsageError("--addresses gives two workers the same host and port")
    return addresses


def _collected(study: Study, folder: Path) -> dict[str, bytes]:
    """Every party's certificate, or none if some are still to come."""
    paths = {name: folder / f"{name}.crt" for name in study.parties}
    if not all(map(os.path.lexists, paths.values())):
        return {}
    return {name: keys.read_certificate(path, name) for name, path in paths.items()}


def _files_of(
    name: str, outline: init_texts.StudyOutline, options: argparse.Namespace
) -> dict[str, bytes]:
    study = outline.study
    texts = {STUDY_FILE: init_texts.study(study), "NEXT.txt": init_texts.steps(outline, name)}
    if name == study.coordinator:
        texts["cluster.toml"] = init_texts.cluster(outline)
    else:
        texts["worker.toml"] = init_texts.worker(outline, name)
    files = {file: text.encode() for file, text in texts.items()}
    if options.schema and name in study.owners:
        files[init_texts.SCHEMA_FILE] = _content(options.schema)
    if ":" in (options.federated or "") and name in (*study.owners, study.coordinator):
        code = Path(options.federated.rpartition(":")[0])
        files[code.name] = _content(code)
    return files


def _content(path: Path) -> bytes:
    try:
        return path.expanduser().read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {str(path)!r}: {error.strerror}") from None


def _write(root: Path, folders: dict[str, dict[str, bytes]], collection: Path | None) -> None:
    """A party's folder may exist already, with its key or its data."""
    files = {root / party / name: own[name] for party, own in folders.items() for name in own}
    _require_absent([*files])
    if collection:
        with writing(collection):
            collection.mkdir(parents=True, exist_ok=True)
    for path, content in files.items():
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                file.write(content)


def _require_absent(paths: Sequence[Path]) -> None:
    for path in paths:
        files = [each for each in path.parents if os.path.lexists(each) and not each.is_dir()]
        if found := files or [path] * os.path.lexists(path):
            raise UsageError(
                f"{str(found[0])!r} exists, so nothing was written. Name a new folder, or move "
                "it away."
            )
