"""The record that a request, an approved plan and a line of the log all are."""

import datetime
from typing import Literal, TypeAlias

import msgspec
from msgspec import UNSET, UnsetType

from hushtorch.policy.digests import digest
from hushtorch.policy.release import Release

FORMAT_VERSION = 2
"""Version 2 adds the approver, a plan's terms, the log's hash chain and more of `Release`."""

PlanKind: TypeAlias = Literal["pinned", "open", "ops"]
"""Which digest must be equal: a release's `pinned_plan`, `open_plan` or `plan_digest`."""


class PlanTerms(msgspec.Struct, frozen=True, omit_defaults=True):
    kind: PlanKind
    expires: datetime.datetime | None = None
    uses: int | None = None
    """How many releases it may make, beside the one with which it was approved."""
    used: int = 0
    """It is counted only if there is a limit."""

    def why_ended(self) -> str | None:
        if self.expires and utc_now() >= self.expires:
            return f"expired at {local_time(self.expires)}"
        if self.uses is not None and self.used >= self.uses:
            return "has no uses left"
        return None


class LogEntry(msgspec.Struct, kw_only=True):
    version: int = FORMAT_VERSION
    time: datetime.datetime
    event: str
    id: str | None = None
    coordinator: str
    release: Release
    approver: str | UnsetType = UNSET
    """The account that answered or revoked, or that approved the plan."""
    plan: str | UnsetType = UNSET
    """For a release by a plan, the id of the request with which that was approved."""
    terms: PlanTerms | UnsetType = UNSET

    @property
    def plan_terms(self) -> PlanTerms:
        """Those of an approved plan. Version 1 had none, and pinned only the ops."""
        return self.terms or PlanTerms("ops")

    @property
    def plan_id(self) -> str | None:
        """The name of an approved plan's file."""
        return self.plan_id_as(self.plan_terms.kind)

    def plan_id_as(self, kind: PlanKind) -> str | None:
        release, asker = self.release, (self.coordinator, self.release.recipient)
        if kind == "ops":
            return release.plan_digest and digest(*asker, release.plan_digest).hex()
        plan = release.pinned_plan if kind == "pinned" else release.open_plan
        return plan and digest(*asker, kind, plan).hex()

    @property
    def plan_kind(self) -> PlanKind | None:
        """The strictest kind of plan that this request can be approved as."""
        release = self.release
        kind: PlanKind = "ops"
        if release.is_of_samples and release.has_secret_inputs:
            kind = "open"
        elif release.is_of_samples and release.pinned_plan:
            kind = "pinned"
        return kind if self.plan_id_as(kind) else None


def decode_entry(content: bytes) -> LogEntry | None:
    """None if it is damaged, or from a later hushtorch."""
    try:
        entry = msgspec.json.decode(content, type=LogEntry)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    return entry if 1 <= entry.version <= FORMAT_VERSION else None


def utc_now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)


def local_time(time: datetime.datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}"
