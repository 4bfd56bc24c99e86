"""The loop in which a worker's process carries out its coordinator's commands."""

import math
from typing import NoReturn

import torch

from hushtorch.errors import WorkerError
from hushtorch.runtime.party.node import Node
from hushtorch.runtime.transport.messages import COORDINATOR, Call, Command, RpcRequest, first_step
from hushtorch.runtime.transport.tls_transport import TlsTransport


def serve_commands(node: Node, transport: TlsTransport, most_objects: float = math.inf) -> NoReturn:
    """Raises WorkerError when the coordinator is gone, or has broken a rule."""
    store = node.store
    with torch.inference_mode():
        while True:
            message, tensors = transport.take(COORDINATOR)
            if isinstance(message, Call):  # Fast path: the most frequent message needs no reply.
                store.call(message)
            elif isinstance(message, Command):  # Anything else is left from a step that failed.
                if first_step(message) <= transport.finished_step:
                    raise WorkerError(f"step {first_step(message)} has already run")
                if isinstance(message, RpcRequest):  # A service may train a model.
                    with torch.inference_mode(False):
                        node.run(message, tensors)
                else:
                    node.run(message, tensors)
                del tensors  # They may be a whole model, and the next command's would join them.
                transport.finished_step = message.step
                transport.flush_if_large()
            if node.objects + len(store.failures) > most_objects:
                raise WorkerError(
                    f"the session is past its limit of {most_objects:,} objects (limits.objects)"
                )
