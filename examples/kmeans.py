"""k-means on two shops' customers, in raw units. Only the centres and sizes are revealed."""

import torch

import hushtorch as sy

torch.manual_seed(0)
GROUPS, STEPS = 3, 6
typical = torch.tensor([[28_000, 24, 9], [95_000, 47, 3], [41_000, 68, 5]], dtype=torch.float64)
spread = torch.tensor([11_000, 7, 1.5])
customers = typical.repeat(200, 1) + spread * torch.randn(600, 3)  # Income, age, visits a month.

with sy.local_cluster("alice", "bob", "dealer") as (*shops, dealer):
    x = torch.cat([sy.share(part, *shops, crypto_provider=dealer) for part in customers.chunk(2)])
    std, mean = torch.std_mean(x, 0)
    points = (x - mean) / std  # Or incomes alone would decide the distances.
    centres = points[:GROUPS]
    for _step in range(STEPS):  # To stop on convergence would reveal when that came.
        nearest = (centres.square().sum(1) - 2 * points @ centres.T).argmin(1)
        members = (nearest[:, None] == torch.arange(GROUPS)).double()
        sizes = members.sum(0)[:, None]
        centres = torch.where(sizes > 0, members.T @ points / sizes.clamp(min=1), centres)
    centres, sizes = (centres * std + mean).decrypt(), sizes.flatten().decrypt()

for size, (income, age, visits) in zip(sizes, centres, strict=True):
    print(f"{size:.0f} customers: income {income:,.0f}, age {age:.1f}, {visits:.1f} visits a month")
