"""Computes a job on an owner's samples, with the simulator's code. Nothing here sends anything."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hushtorch.errors import DataError, UsageError
from hushtorch.federated.aggregation.accumulators import named_parts
from hushtorch.federated.aggregation.rows import EXACT_INTEGERS
from hushtorch.federated.clients.samples import Pair
from hushtorch.federated.local.batches import Batching
from hushtorch.federated.local.cohort import Cohort
from hushtorch.federated.local.flat import Snapshot
from hushtorch.federated.local.round_config import LocalClient, RoundConfig
from hushtorch.federated.local.scoring import score
from hushtorch.federated.local.trainer import Trainer
from hushtorch.federated.remote import wire
from hushtorch.federated.remote.matching import class_numbers, column_order
from hushtorch.federated.remote.run_setup import LOSSES, OPTIMIZERS, digest_of, layers_of
from hushtorch.federated.sampling import seeds_for
from hushtorch.policy.datasets import GuardedDataset, SplitName
from hushtorch.policy.federation import allowed_code
from hushtorch.runtime.devices import seed_device
from hushtorch.torch_internals import foreach_copy_
from hushtorch.zoo.registry import ModelSpec


class LocalReport(NamedTuple):
    spec: wire.ReportSpec
    parts: dict[str, Tensor]
    """Each has the shape [1, numbers]."""
    samples: int
    """The number of samples, which is the report's weight in a mean."""
    flops: int = 0
    remembered: Mapping[str, Tensor] = {}
    order: wire.SampleOrder = wire.SampleOrder()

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


class MatchedSamples:
    def __init__(self, data: GuardedDataset, common: wire.Names, uses_labels: bool = True) -> None:
        """Raises if the names differ. They are in the public listing, so the error may leave."""
        owner, own = data.owner, data.listing().names
        self._data, self._columns = data, column_order(owner, own, common)
        self._numbers = class_numbers(owner, own, common) if uses_labels else None
        self._splits: dict[SplitName, Pair] = {}
        self.classes = common.classes or own.classes
        self._labels = self._numbers or [*range(len(own.classes))]
        """The common number of each of this owner's classes."""
        used = wire.Names(
            own.columns and (common.columns or own.columns),
            tuple(self.classes[number] for number in sorted(self._labels)) if uses_labels else (),
        )
        self.order = wire.SampleOrder(used, is_reordered=bool(self._columns or self._numbers))

    def __getitem__(self, split: SplitName) -> Pair:
        if split not in self._splits:
            x, y = samples_of(self._data, split)
            self._splits[split] = (
                x if self._columns is None else x[:, self._columns],
                y if self._numbers is None else torch.tensor(self._numbers)[y],
            )
        return self._splits[split]

    def for_trial(self) -> Pair:
        """The samples on which a model is tried, before any policy applies.

        The coordinator hears whether the trial failed. If it chose the order, that could tell it
        about the samples, so zeros with every label are used in their place.
        """
        x, y = self["train"]
        if not self.order.is_reordered:
            return x, y
        if y.is_floating_point():
            return x.new_zeros(2, *x.shape[1:]), y.new_zeros(2, *y.shape[1:])
        return x.new_zeros(len(self._labels), *x.shape[1:]), torch.tensor(self._labels)


def samples_of(data: GuardedDataset, split: SplitName) -> Pair:
    samples = data.samples(split)
    if samples is None or not len(samples[0]):
        raise DataError(f"{data.name!r} has no samples to {split} on")
    return samples


class ModelMismatch(UsageError):
    """The coordinator's model is not the owner's. The text has nothing from the data."""


class LocalRun:
    """One data set's part in one federated run."""

    def __init__(
        self, data: GuardedDataset, setup: wire.RunSetup, names: wire.Names, device: torch.device
    ) -> None:
        """Uses no sample, so what it raises may go to the coordinator."""
        self.names, self._matched = names, MatchedSamples(data, names)
        self.data, self.setup, self._id, self._device = data, setup, data.owner, device
        self.order = self._matched.order
        self._entry = allowed_code.config_entry(data, "models", setup.model)
        self.algorithm = allowed_code.algorithm(data, setup.algorithm)
        self._loss = allowed_code.function(data, setup.loss, LOSSES)
        self._accuracy = allowed_code.function(data, setup.accuracy, {})
        self._optimizer = allowed_code.function(data, setup.optimizer, OPTIMIZERS)
        self._has_frozen = not setup.frozen

    @functools.cached_property
    def trainer(self) -> Trainer:
        """It is tried on the owner's own first weights, so a coordinator cannot make that fail."""
        x, y = self._reshaped(*self._matched.for_trial())
        model = self._model_spec.build(len(self._matched.classes) or 1, tuple(x.shape[1:]))
        if any(map(nn.parameter.is_lazy, model.parameters())):
            model.eval()(x[:1])
        self._configure(model.to(self._device))
        return Trainer(model, self._loss, self._optimizer, False, (self._id, x, y))

    @functools.cached_property
    def _model_spec(self) -> ModelSpec:
        return allowed_code.model_spec(self._entry)

    def accept(self, tensors: Sequence[Tensor], sent: int, frozen: int) -> Snapshot:
        """Checks a job's tensors against the model, and loads the frozen ones."""
        flat = self.trainer.model
        start = flat.start()
        expected, given = [start.weights, *start.buffers], tensors[: len(tensors) - sent - frozen]
        if [(t.shape, t.dtype) for t in given] != [(t.shape, t.dtype) for t in expected]:
            raise ModelMismatch(f"the weights do not fit the model of {self._id!r}")
        if frozen:
            values = tensors[-frozen:]
            is_fit = [each.shape for each in values] == [each.shape for each in flat.frozen]
            if not is_fit or digest_of(None, values) != self.setup.frozen_digest:
                raise ModelMismatch("the frozen parameters are not those of this run")
            foreach_copy_(flat.frozen, [each.to(self._device) for each in values])
            self._has_frozen = True
        if not self._has_frozen:
            raise ModelMismatch(f"{self._id!r} has not been sent this run's frozen parameters")
        weights, *buffers = (each.to(self._device) for each in given)
        return Snapshot(weights, buffers)

    def train(
        self,
        job: wire.TrainJob,
        report: Callable[..., object],
        round: int,
        model: Snapshot,
        sent: Sequence[Tensor],
        state: Mapping[str, Tensor],
    ) -> LocalReport:
        cohort = self._cohort(model, job.lr, round, state)
        placed = (each.to(self._device) for each in sent)
        reported = report(cohort, **dict(zip(job.sent, placed, strict=True)))
        own = named_parts(report, reported)
        parts = {k: v.cpu() for k, v in cohort._parts(own, model.filled_buffers).items()}
        specs = [wire.PartSpec.of(name, own.get(name, each)[0]) for name, each in parts.items()]
        is_dict = isinstance(reported, dict)
        spec = wire.ReportSpec(specs, len(own), "dict" if is_dict else "tensor", is_training=True)
        flops = int(cohort._replicas.computed_on[0]) * self.trainer.flops
        remembered = {name: rows[0] for name, rows in cohort._remembered.items()}
        return LocalReport(spec, parts, cohort._clients[0].size, flops, remembered, self.order)

    def score(self, job: wire.EvaluateJob, model: Snapshot, state: Mapping[str, Tensor]) -> Tensor:
        """Returns the totals that `score` gives, with the shape [1, 4]."""
        x, y = self._reshaped(*self._matched[job.split])
        self.trainer.require_samples(self._id, x, y)
        seed_device(self._device, self.setup.seed)  # The model may draw random numbers.
        if self.algorithm.overrides("personalise"):
            self.algorithm.personalise(cohort := self._cohort(model, job.lr, 0, state))
            model = cohort._snapshot(0)
        return score(self.trainer, model, [(x, y)], self._accuracy)

    def _cohort(
        self, model: Snapshot, lr: float, round: int, state: Mapping[str, Tensor]
    ) -> Cohort:
        setup, smallest = self.setup, self.trainer.smallest_batch
        x, y = self._reshaped(*self._matched["train"])
        if min(len(y), setup.batch_size or smallest) < smallest:
            raise DataError("this model cannot train on one sample at a time")
        batching = Batching(setup.epochs, setup.batch_size, setup.minibatch, smallest)
        memory = {name: {0: each.to(self._device)} for name, each in state.items()}
        (seed,) = seeds_for(setup.seed, round, [self._id])
        client = LocalClient(0, self._id, x, y, seed)
        return Cohort(RoundConfig(self.trainer, batching, model, lr, memory), [client])

    def _reshaped(self, x: Tensor, y: Tensor) -> Pair:
        return x.reshape(len(x), *self._model_spec.shape_for(tuple(x.shape[1:]))), y

    def _configure(self, model: nn.Module) -> None:
        """Checks the layers against the coordinator's, and copies its frozen and eval flags."""
        setup, own = self.setup, layers_of(model)
        if own != setup.layers:
            odd = next((each for each in setup.layers if each not in own), None)
            where = f"it has no {odd.name} of {odd.dtype} {[*odd.shape]}" if odd else "it has more"
            raise ModelMismatch(
                f"the model that {self._id!r} makes with {self._entry} has other layers than this "
                f"one: {where}. Use the same code, and the same `classes` in every config."
            )
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name not in setup.frozen)
        for name, module in model.named_modules():
            module.training = name not in setup.eval_modules
