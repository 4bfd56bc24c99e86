"""Whom a relay admits, what it bounds, and what a false one can do. It runs in a thread here."""

import contextlib
import select
import socket
import ssl
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest
from callers import impostor, install, signed_by_peer
from parties import wait_for

from hushtorch.deployment import keys, relay, relay_protocol, relay_registration
from hushtorch.deployment.address import Address
from hushtorch.deployment.config import Limits
from hushtorch.deployment.relay_protocol import RelayMessage
from hushtorch.deployment.relay_registration import RelayRegistration
from hushtorch.deployment.routes import Route, ask_relay, relay_context
from hushtorch.errors import WorkerError
from hushtorch.runtime.transport.tls import secure

NAMES = ["north", "south", "analyst"]


class Study:
    def __init__(self, root, stack):
        self.root, self.stack, self.identities = root, stack, {}
        for name in NAMES:
            key, certificate = keys.make_keys(name, root / name)
            identity = keys.read_key(key, keys.read_certificate(certificate, name), name)
            install(identity, name, root)
            self.identities[name] = identity
        self.relay = relay.Relay(Address("127.0.0.1", 0), root)
        self.address, self._is_over = self.relay.address, threading.Event()
        self._run(self.relay.serve, self.relay.stop)

    def _run(self, work, stop):
        (thread := threading.Thread(target=work)).start()
        self.stack.callback(thread.join)
        self.stack.callback(stop)

    def ask(self, party, kind, subject="", seconds=10):
        identity, request = self.identities.get(party, party), RelayMessage(kind, subject, seconds)
        return self.stack.enter_context(ask_relay(self.address, identity, request, 10))

    def say(self, name, message):
        """Returns the connection, still under the relay's TLS."""
        context = relay_context(self.identities[name])
        connection = secure(socket.create_connection(self.address), context, 10)
        relay_protocol.send(self.stack.enter_context(connection), message)
        return connection

    def register(self, name, answer=None):
        """As a worker does. Returns the list that its callers' connections are added to."""
        config, arrived = SimpleNamespace(limits=Limits()), []
        setup = SimpleNamespace(identity=self.identities[name], config=config)
        registration = RelayRegistration(self.address, setup)

        def poll():
            with contextlib.closing(registration):
                while not self._is_over.is_set():
                    registration.watch(poller := select.poll())
                    for each in registration.advance(dict(poller.poll(10))):
                        each.settimeout(10)
                        (answer or arrived.append)(each)

        self.stack.callback(lambda: [each.close() for each in arrived])
        self._run(poll, self._is_over.set)
        wait_for(lambda: name in self.relay._registered)
        return arrived

    def link(self):
        arrived = self.register("north")
        return self.ask("analyst", "call", "north"), wait_for(lambda: arrived)[0]


@pytest.fixture
def study(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Study(tmp_path, stack)


def is_closed(connection):
    try:
        return connection.recv(1) == b""
    except ConnectionError:
        return True


@pytest.mark.parametrize("kind", ["register", "call"])
@pytest.mark.parametrize("who", ["a stranger", "another key", "signed by a party", "expired"])
def test_only_the_studys_certificates_are_admitted(study, who, kind):
    identity = {
        "a stranger": impostor("mallory"),
        "another key": impostor("north"),
        "signed by a party": signed_by_peer("north", study, "south"),
        "expired": impostor("old", days=-0.5),
    }[who]
    if who == "expired":
        install(identity, "old", study.root)
    with pytest.raises(WorkerError, match="did not accept this party's certificate"):
        study.ask(identity, kind, "north")
    assert not study.relay._registered


def test_a_party_cannot_take_anothers_name_or_calls(study):
    south = study.say("south", RelayMessage("register", "north"))
    assert relay_protocol.receive(south).kind == "ok"
    assert wait_for(lambda: [*study.relay._registered]) == ["south"]
    with pytest.raises(WorkerError, match="not connected to the relay"):
        study.ask("analyst", "call", "north", seconds=0.1)

    north = study.say("north", RelayMessage("register"))
    caller = study.say("analyst", RelayMessage("call", "north", 10))
    _, ticket = (relay_protocol.receive(north).subject for _ in range(2))
    with pytest.raises(WorkerError, match="closed the connection"):
        study.ask("south", "answer", ticket)
    study.ask("north", "answer", ticket)
    assert relay_protocol.receive(caller).kind == "ok"


def test_a_file_under_anothers_name_admits_nobody(study, caplog):
    install(identity := impostor("mallory"), "east", study.root)
    with pytest.raises(WorkerError, match="did not accept"):
        study.ask(identity, "check")
    assert "is the certificate of 'mallory', not of 'east'" in caplog.text


def test_a_relay_that_misdirects_a_call_is_found_out(study):
    def answer_as_south(connection):
        trusted = [study.identities["analyst"].certificate]
        with contextlib.suppress(OSError):
            secure(connection, study.identities["south"].context(trusted, server=True)).close()

    study.register("south", answer_as_south)
    # To ask for south and expect north is what a caller sees of a relay that swaps the two.
    route = Route("south", study.identities["north"].certificate, study.address, is_relayed=True)
    with pytest.raises(ssl.SSLCertVerificationError):
        route.dial(study.identities["analyst"], 10)


def test_a_new_certificate_works_at_once_and_a_reload_ends_a_removed_partys_links(study):
    with pytest.raises(WorkerError, match="no certificate for that worker"):
        study.ask("analyst", "call", "east")
    install(east := impostor("east"), "east", study.root)
    study.ask(east, "check")
    caller, callee = study.link()
    (study.root / "analyst.crt").unlink()
    with pytest.raises(WorkerError, match="did not accept"):
        study.ask("analyst", "check")
    study.relay.reload()
    assert is_closed(caller) and is_closed(callee)
    assert "north" in study.relay._registered


def test_a_receiver_that_does_not_read_stops_its_sender(study):
    caller, callee = study.link()
    caller.settimeout(0.3)
    sent, block = 0, bytes(1 << 20)
    with pytest.raises(TimeoutError):
        while sent < 1 << 28:  # Far more than the kernel's buffers hold.
            sent += caller.send(block)
    caller.close()
    assert sum(map(len, iter(lambda: callee.recv(1 << 20), b""))) == sent


def test_callers_who_stall_are_bounded_and_keep_nobody_out(study, monkeypatch):
    monkeypatch.setattr(relay, "MOST_UNKNOWN", 4)
    connect = socket.create_connection
    stalled = [study.stack.enter_context(connect(study.address, 5)) for _ in range(12)]
    study.ask("analyst", "check")
    assert all(map(is_closed, stalled[:8])) and len(study.relay._unknown) <= 4


def test_one_partys_connections_are_bounded(study, monkeypatch):
    monkeypatch.setattr(relay, "MOST_PER_PARTY", 1)
    caller, callee = study.link()
    with pytest.raises(WorkerError, match="at its limit of connections"):
        study.ask("analyst", "call", "north")
    study.ask("south", "call", "north")
    caller.close(), callee.close()
    wait_for(lambda: not study.relay._counts["analyst"])
    study.ask("analyst", "check")


def test_pings_keep_an_idle_registration_and_silence_ends_one(study, monkeypatch):
    monkeypatch.setattr(relay_registration, "PING_SECONDS", 0.05)
    monkeypatch.setattr(relay_protocol, "SILENCE_SECONDS", 1)
    study.register("north")
    first = study.relay._registered["north"]
    time.sleep(0.1)
    silent = study.say("south", RelayMessage("register"))
    assert relay_protocol.receive(silent).kind == "ok"
    assert is_closed(silent)
    assert study.relay._registered == {"north": first}


def test_a_worker_registers_again_when_the_relay_falls_silent(study, monkeypatch, caplog):
    monkeypatch.setattr(relay_registration, "SILENCE_SECONDS", 0.2)
    monkeypatch.setattr(relay_registration, "_RETRY_SECONDS", 0)
    study.register("north")
    first = study.relay._registered.get("north")
    wait_for(lambda: study.relay._registered.get("north") not in (None, first))
    wait_for(lambda: "the relay did not answer in time" in caplog.text)


@pytest.mark.parametrize("junk", [b"{", b"[" * 9000, b"\xff", b'{"kind": "call", "seconds": -1}'])
def test_junk_ends_only_its_own_connection(study, junk):
    context = relay_context(study.identities["south"])
    with secure(socket.create_connection(study.address), context, 10) as connection:
        connection.sendall(junk)
        assert is_closed(connection)
    other = study.say("south", RelayMessage("check", version=2))
    assert relay_protocol.receive(other).kind == "version"


def test_wrong_flags_are_named(study):
    for address, folder, problem in [
        ("a:b", study.root, "--listen: write a host and a port"),
        ("127.0.0.1:0", study.root / "none", "is not a folder"),
        (study.address, study.root, f"cannot listen on {study.address}"),
    ]:
        command = ["relay", "--listen", str(address), "--certificates", str(folder)]
        ran = subprocess.run([sys.executable, "-m", "hushtorch", *command], capture_output=True)
        assert ran.returncode == 1 and problem in ran.stderr.decode()


def test_the_relay_does_not_import_torch():
    code = "import sys, hushtorch.cli.main, hushtorch.cli.relay; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
