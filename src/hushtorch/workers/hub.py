"""One party's links to all the others, served from a single thread.

Note [No deadlock]
Whatever a party waits for, it meanwhile writes every link's backlog and reads every link. So two
holders can send each other frames of any size at once. Reading ahead is bounded, which holds back
a dealer or a coordinator that is far in front. That cannot stall the earliest unfinished step,
as the link that a party is waiting on is always read.
"""

import select
from collections.abc import Mapping

from hushtorch.errors import WorkerError
from hushtorch.workers.interrupts import deferred_interrupts
from hushtorch.workers.link import Link
from hushtorch.workers.messages import Frame, WorkerId
from hushtorch.workers.post import Post

_READ_AHEAD_BYTES = 1 << 25
_READ_AHEAD_FRAMES = 256


class Hub(Post):
    def __init__(self, links: Mapping[WorkerId, Link]) -> None:
        self.links = links
        self.finished_step = 0
        """Frames for this step and earlier ones are leftovers, and are dropped."""

    def send(self, peer: WorkerId, frame: Frame) -> int:
        return self.links[peer].queue(frame)

    def flush(self) -> None:
        with deferred_interrupts:
            while self._push():
                self._wait(awaited=None)

    def flush_if_large(self) -> None:
        """Lets a few small frames wait for more. They leave at the latest when this party waits."""
        if any(link.has_large_backlog for link in self.links.values()):
            self.flush()

    def peek(self, peer: WorkerId) -> Frame:
        link = self.links[peer]
        if not link.inbox:
            with deferred_interrupts:
                self._fill(peer, link)
        return link.inbox[0]

    def take(self, peer: WorkerId) -> Frame:
        self.peek(peer)
        return self.links[peer].pop()

    def require_alive(self, peer: WorkerId) -> None:
        if reason := self.links[peer].lost:
            raise WorkerError(f"worker {peer!r} is gone: {reason}")

    def _fill(self, peer: WorkerId, link: Link) -> None:
        while not link.inbox:
            if link.has_unread:
                link.pull()
                continue
            self._push()
            self.require_alive(peer)
            self._wait(awaited=link)

    def _push(self) -> bool:
        """Writes what it can, and says whether a backlog remains."""
        remains = False
        for link in self.links.values():
            if link.has_backlog:
                link.push()
                remains |= link.has_backlog
        return remains

    def _wait(self, awaited: Link | None) -> None:
        """Sleeps until some link can move, and reads from it. See Note [No deadlock]."""
        poller, by_descriptor = select.poll(), {}
        for link in self.links.values():
            while link.inbox and link.inbox[0].message.step <= self.finished_step:
                link.pop()
            has_room = link.inbox_bytes < _READ_AHEAD_BYTES and len(link.inbox) < _READ_AHEAD_FRAMES
            events = select.POLLIN * has_room | select.POLLOUT * link.has_backlog
            if events and not link.lost:
                poller.register(link.connection, events)
                by_descriptor[link.connection.fileno()] = link
        polled = deferred_interrupts.poll(poller)
        ready = [by_descriptor[fd] for fd, events in polled if events & ~select.POLLOUT]
        for link in [awaited] if awaited in ready else ready:
            link.pull()
