"""Waiting for the workers, and measuring what they send."""

import contextlib
from collections.abc import Iterator

from hushtorch.workers.messages import Traffic
from hushtorch.workers.network import open_meters, open_networks


def synchronize() -> None:
    """Waits until every worker has done all that it was told. Call it before reading a clock."""
    for network in list(open_networks):
        network.count(network.worker_ids)


@contextlib.contextmanager
def traffic() -> Iterator[Traffic]:
    """Counts the rounds and bytes of a block, for reading after it. Synchronizes at both ends."""
    synchronize()
    meter = Traffic()
    open_meters.append(meter)
    try:
        yield meter
        synchronize()
    finally:
        open_meters[:] = [other for other in open_meters if other is not meter]
