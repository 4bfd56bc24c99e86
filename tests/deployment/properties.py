"""What must hold whatever a party is sent. Both `test_fuzz.py` and the fuzzer check these."""

import collections
import random
import ssl
from unittest import mock

import torch
from command_generator import GROUP, NAMES, ROLES, SHAPE

from hushtorch.deployment import handshake
from hushtorch.deployment.hosting import HostedTensors
from hushtorch.errors import PrivacyError, WorkerError
from hushtorch.policy.analyses import AnalysisService
from hushtorch.policy.consent import ConsentService
from hushtorch.policy.lineage import DataSource
from hushtorch.policy.messages import CONSENT
from hushtorch.policy.node import GuardedNode
from hushtorch.policy.store import GuardedStore
from hushtorch.runtime.aten.specs import pack_all
from hushtorch.runtime.transport import messages
from hushtorch.runtime.transport.frames import Frame
from hushtorch.runtime.transport.link import Link
from hushtorch.runtime.transport.messages import COORDINATOR
from hushtorch.runtime.transport.tls import Identity
from hushtorch.runtime.virtual import MemoryTransport

MOST_BYTES = 1 << 16
SECRETS = [[0, 1], [1, 0]], [[7, -3], [5, 900]]


class FakeConnection:
    """A fake connection. It gives `piece` bytes at a time, with a wait before each."""

    server_side = True
    context = Identity().context([Identity().certificate], server=True)

    def __init__(self, incoming=b"", piece=MOST_BYTES):
        self.incoming, self.sent, self._piece = memoryview(incoming), bytearray(), piece
        self._waits = False

    def read(self, most, buffer):
        self._waits = not self._waits
        if self._waits:
            raise ssl.SSLWantReadError
        count = min(most, len(buffer), len(self.incoming), self._piece)
        buffer[:count], self.incoming = self.incoming[:count], self.incoming[count:]
        return count

    def send(self, piece):
        self.sent += piece
        return len(piece)

    def setsockopt(self, *option):
        self.option = option

    def setblocking(self, blocks):
        self.blocks = blocks

    def close(self):
        self.incoming = None


def encoded(frames):
    link = Link(FakeConnection())
    for frame in frames:
        link.queue(frame)
    link.push()
    return bytes(link.connection.sent)


def decoded(content, piece=MOST_BYTES):
    """The frames, and why the link ended."""
    link = Link(FakeConnection(content, piece), most_bytes=MOST_BYTES)
    for _ in range(2 * len(content) + 2):
        if not link.lost:
            link.pull()
    assert link.lost
    return [*link.inbox], link.lost


def check_frames(content):
    """Nothing is raised, the limit holds, and how the bytes are cut up makes no difference."""
    (frames, reason), (again, other_reason) = decoded(content), decoded(content, piece=7)
    assert all(frame.payload_bytes() <= MOST_BYTES for frame in frames)
    assert reason == other_reason and len(reason) <= 2000
    assert encoded(frames) == encoded(again) == encoded(decoded(encoded(frames))[0])


def check_handshake(text):
    """It is understood and of this version, or else refused in a few words."""
    try:
        hello = handshake.decode(bytes(4) + text)
    except WorkerError as error:
        assert len(str(error)) <= 500
    else:
        assert (hello.protocol, hello.refusal) == (handshake.PROTOCOL, None)
        assert handshake.decode(handshake.encode(hello)) == hello


class Refusing:
    """An approval queue whose owner refuses everything, and that needs no folder."""

    coordinator, open_data = "analyst", frozenset()

    def store_issues(self, session, sharing, issues):
        pass

    def issues(self, sharings):
        return []

    def record(self, event, release):
        assert event == "shared" or release.recipient == "the worker north"

    def ask(self, release, announce=None, request_id=None, spend=None):
        raise PrivacyError("the owner refuses")


def generate_script(generator, length):
    """A group, plain tensors, shares of private and public values, and then anything."""
    specs, parts = pack_all([torch.ones(SHAPE), torch.ones(SHAPE, dtype=torch.int64)])
    opening = [
        Frame(messages.Join(GROUP, ROLES)),
        Frame(messages.Search(2, [])),
        Frame(messages.Store(3, [1, 2], specs), parts),
        Frame(messages.Split(4, "north", -2, SHAPE, ROLES, 3)),
        Frame(messages.Split(5, "north", 2, SHAPE, ROLES, 4)),
    ]
    generated = [generator.frame(10 + step) for step in range(length)]
    last = [Frame(messages.Fetch(1000 + place, [each])) for place, each in enumerate([1, 2, 5, 6])]
    script = [*((f, NAMES) for f in opening), *generated, *((f, ["north"]) for f in last)]
    return [(encoded([frame]), names) for frame, names in script]


def transcript(script, secret, node_type=GuardedNode):
    """All that the coordinator hears, with the same randomness each time."""
    mail, heard = collections.defaultdict(collections.deque), []
    source = DataSource("north", "rows", False, ROLES.holders, ROLES.dealer)
    hosted = HostedTensors(source, [torch.tensor(secret).float(), torch.tensor(secret)])
    nodes = {}
    for name in NAMES:
        store = GuardedStore(name, [hosted] * (name == "north"))
        node = nodes[name] = node_type(store, MemoryTransport(name, mail), Refusing())
        node.services[CONSENT] = ConsentService(node, AnalysisService(node, {}, None))
    torch.default_generator.manual_seed(0)
    with mock.patch("os.urandom", random.Random(0).randbytes), torch.inference_mode():
        for content, names in script:
            running = [nodes[n].execute(*frame) for n in names for frame in decoded(content)[0]]
            while running:
                running = [party for party in running if _goes_on(party, heard)]
            for name in NAMES:
                heard += [encoded([frame]) for frame in mail.pop((name, COORDINATOR), ())]
    return heard


def _goes_on(party, heard):
    try:
        return next(party, "done") is None
    except AssertionError:
        raise
    except Exception as error:  # A session would end, and name this type to the coordinator.
        heard.append(type(error).__name__)
        return False


def check_commands(generator, length=8):
    """With no consent, what the coordinator hears does not depend on the private values."""
    script = generate_script(generator, length)
    first, second = (transcript(script, secret) for secret in SECRETS)
    assert first == second, [(decoded(content)[0], names) for content, names in script]
