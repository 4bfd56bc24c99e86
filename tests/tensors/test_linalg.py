"""`torch.linalg` on fixed-point and shared tensors, against float64 torch."""

import pytest
import torch
from support import UNIT, counting_reveals, plain, reals, sharer, slow_but
from torch import linalg
from torch.testing import assert_close

import hushtorch as sy

slow = pytest.mark.slow


def rounded(x):
    return (x / UNIT).round() * UNIT


def orthonormal(height, width):
    return linalg.qr(torch.randn(height, width, dtype=torch.float64)).Q


def with_spectrum(values):
    basis = orthonormal(len(values), len(values))
    a = rounded(basis * values @ basis.T)
    return a.tril() + a.tril(-1).T


def falling(size, condition, top=1e6):
    return top * condition ** -torch.linspace(0, 1, size, dtype=torch.float64)


def conditioned(height, width, condition, top=1e6):
    values = falling(width, condition, top)
    return rounded(orthonormal(height, width) * values @ orthonormal(width, width))


def definite(size):
    return with_spectrum(falling(size, 10, top=10))


def people(count=200):
    """An intercept, incomes, ages, a sex and debts, in raw units."""
    z = reals(count, 4)
    columns = [z[:, 0] * 0 + 1, 5e4 + 3e4 * z[:, 0], 45 + 9 * z[:, 1] + 5 * z[:, 0], z[:, 2] > 0]
    return rounded(torch.stack([*columns, 2e4 * z[:, 3] + 1e4 * z[:, 0]], 1))


def results(function, *inputs):
    found = function(*inputs)
    return [found] if isinstance(found, torch.Tensor) else list(found)


def compare(function, hide, *inputs, rtol=1e-6, atol=2 * UNIT):
    got = results(function, *map(hide, inputs))
    for ours, exact in zip(got, results(function, *inputs), strict=True):
        assert_close(
            plain(ours) if ours.numel() else exact.new_empty(ours.shape),
            exact,
            rtol=rtol,
            atol=atol,
        )


def eigh(a, triangle="L"):
    """An eigenvector's sign is arbitrary."""
    values, vectors = linalg.eigh(a, triangle)
    return values, vectors * vectors[..., :1, :]


def svd(a, full_matrices=False):
    u, values, vh = linalg.svd(a, full_matrices)
    size = values.shape[-1]
    return u[..., :size] * values[..., None, :] @ vh[..., :size, :], values, u.mT @ u, vh @ vh.mT


def least_squares(a, b):
    return linalg.lstsq(a, b, driver="gels").solution


SQUARE, TALL, WIDE = (4, 4), (7, 3), (3, 5)
CASES = {
    # A function, and its operands' shapes. None is for a positive definite matrix.
    "solve": (linalg.solve, SQUARE, (4, 2)),
    "solve for vectors": (linalg.solve, (2, 3, 3), (2, 3)),
    "solve for a batch": (linalg.solve, (3, 3), (2, 1, 3, 2)),
    "solve on the right": (lambda a, b: linalg.solve(a, b, left=False), (2, 3, 3), (1, 3)),
    "inv": (torch.Tensor.inverse, (2, 3, 3)),
    "inv_ex": (lambda a: linalg.inv_ex(a, check_errors=True), (1, 1)),
    "triangular": (lambda a, b: linalg.solve_triangular(a, b, upper=True), None, (4, 2)),
    "unitriangular": (
        lambda a, b: linalg.solve_triangular(a, b, upper=False, left=False, unitriangular=True),
        SQUARE,
        (2, 4),
    ),
    "cholesky": (linalg.cholesky, None),
    "cholesky_ex": (lambda a: linalg.cholesky_ex(a.triu(), upper=True, check_errors=True), None),
    "cholesky_solve": (lambda a, b: torch.cholesky_solve(b, linalg.cholesky(a)), None, (4, 1)),
    "cholesky_inverse": (lambda a: torch.cholesky_inverse(a.triu(), upper=True), None),
    "lstsq": (linalg.lstsq, TALL, (7,)),
    "lstsq by gels": (lambda a, b: linalg.lstsq(a, b, driver="gels"), (2, 7, 3), (2, 7, 2)),
    "lstsq by gelsd": (lambda a, b: linalg.lstsq(a, b, driver="gelsd"), (2, 5), (2, 2)),
    "pinv": (linalg.pinv, TALL),
    "pinv, wide": (torch.Tensor.pinverse, WIDE),
    "qr": (linalg.qr, (3, 4, 4)),
    "qr, tall": (linalg.qr, TALL),
    "qr, wide": (linalg.qr, WIDE),
    "qr, complete": (lambda a: linalg.qr(a, "complete"), (2, 5, 2)),
    "qr, only R": (lambda a: linalg.qr(a, "r"), (3, 1)),
    "eigh": (eigh, (2, 3, 3)),
    "eigh, upper": (lambda a: eigh(a, "U"), (2, 2)),
    "eigvalsh": (linalg.eigvalsh, (1, 1)),
    "svdvals": (linalg.svdvals, (2, 2, 4)),
    "svd": (svd, (3, 3)),
    "svd, full": (lambda a: svd(a, True), (4, 2)),
    "svd of a row": (lambda a: svd(a, True), (1, 3)),
    "slogdet": (linalg.slogdet, (6, 3, 3)),
    "det": (torch.det, (2, 4, 4)),
    "logdet": (torch.logdet, None),
}
GRADIENTS = ["solve", "solve on the right", "inv", "unitriangular", "cholesky", "lstsq"]
GRADIENTS += ["pinv", "qr, tall", "qr, wide", "eigh", "svdvals", "svd", "slogdet", "det"]
OTHERS = [name for name in CASES if name not in GRADIENTS]


def case(name):
    function, *shapes = CASES[name]
    return function, [definite(4) if shape is None else reals(*shape) for shape in shapes]


@pytest.mark.parametrize(
    "name", slow_but(OTHERS, "solve for a batch", "qr", "eigh, upper", "logdet")
)
def test_results_follow_torchs_conventions(name):
    function, inputs = case(name)
    compare(function, sy.fix_precision, *inputs, atol=4 * UNIT)


@pytest.mark.parametrize("name", slow_but(["solve", "cholesky", "svdvals"], "cholesky"))
def test_shares_give_the_same_and_reveal_nothing(share, name):
    function, inputs = case(name)

    def watched(*operands):
        with counting_reveals() as reveals:
            found = function(*operands)
        assert not reveals
        return found

    compare(watched, share, *inputs, atol=8 * UNIT)


@slow
@pytest.mark.parametrize(("name", "protocol"), [("eigh, upper", (3,)), ("qr, tall", (2, "fss"))])
def test_other_protocols(name, protocol):
    function, inputs = case(name)
    compare(function, sharer(*protocol), *inputs, atol=8 * UNIT)


@slow
@pytest.mark.parametrize("name", ["solve", "pinv", "det"])
def test_inference_mode(name):
    function, inputs = case(name)
    with torch.inference_mode():
        compare(function, sy.fix_precision, *inputs, atol=4 * UNIT)


@pytest.mark.parametrize("name", slow_but(GRADIENTS, "lstsq"))
def test_results_and_gradients(name):
    function, inputs = case(name)
    found = []
    for hide in sy.fix_precision, torch.clone:
        leaves = [hide(each).requires_grad_() for each in inputs]
        outputs = [x for x in results(function, *leaves) if x.is_floating_point() and x.numel()]
        weights = [torch.arange(each.numel()).view(each.shape).cos() for each in outputs]
        sum((each * weight).sum() for each, weight in zip(outputs, weights, strict=True)).backward()
        found.append([*outputs, *(each.grad for each in leaves)])
    for ours, exact in zip(*found, strict=True):
        assert_close(plain(ours), exact, rtol=0, atol=1e-5 * max(1, exact.abs().max().item()))


@slow
def test_the_gradient_of_a_small_matrixs_inverse_is_large():
    a = rounded(definite(3) * 1e-4)
    ours, exact = sy.fix_precision(a).requires_grad_(), a.clone().requires_grad_()
    for each in ours, exact:
        linalg.inv(each).trace().backward()
    assert exact.grad.abs().max() > 1e7
    assert_close(plain(ours.grad), exact.grad, rtol=1e-6, atol=0)


@slow
def test_a_public_operand_keeps_its_digits(share):
    a, b = torch.randn(2, 2, dtype=torch.float64) * 1e-4, reals(2)
    assert_close(plain(linalg.solve(a, share(b))), linalg.solve(a, b), rtol=1e-8, atol=0)
    a, b = reals(5, 2), torch.randn(5, dtype=torch.float64) * 1e-5
    assert_close(
        plain(least_squares(sy.fix_precision(a), b)), least_squares(a, b), rtol=1e-5, atol=0
    )


@slow
@pytest.mark.parametrize("bits", [12, 32])
def test_other_precisions(bits):
    a = (definite(3) * 64).round() / 64
    for function in linalg.inv, linalg.cholesky, linalg.qr, linalg.eigvalsh, linalg.det:
        compare(
            function, lambda x: sy.fix_precision(x, precision_bits=bits), a, atol=2.0**-bits + 1e-8
        )


@pytest.mark.parametrize("function", slow_but([linalg.inv, linalg.slogdet, linalg.qr], linalg.qr))
def test_zeros_on_and_under_the_diagonal(function):
    """These need pivoting elsewhere, and LAPACK skips some of their reflections."""
    eye = torch.eye(4, dtype=torch.float64)
    blocks = torch.block_diag(reals(2, 2), reals(2, 2))
    batch = torch.stack([eye, -eye, eye.flip(0), eye.roll(1, 0), reals(4, 4).triu(), blocks])
    compare(function, sy.fix_precision, batch)
    if function is linalg.qr:
        compare(function, sy.fix_precision, batch[..., :2])


RAW = {
    "solve": (lambda a: linalg.solve(a, a[:, 0] + a[:, 2] * 1000), 1e-7, 1e-6),
    "inv": (linalg.inv, 1e-7, 1e-12),
    "cholesky": (linalg.cholesky, 1e-9, UNIT),
    "qr": (lambda a: linalg.qr(a).R, 1e-6, UNIT),
    "eigvalsh": (linalg.eigvalsh, 1e-6, 1e-5),
    "svdvals": (linalg.svdvals, 1e-6, 1e-5),
    "slogdet": (linalg.slogdet, 0, 2 * UNIT),
}


@pytest.mark.parametrize("name", slow_but(RAW, "inv", "eigvalsh"))
def test_covariances_in_raw_units(name):
    function, rtol, atol = RAW[name]
    batch = [people()[:, 1:].T.cov(), definite(4) * 1e-3, definite(4) * 1e8]
    for a in batch if name == "solve" else [torch.stack(batch)]:
        compare(function, sy.fix_precision, rounded(a), rtol=rtol, atol=atol)


@pytest.mark.filterwarnings("ignore:torch.cholesky is deprecated")
def test_the_older_name_of_cholesky():
    compare(torch.Tensor.cholesky, sy.fix_precision, definite(2))


def test_a_regression_in_raw_units(share):
    x = people()
    y = rounded(x @ torch.tensor([-3, 2e-5, 0.1, 1, -1e-6], dtype=torch.float64) + reals(200) / 10)
    compare(least_squares, share, x, y, atol=1e-10)
    compare(linalg.lstsq, sy.fix_precision, x, y * 1e7, rtol=1e-9)


@slow
def test_the_ends_of_the_stated_ranges():
    size = 10

    def within(function, *inputs, error):
        exact = function(*inputs)
        got = plain(function(*map(sy.fix_precision, inputs)))
        assert (got - exact).abs().max() < error * exact.abs().max()

    square, tall = conditioned(size, size, 1e6), conditioned(3 * size, size, 1e5)
    within(linalg.solve, square, rounded(square @ reals(size)), error=1e-7)
    within(lambda a: linalg.slogdet(a)[1], square, error=1e-7)
    within(least_squares, tall, rounded(tall @ reals(size) + reals(3 * size)), error=1e-6)
    within(lambda a: linalg.qr(a).Q, conditioned(3 * size, size, 1e9, top=1e10), error=1e-4)
    within(linalg.cholesky, with_spectrum(falling(size, 1e9, top=1e9)), error=1e-9)


@slow
def test_spectra_that_converge_slowly():
    size = 10
    steps = torch.arange(size, dtype=torch.float64)
    spectra = [
        falling(size, 1e12, 1e9),
        falling(size, 1e13, 1e9) * (-1) ** steps,
        steps % 2,
        0 * steps,
    ]
    ring = torch.eye(size, dtype=torch.float64).roll(1, 0)
    batch = torch.stack([*map(with_spectrum, spectra), ring + ring.T, torch.ones_like(ring)])
    values, vectors = map(plain, linalg.eigh(sy.fix_precision(batch)))
    assert_close(values, linalg.eigvalsh(batch), rtol=1e-6, atol=1e-5)
    assert_close(vectors.mT @ vectors, (ring @ ring.T).expand_as(batch), rtol=0, atol=1e-6)
    errors = (batch @ vectors - vectors * values[:, None]).abs().amax((1, 2))
    assert (errors < 1e-6 * (1 + values.abs().amax(1))).all()


@slow
def test_singular_matrices_have_singular_values():
    height = 5
    low = (reals(height, 2) * 4).round() @ (reals(2, 3) * 4).round()
    compare(svd, sy.fix_precision, torch.stack([low, low * 0, low * 0 + 1]), atol=2e-5)
    compare(lambda a: linalg.pinv(a, rtol=1e-5), sy.fix_precision, low)
    compare(
        lambda a, b: linalg.lstsq(a, b, 1e-5, driver="gelsd")[::2],
        sy.fix_precision,
        low,
        reals(height),
    )
    assert plain(linalg.matrix_rank(sy.fix_precision(low), rtol=1e-5)) == 2


def collinear(height, size=1.0):
    """Singular in floats, and no longer so once it is rounded."""
    return torch.randn(height, 2, dtype=torch.float64) @ torch.randn(2, 3).double() * size


def gram(x):
    return x.T @ x


FAILURES = {
    "singular": (linalg.inv, lambda: collinear(3), "singular"),
    "singular and small": (linalg.slogdet, lambda: collinear(3, 1e-3), "singular"),
    "zero": (linalg.slogdet, lambda: torch.zeros(2, 2), "singular"),
    "ill-conditioned": (linalg.inv, lambda: conditioned(3, 3, 1e9), "ill-conditioned"),
    "collinear": (lambda a: linalg.lstsq(a, a[:, 0])[::2], lambda: collinear(50, 0.01), "singular"),
    "collinear in QR": (linalg.qr, lambda: collinear(9), "singular"),
    "indefinite": (linalg.cholesky_ex, lambda: torch.tensor([[1.0, 2], [2, 1]]), "not positive"),
    "far from definite": (linalg.cholesky, lambda: 1 - torch.eye(4) * 0.99, "not positive"),
    "negative": (linalg.cholesky, lambda: -definite(2), "not positive"),
    "semi-definite": (linalg.cholesky, lambda: gram(collinear(9, 0.1)), "not positive"),
    "a tiny inverse": (linalg.inv, lambda: definite(2) * 1e11, "too small"),
    "a huge solution": (lambda a: linalg.solve(a, a[0] * 1e8), lambda: definite(2), "too large"),
    "a tiny determinant": (linalg.det, lambda: definite(4) * 1e-3, "Use slogdet"),
    "a huge determinant": (linalg.det, lambda: definite(4) * 1e3, "Use slogdet"),
}


@pytest.mark.parametrize("name", slow_but(FAILURES, "indefinite"))
def test_outside_the_range_the_reveal_raises(cluster, name):
    function, make, problem = FAILURES[name]
    a = make()
    with pytest.raises(sy.RangeError, match=problem):
        function(sy.fix_precision(a))
    hidden = sy.share(a, *cluster[:2], crypto_provider=cluster[-1])
    for result in results(function, hidden):
        with pytest.raises(sy.RangeError, match=problem):
            result.decrypt()


@slow
def test_real_workers_raise_no_false_alarm(cluster):
    def hide(x):
        return sy.share(x, *cluster[:2], crypto_provider=cluster[-1])

    a = rounded(people()[:, 1:4].T.cov())
    for name in "inv", "cholesky", "qr", "eigvalsh", "slogdet":
        function, rtol, atol = RAW[name]
        compare(function, hide, a, rtol=rtol, atol=3 * atol)


@pytest.mark.parametrize(
    ("error", "message", "function"),
    [
        (RuntimeError, "square", lambda x: linalg.inv(x[:2])),
        (RuntimeError, "Incompatible shapes", lambda x: linalg.solve(x, x[:2])),
        (RuntimeError, "UPLO", lambda x: linalg.eigh(x, "X")),
        (sy.UnsupportedError, "too large", lambda x: linalg.qr(x.repeat(50, 50))),
        (sy.UnsupportedError, "empty", lambda x: linalg.inv(x[:0, :0])),
        (sy.UnsupportedError, "needs a tolerance", linalg.matrix_rank),
    ],
)
def test_mistakes_raise_at_once(share, error, message, function):
    with pytest.raises(error, match=message):
        function(share(reals(3, 3)))
