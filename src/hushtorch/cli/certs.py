"""`hushtorch certs`: one party's key and certificate, made on its own machine."""

import argparse
import sys
from pathlib import Path

from hushtorch.deployment import keys
from hushtorch.deployment.keys import STUDY_FILE
from hushtorch.deployment.study import Study
from hushtorch.errors import ConfigError, UsageError
from hushtorch.wording import listed

_MOST_DAYS = 36_500


def run(options: argparse.Namespace) -> None:
    if not 1 <= options.days <= _MOST_DAYS:
        raise UsageError(f"--days must be from 1 to {_MOST_DAYS:,}, not {options.days}")
    study = _study_of(options.name, options.dir)
    key, certificate = keys.make_keys(options.name, options.dir, options.days)
    print(f"{key}: the private key. It never leaves this machine.")
    print(f"{certificate}: the certificate. Give it to the organiser, or to the other parties.")
    if study:
        _add_to_collection(certificate, study.collection(options.dir))
        return
    print("With `hushtorch init`, you will check one fingerprint for the whole study later.")
    print("Without it, have them check this certificate's with you, by another channel:")
    print(f"  {keys.fingerprint(keys.read_certificate(certificate, options.name))}")


def _study_of(name: str, folder: Path) -> Study | None:
    try:
        study = Study.read(folder)
    except ConfigError:
        return None
    if name not in study.parties:
        print(f"warning: {STUDY_FILE} has only {listed(study.parties)}", file=sys.stderr)
        return None
    return study


def _add_to_collection(certificate: Path, collection: Path) -> None:
    if not collection.is_dir():
        return
    copy = collection / certificate.name
    try:
        with copy.open("xb") as file:
            file.write(certificate.read_bytes())
    except OSError as error:
        print(f"warning: cannot write {copy}: {error.strerror}. Copy it there.", file=sys.stderr)
    else:
        print(f"{copy}: a copy, where the study's certificates are collected.")
