"""The relay, which joins the connections of parties that can only dial out. See Note [Relay].

Each connection has a thread. One that carries a link reads a buffer and waits until it is written,
so a slow receiver slows its sender, and nothing piles up here.
"""

import collections
import contextlib
import logging
import os
import select
import socket
import ssl
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

from hushtorch.deployment import relay_protocol
from hushtorch.deployment.address import Address, listen_on
from hushtorch.deployment.expiry import REMINDER_SECONDS
from hushtorch.deployment.relay_protocol import RelayMessage, Reply
from hushtorch.deployment.relay_roster import RelayRoster
from hushtorch.runtime.transport.tls import identify

log = logging.getLogger("hushtorch")
MOST_UNKNOWN = 256
"""Connections that have not yet shown a certificate and made a request."""
MOST_PER_PARTY = 512
"""Connections that a party has opened itself. An answer counts against the caller."""
BUFFER_BYTES = 1 << 17
HANDSHAKE_SECONDS = 10
_RECONNECT_SECONDS = 3
"""How long a call waits for a worker to register, as workers do after the relay has restarted."""
_TICK_SECONDS = 0.2


@dataclass(eq=False)
class _Client:
    connection: socket.socket
    origin: Address
    name: str = ""
    certificate: bytes = b""
    lock: threading.Lock = field(default_factory=threading.Lock)
    """Other threads write to a registered worker, and a TLS session is for one at a time."""

    def receive(self) -> RelayMessage:
        assert isinstance(self.connection, ssl.SSLSocket)
        with self.lock:
            return relay_protocol.receive(self.connection)

    def tell(self, kind: Reply, subject: str = "") -> None:
        assert isinstance(self.connection, ssl.SSLSocket)
        with self.lock:
            relay_protocol.send(self.connection, RelayMessage(kind, subject))

    def start_link(self) -> None:
        self.tell("ok")
        assert isinstance(self.connection, ssl.SSLSocket)
        self.connection = relay_protocol.without_tls(self.connection)
        self.connection.setblocking(True)

    def shut(self, how: int = socket.SHUT_RDWR) -> None:
        """Wakes any thread that waits on it. `SSLSocket.shutdown` would also switch TLS off."""
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self.connection, how)


@dataclass
class _Dialling:
    callee: str
    answer: _Client | None = None
    is_over: threading.Event = field(default_factory=threading.Event)


class Relay:
    def __init__(self, address: Address, certificates: Path) -> None:
        self._roster = RelayRoster(certificates)
        self._listener = listen_on(address)
        self.address = Address(*self._listener.getsockname()[:2])
        self._is_stopping = self._is_reload_due = False
        self._changed = threading.Condition()
        """Guards all below. It is never held while waiting on a socket."""
        self._unknown: list[_Client] = []
        self._admitted: set[_Client] = set()
        self._counts: collections.Counter[str] = collections.Counter()
        self._registered: dict[str, _Client] = {}
        self._calls: dict[str, _Dialling] = {}

    def serve(self) -> None:
        """Accepts connections until `stop`."""
        log.info("the relay is listening on %s", self.address)
        next_reminder = time.time() + REMINDER_SECONDS
        self._listener.settimeout(_TICK_SECONDS)
        with self._listener:
            while not self._is_stopping:
                try:
                    if self._is_reload_due:
                        self._reload()
                    self._accept()
                except TimeoutError:
                    pass
                except (OSError, RuntimeError) as error:  # No descriptor or thread is left.
                    log.warning("cannot take a connection: %s", error)
                    self._drop_oldest_unknown()
                    time.sleep(_TICK_SECONDS)
                if time.time() > next_reminder:
                    next_reminder = time.time() + REMINDER_SECONDS
                    self._roster.warn_of_expiry()
        with self._changed:
            for client in [*self._unknown, *self._admitted]:
                client.shut()
        log.info("the relay has stopped")

    def stop(self) -> None:
        self._is_stopping = True

    def reload(self) -> None:
        """Has the certificates read again, and disconnects any party whose own is gone."""
        self._is_reload_due = True

    def _reload(self) -> None:
        self._roster.read()
        self._is_reload_due = False
        with self._changed:
            for client in self._admitted:
                if client.certificate not in self._roster.names:
                    client.shut()
        log.info("the relay has reloaded its certificates")

    def _accept(self) -> None:
        connection, origin = self._listener.accept()
        with connection:
            self._roster.read_if_changed()
            connection.settimeout(HANDSHAKE_SECONDS)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
            try:
                secured = self._roster.context.wrap_socket(
                    connection, server_side=True, do_handshake_on_connect=False
                )
            except (ConnectionError, ssl.SSLError):  # It has hung up already.
                return
        client = _Client(secured, Address(*origin[:2]))
        with self._changed:
            if len(self._unknown) >= MOST_UNKNOWN:
                self._drop_oldest_unknown()
            threading.Thread(target=self._serve_client, args=(client,), daemon=True).start()
            self._unknown.append(client)

    def _drop_oldest_unknown(self) -> None:
        """From the host that has the most, so that one who stalls cannot keep others out."""
        with self._changed:
            hosts = collections.Counter(each.origin.host for each in self._unknown)
            if client := max(self._unknown, key=lambda c: hosts[c.origin.host], default=None):
                self._unknown.remove(client)
                client.shut()

    def _serve_client(self, client: _Client) -> None:
        try:
            request = self._authenticate(client)
            if request.version != relay_protocol.VERSION:
                client.tell("version")
            elif request.kind == "answer":
                self._hand_over(client, request.subject)
            else:
                self._serve_request(client, request)
        except OSError as error:
            if not client.name:
                log.warning("refused %s: %s", client.origin, _explain_refusal(error))
                _let_alert_arrive(client)
        finally:
            with self._changed:
                self._admitted.discard(client)
                if client in self._unknown:
                    self._unknown.remove(client)
            with client.lock:
                client.connection.close()

    def _authenticate(self, client: _Client) -> RelayMessage:
        assert isinstance(client.connection, ssl.SSLSocket)
        client.connection.do_handshake()
        request = client.receive()
        with self._changed:
            if client not in self._unknown:
                raise ConnectionError("too many connections had yet to show a certificate")
            client.name = identify(client.connection, self._roster.names)
            client.certificate = client.connection.getpeercert(binary_form=True) or b""
            self._unknown.remove(client)
            self._admitted.add(client)
        return request

    def _serve_request(self, client: _Client, request: RelayMessage) -> None:
        with self._changed:
            self._counts[client.name] += 1
            is_full = self._counts[client.name] > MOST_PER_PARTY
        try:
            if is_full:
                log.warning("refused %r: it has %d connections", client.name, MOST_PER_PARTY)
                client.tell("full")
            elif request.kind == "register":
                self._keep_registered(client)
            elif request.kind == "call":
                self._connect(client, request)
            elif request.kind == "check":
                client.tell("ok")
        finally:
            with self._changed:
                self._counts[client.name] -= 1

    def _keep_registered(self, worker: _Client) -> None:
        """The latest registration wins, as a worker's last one may have died without a sign."""
        worker.tell("ok")
        with self._changed:
            former, self._registered[worker.name] = self._registered.get(worker.name), worker
            self._changed.notify_all()
        log.info("%r has registered, from %s", worker.name, worker.origin)
        if former:
            with contextlib.suppress(OSError):
                former.tell("replaced")
            with former.lock:  # Its own thread may be closing it.
                former.shut()
        try:
            poller = select.poll()
            poller.register(worker.connection, select.POLLIN)
            while poller.poll(relay_protocol.SILENCE_SECONDS * 1e3):
                worker.receive()
                worker.tell("ok")
        finally:
            with self._changed:
                if self._registered.get(worker.name) is worker:
                    del self._registered[worker.name]
                    log.info("%r is no longer registered", worker.name)

    def _connect(self, caller: _Client, request: RelayMessage) -> None:
        if request.subject not in self._roster.names.values():
            return caller.tell("unknown")
        call, ticket = _Dialling(request.subject), os.urandom(16).hex()
        # Give up before the caller does, so that it learns whose fault it is.
        patience = min(request.seconds * 0.8, HANDSHAKE_SECONDS)
        deadline = time.monotonic() + patience
        with self._changed:
            worker = self._changed.wait_for(
                lambda: self._registered.get(call.callee), min(patience, _RECONNECT_SECONDS)
            )
            self._calls[ticket] = call
        try:
            if not worker:
                return caller.tell("absent")
            with contextlib.suppress(OSError):
                worker.tell("incoming", ticket)
            with self._changed:
                callee = self._changed.wait_for(lambda: call.answer, deadline - time.monotonic())
            return _carry_link(caller, callee) if callee else caller.tell("silent")
        finally:
            with self._changed:
                del self._calls[ticket]
            call.is_over.set()

    def _hand_over(self, callee: _Client, ticket: str) -> None:
        """Lends the connection to the caller's thread, until the link ends."""
        with self._changed:
            call = self._calls.get(ticket)
            if not call or call.callee != callee.name or call.answer:
                return
            call.answer = callee
            self._changed.notify_all()
        call.is_over.wait()


def _carry_link(caller: _Client, callee: _Client) -> None:
    caller.start_link()
    callee.start_link()
    log.info("%r, from %s, is linked to %r", caller.name, caller.origin, callee.name)
    sizes: dict[_Client, int] = {}
    back = threading.Thread(target=_copy, args=(callee, caller, sizes), daemon=True)
    back.start()
    _copy(caller, callee, sizes)
    back.join()
    text = "the link of %r to %r has ended, after %d bytes there and %d back"
    log.info(text, caller.name, callee.name, sizes[caller], sizes[callee])


def _copy(source: _Client, sink: _Client, sizes: dict[_Client, int]) -> None:
    """Reads to the end even if the sink is gone, as closing early would lose its last words."""
    buffer, sizes[source] = memoryview(bytearray(BUFFER_BYTES)), 0
    with contextlib.suppress(OSError):
        while count := source.connection.recv_into(buffer):
            sizes[source] += count
            with contextlib.suppress(OSError):
                sink.connection.sendall(buffer[:count])
    sink.shut(socket.SHUT_WR)


def _let_alert_arrive(client: _Client) -> None:
    """Closing with bytes unread resets the connection, and the caller would not learn why."""
    client.shut(socket.SHUT_WR)
    with contextlib.suppress(OSError):
        poller, deadline = select.poll(), time.monotonic() + 1
        descriptor = client.connection.fileno()
        if descriptor >= 0:
            poller.register(descriptor, select.POLLIN)
            while time.monotonic() < deadline and poller.poll(1e3) and os.read(descriptor, 4096):
                pass


def _explain_refusal(error: OSError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return "its certificate is out of date, or is not in the folder of certificates"
    if isinstance(error, TimeoutError):
        return f"its handshake took longer than {HANDSHAKE_SECONDS} s"
    if isinstance(error, ssl.SSLError):
        return f"it did not complete a TLS 1.3 handshake with a certificate ({error.reason})"
    return str(error)
