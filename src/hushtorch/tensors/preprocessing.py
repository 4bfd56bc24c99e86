"""Dealing ahead of time, so that the holders can later work without the dealer."""

import collections
from collections.abc import Callable
from typing import cast

from hushtorch.errors import UsageError
from hushtorch.ranges import require_count
from hushtorch.runtime.coordinator.group import Group
from hushtorch.runtime.coordinator.trace import Trace, tracing
from hushtorch.runtime.coordinator.traffic import finish_deferred
from hushtorch.runtime.op import Op
from hushtorch.runtime.transport.messages import Ref
from hushtorch.tensors.reachable import reachable_from
from hushtorch.tensors.rollback import UndoLog
from hushtorch.tensors.shared import SharedTensor
from hushtorch.tensors.values.backends import Shares
from hushtorch.tensors.values.value import Value
from hushtorch.torch_internals import tree_leaves

_BOOKKEEPING_BYTES = 2048  # What a holder spends on one op's preprocessing, however small.


def preprocess(step: Callable[[], object], times: int = 1, *, max_bytes: int = 4 << 30) -> None:
    """Deals the correlated randomness for the next calls of `step()`, so that they need no dealer.

    To learn what is needed, it traces those calls: nothing is sent, and a reveal gives zeros. What
    they do to shared tensors, gradients, modules, optimizers, schedulers and torch's generator is
    undone. What they do to other things, such as a list or an iterator, is not. Any later op of the
    same kind and shapes may use what was dealt, once.

    Args:
        step: A function of no arguments that computes on shared tensors.
        times: How many calls to deal for.
        max_bytes: The most to deal, as the holders keep it in memory.

    Raises:
        UsageError: It would deal more than `max_bytes`, the step does something that cannot be
            undone, such as an op on pointers, or another thread uses shares meanwhile.

    Examples:
        >>> x = sy.share(torch.ones(3), alice, bob, crypto_provider=dealer)
        >>> sy.preprocess(x.relu)
        >>> with sy.traffic() as sent:
        ...     y = x.relu()
        >>> sent.dealer_bytes
        0
    """
    if not callable(step):
        raise UsageError("step must be a function, as in preprocess(lambda: model(x))")
    require_count("times", times, least=0)
    for group, ops in _trace(step, times, max_bytes).items():
        group.network.deal_ahead(group.roles, ops)


def _trace(step: Callable[[], object], times: int, max_bytes: int) -> dict[Group, list[Op[Ref]]]:
    """Traces every call, as they can differ: Adam's factors change, and momentum starts empty."""
    ops: dict[Group, list[Op[Ref]]] = collections.defaultdict(list)
    size = 0.0

    def record(group: Group, op: Op[Ref]) -> None:
        nonlocal size
        ops[group].append(op)
        size += op.primitive.cost(op.shapes).dealer_bytes + _BOOKKEEPING_BYTES

    finish_deferred()
    log = UndoLog()
    with tracing(Trace(record, log.save)), log.undoing(step):
        for done in range(1, times + 1):
            results = tree_leaves(step())
            finish_deferred()
            for result in results:
                if isinstance(result, SharedTensor) and not result._is_consumed:
                    result._reveal()  # An argmax is computed only when it is first used.
            if (expected := size / done * times) > max_bytes:
                raise UsageError(
                    f"this would deal about {expected / 1e6:,.1f} MB ahead, past the limit of "
                    f"{max_bytes / 1e6:,.1f} MB. Deal for fewer steps or a smaller batch, or raise "
                    "max_bytes if the holders have the memory."
                )
        # Revealing an alarm takes the dealer, who may be gone when the weights are revealed.
        for each in reachable_from(step) if times else ():
            if issubclass(type(each), SharedTensor) and _has_alarm(cast(SharedTensor, each)):
                cast(SharedTensor, each)._reveal()
    return ops


def _has_alarm(tensor: SharedTensor) -> bool:
    content = tensor._storage and tensor._storage.content
    shares = vars(content.buffer).get("handle") if isinstance(content, Value) else None
    return isinstance(shares, Shares) and bool(shares.causes)
