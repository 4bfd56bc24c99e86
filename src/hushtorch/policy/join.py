"""Whether an owner's table may be joined, and the taint labels of the result.

Each owner decides from its own config. Every party then tells every other, directly, which request
it was given. Nothing that depends on the data leaves until all of those are the same.
"""

import logging
import os
from collections.abc import Mapping, Sequence

import msgspec
from torch import Tensor

from hushtorch.data.keys import keys_of
from hushtorch.errors import HushError, PrivacyError, WorkerError
from hushtorch.policy.datasets import GuardedDataset
from hushtorch.policy.digests import digest
from hushtorch.policy.enforcement import require_roles
from hushtorch.policy.lineage import Lineage, PackedLabel, derive
from hushtorch.policy.node import GuardedNode
from hushtorch.policy.provenance import id_maps, record
from hushtorch.policy.provenance.dependence import SourceTable
from hushtorch.policy.provenance.record import Provenance
from hushtorch.policy.release import Release
from hushtorch.ring.words import Shape
from hushtorch.runtime.joining import JoinReply, JoinRequest, JoinRun, OwnTable, Side
from hushtorch.runtime.party.runner import Pausing
from hushtorch.runtime.party.services import Service
from hushtorch.runtime.transport.frames import failure_of
from hushtorch.runtime.transport.messages import COORDINATOR
from hushtorch.tables.layout import word_names, words_of
from hushtorch.wording import all_of, counted

log = logging.getLogger("hushtorch")


class _Agreement(msgspec.Struct, frozen=True, tag="JoinAgreement", tag_field="kind"):
    """A party's first message. No other command has a worker send one."""

    request: bytes
    """A digest of the request that it was given."""
    shape: tuple[int, int] | None = None
    """From an owner, that of its table."""
    label: PackedLabel | None = None
    """From an owner to a holder."""
    words: tuple[str, ...] = ()
    """With the label, the column that each word of a row is from."""


class JoinService(Service):
    def __init__(self, node: GuardedNode, hosted: Mapping[str, GuardedDataset]) -> None:
        super().__init__(JoinRequest, self._handle)
        self._node, self._hosted = node, hosted

    def _handle(
        self, request: JoinRequest, step: int, tensors: Sequence[Tensor]
    ) -> Pausing[JoinReply]:
        node = self._node
        try:
            return (yield from self._join(request, step))
        except Exception as error:  # The others must not be left waiting.
            reason = None if isinstance(error, HushError) else node.explain("join", error)
            for peer in {*request.parties} - {node.id}:
                node.transport.send(peer, failure_of(step, error, reason))
            raise

    def _join(self, request: JoinRequest, step: int) -> Pausing[JoinReply]:
        node, own, label = self._node, None, None
        words: tuple[str, ...] = ()
        _require_parties(request, node.name, node.approvals.coordinator)
        if node.name in request.owners:
            side, other = sorted(request.sides, key=lambda each: each.owner != node.name)
            dataset = self._allowed(request, side, other)
            own = _read(dataset, side)
            label = PackedLabel(Lineage.of(dataset.source, "rows to join"), os.urandom(16))
            schema = dataset.table().schema
            words = tuple(name for name, _ in word_names(schema[each] for each in side.columns))
        agreements = yield from self._agree(request, step, own, label, words)
        shapes = [each.shape or (0, 0) for each in agreements]
        if own:
            self._record(request, side, other, shapes)
        matches, shares = yield from JoinRun(node, request, step, own).run(shapes)
        if own:
            log.info("%s of %r matched in %r", counted(matches, "row"), side.data, other.owner)
        for place, share in enumerate(shares):
            labelled = _label_of_result(request, step, [each.label for each in agreements], place)
            provenance = _provenance(request, agreements, place, tuple(share.shape))
            labelled = labelled._replace(provenance=record.pack(provenance))
            node.keep(request.outputs[place], share.to(node.store.device), labelled)
        return JoinReply(matches, [*shapes])

    def _allowed(self, request: JoinRequest, side: Side, other: Side) -> GuardedDataset:
        """The owner's decision."""
        coordinator = self._node.approvals.coordinator
        if (dataset := self._hosted.get(side.data)) is None:
            raise WorkerError(f"worker {side.owner!r} hosts no data named {side.data!r:.80}")
        source, rules, key = dataset.source, dataset.rules, dataset.rules.key_names
        if not key:
            raise PrivacyError(
                f"{source} may not be joined. Its owner can allow that by naming the column of "
                'ids in its config, as in key = "id".'
            )
        # The pairing of the columns is fixed too, or each other one would give another count.
        if [*side.key] != (sorted(key) if {*side.key} == {*other.key} else [*key]):
            raise PrivacyError(
                f"{source} may be joined only on {all_of(key)}, which its owner's config names as "
                "the key. If the other owner's key has other names, give each as its config lists "
                "it, with left_on= and right_on=."
            )
        if {*side.columns} & {*key}:
            raise PrivacyError(f"the key of {source} may not be a column of the result")
        if rules.join_with is None and other.owner == coordinator:
            raise PrivacyError(
                f"{source} may not be joined with a table of the coordinator, which could then "
                "find out from the count whether one person is in it. Its owner can allow that "
                f'with join_with = ["{coordinator}"].'
            )
        if rules.join_with is not None and other.owner not in rules.join_with:
            raise PrivacyError(
                f"{source} may not be joined with a table of {other.owner!r}, as its owner's "
                f"config has join_with = {rules.join_with}"
            )
        require_roles(frozenset([source]), request.roles, coordinator)
        return dataset

    def _agree(
        self,
        request: JoinRequest,
        step: int,
        own: OwnTable | None,
        label: PackedLabel | None,
        words: tuple[str, ...],
    ) -> Pausing[list[_Agreement]]:
        """Returns the two owners' messages, if every party was given this request."""
        name, transport = self._node.name, self._node.transport
        shape = (len(own.words), own.words.shape[1]) if own else None
        heard = {name: _Agreement(digest(request), shape, label, words)}
        peers = [str(each) for each in request.parties if each != name]
        for peer in peers:
            bare = _Agreement(digest(request), shape)
            transport.send_reply(peer, step, heard[name] if peer in request.roles.holders else bare)
        transport.flush()
        yield
        heard |= {peer: transport.reply(peer, step, _Agreement) for peer in peers}
        if any(each.request != digest(request) for each in heard.values()):
            raise PrivacyError("the workers were not all asked for the same join")
        return [heard[owner] for owner in request.owners]

    def _record(
        self, request: JoinRequest, side: Side, other: Side, shapes: Sequence[Shape]
    ) -> None:
        rows = counted(shapes[request.sides.index(other)][0], "row")
        holders = ", ".join(map(str, request.roles.holders))
        release = Release(
            f"keyed hashes of {all_of(side.key)}, and secret shares of the rows that match among "
            f"the {rows} of {other.data!r}",
            f"the dealer {request.roles.dealer}, and the holders {holders}",
            [side.data],
            shapes=(),
            ops=["Join"],
            other_owners=[other.owner],
        )
        self._node.approvals.record("joined", release)


def _require_parties(request: JoinRequest, name: str, coordinator: str) -> None:
    """What holds for any join, even of open data."""
    require_roles(frozenset(), request.roles, coordinator)
    if name not in request.parties or len({*request.outputs}) < 2:
        raise WorkerError(f"worker {name!r} was sent a malformed request for a join")
    if len({*request.owners}) < 2:
        raise PrivacyError("a join is of two different owners' tables")
    if request.roles.dealer in (*request.owners, coordinator, COORDINATOR):
        raise PrivacyError(
            "the dealer of a join sees hashes of the keys, so it must be neither an owner nor the "
            f"coordinator, but it is {request.roles.dealer!r}. Name a third party as the dealer."
        )


def _read(dataset: GuardedDataset, side: Side) -> OwnTable:
    table = dataset.table()
    if len({*side.columns} & {*table.schema.names}) < len(side.columns):
        raise WorkerError(f"a column is repeated, or is not in {dataset.source}")
    with dataset.hiding_read_errors():
        return OwnTable(keys_of(table, side.key), words_of(table, side.columns))


def _label_of_result(
    request: JoinRequest, step: int, labels: Sequence[PackedLabel | None], place: int
) -> PackedLabel:
    """Each side's rows are the data of both owners, as the other's keys chose them.

    A plan's digest has the two tables, their keys and their columns, and nothing of this run.
    """
    left, right = labels
    assert left and right
    lineage = derive("Join", digest(request.sides, place), [left.lineage, right.lineage], "join")
    return PackedLabel(lineage, digest(request, step, left.fingerprint, right.fingerprint, place))


def _provenance(
    request: JoinRequest, agreements: Sequence[_Agreement], place: int, shape: Shape
) -> Provenance:
    """A matched row is a row of both owners. Each join has them in an order of its own."""
    first_id = id_maps.first_id([each.label and each.label.fingerprint for each in agreements])
    tables = []
    for side, agreement in zip(request.sides, agreements, strict=True):
        assert agreement.label and agreement.label.lineage and agreement.shape
        is_open, columns = not agreement.label.lineage.is_private, (*agreement.words, *side.key)
        named = tuple(dict.fromkeys(columns, 1).items())
        counts = agreement.shape[0], shape[0]
        tables.append(
            SourceTable(side.owner, side.data, "train", is_open, *counts, first_id, named)
        )
    side = request.sides[place]
    own = Provenance.of_table(
        tables[place], f"{side.data}.joined", shape, agreements[place].words or side.key[:1]
    )
    keys = {id_maps.first_id(name) >> 32: 1 for each in request.sides for name in each.key}
    columns_ = own.dependence.columns._replace(pooled=keys)
    return own._replace(
        dependence=own.dependence._replace(tables=frozenset(tables), columns=columns_)
    )
