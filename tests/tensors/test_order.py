"""Sorts, secret indices, counts and quantiles against float64 torch, both short and long."""

import functools

import pytest
import torch
from support import UNIT, assert_matches, check, plain, reals, sharer, slow_but

import hushtorch as sy
from hushtorch.tensors.values.scheduling import shared_rounds

LONG = 400
"""From here on, a sort shuffles, and a secret index is sorted."""
LIMIT = 2**62 - 2**58
SIZES = pytest.mark.parametrize("size", slow_but([7, LONG], 7))
REDUCTIONS = ["sum", "mean", "amax", "amin", "prod"]
INTERPOLATIONS = ["linear", "lower", "higher", "midpoint", "nearest"]


@pytest.fixture(params=slow_but([0, 2], 2), ids=["fixed", "shared"])
def hide(request):
    return sharer(request.param) if request.param else sy.fix_precision


def tied(*shape):
    return reals(*shape, spread=3).round()


def megabytes(work):
    with sy.traffic() as sent:
        result = work()
        sy.synchronize()
    return result, (sent.bytes + sent.dealer_bytes + sent.coordinator_bytes) / 1e6


@pytest.mark.parametrize("descending", slow_but([False, True], True))
def test_a_long_sort_is_stable_along_any_dimension(hide, descending):
    sort = functools.partial(torch.sort, dim=1, descending=descending, stable=True)
    check(sort, hide, tied(2, 300, 2), units=0, grad_units=0)


def test_a_long_sort_takes_the_largest_integers_and_booleans(hide):
    x = torch.tensor([LIMIT, -LIMIT, 0, LIMIT - 1, -1])[torch.randint(5, (LONG,))]
    check(lambda x: (*x.sort(stable=True), *(x > 0).sort(stable=True)), hide, x, units=0)


def test_lanes_that_are_sorted_in_groups_keep_their_places(share, monkeypatch):
    monkeypatch.setattr("hushtorch.tensors.values.sorting._MOST_AT_ONCE", 700)
    check(lambda x: x.sort(dim=0, stable=True), share, tied(300, 3), units=0)


@pytest.mark.parametrize("needs_grad", [False, True])
def test_a_shuffle_keeps_rows_together(hide, needs_grad):
    x, ids = reals(40, 2, 3).requires_grad_(needs_grad), torch.arange(40)
    hidden = hide(x)
    rows, is_odd, order = sy.shuffle(hidden, hide(ids % 2 == 1), hide(ids))
    order = plain(order)
    assert torch.equal(order.sort().values, ids) and not torch.equal(order, ids)
    assert torch.equal(plain(rows), x[order]) and torch.equal(plain(is_odd), order % 2 == 1)
    if needs_grad:
        rows[0].sum().backward()
        assert plain(hidden.grad).sum((1, 2)).nonzero().tolist() == [[order[0]]]


def test_a_shuffle_refuses_rows_that_do_not_pair_up(share):
    with pytest.raises(sy.UsageError, match=r"same number of rows.*\[3\], \[4, 1\]"):
        sy.shuffle(share(reals(3)), share(reals(4, 1)))
    with pytest.raises(sy.UsageError, match="share them first"):
        sy.shuffle(reals(3))


READS = {
    "rows": lambda y, i: y[i - LONG // 2],
    "a prefix": lambda y, i: y[y[:, 0].argsort(stable=True)[: LONG // 2]],
    "index_select": lambda y, i: y.T.index_select(1, i),
    "take_along_dim": lambda y, i: y.take_along_dim(torch.stack([i, i.flip(0)], 1), 0),
    "index_add": lambda y, i: y.index_add(0, i, y),
}


@pytest.mark.parametrize("name", slow_but(READS, "rows"))
def test_a_long_secret_index_and_its_gradient_are_exact(hide, name):
    check(READS[name], hide, reals(LONG, 2), torch.randint(LONG, (LONG,)), units=0, grad_units=0)


def test_a_long_secret_index_moves_the_largest_integers_and_keeps_the_last_write(hide):
    table, rows = torch.randint(-LIMIT, LIMIT, (2, LONG))
    index = torch.randint(5, LONG, (LONG,))
    check(lambda t, i, r: (t[i], t.scatter(0, i, r)), hide, table, index, rows, units=0)


@pytest.mark.parametrize(
    "pick",
    [
        lambda x, i: x.sort().values[:3],
        lambda x, i: x[i],
        lambda x, i: x.gather(0, i),
        lambda x, i: x.index_select(0, i),
    ],
    ids=["sort", "index", "gather", "index_select"],
)
@SIZES
def test_a_small_public_gradient_keeps_its_digits_at_a_secret_index(hide, pick, size):
    x, index = reals(size).requires_grad_(), torch.randint(size, (size,))
    hidden = hide(x)
    for each, at in (x, index), (hidden, hide(index)):
        (pick(each, at).sum() * 3e-7).backward()
    torch.testing.assert_close(plain(hidden.grad), x.grad, rtol=1e-5, atol=0)


@pytest.mark.slow
def test_five_thousand_rows_follow_a_sort_in_under_sixty_megabytes(share):
    x, y = reals(5000), reals(5000, 3)
    keys, rows = share(x), share(y)
    result, sent = megabytes(lambda: rows[keys.argsort()])
    assert sent < 30
    assert_matches(result, y[x.argsort(stable=True)], units=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "count",
    [
        lambda x, i: i.bincount(minlength=10_000),
        lambda x, i: x.histc(10_000, -4096, 5904),
        lambda x, i: torch.searchsorted(i.sort().values, x),
    ],
    ids=["bincount", "histc", "searchsorted"],
)
def test_ten_thousand_values_in_as_many_bins_cost_about_one_sort(share, count):
    x, index = reals(10_000, spread=3000), torch.randint(10_000, (10_000,))
    result, sent = megabytes(functools.partial(count, share(x), share(index)))
    assert sent < 70
    assert_matches(result, count(x, index), units=0)


@SIZES
def test_bincount(hide, size):
    index, weights = torch.randint(size - 2, (size,)), reals(size, spread=1e9)
    check(lambda i: i.bincount(minlength=size), hide, index, units=0)
    for each in weights, index:
        check(lambda i, w: i.bincount(w, minlength=size), hide, index, each, units=2)
    check(index.bincount, hide, weights, units=2)


def test_bincount_asks_for_its_length(hide):
    with pytest.raises(sy.UnsupportedError, match="Pass `minlength`"):
        hide(torch.arange(3)).bincount()


@SIZES
@pytest.mark.parametrize("limits", [(-3, 4), (0, 0)], ids=["given", "own"])
def test_histc_has_torchs_bins_for_values_on_the_edges(hide, size, limits):
    x = torch.cat([tied(size), reals(size), torch.tensor([-14.0, 14, 4, -3])]).view(2, -1)
    check(lambda x: x.histc(size // 7 * 7 if size < 9 else 224, *limits), hide, x, units=0)


@pytest.mark.parametrize("x", [[], [5.0] * 3, [12e3, 85e3, 2.4e6, 61e3]], ids=str)
def test_histc_over_the_values_own_range(hide, x):
    check(lambda x: x.histc(5), hide, torch.tensor(x, dtype=torch.float64), units=0)


@SIZES
@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted(hide, size, side):
    sequence, x = tied(2, size), tied(2, size - 1)
    ordered, sorter = sequence.sort()
    search = functools.partial(torch.searchsorted, side=side)
    check(search, hide, ordered, x, units=0)
    check(lambda s: search(s, x, sorter=sorter, out_int32=True), hide, sequence, units=0)
    check(lambda s: search(s, 1.0), hide, ordered[0], units=0)
    edges = torch.cat([torch.tensor([-torch.inf]), ordered[0] + 0.5, torch.tensor([torch.inf])])
    for each in x, x.long():
        check(lambda x: torch.bucketize(x, edges, right=side == "right"), hide, each, units=0)


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
@pytest.mark.parametrize(
    ("dim", "keepdim"), slow_but([(None, False), (None, True), (1, True), (-3, False)], (1, True))
)
def test_quantile(hide, interpolation, dim, keepdim):
    q = torch.tensor([0, 0.1, 0.25, 0.5, 0.625, 1], dtype=torch.float64)
    for each in q, 0.3:
        quantile = functools.partial(
            torch.quantile, q=each, dim=dim, keepdim=keepdim, interpolation=interpolation
        )
        check(quantile, hide, reals(2, 5, 1), units=3, grad_units=4)


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
def test_a_secret_quantile(hide, interpolation):
    q = torch.tensor([0, 0.125, 0.6875, 1], dtype=torch.float64)
    quantile = functools.partial(torch.quantile, dim=0, interpolation=interpolation)
    check(quantile, hide, reals(6, 2), q, units=3)


def test_quantiles_of_raw_incomes_agree_with_the_median(hide):
    x = (reals(LONG + 1) + 10.5).exp().round()
    q = torch.linspace(0, 1, 12, dtype=torch.float64)
    torch.testing.assert_close(plain(hide(x).nanquantile(q)), x.quantile(q), rtol=1e-6, atol=0)
    middles = [hide(x).quantile(0.5), hide(x).median(), hide(x).nanmedian()]
    assert all(plain(each) == x.median() for each in middles)


def test_a_public_quantile_out_of_range_is_torchs_error(hide):
    with pytest.raises(RuntimeError, match="range"):
        hide(reals(3)).quantile(torch.tensor([1.5], dtype=torch.float64))


@pytest.mark.parametrize("is_secret", [False, True], ids=["public", "secret"])
@pytest.mark.parametrize("include_self", [False, True])
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_scatter_reduce(hide, reduce, include_self, is_secret):
    index = torch.tensor([[0, 3, 0, 0, 1, 0, 0], [2, 2, 1, 1, 2, 4, 4]])
    x, source = (torch.randint(-4, 5, shape).double() / 2 for shape in [(2, 5), (2, 7)])

    def scatter(x, source, *secret):
        return x.scatter_reduce(1, *secret or [index], source, reduce, include_self=include_self)

    check(scatter, hide, x, source, *[index] * is_secret, units=4, grad_units=60)
    check(scatter, hide, x.long(), (source * 2).long(), *[index] * is_secret, units=0)


@pytest.mark.slow
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_scatter_reduce_of_many_raw_values(share, reduce):
    source = 1 + reals(LONG) / 8 if reduce == "prod" else reals(LONG, spread=1e6)
    index = torch.randint(20, (LONG,)) ** 2

    def scatter(index, source):
        return source.new_zeros(LONG).scatter_reduce_(0, index, source, reduce, include_self=False)

    got = plain(scatter(share(index), share(source)))
    torch.testing.assert_close(got, scatter(index, source), rtol=2e-5, atol=20 * UNIT)


def test_scatter_reduce_adds_fractions_to_floats_that_were_integers(hide):
    def means(counts, source):
        return counts.double().scatter_reduce(0, torch.tensor([1, 1, 0]), source, "mean")

    check(means, hide, torch.arange(3), reals(3), units=2)


@pytest.mark.parametrize("reduce", ["sum", "amin"])
def test_scatter_reduce_takes_a_lone_index_or_a_lone_source(hide, reduce):
    for index, source in (torch.tensor(1), reals(3)), (torch.tensor([1]), reals()):
        check(lambda x, i, s: x.scatter_reduce(0, i, s, reduce), hide, reals(2), index, source)


@pytest.mark.filterwarnings("ignore:index_reduce.. is in beta")
def test_index_reduce(hide):
    def reduce(x, index, source):
        return x.index_reduce(1, index, source, "amax")

    check(reduce, hide, reals(2, 3, 2), torch.tensor([2, 0, 2, 2]), reals(2, 4, 2), grad_units=2)


@pytest.mark.parametrize("length", [0, 1, 2, 3, 6, 37])
def test_logcumsumexp(hide, length):
    x = reals(2, length, 2, spread=3)
    check(lambda x: x.logcumsumexp(1), hide, x, units=8, grad_units=40)


def test_logcumsumexp_follows_a_maximum_that_moves_by_hundreds(hide):
    steps = reals(LONG, spread=2) + 300 * (torch.arange(LONG) // 50) - 1e3
    x = torch.stack([steps, steps.flip(0), reals(LONG, spread=1e6)])
    check(lambda x: x.logcumsumexp(-1), hide, x, units=10, grad_units=200)


def test_logcumsumexp_writes_to_out(hide):
    check(lambda x: torch.logcumsumexp(x, 0, out=x.clone()), hide, reals(5), units=6)


def test_logcumsumexp_skips_masked_elements(hide):
    x, mask = reals(9), torch.arange(9) % 3 > 0
    check(lambda x: x.masked_fill(mask, -torch.inf).logcumsumexp(0), hide, x, units=6)


@pytest.mark.slow
def test_sorts_share_their_rounds_on_three_processes_that_the_script_deals_for(cluster):
    x, y = tied(LONG), torch.randint(LONG, (LONG,))
    first, second = (each.share(*cluster[:3]) for each in (x, y))
    with sy.traffic() as alone:
        first.sort(), sy.synchronize()
    with sy.traffic() as together:
        with shared_rounds():
            results = first.sort().values, second.sort().values
        sy.synchronize()
    assert together.rounds == alone.rounds
    assert all(map(torch.equal, map(plain, results), [x.sort().values, y.sort().values]))


BAD = {
    "read": (lambda x, i: x[i], sy.RangeWarning),
    "write": (lambda x, i: x.scatter(0, i, x), sy.RangeWarning),
    "add": (lambda x, i: x.index_add(0, i, x), sy.RangeWarning),
    "amax": (lambda x, i: x.scatter_reduce(0, i, x, "amax"), sy.RangeWarning),
    "bincount": (lambda x, i: i.bincount(minlength=LONG), sy.RangeError),
    "quantile": (lambda x, i: x.quantile(x[-1]), sy.RangeError),
    "a sum that wraps": (lambda x, i: x.index_add(0, i * 0, x * 1e8), sy.RangeError),
    "an overflow before a sort": (lambda x, i: (x * 1e8 * x).argsort(), sy.RangeError),
    "one before an index": (lambda x, i: (x * 1e8 * x)[i * 0], sy.RangeError),
    "too wide a histogram": (lambda x, i: (x * 1e9).histc(100), sy.RangeError),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("error::hushtorch.errors.RangeWarning")
@pytest.mark.parametrize("name", BAD)
def test_real_workers_report_what_is_out_of_range(cluster, name):
    (use, report), index = BAD[name], torch.arange(LONG)
    index[7] = 2**20 + 3  # Its low bits are in bounds.
    x, index = (
        each.share(*cluster[:2], crypto_provider=cluster[3])
        for each in (torch.arange(LONG, dtype=torch.float64) * 5, index)
    )
    result = use(x, index)
    with pytest.raises(report):
        result.get()
