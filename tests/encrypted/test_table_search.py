"""A query against each row of a table: similarities, distances and sums of products."""

import pytest
import torch
from support import UNIT, plain, reals, sharer
from torch.nn import functional

import hushtorch as sy

ROWS, WIDTH = 260, 256
SECRETS = pytest.mark.parametrize("secret", ["query", "table", "query and table"])
SCORES = {
    "cosine": lambda q, t: functional.cosine_similarity(q, t, -1),
    "cosine of the table": lambda q, t: functional.cosine_similarity(t, q, -1),
    "sum of products": lambda q, t: (q * t).sum(-1),
    "vecdot": lambda q, t: torch.linalg.vecdot(t, q),
    "cdist": lambda q, t: torch.cdist(
        q.view(-1, WIDTH), t, compute_mode="donot_use_mm_for_euclid_dist"
    ),
    "pairwise_distance": lambda q, t: functional.pairwise_distance(t, q, eps=0.25, keepdim=True),
}


def placed(hide, secret, query, table):
    return hide(query) if "query" in secret else query, hide(table) if "table" in secret else table


def require_close(got, expected, units=8):
    assert got.dtype == expected.dtype
    torch.testing.assert_close(plain(got), expected.detach(), rtol=3e-6, atol=units * UNIT)


@SECRETS
@pytest.mark.parametrize("name", SCORES)
def test_scores_are_torchs(share, name, secret):
    for shape in [(WIDTH,), (2, 1, WIDTH), *[(1, WIDTH)] * (name == "cosine")]:
        query, table = reals(*shape), reals(ROWS, WIDTH)
        table[5], table[6] = 0, query.view(-1, WIDTH)[0]
        require_close(
            SCORES[name](*placed(share, secret, query, table)), SCORES[name](query, table)
        )


@pytest.mark.parametrize("name", ["cosine", "sum of products", "cdist"])
def test_raw_units_on_every_back_end(hide, name):
    """The sums of products are far beyond the range of a matrix product."""
    query, table = reals(WIDTH, spread=3e3), reals(ROWS, WIDTH, spread=1e6)
    for secret in "query", "query and table":
        got, expected = (
            SCORES[name](*placed(hide, secret, query, table)),
            SCORES[name](query, table),
        )
        torch.testing.assert_close(plain(got), expected, rtol=3e-6, atol=1e-5)


@SECRETS
def test_near_neighbours_far_from_the_origin(share, secret):
    query, table = reals(WIDTH) + 2e9, reals(ROWS, WIDTH) + 2e9
    require_close(
        SCORES["cdist"](*placed(share, secret, query, table)), SCORES["cdist"](query, table)
    )


@SECRETS
def test_a_row_is_at_no_distance_from_itself(share, secret):
    table = torch.randn(ROWS, WIDTH)
    assert plain(torch.cdist(*placed(share, secret, table[7:8], table)))[0, 7] == 0


@SECRETS
@pytest.mark.parametrize("eps", [1e-8, 20.0])
def test_cosines_of_short_and_zero_vectors_along_another_dimension(share, secret, eps):
    query, table = reals(2, WIDTH, 1), reals(WIDTH, ROWS, spread=0.005)
    query[0], table[:, 3] = 0, 0
    got = functional.cosine_similarity(*placed(share, secret, query, table), 1, eps)
    require_close(got, functional.cosine_similarity(query, table, 1, eps))


@pytest.mark.parametrize("secret", ["query", "query and table"])
@pytest.mark.parametrize("name", ["cosine", "sum of products", "cdist"])
def test_gradients_are_torchs(share, name, secret):
    query, table = reals(WIDTH).requires_grad_(), reals(ROWS, WIDTH)
    table.requires_grad_("table" in secret)
    hidden = placed(share, secret, query, table)
    weights = reals(ROWS)
    for operands in hidden, (query, table):
        (SCORES[name](*operands) * weights).sum().backward()
    for ours, theirs in zip(hidden, (query, table), strict=True):
        if theirs.requires_grad:
            assert (plain(ours.grad) - theirs.grad).norm() < 1e-4 * theirs.grad.norm()


@pytest.mark.parametrize(
    "work",
    [
        lambda q, t: q * t,
        lambda q, t: (q * t).sum(),
        lambda q, t: (q * t).sum(0),
        lambda q, t: (q * t).T.sum(0),
        lambda q, t: (q * t).view(WIDTH, ROWS).sum(1),
        lambda q, t: (t[:, :1] * t).sum(0, keepdim=True),
        lambda q, t: (q.view(4, -1) * t.view(ROWS, 4, -1)).sum((1, 2)),
        lambda q, t: (q.view(4, -1) * t.view(ROWS, 4, -1)).sum(2),
        lambda q, t: (q * 2**-12 * t).sum(1),
        lambda q, t: (q.long() * t.long()).sum(1),
        lambda q, t: (q * t).sum(1, dtype=torch.int64),
        lambda q, t: (p := q * t).sum(1, keepdim=True) + p.relu_() + p.sum(1, keepdim=True),
    ],
)
def test_any_other_use_of_the_product(share, work):
    query, table = (reals(WIDTH) * 8).round() / 2, (reals(ROWS, WIDTH) * 8).round() / 4
    for secret in "query", "query and table":
        require_close(work(*placed(share, secret, query, table)), work(query, table))


def test_a_public_table_with_tiny_and_huge_elements(hide):
    query, table = reals(WIDTH), reals(ROWS, WIDTH, spread=1e6)
    table[0] = 2.0**-24
    require_close((hide(query) * table).sum(1), table @ query)


@pytest.mark.parametrize("bits", [12, 24, 36])
def test_cosines_at_another_precision(share, bits):
    query, table = reals(WIDTH), reals(ROWS, WIDTH)
    got = SCORES["cosine"](share(sy.fix_precision(query, precision_bits=bits)), table)
    require_close(got, SCORES["cosine"](query, table), max(1, 8 * 2 ** (20 - bits)))


def test_mistakes_get_torchs_errors(share):
    query, table = share(reals(WIDTH)), reals(ROWS, WIDTH)
    with pytest.raises(IndexError, match="out of range"):
        functional.cosine_similarity(query, table, 2)
    for score in SCORES["cosine"], SCORES["pairwise_distance"], SCORES["sum of products"]:
        with pytest.raises(RuntimeError, match="must match"):
            score(query[1:], table)


def test_the_product_is_of_the_table_as_it_was(share):
    query, table = reals(WIDTH), reals(ROWS, WIDTH)
    expected, product = query * table, share(query) * table
    table.zero_()
    require_close(product.sum(1), expected.sum(1))
    require_close(product, expected)


def test_an_overflow_is_reported(cluster, share):
    ann, ben, _, dee = cluster
    query, table = torch.full((WIDTH,), 1e6), torch.rand(ROWS, WIDTH) * 1e6
    with pytest.raises(sy.RangeError, match=r"aten\.mul: overflow"):
        share(query * 100) * table
    for secret in "query", "query and table":
        q, t = placed(lambda x: sy.share(x, ann, ben, crypto_provider=dee), secret, query, table)
        with pytest.raises(sy.RangeError, match="overflow"):
            (q * t).sum(1).decrypt()


@pytest.mark.parametrize(
    ("name", "size"), [("cosine", 50), ("sum of products", 250), ("vecdot", 250), ("cdist", 2000)]
)
def test_a_public_table_costs_the_same_for_a_row_of_any_width(name, size):
    query, table = sharer(2)(torch.randn(1, 384)), torch.randn(4000, 384)
    work = torch.cdist if name == "cdist" else SCORES[name]
    with sy.traffic() as sent:
        work(query, table)
    assert sent.bytes < size * len(table)


def test_on_every_kind_of_worker_and_dealt_ahead(ann, ben, dee):
    query, table = reals(WIDTH), reals(ROWS, WIDTH)
    hidden = sy.share(query, ann, ben, crypto_provider=dee)
    sy.preprocess(lambda: [score(hidden, table) for score in SCORES.values()])
    with sy.traffic() as sent:
        scores = [score(hidden, table) for score in SCORES.values()]
        sy.synchronize()
    assert sent.dealer_bytes == 0
    for got, score in zip(scores, SCORES.values(), strict=True):
        require_close(got, score(query, table))
