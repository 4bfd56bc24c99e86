"""Authenticates a connection that the server has accepted, without ever blocking."""

import contextlib
import select
import socket
import ssl
import time
from collections.abc import Callable, Generator, Mapping
from typing import NamedTuple, TypeVar

from hushtorch.deployment import handshake
from hushtorch.deployment.address import Address
from hushtorch.deployment.handshake import Hello
from hushtorch.errors import WorkerError
from hushtorch.runtime.transport.tls import identify

_Result = TypeVar("_Result")
Waiting = Generator[int, None, _Result]
"""A generator that yields the poll event that it waits for."""


class Coordinator(NamedTuple):
    name: str
    session: bytes
    relay: Address | None = None
    """The relay that it came through, if any."""


class Peer(NamedTuple):
    session: bytes


class StatusCaller(NamedTuple):
    name: str
    certificate: bytes


Caller = Coordinator | Peer | StatusCaller


class TrustedParties(NamedTuple):
    """A server's TLS context, and the name for each certificate that it accepts."""

    context: ssl.SSLContext
    names: Mapping[bytes, str]


class PendingConnection:
    def __init__(
        self,
        connection: socket.socket,
        origin: str,
        trusted: Callable[[bool], TrustedParties],
        seconds: float,
        relay: Address | None = None,
    ) -> None:
        """`trusted` gives those who may ask for the status if passed True, or else a session."""
        connection.setblocking(False)
        self.connection, self.origin, self.relay = connection, origin, relay
        self.deadline = time.monotonic() + seconds
        self.awaited = select.POLLIN
        self._steps = self._identify(trusted)

    def advance(self) -> Caller | None:
        """Returns the caller, or None until it is known. OSError or WorkerError refuses it."""
        try:
            self.awaited = next(self._steps)
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]
        return None

    def close(self, last_message: Hello | None = None) -> None:
        """Only a party that has shown its certificate is sent the message."""
        with contextlib.suppress(OSError, ValueError):
            if last_message and isinstance(self.connection, ssl.SSLSocket):
                self.connection.send(handshake.encode(last_message))
        self.connection.close()

    def _identify(self, trusted: Callable[[bool], TrustedParties]) -> Waiting[Caller]:
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        first_byte = yield from retry(self.connection.recv, 1, socket.MSG_PEEK)
        if first_byte == handshake.PEER:
            preamble = yield from self._read(lambda got: handshake.PREAMBLE_BYTES - len(got))
            return Peer(bytes(preamble[len(handshake.PEER) :]))
        if wants_status := first_byte == handshake.STATUS:
            self.connection.recv(1)
        context, names = trusted(wants_status)
        self.connection = secured = context.wrap_socket(
            self.connection, server_side=True, do_handshake_on_connect=False
        )
        yield from retry(secured.do_handshake)
        name, certificate = identify(secured, names), secured.getpeercert(binary_form=True) or b""
        hello = handshake.decode((yield from self._read(handshake.missing_bytes)))
        if wants_status:
            return StatusCaller(name, certificate)
        return Coordinator(name, handshake.session_key(certificate, hello.session), self.relay)

    def _read(self, missing: Callable[[bytearray], int]) -> Waiting[bytearray]:
        received = bytearray()
        while count := missing(received):
            if not (piece := (yield from retry(self.connection.recv, count))):
                raise WorkerError("it closed the connection")
            received += piece
        return received


def retry(attempt: Callable[..., _Result], *arguments: object) -> Waiting[_Result]:
    while True:
        try:
            return attempt(*arguments)
        except (ssl.SSLWantReadError, BlockingIOError):
            yield select.POLLIN
        except ssl.SSLWantWriteError:
            yield select.POLLOUT
