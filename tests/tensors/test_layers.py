"""Layers and losses, forward and backward, against float64 torch."""

import pytest
import torch
from support import check, plain, reals
from torch.nn import functional


@pytest.mark.parametrize(
    "options",
    [{}, {"stride": 2, "padding": 1}, {"dilation": (2, 1), "padding": (0, 2)}, {"padding": "same"}],
    ids=str,
)
@pytest.mark.parametrize("groups", [1, 2])
def test_conv2d(hide, options, groups):
    def convolve(x, weight, bias):
        return functional.conv2d(x, weight, bias, groups=groups, **options)

    check(convolve, hide, reals(2, 4, 7, 6), reals(6, 4 // groups, 3, 3), reals(6), grad_units=1)


def test_other_convolutions(hide):
    def transposed(x, weight):
        return functional.conv_transpose2d(x, weight, stride=2, padding=1, output_padding=1)

    check(transposed, hide, reals(2, 3, 4, 4), reals(3, 2, 3, 3), grad_units=1)
    check(functional.conv1d, hide, reals(3, 9), reals(2, 3, 4), grad_units=1)
    check(functional.conv3d, hide, reals(1, 2, 3, 4, 4), reals(2, 2, 2, 2, 2), grad_units=1)


def test_a_public_image_or_a_public_weight(hide):
    image, weight = reals(2, 1, 5, 5), reals(3, 1, 3, 3)
    check(lambda weight: functional.conv2d(image, weight), hide, weight, grad_units=1)
    check(lambda image: functional.conv2d(image, weight), hide, image, grad_units=1)


WINDOWS = [
    {"kernel_size": 2},
    {"kernel_size": 3, "stride": 2, "padding": 1},
    {"kernel_size": (3, 2), "stride": (1, 3), "ceil_mode": True},
    {"kernel_size": 2, "stride": 2, "padding": 1, "ceil_mode": True},
    {"kernel_size": 1},
]


@pytest.mark.parametrize("options", [*WINDOWS, {"kernel_size": 2, "dilation": 2}], ids=str)
@pytest.mark.parametrize("shape", [(2, 3, 7, 6), (2, 5, 7)])
def test_max_pool2d_with_ties(hide, options, shape):
    def pool(x):
        return functional.max_pool2d(x, return_indices=True, **options)

    check(pool, hide, torch.randint(-4, 0, shape).double(), units=0, grad_units=0)


def test_backward_without_the_forward_passs_notes(hide):
    def network(x):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: -t, lambda t: -t):
            pooled = functional.max_pool2d(x, 2).relu().flatten(1)
            return functional.cross_entropy(pooled, torch.tensor([0, 3]))

    check(network, hide, reals(2, 1, 4, 4), units=3, grad_units=3)


@pytest.mark.parametrize("options", WINDOWS, ids=str)
@pytest.mark.parametrize("divisor", [{}, {"count_include_pad": False}, {"divisor_override": 3}])
def test_avg_pool2d(hide, options, divisor):
    def pool(x):
        return functional.avg_pool2d(x, **options, **divisor)

    # A divisor that varies is encoded to half a unit, and multiplies a sum of up to 9 values.
    check(pool, hide, reals(2, 3, 7, 6).clamp(-1, 1), units=6, grad_units=6)


@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])
@pytest.mark.parametrize(("shape", "dim"), [((5, 10), 1), ((3, 4, 2), -2), ((1,), 0), ((2, 8), -1)])
def test_softmax(hide, function, shape, dim):
    check(lambda x: function(x, dim), hide, reals(*shape, spread=3), units=2, grad_units=8)


@pytest.mark.parametrize("spread", [0, 1, 400])
def test_softmax_of_many_classes_and_huge_logits(hide, spread):
    check(lambda x: (x.softmax(1), x.log_softmax(1)), hide, reals(3, 1000, spread=spread), units=2)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ignore_index": 2},
        {"weight": torch.tensor([1, 0.5, 2, 0, 1], dtype=torch.float64)},
        {"label_smoothing": 0.125},
    ],
    ids=str,
)
def test_cross_entropy_of_class_indices(hide, reduction, options):
    def loss(x, target):
        return functional.cross_entropy(x, target, reduction=reduction, **options)

    target = torch.tensor([0, 4, 2, 1, 3, options.get("ignore_index", -100)])
    check(loss, hide, reals(6, 5, spread=2), target, units=12, grad_units=6)
    check(lambda x: loss(x, target), hide, reals(6, 5, spread=2), units=12, grad_units=6)


def test_cross_entropy_of_other_shapes(hide):
    loss = functional.cross_entropy
    check(loss, hide, reals(4), torch.tensor(2), units=2, grad_units=3)
    check(loss, hide, reals(2, 4, 3, 3), torch.randint(4, (2, 3, 3)), units=2, grad_units=2)
    check(loss, hide, reals(2, 4, 3), torch.randint(4, (2, 3)), units=2, grad_units=2)


def test_cross_entropy_of_one_hot_targets(hide):
    x, target = reals(6, 5), torch.randint(5, (6,))
    one_hot = functional.one_hot(target, 5)
    check(functional.cross_entropy, hide, x, one_hot.double(), units=3, grad_units=4)
    check(torch.Tensor.cross_entropy, hide, x, one_hot, units=3, grad_units=3)
    assert x.cross_entropy(one_hot) == pytest.approx(functional.cross_entropy(x, target))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_mse(hide, reduction):
    def loss(x, target):
        return functional.mse_loss(x, target, reduction=reduction)

    check(loss, hide, reals(3, 4), reals(3, 4), units=12, grad_units=2)


def test_dropout_uses_one_mask_forward_and_backward(hide):
    x = hide(torch.ones(1000)).requires_grad_()
    dropped = functional.dropout(x, 0.5)
    dropped.sum().backward()
    assert set(plain(dropped).tolist()) == {0, 2}
    assert torch.equal(plain(x.grad), plain(dropped))
