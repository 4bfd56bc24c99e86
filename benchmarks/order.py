"""The rounds and bytes of sorts, selections, counts and searches, with two holders and a dealer."""

import torch
from torch.nn import functional

import hushtorch as sy

WORK = [
    ("`sy.shuffle` of 100,000 rows of 10", 100_000, lambda x, i: sy.shuffle(x.expand(10, -1).T)),
    ("`x.sort()` of 5,000", 5_000, lambda x, i: x.sort()),
    ("`x.sort()` of 1,000,000", 1_000_000, lambda x, i: x.sort()),
    ("`y[x.argsort()]` of 5,000", 5_000, lambda x, i: x[x.argsort()]),
    ("`bincount` of 10,000 into as many bins", 10_000, lambda x, i: i.bincount(minlength=len(i))),
    ("`histc` of 10,000 into as many bins", 10_000, lambda x, i: x.histc(len(x), -4, 4)),
    (
        '`scatter_reduce` of 10,000, `"amax"`',
        10_000,
        lambda x, i: x.scatter_reduce(0, i, x, "amax"),
    ),
    ("`logcumsumexp` of 10,000", 10_000, lambda x, i: x.logcumsumexp(0)),
]

VOCABULARY, TABLE = 50_257, (10_000, 384)
CHOICES = [
    ("`x.max()` of 50,257", lambda x, p, rows: x.max()),
    ("`x.argmax()` or `x.topk(1)` of 50,257", lambda x, p, rows: x.argmax()),
    ("`argmax` of 8 such rows", lambda x, p, rows: rows.argmax(1)),
    ("`x.topk(5)` of 50,257", lambda x, p, rows: x.topk(5)),
    ("`x.topk(50)` of 50,257", lambda x, p, rows: x.topk(50)),
    ("`p.multinomial(1)` of a softmax of 50,257", lambda x, p, rows: p.multinomial(1)),
    ("`p.multinomial(10)`, without replacement", lambda x, p, rows: p.multinomial(10)),
]
SEARCHES = [
    ("`table @ query`", lambda query, table: table @ query),
    ("`F.cosine_similarity(query, table)`", functional.cosine_similarity),
    ("`(query * table).sum(-1)`, `linalg.vecdot`", lambda query, table: (query * table).sum(-1)),
    ("`cdist`, `pairwise_distance`", lambda query, table: torch.cdist(query[None], table)),
]


def measure(work, *operands):
    with sy.traffic() as sent:
        work(*operands)
    return sent


def report(name, *runs):
    cells = [f"{e.rounds} | {e.bytes / 1e6:.1f} | {e.dealer_bytes / 1e6:.1f}" for e in runs]
    print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    with sy.local_cluster("alice", "bob", "dealer") as (alice, bob, dealer):

        def share(plain):
            return sy.share(plain, alice, bob, crypto_provider=dealer)

        for name, count, work in WORK:
            sent = measure(work, share(torch.randn(count)), share(torch.randint(count, (count,))))
            total = sent.bytes + sent.dealer_bytes + sent.coordinator_bytes
            print(f"| {name} | {sent.rounds} | {total / 1e6:,.0f} |")
        print()
        for name, work in CHOICES:
            rows = share(torch.randn(8, VOCABULARY))
            report(name, measure(work, rows[0], rows[0].softmax(0), rows))
        print()
        for name, work in SEARCHES:
            query, table = torch.randn(TABLE[1]), torch.randn(TABLE)
            report(name, *(measure(work, share(query), each) for each in (table, share(table))))
