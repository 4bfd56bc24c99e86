"""`hushtorch worker`: serves until SIGTERM or Ctrl-C."""

import argparse
from pathlib import Path

from hushtorch.deployment import checks, keys
from hushtorch.deployment.config_files import WorkerSetup, read_setup
from hushtorch.deployment.hosting import HostedData
from hushtorch.deployment.logs import log_to_stderr
from hushtorch.deployment.probe import require_device
from hushtorch.deployment.server import Server
from hushtorch.errors import ConfigError
from hushtorch.wording import all_of, listed


def run(options: argparse.Namespace) -> None:
    setup = read_setup(options.config)
    log_to_stderr()
    if options.check:
        return _check(setup, options.config)
    try:
        server = Server(setup)
    except ConfigError as error:
        raise ConfigError(f"{options.config}: {error}") from None
    return server.serve()


def _check(setup: WorkerSetup, path: Path) -> None:
    require_device(setup.config.device)
    for role, endpoints in [("coordinator", setup.coordinators), ("peer", setup.peers)]:
        for name, (certificate, _) in endpoints.items():
            problem = keys.why_invalid(certificate)
            print(f"{role} {name}: {keys.fingerprint(certificate)}", *[problem] * bool(problem))
    for name, config in setup.config.data.items():
        hosted = HostedData(setup.config.name, name, config)
        hosted.check()
        shapes = [list(t.shape) for t, _ in hosted.tensors()]
        print(f"data {name}: policy {config.policy}, tensors of {', '.join(map(str, shapes))}")
        if (listing := hosted.listing()).schema:
            label = f"the label is {listing.label!r}" if listing.label else "there is no label"
            kind = f", of {listed(listing.classes)}" if listing.classes else ", a number"
            key = f"; the key is {all_of(listing.key)}" * bool(listing.key)
            print(f"data {name}: {label}{kind * bool(listing.label)}{key}")
    checks.require_no_mistakes(setup, path)
