"""How one party's frames reach the others, in memory or over TLS."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from hushtorch.errors import WorkerError
from hushtorch.ring.words import Shape
from hushtorch.workers.messages import Data, Failure, Frame, WorkerId


class Post(ABC):
    @abstractmethod
    def send(self, peer: WorkerId, frame: Frame) -> int:
        """Queues the frame and returns its size. Leave its tensors alone until a `flush`."""

    @abstractmethod
    def flush(self) -> None:
        """Waits until all that is queued has left."""

    @abstractmethod
    def peek(self, peer: WorkerId) -> Frame:
        """Waits for the next frame from `peer`, and leaves it in place."""

    @abstractmethod
    def take(self, peer: WorkerId) -> Frame:
        """Waits for the next frame from `peer`."""

    def answer(self, peer: WorkerId, step: int) -> Frame:
        """What `peer` sends for `step`, past any leftovers of steps that were abandoned."""
        while (sent_for := self.peek(peer).message.step) < step:
            self.take(peer)
        if sent_for > step:
            raise WorkerError(f"worker {peer!r} skipped a step")
        frame = self.take(peer)
        if isinstance(frame.message, Failure):
            raise WorkerError(frame.message.reason)
        return frame

    def tensors(self, peer: WorkerId, step: int, shapes: Sequence[Shape]) -> Sequence[Tensor]:
        message, tensors = self.answer(peer, step)
        if not isinstance(message, Data) or [tensor.shape for tensor in tensors] != list(shapes):
            raise WorkerError(f"worker {peer!r} sent something that the protocol does not expect")
        return tensors
