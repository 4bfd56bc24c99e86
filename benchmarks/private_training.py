"""The accuracy of `sy.fit` with privacy, beside Opacus at the same epsilon.

Both get the same table, split, model, first weights and settings, and are scored in the clear on
the same held-out rows. Opacus has no private way to standardise, so it gets exact means and
deviations for free. `sy.fit` runs twice: on those same scores, and on the raw table, where it pays
for finding them out of the same epsilon.

Opacus is not a dependency. Install it, and run:

    python benchmarks/private_training.py [--tables fair] [--epsilons 1 3] [--runs 5] [--fixed]
"""

import argparse
import copy
import statistics
import time
import warnings

import torch
from opacus import PrivacyEngine
from sklearn.datasets import load_breast_cancer
from statsmodels.datasets import fair
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hushtorch as sy

DELTA, CLIP = 1e-5, 1.0
SETTINGS = {
    "fair": {"epochs": 5, "batch_size": 512, "lr": 1.0},
    "cancer": {"epochs": 5, "batch_size": 128, "lr": 0.5},
}


def load(name):
    """The inputs in raw units, and a label of two classes."""
    if name == "cancer":
        frame, labels = load_breast_cancer(return_X_y=True, as_frame=True)
    else:
        frame = fair.load_pandas().data
        labels = frame.pop("affairs") > 0
    return torch.tensor(frame.to_numpy()).float(), torch.tensor(labels.to_numpy()).long()


def by_opacus(model, x, y, epsilon, epochs, batch_size, lr):
    model = copy.deepcopy(model)
    private, optimizer, loader = PrivacyEngine(accountant="prv").make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr),
        data_loader=DataLoader(TensorDataset(x, y), batch_size),
        target_epsilon=epsilon,
        target_delta=DELTA,
        epochs=epochs,
        max_grad_norm=CLIP,
    )
    for _ in range(epochs):
        for inputs, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(private(inputs), labels).backward()
            optimizer.step()
    return private.eval()


def by_hushtorch(model, x, y, epsilon, put, **settings):
    result = sy.fit(model, (put(x), put(y)), privacy=sy.Privacy(epsilon, DELTA, CLIP), **settings)
    return result.reveal(result.model)[0]


def compare(name, epsilon, runs, put):
    x, y = load(name)
    scores, seconds, settings = {"Opacus": [], "sy.fit": [], "raw": []}, [], SETTINGS[name]
    for run in range(runs):
        torch.manual_seed(run)
        test, train = torch.randperm(len(x)).tensor_split([len(x) // 5])
        z = (x - x[train].mean(0)) / x[train].std(0)
        model = nn.Sequential(nn.Linear(x.shape[1], 16), nn.ReLU(), nn.Linear(16, 2))
        outputs = {"Opacus": by_opacus(model, z[train], y[train], epsilon, **settings)(z[test])}
        started = time.perf_counter()
        outputs["sy.fit"] = by_hushtorch(model, z[train], y[train], epsilon, put, **settings)(
            z[test]
        )
        seconds.append(time.perf_counter() - started)
        try:
            raw = by_hushtorch(
                model, x[train], y[train], epsilon, put, standardise=True, **settings
            )
            outputs["raw"] = raw(x[test])
        except sy.UsageError:  # Too few rows to find the scales at this epsilon.
            pass
        for method, each in outputs.items():
            scores[method].append(100 * (each.argmax(1) == y[test]).float().mean().item())
    cells = [
        f"{statistics.mean(each):.1f} ± {statistics.stdev(each):.1f}" if each else "refused"
        for each in scores.values()
    ]
    commoner = 100 * y.bincount().max().item() / len(y)
    row = [f"{name}, {len(x):,} x {x.shape[1]}", f"{epsilon:g}", f"{commoner:.1f}", *cells]
    print("|", " | ".join([*row, f"{statistics.median(seconds):.0f}"]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tables", nargs="+", choices=SETTINGS, default=[*SETTINGS])
    parser.add_argument("--epsilons", nargs="+", type=float, default=[1.0, 3.0])
    parser.add_argument("--runs", type=int, default=5, help="two or more, each on a new split")
    parser.add_argument("--fixed", action="store_true", help="in fixed point, with no sharing")
    flags = parser.parse_args()
    warnings.simplefilter("ignore")
    *holders, dealer = (sy.VirtualWorker(id=name) for name in ("alice", "bob", "dealer"))

    def put(tensor):
        return tensor if flags.fixed else sy.share(tensor, *holders, crypto_provider=dealer)

    print(
        "| Table | Epsilon | Commoner class | Opacus | `sy.fit` | `sy.fit`, raw units | Seconds |"
    )
    print("|---|---|---|---|---|---|---|")
    for name in flags.tables:
        for epsilon in flags.epsilons:
            compare(name, epsilon, flags.runs, put)


if __name__ == "__main__":
    main()
