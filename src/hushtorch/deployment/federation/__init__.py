"""A worker's half of federated rounds and secure sums: as an owner, and as an aggregator."""

from collections.abc import Mapping

from hushtorch.deployment.desk import Desk
from hushtorch.deployment.federation.aggregator import Aggregator
from hushtorch.deployment.federation.ledger import Ledger
from hushtorch.deployment.federation.owner import Owner
from hushtorch.deployment.hosting import HostedData
from hushtorch.federated.remote import wire
from hushtorch.workers.party.node import Node, Service
from hushtorch.workers.wire.hub import Hub


def services(
    node: Node, hub: Hub, hosted: Mapping[str, HostedData], desk: Desk
) -> dict[str, Service]:
    ledger = Ledger(desk.folder / "federated.sqlite")
    aggregator = Aggregator(node.id, hub, desk, ledger)
    owner = Owner(node, hub, hosted, desk, ledger, aggregator)
    return {wire.ENQUIRE: owner.enquire, wire.WORK: owner.work, wire.SUM: aggregator.sum}
