"""`sy.connect`: the script's sessions with workers that others run."""

import atexit
import functools
import itertools
import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from os import PathLike
from typing import Self, TypeVar

from hushtorch.deployment import handshake
from hushtorch.deployment.address import Address
from hushtorch.deployment.config_files import Endpoint, read_cluster_setup
from hushtorch.deployment.expiry import expiry_warnings
from hushtorch.deployment.hosting import CATALOGUE
from hushtorch.deployment.peering import PEERING, PeeringRequest, Reach
from hushtorch.deployment.routes import RelayedLink, Route
from hushtorch.errors import UsageError, WorkerError
from hushtorch.policy.datasets import Listing
from hushtorch.policy.network import GuardedNetwork
from hushtorch.runtime.coordinator.directory import WorkerPool, known_workers
from hushtorch.runtime.coordinator.network import open_meters, open_networks
from hushtorch.runtime.coordinator.worker_proxy import WorkerProxy
from hushtorch.runtime.transport.link import GOODBYE, Link
from hushtorch.runtime.transport.tls import Identity
from hushtorch.tables.join import Names, join
from hushtorch.tables.sharing import pooled_table
from hushtorch.tables.table import SharedTable
from hushtorch.workers import Worker

log = logging.getLogger("hushtorch")
_Body = TypeVar("_Body")
_CLOSED = "the connection to its cluster is closed. Call get() before that."
_DIALS_AT_ONCE = 32
_LINKING_SECONDS = 60
"""Added to the timeout, as a new session may first have to start a GPU's driver."""


class _TooSlowError(WorkerError):
    pass


class ConnectedWorker(Worker):
    """A worker of a `Cluster`."""


class Cluster(WorkerPool):
    """A session with each of several workers, from `connect`. Closing it frees all that it made.

    `cluster["north"]` is one worker, and iterating gives them all. `holders` and `dealer` are those
    that the cluster file names.

    Args:
        name: This coordinator's name.
        identity: Its key and certificate.
        timeout: The seconds of silence after which a worker counts as gone.
        relay: Where to reach the workers that have no address.
    """

    holders: tuple[Worker, ...]
    dealer: Worker | None

    def __init__(
        self, name: str, identity: Identity, timeout: float, relay: Address | None = None
    ) -> None:
        self.name, self._identity, self._timeout, self._relay = name, identity, timeout, relay
        self._session = os.urandom(16)
        self._endpoints: dict[str, Endpoint] = {}
        self._workers: dict[str, Worker] = {}
        self._unlinked: set[tuple[str, str]] = set()
        """Pairs of workers, in sorted order, that have yet to be told to link up."""
        self._network = GuardedNetwork()
        # Log a loss at once, as the script may wait hours for an approval before its next call.
        self._network.transport.on_loss = functools.partial(log.warning, "worker %r is gone: %s")
        self._network.transport.start_heartbeat()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        try:
            if open_meters and kind is None:
                self._network.count(self._network.worker_ids)
        finally:
            self.close()

    def __getitem__(self, name: str) -> Worker:
        if name not in self._workers:
            raise UsageError(f"the cluster has no worker {name!r}, only {list(self._workers)}")
        return self._workers[name]

    def __iter__(self) -> Iterator[Worker]:
        return iter(self._workers.values())

    def __len__(self) -> int:
        return len(self._workers)

    def __repr__(self) -> str:
        return f"<Cluster of {', '.join(map(repr, self._workers))}>"

    def close(self) -> None:
        """Ends the sessions. The workers free all that this script had on them."""
        _disconnect(self._network)

    def catalogue(self, tag: str) -> dict[str, Listing]:
        """Describes a hosted data set on each worker, without any of its values.

        Args:
            tag: The data set's name, or one of its tags.

        Returns:
            The listing of each connected worker that has such a set, in the cluster file's order.

        Raises:
            UsageError: If a worker has several data sets with this tag.
        """
        network, found = self._network, {}
        with network.lock:
            present = [name for name in self._workers if name in network.worker_ids]
            replies = network.rpc.call(CATALOGUE, tag, present, list[Listing])
            for name, listings in zip(present, replies, strict=True):
                if len(listings) > 1:
                    names = [each.name for each in listings]
                    raise UsageError(f"{name!r} has {names} under {tag!r}: name one of them")
                if listings:
                    found[name] = listings[0]
        return found

    def table(
        self, tag: str, owners: Sequence[str] | None = None, *, split: str = "train"
    ) -> SharedTable:
        """Has the owners of a table share their rows with the holders. Nothing is revealed.

        Args:
            tag: The data set's name, or one of its tags.
            owners: Those whose rows to take. By default all who host it.
            split: "test" takes the owners' `test` files.

        Returns:
            All their rows, with columns matched by name. Keys and free text are left out.

        Raises:
            DataError: It is not hosted, or not a table, or the owners' schemas differ.
            PrivacyError: An owner does not allow the cluster file's holders and dealer.
            WorkerError: A worker was lost, and `owners` does not say whose rows to take.
        """
        return pooled_table(self, tag, owners, split)

    def join(
        self,
        left_tag: str,
        right_tag: str,
        on: Names = None,
        *,
        left_on: Names = None,
        right_on: Names = None,
        owners: Sequence[str] | None = None,
        suffixes: Sequence[str] = ("_x", "_y"),
    ) -> SharedTable:
        """The inner join of two owners' tables. Nobody learns a key, or which rows matched.

        Args:
            left_tag: The name of one owner's table, or one of its tags.
            right_tag: That of the other's. If two owners use the same, give it twice.
            on: The key's column or columns. It must be the `key` in both owners' configs, which
                is also the default.
            left_on: In place of `on`, if the two configs' keys have different names.
            right_on: The other owner's names for the same columns.
            owners: The left owner and the right, if several workers host a tag.
            suffixes: What to add to the name of a column that both tables have.

        Returns:
            The rows that match, in a random order, without the key. They are both owners' data.

        Raises:
            DataError: If no worker hosts a tag, or no row matches.
            PrivacyError: If an owner does not allow this join, or the dealer is no third party.
            UsageError: If a tag is ambiguous, or the key is not the one that the configs name.
            WorkerError: If an owner's keys are empty or repeated. Only its own log says which.

        Examples:
            >>> with sy.connect("cluster.toml") as cluster:
            ...     table = cluster.join("accounts", "purchases", on="id")
            ...     len(table), table.columns
            (2, ['income', 'spent'])
        """
        if (left_on is None) != (right_on is None) or not (on is None or left_on is None):
            raise UsageError("name the key with on=, or else with both left_on= and right_on=")
        keys = (on, on) if left_on is None else (left_on, right_on)
        return join(self, (left_tag, right_tag), keys, owners, suffixes)

    def rejoin(self) -> list[str]:
        """Dials the workers that are gone, and links up any that were too busy for that before.

        Returns:
            The names of the workers that are back. What they held before is lost.
        """
        return self._join(self._gone(), missing_ok=True)

    def _redial(self) -> list[str]:
        return self._join(self._gone(), missing_ok=True, links_peers=False)

    def _gone(self) -> dict[str, Endpoint]:
        present = self._network.worker_ids
        return {name: each for name, each in self._endpoints.items() if name not in present}

    def _require_none_lost(self, tag: str) -> None:
        """Pooling the rows of whoever is left would give another result, with no sign of that."""
        for name in self._network.transport.links:
            try:
                self._network.require_alive(name)
            except WorkerError as error:
                raise WorkerError(
                    f"{error}\nAny rows that it hosts as {tag!r} would be left out. Call "
                    "cluster.rejoin() once it is back, or name the owners, as in "
                    "cluster.table(tag, owners=[...])."
                ) from None

    def _join(
        self, endpoints: Mapping[str, Endpoint], missing_ok: bool, links_peers: bool = True
    ) -> list[str]:
        network, joined = self._network, []
        self._endpoints |= endpoints
        for name in endpoints:
            self._workers.setdefault(name, ConnectedWorker(WorkerProxy(name, network)))
        with network.lock, ThreadPoolExecutor(_DIALS_AT_ONCE) as pool:
            errors = []
            for name, dialled in [(name, pool.submit(self._dial, name)) for name in endpoints]:
                try:
                    dialled.result()
                    joined.append(name)
                except WorkerError as error:
                    network.transport.absent[name] = str(error)
                    errors.append(error)
            if not links_peers:
                pairs = itertools.combinations(sorted(map(str, network.worker_ids)), 2)
                self._unlinked |= {pair for pair in pairs if {*pair} & {*joined}}
            elif missing_ok or not errors:
                errors += self._link_peers(joined)
        if errors and not missing_ok:
            raise WorkerError("\n".join(map(str, errors)))
        for each in errors:
            log.warning("%s", each)
        known_workers.extend(w for w in self._workers.values() if w not in known_workers)
        return joined

    def _dial(self, name: str) -> None:
        route = Route.to(name, self._endpoints[name], self._relay)
        assert route
        try:
            connection = route.dial(self._identity, self._timeout)
            handshake.exchange(connection, self._session, self._timeout)
        except (OSError, WorkerError) as error:
            reason = handshake.explain(error, self.name)
            raise WorkerError(f"cannot connect to worker {name!r} {route}: {reason}") from None
        arguments = connection, self._timeout
        link = RelayedLink(route.address, *arguments) if route.is_relayed else Link(*arguments)
        self._network.add_worker(name, link)

    def _link_peers(self, newcomers: Sequence[str]) -> list[WorkerError]:
        """Links each pair that list each other as peers. Slow pairs wait for the next call."""
        present = sorted(map(str, self._network.worker_ids))
        pairs = itertools.combinations(present, 2)
        due = [pair for pair in pairs if pair in self._unlinked or {*pair} & {*newcomers}]
        if not newcomers and not due:
            return []
        self._unlinked = {*due}
        errors: list[WorkerError] = []
        can_dial: dict[str, dict[str, Reach]] = {}
        step, deadline = self._network.rpc.start(PEERING, None, present), self._linking_deadline()
        for name in present:
            try:
                can_dial[name] = self._reply(name, step, dict[str, Reach], deadline)
            except WorkerError as error:
                errors.append(error)
        for pair in due:
            if not all(name in can_dial for name in pair):
                continue
            self._unlinked.remove(pair)
            forth, back = (can_dial[one].get(other) for one, other in (pair, pair[::-1]))
            if forth is None or back is None or not (best := max(forth, back)):
                continue
            caller, callee = pair if forth == best else pair[::-1]
            request = PeeringRequest(caller, callee, is_relayed=best == Reach.RELAY)
            try:
                step = self._network.rpc.start(PEERING, request, pair)
                deadline = self._linking_deadline()
                for name in (request.caller, request.callee):
                    self._reply(name, step, type(None), deadline)
            except _TooSlowError as error:
                errors.append(error)
                self._unlinked.add(pair)
                del can_dial[name]  # Skip its other peers, as each would cost a whole wait too.
            except WorkerError as error:
                errors.append(error)
        return errors

    def _linking_deadline(self) -> float:
        return time.monotonic() + self._timeout + _LINKING_SECONDS

    def _reply(self, name: str, step: int, kind: type[_Body], deadline: float) -> _Body:
        """Waits until the deadline at most, as a worker that is stuck still sends heartbeats."""
        if not [*self._network.transport.arrivals([name], step, deadline - time.monotonic())]:
            raise _TooSlowError(
                f"worker {name!r} did not link up with its peers within "
                f"{self._timeout + _LINKING_SECONDS:g} s. It is running, but busy or stuck: see "
                "its log. If it is only slow, raise timeout_seconds in the cluster file."
            )
        return self._network.rpc.receive(name, step, kind).body


def _disconnect(network: GuardedNetwork) -> None:
    network.transport.on_loss = lambda peer, reason: None
    # Pass on any losses, so that a worker that has not noticed one logs why the session ended.
    network.close(_CLOSED, told="; ".join([GOODBYE, *network.transport.losses()]))


@atexit.register
def _disconnect_at_exit() -> None:
    """A script that ends without `close()` has not failed, so its workers should not log that."""
    for network in open_networks:
        # Another thread may hold the lock for good, as it waits for an approval.
        if isinstance(network, GuardedNetwork) and network.transport.lock.acquire(timeout=1):
            try:
                _disconnect(network)
            finally:
                network.transport.lock.release()


def connect(cluster_file: str | PathLike[str], *, missing_ok: bool = False) -> Cluster:
    """Opens a session with each worker in the file, and has them link up with each other.

    Args:
        cluster_file: The path of a TOML file with this party's name and the workers' addresses,
            or a relay's.
        missing_ok: Count a worker that cannot be reached as gone, for `rejoin()` to try again.

    Returns:
        The cluster. Use it in a `with` block, or `close()` it.

    Raises:
        ConfigError: If the file, or a key or certificate that it names, is missing or wrong.
        WorkerError: If a worker cannot be reached, refuses this party, or cannot reach a peer.

    Examples:
        >>> with sy.connect("cluster.toml") as cluster:
        ...     x = sy.share(torch.tensor([2, 3]), *cluster.holders, crypto_provider=cluster.dealer)
        ...     (x * x).get()
        tensor([4, 9])
    """
    setup = read_cluster_setup(cluster_file)
    config = setup.config
    for warning in expiry_warnings(setup.certificates):
        log.warning("%s", warning)
    cluster = Cluster(config.name, setup.identity, config.timeout_seconds, setup.relay)
    try:
        cluster._join(setup.workers, missing_ok)
    except BaseException:
        cluster.close()
        raise
    cluster.holders = tuple(cluster[name] for name in config.holders)
    cluster.dealer = cluster[config.dealer] if config.dealer else None
    return cluster
