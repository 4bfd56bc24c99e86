"""The model and the data that the flags name, checked against each other before any sharing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from hushtorch import data
from hushtorch.cli import models
from hushtorch.cli.options import flag
from hushtorch.cli.printing import note
from hushtorch.cli.train import sources
from hushtorch.cli.train.settings import TrainFlags
from hushtorch.cli.user_code import reporting, shape_text
from hushtorch.data.encoding import Encoding
from hushtorch.deployment.connection import Cluster
from hushtorch.errors import DataError, UsageError
from hushtorch.extras import require_extra
from hushtorch.training.hosted import HostedDataset
from hushtorch.training.loop import EpochRecord
from hushtorch.training.placement import Placement
from hushtorch.training.samples import BatchSource, digest
from hushtorch.training.scaling import Scaler
from hushtorch.training.table_data import TableDataset
from hushtorch.training.task import class_weights, weighted_sum
from hushtorch.wording import listed, some_of
from hushtorch.zoo.weights import Weights, read_weights

LOSSES: dict[str, Callable[..., Tensor]] = {
    "mse": functional.mse_loss,
    "cross-entropy": functional.cross_entropy,
}
_MOST_CLASSES_FOR_AUC = 10
"""Unless it is asked for, as each class costs two sorts of the test set."""
_HUB_PREFIX = "hf:"


@dataclass
class Job:
    flags: TrainFlags
    model: nn.Module
    loss: str
    classes: tuple[str, ...]
    """The name of each output. It is empty for regression."""
    columns: tuple[str, ...] | None
    train: BatchSource | None
    test: BatchSource | None
    hosted: HostedDataset | TableDataset | None
    """If there is one, the sets are its stand-ins until the owners share their rows."""
    weights: Weights | None
    encoding: Encoding | None
    label: str | None
    test_labels: list[str] | None
    digest: str | None
    """These two are of the data as it was read."""
    standardised: set[str] = field(default_factory=set)
    """Which of the "inputs" and the "targets" are. `units.py` sets this and the next two."""
    scalers: dict[str, Scaler] = field(default_factory=dict)
    means: Tensor | None = None
    """What fills the gaps."""
    class_weights: Tensor | None = None
    first_loss: float = 0.0
    """An item's loss before any training."""
    in_the_clear: EpochRecord | None = None

    @property
    def sets(self) -> list[BatchSource]:
        return [each for each in (self.train, self.test) if each]

    @property
    def is_regression(self) -> bool:
        return not self.classes

    @property
    def measures_auc(self) -> bool:
        """Not unasked where a released version ran, and an owner may have approved its plan."""
        flags, is_shared_table = self.flags, isinstance(self.hosted, TableDataset)
        is_usual = is_shared_table or bool(self.encoding and not flags.is_private)
        is_cheap = 1 < len(self.classes) <= _MOST_CLASSES_FOR_AUC
        return bool(flags.auc or (is_usual and is_cheap and not flags.no_auc))

    def summed_loss(self, outputs: Tensor, targets: Tensor, mask: Tensor | None = None) -> Tensor:
        """The targets are one-hot, or for regression a column."""
        targets = targets.to(outputs.dtype)
        if mask is None and self.class_weights is None:
            return LOSSES[self.loss](outputs, targets, reduction="sum")
        losses = LOSSES[self.loss](outputs, targets, reduction="none").reshape(len(targets), -1)
        weights = None if self.class_weights is None else targets @ self.class_weights
        return weighted_sum(losses.sum(1), mask, weights)

    def weigh_classes(self, placement: Placement) -> None:
        """Comes after any sharing, as "balanced" counts the labels."""
        if self.flags.class_weight and (train := self.train) and train.targets is not None:
            one_hot = (
                train.targets
                if self.hosted
                else functional.one_hot(train.targets, train.one_hot or 0)
            )
            weights = class_weights(self.flags.class_weight, one_hot.float(), train.mask)
            self.class_weights = placement.put(weights)


def prepare(flags: TrainFlags, cluster: Cluster | None) -> Job:
    weights, hosted = _read_weights(flags), None
    if weights and weights.task == "regression" and not flags.classes:
        flags.task = flags.task or "regression"
    asked = flags.classes or (weights.classes if weights and not flags.train else None)
    _check_task(flags, weights)
    if cluster and flags.hosted:
        hosted = sources.open_hosted(flags, cluster, weights, asked)
        _check_task(flags, weights)  # The owners' configs may have settled it.
        if flags.train:
            hosted._require_trainable()
    splits = hosted._stand_ins() if hosted else vars(sources.read_files(flags, weights, asked))
    spec, sets = flags.model_spec, _choose_items(flags, splits)
    for items in sets.values():
        items.shape = models.input_shape(spec, items.shape)
    if (flags.predictions or flags.auc) and "test" not in sets:
        needy = "--predictions" if flags.predictions else "--auc"
        raise UsageError(f"{needy} needs a test set: pass --test-data or --test-fraction")
    if not flags.train and not flags.predictions and sets["test"].targets is None:
        note("There are no labels to score. To see the predictions, pass --predictions FILE.csv.")
    examples = next(iter(sets.values())).examples
    assert examples

    torch.manual_seed(flags.seed)
    is_regression = flags.task == "regression"
    model, classes = (_regressor if is_regression else _classifier)(flags, weights, sets)
    _start_from(weights, model, flags)
    if hosted and hosted.classes:
        hosted._use_classes(classes)
    if isinstance(flags.class_weight, list) and len(flags.class_weight) != len(classes):
        raise UsageError(f"--class-weight needs a weight for each of {listed(classes)}, in order")
    columns = examples.columns or (weights.columns if weights else None)
    encoding = sources.encoding_of(hosted, examples, weights)
    if cluster and flags.hosted_weights and encoding and not encoding.is_plain:
        sources.require_same_inputs(flags, cluster, encoding.names)
    return Job(
        flags,
        model,
        "mse" if is_regression else flags.loss or spec.loss,
        classes,
        columns,
        sets.get("train"),
        sets.get("test"),
        hosted,
        weights,
        encoding,
        examples.label if examples.labels is not None else None,
        test_labels=sets["test"].label_names if "test" in sets and not hosted else None,
        digest=None if hosted or not flags.train else digest([*sets.values()], classes, columns),
    )


def _check_task(flags: TrainFlags, weights: Weights | None) -> None:
    if flags.task == "regression":
        for name in [each for each in ("classes", "class_weight", "auc") if getattr(flags, each)]:
            raise UsageError(f"{flag(name)} is for classes, and the task is regression")
        if flags.loss == "cross-entropy":
            raise UsageError("cross-entropy is for classes, and the task is regression")
    learned = weights and ("regression" if weights.task == "regression" else weights.classes)
    if learned and not flags.train and (learned == "regression") != (flags.task == "regression"):
        raise UsageError(
            f"{flags.load} was trained for another task: leave --task and --classes out"
        )


def _regressor(
    flags: TrainFlags, weights: Weights | None, sets: dict[str, BatchSource]
) -> tuple[nn.Module, tuple[str, ...]]:
    first = next(iter(sets.values()))
    model = models.new_model(flags.model_spec, 1, first.shape)
    if (count := _count_outputs(model, first, flags)) != 1:
        raise UsageError(f"{flags.model} has {count} outputs, and a regression needs one")
    for items in sets.values():
        items.targets = None if items.targets is None else items.targets[:, None]
    return model, ()


def _classifier(
    flags: TrainFlags, weights: Weights | None, sets: dict[str, BatchSource]
) -> tuple[nn.Module, tuple[str, ...]]:
    """Also gives the name of each output, and numbers the sets' labels by those."""
    spec, first = flags.model_spec, next(iter(sets.values()))
    assert first.examples
    names = _output_names(flags, weights, first.examples.classes or None, [*sets.values()])
    if flags.train and names and len(names) < 2:
        raise DataError(f"every label is {names[0]!r}: training needs two classes or more")
    model = models.new_model(spec, len(names or first.examples.classes) or None, first.shape)
    if weights and not names and (count := weights.other_outputs(model)):
        model = models.new_model(spec, count, first.shape)
    count = _count_outputs(model, first, flags)
    if names and count != len(names):
        raise DataError(
            f"{flags.model} has {count} outputs, but there are {len(names)} classes "
            f"({some_of(names)}). Change its last layer, or name every output with --classes."
        )
    classes = names or tuple(map(str, range(count)))
    for name, items in sets.items():
        items.targets = _outputs_for(items, classes)
        items.one_hot = len(classes) if name == "train" else None
    return model, classes


def _read_weights(flags: TrainFlags) -> Weights | None:
    source = flags.load
    if not source or flags.hosted_weights:
        return None
    if source.startswith(_HUB_PREFIX):
        require_extra("train", "huggingface_hub")
        from huggingface_hub import hf_hub_download

        with reporting(f"cannot fetch model.safetensors from {source!r}"):
            source = hf_hub_download(source.removeprefix(_HUB_PREFIX), "model.safetensors")
    return read_weights(Path(source))


def _choose_items(flags: TrainFlags, splits: dict[str, data.Examples]) -> dict[str, BatchSource]:
    """A "train" set, a "test" set, or both in that order."""
    sets = {
        name: BatchSource.of_examples(each) for name, each in splits.items() if each is not None
    }
    if not flags.train:
        sets = {"test": sets["test" if "test" in sets else "train"]}
    elif "train" not in sets:
        raise DataError(f"{flags.source!r} has a test set, but nothing to train on")
    elif "test" not in sets and (fraction := flags.test_fraction):
        whole = sets["train"]
        sets["train"], sets["test"] = whole.hold_out(fraction, flags.seed, "--test-fraction")
        note(
            f"There is no test set, so {len(sets['test']):,} of the {len(whole):,} items are held "
            f"out (--test-fraction {fraction}, --seed {flags.seed})."
        )
    for name, most in [("train", flags.train_items), ("test", flags.test_items)]:
        if most and name in sets:
            sets[name] = sets[name].split(most, flags.seed)[0]
    return sets


def _count_outputs(model: nn.Module, items: BatchSource, flags: TrainFlags) -> int:
    inputs, _ = items.batch(torch.arange(min(2, len(items))))
    subject = f"{flags.model} cannot take inputs of {shape_text(items.shape)}"
    with reporting(subject), torch.no_grad():
        logits = model.eval()(inputs)
    if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != len(inputs):
        found = list(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise UsageError(
            f"{flags.model} must give a row of class scores for each item, but for "
            f"{len(inputs)} items it gave {found}"
        )
    return logits.shape[1]


def _start_from(weights: Weights | None, model: nn.Module, flags: TrainFlags) -> None:
    if flags.train and not any(each.requires_grad for each in model.parameters()):
        raise UsageError(f"{flags.model} has no parameters to train")
    if weights and (layer := weights.load_into(model, fresh_last_layer=flags.train)):
        note(f"The last layer, {layer}, starts afresh: the weights have another number of classes.")
    if flags.is_untrained and not flags.train:
        note("The weights are random, so only the costs mean anything. Pass --load for others.")


def _output_names(
    flags: TrainFlags, weights: Weights | None, own: tuple[str, ...] | None, sets: list[BatchSource]
) -> tuple[str, ...] | None:
    """The class that each output stands for, which is never guessed. None means its number."""
    learned = weights.classes if weights else None
    if flags.classes:
        _require_no_swap(own or (), learned or ())
        return own
    if learned and {name for each in sets for name in each.label_names or ()} <= set(learned):
        return learned
    if learned:
        note(f"The weights were trained on other classes: {some_of(learned)}.")
    return own if flags.train or flags.is_untrained or flags.dataset in data.NAMES else None


def _outputs_for(items: BatchSource, classes: Sequence[str]) -> Tensor | None:
    """Each item's output, found by its label's name."""
    if (names := items.label_names) is None:
        return None
    outputs = {name: number for number, name in enumerate(classes)}
    if unknown := sorted({*names} - outputs.keys()):
        raise DataError(
            f"the labels {some_of([*map(repr, unknown)])} match none of the model's "
            f"{len(classes)} outputs, which are known as {some_of(classes)}. "
            "Pass --classes with the name of each output, in order."
        )
    return torch.tensor([outputs[name] for name in names])


def _require_no_swap(asked: Sequence[str], learned: Sequence[str]) -> None:
    if len(asked) != len(learned):
        return
    for number, name in enumerate(asked):
        if name in learned and learned[number] != name:
            raise DataError(
                f"--classes makes {name!r} output {number}, but the weights were trained with it "
                f"as output {learned.index(name)}. Leave --classes out."
            )
