"""Waiting for the workers, and measuring what they send."""

import contextlib
from collections.abc import Iterator
from typing import Protocol

from hushtorch.errors import HushError
from hushtorch.runtime.coordinator.network import open_meters, open_networks
from hushtorch.runtime.transport.messages import Traffic
from hushtorch.runtime.weak import WeakSet


class _Deferred(Protocol):
    @property
    def handle(self) -> object:
        """Reading it starts the work."""


unfinished: WeakSet[_Deferred] = WeakSet()
"""Results whose last step waits for their first use. See Note [Lazy truncation]."""


def finish_deferred() -> None:
    while (result := unfinished.pop()) is not None:
        with contextlib.suppress(HushError):  # Its first use will raise that again.
            _ = result.handle


def synchronize() -> None:
    """Waits until every worker has done all that it was told. Call it before reading a clock."""
    finish_deferred()
    for network in list(open_networks):
        network.count(network.worker_ids)


@contextlib.contextmanager
def traffic() -> Iterator[Traffic]:
    """Counts the rounds and bytes of a block. It waits for the workers at both ends.

    Yields:
        The counts, which are complete once the block has ended.

    Examples:
        >>> x = sy.share(torch.tensor([2, 3]), alice, bob, crypto_provider=dealer)
        >>> with sy.traffic() as sent:
        ...     square = x * x
        >>> sent.rounds
        2
    """
    synchronize()
    meter = Traffic()
    open_meters.append(meter)
    try:
        yield meter
        synchronize()
    finally:
        open_meters[:] = [other for other in open_meters if other is not meter]
