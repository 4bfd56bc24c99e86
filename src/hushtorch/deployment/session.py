"""One coordinator's session with a worker, in a process of its own."""

import functools
import itertools
import logging
import os
import resource
import signal
import socket
import ssl
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import msgspec
import numpy as np
import torch
from torch import Tensor

from hushtorch.deployment import handshake
from hushtorch.deployment.config_files import WorkerSetup
from hushtorch.deployment.hosting import CATALOGUE, HostedData
from hushtorch.deployment.listener import Coordinator
from hushtorch.deployment.on_request import RequestHook
from hushtorch.deployment.peering import PEERING, Peering, open_link
from hushtorch.deployment.probe import start_device
from hushtorch.errors import WorkerError
from hushtorch.policy.analyses import AnalysisService
from hushtorch.policy.approval_queue import ApprovalQueue, OwnerRules
from hushtorch.policy.budget import BudgetLedger
from hushtorch.policy.consent import ConsentService
from hushtorch.policy.datasets import Listing
from hushtorch.policy.federation.owner import Owner
from hushtorch.policy.join import JoinService
from hushtorch.policy.lineage import Lineage
from hushtorch.policy.messages import ANALYSIS, CONSENT
from hushtorch.policy.node import GuardedNode
from hushtorch.policy.state_folder import StateFolder
from hushtorch.policy.store import GuardedStore, SearchableData
from hushtorch.runtime.devices import parse_device
from hushtorch.runtime.joining import JOIN
from hushtorch.runtime.party.resources import keep_freed_memory
from hushtorch.runtime.party.services import Service
from hushtorch.runtime.party.serving import serve_commands
from hushtorch.runtime.saves import SERVICE as SAVES
from hushtorch.runtime.saves import Saves
from hushtorch.runtime.transport.link import GOODBYE
from hushtorch.runtime.transport.messages import COORDINATOR, WorkerId
from hushtorch.runtime.transport.tls_transport import TlsTransport

log = logging.getLogger("hushtorch")


class Session:
    def __init__(
        self,
        setup: WorkerSetup,
        coordinator: Coordinator,
        channel: socket.socket,
        others: Sequence[SearchableData],
        refresh: Callable[[WorkerSetup], None],
    ) -> None:
        config, self._setup, self._channel = setup.config, setup, channel
        self._coordinator, self._relay = coordinator.name, coordinator.relay
        self._transport = transport = TlsTransport({})
        transport.on_loss = self._note_loss
        rules = OwnerRules(config.data, [*config.coordinators], is_strict=config.version > 1)
        # Every service finds data here alone, so what is left out does not exist for the session.
        self._hosted = {
            name: HostedData(config.name, name, data)
            for name, data in config.data.items()
            if rules.allows(coordinator.name, name)
        }
        hosted: list[SearchableData] = [*self._hosted.values(), *others]
        hosted += [words for each in self._hosted.values() for words in each.words()]
        store = GuardedStore(config.name, hosted, parse_device(config.device))
        hook = RequestHook(config.on_request, setup.folder)
        self._approvals = ApprovalQueue(
            StateFolder(setup.state),
            config.name,
            coordinator.name,
            {each.source.data for each in hosted if each.source.is_open},
            config.limits.approval_seconds,
            transport.has_command,
            rules,
            lambda request: hook.start(str(request.id), msgspec.json.encode(request)),
        )
        self._node = node = GuardedNode(store, transport, self._approvals)
        node.on_arrival = self._write_to_inbox
        self._peering = Peering(setup, coordinator.session, transport, refresh)
        self._arrivals = itertools.count(1)
        saves = Saves(node, setup.state / "saves" / coordinator.name, config.limits.disk_bytes)
        analyses = AnalysisService(node, self._hosted, BudgetLedger(setup.state, node.name))
        node.services |= {
            PEERING: self._peering,
            CATALOGUE: Service(str, self._catalogue),
            SAVES: saves,
            CONSENT: ConsentService(node, analyses),
            ANALYSIS: analyses,
            JOIN: JoinService(node, self._hosted),
            **Owner(
                node, transport, self._hosted, self._approvals, config.limits.frame_mb << 20
            ).services,
        }

    def run(self, connection: ssl.SSLSocket) -> NoReturn:
        setup, limits = self._setup, self._setup.config.limits
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The server decides when sessions end.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        sys.path.insert(0, str(setup.folder))  # For the owner's models and plans.
        torch.manual_seed(int.from_bytes(os.urandom(7)))  # Forked sessions would draw alike.
        keep_freed_memory()
        if limits.threads:
            torch.set_num_threads(limits.threads)
        connection.settimeout(limits.handshake_seconds)
        connection.sendall(handshake.encode(handshake.Hello()))
        self._transport.add(COORDINATOR, open_link(connection, setup, self._relay))
        self._transport.start_heartbeat()
        threading.Thread(target=self._accept_peers, daemon=True).start()
        start_device(setup.config.device)  # Before the limit, as a driver maps much memory.
        _limit_memory(limits.memory_mb << 20)
        self._node.store.memory_limit = (
            f"no memory is left. A session has a limit of {limits.memory_mb:,} MiB "
            "(limits.memory_mb)."
        )
        try:
            serve_commands(self._node, self._transport, limits.objects)
        except WorkerError as error:
            self._end(str(error))
        except Exception as error:
            log.warning("a command failed: %r", error)
            self._end(f"it could not carry out a command ({type(error).__name__})")

    def _end(self, reason: str) -> NoReturn:
        log.info("ending the session: %s", reason)
        self._transport.close(reason, told=reason)
        os._exit(0)

    def _note_loss(self, peer: WorkerId, reason: str) -> None:
        if peer == COORDINATOR and reason == GOODBYE:
            self._end(f"the coordinator {self._coordinator!r} has disconnected")
        if peer == COORDINATOR:
            self._end(f"the coordinator {self._coordinator!r} is gone: {reason}")
        if not reason.startswith("the coordinator "):
            log.warning("worker %r is gone: %s", peer, reason)

    def _accept_peers(self) -> None:
        """The server sends a byte with each peer's connection, and at last any reason to end."""
        while (received := socket.recv_fds(self._channel, 1, 1))[1]:
            self._peering.admit(socket.socket(fileno=received[1][0]))
        reason = (received[0] + self._channel.recv(1024)).decode(errors="replace")
        self._transport.interrupt(functools.partial(self._end, reason or "it was stopped"))

    def _catalogue(self, tag: str, step: int, tensors: Sequence[Tensor]) -> list[Listing]:
        return [each.listing() for each in self._hosted.values() if tag in each.tags]

    def _write_to_inbox(self, revealed: Tensor, lineage: Lineage) -> None:
        inbox, limit = self._setup.config.inbox, self._setup.config.limits.disk_bytes
        if inbox is None:
            return
        path = inbox / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-{next(self._arrivals)}.npy"
        try:
            inbox.mkdir(0o700, parents=True, exist_ok=True)
            if any(each.is_fault for each in self._approvals.issues(lineage.sharings)):
                raise ValueError("an op that it comes from failed")
            if revealed.nbytes + sum(each.stat().st_size for each in inbox.glob("*.npy")) > limit:
                raise ValueError("the inbox is at limits.disk_mb")
            # NumPy has no bfloat16 or float8.
            is_narrow = revealed.is_floating_point() and revealed.itemsize < 4
            values = (revealed.float() if is_narrow else revealed).cpu().numpy()
            np.save(path, values, allow_pickle=False)
            log.info("a result was revealed to this worker: %s", path)
        except (OSError, ValueError) as error:
            log.error("a result that was revealed to this worker is not in the inbox: %s", error)


def _limit_memory(most: int) -> None:
    """Allows `most` bytes more than it inherited. Only Linux counts mapped memory in this limit."""
    if sys.platform == "linux":
        inherited = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
        if ceiling == resource.RLIM_INFINITY or inherited + most < ceiling:
            resource.setrlimit(resource.RLIMIT_DATA, (inherited + most, ceiling))
