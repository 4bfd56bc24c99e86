"""FedBN, FedPer and Ditto, against plain float64 loops written from their papers."""

import copy
import functools
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import hushtorch as sy
from hushtorch import federated as fl

LR, EPOCHS, ROUNDS = 0.1, 2, 3
BOTH = pytest.mark.parametrize("batched", [True, False], ids=["batched", "loop"])


def samples(size, shift):
    x = torch.randn(size, 3, generator=torch.Generator().manual_seed(size), dtype=torch.float64)
    return x * (1 + shift) + 3 * shift, (x[:, 0] > 0).long()


TRAIN = {
    name: samples(size, at) for at, (name, size) in enumerate({"a": 8, "b": 6, "c": 7}.items())
}
TEST = {name: samples(11 + at, at) for at, name in enumerate(TRAIN)}


def network(seed=0):
    torch.manual_seed(seed)
    layers = {"body": nn.Linear(3, 4), "bn": nn.BatchNorm1d(4), "act": nn.Tanh()}
    return nn.Sequential(OrderedDict(layers | {"head": nn.Linear(4, 2)})).double()


def simulate(algorithm=None, model=None, clients=None, **options):
    usual = {"rounds": ROUNDS, "epochs": EPOCHS, "batch_size": None, "lr": LR}
    clients = clients or fl.Clients(TRAIN, TEST)
    return fl.simulate(model or network(), clients, algorithm, **usual | options)


def train(model, client, pull=0, anchor=None, optimizer=torch.optim.SGD, epochs=EPOCHS):
    """`anchor` has the parameters that are pulled."""
    x, y = TRAIN[client]
    stepper = optimizer(model.parameters(), lr=LR)
    for _ in range(epochs):
        own = dict(model.named_parameters())
        distance = sum((own[name] - each).square().sum() for name, each in (anchor or {}).items())
        stepper.zero_grad()
        (functional.cross_entropy(model(x), y) + pull / 2 * distance).backward()
        stepper.step()


def shared_of(model, local):
    parameters = model.named_parameters()
    return {k: v.detach().clone() for k, v in parameters if not k.startswith(local)}


def average(models, local):
    """Sets every model's shared tensors to the mean, weighted by samples."""
    states, total = {c: m.state_dict() for c, m in models.items()}, 21
    for name in (each for each in states["a"] if not each.startswith(local)):
        mean = sum(len(TRAIN[c][1]) / total * state[name].double() for c, state in states.items())
        for state in states.values():
            state[name].copy_(mean if state[name].is_floating_point() else mean.round())


def by_hand(local, pull=0, **options):
    models = {client: network() for client in TRAIN}
    for _ in range(ROUNDS):
        for client, model in models.items():
            train(model, client, pull, shared_of(model, local), **options)
        average(models, local)
    return models


def assert_has(result, models):
    scores = {each.client: each for each in result.scores["test"].clients}
    for client, model in models.items():
        assert_close(result.model_for(client).state_dict(), model.state_dict())
        x, y = TEST[client]
        assert scores[client].loss == pytest.approx(
            functional.cross_entropy(model.eval()(x), y).item()
        )


@BOTH
@pytest.mark.parametrize(
    ("local", "prefix"),
    [(["*.bn.*"], "bn"), (["head"], "head"), ("bn.running_*", "bn.running")],
    ids=["fedbn", "fedper", "statistics"],
)
def test_local_layers_stay_with_their_client(batched, local, prefix):
    result = simulate(local=local, batched=batched)
    assert result.is_batched == batched
    assert_has(result, by_hand(prefix))
    first = network().state_dict()
    for name, value in result.model.state_dict().items():
        assert torch.equal(value, first[name]) or not name.startswith(prefix)


@BOTH
def test_a_proximal_term_and_an_optimizer_leave_local_layers_alone(batched):
    momentum = functools.partial(torch.optim.SGD, momentum=0.9)
    result = simulate(fl.FedProx(0.5), local=["head"], optimizer=momentum, batched=batched)
    assert_has(result, by_hand("head", 0.5, optimizer=momentum))


def test_local_layers_take_the_one_step_of_fedsgd():
    assert_has(simulate(fl.FedSGD(), local=["head"]), by_hand("head", epochs=1))


@pytest.mark.parametrize("name", fl.ALGORITHMS)
def test_every_algorithm_trains_local_layers_alike_in_a_batch_and_a_loop(name):
    algorithm = fl.ALGORITHMS[name](**({"f": 0} if name == "krum" else {}))
    runs = [simulate(algorithm, local=["head"], batch_size=3, batched=b) for b in (True, False)]
    assert_close(*(run.personal for run in runs))
    heads = [own["head.weight"] for own in runs[0].personal.values() if own]
    assert heads and not any(torch.equal(each, network().head.weight) for each in heads)


@BOTH
def test_ditto(batched):
    shared, personal = ({client: network() for client in TRAIN} for _ in range(2))
    for _ in range(ROUNDS):
        for client in TRAIN:
            train(personal[client], client, 0.7, shared_of(shared[client], "none"))
            train(shared[client], client)
        average(shared, "none")
    result, plain = simulate(fl.Ditto(0.7), batched=batched), simulate(batched=batched)
    assert_has(result, personal)
    assert_close(result.model.state_dict(), shared["a"].state_dict())
    for record, other in zip(result.history, plain.history, strict=True):
        assert record.loss == other.loss
        assert record.costs[0].flops == 2 * other.costs[0].flops


def test_local_layers_are_not_sent():
    (cost, *_), (whole, *_) = (simulate(local=k).history[0].costs for k in (["bn"], None))
    assert cost.bytes_written == cost.bytes_read == 8 * (16 + 10) < whole.bytes_written


def test_local_layers_go_through_a_secure_sum():
    assert_has_close = functools.partial(assert_close, atol=1e-6, rtol=0)
    result = simulate(local=["bn"], secure=fl.SecureAggregation("x", "y"))
    assert_has_close(result.model_for("b").state_dict(), by_hand("bn")["b"].state_dict())


@pytest.mark.parametrize("algorithm", [fl.Scaffold(), fl.Ditto()], ids=repr)
def test_a_resumed_run_has_each_clients_layers(tmp_path, algorithm):
    options = {"local": ["bn"], "clients_per_round": 2, "checkpoint": tmp_path / "run"}
    simulate(algorithm, **options, eval_every=0)
    resumed = simulate(algorithm, network(seed=1), **options, rounds=6, resume=True)
    whole = simulate(algorithm, **options | {"checkpoint": None}, rounds=6)
    assert_close(resumed.personal, whole.personal, rtol=0, atol=0)
    assert resumed.scores == whole.scores
    with pytest.raises(sy.UsageError, match="its local is"):
        simulate(algorithm, **options | {"local": None}, rounds=7, resume=True)


def test_a_client_that_never_trained_is_named_in_a_warning():
    with pytest.warns(sy.DataWarning, match="2 of the 3 clients in the test set have never"):
        result = simulate(local=["head"], rounds=1, clients_per_round=1, eval_sets=["test"])
    idle = next(client for client, own in result.personal.items() if not own)
    assert_close(result.model_for(idle).state_dict(), result.model.state_dict())
    with pytest.raises(sy.UsageError, match="no client 'z'"):
        result.model_for("z")


def test_a_lost_report_leaves_the_clients_layers_as_they_were():
    with pytest.warns(sy.DataWarning):
        assert not simulate(local=["head"], corrupted=1, attack="nan").personal


def test_a_tied_weight_is_local_by_any_of_its_names():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 2)).double()
    model[1].weight = model[0].weight
    own = simulate(model=model, local=["1.weight"]).model_for("a")
    assert own[0].weight is own[1].weight and not torch.equal(own[0].weight, model[0].weight)


@pytest.mark.parametrize(
    ("local", "text"),
    [
        (["*.batchnorm.*"], "matches no .* 'bn.weight'"),
        (["*"], "none is left"),
        ([3], "list names"),
    ],
)
def test_wrong_patterns_are_refused(local, text):
    with pytest.raises(sy.UsageError, match=text):
        simulate(local=local)


@pytest.mark.parametrize("options", [{"local": ["head"]}, {"algorithm": fl.Ditto()}])
def test_scores_of_layers_without_noise_are_not_called_private(options):
    options = options | {
        "model": nn.Sequential(OrderedDict(body=nn.Linear(3, 4), head=nn.Linear(4, 2))).double()
    }
    with pytest.raises(sy.PrivacyError, match=r"eval_sets=\[\]"):
        simulate(**options, privacy=fl.DifferentialPrivacy())
    assert simulate(**options, privacy=fl.DifferentialPrivacy(), eval_sets=[]).epsilon > 0


class OnlyBiasesOfA(fl.Algorithm):
    def choose(self, round):
        round.keep(torch.tensor([client != "c" for client in round.ids]))
        assert round.names == [*round.split(round.weights)] == ["body.weight", "body.bias"]

    def local_update(self, clients):
        update = torch.zeros_like(clients.weights)
        clients.split(update)["body.bias"][:] = torch.tensor([[c == "a"] for c in clients.ids])
        return update


def test_an_algorithm_sees_ids_and_names():
    result = simulate(OnlyBiasesOfA(), local=["bn", "head"], rounds=1, eval_every=0)
    expected = copy.deepcopy(network().state_dict())
    expected["body.bias"] += 8 / 14
    assert_close(result.model.state_dict(), expected)
    with pytest.raises(sy.PrivacyError, match="who was sampled"):
        simulate(OnlyBiasesOfA(), local=["bn"], privacy=fl.DifferentialPrivacy())
