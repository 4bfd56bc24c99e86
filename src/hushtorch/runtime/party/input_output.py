"""Secret-shares a worker's own plain tensor, and reveals a shared one to a worker."""

from collections.abc import Iterator

import torch

from hushtorch.errors import WorkerError
from hushtorch.protocols import sharing
from hushtorch.protocols.alarm import Alarm
from hushtorch.protocols.sharing import expand, shapes_sent, split, to_send
from hushtorch.ring import encoding
from hushtorch.ring.prg import KEY_SHAPE
from hushtorch.runtime.aten.specs import DTYPES
from hushtorch.runtime.party.runner import PartyState
from hushtorch.runtime.transport.frames import Frame
from hushtorch.runtime.transport.messages import Data, Failure, Recipient, RevealTo, Split


def share_input(node: PartyState, command: Split) -> Iterator[None]:
    """The owner splits one of its tensors and sends the parts, and each holder keeps its share."""
    step, holders, store = command.step, command.roles.holders, node.store
    if node.id == command.owner:
        try:
            (ring,) = store.look_up([command.source])
            if ring.dtype is not torch.int64 or ring.is_sparse:
                raise TypeError("the values are not in the ring")
            frames = [Frame(Data(step), [part]) for part in split(ring.cpu(), len(holders))]
        except Exception as error:
            frames = [Frame(Failure(step, store.explain("share", error)))] * len(holders)
        for holder, frame in zip(holders, frames, strict=True):
            if holder == node.id:
                own = frame
            else:
                node.traffic.bytes += node.transport.send(holder, frame)
        node.transport.flush()
    yield
    if node.id not in holders:
        return
    is_first = node.id == holders[0]
    try:
        if node.id != command.owner:
            expected = command.shape if is_first else KEY_SHAPE
            (part,) = node.transport.tensors(command.owner, step, [expected])
        elif isinstance(own.message, Failure):
            raise WorkerError(own.message.reason)
        else:
            (part,) = own.tensors
        node.shares[command.output] = expand(part, command.shape, is_first).to(store.device)
    except Exception as error:
        store.failures[command.output] = store.explain("share", error)


def reconstruct(node: PartyState, command: RevealTo, to: Recipient) -> Alarm:
    """The recipient of a reveal adds the shares up. If it is a holder, it has one of them."""
    store, (ref,), (output,) = node.store, command.inputs, command.outputs
    own, shapes = node.shares.pop(output, None), shapes_sent(ref.shape, to.alarm is not None)
    try:
        if output in store.failures:
            raise WorkerError(store.failures[output])
        others = [holder for holder in to.holders if holder != node.id]
        sent = [node.transport.tensors(holder, command.step, shapes) for holder in others]
        total, alarm = sharing.reconstruct(sent if own is None else [*sent, to_send(own)])
        total = total.zero_() if alarm.is_error else total
        store.tensors[output] = encoding.decode(total, to.scale, DTYPES[to.dtype]).to(store.device)
    except Exception as error:
        store.failures[output] = store.explain("reveal_to", error)
        return Alarm()
    return alarm
