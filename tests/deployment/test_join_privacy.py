"""What each party of a join receives, and what a coordinator's hand-made requests can get."""

import collections
from unittest import mock

import msgspec
import numpy as np
import pandas as pd
import pytest
import torch
from msgspec.structs import replace
from scipy import stats

from hushtorch.data.table import read_table
from hushtorch.errors import HushError
from hushtorch.policy.datasets import DataPolicy, GuardedDataset
from hushtorch.policy.join import JoinService
from hushtorch.policy.node import GuardedNode
from hushtorch.policy.store import GuardedStore
from hushtorch.protocols import join
from hushtorch.runtime.joining import JOIN, JoinReply, JoinRequest, Side
from hushtorch.runtime.transport import messages
from hushtorch.runtime.transport.messages import COORDINATOR, Data, Roles, RpcRequest
from hushtorch.runtime.virtual import MemoryTransport

FALSE_ALARM = 1e-7
PAIR, TRIO = Roles(("bank", "shop"), "dealer"), Roles(("alice", "bob", "shop"), "dealer")
BANK, SHOP = (Side(owner, "rows", ("id",), ("x",)) for owner in ("bank", "shop"))
REQUEST = JoinRequest((BANK, SHOP), PAIR, (1, 2))


class Rows(GuardedDataset):
    listing = samples = None

    def __init__(self, owner, ids, rules):
        super().__init__(owner, "rows", (), rules)
        frame = pd.DataFrame({"id": ids, "other": ids, "x": ids})
        required = {"type": "integer", "constraints": {"required": True}}
        self._table = read_table(frame, schema={"fields": [{"name": n} | required for n in frame]})

    def table(self, split="train"):
        return self._table


class Recording(MemoryTransport):
    def send(self, peer, frame):
        size = super().send(peer, frame)
        sent = self._mailboxes[self.owner, peer][-1]
        self.seen[peer].append((self.owner, sent.message, [t.clone() for t in sent.tensors]))
        return size


class Workers:
    """Guarded nodes in this process, which note all that they send."""

    def __init__(self, bank=(1, 2, 3), shop=(2, 3, 4), roles=PAIR, coordinator="analyst", **rules):
        mailboxes = collections.defaultdict(collections.deque)
        self.seen, self.nodes, self.step = collections.defaultdict(list), {}, 0
        self.replies = MemoryTransport(COORDINATOR, mailboxes)
        terms = {"key": "id", "holders": [*roles.holders], "dealer": roles.dealer} | rules
        for name in ["bank", "shop", "alice", "bob", "dealer"]:
            transport = Recording(name, mailboxes)
            transport.seen = self.seen
            approvals = mock.Mock(coordinator=coordinator)
            node = self.nodes[name] = GuardedNode(GuardedStore(name), transport, approvals)
            ids = {"bank": bank, "shop": shop}.get(name)
            hosted = {"rows": Rows(name, [*ids], DataPolicy(**terms))} if ids else {}
            node.services[JOIN] = JoinService(node, hosted)
        self.request = replace(REQUEST, roles=roles)

    def join(self, request=None, **own_commands):
        """Returns each party's reply or error."""
        request, self.step = request or self.request, self.step + 1
        self.seen.clear()
        running, parties = [], [each for each in request.parties if each in self.nodes]
        for name in parties:
            command = own_commands.get(name, request)
            if isinstance(command, JoinRequest):
                command = RpcRequest(self.step, JOIN, msgspec.msgpack.encode(command))
            running.append(self.nodes[name].execute(command, ()))
        running.insert(0, running.pop(parties.index("dealer")) if "dealer" in parties else iter(()))
        while running:
            running = [each for each in running if next(each, "done") is None]
        return {name: self._reply(name) for name in parties}

    def _reply(self, name):
        try:
            return self.replies.reply(name, self.step, JoinReply)
        except HushError as error:
            return error

    def result(self):
        holders = [self.nodes[each].shares for each in self.request.roles.holders]
        return torch.cat([sum(each[output] for each in holders) for output in (1, 2)], 1)

    def tensors(self, name, dimensions):
        return [t for _, _, sent in self.seen[name] for t in sent if t.ndim == dimensions]

    def sent_no_data(self):
        return not any(isinstance(m, Data) for seen in self.seen.values() for _, m, _ in seen)


def is_uniform(values, kinds):
    counts = np.bincount(np.asarray(values), minlength=kinds)
    return stats.chisquare(counts).pvalue > FALSE_ALARM


@pytest.mark.parametrize("roles", [PAIR, TRIO, Roles(("alice", "bob"), "dealer")])
def test_all_that_a_party_receives_is_uniform_and_fresh(roles):
    workers = Workers(range(1000), range(500, 1500), roles)
    words = collections.defaultdict(list)
    for _ in range(2):
        workers.join()
        assert sorted(workers.result().tolist()) == [[each] * 2 for each in range(500, 1000)]
        for name in roles.holders:
            words[name] += [each.ravel() for each in workers.tensors(name, 2)]
            words[name] += [each.ravel() for each in workers.nodes[name].shares.values()][:1]
        words["dealer"].append(torch.cat(workers.tensors("dealer", 2)).unique())
    assert len(words["dealer"][0]) == 2 * 1500
    for found in map(torch.cat, words.values()):
        assert len(found.unique()) == len(found)
        assert is_uniform(found.view(torch.uint8), 256)


def test_the_dealer_gets_only_sorted_hashes_and_the_coordinator_only_sizes():
    workers = Workers(range(50), range(40, 70))
    assert {*map(repr, workers.join().values())} == {repr(JoinReply(10, [(50, 1), (30, 1)]))}
    assert not any(sent for _, _, sent in workers.seen[COORDINATOR])
    received = [each for _, _, sent in workers.seen["dealer"] for each in sent]
    assert [each.shape for each in received] == [(50, 2), (30, 2)]
    for hashes in ([row.tobytes() for row in each.numpy()] for each in received):
        assert hashes == sorted(hashes)


@pytest.mark.parametrize("roles", [PAIR, TRIO])
def test_what_is_sent_has_the_same_form_whichever_rows_match(roles):
    def form(shop):
        workers = Workers(range(9), shop, roles)
        workers.join()
        return {
            name: [
                (sender, len(msgspec.msgpack.encode(m)), [*map(len, t)]) for sender, m, t in seen
            ]
            for name, seen in workers.seen.items()
        }

    assert form([0, 1, 20, 21]) == form([30, 8, 2**40, 4])


def test_neither_the_positions_nor_the_order_tell_an_owner_which_rows_matched():
    """The shop holds last, so it is told which of the bank's masked rows to keep."""
    workers, hashed, kept, firsts = Workers([0, 1, 2, 3], [0, 1, 9]), [], [], []
    for _ in range(200):
        workers.join()
        bank, shop = (each[:, 0].tolist() for each in workers.tensors("dealer", 2))
        places = [place for place, each in enumerate(bank) if each in shop]
        positions = workers.tensors("shop", 1)[-1].tolist()
        hashed.append(places[0])
        kept.append(positions[0])
        firsts.append(int(workers.result()[0, 0]))
    assert is_uniform(kept, 4) and is_uniform(firsts, 2)
    assert (
        stats.chi2_contingency(pd.crosstab(np.array(hashed), np.array(kept))).pvalue > FALSE_ALARM
    )


def test_the_order_is_not_that_of_the_hashes():
    hashes = torch.arange(200).view(100, 2)
    first, second = (join.match(hashes, hashes)[0] for _ in range(2))
    assert not torch.equal(first, second) and first.sort().values.tolist() == [*range(100)]


def test_both_results_have_both_owners_and_a_digest_that_outlasts_the_session():
    def labels(**changes):
        workers = Workers()
        workers.join(replace(REQUEST, **changes))
        bank, shop = ([*workers.nodes[each]._labels.values()] for each in PAIR.holders)
        assert bank == shop and not any(each.grants for each in bank)
        return bank

    first, again = labels(), labels(outputs=(8, 9))
    assert [{s.owner for s in each.lineage.sources} for each in first] == [{"bank", "shop"}] * 2
    assert [each.lineage for each in first] == [each.lineage for each in again]
    assert len({each.fingerprint for each in first + again + labels()}) == 6
    others = labels(sides=(BANK, replace(SHOP, columns=("other",))))
    assert len({each.lineage.plan_digests["bank"] for each in first + others}) == 4


def sides(**changes):
    return replace(REQUEST, sides=(replace(BANK, **changes), SHOP))


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (sides(key=("other",)), "may be joined only on 'id'"),
        (sides(key=()), "may be joined only on 'id'"),
        (sides(key=("id", "id")), "may be joined only on 'id'"),
        (sides(columns=("x", "id")), "may not be a column of the result"),
        (sides(columns=("x", "x")), "a column is repeated"),
        (sides(data="other"), "hosts no data named 'other'"),
        (sides(owner="shop"), "two different owners"),
        (replace(REQUEST, roles=TRIO), "may be shared only among"),
        (replace(REQUEST, roles=Roles(PAIR.holders, "alice")), "may be shared only among"),
        (replace(REQUEST, roles=Roles(("bank", "bank"), "dealer")), "different workers as holders"),
        (replace(REQUEST, outputs=(1, 1)), "malformed"),
    ],
)
def test_a_request_that_an_owner_does_not_allow_gets_nothing(request_, message):
    workers = Workers()
    assert all(message in str(each) for each in workers.join(request_).values())
    assert workers.sent_no_data()


@pytest.mark.parametrize("dealer", ["bank", "dealer", COORDINATOR])
def test_no_config_can_make_an_owner_or_the_coordinator_the_dealer(dealer):
    roles = Roles(("alice", "bob"), dealer)
    workers = Workers(roles=roles, coordinator="dealer", policy="open")
    assert all("neither an owner nor the coordinator" in str(e) for e in workers.join().values())
    assert workers.sent_no_data()


def test_the_coordinators_own_table_must_be_named():
    workers = Workers(coordinator="shop")
    assert 'join_with = ["shop"]' in str(workers.join()["bank"]) and workers.sent_no_data()
    assert Workers(coordinator="shop", join_with=["bank", "shop"]).join()["bank"].matches == 2


def test_the_columns_of_a_key_pair_in_one_way():
    workers = Workers(key=["other", "id"])
    keys = ("id", "other"), ("other", "id")
    counted = [
        isinstance(workers.join(replace(REQUEST, sides=pair))["bank"], JoinReply)
        for pair in [(replace(BANK, key=a), replace(SHOP, key=b)) for a in keys for b in keys]
    ]
    assert counted == [True, False, False, False]


@pytest.mark.parametrize("odd_one", ["bank", "shop", "dealer"])
@pytest.mark.parametrize(
    "command",
    [
        replace(REQUEST, sides=(SHOP, BANK)),
        replace(REQUEST, outputs=(2, 1)),
        replace(REQUEST, roles=Roles(("shop", "bank"), "dealer")),
        sides(columns=("other",)),
        messages.Join(1, PAIR),
        messages.Transfer(1, "bank", "shop", [1], [1]),
        messages.Split(1, "bank", 1, (2,), PAIR, 1),
    ],
)
def test_nothing_leaves_unless_all_were_asked_for_the_same_join(odd_one, command):
    workers = Workers()
    replies = workers.join(**{odd_one: command})
    assert all(isinstance(each, HushError) for each in replies.values())
    senders = {s for seen in workers.seen.values() for s, m, _ in seen if isinstance(m, Data)}
    assert senders <= ({odd_one} if isinstance(command, messages.Join) else set())
    assert not any(node.shares or node.store.tensors for node in workers.nodes.values())


def test_an_owner_that_cannot_log_sends_nothing_of_its_data():
    workers = Workers()
    workers.nodes["bank"].approvals.record.side_effect = HushError("no log")
    assert all(isinstance(each, HushError) for each in workers.join().values())
    assert not any(s == "bank" and t for seen in workers.seen.values() for s, _, t in seen)
