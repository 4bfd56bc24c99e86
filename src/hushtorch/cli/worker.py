"""`hushtorch worker`: serves until SIGTERM or Ctrl-C."""

import argparse
import logging
import signal
import sys
from pathlib import Path

from hushtorch.cli.confirm import fingerprint_in
from hushtorch.deployment import checks, exposure, keys, terms
from hushtorch.deployment.config_files import WorkerSetup, read_setup
from hushtorch.deployment.expiry import expiry_warnings
from hushtorch.deployment.exposure_on_disk import plans_in_force
from hushtorch.deployment.hosting import HostedData
from hushtorch.deployment.logs import log_to_stderr, printable
from hushtorch.deployment.probe import require_device
from hushtorch.deployment.server import Server
from hushtorch.errors import ConfigError, HushError
from hushtorch.policy.budget import BudgetLedger
from hushtorch.wording import all_of, listed

log = logging.getLogger("hushtorch")


def run(options: argparse.Namespace) -> None:
    if not options.check:  # It would end a worker that is still starting.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    setup = read_setup(options.config)
    log_to_stderr()
    if options.check:
        return _check(setup, options.config)
    if fingerprint := fingerprint_in(options.config, setup.config):
        log.info("the study's fingerprint is %s", fingerprint)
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
    if fingerprint := fingerprint_in(path, setup.config):
        print(f"study: {fingerprint}")
    for line in terms.of_worker(setup.config):
        print(printable(line))
    warnings = [*checks.policy_warnings(setup), *expiry_warnings(setup.certificates)]
    for name, config in setup.config.data.items():
        hosted = HostedData(setup.config.name, name, config)
        with checks.owners_modules(setup):  # A data set may be made by the owner's code.
            hosted.check()
        print(f"data {name}: policy {config.policy}, {hosted.contents()}")
        if (listing := hosted.listing()).schema:
            label = f"the label is {listing.label!r}" if listing.label else "there is no label"
            kind = f", of {listed(listing.classes)}" if listing.classes else ", a number"
            key = f"; the key is {all_of(listing.key)}" * bool(listing.key)
            print(f"data {name}: {label}{kind * bool(listing.label)}{key}")
        print("\n".join(map(printable, _terms(setup, name))))
        if config.kind != "weights":
            gaps = exposure.of_rows(name, config, hosted.shapes()[0][0])
            warnings += [f"{key}: {problem}" for key, problem in gaps]
    sys.stdout.flush()
    for warning in warnings:
        print(printable(f"warning: {path}: {warning}"), file=sys.stderr)
    checks.require_no_mistakes(setup, path)


def _terms(setup: WorkerSetup, name: str) -> list[str]:
    data = setup.config.data[name]
    try:
        if setup.state.is_dir():
            next(setup.state.iterdir(), None)  # To others, a private folder would seem empty.
        spent = BudgetLedger(setup.state).spent(name, data.privacy) if data.privacy else None
        return terms.of_data(setup.config, data, spent, plans_in_force(setup, name))
    except (HushError, OSError) as error:
        unknown = f"  Its approved plans and its spending are not shown: {error}"
        return [*terms.of_data(setup.config, data), unknown]
