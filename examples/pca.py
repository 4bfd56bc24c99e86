"""Principal components of two banks' customers, in raw units. Only the components are revealed."""

import torch

import hushtorch as sy

torch.manual_seed(0)
COLUMNS = ["income", "debt", "age", "children"]
wealth, stage, *noise = torch.randn(6, 1000, dtype=torch.float64)
customers = torch.stack(
    [
        52_000 + 24_000 * wealth + 6_000 * stage + 9_000 * noise[0],
        18_000 + 4_000 * wealth - 5_000 * stage + 3_000 * noise[1],
        44 + 3 * wealth + 11 * stage + 4 * noise[2],
        (1.4 + 0.5 * stage + 0.8 * noise[3]).round().clamp(min=0),
    ],
    dim=1,
)

with sy.local_cluster("alice", "bob", "dealer") as (*banks, dealer):
    x = torch.cat([sy.share(part, *banks, crypto_provider=dealer) for part in customers.chunk(2)])
    variances, directions = torch.linalg.eigh(x.T.cov())
    variances, components = variances.flip(0).decrypt(), directions.flip(1).T.decrypt()

for variance, component in zip(variances, components, strict=True):
    weights = ", ".join(f"{name} {w:+.5f}" for name, w in zip(COLUMNS, component, strict=True))
    print(f"Variance {variance:14,.2f}: {weights}")
