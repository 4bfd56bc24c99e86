"""The script's side: one name, on all its holders. See Note [Saving in three steps]."""

import contextlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hushtorch.errors import DataError, HushError
from hushtorch.runtime.coordinator.network import Network
from hushtorch.runtime.coordinator.rpc import RpcClient
from hushtorch.runtime.coordinator.trace import refuse_while_tracing
from hushtorch.runtime.saves import messages
from hushtorch.runtime.saves.messages import SaveId, SaveListing, SaveSummary
from hushtorch.runtime.transport.messages import Ref, WorkerId
from hushtorch.wording import all_of


@dataclass(frozen=True)
class SaveClient:
    network: Network
    holders: tuple[WorkerId, ...]
    name: str
    folder: str | None

    def __post_init__(self) -> None:
        messages.require_name(self.name)
        refuse_while_tracing("saving or loading")

    def put(self, manifest: bytes, shares: list[Ref]) -> None:
        listings = self._call(messages.ListSaves(), SaveListing)
        generations = [saved.generation for each in listings for saved in each.committed]
        save_id = SaveId(max(generations, default=0) + 1, secrets.token_hex(16))
        try:
            self._call(messages.Write(save_id, self.holders, manifest, shares))
        except BaseException:
            for holder, listing in zip(self.holders, listings, strict=True):
                with contextlib.suppress(HushError):  # The first error says what is wrong.
                    self._call(messages.Discard(save_id, listing.has_unfinished), holders=[holder])
            raise
        self._call(messages.Commit(save_id))
        self._call(messages.Prune(save_id))

    def newest(self) -> SaveId | None:
        """None if no save under this name was ever finished."""
        listings: list[SaveListing] = self._call(messages.ListSaves(), SaveListing)
        saves = {w: {*each.committed} for w, each in zip(self.holders, listings, strict=True)}
        if common := set.intersection(*saves.values()):
            return max(common)
        lacking = [holder for holder in saves if not saves[holder]]
        if len(lacking) == len(saves) or any(each.has_unfinished for each in listings):
            return None
        holder = next(holder for holder in saves if saves[holder])
        (summary,) = self._call(messages.DescribeSave(max(saves[holder])), SaveSummary, [holder])
        self._require_holders(summary)
        if lacking:
            raise DataError(
                f"the file of {self.name!r} is missing on {all_of(lacking)}, and the other shares "
                "are only noise without it. Put it back from that holder's backup."
            )
        raise DataError(
            f"{all_of(self.holders)} have shares from different saves of {self.name!r}, which "
            "would add up to noise. Put back the files of one save on all of them."
        )

    def describe(self, save_id: SaveId) -> SaveSummary:
        summaries: list[SaveSummary] = self._call(messages.DescribeSave(save_id), SaveSummary)
        first, *others = summaries
        self._require_holders(first)
        if any(each != first for each in others):
            raise DataError(
                f"the holders disagree about what is in {self.name!r}, so a file was altered. "
                "Put back the files of one save on all of them."
            )
        return first

    def restore(self, save_id: SaveId, ids: list[int]) -> None:
        self._call(messages.Restore(save_id, ids))

    def delete(self) -> None:
        self._call(messages.Prune(None))

    def _require_holders(self, summary: SaveSummary) -> None:
        if summary.holders != self.holders:
            raise DataError(
                f"{self.name!r} was saved by {all_of(summary.holders)}, not by "
                f"{all_of(self.holders)}. Load it with those holders."
            )

    def _call(
        self, action: messages.SaveAction, kind: Any = None, holders: Sequence[WorkerId] = ()
    ) -> list[Any]:
        """Returns each holder's reply, of type `kind`. By default it asks all the holders."""
        request = messages.SaveRequest(self.name, self.folder, action)
        rpc, asked = RpcClient(self.network), holders or self.holders
        replies = rpc.call(messages.SERVICE, request, asked, messages.Damaged | kind)
        for reply in replies:
            if isinstance(reply, messages.Damaged):
                raise DataError(reply.reason)
        return replies
