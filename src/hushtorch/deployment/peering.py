"""Links a session to the same coordinator's session on a peer.

The coordinator says which two workers should link up. A worker dials and accepts only the peers in
its own config, at the config's addresses or through its relay.
"""

import collections
import contextlib
import enum
import logging
import queue
import socket
import ssl
import threading
import time
from collections.abc import Callable, Sequence

import msgspec
from torch import Tensor

from hushtorch.deployment import handshake
from hushtorch.deployment.address import Address
from hushtorch.deployment.config_files import WorkerSetup
from hushtorch.deployment.routes import RelayedLink, Route
from hushtorch.errors import WorkerError
from hushtorch.runtime.party.services import Service
from hushtorch.runtime.transport.link import Link
from hushtorch.runtime.transport.tls import identify, secure
from hushtorch.runtime.transport.tls_transport import TlsTransport

log = logging.getLogger("hushtorch")
PEERING = "peering"
_POLL_SECONDS = 0.1


class PeeringRequest(msgspec.Struct, frozen=True):
    caller: str
    callee: str
    is_relayed: bool = False
    """Tells the callee how the caller will come. It only changes the wording of errors."""


class Reach(enum.IntEnum):
    """How a worker can dial a peer. Of two peers, the one with the higher value dials."""

    NONE, RELAY, ADDRESS = range(3)


def open_link(connection: ssl.SSLSocket, setup: WorkerSetup, relay: Address | None = None) -> Link:
    limits = setup.config.limits
    arguments = connection, limits.timeout_seconds, limits.frame_mb << 20
    return RelayedLink(relay, *arguments) if relay else Link(*arguments)


class Peering(Service):
    """To a request of None, it replies with the worker's peers, and how it can dial each."""

    def __init__(
        self,
        setup: WorkerSetup,
        session: bytes,
        transport: TlsTransport,
        refresh: Callable[[WorkerSetup], None],
    ) -> None:
        super().__init__(PeeringRequest | None, self._handle)
        self._setup, self._refresh = setup, refresh
        self._session, self._transport = session, transport
        self._name, self._seconds = setup.config.name, setup.config.limits.handshake_seconds
        self._free_slots = threading.Semaphore(setup.config.limits.connections)
        self._callers: dict[str, queue.Queue[ssl.SSLSocket]] = collections.defaultdict(
            lambda: queue.Queue(1)
        )

    def _handle(
        self, request: PeeringRequest | None, step: int, tensors: Sequence[Tensor]
    ) -> dict[str, Reach] | None:
        self._refresh(self._setup)
        if request is None:
            otherwise = Reach.RELAY if self._setup.relay else Reach.NONE
            peers = self._setup.peers.items()
            return {name: Reach.ADDRESS if peer.address else otherwise for name, peer in peers}
        calls = request.caller == self._name
        peer = request.callee if calls else request.caller
        if peer not in self._setup.peers:
            raise WorkerError(f"{peer!r} is not among the [peers] of worker {self._name!r}")
        connection = self._dial(peer) if calls else self._await(peer)
        relay = self._setup.relay if request.is_relayed else None
        self._transport.add(peer, open_link(connection, self._setup, relay))
        return None

    def admit(self, connection: socket.socket) -> None:
        """Authenticates a caller in its own thread, so that one who stalls holds up nobody."""
        if self._free_slots.acquire(blocking=False):
            threading.Thread(target=self._answer, args=(connection,), daemon=True).start()
        else:
            log.warning("refused a peer: more than limits.connections are waiting")
            connection.close()

    def _dial(self, peer: str) -> ssl.SSLSocket:
        route = Route.to(peer, self._setup.peers[peer], self._setup.relay)
        if route is None:
            raise WorkerError(f"worker {self._name!r} has no address for its peer {peer!r}")
        try:
            preamble = handshake.PEER + self._session
            connection = route.dial(self._setup.identity, self._seconds, preamble)
            return self._check_session(connection)
        except (OSError, WorkerError) as error:
            reason = handshake.explain(error, self._name)
            raise WorkerError(
                f"worker {self._name!r} cannot reach its peer {peer!r} {route}: {reason}"
            ) from None

    def _await(self, peer: str) -> ssl.SSLSocket:
        deadline = time.monotonic() + 2 * self._seconds
        # A further command means that the caller has failed, and the coordinator has moved on.
        while time.monotonic() < deadline and not self._transport.has_command():
            with contextlib.suppress(queue.Empty):
                return self._callers[peer].get(timeout=_POLL_SECONDS)
        raise WorkerError(f"{peer!r} did not reach its peer {self._name!r} in time")

    def _answer(self, connection: socket.socket) -> None:
        try:
            self._refresh(self._setup)
            names = {endpoint.certificate: name for name, endpoint in self._setup.peers.items()}
            context = self._setup.identity.context(names, server=True)
            secured = secure(connection, context, self._seconds)
            name = identify(secured, names)
            self._check_session(secured)
            with contextlib.suppress(queue.Empty):  # Left from an attempt that was given up.
                self._callers[name].get_nowait().close()
            self._callers[name].put(secured)
        except (OSError, WorkerError) as error:
            log.warning("refused a peer: %s", handshake.explain_refusal(error))
        finally:
            self._free_slots.release()

    def _check_session(self, connection: ssl.SSLSocket) -> ssl.SSLSocket:
        theirs = handshake.exchange(connection, self._session, self._seconds)
        if theirs.session != self._session:
            connection.close()
            raise WorkerError("it is in another session")
        return connection
