"""Whose data a value comes from, and by which ops. It never depends on the data's values.

Lineages are saved with shares, so the order of their fields never changes. Approved plans hold
their digests, so a change to what goes into one makes every owner approve again.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from hushtorch.policy.digests import digest
from hushtorch.policy.pins import SECRET_INPUT, Pin, pin_of
from hushtorch.policy.provenance.record import UNKNOWN, Provenance

RECEIVED = "(received)"
"""The name of a data set for what was moved or revealed to a worker, which then owns it too."""
_MOST_NAMES, _LONGEST_NAME = 200, 60


class DataSource(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    owner: str
    data: str
    is_open: bool = False
    holders: tuple[str, ...] | None = None
    """The holders that it allows, sorted. None allows any, with any dealer but the coordinator."""
    dealer: str | None = None

    def __str__(self) -> str:
        if self.data == RECEIVED:
            return f"what {self.owner!r} received"
        return f"the data {self.data!r} of {self.owner!r}"


class Lineage(msgspec.Struct, frozen=True, array_like=True):
    sources: frozenset[DataSource]
    plan_digests: dict[str, bytes]
    """For each owner, a digest of the ops since its data.

    Other inputs are left out of it, so an approved plan holds for any values of them.
    """
    ops: tuple[str, ...] = ()
    op_names: tuple[str, ...] = ()
    depth: int = 0
    sharings: dict[bytes, bytes] = {}
    """Which of an owner's `Split` commands this depends on, as a bit set for each session.

    The owner looks up its warnings about those inputs by it.
    """
    pin: Pin | None = None
    """Unlike `plan_digests`, it has the public operands, and every owner's data and ops."""
    saved_provenance: bytes = b""
    """Only in a save. A reader that does not know this field skips it."""

    @staticmethod
    def of(source: DataSource, part: object, shape: object = None) -> "Lineage":
        pin = pin_of((source.owner, source.data, part, shape))
        return Lineage(frozenset([source]), {source.owner: digest(source.data, part)}, pin=pin)

    @property
    def is_private(self) -> bool:
        return not all(source.is_open for source in self.sources)

    def narrowed(self, part: object) -> "Lineage":
        """The lineage of one part of the value, or of one of an op's results."""
        plan_digests = {owner: digest(each, part) for owner, each in self.plan_digests.items()}
        return msgspec.structs.replace(
            self, plan_digests=plan_digests, pin=pin_of(part, [self.pin])
        )

    def shared_as(self, session: bytes, number: int) -> "Lineage":
        own = _merge_sharings(
            self.sharings, {session: (1 << number).to_bytes(number // 8 + 1, "little")}
        )
        return msgspec.structs.replace(derive("Share", b"", [self]), sharings=own)

    def received_by(self, owner: str) -> "Lineage":
        parents = [self, Lineage.of(DataSource(owner, RECEIVED), None)]
        return derive(f"arrival at {owner}", b"", parents)


@dataclass(slots=True)
class TaintLabel:
    """What a worker keeps beside one value."""

    lineage: Lineage | None
    fingerprint: bytes
    """Identifies the value. Holders with equal fingerprints were given the same commands for it."""
    grants: set[bytes] = field(default_factory=set)
    """One for each release that the owners approved. See `OutgoingValue.grant`."""
    faults: list[str] = field(default_factory=list)
    """Why a plain value is wrong, if it is. See Note [Hidden faults] in store.py."""
    awaits_b2a: bool = False
    """Whether it is a comparison's bits times 2^63, which a check of the range would give away."""
    program: bytes | None = None
    """A digest of the exact ops behind it, if all were part of a claimed analysis."""
    input_pin: Pin | None = SECRET_INPUT
    """For a share of no owner's data: what a plan pins of it."""
    provenance: Provenance = UNKNOWN

    @property
    def pin(self) -> Pin | None:
        return self.lineage.pin if self.lineage else self.input_pin


class PackedLabel(NamedTuple):
    """A label as it is sent, which is without its grants."""

    lineage: Lineage | None
    fingerprint: bytes
    provenance: bytes = b""
    """From `record.pack`."""


def derive(
    op: str,
    detail: bytes,
    parents: Sequence[Lineage | None],
    op_name: str | None = None,
    pinned: Sequence[Pin | None] = (),
) -> Lineage:
    """The lineage of an op's result. `detail` is a digest of the op and its public arguments.

    `pinned` stands for the rest of what went in: public tensors, and operands with no lineage.
    """
    known = [parent for parent in parents if parent]
    sources = functools.reduce(_union, (parent.sources for parent in known))
    plan_digests = {
        owner: digest(detail, [parent and parent.plan_digests.get(owner) for parent in parents])
        for owner in {source.owner for source in sources}
    }
    ops = _merge_names(*(parent.ops for parent in known), (op,))
    named = () if op_name is None else (op_name[:_LONGEST_NAME],)
    op_names = _merge_names(*(parent.op_names for parent in known), named)
    sharings = functools.reduce(_merge_sharings, (parent.sharings for parent in known))
    pin = pin_of((detail, [*map(bool, parents)]), [*(each.pin for each in known), *pinned])
    depth = 1 + max(parent.depth for parent in known)
    return Lineage(sources, plan_digests, ops, op_names, depth, sharings, pin)


def _merge_sharings(first: dict[bytes, bytes], second: dict[bytes, bytes]) -> dict[bytes, bytes]:
    if first == second:
        return first
    merged = first | second
    for session in first.keys() & second.keys():
        ours, theirs = first[session], second[session]
        bits = int.from_bytes(ours, "little") | int.from_bytes(theirs, "little")
        merged[session] = bits.to_bytes(max(len(ours), len(theirs)), "little")
    return merged


def _union(first: frozenset[DataSource], second: frozenset[DataSource]) -> frozenset[DataSource]:
    return first if first is second or second <= first else first | second


@functools.lru_cache(maxsize=4096)
def _merge_names(*names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(itertools.chain(*names)))[:_MOST_NAMES]
