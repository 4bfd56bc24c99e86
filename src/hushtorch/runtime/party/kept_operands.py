"""A holder's side of Note [Kept operands]."""

from collections.abc import Sequence

from torch import Tensor

from hushtorch.errors import WorkerError
from hushtorch.ring import words
from hushtorch.runtime.transport.messages import Ref

_MOST_VIEWS = 8


class KeptOperands:
    def __init__(self) -> None:
        self.by_id: dict[int, tuple[Tensor, dict[Ref, Tensor]]] = {}
        """Each one's flat values, and the views that have been taken of them."""

    def keep(self, operand_id: int, payload: Sequence[Tensor]) -> None:
        if len(payload) != 1 or payload[0].ndim != 1:
            raise WorkerError("a public operand to keep is one flat tensor")
        self.by_id[operand_id] = payload[0], {}

    def view(self, ref: Ref) -> Tensor:
        """The same object each time, so that what is derived from it can be kept with it."""
        if ref.id not in self.by_id:
            raise WorkerError("a holder no longer has this public operand: run the op again")
        values, views = self.by_id[ref.id]
        if ref not in views:
            if len(views) == _MOST_VIEWS:
                views.clear()
            view = values.as_strided(ref.shape, ref.strides, values.storage_offset() + ref.offset)
            if view.numel() > values.numel():  # It would get round the limit on a frame's size.
                raise WorkerError("a view of a public operand may not repeat its elements")
            views[ref] = words.as_constant(view)
        return views[ref]
