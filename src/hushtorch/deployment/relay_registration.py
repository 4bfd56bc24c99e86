"""Keeps a worker registered at its relay, and answers the calls that come. See Note [Relay].

It runs in the server's loop, which may start no thread. So only looking up the relay's name blocks.
"""

import errno
import logging
import os
import select
import socket
import ssl
import time
from collections.abc import Callable, Container
from typing import Any

from hushtorch.deployment import relay_protocol
from hushtorch.deployment.address import Address
from hushtorch.deployment.config_files import WorkerSetup
from hushtorch.deployment.listener import Waiting, retry
from hushtorch.deployment.relay_protocol import PING_SECONDS, SILENCE_SECONDS, RelayMessage
from hushtorch.deployment.routes import explain_relay, relay_context, require_ok
from hushtorch.errors import WorkerError

log = logging.getLogger("hushtorch")
_RETRY_SECONDS = 1
_Target = tuple[int, Any]
"""An address family, and an address of it."""


class _RelayConnection:
    """A connection to the relay, with the generator that works on it."""

    connection: socket.socket

    def __init__(self, work: Callable[["_RelayConnection"], Waiting[None]], seconds: float) -> None:
        self.deadline = time.monotonic() + seconds
        self._steps = work(self)
        self.awaited = next(self._steps)

    def advance(self, ready: Container[int]) -> bool:
        """Returns whether the work is done. Raises OSError or WorkerError if it has failed."""
        if self.connection.fileno() in ready:
            self.awaited = next(self._steps, 0)
        if self.awaited and time.monotonic() > self.deadline:
            raise TimeoutError
        return not self.awaited

    def connect(self, targets: list[_Target]) -> Waiting[_Target]:
        """Returns the first target that accepts."""
        for family, address in targets:
            try:
                self.connection = socket.socket(family)
                self.connection.setblocking(False)
                if (code := self.connection.connect_ex(address)) in (0, errno.EINPROGRESS):
                    yield select.POLLOUT
                    code = self.connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            except OSError as error:  # This machine lacks the family, or a free descriptor.
                code = error.errno or errno.EIO
                continue
            if not code:
                return family, address
            self.connection.close()
        raise OSError(code, os.strerror(code))

    def ask(self, context: ssl.SSLContext, request: RelayMessage) -> Waiting[ssl.SSLSocket]:
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        secured = context.wrap_socket(self.connection, do_handshake_on_connect=False)
        self.connection = secured
        yield from retry(secured.do_handshake)
        yield from retry(relay_protocol.send, secured, request)
        require_ok((yield from retry(relay_protocol.receive, secured)))
        return secured


class RelayRegistration:
    def __init__(self, relay: Address, setup: WorkerSetup) -> None:
        self._relay, self._limits = relay, setup.config.limits
        self._context = relay_context(setup.identity)
        self.is_new = True
        """True until the first attempt to register has succeeded or failed."""
        self._control: _RelayConnection | None = None
        self._answers: list[_RelayConnection] = []
        self._attempts = 0
        self._retry_at = 0.0
        self._ping_at: float | None = None
        """None unless it is registered."""
        self._last_problem: str | None = None

    def watch(self, poller: select.poll) -> None:
        for each in filter(None, [self._control, *self._answers]):
            poller.register(each.connection, each.awaited)

    def advance(self, ready: Container[int]) -> list[socket.socket]:
        """Returns the connections that now lead to callers, who have yet to prove who they are."""
        arrived = []
        for answer in [*self._answers]:
            try:
                if not answer.advance(ready):
                    continue
                arrived.append(answer.connection)
            except (OSError, WorkerError) as error:
                log.warning("could not answer a call at the relay: %s", explain_relay(error))
                answer.connection.close()
            self._answers.remove(answer)
        try:
            self._keep_registered(ready)
        except (OSError, WorkerError) as error:
            self._note_loss(explain_relay(error))
        return arrived

    def close(self) -> None:
        """Sends nothing, so a forked session can close its copies without harm to the server's."""
        for each in filter(None, [self._control, *self._answers]):
            each.connection.close()

    def _keep_registered(self, ready: Container[int]) -> None:
        now = time.monotonic()
        if self._control:
            self._control.advance(ready)
            if self._ping_at and now > self._ping_at:
                self._ping_at = now + PING_SECONDS
                assert isinstance(self._control.connection, ssl.SSLSocket)
                relay_protocol.send(self._control.connection, RelayMessage("ping"))
        elif now > self._retry_at:
            self._control = _RelayConnection(self._take_calls, self._limits.handshake_seconds)

    def _note_loss(self, problem: str) -> None:
        if self._control:
            self._control.connection.close()
        if problem != self._last_problem:
            log.warning("not connected to the relay at %s, and retrying: %s", self._relay, problem)
        self._control, self._ping_at, self._last_problem, self.is_new = None, None, problem, False
        self._retry_at = time.monotonic() + _RETRY_SECONDS

    def _take_calls(self, control: _RelayConnection) -> Waiting[None]:
        found = socket.getaddrinfo(*self._relay, type=socket.SOCK_STREAM)
        targets: list[_Target] = [(family, address) for family, *_, address in found]
        # Start at another each time, as one that never answers uses up a whole attempt.
        first, self._attempts = self._attempts % len(targets), self._attempts + 1
        target = yield from control.connect(targets[first:] + targets[:first])
        secured = yield from control.ask(self._context, RelayMessage("register"))
        log.info("connected to the relay at %s", self._relay)
        self._ping_at = time.monotonic() + PING_SECONDS
        self._last_problem, self.is_new = None, False
        while True:
            control.deadline = time.monotonic() + SILENCE_SECONDS
            yield select.POLLIN  # One message a turn, so that a relay cannot hold up the server.
            message = yield from retry(relay_protocol.receive, secured)
            if message.kind != "incoming":
                require_ok(message)
            elif len(self._answers) < self._limits.connections:
                self._answers.append(self._answer(target, message.subject))

    def _answer(self, target: _Target, ticket: str) -> _RelayConnection:
        def work(answer: _RelayConnection) -> Waiting[None]:
            yield from answer.connect([target])
            secured = yield from answer.ask(self._context, RelayMessage("answer", ticket))
            answer.connection = relay_protocol.without_tls(secured)

        return _RelayConnection(work, self._limits.handshake_seconds)
