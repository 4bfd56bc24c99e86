"""What is opened once, truncated lazily or sent together still gives float64's results."""

import copy

import pytest
import torch
from support import plain
from torch import nn

import hushtorch as sy


@pytest.fixture
def hide(workers):
    ann, ben, dee = workers
    return lambda target: sy.share(target, ann, ben, crypto_provider=dee)


def opened(work):
    """The elements that each holder sent to the other, and the result."""
    with sy.traffic() as sent:
        result = work()
    return sent.bytes / 16, result


def assert_close(ours, exact, atol=1e-4):
    torch.testing.assert_close(plain(ours).double(), exact.double(), atol=atol, rtol=0)


def test_served_weights_are_opened_once(hide):
    weights, rows = torch.randn(200, 200) / 10, torch.randn(2, 1, 200)
    w, first, second = hide(weights), hide(rows[0]), hide(rows[1])
    assert opened(lambda: first @ w)[0] > 40_000
    count, result = opened(lambda: second @ w.T)
    assert count < 700  # The row, the result and the check's two vectors.
    assert_close(result, rows[1] @ weights.T)


def test_weights_that_change_are_opened_again(hide):
    weights, row = torch.randn(200, 200) / 10, torch.randn(1, 200)
    w, x = hide(weights), hide(row)
    before = x @ w
    sy.synchronize()
    w[0] += 1
    count, after = opened(lambda: x @ w)
    assert count > 40_000
    assert_close(after - before, row[:, :1].expand(1, 200))


def test_a_backward_pass_opens_only_the_gradient(hide):
    x, w, grad = (torch.randn(100, 100) / 10 for _ in range(3))
    ours = hide(x).requires_grad_(), hide(w).requires_grad_()
    output, hidden_grad = ours[0] @ ours[1], hide(grad)
    count, _ = opened(lambda: output.backward(hidden_grad))
    assert count == pytest.approx(3 * 10_000, rel=0.01)  # And two results are rounded.
    assert_close(ours[0].grad, grad @ w.T)
    assert_close(ours[1].grad, x.T @ grad)


@pytest.mark.parametrize(
    "product",
    [
        lambda x: x * x,
        lambda x: x * x.T,
        lambda x: x[:3] @ x[3:].T,
        lambda x: x[:, ::2] * x[:, 1::2],
        lambda x: x[1] * x + x[2] * x[1],
        lambda x: x.unfold(1, 3, 1) * x[0, :3],
        lambda x: x[:0] @ x,
        lambda x: x[2, 2] * x[2, 2],
    ],
)
def test_views_of_one_share(hide, product):
    values = torch.randn(6, 6)
    x = hide(values)
    for _ in range(2):
        assert_close(product(x), product(values))


def test_a_slice_opens_only_itself(hide):
    x = hide(torch.rand(1000, 100) > 0.5)
    assert opened(lambda: x[10:20] * x[10:20])[0] == pytest.approx(1000, rel=0.01)


def test_cached_openings_go_with_their_shares(hide, workers):
    x = hide(torch.ones(3, 3))
    assert_close(x @ x, torch.full((3, 3), 3))
    assert [worker.object_count() for worker in workers] == [2, 2, 1]
    del x
    assert [worker.object_count() for worker in workers] == [0, 0, 0]


def test_a_dealer_that_is_cleared_loses_nothing(hide, workers):
    x = hide(torch.full((3,), 2.0))
    assert_close(x * x, torch.full((3,), 4))
    workers[2].clear_objects()
    assert_close(x * x, torch.full((3,), 4))


def test_an_operand_survives_the_failure_of_the_op_that_was_to_open_it(hide, workers):
    lost = hide(torch.ones(3))
    workers[0].clear_objects()
    kept = hide(torch.full((3,), 2.0))
    with pytest.raises(sy.WorkerError, match="no longer has its share"):
        plain(kept * lost)
    assert_close(kept * kept, torch.full((3,), 4))


@pytest.mark.parametrize("rectifies", [False, True])
@pytest.mark.parametrize(
    "options", [(2, 2), (3, 2, 1), (3, 1), ((3, 2), (2, 3), 1, (1, 2), True), (3, 2, 0, 2)]
)
@torch.no_grad()
def test_pooling_with_no_backward_pass(share, rectifies, options):
    def pooled(x):
        x = x.transpose(2, 3).relu_().contiguous() if rectifies and options[1] == 1 else x
        x = x.relu() if rectifies else x
        return *torch.ops.aten.max_pool2d_with_indices(x, *options), x

    images = torch.randint(-9, 4, (2, 3, 9, 8)).float()
    for ours, exact in zip(pooled(share(images)), pooled(images), strict=True):
        assert_close(ours, exact, atol=0)


@torch.no_grad()
def test_inference_rectifies_only_the_winners(hide):
    images = hide(torch.randn(4, 8, 16, 16))
    first = opened(lambda: torch.max_pool2d(images, 2).relu())[0]
    assert opened(lambda: torch.max_pool2d(images.relu(), 2))[0] == pytest.approx(first, rel=0.01)


def test_a_product_that_was_pooled_can_still_be_read(hide):
    convolution, images = nn.Conv2d(1, 2, 3), torch.randn(1, 1, 6, 6)
    output = hide(copy.deepcopy(convolution))(hide(images))
    assert_close(torch.max_pool2d(output, 2), torch.max_pool2d(convolution(images), 2))
    assert_close(output, convolution(images))


def test_a_gradient_is_rounded_with_its_rate_and_can_still_be_read(hide):
    model, rows = nn.Linear(100, 100, bias=False), torch.randn(2, 100)
    ours, x = hide(copy.deepcopy(model)), hide(rows)

    def step(model, rows):
        model(rows).square().sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.01).step()

    assert opened(lambda: step(ours, x))[0] < 2.2 * 10_000
    step(model, rows)
    assert_close(ours.weight, model.weight)
    assert_close(ours.weight.grad, model.weight.grad)


def test_synchronize_leaves_no_work_behind(hide):
    with torch.no_grad():
        result = hide(torch.randn(20, 20)).relu()
    sy.synchronize()
    with sy.traffic() as sent:
        plain(result)
    assert sent.rounds == sent.dealer_bytes == 0


def test_batch_norm_keeps_its_factor_until_something_changes(hide):
    model, rows = nn.BatchNorm1d(4).eval(), torch.randn(8, 4)
    ours = hide(copy.deepcopy(model))
    with torch.no_grad():
        for name in "running_var", "weight", "running_mean":
            for each in model, ours:
                getattr(each, name).add_(2)
            assert_close(ours(hide(rows)), model(rows))
        with sy.traffic() as sent:
            ours(hide(rows))
    assert sent.rounds == 3


def stepped(optimizer, parameters, steps=2):
    """The rounds of the last step."""
    stepper = optimizer(parameters)
    for _ in range(steps):
        for parameter in parameters:
            parameter.grad = parameter.detach() - 0.5
        with sy.traffic() as sent:
            stepper.step()
    return sent.rounds


@pytest.mark.parametrize("dealer", ["dee", None])
@pytest.mark.parametrize(
    ("optimizer", "protocol"),
    [
        (lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9, weight_decay=0.01), "tree"),
        (lambda p: torch.optim.Adam(p, lr=0.01), "tree"),
        (lambda p: torch.optim.RMSprop(p, lr=0.01), "fss"),
    ],
)
def test_all_of_an_optimizers_parameters_share_their_rounds(workers, dealer, optimizer, protocol):
    def hide(x):
        provider = dealer and workers[2]
        return sy.share(x, *workers[:2], crypto_provider=provider, protocol=protocol)

    exact = [1 + torch.rand(shape).double() for shape in [(3, 4), (4,), (), (70,)]]
    ours, alone = [*map(hide, exact)], [hide(exact[0])]
    assert stepped(optimizer, ours) == stepped(optimizer, alone)
    stepped(optimizer, exact)
    for each, expected in zip(ours, exact, strict=True):
        assert_close(each, expected)


def test_a_step_costs_the_same_on_virtual_workers_and_on_processes(cluster, trio):
    def rounds(*workers):
        *holders, dealer = workers
        parameters = [sy.share(torch.ones(n), *holders, crypto_provider=dealer) for n in (1, 2, 3)]
        return stepped(torch.optim.Adam, parameters)

    assert rounds(*trio) == rounds(*cluster[:3]) < 100


def test_virtual_workers_still_check_the_ops_of_a_step(share):
    parameter = share(torch.ones(2))
    parameter.grad = share(torch.ones(2))
    optimizer = torch.optim.SGD([parameter], lr=3e12, momentum=0.5)
    optimizer.step()
    with pytest.raises(sy.RangeError, match="add_: overflow"):
        optimizer.step()


def test_a_step_may_be_dealt_ahead_in_part(hide):
    parameters = [hide(torch.ones(n)) for n in (2, 3)]
    sy.preprocess(lambda: parameters[0].add(parameters[0], alpha=-0.3))
    for parameter in parameters:
        parameter.grad = parameter.detach().clone()
    torch.optim.SGD(parameters, lr=0.3).step()
    assert not parameters[0]._backend.group.network.dealt_ahead
    assert_close(torch.cat(parameters), torch.full((5,), 0.7))


def test_a_bound_follows_from_the_program_and_holds(share):
    x = share(torch.randn(50, 4))
    signs = (x > 0).float() * 2 - 1
    values = {"input": x, "signs": signs, "sum": signs.sum(1), "product": signs.T @ signs}
    bounds = {name: each._read().bound for name, each in values.items()}
    assert bounds == pytest.approx({"input": 2**42, "signs": 3, "sum": 12, "product": 450})
    assert all(plain(each).abs().max() <= bounds[name] for name, each in values.items())


def test_a_step_that_fails_midway_keeps_what_it_did(workers):
    class Faulty(torch.optim.SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.mul_(0.3)
            raise KeyError

    parameters = [sy.share(torch.ones(2), *workers[:2]) for _ in range(2)]
    with pytest.raises(KeyError):
        Faulty(parameters).step()
    assert_close(parameters[0] * parameters[1], torch.full((2,), 0.09))


def test_ctrl_c_while_a_step_is_being_sent_loses_no_weights(cluster, monkeypatch):
    parameters = [sy.share(torch.ones(2), *cluster[:2]) for _ in range(2)]
    for parameter in parameters:
        parameter.grad = parameter.detach().clone()
    network = cluster[0]._network
    run_all = network._run_all

    def interrupted(orders):
        run_all(orders)
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(network, "_run_all", interrupted)
    with pytest.raises(KeyboardInterrupt):
        torch.optim.SGD(parameters, lr=0.3).step()
    assert_close(parameters[0] * parameters[1], torch.full((2,), 0.49))
