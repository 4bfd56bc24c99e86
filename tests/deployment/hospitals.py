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
        "models": own("mlp", "busy") | {"line": "log_reg", "small": "mlp"},
        "algorithms": own("Anchored", "Faulty", "smoothed"),
        "plans": own("totals", "squares", "vandal", "tattler"),
    }

    def pooled(owners, at_least):
        terms = {"policy": "aggregate", "holders": HOLDERS, "owners": owners, "at_least": at_least}
        return common | terms

    free = common | {"policy": "open"}
    return {
        "free": free | {"tags": ["#free"]},
        "asked": common | {"holders": HOLDERS},
        "pooled": pooled(OWNERS, 2) | {"tags": ["#pooled"]},
        "trio": pooled(OWNERS, 3),
        "pair": pooled(OWNERS[:2], 2) if owner != "east" else free,
    } | ({"patients": pooled(OWNERS[:2], 2)} if owner != "east" else {})


@contextlib.contextmanager
def running(root):
    workers = {owner: {"data": _data_of(owner)} for owner in OWNERS} | {"alice": {}}
    parties = Parties(root, workers, holders=HOLDERS)
    for owner in OWNERS:
        shutil.copy(hospital_code.__file__, root / owner)
        for name, (x, y) in {"train": TRAIN[owner], "test": TEST[owner]}.items():
            rows = ([*row, _CLASSES[label]] for row, label in zip(x.tolist(), y, strict=True))
            lines = [["a", "b", "c", "d", "outcome"], *rows]
            text = "\n".join(",".join(map(str, line)) for line in lines)
            (root / owner / f"{name}.csv").write_text(text)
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


def simulate(algorithm=None, model=None, owners=OWNERS, **options):
    clients = fl.Clients({each: TRAIN[each] for each in owners}, {o: TEST[o] for o in owners})
    usual = _USUAL | {"batched": False}
    return fl.simulate(model or first_model(), clients, algorithm, **usual | options)


def gap(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return max(float((one - other).abs().max()) for one, other in pairs)
