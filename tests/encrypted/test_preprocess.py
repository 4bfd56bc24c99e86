import collections
import contextvars
import copy
import functools
import os
import queue
import signal
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_matches, plain, reals, sharer, slow_but
from torch import nn
from torch.nn import functional

import hushtorch as sy


@pytest.fixture(params=["tree", "fss"])
def share(request, workers):
    ann, ben, dee = workers
    return lambda target: target.share(ann, ben, crypto_provider=dee, protocol=request.param)


def dealt_during(work):
    with sy.traffic() as sent:
        work()
    return sent.dealer_bytes


def test_what_is_dealt_is_used_once_and_then_dealing_is_live(share, ann, ben):
    values = reals(5000)
    x, y = share(values), share(values)

    def step():
        return (x * y - 1).relu()

    def checked_step():
        assert_matches(step(), (values * values - 1).relu())

    live, objects = dealt_during(step), [ann.object_count(), ben.object_count()]
    with sy.traffic() as offline:
        sy.preprocess(step, times=2)
    assert (offline.rounds, offline.bytes) == (0, 0)
    assert offline.dealer_bytes == pytest.approx(2 * live, rel=0.01)
    assert [dealt_during(checked_step) > 0 for _ in range(3)] == [False, False, True]
    assert [ann.object_count(), ben.object_count()] == objects


class Training:
    def __init__(self, hide, make_optimizer):
        torch.manual_seed(1)
        layers = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3)
        self.model = hide(nn.Sequential(*layers).double())
        self.x, self.y = hide(reals(16, 6)), hide(torch.randint(3, (16,)))
        self.optimizer = make_optimizer(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.3)
        self.total = hide(torch.zeros((), dtype=torch.float64))

    def step(self):
        self.optimizer.zero_grad()
        loss = functional.cross_entropy(self.model.train()(self.x), self.y)
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        self.total += loss.detach()

    def state(self):
        grads = [parameter.grad for parameter in self.model.parameters()]
        state = [self.model.state_dict(), grads, self.optimizer.state_dict(), self.total]
        state += [self.scheduler.state_dict(), self.model.training, torch.get_rng_state()]
        return torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: plain(x).clone(), state)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


@pytest.mark.parametrize("make_optimizer", slow_but([sgd, torch.optim.Adam], sgd))
@pytest.mark.parametrize("steps_before", [0, 1])
def test_it_changes_nothing_and_covers_steps_that_differ(share, make_optimizer, steps_before):
    training = Training(share, make_optimizer)
    for _ in range(steps_before):
        training.step()
    training.model.eval()
    before = training.state()
    sy.preprocess(training.step, times=2)
    torch.testing.assert_close(training.state(), before, rtol=0, atol=0)
    assert [dealt_during(training.step) for _ in range(2)] == [0, 0]


def test_training_on_what_was_dealt_ahead_matches_float64(share):
    ours = Training(share, sgd)
    sy.preprocess(ours.step, times=2)
    for _ in range(3):
        ours.step()
    oracle = Training(lambda x: x, sgd)
    for _ in range(3):
        oracle.step()
    for got, expected in zip(ours.model.parameters(), oracle.model.parameters(), strict=True):
        assert_matches(got, expected, units=50)


@pytest.mark.parametrize("protocol", slow_but(["tree", "fss"], "tree"))
def test_the_online_phase_outlives_the_dealer(protocol):
    model, values = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)), torch.randn(9, 4)
    expected = model(values).argmax(1)
    with sy.local_cluster("a", "b", "dealer") as (a, b, dealer):
        model, x = (
            t.share(a, b, crypto_provider=dealer, protocol=protocol) for t in (model, values)
        )
        sy.preprocess(lambda: model(x).argmax(1))
        os.kill(dealer.pid, signal.SIGKILL)
        assert torch.equal(model(x).argmax(1).get(), expected)
        with pytest.raises(sy.WorkerError, match="'dealer' is gone"):
            model(x).get()


def test_trained_weights_can_be_revealed_after_the_dealer_has_gone():
    plain_model, x = nn.Linear(3, 2), torch.randn(4, 3)
    with sy.local_cluster("a", "b", "dealer") as (a, b, dealer):
        model, rows = (
            sy.share(t, a, b, crypto_provider=dealer) for t in (copy.deepcopy(plain_model), x)
        )

        def step(model=model, rows=rows):
            model(rows).sum().backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()

        sy.preprocess(step)
        os.kill(dealer.pid, signal.SIGKILL)
        step()
        step(plain_model, x)
        torch.testing.assert_close(model.decrypt().weight, plain_model.weight, atol=1e-5, rtol=0)


def test_three_holders_with_the_script_as_dealer(cluster):
    x = torch.arange(-5, 5).share(*cluster[:3])
    sy.preprocess(lambda: (x * x - 9).relu())
    assert dealt_during(lambda: assert_matches((x * x - 9).relu(), (plain(x) ** 2 - 9).relu())) == 0


def test_other_work_may_come_between(share):
    x, other = share(reals(7)), reals(8)
    sy.preprocess(lambda: x.relu().square())
    assert_matches(share(other).relu(), other.relu())
    assert dealt_during(lambda: x.relu().square()) == 0


def test_a_trace_reveals_nothing_and_frees_nothing():
    x, seen = sharer(2)(torch.tensor([3.0])), []
    with sy.traffic() as sent:
        sy.preprocess(lambda: seen.append(x.get().float_precision().item()))
    assert (seen, sent.coordinator_bytes, plain(x).item()) == ([0], 0, 3)


def test_hand_written_updates_and_pending_work_survive():
    share, values = sharer(2), reals(2, 2)
    w, total = share(values.clone().requires_grad_()), share(torch.zeros(()))
    loss, winner = (w * w).sum(), w.argmax()

    def step():
        nonlocal total
        total += (w * winner).sum()
        with torch.no_grad():
            w.mul_(2)[0].zero_()
        w.data = (w.data + 1).t()

    sy.preprocess(step)
    loss.backward()
    assert_matches(w, values)
    assert_matches(w.grad, 2 * values)
    assert (plain(winner), plain(total), total.requires_grad) == (values.argmax(), 0, False)


def test_a_plain_module_that_the_step_trains_is_restored():
    x, head = sharer(2)(reals(2)), nn.Linear(2, 1).double()
    head(torch.ones(2).double()).backward()
    before = copy.deepcopy([head.bias.data, head.bias.grad])

    def step():
        head(x.relu().decrypt()).backward()
        head.bias.data -= head.bias.grad

    sy.preprocess(step, times=2)
    torch.testing.assert_close([head.bias.data, head.bias.grad], before, rtol=0, atol=0)


class Slotted:
    __slots__ = ("training",)

    def __init__(self, training):
        self.training = training

    def __call__(self):
        self.training.step()


def through_a_module(training):
    program = types.ModuleType("program")
    program.settings = types.ModuleType("settings")
    program.settings.training = training
    exec("def step(): [settings.training.step() for _ in [0]]", vars(program))
    return program.step


@pytest.mark.parametrize(
    "route",
    [
        lambda training: torch.enable_grad()(functools.partial(Training.step, training)),
        lambda training: lambda jobs={"a": collections.deque([training])}: jobs["a"][0].step(),
        lambda training: (training.step() for _ in range(1)).__next__,
        lambda training: (lambda ref: lambda: ref().step())(weakref.ref(training)),
        Slotted,
        through_a_module,
    ],
    ids=["partial", "default", "generator", "weakref", "slots", "module"],
)
def test_what_the_step_refers_to_is_restored(route):
    training = Training(sharer(2), sgd)
    training.step()
    before = training.state()
    sy.preprocess(route(training))
    torch.testing.assert_close(training.state(), before, rtol=0, atol=0)


def test_weights_that_the_step_reaches_unseen_are_restored_and_a_scheduler_warns():
    def weights_and_momentum():
        state = [training.model.state_dict(), training.optimizer.state_dict(), training.total]
        return torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: plain(x).clone(), state)

    training, hidden = Training(sharer(2), sgd), contextvars.ContextVar("hidden")
    hidden.set(training)
    training.step()
    before = weights_and_momentum()
    with pytest.warns(UserWarning, match="cannot find this optimizer's scheduler"):
        sy.preprocess(lambda: hidden.get().step())
    torch.testing.assert_close(weights_and_momentum(), before, rtol=0, atol=0)


def test_another_threads_plain_training_is_left_alone():
    x, other, jobs = sharer(2)(reals(2)), nn.Linear(2, 1), queue.SimpleQueue()
    jobs.put(other)
    with ThreadPoolExecutor(1) as pool:
        sy.preprocess(lambda: (x * x, pool.submit(lambda: nn.init.ones_(jobs.get().bias)).result()))
    assert other.bias.item() == 1


def test_another_thread_cannot_reveal_during_a_trace():
    x = sharer(2)(reals(2))
    with ThreadPoolExecutor(1) as pool, pytest.raises(sy.UsageError, match="another thread"):
        sy.preprocess(lambda: pool.submit(x.decrypt).result())


def test_a_tensor_that_escapes_from_the_trace_says_so(share):
    x, escaped = share(reals(2)), []
    sy.preprocess(lambda: escaped.append(x + x))
    with pytest.raises(sy.WorkerError, match="traced"):
        escaped[0].get()


def test_clearing_one_holder_drops_what_was_dealt_to_all(share, ann, ben):
    x = share(reals(3))
    sy.preprocess(x.relu, times=5)
    del x
    assert ann.object_count() == ben.object_count() == 5
    ann.clear_objects()
    assert ben.object_count() == 0
    assert plain(share(torch.tensor([-1.0, 0, 1])).relu()).tolist() == [0, 0, 1]


@pytest.mark.slow
def test_what_cannot_be_undone_is_refused_and_loses_nothing(share, ann):
    model, pointer = share(nn.Linear(2, 2)), torch.ones(2).send(ann)
    weights = copy.deepcopy(model).decrypt().weight

    def then(action):
        return lambda: (model.weight.data.mul_(0.3), action())

    for action in model.get, pointer.zero_, pointer.get, ann.clear_objects, lambda: share(pointer):
        with pytest.raises(sy.UsageError, match="could not undo"):
            sy.preprocess(then(action))
    with pytest.raises(ZeroDivisionError):
        sy.preprocess(then(lambda: 1 / 0))
    assert torch.equal(plain(model.weight), weights)
    assert pointer.get().tolist() == [1, 1]
    assert dealt_during(lambda: model.weight * 0.3) > 0


def test_bad_input():
    x = sharer(2)(reals(3))
    with pytest.raises(sy.UsageError, match="must be a function"):
        sy.preprocess(x.relu())
    for times in -1, 1.5, True:
        with pytest.raises(sy.UsageError, match="whole number"):
            sy.preprocess(x.relu, times)
    with pytest.raises(sy.UsageError, match="past the limit"):
        sy.preprocess(x.relu, times=10**9)
    assert dealt_during(x.relu) > 0


def test_a_step_may_refer_to_a_lazy_layer_that_has_no_values_yet(share):
    x, unused = share(torch.ones(3)), nn.LazyLinear(2)
    sy.preprocess(lambda: (x.relu(), unused))
    with sy.traffic() as sent:
        x.relu()
    assert sent.dealer_bytes == 0 and unused.has_uninitialized_params()
