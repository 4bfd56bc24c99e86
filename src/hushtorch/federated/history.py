"""What a federated run gives back. A field is None where privacy keeps it from the server."""

from dataclasses import dataclass, field
from typing import TypeAlias

import msgspec
from torch import Tensor, nn

ClientId: TypeAlias = str | int
PERCENTILES = (10, 50, 90)


class ClientScore(msgspec.Struct, array_like=True, gc=False):
    client: ClientId
    samples: int
    loss: float
    accuracy: float | None


class ClientCost(msgspec.Struct, array_like=True, gc=False):
    client: ClientId
    samples: int
    bytes_written: int = 0
    """From the client to the server."""
    bytes_read: int = 0
    flops: int = 0
    """As LEAF counts: one forward pass for each sample that the client computed on."""


class Scores(msgspec.Struct):
    """The model on one set. The means are weighted by samples."""

    samples: int
    loss: float
    accuracy: float | None
    """None if the targets are not classes."""
    loss_percentiles: dict[int, float] | None = None
    """Over the clients, at 10, 50 and 90."""
    accuracy_percentiles: dict[int, float] | None = None
    clients: list[ClientScore] | None = None

    def __repr__(self) -> str:
        return f"Scores(samples={self.samples}, loss={self.loss:.4g}, accuracy={self.accuracy})"


class Record(msgspec.Struct, kw_only=True):
    """One round. Round 0 has only the scores of the model as it came."""

    round: int
    lr: float = 0.0
    loss: float | None = None
    """Of the batches that the clients trained on, weighted by samples."""
    participants: int | None = None
    """How many clients' updates were used."""
    stragglers: list[ClientId] | None = None
    dropouts: list[ClientId] | None = None
    rejected: list[ClientId] | None = None
    """Those whose report had NaN or infinity, or was too large for a secure sum."""
    skipped: str | None = None
    """Why the model stayed as it was, if it did."""
    epsilon: float | None = None
    """Spent so far."""
    seconds: float | None = None
    """Without the evaluation."""
    costs: list[ClientCost] | None = None
    scores: dict[str, Scores] = {}
    """By set: "train", "test", "val" and "held_out". Empty in a round with no evaluation."""

    def __repr__(self) -> str:
        names = ["round", "loss", "participants", "rejected", "skipped", "epsilon", "scores"]
        shown = (f"{name}={value!r}" for name in names if (value := getattr(self, name)))
        return f"Record({', '.join(shown)})"


@dataclass
class Result:
    model: nn.Module
    history: list[Record]
    """One record for each round, from round 1."""
    initial: Record
    """Round 0. It has scores if `eval_every` was given."""
    is_batched: bool
    """Whether clients were trained together, and not in a loop."""
    state: dict[str, Tensor] = field(default_factory=dict)
    """What the algorithm's server kept."""
    columns: tuple[str, ...] | None = None
    classes: tuple[str, ...] | None = None
    """From `fl.train`: the names of the model's inputs and of its outputs, in order."""

    @property
    def scores(self) -> dict[str, Scores]:
        """Of the last evaluation."""
        records = [self.initial, *self.history]
        return next((record.scores for record in reversed(records) if record.scores), {})

    @property
    def epsilon(self) -> float | None:
        return self.history[-1].epsilon if self.history else None

    def __repr__(self) -> str:
        spent = "" if self.epsilon is None else f", epsilon={self.epsilon:.3g}"
        return f"Result({len(self.history)} rounds, scores={self.scores}{spent})"
