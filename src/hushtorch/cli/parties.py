"""Where the numbers live: in floating point, in fixed point, or as shares among workers."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Protocol

from hushtorch.cli.settings import Settings
from hushtorch.tensors.conversions import decrypt, fix_precision, float_precision, share
from hushtorch.tensors.modules import Target, tensors_of
from hushtorch.tensors.shared import SharedTensor
from hushtorch.workers.cluster import local_cluster
from hushtorch.workers.virtual import VirtualWorker
from hushtorch.workers.worker import Worker


class Hide(Protocol):
    def __call__(self, target: Target, /) -> Target: ...


@contextlib.contextmanager
def hiding(settings: Settings) -> Iterator[Hide]:
    """Starts the workers, if any. Yields what takes a plain tensor or module to them."""
    if settings.public:
        yield in_the_clear
        return
    encode: Hide = functools.partial(fix_precision, precision_bits=settings.precision_bits)
    if settings.fp_only:
        yield encode
        return
    with _workers(settings) as (dealer, *holders):
        yield lambda target: share(
            encode(target), *holders, crypto_provider=dealer, protocol=settings.protocol
        )


def in_the_clear(target: Target) -> Target:
    return target


def reveal(target: Target) -> Target:
    is_shared = any(isinstance(tensor, SharedTensor) for tensor in tensors_of(target))
    return decrypt(target) if is_shared else float_precision(target)


def _workers(settings: Settings) -> contextlib.AbstractContextManager[Sequence[Worker]]:
    ids = ["dealer", *(f"holder{number + 1}" for number in range(settings.holders))]
    if settings.virtual:
        return contextlib.nullcontext([VirtualWorker(id=each) for each in ids])
    return local_cluster(
        *ids, latency_ms=settings.latency_ms, bandwidth_mbps=settings.bandwidth_mbps
    )
