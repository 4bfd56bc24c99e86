"""The coordinator's messages that ask for a release, or claim an analysis."""

from collections.abc import Sequence
from typing import Annotated

import msgspec

from hushtorch.runtime.coordinator.purpose import LONGEST_PURPOSE
from hushtorch.runtime.transport.messages import ReleaseSpec, WorkerId
from hushtorch.tables.analysis import Claim

CONSENT, ANALYSIS = "consent", "analysis"
"""The names of the services."""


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
    purpose: Annotated[str, msgspec.Meta(max_length=LONGEST_PURPOSE)] | None = None


class BeginAnalysis(msgspec.Struct, frozen=True, tag=True):
    claim: Claim


class EndAnalysis(msgspec.Struct, frozen=True, tag=True):
    pass
