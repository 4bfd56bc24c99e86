"""`hushtorch status`: who is up, and what waits for approval. It opens no session."""

import argparse
import datetime
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from hushtorch.deployment import handshake
from hushtorch.deployment.address import Address
from hushtorch.deployment.config_files import (
    ClusterSetup,
    WorkerSetup,
    read_cluster_setup,
    read_setup,
)
from hushtorch.deployment.expiry import expiry_warnings
from hushtorch.deployment.logs import printable
from hushtorch.deployment.relay_protocol import RelayMessage
from hushtorch.deployment.routes import Route, ask_relay
from hushtorch.errors import UsageError, WorkerError
from hushtorch.policy.state_folder import StateFolder

_MOST_SECONDS = 10
_DIALS_AT_ONCE = 32
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class _PartyStatus(NamedTuple):
    name: str
    lines: list[str]
    is_down: bool = False


def run(options: argparse.Namespace) -> None:
    setup: ClusterSetup | WorkerSetup
    if options.cluster:
        setup = read_cluster_setup(options.cluster)
        others, seconds = setup.workers, setup.config.timeout_seconds
        routes = []
    else:
        setup = read_setup(options.config)
        others, seconds = setup.peers, setup.config.limits.handshake_seconds
        routes = _own_routes(setup)
    found = {name: Route.to(name, endpoint, setup.relay) for name, endpoint in others.items()}
    routes += filter(None, found.values())
    seconds = min(seconds, _MOST_SECONDS)

    probes: list[Callable[[], _PartyStatus]] = []
    if setup.relay and any(route.is_relayed for route in routes):
        probes.append(functools.partial(_probe_relay, setup, setup.relay, seconds))
    probes += [functools.partial(_probe_worker, setup, route, seconds) for route in routes]
    with ThreadPoolExecutor(_DIALS_AT_ONCE) as pool:
        statuses = [*pool.map(lambda probe: probe(), probes)]

    lines = [line for status in statuses for line in status.lines]
    lines += [
        f"{name}: not checked, as it has no address here" for name in found if not found[name]
    ]
    if isinstance(setup, WorkerSetup):
        lines += _waiting_here(setup)
    lines += [f"warning: {each}" for each in expiry_warnings(setup.certificates)]
    print(*map(printable, lines), sep="\n", flush=True)
    if down := dict.fromkeys(status.name for status in statuses if status.is_down):
        raise WorkerError(f"down or out of reach: {', '.join(down)}")


def _own_routes(setup: WorkerSetup) -> list[Route]:
    route, routes = functools.partial(Route, setup.config.name, setup.identity.certificate), []
    if setup.listen:
        host, port = setup.listen
        if not port:
            raise UsageError("a worker on port 0 cannot be found. Name a port in `listen`.")
        routes.append(route(Address(_LOOPBACK_OF.get(host, host), port)))
    if setup.relay:
        routes.append(route(setup.relay, is_relayed=True))
    return routes


def _probe_relay(setup: ClusterSetup | WorkerSetup, relay: Address, seconds: float) -> _PartyStatus:
    try:
        ask_relay(relay, setup.identity, RelayMessage("check"), seconds).close()
    except WorkerError as error:
        return _PartyStatus("the relay", [f"the relay: DOWN at {relay}: {error}"], is_down=True)
    return _PartyStatus("the relay", [f"the relay: up at {relay}"])


def _probe_worker(setup: ClusterSetup | WorkerSetup, route: Route, seconds: float) -> _PartyStatus:
    try:
        with route.dial(setup.identity, seconds, handshake.STATUS) as connection:
            waiting = handshake.exchange(connection, b"", seconds).waiting
    except (OSError, WorkerError) as error:
        reason = handshake.explain(error, setup.config.name)
        return _PartyStatus(route.name, [f"{route.name}: DOWN {route}: {reason}"], is_down=True)
    lines = [f"  request {each.id} waits for its owner, {_since(each.since)}" for each in waiting]
    return _PartyStatus(route.name, [f"{route.name}: up {route}", *lines])


def _waiting_here(setup: WorkerSetup) -> Sequence[str]:
    try:
        requests = StateFolder(setup.state).waiting()
    except OSError as error:
        raise UsageError(
            f"cannot read {str(setup.state)!r}: {error.strerror}. Run this as the worker's user."
        ) from None
    return [
        f"request {each.id} from {each.coordinator} waits for `hushtorch approve`, "
        + _since(each.time)
        for each in requests
    ] or ["no request waits for approval"]


def _since(time: datetime.datetime) -> str:
    return f"since {time:%Y-%m-%d %H:%M} UTC"
