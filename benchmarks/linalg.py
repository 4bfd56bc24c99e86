"""Measures the errors, rounds, bytes and seconds in docs/linalg.md, on three processes."""

import argparse
import time
from collections.abc import Callable

import torch
from torch import Tensor, linalg

import hushtorch as sy

ROWS = 1000
OPS: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    "solve": ("square", lambda a: linalg.solve(a, torch.ones(len(a), dtype=a.dtype))),
    "inv": ("square", linalg.inv),
    "cholesky": ("definite", linalg.cholesky),
    "slogdet": ("square", lambda a: linalg.slogdet(a).logabsdet),
    "lstsq": ("tall", lambda a: linalg.lstsq(a, a[:, 0].roll(1), driver="gels").solution),
    "qr": ("tall", lambda a: linalg.qr(a).Q),
    "eigh": ("definite", lambda a: linalg.eigh(a).eigenvalues),
    "svdvals": ("tall", linalg.svdvals),
    "svd": ("tall", lambda a: linalg.svd(a, full_matrices=False).U.abs()),
}


def matrices(size: int) -> dict[str, Tensor]:
    """With a condition number of 1,000, and entries that 20 bits hold exactly."""
    left, right, tall = (
        linalg.qr(torch.randn(rows, size, dtype=torch.float64)).Q for rows in (size, size, ROWS)
    )
    values = torch.logspace(3, 0, size, dtype=torch.float64)
    made = {"square": left * values @ right, "definite": left * values @ left.T}
    made["tall"] = tall * values @ right
    return {kind: (each * 2**20).round() / 2**20 for kind, each in made.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--columns", type=int, nargs="+", default=[5, 20, 50])
    sizes = parser.parse_args().columns
    torch.manual_seed(0)
    print("| Op | Columns | Error | Rounds | MB | Seconds |\n|---|---|---|---|---|---|")
    with sy.local_cluster("alice", "bob", "dealer") as (*holders, dealer):
        for name, (kind, op) in OPS.items():
            for size in sizes:
                a = matrices(size)[kind]
                hidden, started = sy.share(a, *holders, crypto_provider=dealer), time.perf_counter()
                with sy.traffic() as sent:
                    result = op(hidden)
                seconds, exact = time.perf_counter() - started, op(a)
                error = (result.decrypt() - exact).abs().max() / exact.abs().max()
                costs = (
                    f"{sent.rounds} | {(sent.bytes + sent.dealer_bytes) / 1e6:.1f} | {seconds:.1f}"
                )
                print(f"| {name} | {size} | {error:.0e} | {costs} |", flush=True)


if __name__ == "__main__":
    main()
