"""Reads the owners' replies to a job. None is trusted to be what its sender says that it is."""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import msgspec
import torch
from torch import Tensor

from hushtorch.federated.aggregation.accumulators import LOSS
from hushtorch.federated.aggregation.rows import Sums
from hushtorch.federated.client_data import Pair
from hushtorch.federated.compression import Compressor
from hushtorch.federated.remote import wire
from hushtorch.runtime.aten.specs import DTYPES
from hushtorch.runtime.coordinator.rpc import Replies
from hushtorch.runtime.transport.base import unexpected
from hushtorch.runtime.transport.messages import WorkerId

Compression: TypeAlias = tuple[Compressor, int]
"""A run's compressor, and its number of weights."""


@dataclass
class DispatchResult:
    replies: Replies[wire.JobReply]
    counted: list[WorkerId] = field(default_factory=list)
    """The owners whose reports are in `reports` or in `sums`."""
    spec: wire.ReportSpec | None = None
    reports: dict[WorkerId, dict[str, Tensor]] = field(default_factory=dict)
    """Each owner's parts, as [1, numbers]."""
    bytes_written: dict[WorkerId, int] = field(default_factory=dict)
    """The size of each report as it came. As in LEAF, the loss is not counted."""
    predictions: dict[WorkerId, Pair] = field(default_factory=dict)
    """Each owner's outputs and labels, if it sent them."""
    sums: Sums | None = None
    """The secure sum, in place of `reports`."""
    shortfall: str | None = None
    """Why there is no usable result, if there is none."""


def read_reports(
    replies: Replies[wire.JobReply], compression: Compression | None
) -> DispatchResult:
    """Accepts the well-formed reports that have the commonest layout."""
    result, encode = DispatchResult(replies), msgspec.msgpack.encode
    specs = {owner: reply.spec for owner, (reply, _) in replies.given.items() if reply.spec}
    commonest = collections.Counter(map(encode, specs.values())).most_common(1)
    for owner, spec in specs.items():
        reply, tensors = replies.given[owner]
        is_usual = encode(spec) == commonest[0][0] and is_sound(spec)
        is_real = is_usual and reply.samples and not any(map(torch.is_complex, tensors))
        if is_real and _read_report(compression, owner, spec, reply, [*tensors], result):
            result.spec = spec
            result.counted.append(owner)
        else:
            replies.errors[owner] = unexpected(owner)
    return result


def _read_report(
    compression: Compression | None,
    owner: WorkerId,
    spec: wire.ReportSpec,
    reply: wire.JobReply,
    tensors: list[Tensor],
    into: DispatchResult,
) -> bool:
    """False if the tensors are not what the reply says."""
    counts = {name: 1 + (name in reply.compressed) for name in spec.lengths}
    if len(tensors) != sum(counts.values()) + 2 * reply.has_outputs:
        return False
    parts, written = {}, 0
    for name, length in spec.lengths.items():
        own, tensors = tensors[: counts[name]], tensors[counts[name] :]
        written += 0 if name == LOSS else sum(each.nbytes for each in own)
        if not own[1:] and own[0].shape == (1, length):
            parts[name] = own[0]
        elif own[1:] and compression and compression[1] == length:
            if not compression[0]._is_valid(own, length):
                return False
            parts[name] = compression[0]._decode(own, length)
        else:
            return False
    if "totals" in parts and not spec.is_training and not _are_scores(parts["totals"], tensors):
        return False
    into.reports[owner], into.bytes_written[owner] = parts, written
    if reply.has_outputs:
        into.predictions[owner] = tensors[0], tensors[1]
    return True


def _are_scores(totals: Tensor, predictions: Sequence[Tensor]) -> bool:
    """The counts must be counts, and any outputs and labels must have a row for each sample."""
    counts = [each for at, each in enumerate(totals[0].tolist()) if at != 1]
    has_rows = all([*each.shape[:1]] == counts[:1] for each in predictions)
    return has_rows and all(map(math.isfinite, counts))


def is_sound(spec: wire.ReportSpec) -> bool:
    return all(part.dtype in DTYPES for part in spec.parts) and len(spec.lengths) == len(spec.parts)
