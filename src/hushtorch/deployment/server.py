"""The long-running worker. It checks who calls, and forks a process for each coordinator's session.

So sessions share no object, a crash or a limit ends only one of them, and all that a session held
is freed when it ends. This process runs no op and starts no thread, which makes forking safe.
"""

import contextlib
import errno
import functools
import gc
import logging
import math
import os
import select
import signal
import socket
import ssl
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from hushtorch.deployment import checks, reloading
from hushtorch.deployment.address import Address, listen_on
from hushtorch.deployment.config_files import WorkerSetup
from hushtorch.deployment.expiry import REMINDER_SECONDS, expiry_warnings
from hushtorch.deployment.handshake import Hello, WaitingRequest, explain_refusal
from hushtorch.deployment.listener import (
    Coordinator,
    Peer,
    PendingConnection,
    StatusCaller,
    TrustedParties,
)
from hushtorch.deployment.probe import require_device
from hushtorch.deployment.relay_registration import RelayRegistration
from hushtorch.deployment.session import Session
from hushtorch.errors import ConfigError, HushError, WorkerError
from hushtorch.policy.state_folder import StateFolder
from hushtorch.policy.store import SearchableData
from hushtorch.ring import native
from hushtorch.runtime.transport.tls import Identity

log = logging.getLogger("hushtorch")
_TICK_SECONDS, _GRACE_SECONDS = 0.2, 5
_MOST_LISTED = 50
"""Waiting requests in a status, which must fit in one `Hello`."""


@dataclass
class _SessionProcess:
    pid: int
    coordinator: str
    channel: socket.socket
    """Peers' connections are passed down it. Closing it tells the session to end."""
    setup: WorkerSetup
    """The config as it was when the session began."""
    kill_at: float = math.inf

    def end(self, reason: str = "") -> None:
        with contextlib.suppress(OSError):
            self.channel.send(reason.encode())
        self.channel.close()
        self.kill_at = min(self.kill_at, time.monotonic() + _GRACE_SECONDS)


class Server:
    def __init__(
        self,
        setup: WorkerSetup,
        hosted: Sequence[SearchableData] = (),
        refresh: Callable[[WorkerSetup], None] = lambda setup: None,
    ) -> None:
        """`refresh` is called before each connection, and may update the setup's parties."""
        require_device(setup.config.device)
        native.warn_if_missing()
        self._setup, self._hosted, self._refresh = setup, hosted, refresh
        self._pending: list[PendingConnection] = []
        self._sessions: dict[bytes, _SessionProcess] = {}
        self._context = functools.lru_cache(maxsize=2)(Identity.context)
        self._is_stopping = self._is_reload_due = False
        self._next_reminder = math.inf
        self._registration = self._register()
        try:
            self._listener = listen_on(setup.listen) if setup.listen else None
        except ConfigError as error:
            raise ConfigError(f"listen: {error}") from None
        try:
            state = StateFolder(setup.state)
            state.create()
            state.sweep()
        except OSError as error:
            self._stop_listening()
            raise ConfigError(
                f"state: cannot write to {str(setup.state)!r}: {error.strerror}. Name another."
            ) from None

    @property
    def address(self) -> Address:
        """Where it listens. A worker that only dials out has no such address."""
        assert self._listener
        return Address(*self._listener.getsockname()[:2])

    def serve(self) -> None:
        """Accepts connections until SIGTERM, Ctrl-C or `stop`. SIGHUP reloads the config."""
        name, relay = self._setup.config.name, self._setup.relay
        gc.freeze()  # Keeps each session's collector from copying all the pages that it inherits.
        with self._handling_signals():
            try:
                self._log_warnings()
                # Whoever waits for the next line may call at once, so first try to register.
                while self._registration and self._registration.is_new and not self._is_stopping:
                    self._poll_once()
                places = [f"on {self.address}"] if self._listener else []
                places += [f"through the relay at {relay}"] if relay else []
                log.info("%s is listening %s", name, " and ".join(places))
                while not self._is_stopping:
                    self._poll_once()
            finally:
                self._stop_listening()
                self._end_sessions()
        log.info("%s has stopped", name)

    def stop(self) -> None:
        self._is_stopping = True

    def reload(self) -> None:
        """Has the config read again, between connections."""
        self._is_reload_due = True

    def _register(self) -> RelayRegistration | None:
        setup = self._setup
        return RelayRegistration(setup.relay, setup) if setup.relay else None

    def _stop_listening(self) -> None:
        for each in filter(None, [self._listener, self._registration]):
            each.close()

    def _log_warnings(self) -> None:
        self._warn_of_expiry()
        for finding in [*checks.findings(self._setup), *checks.policy_warnings(self._setup)]:
            log.warning("in the config, %s", finding)

    def _warn_of_expiry(self) -> None:
        self._next_reminder = time.time() + REMINDER_SECONDS
        for warning in expiry_warnings(self._setup.certificates):
            log.warning("%s", warning)

    def _reload(self) -> None:
        self._is_reload_due, old = False, self._setup
        try:
            self._setup = new = reloading.read_again(old)
        except (HushError, OSError) as error:
            log.error("the config was not reloaded, so the old one still holds: %s", error)
            return
        for child in self._sessions.values():
            change = reloading.changed_terms(child.setup, new, child.coordinator)
            if change and child.kill_at == math.inf:
                log.info("session %d of %r must end: %s", child.pid, child.coordinator, change)
                child.end(f"its owner reloaded its config, and {change}")
        if new.certificates != old.certificates:  # They would be checked against the old ones.
            for caller in [*self._pending]:
                self._refuse(caller, "the config was reloaded during its handshake")
        if self._registration and new.identity.certificate != old.identity.certificate:
            self._registration.close()
            self._registration = self._register()
        self._log_warnings()
        log.info("%s has reloaded its config", new.config.name)

    def _poll_once(self) -> None:
        poller = select.poll()
        if self._listener:
            poller.register(self._listener, select.POLLIN)
        for caller in self._pending:
            poller.register(caller.connection, caller.awaited)
        if self._registration:
            self._registration.watch(poller)
        ready = dict(poller.poll(_TICK_SECONDS * 1e3))
        self._reap()
        if self._is_reload_due:
            self._reload()
        if time.time() > self._next_reminder:
            self._warn_of_expiry()
        for caller in [*self._pending]:
            if caller.connection.fileno() in ready:
                self._advance(caller)
            if caller in self._pending and time.monotonic() > caller.deadline:
                self._refuse(caller, explain_refusal(TimeoutError()))
        for connection in self._registration.advance(ready) if self._registration else ():
            relay = self._setup.relay
            self._admit(connection, f"a caller at the relay {relay}", relay)
        if self._listener and self._listener.fileno() in ready:
            self._accept(self._listener)

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection, origin = listener.accept()
        except OSError as error:
            # Free a descriptor, as the loop would otherwise spin on this connection.
            if error.errno in (errno.EMFILE, errno.ENFILE) and self._pending:
                self._refuse(self._pending[0], "this process is at its limit of open files")
            return
        self._admit(connection, str(Address(*origin[:2])))

    def _admit(self, connection: socket.socket, origin: str, relay: Address | None = None) -> None:
        limits = self._setup.config.limits
        # Drop the oldest, so that callers who stall cannot keep others out.
        if len(self._pending) >= limits.connections:
            self._refuse(self._pending[0], "more than limits.connections are waiting")
        self._refresh(self._setup)
        self._pending.append(
            PendingConnection(connection, origin, self._trusted, limits.handshake_seconds, relay)
        )

    def _trusted(self, wants_status: bool) -> TrustedParties:
        setup = self._setup
        names = {each.certificate: name for name, each in setup.coordinators.items()}
        if wants_status:
            names = {certificate: name for name, certificate in setup.certificates}
        return TrustedParties(self._context(setup.identity, tuple(names), server=True), names)

    def _status_for(self, caller: StatusCaller) -> Hello:
        """A coordinator is told of its own requests. Nobody learns of another's."""
        known = self._setup.coordinators.get(caller.name)
        if not known or known.certificate != caller.certificate:
            return Hello()
        try:
            requests = StateFolder(self._setup.state).waiting()
        except (HushError, OSError) as error:
            log.error("cannot read the waiting requests: %s", error)
            raise WorkerError("it cannot read its state folder. Its log says why.") from None
        own = [each for each in requests if each.coordinator == caller.name][:_MOST_LISTED]
        return Hello(waiting=[WaitingRequest(each.id or "", each.time) for each in own])

    def _advance(self, caller: PendingConnection) -> None:
        try:
            match caller.advance():
                case None:
                    return
                case Coordinator() as coordinator:
                    self._open_session(caller, coordinator)
                case StatusCaller() as asker:
                    caller.close(self._status_for(asker))
                case Peer(session):
                    if session not in self._sessions:
                        raise WorkerError("it names no session")
                    channel = self._sessions[session].channel
                    socket.send_fds(channel, [b"."], [caller.connection.fileno()])
        except WorkerError as error:
            self._refuse(caller, str(error), tells_why=True)
        except OSError as error:
            self._refuse(caller, explain_refusal(error))
        else:
            self._pending.remove(caller)
            caller.connection.close()  # A session has its own descriptor now.

    def _refuse(self, caller: PendingConnection, reason: str, tells_why: bool = False) -> None:
        log.warning("refused %s: %s", caller.origin, reason)
        self._pending.remove(caller)
        caller.close(Hello(refusal=reason) if tells_why else None)

    def _open_session(self, caller: PendingConnection, coordinator: Coordinator) -> None:
        if coordinator.session in self._sessions:
            raise WorkerError("this session is still open here. Try again after the timeout.")
        if len(self._sessions) >= (most := self._setup.config.limits.sessions):
            raise WorkerError(
                f"it is at its limit of {most} sessions (limits.sessions). Try later."
            )
        ours, theirs = socket.socketpair()
        if pid := os.fork():
            theirs.close()
            ours.setblocking(False)
            self._sessions[coordinator.session] = _SessionProcess(
                pid, coordinator.name, ours, self._setup
            )
            log.info("session %d opened for %r, from %s", pid, coordinator.name, caller.origin)
            return
        try:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            self._stop_listening()
            others = [each.connection for each in self._pending if each is not caller]
            channels = [child.channel for child in self._sessions.values()]
            for inherited in [ours, *others, *channels]:
                inherited.close()
            assert isinstance(caller.connection, ssl.SSLSocket)
            session = Session(self._setup, coordinator, theirs, self._hosted, self._refresh)
            session.run(caller.connection)
        except BaseException:
            log.exception("the session failed")
        finally:
            os._exit(1)

    def _reap(self) -> None:
        for key, child in [*self._sessions.items()]:
            pid, status = os.waitpid(child.pid, os.WNOHANG)
            if pid:
                child.channel.close()
                del self._sessions[key]
                how = f", by signal {os.WTERMSIG(status)}" if os.WIFSIGNALED(status) else ""
                log.info(
                    "session %d of %r ended%s. Its objects are freed.", pid, child.coordinator, how
                )
            elif time.monotonic() > child.kill_at:
                os.kill(child.pid, signal.SIGKILL)

    def _end_sessions(self) -> None:
        for caller in self._pending:
            caller.close()
        for child in self._sessions.values():
            child.end()
        while self._sessions:
            time.sleep(0.02)
            self._reap()

    @contextlib.contextmanager
    def _handling_signals(self) -> Iterator[None]:
        actions = {signal.SIGTERM: self.stop, signal.SIGINT: self.stop}
        if self._setup.path:
            actions[signal.SIGHUP] = self.reload
        with contextlib.ExitStack() as restore:
            with contextlib.suppress(ValueError):  # Only the main thread has signals.
                for number in actions:
                    before = signal.signal(number, lambda n, _: actions[signal.Signals(n)]())
                    restore.callback(signal.signal, number, before)
            yield
