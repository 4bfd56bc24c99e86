"""What an owner is shown of a release, and the coordinator's messages that ask for one."""

from collections.abc import Sequence

import msgspec

from hushtorch.ring.words import Shape
from hushtorch.runtime.transport.messages import ReleaseSpec, WorkerId

CONSENT = "consent"
"""The name of the service."""


class OwnersQuery(msgspec.Struct, frozen=True, tag=True):
    """Asks a worker that stores the values whose consent they need."""

    spec: ReleaseSpec


class OwnersReply(msgspec.Struct, frozen=True):
    owners: list[str]
    """Those who have yet to consent."""
    is_private: bool


class ApprovalRequest(msgspec.Struct, frozen=True, tag=True):
    """Each worker in it replies None when done. An owner first sends an id if a person must act."""

    spec: ReleaseSpec
    custodians: Sequence[WorkerId]
    """The workers that store the values: a plain tensor's worker, or the holders of shares."""
    owners: Sequence[str]


class DataIssue(msgspec.Struct, frozen=True):
    """A problem with a value. It depends on the data, so only the owner may know of it."""

    text: str
    is_fault: bool = False
    """Whether the value is certainly wrong. See Note [Hidden faults] in store.py."""


class Release(msgspec.Struct, frozen=True, omit_defaults=True):
    """It is stored in the log and in approved plans, so its fields keep their names on disk."""

    what: str
    recipient: str
    data: Sequence[str]
    """The names of this owner's data sets that are in it."""
    shapes: Sequence[Shape]
    ops: Sequence[str]
    """Each op once, in the order in which the workers first ran them."""
    depth: int = 0
    """The longest chain of ops from the data to the result."""
    op_names: Sequence[str] = ()
    """What the coordinator called the ops on shares. Nothing checks these."""
    other_owners: Sequence[str] = ()
    plan_digest: str | None = msgspec.field(default=None, name="recipe")
    """Equal for the same ops on this owner's same data, whatever the other inputs are."""
    warnings: Sequence[str] = ()
