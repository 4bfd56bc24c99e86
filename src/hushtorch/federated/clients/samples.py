"""One set of samples, by client, that is loaded a client at a time."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

from hushtorch.errors import DataError, DataWarning, UsageError
from hushtorch.federated.client_data import (
    LazySamples,
    Pair,
    Rows,
    Samples,
    as_lazy,
    as_tensor,
    size_of,
    subset_of,
)
from hushtorch.federated.history import ClientId
from hushtorch.wording import counted

Fetch: TypeAlias = Callable[[ClientId, Rows], Any]
"""It gives (x, y), or for a client that is a data set a `LazySamples`."""
EVERY_ROW = slice(None)


class SampleSet(Mapping[ClientId, Any]):
    """Each client's (x, y), or its data set. Treat them as read-only: they may be views.

    `fetch(client, rows)` loads some of a client's samples. `overlap` is how many of the samples
    after each one repeat a part of it, as sliding windows over a text do.
    """

    def __init__(self, sizes: Mapping[ClientId, int], fetch: Fetch, overlap: int = 0) -> None:
        self._sizes, self.fetch, self.overlap = sizes, fetch, overlap

    @property
    def sizes(self) -> Mapping[ClientId, int]:
        """How many samples each client has. It loads none."""
        return MappingProxyType(self._sizes)

    def __getitem__(self, client: ClientId) -> Any:
        if client not in self._sizes:
            raise KeyError(client)
        return self.fetch(client, EVERY_ROW)

    def __iter__(self) -> Iterator[ClientId]:
        return iter(self._sizes)

    def __len__(self) -> int:
        return len(self._sizes)

    # Mapping's own versions of these would load the samples.
    def __contains__(self, client: object) -> bool:
        return client in self._sizes

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def only(self, clients: Iterable[ClientId]) -> "SampleSet":
        """Selects some of the clients.

        Args:
            clients: Their ids. Unknown ones are ignored.

        Returns:
            A view of their samples.
        """
        sizes = {client: self._sizes[client] for client in clients if client in self._sizes}
        return SampleSet(sizes, self.fetch, self.overlap)

    def mapped(self, transform: Callable[[Tensor], Tensor]) -> "SampleSet":
        """Transforms the inputs of this set alone.

        Args:
            transform: Is applied to a client's x whenever it is loaded, or to each batch's x.

        Returns:
            A view of the transformed samples.
        """

        def fetch(client: ClientId, rows: Rows) -> Samples:
            if isinstance(samples := self.fetch(client, rows), LazySamples):
                return replace(samples, transforms=(*samples.transforms, transform))
            return transform(samples[0]), samples[1]

        return SampleSet(self._sizes, fetch, self.overlap)

    def summary(self, with_samples: bool = True) -> str:
        """Describes this set alone.

        Args:
            with_samples: False leaves out the number of samples.

        Returns:
            Text such as "3 clients with 50 samples".
        """
        clients, total = counted(len(self), "client"), sum(self._sizes.values())
        return f"{clients} with {counted(total, 'sample')}" if with_samples else clients

    def __repr__(self) -> str:
        return f"Samples({self.summary()})"


def as_samples(source: Mapping[Any, Any], name: str) -> SampleSet:
    """Checks a user's mapping, a client at a time, and leaves out clients with no samples."""
    if isinstance(source, SampleSet):
        samples = source
    elif isinstance(source, Mapping):

        def fetch(client: ClientId, rows: Rows) -> Samples:
            own = _checked(source[client], client, name)
            return own if rows is EVERY_ROW else subset_of(own, rows)

        known = getattr(source, "sizes", None)
        samples = SampleSet(_checked_sizes(source, name) if known is None else dict(known), fetch)
    else:
        raise UsageError(
            f"the {name} clients must be a mapping of each id to (x, y) or a data set, not a "
            f"{type(source).__name__}. To divide a data set among clients, call partition."
        )
    if not (empty := [client for client, size in samples.sizes.items() if not size]):
        return samples
    warnings.warn(
        f"skipped {quoted_clients(empty)}, with no samples in the {name} set",
        DataWarning,
        stacklevel=3,
    )
    return samples.only(client for client, size in samples.sizes.items() if size)


def quoted_clients(clients: Sequence[ClientId]) -> str:
    if len(clients) == 1:
        return f"client {clients[0]!r}"
    shown = ", ".join(map(repr, clients[:3])) + ", ..." * (len(clients) > 3)
    return f"{len(clients):,} clients ({shown})"


def as_pair(value: Any, subject: str) -> Pair:
    try:
        if not isinstance(value, tuple | list):
            raise TypeError(f"it is a {type(value).__name__}")
        x, y = map(as_tensor, value)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"{subject} must be a pair of tensors or numbers, (x, y): {error}"
        ) from None
    return x, y


def _checked(value: Any, client: ClientId, name: str) -> Samples:
    subject = f"client {client!r} of the {name} set"
    if (lazy := as_lazy(value, subject)) is not None:
        return lazy
    x, y = as_pair(value, subject)
    if x.ndim == 0 or y.ndim == 0 or len(x) != len(y):
        raise DataError(
            f"client {client!r} of the {name} set has x of shape {tuple(x.shape)} and y of shape "
            f"{tuple(y.shape)}. Both need one row for each sample."
        )
    return x, y


def _checked_sizes(source: Mapping[Any, Any], name: str) -> dict[ClientId, int]:
    sizes: dict[ClientId, int] = {}
    for client in source:
        if not isinstance(client, str | int | np.integer):
            raise UsageError(f"a client's id must be a string or an integer, not {client!r}")
        key = client if isinstance(client, str | int) else int(client)
        sizes[key] = size_of(_checked(source[client], key, name))
    return sizes
