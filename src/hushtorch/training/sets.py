"""From the data that `fit` and `predict` are given to sets of rows, where the model is."""

from collections.abc import Mapping
from typing import cast

from torch import Tensor, nn

from hushtorch.data import Examples
from hushtorch.errors import DataError, UsageError
from hushtorch.ranges import require_fraction
from hushtorch.tables.table import SharedTable
from hushtorch.training.dict_source import DictSource
from hushtorch.training.hosted import HostedDataset
from hushtorch.training.placement import Placement
from hushtorch.training.samples import BatchSource
from hushtorch.training.scaling import TableModel
from hushtorch.training.table_data import TableDataset

_Unseen = HostedDataset | TableDataset


def unseen_rows(
    model: nn.Module, data: object, label: str | None, test: object, is_labelled: bool = True
) -> HostedDataset | TableDataset | None:
    """The data, if it is of a kind that has stand-ins."""
    if isinstance(data, TableDataset):  # From the command.
        return data
    if isinstance(data, HostedDataset) and data._tables:
        tables, label = dict(data._tables), label or data._label
    elif isinstance(data, SharedTable):
        tables = {"train": data}
    elif isinstance(test, SharedTable):
        raise UsageError("test may be a table only if the training data is one")
    else:
        return data if isinstance(data, HostedDataset) else None
    if isinstance(test, SharedTable):
        tables["test"] = test
    elif not isinstance(test, int | float | None):
        raise UsageError("for a table, test must be another table, or a fraction to hold out")
    if not is_labelled and label:
        tables, label = {split: each.drop(label) for split, each in tables.items()}, None
    found = TableDataset(tables, label, model.encoding if isinstance(model, TableModel) else None)
    if isinstance(data, HostedDataset) and data.classes and label == data._label:
        found._use_classes(data.classes)
    return found


def pooled_tokens(
    model: nn.Module, data: HostedDataset, wants_test: bool
) -> list[dict[str, Tensor]]:
    """The owners' training rows, followed by any test rows, shared where the model is."""
    placement = Placement.of(model)
    placement = placement if placement.holders else data._placement()
    splits = [*data._tokens.parts][: 1 + wants_test]
    return [data._tokens.share(split, placement) for split in splits]


def data_sets(data: object) -> list[BatchSource]:
    splits = data._stand_ins().values() if isinstance(data, _Unseen) else [cast(Examples, data)]
    return [*map(BatchSource.of_examples, splits)]


def training_sets(data: object, test: object, seed: int) -> list[BatchSource]:
    """The training set, followed by the test set if there is one."""
    if isinstance(data, _Unseen):
        data._require_trainable()
    sets = data_sets(data) if isinstance(data, _Unseen) else [_labelled("data", data)]
    if isinstance(test, int | float):
        require_fraction("test", test)
        return sets[0].hold_out(test, int(seed), "test")
    if test is not None and isinstance(test, Mapping) != isinstance(data, Mapping):
        raise UsageError("test must be a dict if the data is one, and otherwise not, or a fraction")
    return sets if test is None else [sets[0], _labelled("test", test)]


def _labelled(name: str, data: object) -> BatchSource:
    match data:
        case BatchSource():  # From the command.
            return data
        case Mapping():
            return DictSource.of(name, data)
        case [Mapping(), *_]:
            raise UsageError(
                f"{name} must be one dict, whose tensors have a row for each sample. A collator "
                "makes that of a list of dicts, as in DataCollatorWithPadding(tokenizer)(rows)."
            )
        case Examples() if data and data.labels is not None:
            return BatchSource.of_examples(data)
        case [Tensor() as x, Tensor() as y] if x.ndim and y.ndim and len(x) == len(y) > 0:
            if not all(type(each) is not Tensor or each.isfinite().all() for each in (x, y)):
                raise DataError(f"{name} has NaN or infinity. Fill those in, or drop their rows.")
            return BatchSource.of_tensors(x.detach(), y.detach())
        case [Tensor() as x, Tensor() as y]:
            raise UsageError(
                f"{name} needs one target for each input, and at least one, but they have the "
                f"shapes {[*x.shape]} and {[*y.shape]}"
            )
    raise UsageError(
        f"{name} must be a pair of tensors, (x, y), a dict of them, or a split with labels, such "
        "as sy.data.load(file).train. For arrays, use torch.as_tensor."
    )


def place(
    model: nn.Module, sets: list[BatchSource], rows: _Unseen | None, shares: bool = True
) -> Placement:
    """Finds where to compute, and has any owners share their rows there."""
    tensors = [t for each in sets for t in each.tensors]
    placement = Placement.of(model, *tensors)
    if rows:
        placement = placement if placement.holders else rows._placement()
    if rows and shares:
        rows._share(sets, placement)
    return placement
