"""What a script asks of a holder's saves, and the replies. See Note [Saving in three steps]."""

import re
from typing import Annotated, TypeAlias

import msgspec

from hushtorch.errors import UsageError
from hushtorch.ring.words import Shape
from hushtorch.runtime.transport.messages import Ref, WorkerId

SERVICE = "saves"
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")


class SaveId(msgspec.Struct, frozen=True, order=True, array_like=True):
    """Identifies a save. Of two saves under a name, the later has the greater id."""

    generation: Annotated[int, msgspec.Meta(ge=1, lt=10**12)]
    token: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]


class ListSaves(msgspec.Struct, frozen=True, tag=True):
    pass


class Write(msgspec.Struct, frozen=True, tag=True):
    save_id: SaveId
    holders: tuple[WorkerId, ...]
    manifest: bytes
    """What is public about the save. Only the script reads it."""
    shares: list[Ref]


class Commit(msgspec.Struct, frozen=True, tag=True):
    save_id: SaveId


class Discard(msgspec.Struct, frozen=True, tag=True):
    """Takes back a `Write` that no holder has committed."""

    save_id: SaveId
    keeps_empty_file: bool
    """Set if `Write` replaced an unfinished file. One must remain, or the save would seem lost."""


class Prune(msgspec.Struct, frozen=True, tag=True):
    before: SaveId | None
    """None deletes every save under the name."""


class DescribeSave(msgspec.Struct, frozen=True, tag=True):
    save_id: SaveId


class Restore(msgspec.Struct, frozen=True, tag=True):
    save_id: SaveId
    ids: list[int]


SaveAction: TypeAlias = ListSaves | Write | Commit | Discard | Prune | DescribeSave | Restore


class SaveRequest(msgspec.Struct, frozen=True):
    name: str
    folder: str | None
    """Only for workers on the script's own machine, which it started itself."""
    action: SaveAction


class SaveListing(msgspec.Struct, frozen=True, tag=True):
    committed: list[SaveId]
    has_unfinished: bool


class SaveSummary(msgspec.Struct, frozen=True, tag=True):
    holders: tuple[WorkerId, ...]
    manifest: bytes
    shapes: list[Shape]


class Damaged(msgspec.Struct, frozen=True, tag=True):
    """Replaces any reply if a file is at fault, so that the script raises a DataError."""

    reason: str


SaveReply: TypeAlias = SaveListing | SaveSummary | Damaged | None


def require_name(name: object) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise UsageError(
            f"{name!r} cannot name a save. It is no path, as each holder has its own folder: use "
            "up to 100 letters, digits and _ . -, and do not begin with . or -"
        )
