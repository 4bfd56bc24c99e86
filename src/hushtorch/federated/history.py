"""What a federated run returns. A field is None where privacy hides it from the server."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import msgspec
from torch import Tensor, nn

from hushtorch.errors import PrivacyError, UsageError
from hushtorch.federated.model_copies import copy_of, load_tensors

ClientId: TypeAlias = str | int
PERCENTILES = (10, 50, 90)


class ClientScore(msgspec.Struct, array_like=True, gc=False):
    client: ClientId
    samples: int
    loss: float
    accuracy: float | None
    metrics: dict[str, float] = {}


class ClientCost(msgspec.Struct, array_like=True, gc=False):
    client: ClientId
    samples: int
    bytes_written: int = 0
    """Sent from the client to the server."""
    bytes_read: int = 0
    flops: int = 0
    """As LEAF counts: one forward pass for each sample that the client computed on."""


class Scores(msgspec.Struct):
    """How well the model does on one set of clients.

    Attributes:
        samples: How many samples were scored.
        loss: The mean over the samples.
        accuracy: The mean over the samples. None if the targets are not classes.
        loss_percentiles: The 10th, 50th and 90th percentiles of the clients' losses.
        accuracy_percentiles: The same for their accuracies.
        clients: Each client's own scores.
        metrics: The values of the option `metrics`, over the pooled samples. Where those cannot be
            pooled, each name starts with "mean_", and is the mean of the clients' own values.
    """

    samples: int
    loss: float
    accuracy: float | None
    loss_percentiles: dict[int, float] | None = None
    accuracy_percentiles: dict[int, float] | None = None
    clients: list[ClientScore] | None = None
    metrics: dict[str, float] = {}

    def __repr__(self) -> str:
        usual = f"samples={self.samples}, loss={self.loss:.4g}, accuracy={self.accuracy}"
        return f"Scores({usual}{f', metrics={self.metrics}' if self.metrics else ''})"


class Record(msgspec.Struct, kw_only=True):
    """What happened in one round.

    Attributes:
        round: Its number. Round 0 only scores the initial model.
        lr: The clients' learning rate.
        loss: The mean loss of the batches that the clients trained on, weighted by samples.
        participants: How many clients' updates were used.
        stragglers: The clients that did not finish in time.
        dropouts: The clients whose report was lost.
        rejected: The clients whose report had NaN or infinity, or was too large for a secure sum.
        skipped: Why the model stayed as it was, if it did.
        epsilon: The privacy spent so far. With `sy.Privacy`, that of the whole run.
        seconds: How long the round took, without its evaluation.
        costs: Each client's bytes and FLOPs.
        scores: By set: "train", "test", "val" or "held_out". Empty if the round was not scored.
        metrics: What the option `evaluate` gave. Empty if the round was not scored.
        clock: The simulated seconds from the run's start to this round's end, by its `Clock`.
        staleness: Under FedBuff, each client in the buffer, with its update's age in steps.
        clip: Under adaptive clipping, the bound for the next round.
    """

    round: int
    lr: float = 0.0
    loss: float | None = None
    participants: int | None = None
    stragglers: list[ClientId] | None = None
    dropouts: list[ClientId] | None = None
    rejected: list[ClientId] | None = None
    skipped: str | None = None
    epsilon: float | None = None
    seconds: float | None = None
    costs: list[ClientCost] | None = None
    scores: dict[str, Scores] = {}
    metrics: dict[str, float] = {}
    clock: float | None = None
    staleness: list[tuple[ClientId, int]] | None = None
    clip: float | None = None

    def __repr__(self) -> str:
        names = ["round", "loss", "participants", "rejected", "skipped", "epsilon", "scores"]
        names += ["metrics", "clock"]
        shown = (f"{name}={value!r}" for name in names if (value := getattr(self, name)))
        return f"Record({', '.join(shown)})"


@dataclass
class Result:
    """What `simulate` and `train` return.

    Attributes:
        model: The trained copy of the model. Its `local` layers have their first values.
        history: One record for each round, from round 1.
        initial: The record of round 0. It has scores if `eval_every` was given.
        is_batched: Whether the clients were trained together under vmap, and not in a loop.
        state: What the algorithm kept on the server.
        columns: From `train`: the names of the model's inputs, in order.
        classes: From `train`: the names of the model's outputs, in order.
        personal: By client, the parameters and buffers of its own, by name. It is empty if the
            clients keep none, and None from `train`, where they stay with the owners.
    """

    model: nn.Module
    history: list[Record]
    initial: Record
    is_batched: bool
    state: dict[str, Tensor] = field(default_factory=dict)
    columns: tuple[str, ...] | None = None
    classes: tuple[str, ...] | None = None
    personal: Mapping[ClientId, Mapping[str, Tensor]] | None = field(default_factory=dict)

    def model_for(self, client: ClientId) -> nn.Module:
        """Makes one client's model: the shared one, with the layers that the client keeps.

        Args:
            client: Its id. One that never trained has the first values of the `local` layers.

        Returns:
            A copy of `model`. Frozen parameters are not copied, but shared with it.

        Raises:
            UsageError: If the run has no such client.
            PrivacyError: After `train`, as such layers stay on the client's worker.
        """
        if self.personal is None:
            raise PrivacyError(
                f"any layers that {client!r} keeps never leave its worker. Its owner gets them "
                "with `hushtorch personal --config FILE --data NAME --save FILE`. The shared "
                "model is result.model."
            )
        if self.personal and client not in self.personal:
            raise UsageError(f"the run has no client {client!r}")
        return load_tensors(copy_of(self.model), self.personal.get(client, {}))

    @property
    def scores(self) -> dict[str, Scores]:
        """The scores of the last evaluation, by set."""
        records = [self.initial, *self.history]
        return next((record.scores for record in reversed(records) if record.scores), {})

    @property
    def epsilon(self) -> float | None:
        """The privacy that the run spent. None without differential privacy."""
        return self.history[-1].epsilon if self.history else None

    def __repr__(self) -> str:
        spent = "" if self.epsilon is None else f", epsilon={self.epsilon:.3g}"
        return f"Result({len(self.history)} rounds, scores={self.scores}{spent})"


class RunRefused(PrivacyError):
    """An owner refused a report in the middle of a private run, as when its budget ran out.

    Args:
        message: The refusal.
        result: The finished rounds, whose privacy is spent. It stays as the attribute `result`.
    """

    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message)
        self.result = result
