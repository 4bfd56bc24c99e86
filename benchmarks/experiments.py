"""The federated experiments: do the algorithms learn as published?"""

import argparse
import collections
import math
import statistics
from collections.abc import Iterator
from pathlib import Path

import torch
from timing import Finding, report
from torch import nn

from hushtorch import data, zoo
from hushtorch import federated as fl

SEEDS = 0, 1, 2


def final_accuracy(clients: fl.Clients, algorithm: fl.Algorithm, seed: int, **options) -> float:
    """Of logistic regression on the test set: the mean over the last quarter of the rounds."""
    torch.manual_seed(seed)
    options |= {"seed": seed, "eval_every": 1, "eval_sets": ["test"]}
    history = fl.simulate(nn.Linear(60, 10), clients, algorithm, **options).history
    return statistics.mean(r.scores["test"].accuracy for r in history[-len(history) // 4 :])


def fedprox(_: argparse.Namespace) -> Iterator[Finding]:
    """Each seed draws other data. In that of seed 2, mu = 1 does not pay."""
    in_order = 0
    for seed in *SEEDS, 3:
        clients = fl.synthetic(alpha=1, beta=1, seed=seed)
        scores = {
            repr(each): final_accuracy(clients, each, seed, rounds=200, epochs=20, stragglers=0.9)
            for each in (fl.FedAvg(), fl.FedProx(mu=0), fl.FedProx(mu=1))
        }
        shown = ", ".join(f"{name} {score:.1%}" for name, score in scores.items())
        print(f"       90% stragglers, seed {seed}: {shown}", flush=True)
        in_order += [*scores] == sorted(scores, key=scores.get)
    yield f"The published order holds on {in_order} seeds of 4", in_order >= 3


def corruption(_: argparse.Namespace) -> Iterator[Finding]:
    for seed in SEEDS:
        clients = fl.synthetic(clients=100, samples=200, iid=True, seed=seed)
        options = {"rounds": 100, "clients_per_round": 30, "lr": 1.0}
        fedavg, attacked_fedavg, rfa, attacked_rfa = (
            final_accuracy(clients, algorithm, seed, corrupted=corrupted, **options)
            for algorithm in (fl.FedAvg(), fl.RFA())
            for corrupted in (0, 0.2)
        )
        yield (
            f"A fifth corrupted, seed {seed}: FedAvg {fedavg:.1%} to {attacked_fedavg:.1%}, "
            f"RFA {rfa:.1%} to {attacked_rfa:.1%}",
            attacked_rfa > rfa - 0.03 and attacked_fedavg < fedavg - 0.3,
        )


def mnist(options: argparse.Namespace) -> Iterator[Finding]:
    splits = data.load("mnist", data_dir=options.mnist)
    clients = fl.partition(splits.train, 100, by="shards", shards=2, test=splits.test)
    result = fl.simulate(
        zoo.network2(),
        clients,
        rounds=150,
        lr=lambda round: 0.05 * 0.985**round,
        eval_sets=["test"],
    )
    accuracy = result.scores["test"].accuracy
    yield f"FedAvg, network2, two label shards a client: {accuracy:.2%}", accuracy > 0.97


def shakespeare(options: argparse.Namespace) -> Iterator[Finding]:
    clients = fl.shakespeare(options.shakespeare, stride=20, min_samples=100)
    model = zoo.shakespeare_lstm()
    result = fl.simulate(model, clients, rounds=20, lr=0.8, eval_sets=["test"])
    letters = collections.Counter(torch.cat([y for _, y in clients.test.values()]).tolist())
    shares = [count / letters.total() for count in letters.values()]
    entropy, scores = -sum(each * math.log(each) for each in shares), result.scores["test"]
    yield (
        f"The LSTM: accuracy {scores.accuracy:.1%} and loss {scores.loss:.2f}, against "
        f"{max(shares):.1%} and {entropy:.2f} from the letters' frequencies alone",
        scores.accuracy > max(shares) + 0.05 and scores.loss < entropy - 0.3,
    )


def main() -> None:
    experiments = {each.__name__: each for each in (fedprox, corruption, mnist, shakespeare)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path, help="a folder with MNIST's four idx files")
    parser.add_argument("--shakespeare", type=Path, help="a text file of plays")
    parser.add_argument("--only", nargs="+", choices=experiments, default=list(experiments))
    options = parser.parse_args()
    names = [name for name in options.only if getattr(options, name, True)]
    report(experiments[name](options) for name in names)


if __name__ == "__main__":
    main()
