"""The checks that a worker makes before a labelled value leaves, or is computed on as shares."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hushtorch.errors import PrivacyError
from hushtorch.policy.digests import digest
from hushtorch.policy.lineage import DataSource, Lineage, TaintLabel
from hushtorch.policy.provenance.record import SeenOperand
from hushtorch.ring.words import Shape
from hushtorch.runtime.transport.messages import COORDINATOR, Roles, WorkerId


class OutgoingValue(NamedTuple):
    """One labelled value in a release."""

    label: TaintLabel
    lineage: Lineage
    shape: Shape
    grant: bytes
    """A digest of the recipient and of what they get. It may leave once its label has this."""
    view: bytes
    """A digest of which of the stored elements it has, and in what layout."""
    seen: Callable[[], SeenOperand]
    """Its rows and steps, which are needed only if an owner is asked."""

    @staticmethod
    def of(
        label: TaintLabel,
        shape: Shape,
        layout: object,
        recipient: WorkerId,
        seen: Callable[[], SeenOperand],
    ) -> "OutgoingValue":
        assert label.lineage
        view = digest(layout)
        return OutgoingValue(label, label.lineage, shape, digest(recipient, view), view, seen)

    @property
    def is_granted(self) -> bool:
        return self.grant in self.label.grants


def require_grants(values: Sequence[OutgoingValue], recipient: WorkerId) -> None:
    for value in values:
        if not value.is_granted:
            sources = " and ".join(sorted(map(str, value.lineage.sources)))
            raise PrivacyError(
                f"this comes from {sources}, and has no consent to leave for {recipient!r}"
            )


@functools.lru_cache(maxsize=256)
def require_roles(sources: frozenset[DataSource], roles: Roles, coordinator: str) -> None:
    """Raises unless every source allows these holders and this dealer."""
    dealer = coordinator if roles.dealer == COORDINATOR else roles.dealer
    holders = tuple(sorted(map(str, roles.holders)))
    if dealer in holders or len({*holders}) < max(2, len(holders)) or COORDINATOR in holders:
        raise PrivacyError(
            "shares need two or more different workers as holders, and a dealer that is none of "
            f"them, but the holders are {list(holders)} and the dealer is {dealer!r}"
        )
    for source in sources:
        if dealer == coordinator != source.owner:
            raise PrivacyError(
                f"the coordinator may not deal for {source}. Pass another worker as "
                f"crypto_provider{f': the policy names {source.dealer!r}' * bool(source.dealer)}."
            )
        if source.holders == ():
            raise PrivacyError(
                f"{source} may not be shared: its owner must name holders and a dealer for it"
            )
        if source.holders is not None and (holders, dealer) != (source.holders, source.dealer):
            raise PrivacyError(
                f"{source} may be shared only among {list(source.holders)}, with the dealer "
                f"{source.dealer!r}, and not among {list(holders)} with {dealer!r}"
            )
