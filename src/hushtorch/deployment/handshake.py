"""The handshake that opens a link, after TLS and before any frame.

It is JSON, with fields that never change, so that any two versions can tell that they differ.

A coordinator starts with TLS. A peer first sends `PEER` and its session's key in the clear, which
only tells the server which session's process should take the connection. The key is repeated inside
TLS, where it is checked. `hushtorch status` first sends `STATUS`, and gets no session.
"""

import datetime
import socket
import ssl
import struct
import time
from importlib.metadata import version

import msgspec

from hushtorch.errors import WorkerError
from hushtorch.policy.digests import digest

PROTOCOL = 7
"""The version of the messages between parties. Raise it after any change to one."""
PEER, STATUS = b"P", b"S"
PREAMBLE_BYTES = len(PEER) + 16
_LENGTH = struct.Struct("<I")
_MOST_BYTES = 1 << 14
_LONGEST_REFUSAL = 500
_EXPIRED, _NOT_YET_VALID = 10, 9  # OpenSSL's codes.


class _Version(msgspec.Struct, kw_only=True):
    """The fields that every version of hushtorch understands."""

    protocol: int = PROTOCOL
    release: str = version("hushtorch")
    refusal: str | None = None


class WaitingRequest(msgspec.Struct, frozen=True):
    id: str
    since: datetime.datetime


class Hello(_Version):
    """Each end sends one. The server's accepts the caller, unless it has a `refusal`."""

    session: bytes = b""
    """From a coordinator, a random number. Between peers, the session's key."""
    waiting: list[WaitingRequest] = []
    """In answer to `STATUS`, the caller's own requests that wait for the owner."""


def session_key(coordinators_certificate: bytes, number: bytes) -> bytes:
    """The key depends on the certificate, so that no coordinator can name another's session."""
    return digest(coordinators_certificate, number)


def encode(message: Hello) -> bytes:
    text = msgspec.json.encode(message)
    return _LENGTH.pack(len(text)) + text


def missing_bytes(received: bytes | bytearray) -> int:
    if len(received) < _LENGTH.size:
        return _LENGTH.size - len(received)
    (length,) = _LENGTH.unpack_from(received)
    if length > _MOST_BYTES:
        raise WorkerError("it does not speak hushtorch's protocol")
    return int(_LENGTH.size + length - len(received))


def decode(received: bytes | bytearray) -> Hello:
    text = received[_LENGTH.size :]
    try:
        theirs = msgspec.json.decode(text, type=_Version)
        if theirs.protocol != PROTOCOL:
            raise WorkerError(
                f"its hushtorch {theirs.release:.20} speaks protocol {theirs.protocol!s:.20}, and "
                f"hushtorch {_Version().release} here speaks protocol {PROTOCOL}. Install the same "
                "on both."
            )
        if theirs.refusal is not None:
            raise WorkerError(theirs.refusal[:_LONGEST_REFUSAL])
        return msgspec.json.decode(text, type=Hello)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise WorkerError("it does not speak hushtorch's protocol") from None


def receive(connection: ssl.SSLSocket, seconds: float) -> Hello:
    received, deadline = bytearray(), time.monotonic() + seconds
    while missing := missing_bytes(received):
        connection.settimeout(max(deadline - time.monotonic(), 1e-3))
        if not (piece := connection.recv(missing)):
            raise ConnectionError("it closed the connection")
        received += piece
    return decode(received)


def exchange(connection: ssl.SSLSocket, session: bytes, seconds: float) -> Hello:
    """Sends a `Hello`, and returns the other end's message. An error closes the connection."""
    try:
        connection.sendall(encode(Hello(session=session)))
        return receive(connection, seconds)
    except BaseException:
        connection.close()
        raise


def explain_refusal(error: Exception) -> str:
    """Why a caller was not let in, for the worker's own log."""
    if isinstance(error, ssl.SSLCertVerificationError):
        if getattr(error, "verify_code", None) in (_EXPIRED, _NOT_YET_VALID):
            return f"its {error.verify_message}"
        return "its certificate is not one that the config names for this role"
    match getattr(error, "reason", None):
        case "PEER_DID_NOT_RETURN_A_CERTIFICATE":
            return "it showed no certificate"
        case str(reason) if "_ALERT_" in reason:
            return f"it did not accept this worker's certificate ({reason})"
        case str(reason):
            return f"it did not complete a TLS 1.3 handshake ({reason})"
    if isinstance(error, TimeoutError):
        return "its handshake took longer than limits.handshake_seconds"
    return str(error)


def explain(error: Exception, own_name: str) -> str:
    """Why a link could not be made, for the party that dialled."""
    if isinstance(error, ssl.SSLCertVerificationError):
        if (code := getattr(error, "verify_code", None)) == _EXPIRED:
            return "its certificate has expired. It must make a new one, and hand that out."
        if code == _NOT_YET_VALID:
            return "its certificate is not yet valid. Check the clocks of both machines."
        return (
            "it did not show the certificate that is on file for it. Check both, and the address."
        )
    if isinstance(error, ConnectionRefusedError):
        return "nothing listens there. Start `hushtorch worker`, and check its `listen` key."
    if isinstance(error, TimeoutError):
        return "it did not answer in time. Check the address, and any firewall on the way."
    if isinstance(error, socket.gaierror):
        return "there is no such host"
    if isinstance(error, ssl.SSLError | ConnectionError):
        return (
            f"it did not accept the certificate of {own_name!r} ({error}). Its config must name "
            "that party, with its current certificate."
        )
    return str(error)
