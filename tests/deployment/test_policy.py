"""Each way that private data could leave, through the library as a user has it."""

import numpy as np
import pytest
import torch
from clinics import LABELS, NORTH, SOUTH, clinics, hosted, parties, served_model, shared, withheld
from torch import nn

import hushtorch as sy
from hushtorch.protocols import NarrowCompare, TreeCompare

__all__ = ["clinics", "parties"]
FEW_ROWS = "it could give away single rows: it rests on 4 of 4 rows of 'patients', fewer than 10"


def by_gradient(x):
    weight = torch.ones(2).send(x.location).requires_grad_()
    (x @ weight).sum().backward()
    return weight.grad.get()


def by_trained_weights(x):
    model = nn.Linear(2, 1).send(x.location)
    model(x).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    model.zero_grad()
    return model.get()


def by_optimizer_state(x):
    model = nn.Linear(2, 1).send(x.location)
    optimizer = torch.optim.Adam(model.parameters())
    model(x).sum().backward()
    optimizer.step()
    return optimizer.state[model.weight]["exp_avg"].get()


def by_running_statistics(x):
    norm = nn.BatchNorm1d(2).send(x.location)
    norm(x)
    return norm.running_mean.get()


def by_an_earlier_view(x):
    public = torch.zeros(4, 2).send(x.location)
    view = public[1:]
    public.t().add_(x.t())
    return view.get()


def by_set(x):
    return torch.zeros(1).send(x.location).set_(x).get()


def by_out(x):
    public = torch.zeros(4, 2).send(x.location)
    torch.neg(x, out=public)
    return public.get()


def by_foreach(x):
    public = torch.zeros(4, 2).send(x.location)
    torch._foreach_add_([public], [x])
    return public.get()


def by_a_plan(x):
    return sy.func2plan([(4, 2)])(lambda given: given * 2).send(x.location)(x).get()


def by_a_plan_that_writes(x):
    public = torch.zeros(5, 2).send(x.location)
    plan = sy.func2plan([(4, 2), (4, 2)])(lambda target, given: target.add_(given).sum())
    plan.send(x.location)(public[1:], x)
    return public.get()


def by_a_view_from_a_plan(x):
    public = torch.zeros(5, 2).send(x.location)
    view = sy.func2plan([(4, 2)])(lambda given: given.t()).send(x.location)(public[1:])
    public[1:] += x
    return view.get()


WAYS_OUT = {
    "get": lambda x: x.copy().get(),
    "a view": lambda x: x[0, 1:].get(),
    "a result": lambda x: (x * 0 + 1).sum().get(),
    "an index": lambda x: torch.arange(2).send(x.location)[(x[:, 0] > 2).long()].get(),
    "fixed point": lambda x: x.fix_precision().get(),
    "sending it home": lambda x: x.copy().move(sy.local_worker),
    "a number that torch reads": lambda x: torch.equal(x, x),
    "an index that torch reads": lambda x: x.narrow(0, x.argmax() % 2, 1),
    "what a single index picks": lambda x: x[x.argmax() % 2].get(),
    "a single index into public data": lambda x: (
        torch.eye(2).send(x.location)[x.argmax() % 2].get()
    ),
    "a masked shape": lambda x: x[x > 2].shape,
    "nonzero": lambda x: x.relu().nonzero().shape,
    "unique": lambda x: x.unique().shape,
    "sparsity": lambda x: x.relu().to_sparse(),
} | {name: way for name, way in [*globals().items()] if name.startswith("by_")}


@pytest.mark.parametrize("way", WAYS_OUT)
def test_nothing_leaves_a_pointer_without_approval(parties, clinics, way):
    x = hosted(clinics)
    with withheld(parties):
        WAYS_OUT[way](x)


@pytest.mark.parametrize(
    "way",
    [
        way if way in ("get", "nonzero", "by_a_plan") else pytest.param(way, marks=pytest.mark.slow)
        for way in WAYS_OUT
    ],
)
def test_open_data_leaves_unasked_and_is_logged(parties, clinics, way):
    before = len(parties.releases("north"))
    WAYS_OUT[way](hosted(clinics, name="public"))
    assert parties.releases("north")[before:][-1]["event"] == "released, as the data is open"


def test_item_is_refused_outright(clinics):
    with pytest.raises(sy.HushError, match="get"):
        hosted(clinics).sum().item()


def test_an_approved_result_arrives_and_is_logged_as_it_was_shown(parties, clinics):
    result = hosted(clinics).relu().sum(0)
    with parties.answering() as asked:
        assert torch.equal(result.get(), NORTH.relu().sum(0))
    ((owner, request),) = asked
    assert (owner, request.coordinator) == ("north", "analyst")
    assert request.release.shapes == [(2,)]
    assert request.release.ops == ["aten.relu", "aten.sum"]
    logged = parties.releases("north")[-1]
    assert (logged["event"], logged["id"]) == ("released, on approval", request.id)
    assert logged["release"]["data"] == ["patients"]


def test_the_log_only_grows(parties, clinics):
    hosted(clinics, name="public").sum().get()
    before = parties.ledger("north").log_file.read_bytes()
    with withheld(parties):
        hosted(clinics).sum().get()
    assert parties.ledger("north").log_file.read_bytes().startswith(before)
    assert parties.releases("north")[-1]["event"] == "denied"


def test_a_denial_loses_nothing(parties, clinics):
    result = hosted(clinics).sum()
    with withheld(parties):
        result.get()
    with parties.answering():
        assert result.get() == NORTH.sum()


def test_what_only_stood_beside_private_data_leaves_freely(clinics):
    model = nn.Linear(2, 1)
    weight = model.weight.detach().clone()
    model.send(clinics["north"])(hosted(clinics))
    assert torch.equal(model.get().weight, weight)


def test_open_data_does_not_launder_private_data(parties, clinics):
    with withheld(parties):
        (hosted(clinics, name="public") + hosted(clinics)).get()


def test_under_aggregate_any_other_reveal_is_asked_for(parties, clinics):
    with withheld(parties):
        hosted(clinics, name="summed").sum().get()
    with withheld(parties):
        shared(clinics, hosted(clinics, name="summed")).sum().get()


def test_a_move_needs_approval_and_what_was_moved_stays_private(parties, clinics):
    copy = hosted(clinics).copy()
    with withheld(parties) as asked:
        copy.move(clinics["other"])
    assert asked[0][1].release.recipient == "the worker other"
    with parties.answering("north"):
        copy.move(clinics["south"])
    with withheld(parties, "north", "south"):
        (copy + 1).get()
    with parties.answering():
        assert torch.equal(copy.get(), NORTH)


def test_moved_data_keeps_its_holders(parties, clinics):
    with parties.answering("north"):
        moved = hosted(clinics).copy().move(clinics["other"])
    with pytest.raises(sy.PrivacyError, match="only among"):
        moved.share(clinics["other"], clinics["south"], crypto_provider=clinics.dealer)


def test_a_writer_cannot_change_the_hosted_data_for_others(parties, clinics):
    hosted(clinics, name="public").zero_()
    with sy.connect(parties.cluster_file()) as second:
        assert torch.equal(hosted(second, name="public").copy().get(), SOUTH)


@pytest.mark.parametrize("protocol", ["tree", "fss"])
def test_shares_need_every_owner_of_what_is_in_them(parties, clinics, protocol):
    north, south = (
        hosted(clinics, owner).share(*clinics.holders, crypto_provider="dealer", protocol=protocol)
        for owner in ("north", "south")
    )
    greater = north.get() > south.get()
    for first, second in [("north", "south"), ("south", "north")]:
        with withheld(parties, first, second):
            greater.decrypt()
    with parties.answering():
        assert torch.equal(greater.decrypt(), NORTH > SOUTH)


def test_encrypted_training_makes_weights_gradients_and_momentum_private(parties, clinics):
    x, y = (shared(clinics, hosted(clinics, part=part)) for part in ("#inputs", "#labels"))
    expected = served_model().double()
    model = shared(clinics, served_model())
    for each, inputs, labels in [(expected, NORTH.double(), LABELS), (model, x, y)]:
        optimizer = torch.optim.SGD(each.parameters(), lr=0.01, momentum=0.9)
        loss = nn.functional.cross_entropy(each(inputs), labels)
        loss.backward()
        optimizer.step()
    weight = model[0].weight
    for secret in (loss, weight, weight.grad, optimizer.state[weight]["momentum_buffer"]):
        with withheld(parties):
            secret.refresh().decrypt()
    with parties.answering() as asked:
        sy.request(model, loss)
        loss.decrypt()
        model.decrypt()
    assert len(asked) == 1
    torch.testing.assert_close(model[0].weight.double(), expected[0].weight, atol=1e-3, rtol=0)


def test_an_approval_covers_only_what_was_shown(parties, clinics):
    x = shared(clinics, hosted(clinics))
    with parties.answering():
        sy.request(x[0])
    assert torch.equal(x[0].decrypt(), NORTH[0])
    for other in (x[1].decrypt, x.decrypt, lambda: x[0].reveal_to(clinics["other"])):
        with withheld(parties):
            other()


def test_sharing_is_logged_once_a_session(parties, clinics):
    before = len(parties.releases("north"))
    for _ in range(2):
        shared(clinics, hosted(clinics))
    (logged,) = parties.releases("north")[before:]
    assert (logged["event"], logged["release"]["data"]) == ("shared", ["patients"])
    assert logged["release"]["recipient"] == "the holders north, south"


def test_a_save_does_not_launder_shares(parties, clinics):
    sy.save(shared(clinics, hosted(clinics)), "laundry")
    with sy.connect(parties.cluster_file()) as later:
        loaded = sy.load("laundry", workers=later.holders)
        with withheld(parties):
            loaded.decrypt()


@pytest.mark.parametrize(
    ("holders", "dealer", "message"),
    [
        (["north", "south"], None, "coordinator may not deal"),
        (["north", "south"], "other", "only among"),
        (["north", "other"], "dealer", "only among"),
        (["north", "south", "other"], "dealer", "only among"),
    ],
)
def test_only_the_named_holders_and_dealer_are_involved(clinics, holders, dealer, message):
    with pytest.raises(sy.PrivacyError, match=message):
        hosted(clinics).share(*holders, crypto_provider=dealer)


def test_data_with_no_holders_is_not_shared(clinics):
    with pytest.raises(sy.PrivacyError, match="must name holders"):
        shared(clinics, hosted(clinics, name="unshared"))


def test_the_named_dealer_may_not_coordinate(parties):
    with (
        sy.connect(parties.cluster_file("dealer")) as cluster,
        pytest.raises(sy.PrivacyError, match="coordinator may not deal"),
    ):
        shared(cluster, hosted(cluster))


def test_a_holder_that_coordinates_may_not_deal(parties):
    with (
        sy.connect(parties.cluster_file("south")) as cluster,
        pytest.raises(sy.HushError, match="a dealer that is none of them"),
    ):
        torch.ones(2).share(*cluster.holders).get()


def test_whether_an_op_fails_on_private_data_is_hidden_until_a_release(parties, clinics):
    table = torch.zeros(3).send(clinics["north"])
    picked = table[hosted(clinics)[:, 1].abs().long()]
    sy.synchronize()
    assert hosted(clinics, name="public").sum().get() == SOUTH.sum()
    with withheld(parties) as asked:
        picked.copy().get()
    assert "out of bounds" in asked[0][1].release.warnings[0]
    with parties.answering(), pytest.raises(sy.WorkerError, match="log") as caught:
        picked.get()
    assert "bounds" not in str(caught.value)
    assert "index 7 is out of bounds" in parties.log("north")


def test_values_that_do_not_fit_give_an_error_and_no_wrong_number(parties, clinics):
    secret = shared(clinics, hosted(clinics).log())
    with parties.answering(), pytest.raises(sy.WorkerError, match="failed on private data"):
        secret.sum().get()
    assert "NaN" in parties.log("north")


def test_the_owner_is_warned_only_of_values_near_the_limit(parties, clinics):
    with withheld(parties) as asked:
        shared(clinics, hosted(clinics) * 1e6).get()
    assert asked[0][1].release.warnings == [FEW_ROWS]
    with withheld(parties) as asked:
        shared(clinics, hosted(clinics) * (4.39e12 / NORTH.max().item())).get()
    assert "within 1%" in asked[0][1].release.warnings[0]


def test_an_overflow_before_sharing_is_an_error_once_approved(parties, clinics):
    fixed = hosted(clinics).fix_precision()
    sound, wrapped = (shared(clinics, fixed * factor) for factor in (2, 2**41))
    with parties.answering() as asked:
        assert torch.equal(sound.decrypt(), 2 * NORTH)
        with pytest.raises(sy.WorkerError, match="failed on private data"):
            wrapped.relu().sum().get()
    assert "overflow: a result of aten.mul" in asked[1][1].release.warnings[0]


def test_a_domain_that_cannot_be_checked_before_sharing_warns_whatever_the_data(parties, clinics):
    fixed = hosted(clinics).fix_precision()
    for sign in (1, -1):
        with pytest.warns(sy.RangeWarning, match="sqrt.* cannot tell you .* after share"):
            (sign * fixed).sqrt()
    roots = shared(clinics, -fixed).sqrt().sum()
    with parties.answering(), pytest.warns(sy.RangeWarning, match="outside the domain"):
        roots.get()


def test_the_error_of_an_approved_op_quotes_no_value(parties, clinics):
    counts = hosted(clinics)[:, 1].long()
    with parties.answering(), pytest.raises(sy.WorkerError, match="reason is in its log"):
        counts.bincount()


def test_a_mistake_in_shapes_is_told_at_once(clinics):
    with pytest.raises(sy.WorkerError, match="cannot be multiplied"):
        hosted(clinics) @ hosted(clinics)


def test_an_unreadable_file_is_quoted_only_in_the_owners_log(parties, clinics):
    with pytest.raises(sy.WorkerError, match="cannot read its data 'broken'") as caught:
        hosted(clinics, name="broken")
    assert "Jones" not in str(caught.value)
    assert "Jones" in parties.log("north")


def test_a_plan_that_is_approved_once_serves_any_input(parties, clinics):
    def serve(cluster):
        model = sy.borrow(served_model().requires_grad_(False), cluster["north"], "model")
        return shared(cluster, model).get()

    model, inputs = serve(clinics), torch.randn(3, 5, 2)
    with parties.answering(always=True) as asked:
        model(shared(clinics, inputs[0])).decrypt()
    with sy.connect(parties.cluster_file()) as later:
        for cluster, its_model, x in [
            (clinics, model, inputs[1]),
            (later, serve(later), inputs[2]),
        ]:
            answer = its_model(shared(cluster, x)).decrypt()
            torch.testing.assert_close(answer, served_model()(x), atol=1e-4, rtol=0)
    assert parties.releases("north")[-1]["event"] == "released, by an approved plan"
    x = shared(clinics, inputs[0])
    for other in (model[0].weight, model[:2](x), model(x) * 2, model(x)[0]):
        with withheld(parties):
            other.decrypt()
    with withheld(parties):
        model(x).reveal_to("other")
    parties.ledger("north").revoke(asked[0][1])
    with withheld(parties):
        model(x).decrypt()


def test_a_plan_on_pointers_can_be_approved_once_too(parties, clinics):
    plan = sy.func2plan([(4, 2), (2,)])(lambda x, w: (x @ w).mean()).send(clinics["north"])
    with parties.answering(always=True):
        plan(hosted(clinics), torch.ones(2)).get()
    assert plan(hosted(clinics), torch.ones(2)).get() == NORTH.sum(1).mean()
    with withheld(parties):
        plan(hosted(clinics), torch.tensor([0.0, 2.0])).get()
    with withheld(parties):
        plan(hosted(clinics, name="unshared"), torch.ones(2)).get()


def test_reveal_to_opens_a_result_to_that_party_alone(parties, clinics):
    secret = shared(clinics, hosted(clinics)).repeat(1000, 1)
    with sy.traffic() as spent, parties.answering("north") as asked:
        pointer = secret.reveal_to(clinics["other"])
    assert spent.coordinator_bytes < secret.numel()
    assert asked[0][1].release.recipient == "the worker other"
    (file,) = (parties.root / "other" / "inbox").iterdir()
    assert np.array_equal(np.load(file), NORTH.repeat(1000, 1).numpy())
    with parties.answering("north"), pytest.raises(sy.PrivacyError, match="not answered within"):
        pointer.get()


def test_what_the_script_shared_and_revealed_to_a_worker_is_that_workers(parties, clinics):
    pointer = shared(clinics, torch.ones(2)).reveal_to(clinics["south"])
    with withheld(parties, "south"):
        pointer.get()


def overflowed(clinics):
    x = shared(clinics, hosted(clinics))
    return (x * 1000).t() @ (x * 1000)


def test_the_alarm_leaves_only_with_an_approved_release(parties, clinics):
    wrong = overflowed(clinics)
    for ask in wrong.decrypt, lambda: sy.check(wrong):
        with withheld(parties):
            ask()
        with parties.answering() as asked, pytest.raises(sy.RangeError, match="overflow"):
            ask()
        assert asked[0][1].release.warnings == [FEW_ROWS]
    assert asked[0][1].release.shapes == [(0,)]


def test_the_alarm_goes_to_the_recipient_of_a_release_alone(parties, clinics):
    inbox = parties.root / "other" / "inbox"
    before = [*inbox.glob("*")]
    with parties.answering("north"), parties.logging("other", "came of an overflow"):
        pointer = overflowed(clinics).reveal_to(clinics["other"])
    assert [*inbox.glob("*")] == before
    with parties.answering() as asked, pytest.raises(sy.WorkerError, match="has no value"):
        pointer.get()
    assert any("overflow" in " ".join(each.release.warnings) for _, each in asked)


def test_an_owner_gets_its_own_result_unasked(parties, clinics):
    pointer = shared(clinics, hosted(clinics)).sum().reveal_to(clinics["north"])
    assert parties.releases("north")[-1]["event"] == "released to its owner"
    with withheld(parties):
        pointer.get()


def test_one_denial_withdraws_the_request_from_the_other_owner(parties, clinics):
    both = shared(clinics, hosted(clinics)) + shared(clinics, hosted(clinics, "south"))
    with withheld(parties):
        both.get()
    assert not parties.ledger("south").waiting()  # By the time that the script hears of it.
    assert parties.releases("south")[-1]["event"] == "withdrawn"


@pytest.fixture
def approved_for_good(parties):
    """Runs something while north approves its plan, until the test ends."""

    def approve(work):
        with parties.answering("north", always=True):
            work()

    yield approve
    for plan in parties.ledger("north").plans():
        parties.ledger("north").revoke(plan)


@pytest.mark.parametrize("way", ["a plan", "a reveal to the owner", "a save"])
def test_a_plan_for_one_row_does_not_serve_another(parties, clinics, approved_for_good, way):
    x, plan = hosted(clinics), sy.func2plan([(2,)])(lambda row: row * 2).send(clinics["north"])

    def through_a_save(row):
        sy.save(shared(clinics, x)[row], "row")
        return sy.load("row", workers=clinics.holders)

    result = {
        "a plan": lambda row: plan(x[row]),
        "a reveal to the owner": lambda row: shared(clinics, x)[row].reveal_to("north"),
        "a save": through_a_save,
    }[way]
    approved_for_good(lambda: result(1).get())
    result(1).get()
    with withheld(parties):
        result(2).get()


def test_a_plan_for_a_comparison_does_not_serve_a_narrower_one(
    parties, clinics, approved_for_good, monkeypatch
):
    """That would tell a low bit of the data."""
    x = shared(clinics, hosted(clinics))
    approved_for_good(lambda: (x > 0).get())
    (x > 0).get()
    monkeypatch.setattr(TreeCompare, "for_span", lambda relation, *_: NarrowCompare(relation, 1))
    with withheld(parties):
        (x > 0).get()


def test_an_approved_plan_does_not_tell_of_faults_beside_it(parties, clinics, approved_for_good):
    x = hosted(clinics)

    def results():
        return x.mean().get(), shared(clinics, x).mean().decrypt()

    approved_for_good(results)
    shared(clinics, torch.zeros(1).send(clinics["north"])[(x[2, 1:] > 31).long()])
    assert results() == (NORTH.mean(), NORTH.mean())
    torch._assert_async(x[0, 0])
    with withheld(parties):
        results()


def test_a_fault_outlasts_a_save_and_spares_earlier_ones(parties, clinics):
    sy.save(shared(clinics, hosted(clinics)), "sound")
    sy.save(shared(clinics, hosted(clinics) * 1e15), "faulty")
    with sy.connect(parties.cluster_file()) as later, parties.answering():
        assert torch.equal(sy.load("sound", workers=later.holders).decrypt(), NORTH)
        with pytest.raises(sy.WorkerError, match="failed on private data"):
            sy.load("faulty", workers=later.holders).decrypt()


def test_a_singular_matrix_is_an_error_and_no_wrong_inverse(parties, clinics):
    x = hosted(clinics)
    with parties.answering():
        with pytest.raises(sy.WorkerError, match="failed on private data"):
            torch.linalg.inv(x[:2] * 0).get()
        torch.testing.assert_close(torch.linalg.inv(x[:2]).get(), NORTH[:2].inverse())


def test_a_sparse_tensor_is_shown_with_all_its_values(parties, clinics):
    north, buffer = clinics["north"], torch.zeros(4, 2).send(clinics["north"])
    places = torch.zeros(1, 2, dtype=torch.int64).send(north)
    rows = [torch.sparse_coo_tensor(places, row, (1,), check_invariants=False) for row in buffer]
    buffer.copy_(hosted(clinics))
    with parties.answering() as asked:
        assert torch.equal(torch.stack([row.get()._values() for row in rows]), NORTH)
    assert [request.release.shapes for _, request in asked] == [[(2,)]] * 4


def test_a_private_index_is_used_where_it_is(parties, clinics):
    x = hosted(clinics).clone()
    x[x[:, 0].argmin()] += 1
    best = x[x[:, 1].argmax()]
    expected = NORTH.clone()
    expected[expected[:, 0].argmin()] += 1
    with parties.answering() as asked:
        assert torch.equal(best.get(), expected[expected[:, 1].argmax()])
    assert len(asked) == 1
