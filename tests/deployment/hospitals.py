"""Three owners and one more aggregator, as real workers, and the same data for the simulator."""

import contextlib
import shutil

import hospital_code
import torch
from parties import Parties

import hushtorch as sy
from hushtorch import federated as fl

OWNERS, HOLDERS = ["north", "south", "east"], ["alice", "north"]
SIZES = {"north": 23, "south": 12, "east": 17}
SECURE = fl.SecureAggregation(*HOLDERS, quorum=2)
_CLASSES = ["ill", "unsure", "well"]
_USUAL = {"rounds": 3, "epochs": 2, "batch_size": 5, "lr": 0.1, "seed": 7}


def _samples(count, seed):
    """In 64ths, which a CSV file keeps exactly."""
    x = (torch.randn(count, 4, generator=torch.Generator().manual_seed(seed)) * 64).round() / 64
    return x, x[:, :3].argmax(1)


TRAIN = {owner: _samples(size, size) for owner, size in SIZES.items()}
TEST = {owner: _samples(9, size + 100) for owner, size in SIZES.items()}


def _data_of(owner):
    def own(*names):
        return {name: f"hospital_code:{name}" for name in names}

    common = {
        "path": "train.csv",
        "test": "test.csv",
        "label": "outcome",
        "classes": _CLASSES,
        "models": own("mlp", "busy", "scaled", "bucketed") | {"line": "log_reg", "small": "mlp"},
        "algorithms": own("Anchored", "Faulty", "Signs", "smoothed", "of_north"),
        "plans": own("totals", "squares", "vandal", "tattler", "moments", "huge"),
    }

    def pooled(owners, at_least):
        terms = {"policy": "aggregate", "holders": HOLDERS, "owners": owners, "at_least": at_least}
        return common | terms

    free = common | {"policy": "open"}

    # South alone has saved and listed things in its own way.
    def south(**keys):
        return keys if owner == "south" else {}

    shuffled = south(path="shuffled-train.csv", test="shuffled-test.csv", classes=_CLASSES[::-1])
    return {
        "shuffled": pooled(OWNERS, 2) | shuffled,
        "pinned": pooled(OWNERS, 2) | south(columns=[*"dcba"]),
        "unnamed": pooled(OWNERS, 3)
        | south(path="unnamed-train.csv", test="unnamed-test.csv", label=5),
        "rewritten": pooled(OWNERS, 2) | shuffled | south(plans={"squares": "own_code:squares"}),
        "healthy": pooled(OWNERS, 2)
        | {"path": "healthy-train.csv", "models": own("three_outputs")},
        "renamed": free | south(path="renamed-train.csv", test="renamed-test.csv"),
        "respelled": free | {"classes": [*_CLASSES, "fine"]} | south(classes=[*_CLASSES, "cured"]),
        "raw": pooled(OWNERS, 3) | {"path": "raw-train.csv", "test": "raw-test.csv"},
        "free": free | {"tags": ["#free"]},
        "asked": common | {"holders": HOLDERS},
        "pooled": pooled(OWNERS, 2) | {"tags": ["#pooled"]},
        "trio": pooled(OWNERS, 3),
        "pair": pooled(OWNERS[:2], 2) if owner != "east" else free,
    } | ({"patients": pooled(OWNERS[:2], 2)} if owner != "east" else {})


def in_raw_units(x):
    """An age, an income, a firm's turnover and a concentration."""
    return x * torch.tensor([16, 2**15, 2**30, 2**-10]) + torch.tensor([55, 45_000, 2**32, 2**-7])


def _write(path, columns, x, y):
    rows = ([*row, _CLASSES[label]] for row, label in zip(x.tolist(), y, strict=True))
    lines = [[*columns, "outcome"], *rows] if columns else rows
    path.write_text("\n".join(",".join(map(str, line)) for line in lines))


@contextlib.contextmanager
def running(root):
    workers = {owner: {"data": _data_of(owner)} for owner in OWNERS} | {"alice": {}}
    parties = Parties(root, workers, holders=HOLDERS)
    for owner in OWNERS:
        shutil.copy(hospital_code.__file__, root / owner)
        (root / owner / "own_code.py").write_text(
            "def squares(x): return x.square().sum(0).roll(2)"
        )
        for name, (x, y) in {"train": TRAIN[owner], "test": TEST[owner]}.items():
            _write(root / owner / f"{name}.csv", "abcd", x, y)
            _write(root / owner / f"shuffled-{name}.csv", "cDab", x[:, [2, 3, 0, 1]], y)
            _write(root / owner / f"unnamed-{name}.csv", "", x, y)
            _write(
                root / owner / f"healthy-{name}.csv", "abcd", x, y.clamp(min=int(owner == "south"))
            )
            _write(root / owner / f"renamed-{name}.csv", "abce", x, y)
            _write(root / owner / f"raw-{name}.csv", "abcd", in_raw_units(x), y)
    with parties:
        yield parties


def connect(parties, **options):
    return sy.connect(parties.cluster_file(), **options)


def first_model(factory=hospital_code.mlp):
    torch.manual_seed(1)
    return factory()


def train(workers, algorithm=None, model=None, **options):
    usual = _USUAL | {"data": "free", "model_name": "mlp", "deadline": 60}
    return fl.train(model or first_model(), workers, algorithm, **usual | options)


def simulate(algorithm=None, model=None, owners=OWNERS, clients=None, **options):
    clients = clients or fl.Clients({o: TRAIN[o] for o in owners}, {o: TEST[o] for o in owners})
    usual = _USUAL | {"batched": False}
    return fl.simulate(model or first_model(), clients, algorithm, **usual | options)


def gap(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return max(float((one - other).abs().max()) for one, other in pairs)
