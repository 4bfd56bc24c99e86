"""The messages of a join, and each party's part in it. `protocols/join.py` has the protocol.

A join is one RPC, and not a series of commands. So the positions that the dealer finds serve these
two tables once, and no command can apply them to anything else.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from torch import Tensor

from hushtorch.protocols import join
from hushtorch.protocols.dealing import Dealer, DealerSource
from hushtorch.protocols.shuffle import ChosenPermutation, RelayCorrection, RelayMasks
from hushtorch.ring.prg import KEY_SHAPE, PRG, new_key
from hushtorch.ring.words import Shape
from hushtorch.runtime.party.node import Node
from hushtorch.runtime.party.runner import Pausing
from hushtorch.runtime.transport.frames import Frame
from hushtorch.runtime.transport.messages import Data, Roles, WorkerId

JOIN = "join"
"""The name of the service."""


class Side(msgspec.Struct, frozen=True):
    """One of the two tables."""

    owner: str
    data: str
    key: tuple[str, ...]
    columns: tuple[str, ...]
    """Those that are to be shared."""


class JoinRequest(msgspec.Struct, frozen=True):
    sides: tuple[Side, Side]
    roles: Roles
    outputs: tuple[int, int]
    """The ids for the shares of each side's matched rows."""

    @property
    def owners(self) -> list[str]:
        return [side.owner for side in self.sides]

    @property
    def parties(self) -> list[WorkerId]:
        return [*dict.fromkeys([*self.owners, self.roles.dealer, *self.roles.holders])]


class JoinReply(msgspec.Struct, frozen=True):
    matches: int
    shapes: list[Shape]
    """Those of the two whole tables, in ring words."""


class OwnTable(NamedTuple):
    keys: Sequence[bytes]
    words: Tensor
    """The join reorders them in place."""


class JoinRun:
    """One party's part, once all have agreed on the request. All pause at the same places."""

    def __init__(self, node: Node, request: JoinRequest, step: int, own: OwnTable | None) -> None:
        self._node, self._request, self._step, self._own = node, request, step, own
        self._id, self._dealer = node.id, request.roles.dealer
        self._prgs: dict[WorkerId, PRG] = {}
        """The dealer has one in common with each other party. They serve this join alone."""

    def run(self, shapes: Sequence[Shape]) -> Pausing[tuple[int, list[Tensor]]]:
        """Returns the number of matches and, on a holder, its share of each side's matches."""
        yield from self._share_prgs()
        yield from self._send_hashes()
        matches, positions = yield from self._match(shapes)
        shares = []
        for place, owner in enumerate(self._request.owners if matches else ()):
            needed = join.selection(shapes[place], matches, positions[place])
            shares += yield from self._select(owner, *needed)
        return matches, shares

    def _share_prgs(self) -> Pausing[None]:
        if self._id == self._dealer:
            for peer in self._others:
                self._send(peer, key := new_key())
                self._prgs[peer] = PRG(key)
        yield
        if self._id != self._dealer:
            self._prgs[self._dealer] = PRG(self._receive(self._dealer, KEY_SHAPE))

    def _send_hashes(self) -> Pausing[None]:
        """An owner also puts its rows in the order of their hashes."""
        owners, halves = self._request.owners, {self._id: new_key()}
        if self._own:
            (other,) = {*owners} - {self._id}
            self._send(other, halves[self._id])
        yield
        if self._own:
            halves[other] = self._receive(other, KEY_SHAPE)
            hashes, order = join.sorted_hashes(self._own.keys, [halves[each] for each in owners])
            self._send(self._dealer, hashes)
            self._own.words.copy_(self._own.words[order])

    def _match(self, shapes: Sequence[Shape]) -> Pausing[tuple[int, Sequence[Tensor | None]]]:
        """Only the dealer gets the positions. It tells the others how many there are."""
        yield
        if self._id != self._dealer:
            yield
            return self._node.transport.reply(self._dealer, self._step, int), (None, None)
        sizes = [(rows, join.HASH_WORDS) for rows, _ in shapes]
        positions = join.match(*map(self._receive, self._request.owners, sizes))
        for peer in self._others:
            self._node.transport.send_reply(peer, self._step, len(positions[0]))
        self._node.transport.flush()
        yield
        return len(positions[0]), positions

    def _select(
        self,
        owner: str,
        permutation: ChosenPermutation,
        masks: RelayMasks,
        correction: RelayCorrection,
    ) -> Pausing[list[Tensor]]:
        """Passes one table from its owner along the holders. Returns this party's share, if any."""
        route = [*dict.fromkeys([owner, *self._request.roles.holders])]
        holders = [each for each in route if each in self._request.roles.holders]
        if self._id == self._dealer:
            permutation.deal(self._dealing_to(route))
            masks.deal(self._dealing_to(route))
            correction.deal(self._dealing_to(holders))
        rows = self._own.words if self._own and self._id == owner else None
        for sender, recipient in itertools.pairwise(route):
            if self._id == sender:
                assert rows is not None
                source = self._source_among(route)
                rows = rows.index_select(0, source.take(permutation))
                self._send(recipient, rows.add_(*source.take(masks)))
                rows = None
            yield
            if self._id == recipient:
                rows = self._receive(sender, masks.shape)
        if self._id == route[-1]:
            assert rows is not None
            rows = rows.index_select(0, self._source_among(route).take(permutation))
            return [rows.add_(self._source_among(holders).take(correction))]
        return [self._source_among(holders).take(correction)] if self._id in holders else []

    def _dealing_to(self, parties: Sequence[WorkerId]) -> Dealer:
        prgs = [self._prgs[each] for each in parties]
        return Dealer(prgs, lambda index, values: self._send(parties[index], values))

    def _source_among(self, parties: Sequence[WorkerId]) -> DealerSource:
        prg, receive = self._prgs[self._dealer], functools.partial(self._receive, self._dealer)
        return DealerSource(prg, receive, parties.index(self._id), len(parties))

    @property
    def _others(self) -> list[WorkerId]:
        return [each for each in self._request.parties if each != self._id]

    def _send(self, peer: WorkerId, values: Tensor) -> None:
        traffic, transport = self._node.traffic, self._node.transport
        size = transport.send(peer, Frame(Data(self._step), [values]))
        if self._id == self._dealer:
            traffic.dealer_bytes += size
        else:
            traffic.bytes += size
        transport.flush()

    def _receive(self, peer: WorkerId, shape: Shape) -> Tensor:
        return self._node.transport.tensors(peer, self._step, [shape])[0]
