"""A population of clients: what each trains on, and what the model is scored on."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hushtorch.data.encoding import Encoding
from hushtorch.errors import DataError, UsageError
from hushtorch.federated.client_data import Rows, as_lazy, as_tensor, with_lists_as_items
from hushtorch.federated.clients.samples import SampleSet, as_samples
from hushtorch.federated.history import ClientId
from hushtorch.federated.rng import generator_for
from hushtorch.ranges import require_count, require_fraction

_FACTS = (
    *("hierarchies", "classes", "class_names", "columns", "vocabulary", "dataset", "inferred"),
    "encoding",
)
"""What a split or a transform passes on unchanged."""


class Clients(SampleSet):
    """A read-only mapping of each client's id to its training (x, y), with the sets to score on.

    The arguments become attributes, and each set has `sizes`. A mapping that loads on demand stays
    lazy, but it is read once to count the samples unless it has a `sizes` of its own.

    Args:
        train: Maps each client's id to what it trains on: (x, y), or a map-style data set.
        test: The same, for testing.
        val: The same, for validation.
        held_out: The same, for clients that never train.
        hierarchies: Each client's group, for `write_metrics`.
        classes: How many there are. By default it is counted, if the labels are in memory.
        class_names: The name of each class.
        columns: For a table, the name of each feature.
        vocabulary: For text, the token that each number in x stands for.
        dataset: Which of LEAF's sets the samples are like, if any.
        inferred: Which of "classes", "vocabulary" and "schema" were read from the samples, and not
            given.
        encoding: For a table, how its columns became the features.

    Raises:
        DataError: If no client has samples, or a client's x and y do not match.
        UsageError: If a set is not a mapping, or a client both trains and is held out.
    """

    def __init__(
        self,
        train: Mapping[Any, Any],
        test: Mapping[Any, Any] | None = None,
        *,
        val: Mapping[Any, Any] | None = None,
        held_out: Mapping[Any, Any] | None = None,
        hierarchies: Mapping[ClientId, str] | None = None,
        classes: int | None = None,
        class_names: Sequence[str] | None = None,
        columns: Sequence[str] | None = None,
        vocabulary: Sequence[str] | None = None,
        dataset: str | None = None,
        inferred: Sequence[str] = (),
        encoding: Encoding | None = None,
    ) -> None:
        sets = [with_lists_as_items(each, train) for each in (train, test, val, held_out)]
        train, test, val, held_out = sets
        samples = as_samples(train, "train")
        if not samples:
            raise DataError("no client has any samples to train on")
        super().__init__(samples._sizes, samples.fetch, samples.overlap)
        self.test = None if test is None else as_samples(test, "test") or None
        self.val = None if val is None else as_samples(val, "val") or None
        self.held_out = None if held_out is None else as_samples(held_out, "held_out") or None
        for client in self.held_out or ():
            if client in self:
                raise UsageError(f"client {client!r} cannot both train and be held out")
        self.hierarchies = dict(hierarchies or {})
        self.class_names = None if class_names is None else tuple(class_names)
        if classes is not None:
            require_count("classes", classes)
        known = classes or len(self.class_names or ())
        self.classes = known or _classes(train, test, val, held_out)
        self.columns = None if columns is None else tuple(columns)
        self.vocabulary = None if vocabulary is None else tuple(vocabulary)
        self.dataset, self.inferred, self.encoding = dataset, tuple(inferred), encoding

    def split(self, test_fraction: float = 0.1, by: str = "sample", seed: int = 0) -> "Clients":
        """Sets some samples aside for testing.

        Args:
            test_fraction: How much to set aside.
            by: "sample" takes a part of each client's samples, and "user" takes whole clients.
            seed: Fixes the choice.

        Returns:
            New clients, with a `test` set.

        Raises:
            UsageError: If there is a test set already, or an argument is invalid.
            DataError: If there are too few clients or samples to split.
        """
        require_fraction("test_fraction", test_fraction)
        require_count("seed", seed, least=0)
        if self.test is not None:
            raise UsageError("these clients have a test set already, so they need no split")
        if by == "sample":
            train, test = _split_by_sample(self, test_fraction, seed)
        elif by == "user":
            train, test = _split_by_user(self, test_fraction, seed, "test")
        else:
            raise UsageError(f'by must be "sample" or "user", not {by!r}')
        return self._with(train, test, self.val, self.held_out)

    def hold_out(self, fraction: float, seed: int = 0) -> "Clients":
        """Moves some clients to `held_out`, and drops their test and val samples.

        Args:
            fraction: The fraction of the clients to move.
            seed: Fixes the choice.

        Returns:
            New clients.

        Raises:
            UsageError: If some are held out already, or the fraction is out of range.
        """
        require_fraction("fraction", fraction)
        if self.held_out is not None:
            raise UsageError("some of these clients are held out already")
        train, held = _split_by_user(self, fraction, seed, "held_out")
        test, val = (
            None if part is None else part.only(client for client in part if client not in held)
            for part in (self.test, self.val)
        )
        return self._with(train, test, val, held)

    def transformed(self, transform: Callable[[Tensor], Tensor]) -> "Clients":
        """Transforms the inputs of every set.

        Args:
            transform: Is applied to a client's x whenever it is loaded.

        Returns:
            New clients.
        """
        test, val, held_out = (
            None if part is None else part.mapped(transform)
            for part in (self.test, self.val, self.held_out)
        )
        return self._with(self.mapped(transform), test, val, held_out)

    def _with(
        self,
        train: SampleSet,
        test: SampleSet | None,
        val: SampleSet | None,
        held_out: SampleSet | None,
    ) -> "Clients":
        facts = {name: getattr(self, name) for name in _FACTS}
        return Clients(train, test, val=val, held_out=held_out, **facts)

    def description(self, with_samples: bool = True) -> str:
        """Describes every set.

        Args:
            with_samples: False leaves out the numbers of samples, for differential privacy.

        Returns:
            One line of text.
        """
        others = {"test": self.test, "val": self.val, "held_out": self.held_out}
        parts = [self.summary(with_samples)]
        parts += [f"{name}: {each.summary(with_samples)}" for name, each in others.items() if each]
        if self.classes is not None:
            parts.append(f"{self.classes:,} classes")
        return "; ".join(parts)

    def __repr__(self) -> str:
        return f"Clients({self.description()})"


def _classes(*sources: Mapping[Any, Any] | None) -> int | None:
    largest = -1
    for source in filter(None, sources):
        if not isinstance(source, dict):
            return None
        for client, samples in source.items():
            if as_lazy(samples, f"client {client!r}") is not None:
                return None
            if len(y := as_tensor(samples[1])):
                if y.is_floating_point() or y.is_complex():
                    return None
                largest = max(largest, int(y.max()))
    return largest + 1 if largest >= 0 else None


def _split_by_user(
    samples: SampleSet, fraction: float, seed: int, purpose: str
) -> tuple[SampleSet, SampleSet]:
    """The clients that stay and those that are set aside, each in their original order."""
    if len(samples) < 2:
        raise DataError("there is only one client, so none can be set aside")
    count = min(max(round(fraction * len(samples)), 1), len(samples) - 1)
    ranks = generator_for(seed, purpose).permutation(len(samples)).tolist()
    aside = {client for client, rank in zip(samples, ranks, strict=True) if rank < count}
    stay = samples.only(client for client in samples if client not in aside)
    return stay, samples.only(client for client in samples if client in aside)


def _split_by_sample(samples: SampleSet, fraction: float, seed: int) -> tuple[SampleSet, SampleSet]:
    """A client that is too small to split keeps all its samples for training."""
    gap = samples.overlap
    train_sizes, test_sizes = dict(samples.sizes), {}
    for client, size in samples.sizes.items():
        if (usable := size - gap) >= 2:
            test_sizes[client] = min(max(round(fraction * usable), 1), usable - 1)
            train_sizes[client] = usable - test_sizes[client]
    if not test_sizes:
        raise DataError(
            f"no client has the {gap + 2} samples that a split by sample needs. Split by user."
        )

    def order(client: ClientId) -> Tensor:
        size = samples.sizes[client]
        if gap:  # Windows stay in order, and those that touch both sides are dropped.
            return torch.arange(size)
        return torch.from_numpy(generator_for(seed, "split", str(client)).permutation(size))

    def fetch_train(client: ClientId, rows: Rows) -> Any:
        return samples.fetch(client, order(client)[: train_sizes[client]][rows])

    def fetch_test(client: ClientId, rows: Rows) -> Any:
        return samples.fetch(client, order(client)[-test_sizes[client] :][rows])

    return SampleSet(train_sizes, fetch_train, gap), SampleSet(test_sizes, fetch_test, gap)
