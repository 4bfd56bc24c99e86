"""The coordinator's side of a set of workers that can reach each other."""

import collections
import contextlib
import functools
import itertools
import operator
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from torch import Tensor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from hushtorch.errors import WorkerError
from hushtorch.protocols import Primitive
from hushtorch.ring.words import Shape
from hushtorch.runtime.coordinator.scheduler import Launch, RoundScheduler
from hushtorch.runtime.op import Op
from hushtorch.runtime.party.node import Node
from hushtorch.runtime.party.opening_cache import OpeningIndex
from hushtorch.runtime.transport import messages
from hushtorch.runtime.transport.base import Payload
from hushtorch.runtime.transport.interrupts import deferred_interrupts
from hushtorch.runtime.transport.messages import (
    COORDINATOR,
    Command,
    Deal,
    Ref,
    Roles,
    Run,
    WorkerId,
)
from hushtorch.runtime.weak import WeakSet

_Answer = TypeVar("_Answer")

next_number = itertools.count(1).__next__
"""Numbers steps and stored objects. They only ever grow."""

open_networks: WeakSet["Network"] = WeakSet()
open_meters: list[messages.Traffic] = []
"""The counters of the `traffic()` blocks that are running."""


@functools.cache
def schedule_optimizer_steps() -> None:
    """Has each `Optimizer.step` queue its ops, on every kind of worker. See `scheduler.py`."""

    def switch(is_on: bool, *ignored: object) -> None:
        for network in open_networks:
            network.scheduler.is_on = is_on
            network.send_queued()

    # A step that raises leaves the scheduler on until the next step or `synchronize()`. That is
    # harmless, as any command that needs a queued op's result sends the queue first.
    register_optimizer_step_pre_hook(functools.partial(switch, True))
    register_optimizer_step_post_hook(functools.partial(switch, False))


@contextlib.contextmanager
def scheduling() -> Iterator[None]:
    """Queues a block's ops in the same way. Inside a step or another block, it changes nothing."""
    networks = [each for each in open_networks if not each.scheduler.is_on]
    for network in networks:
        network.scheduler.is_on = True
    try:
        yield
    finally:
        for network in networks:
            network.scheduler.is_on = False
    for network in networks:  # After an error, the next command sends them.
        network.send_queued()


@dataclass(slots=True, eq=False)
class OwnedId:
    """The id under which each holder keeps something. Dropping it frees that."""

    id: int
    network: "Network"
    roles: Roles
    _on_drop: Callable[[], None] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._on_drop = self.network.finalizer(self.roles, self.id)

    __del__ = property(operator.attrgetter("_on_drop"))  # See Note [Finalizers].


class Network(ABC):
    """Numbers and sends every command. Subclasses deliver them, in this process or over TLS."""

    is_in_process = False
    has_policies = False
    """Whether its workers have owners, who must see a plan's public operands to approve it."""

    def __init__(self, own_node: Node) -> None:
        self.own_node = own_node
        """The coordinator as a party. It deals when no other dealer is named."""
        self.transport = own_node.transport
        self.lock = threading.RLock()
        self.held_back = 0
        """The estimated cost of the commands that are waiting to be sent in one write."""
        self._groups: dict[Roles, int] = {}
        self._garbage: collections.deque[tuple[Roles, int]] = collections.deque()
        """The ids of shares that are to be freed."""
        self.dropped_tensors: dict[WorkerId, collections.deque[int]] = {}
        """The ids of plain tensors that are to be freed, by worker."""
        self.dealt_ahead: dict[
            tuple[Roles, Primitive, tuple[Shape, ...]], collections.deque[int]
        ] = {}
        """The ids of unused preprocessing, by all that the dealing for an op depends on."""
        self.found_names: dict[tuple[frozenset[str], str], tuple[WorkerId, int]] = {}
        """By a search's tags and a column or class: the worker that had it, and its index there."""
        self.scheduler = RoundScheduler()
        self.openings = OpeningIndex()
        self.transport.on_failure = self.openings.invalidate
        open_networks.add(self)

    @property
    @abstractmethod
    def worker_ids(self) -> Sequence[WorkerId]:
        """The workers that can still answer, without the coordinator."""

    @abstractmethod
    def deliver(self, command: Command, recipients: Mapping[WorkerId, Sequence[Tensor]]) -> None:
        """Has each recipient carry out the command with its own tensors. Need not wait."""

    @abstractmethod
    def stream(self, worker_id: WorkerId, call: messages.Call, size: int) -> None:
        """A faster `deliver`, for one op on about `size` elements of plain tensors."""

    @abstractmethod
    def push(self) -> None:
        """Sends any commands that are still held back."""

    def peek(self, roles: Roles, ref: Ref) -> Tensor | None:
        """A shared value in the clear, which only virtual workers can give."""
        return None

    def require_alive(self, worker_id: WorkerId) -> None:
        return

    def seek_consent(self, custodians: Sequence[WorkerId], spec: messages.ReleaseSpec) -> None:
        """Waits until the owners of any private data in it let it leave, or raises."""
        return

    def is_private(self, custodian: WorkerId, tensor_id: int) -> bool:
        return self.has_private([custodian], messages.ReleaseSpec(COORDINATOR, tensors=[tensor_id]))

    def has_private(self, custodians: Sequence[WorkerId], spec: messages.ReleaseSpec) -> bool:
        """Whether any of it came of private data. No owner is asked."""
        return False

    def await_split(self, command: messages.Split) -> None:
        """Waits until the owner has agreed to share its tensor, and raises if it refuses."""
        return

    def count_command(self, command: Command, size: int) -> None:
        if not isinstance(command, messages.Count):  # Measuring is not traffic.
            self.own_node.traffic.coordinator_bytes += size

    def answer(self, worker_id: WorkerId, step: int, kind: type[_Answer]) -> Payload[_Answer]:
        """Waits for a worker's answer to a command, and checks its type."""
        message, tensors = self.transport.answer(worker_id, step)
        if not isinstance(message, kind):
            raise WorkerError(f"worker {worker_id!r} gave an answer of the wrong kind")
        return Payload(message, tensors)

    def group_id(self, roles: Roles) -> int:
        with self.lock:
            if roles not in self._groups:
                join = messages.Join(next_number(), roles)
                self.deliver(join, dict.fromkeys([roles.dealer, *roles.holders], ()))
                self._groups[roles] = join.step
            return self._groups[roles]

    def run(self, launch: Launch) -> int:
        """Sends one op, and returns its step."""
        with self._sending(launch.roles):
            command = self._command(launch)
            # The dealer goes first: in lockstep, what it deals must be there when the holders ask.
            dealing: dict[WorkerId, Sequence[Tensor]] = {}
            if launch.needs_dealer:
                dealing[launch.roles.dealer] = ()
            payload = [()] * len(launch.payload) if launch.kept else launch.payload
            holding = dict(zip(launch.roles.holders, payload, strict=True))
            self.deliver(command, dealing | holding)
        return command.step

    def enqueue(self, launch: Launch) -> None:
        for party in [*launch.roles.holders, *[launch.roles.dealer] * launch.needs_dealer]:
            self.require_alive(party)
        with deferred_interrupts:  # Otherwise Ctrl-C could leave the op half recorded.
            self.scheduler.add(launch)
        if self.scheduler.is_full:
            self.send_queued()

    def send_queued(self) -> None:
        if not self.scheduler:
            return
        with self.lock:
            try:
                batches = self.scheduler.drain()
                while self._send_next(batches):  # After Ctrl-C, the rest leaves later.
                    pass
            except WorkerError:
                self.scheduler = RoundScheduler()
                raise
            self.push()

    def _send_next(self, batches: Iterator[list[Launch]]) -> bool:
        """Tensors already stand for a batch's results, so one that is taken must be sent."""
        with deferred_interrupts:
            if batch := next(batches, None):
                with deferred_interrupts.in_waits_too(batch[0].roles.dealer == COORDINATOR):
                    self._run_all(batch)
        return batch is not None

    def _run_all(self, batch: Sequence[Launch]) -> None:
        roles = batch[0].roles
        if len(batch) == 1:
            self.run(batch[0])
            return
        with self._sending(roles):
            runs = [*map(self._command, batch)]
            live = [run for run in runs if run.preprocessed is None]
            parties = [*[roles.dealer] * (len(live) == len(runs)), *roles.holders]
            commands = [(runs, parties)]
            if 0 < len(live) < len(runs):  # The dealer is told only of the ops that it deals for.
                # In lockstep it must go first. On a link, a command must precede what is dealt.
                commands.insert(0 if self.is_in_process else 1, (live, [roles.dealer]))
            for its_runs, recipients in commands:
                command = messages.RunBatch(runs[-1].step, its_runs)
                self.deliver(command, dict.fromkeys(recipients, ()))
        self.push()

    @contextlib.contextmanager
    def _sending(self, roles: Roles) -> Iterator[None]:
        self.group_id(roles)
        if not self.held_back:  # Once for each write to the sockets is enough.
            self.collect_garbage()
        try:
            yield
        except BaseException:
            self.openings.invalidate()
            raise

    def _command(self, launch: Launch) -> Run:
        op, step, group = launch.op, next_number(), self.group_id(launch.roles)
        caches = op.primitive.caches_openings and launch.needs_dealer
        openings = self.openings.assign(op, group, step) if caches else ()
        return Run(
            op.name,
            op.primitive,
            op.inputs,
            step,
            group,
            launch.outputs,
            launch.preprocessed,
            openings,
            launch.kept,
        )

    def deal_ahead(self, roles: Roles, ops: Sequence[Op[Ref]]) -> None:
        """Deals for these ops, and waits for the holders. After an error they keep none of it."""
        dealt = [(op, next_number()) for op in ops]
        with self.lock:
            try:
                for op, output in dealt:
                    group, inputs = self.group_id(roles), [Ref(0, s, (), 0) for s in op.shapes]
                    deal = Deal("preprocess", op.primitive, inputs, next_number(), group, [output])
                    self.deliver(deal, dict.fromkeys([roles.dealer, *roles.holders], ()))
                self.confirm(roles, [output for _, output in dealt])
            except BaseException:
                self._garbage += [(roles, output) for _, output in dealt]
                raise
            for op, output in dealt:
                key = roles, *op.dealing
                self.dealt_ahead.setdefault(key, collections.deque()).append(output)

    def take_preprocessed(self, roles: Roles, op: Op[Ref]) -> int | None:
        """The id of something that was dealt ahead for an op like this one. It is given once."""
        if not (unused := self.dealt_ahead.get(key := (roles, *op.dealing))):
            return None
        if len(unused) == 1:
            del self.dealt_ahead[key]
        return unused.popleft()

    def drop_preprocessed(self, is_affected: Callable[[Roles], bool]) -> None:
        for key in [key for key in self.dealt_ahead if is_affected(key[0])]:
            self._garbage += [(key[0], each) for each in self.dealt_ahead.pop(key)]

    def confirm(self, roles: Roles, ids: list[int]) -> None:
        """Waits until every holder has these, and raises if one cannot."""
        with self.lock:
            self.send_queued()
            command = messages.Confirm(next_number(), ids)
            self.deliver(command, dict.fromkeys(roles.holders, ()))
            for holder in roles.holders:
                self.answer(holder, command.step, messages.Data)

    def finalizer(self, roles: Roles, object_id: int) -> Callable[[], None]:
        """A `__del__` that frees these shares with the next command. See Note [Finalizers]."""
        return functools.partial(self._garbage.append, (roles, object_id))

    def collect_garbage(self) -> None:
        with self.lock:
            by_holder = collections.defaultdict(list)
            for _ in range(len(self._garbage)):
                roles, object_id = self._garbage.popleft()
                if self.scheduler.uses[object_id]:
                    self._garbage.append((roles, object_id))
                    continue
                for holder in roles.holders:
                    by_holder[holder].append(object_id)
                if object_id in self.openings.by_share:
                    del self.openings.by_share[object_id]
                    by_holder[roles.dealer].append(object_id)
            for worker_id, dropped in self.dropped_tensors.items():
                while dropped:
                    by_holder[worker_id].append(dropped.popleft())
            for holder, ids in by_holder.items():
                if holder == COORDINATOR or holder in self.worker_ids:
                    self.deliver(messages.Free(next_number(), ids), {holder: ()})

    def clear(self, worker_id: WorkerId) -> None:
        with self.lock:
            self.drop_preprocessed(lambda roles: worker_id in roles.holders)
            self.send_queued()
            self.openings.invalidate()
            self.deliver(messages.Clear(next_number()), {worker_id: ()})
            self.push()

    def count(self, worker_ids: Sequence[WorkerId]) -> list[messages.Counters]:
        """Waits for the workers to finish all earlier commands, and returns their counters."""
        with self.lock:
            self.scheduler.is_on = False
            self.send_queued()
            self.collect_garbage()
            command = messages.Count(next_number())
            self.deliver(command, dict.fromkeys(worker_ids, ()))
            answers = [self.answer(w, command.step, messages.Counters).body for w in worker_ids]
            for traffic in [self.own_node.take_traffic(), *(each.traffic for each in answers)]:
                for meter in open_meters:
                    meter.add(traffic)
            if failures := [each.failure for each in answers if each.failure]:
                raise WorkerError("\n".join(dict.fromkeys(failures)))
            return answers
