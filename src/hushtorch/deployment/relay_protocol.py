"""What a party and a relay say to each other.

Note [Relay]
Every connection to a relay starts with TLS 1.3, in which the party shows its certificate and proves
that it holds the key. That alone gives it its name: no message says who its sender is. The relay's
own key is a throwaway that nobody checks, as nothing secret rests on who the relay is. Each message
is JSON, in a TLS record of its own.

    worker -> relay    register           and stays connected, with a `ping` now and then
    caller -> relay    call NAME
    relay -> worker    incoming TICKET    on the connection that it registered
    worker -> relay    answer TICKET      on a new connection
    relay -> both      ok

After that `ok`, all three drop this outer TLS, and the relay copies bytes between the two TCP
connections. The parties then do all that they would on a direct one, from their own pinned TLS
handshake on. So a link is not encrypted twice, and is a plain socket that can be handed to a
session's process and rekeyed.
"""

import socket
import ssl
from typing import Annotated, Literal

import msgspec

from hushtorch.runtime.transport.rekeying import RECORD_BYTES

VERSION = 1
PING_SECONDS = 15
"""Well within the time for which a NAT or a firewall remembers an idle connection."""
SILENCE_SECONDS = 3 * PING_SECONDS
"""After this, either end counts a registration as lost."""

Request = Literal["register", "call", "answer", "check", "ping"]
Reply = Literal["ok", "incoming", "unknown", "absent", "silent", "full", "replaced", "version"]
"""A relay sends no text, so a false one cannot put its own advice in a party's errors."""


class RelayMessage(msgspec.Struct, frozen=True):
    kind: Request | Reply
    subject: Annotated[str, msgspec.Meta(max_length=64)] = ""
    """The name of the party to call, or a ticket."""
    seconds: Annotated[float, msgspec.Meta(ge=0)] = 0
    """How long a caller will wait."""
    version: int = VERSION


class RelayProtocolError(OSError):
    """The other end did not say what was due. The text is a clause about "it"."""


def send(connection: ssl.SSLSocket, message: RelayMessage) -> None:
    connection.sendall(msgspec.json.encode(message))


def receive(connection: ssl.SSLSocket) -> RelayMessage:
    if not (record := connection.recv(RECORD_BYTES)):
        raise ConnectionError("it closed the connection")
    try:
        return msgspec.json.decode(record, type=RelayMessage)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise RelayProtocolError("it does not speak the protocol of `hushtorch relay`") from None


def without_tls(connection: ssl.SSLSocket) -> socket.socket:
    """The TCP connection underneath. TLS reads whole records and no more, so no byte is lost."""
    return socket.socket(fileno=connection.detach())
