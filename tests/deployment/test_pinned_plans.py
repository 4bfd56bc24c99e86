"""What a request's plan pins, its id and its purpose."""

import pytest
import torch
from clinics import NORTH, clinics, hosted, parties, served_model, shared

import hushtorch as sy

__all__ = ["clinics", "parties"]
EQUAL, ONE_HOT = torch.full((4,), 0.25), torch.tensor([0.0, 0.0, 0.25, 0.0])


def requests(parties, work):
    """What each owner is asked."""
    with parties.answering() as asked:
        result = work()
        result.decrypt() if isinstance(result, sy.SharedTensor) else result.get()
    return dict(asked)


def release(parties, work):
    return requests(parties, work)["north"].release


def written_beside(x, w):
    """The public weights are in a storage that an op on private data then writes to."""
    both = torch.cat([w, torch.zeros(1)]).send(x.location)
    both[4:].add_(x[0, :1])
    return both[:4] @ x


ON_POINTERS = {
    "weights": (lambda x, w: w.send(x.location) @ x, EQUAL, ONE_HOT),
    "weights beside a write": (written_beside, EQUAL, ONE_HOT),
    "indices": (lambda x, i: x[i].mean(0), torch.arange(4), torch.tensor([2, 2, 2, 2])),
    "threshold": (lambda x, t: (x > t).sum(0), 5.0, 5.5),
    "seed": (lambda x, s: (torch.manual_seed(s), torch.dropout(x, 0.5, True).sum(0))[1], 1, 2),
}
ON_SHARES = {
    "weights": (lambda x, w: w @ x, EQUAL, ONE_HOT),
    "mask": (lambda x, w: (x * w[:, None]).sum(0), EQUAL, ONE_HOT),
    "threshold": (lambda x, t: (x > t).sum(0), 5.0, 5.5),
    "thresholds": (lambda x, t: (x > t).sum(0), torch.tensor([5.0, 1]), torch.tensor([5.0, 2])),
    "terms": (lambda x, t: (x + t[:, None]).relu().sum(0), EQUAL + ONE_HOT, EQUAL - ONE_HOT),
    "clamp": (lambda x, t: x.clamp(max=t).sum(0), 5.0, 5.5),
}


@pytest.mark.parametrize(
    ("is_shared", "name"), [*((False, n) for n in ON_POINTERS), *((True, n) for n in ON_SHARES)]
)
def test_a_plan_pins_each_public_operand(parties, clinics, is_shared, name):
    work, usual, other = (ON_SHARES if is_shared else ON_POINTERS)[name]

    def plan(operand):
        x = shared(clinics, hosted(clinics)) if is_shared else hosted(clinics)
        return release(parties, lambda: work(x, operand)).pinned_plan

    first, again, changed = plan(usual), plan(usual), plan(other)
    assert first and changed
    assert first == again != changed


def test_a_plan_pins_the_other_owners_and_their_ops(parties, clinics):
    def plan(others):
        own = shared(clinics, hosted(clinics))
        return release(parties, lambda: torch.cat([own, others()]).mean(0))

    usual = plan(lambda: shared(clinics, hosted(clinics, "south")))
    scaled = plan(lambda: shared(clinics, hosted(clinics, "south") * 0))
    made_up = plan(lambda: shared(clinics, torch.zeros(4, 2)))
    assert usual.plan_digest == scaled.plan_digest == made_up.plan_digest
    assert len({usual.open_plan, scaled.open_plan, made_up.open_plan}) == 3
    assert usual.pinned_plan and not made_up.pinned_plan


def test_only_an_open_plan_leaves_secret_inputs_free(parties, clinics):
    def plan(weights, term):
        x = shared(clinics, hosted(clinics))
        return release(parties, lambda: shared(clinics, weights) @ x + torch.tensor([term, 0]))

    first, other_secret, other_term = plan(EQUAL, 1.0), plan(ONE_HOT, 1.0), plan(EQUAL, 1.5)
    assert first.has_secret_inputs and first.pinned_plan is None and first.is_of_samples
    assert first.open_plan == other_secret.open_plan != other_term.open_plan


def test_a_secret_input_stays_one_when_it_is_revealed_to_the_owner(parties, clinics):
    weights = shared(clinics, EQUAL).reveal_to(clinics["north"])
    assert release(parties, lambda: weights @ hosted(clinics)).pinned_plan is None


def test_hosted_weights_are_not_samples(parties, clinics):
    model = sy.borrow(served_model(), clinics["north"], "model")
    model = model.fix_precision().share(*clinics.holders, crypto_provider=clinics.dealer).get()
    with torch.no_grad():
        first, second = (release(parties, lambda x=x: model(shared(clinics, x))) for x in NORTH[:2])
    assert not first.is_of_samples and not first.warnings
    assert first.open_plan and first.open_plan == second.open_plan


def test_a_plan_holds_across_sessions_until_the_file_changes(parties):
    def plan():
        with sy.connect(parties.cluster_file()) as cluster:
            return release(parties, lambda: hosted(cluster, name="unshared").mean(0)).pinned_plan

    first, again, path = plan(), plan(), parties.root / "unshared.csv"
    path.write_text(path.read_text().replace("7.25", "8.25"))
    assert first == again != plan()


def test_a_request_has_one_id_and_its_purpose_at_every_owner(parties, clinics):
    def mean():
        both = torch.cat([shared(clinics, hosted(clinics, each)) for each in ("north", "south")])
        sy.request(result := both.mean(0), purpose="the annual\n audit\x1b")
        return result

    first, second = requests(parties, mean), requests(parties, mean)
    assert first["north"].id == first["south"].id != second["north"].id
    assert {each.release.purpose for each in first.values()} == {"the annual audit "}


def test_a_pointer_is_requested_with_a_purpose_and_asked_for_once(parties, clinics):
    mean = hosted(clinics).mean(0)
    with parties.answering() as asked:
        sy.request(mean, purpose="a check")
    assert [request.release.purpose for _, request in asked] == ["a check"]
    assert torch.allclose(mean.get(), NORTH.mean(0))
    with pytest.raises(sy.UsageError, match="limit of 200"):
        sy.request(hosted(clinics), purpose="x" * 201)
