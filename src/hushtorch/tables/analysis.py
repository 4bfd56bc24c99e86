"""Built-in analyses that an owner's worker can verify, and the script's side of running one.

Note [Verified analyses]
The script sends a `Claim`: which analysis it will run, with all of its arguments, on whose rows.
It then has those rows shared afresh, and runs the analysis with every constant public. Meanwhile
the holders keep a digest of the exact ops behind each value. When the script asks for the result,
each owner runs the same analysis from the claim, on no data, and compares digests. So the claim is
never trusted: see `policy/analyses.py`.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
from msgspec import Meta

from hushtorch.accounting import GaussianMechanism
from hushtorch.data.schema import Schema
from hushtorch.runtime.transport.messages import Roles
from hushtorch.tables.layout import word_names
from hushtorch.tables.rows import Rows
from hushtorch.tensors.values import checks, primitives
from hushtorch.tensors.values.backends import SharedBackend, Shares, has_public_constants
from hushtorch.tensors.values.value import EXACT, RING_LIMIT, Value

_Kind = TypeVar("_Kind", bound=type["Analysis"])
ANALYSES: dict[str, type["Analysis"]] = {}


class Analysis(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An analysis with all of its arguments. An owner decodes it from a script that may lie.

    It must send the same ops on every machine, whatever ran before it.
    """

    name: ClassVar[str]
    """The word for it in a config's `allow`."""
    min_rows: int
    """Nothing that it reveals rests on fewer rows. With noise, that goes by the noisy counts."""

    def cost(self, schema: Schema, rows: int) -> Sequence[GaussianMechanism]:
        """Its noise, if it is differentially private. Its result must then have no alarm."""
        return ()

    def why_disclosive(self, schema: Schema, rows: int) -> str | None:
        """Why it needs a person's approval where no privacy budget limits it, if it does."""
        raise NotImplementedError

    def why_always_asked(self) -> str | None:
        """Why it needs a person's approval on any terms, if it does."""
        return None

    def summary(self) -> str:
        """One line for the owner's log, such as "crosstab of sex and ward"."""
        raise NotImplementedError

    def run(self, rows: Rows) -> Any:
        """Computes the result, and asks for all of it in one release. A replay ends there."""
        raise NotImplementedError


def register(kind: _Kind) -> _Kind:
    ANALYSES[kind.__name__] = kind
    return kind


class TablePart(msgspec.Struct, frozen=True):
    """One owner's rows."""

    owner: str
    data: str
    rows: Annotated[int, Meta(ge=0, le=2**32)]
    schema: Schema
    """Without the key."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, len(word_names(self.schema.fields))


class Claim(msgspec.Struct, frozen=True):
    kind: str
    arguments: bytes
    parts: tuple[TablePart, ...]
    split: str
    columns: tuple[str, ...]
    roles: Roles
    nonce: bytes
    """A holder takes each claim once, so that no noise serves two releases."""

    def rows(self, backend: SharedBackend, words: Sequence[Shares]) -> Rows:
        """The table, from the shares of each part."""
        schema, matrices = self.parts[0].schema, []
        order = word_names(schema.fields)
        for part, shares in zip(self.parts, words, strict=True):
            own = word_names(part.schema.fields)
            matrix = checks.bounded(Value.stored(backend, shares, part.shape, EXACT), RING_LIMIT)
            if own != order:
                matrix = primitives.concatenate([matrix[:, own.index(w), None] for w in order], 1)
            matrices.append(matrix)
        return Rows.of(schema, primitives.concatenate(matrices, 0)).only(self.columns)


@dataclass(frozen=True)
class Origin:
    """Where a table's rows are hosted, and on what terms."""

    cluster: Any
    parts: tuple[TablePart, ...]
    split: str
    listings: Mapping[str, Any]
    """Each owner's `Listing`, which has its `allow`, `min_rows` and `privacy`."""


def words_tag(name: str, split: str) -> str:
    """The only tag of a hosted table's words, so that no other search finds them."""
    return f"#{split}-words:{name}"


def run_verified(analysis: Analysis, rows: Rows) -> Any:
    """Runs it so that the owners can verify it. Where there are none, it just runs."""
    origin, backend = rows.origin, rows.backend
    if origin is None or rows.kept or not isinstance(backend, SharedBackend):
        return analysis.run(rows)
    claim = Claim(
        type(analysis).__name__,
        msgspec.msgpack.encode(analysis),
        origin.parts,
        origin.split,
        tuple(rows.columns),
        backend.group.roles,
        os.urandom(16),
    )
    with origin.cluster._network.claiming(claim), public_constants():
        words = []
        for part in claim.parts:
            (pointer,) = origin.cluster[part.owner].search(words_tag(part.data, claim.split))
            words.append(backend.distribute_from(pointer._live_handle))
        return analysis.run(claim.rows(backend, words))


@contextlib.contextmanager
def public_constants() -> Iterator[None]:
    token = has_public_constants.set(True)
    try:
        yield
    finally:
        has_public_constants.reset(token)
