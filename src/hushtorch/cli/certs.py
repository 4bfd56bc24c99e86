"""`hushtorch certs`: one party's key and certificate, made on its own machine."""

import argparse

from hushtorch.deployment import keys
from hushtorch.errors import UsageError

_MOST_DAYS = 36_500


def run(options: argparse.Namespace) -> None:
    if not 1 <= options.days <= _MOST_DAYS:
        raise UsageError(f"--days must be from 1 to {_MOST_DAYS:,}, not {options.days}")
    key, certificate = keys.make_keys(options.name, options.dir, options.days)
    print(f"{key}: the private key. It never leaves this machine.")
    print(f"{certificate}: the certificate. Give it to the other parties.")
    print("Have them check its fingerprint with you, by another channel:")
    print(f"  {keys.fingerprint(keys.read_certificate(certificate, options.name))}")
