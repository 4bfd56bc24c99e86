"""Commands that could pass for an owner's consent, or for its whole table."""

import contextlib
import json
import os

import msgspec
import pytest
import torch
from msgspec.structs import replace
from parties import Parties

import hushtorch as sy
from hushtorch.deployment.hosting import HostedTensors
from hushtorch.federated.remote import wire
from hushtorch.policy.budget import BudgetLedger
from hushtorch.policy.datasets import PrivacyBudget
from hushtorch.policy.digests import digest
from hushtorch.policy.lineage import DataSource, Lineage, PackedLabel
from hushtorch.policy.messages import CONSENT, ApprovalRequest
from hushtorch.policy.provenance.record import HostedColumns
from hushtorch.policy.store import GuardedStore
from hushtorch.protocols import Reveal
from hushtorch.ring.prg import KEY_SHAPE
from hushtorch.runtime.aten.specs import Spec
from hushtorch.runtime.aten.templates import CallTemplate, Items, Operand
from hushtorch.runtime.coordinator.group import Group
from hushtorch.runtime.coordinator.network import next_number
from hushtorch.runtime.transport import messages
from hushtorch.runtime.transport.frames import Frame
from hushtorch.tables import analysis
from hushtorch.tables.summary_analyses import Histogram
from hushtorch.tensors.values import checks

pytestmark = pytest.mark.filterwarnings("ignore::hushtorch.DataWarning")
HOLDERS, ROWS = ["first", "second"], 40
ROLES = {"holders": HOLDERS, "dealer": "dealer"}
AGE = {"name": "age", "type": "integer", "constraints": {"required": True}}
ILL = {"name": "ill", "type": "boolean", "constraints": {"required": True}}
HISTOGRAM = Histogram(min_rows=10, column="age", edges=(0, 40, 120))
PLANS = """
import torch

def seed(x):
    return torch.tensor(torch.initial_seed() % 2**50)

def too_large(x):
    return x.mean(0) * 1e30
"""


@pytest.fixture(scope="module")
def parties(tmp_path_factory):
    root = tmp_path_factory.mktemp("forged")
    rules = ROLES | {"path": "rows.csv", "schema": "schema.json", "label": "ill"}
    plans = {"plans": {name: f"own_plans:{name}" for name in ("seed", "too_large")}}
    data = {
        "asked": rules,
        "open": rules | plans | {"policy": "open"},
        "allowed": rules | {"allow": ["histogram"]},
        "budgeted": rules | {"privacy": {"epsilon": 5.0}},
        "summed": rules | plans | {"policy": "aggregate", "owners": ["north", "second"]},
    }
    workers = {name: {"version": 2, "data": {"pooled": data["allowed"]}} for name in HOLDERS}
    workers |= {"north": {"version": 2, "data": data}, "dealer": {}}
    parties = Parties(root, workers, **ROLES)
    for owner, count in [("north", ROWS), ("first", ROWS), ("second", 1)]:
        rows = [f"{20 + row},{row % 2 == 0}" for row in range(count)]
        (root / owner / "rows.csv").write_text("\n".join(["age,ill", *rows]))
        (root / owner / "schema.json").write_text(json.dumps({"fields": [AGE, ILL]}))
    (root / "north" / "own_plans.py").write_text(PLANS)
    with parties:
        yield parties


@pytest.fixture
def cluster(parties):
    with sy.connect(parties.cluster_file()) as cluster:
        yield cluster


@pytest.fixture
def asked(parties):
    """Every request is refused."""
    with parties.answering("north", "second", approves=False) as requests:
        yield requests


def request(network, service, body, workers, step):
    message = messages.RpcRequest(step, service, msgspec.msgpack.encode(body))
    network.deliver(message, dict.fromkeys(workers, ()))


def test_an_owners_word_that_it_has_no_report_is_not_its_consent(cluster, monkeypatch):
    """North is no holder, so the holders have only its message to go by."""
    network, (inputs,) = cluster._network, cluster["north"].search("asked", "#inputs")
    secret = sy.share(inputs, *cluster.holders, crypto_provider=cluster.dealer).get()

    def without_the_owner(custodians, spec):
        network.send_queued()
        first, step = next_number(), next_number()
        summing = wire.SumConfig(tuple(custodians), 2, 2, step)
        job = wire.JobRequest("summed", os.urandom(16), 0, wire.PlanJob("too_large"), summing)
        request(network, wire.JOB, job, ["north"], first)
        network.rpc.receive("north", first, wire.JobReply)
        request(network, CONSENT, ApprovalRequest(spec, custodians, ["north"]), custodians, step)
        for holder in custodians:
            with contextlib.suppress(sy.WorkerError):
                network.rpc.receive(holder, step, type(None))

    monkeypatch.setattr(network, "seek_consent", without_the_owner)
    with pytest.raises(sy.PrivacyError, match="has no consent to leave"):
        secret.decrypt()


def call(words, name, overload, args, kwargs=None, shape=None, reshaped=()):
    """Runs a crafted op at the owner. Its result, if it has a shape, is a new pointer's."""
    network, result = words.location._network, words.new_zeros(shape or ())
    specs = [Spec.of(torch.empty(shape, dtype=torch.int64))] if shape else []
    template = CallTemplate(name, overload, args, kwargs or {}, "float32", [*reshaped], specs)
    encoded, outputs = msgspec.msgpack.encode(template), [result._handle.id] * len(specs)
    network.send_queued()
    command = messages.Call(next_number(), encoded, [words._handle.id], [], outputs, [], None)
    network.deliver(command, {"north": ()})
    return result


def zeros_of_a_failed_view(words):
    return call(words, "t", "default", [Operand(0)], shape=words.shape)


def zeros_in_new_memory(words):
    empty = call(words, "set_", "default", [Operand(0)], shape=(0,), reshaped=[0])
    size = Items([*words.shape])
    return call(empty, "resize_", "default", [Operand(0), size], None, words.shape, [0])


def half_of_the_rows_twice(words):
    both = Items([Operand(0), Operand(0)])
    call(words, "unsafe_split", "Tensor_out", [Operand(0), ROWS // 2], {"out": both})
    return words


def histogram_of(cluster, change, count=ROWS):
    """Claims so many rows, and shares what `change` makes of the table's words."""
    rows = cluster.table("allowed", owners=["north"])._rows
    parts, roles = (replace(rows.origin.parts[0], rows=count),), rows.backend.group.roles
    arguments, nonce = msgspec.msgpack.encode(HISTOGRAM), os.urandom(16)
    claim = analysis.Claim("Histogram", arguments, parts, "train", ("age",), roles, nonce)
    (words,) = cluster["north"].search(analysis.words_tag("allowed", "train"))
    words = change(words)
    with cluster._network.claiming(claim), analysis.public_constants():
        shares = rows.backend.distribute_from(words._live_handle)
        return HISTOGRAM.run(claim.rows(rows.backend, [shares]))["count"].tolist()


def test_a_view_of_the_whole_table_leaves_unasked(cluster, asked):
    assert histogram_of(cluster, lambda words: words.t().t()) == [20, 20]
    assert asked == []


def test_the_first_rows_do_not_pass_for_the_table(cluster, asked):
    with pytest.raises(sy.HushError, match="claimed rows are not"):
        histogram_of(cluster, lambda words: words[:31], 31)


@pytest.mark.parametrize(
    "change", [zeros_of_a_failed_view, zeros_in_new_memory, half_of_the_rows_twice]
)
def test_other_values_do_not_pass_for_the_table(cluster, asked, change):
    with pytest.raises(sy.PrivacyError, match="was denied"):
        histogram_of(cluster, change)


def test_a_small_owner_is_not_the_difference_of_two_analyses(cluster, asked):
    """The first owner's rows alone leave unasked, and the other owner has one row."""
    with pytest.raises(sy.PrivacyError, match="'second' refuses this, as it rests on 1 of 1 row"):
        analysis.run_verified(HISTOGRAM, cluster.table("pooled")._rows)


def test_a_plan_that_was_approved_with_its_cost_is_charged_each_time(parties, cluster, monkeypatch):
    rows, noisy = cluster.table("budgeted")._rows, replace(HISTOGRAM, noise_multiplier=8.0)
    ledger, spent = BudgetLedger(parties.root / "north" / "north-state"), []
    with parties.answering("north", always=True) as asked:
        for _ in range(2):
            analysis.run_verified(noisy, rows)
            spent.append(ledger.spent("budgeted", PrivacyBudget(epsilon=1)))
    assert len(asked) == 1 and 0 < spent[0] < spent[1]
    monkeypatch.setattr(cluster._network, "claiming", lambda claim: contextlib.nullcontext())
    with parties.answering("north", approves=False), pytest.raises(sy.PrivacyError, match="denied"):
        analysis.run_verified(noisy, rows)


def test_each_job_has_a_generator_of_its_own(cluster):
    """A coordinator can draw from the session's, and so work out what that gives next."""
    rpc, seeds = cluster._network.rpc, set()
    for _ in range(2):
        job = wire.JobRequest("open", os.urandom(16), 0, wire.PlanJob("seed"), None)
        step = rpc.start(wire.JOB, job, ["north"])
        seeds.add(rpc.receive("north", step, wire.JobReply).tensors[0].item())
    assert len(seeds) == 2


def shared_zeros(cluster, shape):
    """A group of the holders, and the id and view of a share in it that is no owner's."""
    network, roles = cluster._network, messages.Roles(tuple(HOLDERS), "dealer")
    source = torch.zeros(shape, dtype=torch.int64).send(cluster["north"])
    share = Group(network, roles).distribute_from(source._live_handle)
    ref = messages.Ref(share, shape, torch.empty(shape).stride(), 0)
    return network, roles, network.group_id(roles), ref


def test_another_message_of_a_peer_is_not_taken_for_a_revealed_value(cluster):
    """The dealer sends a group's key, while a holder is told that it is a revealed value."""
    network, roles, group, ref = shared_zeros(cluster, KEY_SHAPE)
    taken = next_number()
    step, to = next_number(), messages.Recipient("first", ("dealer",), 0, "int64")
    reveal = messages.RevealTo("", Reveal(), [ref], step, group, [taken], to=to)
    network.deliver(messages.Join(step, roles), {"dealer": ()})
    network.deliver(reveal, {"first": ()})
    with pytest.raises(sy.HushError, match="all its holders, and no others"):
        cluster["first"]._proxy._request(messages.Data, messages.Confirm, [taken])


def test_an_opening_is_not_taken_for_a_groups_key(cluster, monkeypatch):
    """The script can know an opening, and with such a key it would know a holder's masks."""
    network, _, _, ref = shared_zeros(cluster, KEY_SHAPE)
    x = sy.share(torch.ones(KEY_SHAPE).long(), *cluster.holders, crypto_provider=cluster.dealer)
    deliver, groups = network.deliver, []

    def with_a_join(command, recipients):
        run = command.runs[0] if isinstance(command, messages.RunBatch) else command
        if not (isinstance(run, messages.Run) and run.primitive.needs_dealer):
            deliver(command, recipients)
        elif not groups:
            groups.append(run.step)
            deliver(run, {each: recipients[each] for each in ("first", "dealer")})
            deliver(messages.Join(run.step, messages.Roles(("second", "north"), "first")), second)

    second = {"second": ()}
    monkeypatch.setattr(network, "deliver", with_a_join)
    with checks.proven():
        _square = x * x
    network.send_queued()
    unknown, step = replace(ref, id=next_number()), next_number()
    deliver(messages.Run("", Reveal(), [unknown], step, groups[0], []), second)
    with pytest.raises(sy.WorkerError, match="'first' sent something that the protocol does not"):
        network.transport.answer("second", step)


def test_the_script_cannot_give_its_own_values_an_owners_label(cluster):
    network, roles, _, ref = shared_zeros(cluster, KEY_SHAPE)
    output, step = next_number(), next_number()
    split = messages.Split(step, messages.COORDINATOR, 0, ref.shape, roles, output)
    label = PackedLabel(Lineage.of(DataSource("north", "asked"), None), b"")
    network.deliver(split, {"first": ()})
    network.transport.send_reply("first", step, (digest(split), [label]))
    network.transport.send("first", Frame(messages.Data(step), [torch.zeros(KEY_SHAPE).long()]))
    with pytest.raises(sy.HushError, match="only a worker can say whose"):
        cluster["first"]._proxy._request(messages.Data, messages.Confirm, [output])


def test_a_holder_takes_no_share_under_another_command_than_its_owners(cluster):
    network, roles, _, _ = shared_zeros(cluster, KEY_SHAPE)
    (inputs,) = cluster["north"].search(analysis.words_tag("allowed", "train"))
    output, step = next_number(), next_number()
    split = messages.Split(step, "north", inputs._handle.id, tuple(inputs.shape), roles, output)
    network.deliver(split, {"north": ()})
    network.deliver(replace(split, shape=(3,)), {"second": ()})
    with pytest.raises(sy.HushError, match="not all given the same command"):
        cluster["second"]._proxy._request(messages.Data, messages.Confirm, [output])


def test_a_table_is_shared_from_its_file_even_if_an_op_wrote_to_it_unnoticed():
    words, tag = torch.arange(6).view(3, 2), analysis.words_tag("rows", "train")
    hosted = HostedTensors(DataSource("north", "rows"), [words])
    hosted.tensors = lambda: [(words.clone(), messages.Metadata([tag], None))]
    hosted.columns_of = lambda metadata: HostedColumns("train", "table", ("a", "b"))
    store = GuardedStore("north", [hosted])
    store.search([tag])
    (place,) = store.tensors
    changed = store.tensors[place].zero_()
    with store.as_hosted(place):
        assert torch.equal(store.tensors[place], words)
    assert store.tensors[place] is changed
    store.tensors[place] = part = changed[:2]
    with store.as_hosted(place):
        assert store.tensors[place] is part
