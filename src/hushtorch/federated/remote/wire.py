"""The messages between the coordinator, the owners and the aggregators. None of them holds code.

The coordinator first asks each worker for its properties. Then, for each exchange, it sends a job
request to each owner. An owner replies with its report, or for a secure sum sends a share of it to
each aggregator. The coordinator then asks each aggregator for its share of the sum.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, Self, TypeAlias

import msgspec
from msgspec import Meta
from torch import Tensor

from hushtorch.accounting import Privacy
from hushtorch.data.schema import Schema
from hushtorch.federated.aggregation.rows import RowFormat
from hushtorch.runtime.aten.specs import DTYPE_NAMES
from hushtorch.runtime.transport.messages import WorkerId

PROPERTIES, JOB, SUM = "federated.enquire", "federated.work", "federated.sum"
"""The names of the RPC services."""
METRIC = "metric "
"""The start of the name of a part that holds an owner's value of a metric."""

Scalar: TypeAlias = bool | int | float | str | None
Setting: TypeAlias = Scalar | tuple[Scalar, ...]
Count: TypeAlias = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Positive: TypeAlias = Annotated[int, Meta(ge=1, le=2**63 - 1)]
Token: TypeAlias = Annotated[bytes, Meta(min_length=16, max_length=32)]
Name: TypeAlias = Annotated[str, Meta(max_length=256)]


_WIRE_NAMES = {
    "agreement_step": "roll_step",
    "component": "term",
    "digests": "heard",
    "eval_modules": "resting",
    "is_reordered": "is_moved",
    "job_digest": "question",
    "nonce": "token",
    "owner_count": "places",
    "owner_quorum": "terms",
    "round_digest": "occasion",
    "spec": "form",
    "state_version": "receipt",
    "sum_config": "summing",
}


class _Body(msgspec.Struct, frozen=True, rename=_WIRE_NAMES):
    """Owners store digests of messages, so the tags and the names on the wire never change."""


class PartSpec(_Body, frozen=True, tag="Layout"):
    name: str
    dtype: str
    shape: tuple[Count, ...]

    @classmethod
    def of(cls, name: str, tensor: Tensor) -> Self:
        return cls(name, DTYPE_NAMES[tensor.dtype], tuple(tensor.shape))


class Code(_Body, frozen=True, tag="Code"):
    """Names a class or a function, which an owner finds among the built-ins or in its config."""

    name: Name
    is_built_in: bool
    settings: dict[str, Setting] = {}


class PrivateRun(_Body, frozen=True, tag="Private"):
    """Asks for DP-SGD. Each owner sets its own noise, so that the rounds cost the target."""

    target: Privacy
    rounds: Annotated[int, Meta(ge=1, le=10**7)]


class RunSetup(_Body, frozen=True, omit_defaults=True, tag="Setup"):
    """What stays the same through a run."""

    model: Name | None
    layers: list[PartSpec]
    frozen: list[str]
    """The parameters that do not train."""
    frozen_digest: bytes
    eval_modules: list[str]
    """The modules that are in eval mode."""
    algorithm: Annotated[list[Code], Meta(min_length=1, max_length=16)]
    loss: Code
    accuracy: Code | None
    optimizer: Code | None
    epochs: Positive
    batch_size: Positive | None
    minibatch: Annotated[float, Meta(gt=0, le=1)] | None
    seed: Count
    privacy: PrivateRun | None = None
    """One more field would change how msgpack starts this map, and so the stored digests."""


class RunOptions(_Body, frozen=True, tag="Options"):
    """What else stays the same through a run. A run with none of it sends none."""

    local: Annotated[tuple[Name, ...], Meta(max_length=4096)] = ()
    compress: Code | None = None
    metrics: Annotated[dict[Name, Code], Meta(max_length=64)] = {}
    """An owner computes these on its own samples."""
    sends_outputs: bool = False
    """In their place, it sends its outputs and labels with its scores. Only open data does."""
    is_loss_given: bool = False
    """Whether cross-entropy was asked for by name, and so does not stand for a model's own loss."""


class Names(_Body, frozen=True, array_like=True, tag="Names"):
    """A data set's columns and classes, in order. Either is empty if it has no names."""

    columns: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()


class PropertiesRequest(_Body, frozen=True, tag="Enquiry"):
    data: Name
    setup: RunSetup | None
    names: Names = Names()
    is_resumed: bool = False
    """If not, an owner refuses a private run that its budget could not finish."""
    options: RunOptions | None = None
    frozen_digests: tuple[bytes, ...] = ()
    """One for each frozen parameter. Those that an owner has anyway are not sent."""


class Properties(_Body, frozen=True, tag="Offer"):
    """A worker's description of its data set. None of it depends on the samples' values."""

    policy: str | None
    """None if the worker has no such data set."""
    holders: tuple[WorkerId, ...] = ()
    at_least: int = 0
    has_test: bool = False
    names: Names = Names()
    schema: Schema | None = None
    """A table's columns, without its key."""
    has_own_schema: bool = False
    budget: float | None = None
    """The epsilon of its whole privacy budget, if it has one."""
    lacks_frozen: tuple[Count, ...] = ()
    """The frozen parameters, by index, that its own code loads with other values."""
    frame_bytes: Count | None = None
    """The largest message that the worker takes."""


class TrainJob(_Body, frozen=True, omit_defaults=True, tag="Train"):
    """Run a client method. Its tensors are the weights, the buffers, then those named in `sent`."""

    setup: RunSetup
    lr: float
    component: Count | None
    """The index in `setup.algorithm` of the one that has the method. None means their sum."""
    method: Name
    sent: list[str]
    options: RunOptions | None = None


class EvaluateJob(_Body, frozen=True, omit_defaults=True, tag="Score"):
    """Score the model. Its tensors are the weights and the buffers."""

    setup: RunSetup
    lr: float
    split: Literal["train", "test"]
    options: RunOptions | None = None


class CountJob(_Body, frozen=True, omit_defaults=True, tag="Census"):
    """Send an empty report, so that only the samples are counted."""

    is_private: bool = False
    """Count the rows that have no label too, which gives the public number."""


class PlanJob(_Body, frozen=True, tag="Apply"):
    """Run a function that the owner's config lists under `plans`."""

    plan: Name


Job: TypeAlias = TrainJob | EvaluateJob | CountJob | PlanJob


def is_private(job: Job) -> bool:
    """Whether its report is differentially private for each row."""
    if isinstance(job, TrainJob):
        return job.setup.privacy is not None
    return isinstance(job, CountJob) and job.is_private


class SumConfig(_Body, frozen=True, tag="Summing"):
    """One secure sum. The owners and the aggregators must all be given the same."""

    aggregators: Annotated[tuple[WorkerId, ...], Meta(min_length=2, max_length=64)]
    quorum: Annotated[int, Meta(ge=2)]
    owner_count: Positive
    """How many owners were asked."""
    step: Count
    """The step number of the `SumRequest`, which the shares are sent under too."""


class JobRequest(_Body, frozen=True, tag="Work"):
    data: Name
    run: Token
    round: Count
    job: Job
    sum_config: SumConfig | None
    state_version: tuple[Count, Count] | None = None
    """Which client state to use: its id, and the last round that used this owner's report."""
    frozen: tuple[Count, ...] = ()
    """The frozen parameters that follow the job's tensors, by index. Each is sent once a link."""
    names: Names = Names()
    """The order to use. It is outside the job, so that another order has the same job digest."""


class ReportSpec(_Body, frozen=True, array_like=True, tag="Form"):
    """How to read a row of numbers. The first `reported` parts are the job's own."""

    parts: list[PartSpec]
    reported: Count
    kind: Literal["tensor", "dict", "tuple"]
    is_training: bool = False

    @property
    def lengths(self) -> dict[str, int]:
        return {part.name: math.prod(part.shape) for part in self.parts}

    @property
    def format(self) -> RowFormat:
        return RowFormat.of(self.lengths, self.is_training)


class JobReply(_Body, frozen=True, tag="Done"):
    """For a secure sum it is always empty, so it does not show whether the owner sent a share."""

    spec: ReportSpec | None = None
    """The layout of the report. The reply carries a tensor for each part."""
    samples: Count = 0
    flops: Count = 0
    compressed: tuple[str, ...] = ()
    """The parts that come as the two tensors of the run's compressor, in place of one."""
    has_outputs: bool = False
    """Whether the outputs and the labels follow the parts."""


class OwnerQuorum(_Body, frozen=True, tag="Terms"):
    """An owner's condition: the sum must include `at_least` of these `owners`."""

    owners: tuple[WorkerId, ...]
    at_least: int


class SampleOrder(_Body, frozen=True, array_like=True, tag="Order"):
    """How an owner arranged its samples for a job."""

    names: Names = Names()
    """The names that it has, in the order that it used."""
    is_reordered: bool = False
    """Whether that differs from its own order."""
    plan: Token | None = None
    """For a plan, a digest of the file that has its code."""


class ReportBasis(_Body, frozen=True, array_like=True, omit_defaults=True, tag="Basis"):
    """What may differ between owners that were given one job. Aggregators compare sums by it."""

    work: tuple[Count, Count] | None
    """If the owner trained: its number of local steps, and the size of their batches."""
    model: bytes = b""
    """A digest of the kind of job and its weights. Only an owner with `min_rows` fills in these."""
    state: bytes = b""
    """A keyed digest of what the algorithm had kept at the owner."""
    rows: bytes = b""
    """A keyed digest of the owner's rows."""
    at_least: Count = 0
    """The fewest owners that may be left with this one in the difference of two sums."""


class ReportShare(_Body, frozen=True, omit_defaults=True, tag="Share"):
    """From an owner to an aggregator. Its tensor is that aggregator's share of the report."""

    nonce: Token
    """Random, and the same in all the shares of one report."""
    data: Name
    job_digest: Token
    """A digest of the job and its tensors."""
    round_digest: Token
    """A digest of the run, the round, the order of the names, and how the data was asked for."""
    sum_config: SumConfig
    spec: ReportSpec
    owner_quorum: OwnerQuorum | None
    order: SampleOrder = SampleOrder()
    basis: ReportBasis | None = None
    history: bytes = b""
    """A digest of the jobs that made the owner's state. Empty if it has none."""
    undefined: tuple[str, ...] = ()
    """The metrics to which this owner adds nothing."""


class SumRequest(_Body, frozen=True, tag="Sum"):
    owners: Annotated[list[WorkerId], Meta(max_length=1 << 16)]
    sum_config: SumConfig
    agreement_step: Count
    """The step number under which the aggregators tell each other what they received."""
    seconds: Annotated[float, Meta(gt=0, le=1e9)] | None


class ReceivedShares(_Body, frozen=True, tag="Roll"):
    """Between aggregators: the owners whose shares arrived, each with a digest of its message."""

    digests: list[tuple[WorkerId, bytes]]


class SumReply(_Body, frozen=True, tag="Summed"):
    """An aggregator's reply. Its tensor is its share of the sum, unless `withheld` says why not."""

    owners: Sequence[WorkerId] = ()
    spec: ReportSpec | None = None
    withheld: str | None = None
