"""The federated experiments: do the algorithms learn as published?"""

import argparse
import collections
import math
import statistics
from collections.abc import Iterator
from pathlib import Path

import torch
from timing import Finding, report
from torch import Tensor, nn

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


def digits(options: argparse.Namespace, count: int) -> list[tuple[Tensor, Tensor]]:
    """The first of MNIST's training images, and its test images, flat and from 0 to 1."""
    splits = data.load("mnist", data_dir=options.mnist)
    pairs = splits.train.batch(torch.arange(count)), splits.test.batch(torch.arange(10_000))
    return [(((x - x.min()) / (x.max() - x.min())).flatten(1), y) for x, y in pairs]


def perceptron(seed: int, has_norm: bool = False) -> nn.Module:
    torch.manual_seed(seed)
    norm = {"bn": nn.BatchNorm1d(100)} if has_norm else {}
    layers = {"body": nn.Linear(784, 100), **norm, "relu": nn.ReLU(), "head": nn.Linear(100, 10)}
    return nn.Sequential(collections.OrderedDict(layers))


def mean_accuracy(clients: fl.Clients, has_norm: bool = False, **options) -> float:
    options |= {"eval_sets": ["test"]}
    runs = (fl.simulate(perceptron(s, has_norm), clients, seed=s, **options) for s in SEEDS)
    return statistics.mean(each.scores["test"].accuracy for each in runs)


def personal(options: argparse.Namespace) -> Iterator[Finding]:
    """Five scanners that differ in brightness and contrast, and then skewed labels."""
    scanners = [(1, 0), (0.2, 0), (3, 1), (0.5, 2), (2, -1)]
    sets = [
        {at: (gain * x[at::5] + offset, y[at::5]) for at, (gain, offset) in enumerate(scanners)}
        for x, y in digits(options, 1000)
    ]
    usual = {"clients": fl.Clients(*sets), "has_norm": True, "rounds": 30, "lr": 0.05}
    fedavg, fedbn = (mean_accuracy(**usual, local=local) for local in (None, ["*.bn.*"]))
    yield f"Five scanners: FedAvg {fedavg:.1%}, FedBN {fedbn:.1%}", fedbn > fedavg + 0.05
    train, test = digits(options, 3000)
    clients = fl.partition(train, 30, "dirichlet", alpha=0.1, test=test)
    usual = {"clients": clients, "rounds": 60, "lr": 0.05}
    fedavg, fedper, ditto = (
        mean_accuracy(**usual, **own)
        for own in ({}, {"local": ["head"]}, {"algorithm": fl.Ditto(0.5)})
    )
    yield (
        f"Skewed labels: FedAvg {fedavg:.1%}, FedPer {fedper:.1%}, Ditto {ditto:.1%}",
        min(fedper, ditto) > fedavg + 0.02,
    )


def asynchronous(options: argparse.Namespace) -> Iterator[Finding]:
    """Both have 50 clients at work, and the best of three learning rates."""
    train, test = digits(options, 30_000)
    clients, times = fl.partition(train, 500, "dirichlet", test=test), {}
    pooled = fl.Clients(clients, {"all": test})
    usual = {
        "clients_per_round": 50,
        "clock": fl.Clock(slow=0.1, jitter=0.5),
        "eval_sets": ["test"],
    }

    def seconds(algorithm: fl.Algorithm, rounds: int, lr: float, seed: int) -> float:
        own = {"rounds": rounds, "lr": lr, "seed": seed, "eval_every": 1}
        history = fl.simulate(perceptron(seed), pooled, algorithm, **usual, **own).history
        return next((r.clock for r in history if r.scores["test"].accuracy >= 0.9), math.inf)

    for algorithm, rounds in (fl.FedAvg(), 40), (fl.FedBuff(buffer=10), 150):
        medians = {
            lr: statistics.median(seconds(algorithm, rounds, lr, seed) for seed in SEEDS)
            for lr in (0.1, 0.2, 0.4)
        }
        print(f"       {type(algorithm).__name__}, by rate: {medians}", flush=True)
        times[type(algorithm).__name__] = min(medians.values())
    shown = ", ".join(f"{name} {time:.0f}" for name, time in times.items())
    yield f"Simulated seconds to 90%: {shown}", times["FedBuff"] < times["FedAvg"] / 2


def compression(options: argparse.Namespace) -> Iterator[Finding]:
    train, test = digits(options, 6000)
    clients = fl.partition(train, 20, "dirichlet", test=test)
    plain = None
    for compressor in None, fl.Quantize(8), fl.Quantize(1), fl.TopK(0.01), fl.TopK(0.01, False):
        accuracy = mean_accuracy(clients, rounds=50, lr=0.05, compress=compressor)
        one = fl.simulate(perceptron(0), clients, rounds=1, eval_every=0, compress=compressor)
        plain = plain or accuracy
        is_close = accuracy > plain - 0.01 or not compressor.error_feedback
        yield (
            f"{compressor}: {accuracy:.1%}, {one.history[0].costs[0].bytes_written:,} bytes",
            is_close,
        )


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
    on_mnist = mnist, personal, asynchronous, compression
    experiments = {each.__name__: each for each in (fedprox, corruption, *on_mnist, shakespeare)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path, help="a folder with MNIST's four idx files")
    parser.add_argument("--shakespeare", type=Path, help="a text file of plays")
    parser.add_argument("--only", nargs="+", choices=experiments, default=list(experiments))
    options = parser.parse_args()
    sources = {each.__name__: options.mnist for each in on_mnist} | {
        "shakespeare": options.shakespeare
    }
    names = [name for name in options.only if sources.get(name, True)]
    report(experiments[name](options) for name in names)


if __name__ == "__main__":
    main()
