"""`Algorithm`, whose five jobs a subclass may override, and the `Round` that it works with.

`ServerRound` in server.py implements `Round`.
"""

import difflib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, TypeVar

from torch import Tensor

from hushtorch.errors import UsageError
from hushtorch.federated.history import ClientId
from hushtorch.federated.local.cohort import Cohort

Report = TypeVar("Report", Tensor, dict[str, Tensor])
State = dict[str, Tensor]
"""What the server keeps from round to round. It goes into checkpoints."""

_JOBS = {
    "choosing the clients": ["choose"],
    "the clients' work": ["exchange", "local_update"],
    "aggregating": ["aggregate"],
    "the server's step": ["server_step"],
    "personalising": ["personalise"],
}


class Round(ABC):
    """What `Algorithm.choose` and `Algorithm.exchange` use to reach a round's clients."""

    number: int
    """The round's number, from 1."""
    weights: Tensor
    """The server's model, as one vector. Do not change it."""
    state: dict[str, Tensor]
    """The tensors that the server keeps from round to round, by name."""
    lr: float
    """The clients' learning rate in this round."""
    names: list[str]
    """The parameters in a vector of weights, in order. Those in `local` are not among them."""

    @property
    @abstractmethod
    def ids(self) -> list[ClientId]:
        """The clients that are still in the round, in the order of `ask_each` and `keep`.

        Under `DifferentialPrivacy` the sample is secret, and this raises a PrivacyError.
        """

    @abstractmethod
    def split(self, weights: Tensor) -> dict[str, Tensor]:
        """Cuts a vector of weights, or rows of them, into its parameters.

        Args:
            weights: A tensor whose last dimension has a number for each weight.

        Returns:
            By name, a view in each parameter's shape.
        """

    @property
    @abstractmethod
    def share_of_population(self) -> float:
        """The fraction of the whole population's weight that the last `gather` averaged over."""

    @abstractmethod
    def gather(self, report: Callable[..., Report], **sent: Tensor) -> Report:
        """Has the clients run a method, and aggregates what it returns.

        An algorithm gets no other reports, so secure aggregation and privacy cover any of them.

        Args:
            report: `report(cohort, **sent)` gives a tensor with a row a client, or a dict of them.
            **sent: Tensors that every client receives.

        Returns:
            One row of each tensor. Integers and half floats come back in the weights' dtype.

        Raises:
            UsageError: If the report is complex, or lacks a row for each client.
        """

    @abstractmethod
    def ask_each(self, report: Callable[[Cohort], Tensor]) -> tuple[Tensor, Tensor]:
        """Has the clients run a method, and collects their answers without aggregating them.

        Args:
            report: `report(cohort)` gives a tensor with a row for each client.

        Returns:
            Each client's row, and each client's number of samples.

        Raises:
            PrivacyError: Under secure aggregation or differential privacy.
        """

    @abstractmethod
    def keep(self, is_kept: Tensor) -> None:
        """Continues the round with only some of its clients.

        Args:
            is_kept: One bool for each row that `ask_each` returned.
        """


class Algorithm:
    """The base class of algorithms. With nothing overridden, it is FedAvg.

    It holds only settings, so one instance can serve many runs. `a + b` combines two algorithms
    that override different jobs, as in `FedProx() + RFA()`.

    Examples:
        >>> class SignSGD(fl.Algorithm):
        ...     def local_update(self, clients):
        ...         return -clients.lr * clients.full_gradient().sign()
        >>> clients = fl.synthetic(clients=3, samples=20)
        >>> fl.simulate(nn.Linear(60, 10), clients, SignSGD() + fl.Median(), rounds=2)
        Result(2 rounds, ...)
    """

    keeps_stragglers = False
    """Whether the partial work of a straggler is used."""
    reports: ClassVar[tuple[str, ...]] = ("local_update",)
    """The methods that a round may have the clients run. A worker runs no other."""

    def __init_subclass__(cls, **options: object) -> None:
        """Refuses a misspelt override, which would silently leave the run as FedAvg."""
        super().__init_subclass__(**options)
        hooks = [hook for hooks in _JOBS.values() for hook in hooks]
        unchanged = [hook for hook in hooks if getattr(cls, hook) is getattr(Algorithm, hook)]
        for name, member in vars(cls).items():
            is_helper = name.startswith("_") or name in cls.reports or not callable(member)
            if not is_helper and (meant := difflib.get_close_matches(name, unchanged, 1, 0.85)):
                raise UsageError(
                    f"{cls.__name__}.{name} would never be called. Name it {meant[0]}, or "
                    f"_{name} if it is a helper."
                )

    @property
    def fewest_clients(self) -> int:
        """How many reports `aggregate` needs. A round with fewer is skipped."""
        return 1

    def choose(self, round: Round) -> None:
        """On the server: may narrow down the sampled clients, with `round.keep`.

        Args:
            round: The round that is starting.
        """

    def exchange(self, round: Round) -> Tensor:
        """On the server: has the clients work, with `round.gather`.

        Args:
            round: The current round.

        Returns:
            [weights]: the clients' combined update.
        """
        return round.gather(self.local_update)

    def local_update(self, clients: Cohort) -> Tensor:
        """On the clients: trains.

        Args:
            clients: Some of the round's clients.

        Returns:
            [clients, weights]: the change that each client proposes.
        """
        clients.train()
        return clients.update

    def aggregate(self, reports: Tensor, shares: Tensor) -> Tensor:
        """On the server: combines the clients' reports.

        Args:
            reports: [clients, numbers]: one part of each client's report.
            shares: [clients]: each client's fraction of the samples. They add up to 1.

        Returns:
            [numbers]: the combined row.
        """
        return shares @ reports

    def server_step(self, update: Tensor, state: State) -> Tensor:
        """On the server: takes the server optimizer's step.

        Args:
            update: What `exchange` returned.
            state: Tensors that last from round to round. It may be changed.

        Returns:
            [weights]: what is added to the server's weights.
        """
        return update

    def personalise(self, clients: Cohort) -> None:
        """On the clients: may train their own copies of the model, before those are scored.

        Args:
            clients: Some of the clients that are being scored.
        """

    @property
    def _components(self) -> tuple["Algorithm", ...]:
        """The algorithms that were added together to make this one, or else only itself."""
        return (self,)

    def overrides(self, hook: str) -> bool:
        """Tells whether this algorithm does a job differently from FedAvg.

        Args:
            hook: The name of one of the methods above.

        Returns:
            True if it overrides that method.
        """
        return getattr(getattr(self, hook), "__func__", None) is not getattr(Algorithm, hook)

    def __add__(self, other: "Algorithm") -> "Algorithm":
        return _Combined(self, other) if isinstance(other, Algorithm) else NotImplemented

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({settings})"


class _Combined(Algorithm):
    def __init__(self, *parts: Algorithm) -> None:
        self._parts = parts
        self.keeps_stragglers = any(part.keeps_stragglers for part in parts)
        for job, hooks in _JOBS.items():
            overriders = [part for part in parts if any(map(part.overrides, hooks))]
            if len(overriders) > 1:
                raise UsageError(
                    f"{overriders[0]!r} and {overriders[1]!r} both change {job}: choose one"
                )
            vars(self).update({hook: getattr(part, hook) for part in overriders for hook in hooks})

    @property
    def fewest_clients(self) -> int:
        return max(part.fewest_clients for part in self._parts)

    @property
    def _components(self) -> tuple[Algorithm, ...]:
        return tuple(term for part in self._parts for term in part._components)

    def __repr__(self) -> str:
        return " + ".join(map(repr, self._parts))
