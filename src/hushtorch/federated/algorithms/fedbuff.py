"""FedBuff (Nguyen et al., 2022): the server steps whenever enough updates have arrived.

This file has its settings. Who arrives when is up to federated/clock.py, or to the real workers.
"""

from dataclasses import dataclass

from hushtorch.errors import UsageError
from hushtorch.federated.algorithms.base import Algorithm
from hushtorch.ranges import require_between, require_count


@dataclass
class FedBuff(Algorithm):
    """Asynchronous rounds. A round is one step of the server, by the mean of a buffer of updates.

    An update's **staleness** is how many steps the server took while its client trained. As in the
    paper, the mean is not weighted by samples. A client that has reported waits for the next step.

    Args:
        buffer: How many updates make a step. If there are fewer clients, all of them.
        concurrency: How many clients train at any time. By default `clients_per_round`.
        exponent: An update is scaled by (1 + staleness) ** -exponent.
        server_lr: The server's learning rate.
    """

    buffer: int = 10
    concurrency: int | None = None
    exponent: float = 0.5
    server_lr: float = 1.0

    def __post_init__(self) -> None:
        require_count("buffer", self.buffer)
        require_count("concurrency", 1 if self.concurrency is None else self.concurrency)
        require_between("exponent", self.exponent, 0)
        require_between("server_lr", self.server_lr, 0)

    def weight(self, staleness: int) -> float:
        """Gives the factor on one update. Override it for another rule.

        Args:
            staleness: How many steps the server has taken since the client got the model.

        Returns:
            The factor, with the server's learning rate.
        """
        return float(self.server_lr * (1 + staleness) ** -self.exponent)


def fedbuff_in(algorithm: Algorithm) -> FedBuff | None:
    """The FedBuff in a sum of algorithms, if there is one and the others can go with it."""
    found = [each for each in algorithm._components if isinstance(each, FedBuff)]
    if found and (found[1:] or algorithm.overrides("exchange") or algorithm.overrides("choose")):
        raise UsageError(
            f"{algorithm!r} cannot be asynchronous: under FedBuff each client has a model of "
            "another age, and answers once. Combine it only with algorithms that change "
            "local_update, aggregate, server_step or personalise, such as FedProx and FedAdam."
        )
    return found[0] if found else None
