"""The rounds and bytes of sorts, long secret indices and counts, with two holders and a dealer."""

import torch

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

if __name__ == "__main__":
    with sy.local_cluster("alice", "bob", "dealer") as (alice, bob, dealer):
        for name, count, work in WORK:
            plain = torch.randn(count), torch.randint(count, (count,))
            x, index = (sy.share(each, alice, bob, crypto_provider=dealer) for each in plain)
            sy.synchronize()
            with sy.traffic() as sent:
                work(x, index)
                sy.synchronize()
            total = sent.bytes + sent.dealer_bytes + sent.coordinator_bytes
            print(f"| {name} | {sent.rounds} | {total / 1e6:,.0f} |")
