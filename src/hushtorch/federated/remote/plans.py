"""`aggregate`: the secure sum of a Plan that each owner runs on its own data."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from hushtorch.errors import PrivacyError, RangeError, UsageError, WorkerError
from hushtorch.federated.aggregation.rows import EXACT_INTEGERS
from hushtorch.federated.aggregation.secure import SecureAggregation
from hushtorch.federated.remote import wire
from hushtorch.federated.remote.dispatcher import DEFAULT_DEADLINE, Dispatcher
from hushtorch.federated.remote.matching import common_names
from hushtorch.runtime.aten.specs import DTYPES
from hushtorch.runtime.coordinator.directory import Party, WorkerPool


def aggregate(
    plan: str,
    owners: WorkerPool | Iterable[Party],
    *,
    data: str,
    aggregators: Sequence[Party] | None = None,
    quorum: int | None = None,
    deadline: float | None = DEFAULT_DEADLINE,
) -> Tensor | tuple[Tensor, ...] | dict[str, Tensor]:
    """Sums what a plan returns at each owner. No one sees a single owner's result.

    Args:
        plan: A key of `plans` in the owners' configs. It gets the first owner's column order.
        owners: What `sy.connect` gives, or some of its workers.
        data: The name or a tag of their data set.
        aggregators: By default the data set's `holders`, or else the cluster's.
        quorum: The fewest owners that the sum may be over. By default all of them.
        deadline: The seconds that an owner has to answer. None waits while it is alive.

    Returns:
        The sum: a tensor, or a tuple or dict of them, as the plan returns.

    Raises:
        UsageError: If an argument is invalid, or no worker hosts `data`.
        PrivacyError: If an owner's policy refuses the sum, or too few owners took part.
        WorkerError: If an aggregator or a needed owner is late or gone.
        RangeError: If the sum is too large for the plan's dtype.
    """
    if not isinstance(plan, str):
        raise UsageError("owners run only their own code: pass the plan's name in their configs")
    dispatcher = Dispatcher(owners, data, deadline)
    # Only an owner knows whether its plan takes the labels, and it checks the classes if so.
    dispatcher.names = common_names(dispatcher.find_owners(), needs_labels=False)
    found, cluster = dispatcher.owners, dispatcher.cluster
    if aggregators is None:
        named = next((each.holders for each in found.values() if each and each.holders), ())
        aggregators = named or (cluster.holders if cluster else ())
    needed = max(2, len(found)) if quorum is None else quorum
    dispatcher.configure_sums(len(found), SecureAggregation(*aggregators), needed)
    for error in dispatcher.rpc.why_gone(dispatcher.aggregators).values():
        raise error
    dispatcher.warn_of_no_noise(f"the sum of {plan!r}")
    result, results = dispatcher.run_job([*found], 0, wire.PlanJob(plan)), {}
    if result.sums is None or result.spec is None:
        kind = WorkerError if result.replies.gone or result.replies.late else PrivacyError
        raise kind(f"no sum of {plan!r}: {result.shortfall}")
    for part in result.spec.parts:
        total, dtype = result.sums.parts[part.name].view(part.shape), DTYPES[part.dtype]
        if dtype.is_floating_point:
            results[part.name] = total.to(dtype)
            is_held = results[part.name].double().isfinite()
        else:
            results[part.name], is_held = total.round().long(), total.abs() < EXACT_INTEGERS
        if not is_held.all():
            raise RangeError(
                f"the sum of {plan!r} is too large to give as {part.dtype}: have the plan return "
                "float64"
            )
    if result.spec.kind == "dict":
        return results
    return tuple(results.values()) if result.spec.kind == "tuple" else results.popitem()[1]
