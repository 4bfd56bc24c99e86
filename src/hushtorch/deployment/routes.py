"""Dials a worker, at its own address or through a relay. See Note [Relay]."""

import socket
import ssl
from typing import NamedTuple

from hushtorch.deployment import relay_protocol
from hushtorch.deployment.address import Address
from hushtorch.deployment.config_files import Endpoint
from hushtorch.deployment.relay_protocol import RelayMessage, RelayProtocolError
from hushtorch.errors import WorkerError
from hushtorch.runtime.transport.frames import MAX_PAYLOAD_BYTES
from hushtorch.runtime.transport.link import Link
from hushtorch.runtime.transport.tls import Identity, identify, secure

_REFUSALS = {
    "unknown": "the relay has no certificate for that worker. Put its .crt file in the relay's "
    "--certificates folder.",
    "absent": "that worker is not connected to the relay. Start `hushtorch worker`, and check its "
    "`relay` key and its log.",
    "silent": "that worker did not answer the relay in time. It may be frozen or cut off.",
    "full": "the relay is at its limit of connections for this party. Try later.",
    "replaced": "another process has registered at the relay with this worker's key. Run only one.",
    "version": "the relay speaks another protocol version. Install the same hushtorch there.",
}


class Route(NamedTuple):
    """How to reach one worker."""

    name: str
    certificate: bytes
    address: Address
    """The relay's, if `is_relayed`."""
    is_relayed: bool = False

    @staticmethod
    def to(name: str, endpoint: Endpoint, relay: Address | None) -> "Route | None":
        """A worker's own address comes before the relay. None if there is neither."""
        address = endpoint.address or relay
        return address and Route(name, endpoint.certificate, address, endpoint.address is None)

    def __str__(self) -> str:
        return f"{'through the relay ' * self.is_relayed}at {self.address}"

    def dial(self, identity: Identity, seconds: float, preamble: bytes = b"") -> ssl.SSLSocket:
        """Raises WorkerError if the fault is the relay's to report, and otherwise OSError."""
        if not self.is_relayed:
            return identity.dial(self.address, self.certificate, seconds, preamble)
        context = identity.context([self.certificate], server=False)
        call = RelayMessage("call", self.name, seconds)
        with ask_relay(self.address, identity, call, seconds) as connection:
            connection.sendall(preamble)
            secured = secure(connection, context, seconds)
        identify(secured, {self.certificate: None})
        return secured


class RelayedLink(Link):
    """A link that names its relay when it breaks, as that may be what failed."""

    def __init__(
        self,
        relay: Address,
        connection: ssl.SSLSocket,
        timeout: float,
        most_bytes: int = MAX_PAYLOAD_BYTES,
    ) -> None:
        super().__init__(connection, timeout, most_bytes)
        self._relay = relay

    def close(self, reason: str) -> None:
        is_unexplained = reason.startswith(("its connection closed", "it gave no sign of life"))
        advice = (
            f". It was reached through the relay at {self._relay}, so either of them may have "
            "failed: `hushtorch status` says which"
        )
        super().close(reason + advice * is_unexplained)


def relay_context(identity: Identity) -> ssl.SSLContext:
    """Shows this party's certificate, and accepts any from the relay. Never use it for a link."""
    context = identity.context([identity.certificate], server=False)
    context.verify_mode = ssl.CERT_NONE
    return context


def ask_relay(
    relay: Address, identity: Identity, request: RelayMessage, seconds: float
) -> socket.socket:
    """Returns the TCP connection, once the relay has agreed. Raises WorkerError otherwise."""
    try:
        context = relay_context(identity)
        with secure(socket.create_connection(relay, seconds), context, seconds) as connection:
            relay_protocol.send(connection, request)
            require_ok(relay_protocol.receive(connection))
            plain = relay_protocol.without_tls(connection)
    except OSError as error:
        raise WorkerError(explain_relay(error)) from None
    plain.settimeout(seconds)
    return plain


def require_ok(reply: RelayMessage) -> None:
    if reply.kind != "ok":
        raise WorkerError(_REFUSALS.get(reply.kind, "the relay answered out of turn"))


def explain_relay(error: Exception) -> str:
    """Why a party could not use its relay."""
    if isinstance(error, ConnectionRefusedError):
        return "the relay is down: nothing listens there. Start `hushtorch relay`."
    if isinstance(error, TimeoutError):
        return "the relay did not answer in time. Check its address, and any firewall on the way."
    if isinstance(error, socket.gaierror):
        return "the relay's host name is not known. Check the `relay` key."
    is_alert = "_ALERT_" in (getattr(error, "reason", None) or "")
    if is_alert:
        return (
            "the relay did not accept this party's certificate. Its current .crt file must be in "
            "the relay's --certificates folder."
        )
    if isinstance(error, ConnectionError | ssl.SSLEOFError):
        return "the relay closed the connection. It has stopped, or else its log says why."
    if isinstance(error, ssl.SSLError | RelayProtocolError):
        return "what listens there is not `hushtorch relay`. Check the `relay` key."
    if isinstance(error, OSError):
        return f"the relay cannot be reached: {error.strerror or error}"
    return str(error)
