"""Digests of the exact ops behind each share, while an analysis is claimed.

A plan's digest leaves some things free. This one leaves nothing: it has every primitive as it ran,
with its checks and its public operands. See Note [Verified analyses].
"""

import collections
from collections.abc import Sequence

from hushtorch.errors import PrivacyError
from hushtorch.policy.digests import digest
from hushtorch.policy.lineage import Lineage
from hushtorch.policy.pins import Pin
from hushtorch.protocols import Share
from hushtorch.runtime.transport.messages import Ref, Roles, Run, Split


class ProgramDigests:
    def __init__(self) -> None:
        self.claim: bytes | None = None
        """The digest of the claim that is being run."""
        self.dealt = b""
        """A digest of the ops since then that used the dealer."""
        self._counts: collections.Counter[bytes] = collections.Counter()
        self._claims: set[bytes] = set()

    def begin(self, claim: bytes) -> None:
        if claim in self._claims:
            raise PrivacyError("this analysis was claimed before")
        self._claims.add(claim)
        self.end()
        self.claim = self.dealt = claim

    def end(self) -> None:
        self.claim = None
        self._counts.clear()

    def of_split(self, command: Split, lineage: Lineage | None) -> bytes | None:
        """The lineage came from the owner, and says which of its tensors this is."""
        if self.claim is None or lineage is None or not lineage.is_private:
            return None
        inputs = command.owner, command.shape, sorted(lineage.plan_digests.items())
        return self._numbered(command.roles, inputs)

    def of_run(
        self, command: Run, roles: Roles, public: Sequence[Pin], parents: Sequence[bytes | None]
    ) -> list[bytes | None]:
        """One for each result. What depends on anything from outside the claim has none."""
        is_outside = command.preprocessed is not None or isinstance(command.primitive, Share)
        if self.claim is None or is_outside or None in parents:
            return [None] * len(command.outputs)
        operands = [*map(of_view, parents, command.inputs)]
        op = self._numbered(roles, (command.primitive, operands, public))
        return [digest(op, place) for place in range(len(command.outputs))]

    def note_dealing(self, step: int, work: bytes) -> None:
        if self.claim is not None:
            self.dealt = digest(self.dealt, step, work)

    def _numbered(self, roles: Roles, op: object) -> bytes:
        """Two runs of an op can differ, in their noise or their rounding, so their digests do."""
        alike = digest(self.claim, roles, op)
        self._counts[alike] += 1
        return digest(alike, self._counts[alike])


def of_view(program: bytes | None, ref: Ref) -> bytes | None:
    return program and digest(program, ref.shape, ref.strides, ref.offset)
