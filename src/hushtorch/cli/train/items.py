"""The training and test sets, as the model needs them."""

import contextlib
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hushtorch import data
from hushtorch.cli.printing import note
from hushtorch.cli.train.losses import one_hot_of
from hushtorch.cli.train.settings import Settings
from hushtorch.errors import DataError
from hushtorch.zoo.weights import Weights


@dataclass(frozen=True)
class Items:
    examples: data.Examples
    rows: Tensor
    """The examples that are in use."""
    shape: tuple[int, ...]
    outputs: Tensor | None = None
    """The model's output for each of the examples' class numbers, once that is known."""

    @staticmethod
    def of(examples: data.Examples) -> "Items":
        return Items(examples, torch.arange(len(examples)), examples.shape)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def label_names(self) -> list[str] | None:
        labels = self.examples.labels
        if labels is None:
            return None
        return [self.examples.classes[number] for number in labels[self.rows].tolist()]

    def batch(self, places: Tensor) -> tuple[Tensor, Tensor | None]:
        inputs, labels = self.examples.batch(self.rows[places])
        if labels is not None and self.outputs is not None:
            labels = self.outputs[labels]
        return inputs.reshape(len(places), *self.shape), labels

    def training_batch(self, places: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        """The inputs, and one-hot targets."""
        inputs, labels = self.batch(places)
        assert labels is not None
        return inputs, one_hot_of(labels, classes)

    def split(self, count: int, seed: int) -> tuple["Items", "Items"]:
        """A sample and the rest, each in the data's order. The first items may be all one class."""
        rows = self.rows[torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))]
        sample, rest = rows[:count].sort().values, rows[count:].sort().values
        return replace(self, rows=sample), replace(self, rows=rest)


def choose_items(settings: Settings, splits: data.Splits) -> dict[str, Items]:
    """A "train" set, a "test" set, or both in that order."""
    found = {"train": splits.train, "test": splits.test}
    sets = {name: Items.of(examples) for name, examples in found.items() if examples is not None}
    if not settings.train:
        sets = {"test": sets["test" if "test" in sets else "train"]}
    elif "train" not in sets:
        raise DataError(f"{settings.source!r} has a test set, but nothing to train on")
    elif "test" not in sets and settings.test_fraction:
        sets["test"], sets["train"] = _hold_out(sets["train"], settings)
    for name, limit in [("train", settings.train_items), ("test", settings.test_items)]:
        if limit and name in sets:
            sets[name] = sets[name].split(limit, settings.seed)[0]
    return {name: sets[name] for name in found if name in sets}


def read_splits(settings: Settings, weights: Weights | None) -> data.Splits:
    learned = weights.classes if weights and not settings.train else None
    columns = weights.columns if weights else None

    def load(labelled: bool, columns: tuple[str, ...] | None) -> data.Splits:
        return data.load(
            settings.source,
            data_dir=settings.data_dir,
            test=settings.test_data,
            label=settings.label,
            classes=settings.classes or learned,
            image_size=settings.image_size,
            decimal=settings.decimal,
            labelled=labelled,
            columns=columns,
        )

    try:
        return load(not settings.unlabelled, columns)
    except DataError:
        if columns and not (settings.train or settings.test or settings.label):
            with contextlib.suppress(DataError):
                table = load(labelled=False, columns=None).train
                if table and set(table.columns or ()) == set(columns):
                    note("The table has only the columns that the weights take, so no labels.")
                    return load(labelled=False, columns=columns)
        raise


def _hold_out(items: Items, settings: Settings) -> tuple[Items, Items]:
    count = max(1, round(len(items) * settings.test_fraction))
    if count >= len(items):
        raise DataError(
            f"holding out {count} of {len(items)} items for testing leaves none to train on: "
            "lower --test-fraction"
        )
    note(
        f"There is no test set, so {count:,} of the {len(items):,} items are held out "
        f"(--test-fraction {settings.test_fraction}, --seed {settings.seed})."
    )
    return items.split(count, settings.seed)
