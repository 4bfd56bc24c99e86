"""The policy holds at the workers, so a coordinator gains nothing by changing its library."""

import msgspec
import pytest
import torch
from clinics import NORTH, clinics, hosted, parties, shared, withheld

import hushtorch as sy
from hushtorch.policy.messages import CONSENT, ApprovalRequest
from hushtorch.protocols import (
    Blind,
    Combine,
    Flag,
    FssCompare,
    InRange,
    Multiply,
    Refresh,
    Reveal,
    Take,
    TreeCompare,
    Truncate,
)
from hushtorch.protocols.alarm import Alarm, combined
from hushtorch.ring.bilinear import Elementwise
from hushtorch.ring.field import MODULUS
from hushtorch.runtime.aten.specs import Spec, unpack_all
from hushtorch.runtime.aten.templates import CallTemplate, Items, Operand
from hushtorch.runtime.coordinator.alarms import Cause
from hushtorch.runtime.coordinator.network import next_number
from hushtorch.runtime.op import Op
from hushtorch.runtime.saves.client import SaveClient
from hushtorch.runtime.transport import messages
from hushtorch.runtime.transport.messages import COORDINATOR, Ref, ReleaseSpec, Roles

__all__ = ["clinics", "parties"]
HOLDERS = ("north", "south")
WHOLE = (1,), (1,), 0
"""The layout of a share of one element."""


@pytest.fixture
def network(clinics):
    return clinics["north"]._network


@pytest.fixture
def never_asks(network, monkeypatch):
    monkeypatch.setattr(network, "seek_consent", lambda custodians, spec: None)


def ref_of(secret):
    value = secret._read()
    return value.buffer.handle.ref(value.layout)


def run(network, primitive, inputs_by_holder, dealer="dealer"):
    """One step, with its own inputs for each holder. Returns the step and its result."""
    group = network.group_id(Roles(HOLDERS, dealer))
    step, output = next_number(), next_number()
    for holder, ref in inputs_by_holder.items():
        network.deliver(messages.Run("op", primitive, [ref], step, group, [output]), {holder: ()})
    return step, msgspec.structs.replace(ref, id=output)


def call(network, name, overload, args, kwargs, inputs, result=None, output=None):
    template = CallTemplate(name, overload, args, kwargs, "float32", [], [result] if result else [])
    outputs = [output or next_number()] if result else []
    command = messages.Call(
        next_number(), msgspec.msgpack.encode(template), inputs, [], outputs, [], None
    )
    network.deliver(command, {"north": ()})


@pytest.mark.parametrize(
    "way",
    [
        lambda cluster, x: x.get(),
        lambda cluster, x: x[x > 0],
        lambda cluster, x: x.move(cluster["other"]),
        lambda cluster, x: shared(cluster, x).get(),
        lambda cluster, x: shared(cluster, x).reveal_to("other"),
        lambda cluster, x: shared(cluster, x).reveal_to("south"),
    ],
)
def test_not_asking_gets_nothing(clinics, never_asks, way):
    with pytest.raises(sy.HushError, match="has no consent to leave"):
        way(clinics, hosted(clinics).copy())


def test_a_write_ends_a_grant(parties, clinics, network, monkeypatch):
    harmless = hosted(clinics) * 0
    with parties.answering():
        network.seek_consent(["north"], ReleaseSpec(COORDINATOR, tensors=[harmless._handle.id]))
    harmless += hosted(clinics)
    monkeypatch.setattr(network, "seek_consent", lambda custodians, spec: None)
    with pytest.raises(sy.PrivacyError, match="no consent"):
        harmless.get()


def test_a_grant_does_not_pass_to_another_tensor_with_its_id(parties, clinics, network):
    x = hosted(clinics)
    harmless = x * 0
    with parties.answering():
        network.seek_consent(["north"], ReleaseSpec(COORDINATOR, tensors=[harmless._handle.id]))
    spec, its_id = Spec.of(x), harmless._handle.id
    call(network, "clone", "default", [Operand(0)], {}, [x._handle.id], spec, its_id)
    with withheld(parties):
        harmless.get()


def test_asking_only_some_owners_gets_nothing(clinics, network):
    both = shared(clinics, hosted(clinics)) + shared(clinics, hosted(clinics, "south"))
    with pytest.raises(sy.PrivacyError, match="needs the consent of"):
        network._await_approval(
            ApprovalRequest(ReleaseSpec(COORDINATOR, [ref_of(both)]), HOLDERS, ["south"])
        )


def test_the_coordinator_cannot_describe_a_release_itself(network):
    step = network.rpc.start(
        CONSENT, ApprovalRequest(ReleaseSpec(COORDINATOR), [COORDINATOR], ["north"]), ["north"]
    )
    with pytest.raises(sy.PrivacyError, match="only the workers"):
        network.transport.answer("north", step)


def test_a_comparison_with_a_public_operand_is_refused_before_anything_is_opened(clinics):
    one = shared(clinics, hosted(clinics))[0, :1]
    group, op = one._backend.group, Op("lt", TreeCompare("less"), [ref_of(one)])
    with sy.traffic() as sent:
        (result,) = group.run(op, [torch.zeros(241, dtype=torch.int64)])
        with pytest.raises(sy.WorkerError, match="no public operands"):
            group.confirm(result)
    assert sent.rounds == sent.bytes == 0


def test_holders_that_were_given_different_commands_reveal_nothing(clinics, network):
    first, second = shared(clinics, torch.ones(4, 2)), shared(clinics, torch.zeros(4, 2))
    _, mixed = run(network, Refresh(), {"north": ref_of(first), "south": ref_of(second)})
    step, _ = run(network, Reveal(), dict.fromkeys(HOLDERS, mixed))
    for holder in HOLDERS:
        with pytest.raises(sy.PrivacyError, match="not all compute this in the same way"):
            network.transport.answer(holder, step)


def test_private_shares_do_not_run_with_another_dealer(parties, clinics, network):
    secret = shared(clinics, hosted(clinics))
    inputs = dict.fromkeys(HOLDERS, ref_of(secret))
    _, result = run(network, Combine((4, 2), (1,)), inputs, dealer=COORDINATOR)
    with pytest.raises(sy.WorkerError, match="coordinator may not deal"):
        network.confirm(Roles(HOLDERS, COORDINATOR), [result.id])


def test_a_share_cannot_be_turned_into_a_plain_tensor(clinics, network):
    secret, output = shared(clinics, hosted(clinics)), next_number()
    group = network.group_id(Roles(HOLDERS, "dealer"))
    to = messages.Recipient("south", ("south",), 0, "int64")
    reveal = messages.RevealTo(
        "", Refresh(), [ref_of(secret)], next_number(), group, [output], to=to
    )
    network.deliver(reveal, {"south": ()})
    with pytest.raises(sy.WorkerError, match="'south' is gone"):
        clinics["south"]._proxy._request(messages.Tensors, messages.Fetch, [output])


def test_out_cannot_give_a_tensor_a_telling_shape(clinics, network):
    target = torch.zeros(0, 2, dtype=torch.int64).send(clinics["north"]).tag("#probe")
    mask = hosted(clinics) > 2
    ids = [mask._handle.id, target._handle.id]
    call(network, "nonzero", "out", [Operand(0)], {"out": Operand(1)}, ids)
    assert [entry.spec.shape for entry in clinics["north"]._proxy.search(["#probe"])] == [(0, 2)]


def test_a_right_and_a_wrong_guess_at_a_shape_look_alike(clinics, network):
    mask, count = hosted(clinics) > 2, int((NORTH > 2).sum())
    before = clinics["north"].object_count()
    for guess in (count, count + 1):
        output, spec = next_number(), Spec("int64", (guess, 2), (1, guess))
        call(network, "nonzero", "default", [Operand(0)], {}, [mask._handle.id], spec, output)
        clinics["north"]._proxy._request(messages.Data, messages.Confirm, [output])
    assert clinics["north"].object_count() == before + 2


def test_the_generator_does_not_tell_how_much_private_data_drew(clinics, network):
    rates = hosted(clinics).abs()

    def draw_after(poisson):
        plan = sy.func2plan([(4, 2), (3,)])(lambda x, y: (poisson(x), torch.rand_like(y)))
        torch.manual_seed(1)
        return plan.send(clinics["north"])(rates, torch.zeros(3))[1].get()

    assert torch.equal(draw_after(torch.poisson), draw_after(lambda x: torch.poisson(x * 0)))


def test_a_view_past_a_share_reads_nothing(clinics, network):
    secret = shared(clinics, torch.ones(2))
    beyond = Ref(ref_of(secret).id, (64,), (1,), 0)
    step, _ = run(network, Reveal(), dict.fromkeys(HOLDERS, beyond))
    with pytest.raises(sy.WorkerError, match=r"RuntimeError\. Its log has more"):
        network.transport.answer("north", step)


def test_a_cached_opening_serves_only_the_share_that_it_was_opened_for(clinics, network):
    """With a private share's opening, a product of public ones would depend on its values."""
    secret = shared(clinics, hosted(clinics))
    public = shared(clinics, torch.ones(secret.shape))
    secret * secret
    ours, theirs = ref_of(public), ref_of(secret)
    opened_at, group = (
        network.openings.by_share[theirs.id].id.step,
        network.group_id(Roles(HOLDERS, "dealer")),
    )
    _, copy = run(network, Combine(ours.shape, (1,)), dict.fromkeys(HOLDERS, ours))
    overwrite = messages.Run("op", Refresh(), [copy], next_number(), group, [theirs.id])
    network.deliver(overwrite, dict.fromkeys(HOLDERS, ()))
    for ref in ours, theirs:
        output, primitive = next_number(), Multiply(Elementwise())
        openings = opened_at, opened_at
        product = messages.Run(
            "op", primitive, [ref] * 2, next_number(), group, [output], None, openings
        )
        network.deliver(product, dict.fromkeys(["dealer", *HOLDERS], ()))
        with pytest.raises(sy.WorkerError, match="opened an operand"):
            network.confirm(Roles(HOLDERS, "dealer"), [output])


def test_preprocessing_is_never_dealt_from_a_cached_opening(clinics, network):
    """In a product of public shares, it would give away the private one's mask."""
    secret, roles = shared(clinics, hosted(clinics)), Roles(HOLDERS, "dealer")
    secret * secret
    ref, preprocessed = ref_of(secret), next_number()
    openings, group = (network.openings.by_share[ref.id].id.step,) * 2, network.group_id(roles)
    work = "op", Multiply(Elementwise()), [ref] * 2, next_number(), group
    network.deliver(
        messages.Deal(*work, [preprocessed], None, openings),
        dict.fromkeys(["dealer", *HOLDERS], ()),
    )
    with pytest.raises(sy.WorkerError, match="cannot use cached openings"):
        network.confirm(roles, [preprocessed])


def test_holders_that_use_different_openings_reveal_nothing(clinics, network):
    """Each holder's cached opening of the public share was opened with the other's private one."""
    secret, group = shared(clinics, hosted(clinics)), network.group_id(Roles(HOLDERS, "dealer"))
    public = shared(clinics, torch.zeros(secret.shape))
    pair = [msgspec.structs.replace(ref_of(public), id=next_number()) for _ in range(2)]

    def tell(primitive, parts, openings=()):
        step = next_number()
        for party, (inputs, output) in parts.items():
            steps = tuple(each or step for each in openings)
            command = messages.Run("op", primitive, inputs, step, group, [output], None, steps)
            network.deliver(command, {party: ()})
        return step

    for source, (first, second) in (public, pair), (secret, pair[::-1]):
        inputs = [ref_of(source)]
        tell(Refresh(), {"north": (inputs, first.id), "south": (inputs, second.id)})
    product, output = Multiply(Elementwise()), next_number()
    opened = tell(product, dict.fromkeys(["dealer", *HOLDERS], (pair, next_number())), (0, 0))
    north, south = ([each] * 2 for each in pair)
    parts = {"dealer": (north, output), "north": (north, output), "south": (south, output)}
    tell(product, parts, (opened, opened))
    with pytest.raises(sy.HushError, match="in the same way"):
        public._backend.group.reveal(msgspec.structs.replace(pair[0], id=output))


@pytest.mark.parametrize("clash", ["outputs", "steps"])
def test_primitives_that_run_together_cannot_pass_for_each_other(parties, clash):
    with sy.connect(parties.cluster_file()) as cluster:
        network = cluster["north"]._network
        secret, public = shared(cluster, hosted(cluster)), shared(cluster, torch.ones(3))
        refs, group = [*map(ref_of, (secret, public))], network.group_id(Roles(HOLDERS, "dealer"))
        numbers = {name: [next_number(), next_number()] for name in ("outputs", "steps")}
        numbers[clash] = numbers[clash][1:] * 2
        runs = [
            messages.Run("op", Truncate(0.5), [ref], step, group, [output])
            for ref, output, step in zip(refs, *numbers.values(), strict=True)
        ]
        together = messages.RunBatch(runs[-1].step, runs)
        network.deliver(together, dict.fromkeys(["dealer", *HOLDERS], ()))
        with pytest.raises(sy.WorkerError, match="run together"):
            network.confirm(Roles(HOLDERS, "dealer"), numbers["outputs"])


def fetch(cluster, object_id):
    answer, parts = cluster["north"]._proxy._request(messages.Tensors, messages.Fetch, [object_id])
    return unpack_all(answer.specs, parts)[0]


def rebased(network, pointer):
    program, output = next_number(), next_number()
    define = messages.DefinePlan(next_number(), program, messages.Program([1], 1, [], [1]))
    run_plan = messages.RunPlan(next_number(), program, [pointer._handle.id], [output], [], None)
    for command in (define, run_plan):
        network.deliver(command, {"north": ()})
    return output


@pytest.mark.parametrize("offset", [0, -1])
def test_a_call_that_fails_half_way_leaves_nothing_unlabelled(clinics, network, offset):
    specs = [Spec("float32", (4, 2), (2, 1), offset), Spec("float32", (), ())]
    template = msgspec.msgpack.encode(
        CallTemplate("clone", "default", [Operand(0)], {}, "float32", [], specs)
    )
    inputs, outputs = [hosted(clinics)._handle.id], [next_number(), next_number()]
    network.deliver(
        messages.Call(next_number(), template, inputs, [], outputs, [], None), {"north": ()}
    )
    with pytest.raises(sy.HushError, match=r"no consent|negative"):
        fetch(clinics, outputs[0])


def test_a_fault_does_not_show_in_a_spec(clinics, network):
    table, spec = torch.zeros(1).send(clinics["north"]), Spec("float32", (1,), (1,), is_neg=True)
    for threshold in (31.0, 31.2):
        index, output = (hosted(clinics)[2, 1:] > threshold).long(), next_number()
        ids = [table._handle.id, index._handle.id]
        call(network, "take", "default", [Operand(0), Operand(1)], {}, ids, spec, output)
        tag = messages.Tag(next_number(), output, messages.Metadata(["#probe"], None))
        network.deliver(tag, {"north": ()})
    assert [entry.spec for entry in clinics["north"]._proxy.search(["#probe"])] == [spec, spec]


def test_a_share_cannot_be_a_position(clinics, network):
    secret, output = shared(clinics, hosted(clinics)), next_number()
    group, refs = network.group_id(Roles(HOLDERS, "dealer")), [ref_of(secret)] * 2
    command = messages.Run("op", Take(), refs, next_number(), group, [output])
    network.deliver(command, dict.fromkeys(HOLDERS, ()))
    with pytest.raises(sy.WorkerError, match="positions must be public"):
        network.confirm(Roles(HOLDERS, "dealer"), [output])


def test_a_grant_for_one_row_is_not_for_another_at_offset_zero(parties, clinics, network):
    x = hosted(clinics)
    with parties.answering():
        x[0].get()
    row = x[1]
    with pytest.raises(sy.PrivacyError, match="no consent"):
        fetch(clinics, rebased(network, row))


def test_memory_under_a_rebased_view_cannot_be_freed(clinics, network):
    public = torch.arange(64.0).send(clinics["north"]) + 0
    tail = public[1:]
    alias = rebased(network, tail)
    with pytest.raises(sy.WorkerError, match="not resizable"):
        public.resize_(1 << 16)
    assert torch.equal(fetch(clinics, alias), torch.arange(1.0, 64))


def test_growing_an_out_tensor_shows_no_old_memory(clinics):
    north, length = clinics["north"], 4096
    for _ in range(5):
        public, one, output = torch.zeros(1).send(north), torch.ones(1).send(north), next_number()
        network, beyond = north._network, Spec("float32", (0,), (1,), length - 1)
        layout = [Operand(0), Items([0]), Items([1]), length - 1]
        call(network, "as_strided", "default", layout, {}, [public._handle.id], beyond, output)
        [hosted(clinics).repeat(length // 8, 1) for _ in range(8)]
        north.object_count()
        call(network, "neg", "out", [Operand(0)], {"out": Operand(1)}, [one._handle.id, output])
        layout, whole = (
            [Operand(0), Items([length]), Items([1]), 0],
            Spec("float32", (length,), (1,)),
        )
        call(network, "as_strided", "default", layout, {}, [public._handle.id], whole, output)
        assert fetch(clinics, output).tolist() == [0] * (length - 1) + [-1]


def test_shares_cannot_be_passed_off_as_an_ops_answer(clinics, network):
    secret = shared(clinics, hosted(clinics))
    template = msgspec.msgpack.encode(
        CallTemplate("allclose", "default", [], {}, "float32", [], None)
    )
    with pytest.raises(sy.WorkerError, match="not of both"):
        network._await_approval(
            ApprovalRequest(
                ReleaseSpec(COORDINATOR, [ref_of(secret)], (), template), HOLDERS, ["north"]
            )
        )


def test_a_save_does_not_make_holders_agree(clinics, network):
    first, second = shared(clinics, torch.ones(4, 2)), shared(clinics, torch.zeros(4, 2))
    _, mixed = run(network, Refresh(), {"north": ref_of(first), "south": ref_of(second)})
    saves, loaded = SaveClient(network, HOLDERS, "mixed", None), next_number()
    saves.put(b"", [mixed])
    saves.restore(saves.newest(), [loaded])
    step, _ = run(
        network, Reveal(), dict.fromkeys(HOLDERS, msgspec.structs.replace(mixed, id=loaded))
    )
    with pytest.raises(sy.PrivacyError, match="not all compute this in the same way"):
        network.transport.answer("north", step)


def test_a_dealer_with_another_command_knows_no_mask(clinics, network):
    """With the holders' masks, so close a factor would give a result within 2^12 of zero."""
    secret, group = shared(clinics, torch.zeros(64)), network.group_id(Roles(HOLDERS, "dealer"))
    step, output = next_number(), next_number()
    for party in ("dealer", *HOLDERS):
        factor = 0.5 + 2**-40 + 2**-53 * (party == "dealer")
        command = messages.Run("op", Truncate(factor), [ref_of(secret)], step, group, [output])
        network.deliver(command, {party: ()})
    result = msgspec.structs.replace(ref_of(secret), id=output)
    assert secret._backend.group.reveal(result).abs().min() > 2**32


def test_a_check_cannot_pick_a_row_that_a_plan_would_not_show(clinics):
    x = shared(clinics, hosted(clinics))
    group, row = x._backend.group, ref_of(x[1])
    (picked,) = group.run(Op("op", InRange(), [row]), ())
    with pytest.raises(sy.WorkerError, match="of a whole share"):
        group.confirm(picked)


@pytest.mark.parametrize("between", [[], [Blind()]])
def test_a_check_cannot_put_a_comparisons_outcome_into_the_alarm(clinics, between):
    x = shared(clinics, hosted(clinics))
    group = x._backend.group
    (result,) = group.run(Op("op", FssCompare("less"), [ref_of(x[0]), ref_of(x[1])]), ())
    for primitive in *between, InRange():
        group.confirm(result)
        (result,) = group.run(Op("op", primitive, [Ref(result, (2,), (1,), 0)]), ())
    with pytest.raises(sy.WorkerError, match="before its B2A"):
        group.confirm(result)


def test_an_input_cannot_cancel_an_alarm(parties, clinics, network):
    """It would if the coefficients followed from the steps alone, and so test a guessed count."""
    private, free = shared(clinics, hosted(clinics)[0, :1]), shared(clinics, torch.zeros(1))
    group, causes = private._backend.group, frozenset([Cause("op", "a problem", False)])
    held = [private, free]

    def flagged(x, count):
        held.append(shared(clinics, torch.tensor([count % MODULUS])))
        return Ref(*group.run(Op("op", Flag(False), [ref_of(x), ref_of(held[-1])]), ()), *WHOLE)

    def added(left, right, step):
        command = messages.Run("op", Combine((1,), (1, 1)), [left, right], step, group_id, [-step])
        network.deliver(command, dict.fromkeys(HOLDERS, ()))
        return Ref(-step, *WHOLE)

    group_id, first = network.group_id(group.roles), next_number() + 100
    (a, b), (c, d) = (
        combined([Alarm(0, 0, 1), Alarm()], b"%d" % step)[2:] for step in (first, first + 1)
    )
    s = -d * pow(b, -1, MODULUS)
    warned, parts = flagged(private, 1), (flagged(free, s), flagged(free, -c - s * a))
    assert next_number() < first
    while next_number() <= first + 1:
        pass
    total = added(warned, added(*parts, first), first + 1)
    blinded = Ref(*group.run(Op("op", Blind(), [total]), ()), *WHOLE)
    with parties.answering(), pytest.warns(sy.RangeWarning, match="a problem"):
        group.reveal(blinded, causes)
