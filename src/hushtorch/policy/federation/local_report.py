"""What a job gives at its owner, before the policy decides whether it leaves."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hushtorch.errors import UsageError
from hushtorch.federated.aggregation.rows import EXACT_INTEGERS
from hushtorch.federated.compression import Encoded
from hushtorch.federated.remote import wire
from hushtorch.runtime.transport.base import Payload


class LocalReport(NamedTuple):
    spec: wire.ReportSpec
    parts: dict[str, Tensor]
    """Each has the shape [1, numbers]."""
    samples: int
    """The number of samples, which is the report's weight in a mean."""
    flops: int = 0
    remembered: Mapping[str, Tensor] = {}
    order: wire.SampleOrder = wire.SampleOrder()
    rows: int | None = None
    """How many rows it rests on, if not on all."""
    basis: wire.ReportBasis | None = None
    encoded: Mapping[str, Encoded] = {}
    """What leaves in place of the parts that are compressed."""
    predictions: Sequence[Tensor] = ()
    """The outputs and the labels, if they leave too."""
    history: bytes = b""
    """A digest of the jobs that made the state that it used."""
    recalled: Sequence[str] = ()
    """The names in that state."""

    @property
    def payload(self) -> Payload[wire.JobReply]:
        """The reply that gives the coordinator this report."""
        parts = [self.encoded.get(name) or [part] for name, part in self.parts.items()]
        layout = (*self.encoded,), bool(self.predictions)
        reply = wire.JobReply(self.spec, self.samples, self.flops, *layout)
        return Payload(reply, [*itertools.chain(*parts), *self.predictions])

    @staticmethod
    def of(result: object, order: wire.SampleOrder, samples: int = 1) -> "LocalReport":
        """Makes one from a tensor, or from a tuple or dict of them."""
        if isinstance(result, dict):
            kind, given = "dict", {str(name): each for name, each in result.items()}
        elif isinstance(result, tuple | list):
            kind, given = "tuple", {str(place): each for place, each in enumerate(result)}
        else:
            kind, given = "tensor", {"result": result}
        tensors = {name: torch.as_tensor(each).detach() for name, each in given.items()}
        specs = [wire.PartSpec.of(*each) for each in tensors.items()]
        parts = {name: _as_row(name, each) for name, each in tensors.items()}
        spec = wire.ReportSpec(specs, len(specs), kind)  # type: ignore[arg-type]
        return LocalReport(spec, parts, samples, order=order)


def _as_row(name: str, values: Tensor) -> Tensor:
    if values.is_complex():
        raise UsageError(f"the result {name!r} is complex: return torch.view_as_real of it")
    row = values.double().reshape(1, -1)
    if not values.is_floating_point() and (row.abs() >= EXACT_INTEGERS).any():
        raise UsageError(f"the result {name!r} has integers past 2^53: return it as float64")
    return row
