"""Computes a job on an owner's samples, with the simulator's code. Nothing here sends anything."""

import functools
import logging
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from hushtorch.accounting import GaussianMechanism
from hushtorch.errors import DataError, PrivacyError, UsageError
from hushtorch.federated import named_metrics
from hushtorch.federated.aggregation.accumulators import named_parts
from hushtorch.federated.client_data import Pair, Samples, batch_of, size_of, subset_of
from hushtorch.federated.compression import compressed
from hushtorch.federated.local.batches import Batching
from hushtorch.federated.local.cohort import Cohort
from hushtorch.federated.local.dp_sgd import NoisyGradients, PrivateCohort
from hushtorch.federated.local.flat import Snapshot
from hushtorch.federated.local.personal import LOCAL, LayerSplit, has_own_tensors
from hushtorch.federated.local.round_config import LocalClient, RoundConfig
from hushtorch.federated.local.scoring import Predictions, for_secure_sum, score
from hushtorch.federated.local.trainer import Trainer, give_shapes
from hushtorch.federated.remote import wire
from hushtorch.federated.remote.run_setup import LOSSES, OPTIMIZERS, digest_of, layers_of
from hushtorch.federated.sampling import seeds_for
from hushtorch.federated.settings import require_only_steps
from hushtorch.policy.datasets import GuardedDataset, SplitName
from hushtorch.policy.federation import allowed_code
from hushtorch.policy.federation.limits import ReportLimits
from hushtorch.policy.federation.local_report import LocalReport
from hushtorch.policy.federation.samples import (
    HostedSamples,
    MatchedSamples,
    for_check,
    for_steps,
    require_some,
    reshaped,
)
from hushtorch.policy.lazy_rows import HostedPair, LazyRows
from hushtorch.runtime.devices import seed_device
from hushtorch.zoo.registry import ModelSpec

log = logging.getLogger(__name__)


def prepare_plan(data: GuardedDataset, name: str, names: wire.Names) -> Callable[[], LocalReport]:
    if data.items("train"):
        raise UsageError(
            f"a plan takes the tensors x and y, and {data.owner!r} hosts {data.name!r} as items "
            "for fl.train. Sum over a table, an array file or an image folder."
        )
    entry = allowed_code.config_entry(data, "plans", name)
    plan = allowed_code.load(entry)
    arity = 2 if allowed_code.takes_labels(plan) else 1
    samples = MatchedSamples(data, names, uses_labels=arity == 2)
    if data.rules.columns and samples.order.is_reordered:
        raise PrivacyError(
            f"the config of {data.owner!r} lists its `columns`, so its plans run only on its own "
            "order of columns and classes. Give every config the same `columns` and `classes`."
        )
    order = replace(samples.order, plan=digest_of(allowed_code.source_of(entry)))

    def run() -> LocalReport:
        require_some(data, "train")
        x, y = samples.pair("train")  # The plan gets copies, as it may write to them.
        copies = x.clone() if isinstance(x, Tensor) else x[:], y.clone()
        return LocalReport.of(plan(*copies[:arity]), order)

    return run


def count_rows(limits: ReportLimits, job: wire.CountJob) -> LocalReport:
    count = limits.rows("train") if job.is_private else require_some(limits.data, "train")
    return LocalReport.of({}, wire.SampleOrder(), count)


def _work_of(cohort: Cohort) -> tuple[int, int]:
    """The steps, and a batch's size in groups. A full gradient is one step on all the groups."""
    batching, size = cohort._config.batching, cohort._clients[0].size
    if steps := int(cohort.steps):
        return steps, batching.epoch(size)[1]
    return 1, size // batching.group


def _is_lazy(pair: HostedPair) -> bool:
    return isinstance(pair[0], LazyRows)


def _indexed(samples: HostedSamples) -> Samples:
    """Scoring and DP-SGD only index a pair, so they treat lazy rows just as they do a tensor."""
    return cast(Samples, samples)


class ModelMismatch(UsageError):
    """The coordinator's model is not the owner's. The text has nothing from the data."""


class LocalRun:
    """One data set's part in one federated run."""

    def __init__(
        self,
        limits: ReportLimits,
        setup: wire.RunSetup,
        options: wire.RunOptions,
        names: wire.Names,
        device: torch.device,
    ) -> None:
        """Uses no sample, so what it raises may go to the coordinator."""
        self._limits, data = limits, limits.data
        self.names, self._matched = names, MatchedSamples(data, names)
        self.data, self.setup, self._id, self._device = data, setup, data.owner, device
        self.order = self._matched.order
        self._entry = allowed_code.config_entry(data, "models", setup.model)
        self.algorithm = allowed_code.algorithm(data, setup.algorithm)
        self._loss = allowed_code.function(data, setup.loss, LOSSES)
        self._accuracy = allowed_code.function(data, setup.accuracy, {})
        self._optimizer = allowed_code.function(data, setup.optimizer, OPTIMIZERS)
        self._is_blank = bool(limits.is_strict or limits.budget or setup.privacy)
        self._has_frozen = not setup.frozen
        self.options, self._compressor = options, None
        if options.compress:
            self._compressor = allowed_code.compressor(options.compress)
        self._metrics = {
            name: allowed_code.function(data, code, named_metrics.METRICS)
            for name, code in options.metrics.items()
        }
        if setup.privacy:
            require_only_steps(self.algorithm, self._optimizer)

    @functools.cached_property
    def trainer(self) -> Trainer:
        """It is tried on the owner's own first weights, so a coordinator cannot make that fail."""
        samples = for_check(reshaped(self._matched.for_trial(self._is_blank), self._model_spec))
        x, items = batch_of(samples, slice(1))[0], self.data.items("train")
        # Where it is 0, the factory's default stands.
        classes = len(self._matched.classes) or int(not items)
        model = self._model_spec.build(classes, (*x.shape[1:],) if isinstance(x, Tensor) else (0,))
        if any(map(nn.parameter.is_lazy, model.parameters())):
            give_shapes(model, x)
        self._configure(model.to(self._device))
        trainer = Trainer(
            model,
            self._loss,
            self._optimizer,
            False,
            (self._id, samples),
            is_loss_given=self.options.is_loss_given,
        )
        if items and items.samples.collate and self.data.rules.policy != "open":
            # Real texts may be far longer than the made-up ones, so score no more than are trained.
            trainer.most_samples = min(trainer.most_samples, self.setup.batch_size or sys.maxsize)
        elif not (items or self.setup.privacy) and _is_lazy(self._matched.pair("train")):
            trainer.most_samples = sys.maxsize  # So `Cohort.loss` adds up as it does for tensors.
        return trainer

    @functools.cached_property
    def layers(self) -> LayerSplit:
        return LayerSplit(self.trainer.model, self.options.local)

    def lacks_frozen(self, digests: Sequence[bytes]) -> tuple[int, ...]:
        """Those of the coordinator's that differ from what the owner's code has loaded."""
        own = {at: digest_of(None, [each]) for at, each in self._own_frozen().items()}
        return tuple(at for at, each in enumerate(digests) if own.get(at) != each)

    def _own_frozen(self) -> dict[int, Tensor]:
        """Read them only before the first job, as a pass over rows may write to them.

        An embedding with `max_norm` does so. After a trial on real rows, none is used.
        """
        is_unseen = self._is_blank or self.data.items("train") or self.data.rules.policy == "open"
        return dict(enumerate(self.trainer.model.frozen)) if is_unseen else {}

    @functools.cached_property
    def gradients(self) -> NoisyGradients | None:
        """For a private run. It is made from blank rows, so what it raises may leave."""
        privacy = self.setup.privacy
        return NoisyGradients(self.trainer, privacy.target, privacy.rounds) if privacy else None

    @property
    def round_cost(self) -> GaussianMechanism | None:
        """What a report of a private run costs."""
        if not self.gradients:
            return None
        cost = self.gradients.round_cost(self._batching(True), self._limits.rows("train"))
        self._limits.require_noise(cost)
        return cost

    @functools.cached_property
    def _model_spec(self) -> ModelSpec:
        return allowed_code.model_spec(self._entry)

    def accept(self, tensors: Sequence[Tensor], sent: int, frozen: Sequence[int]) -> Snapshot:
        """Checks a job's tensors against the model, and loads the frozen ones."""
        flat = self.trainer.model
        given = tensors[: len(tensors) - sent - len(frozen)]
        if [(t.shape, t.dtype) for t in given] != flat.layout:
            raise ModelMismatch(f"the weights do not fit the model of {self._id!r}")
        if not self._has_frozen:
            self._load_frozen(dict(zip(frozen, tensors[len(given) + sent :], strict=True)))
        weights, *buffers = (each.to(self._device) for each in given)
        return Snapshot(weights, buffers)

    def _load_frozen(self, sent: dict[int, Tensor]) -> None:
        targets, values = self.trainer.model.frozen, sorted((self._own_frozen() | sent).items())
        is_fit = [(at, t.shape) for at, t in values] == [*enumerate(t.shape for t in targets)]
        if not is_fit or digest_of(None, dict(values).values()) != self.setup.frozen_digest:
            raise ModelMismatch(f"{self._id!r} has not been sent this run's frozen parameters")
        for at, each in sent.items():
            targets[at].copy_(each)
        self._has_frozen = True

    def train(
        self,
        job: wire.TrainJob,
        report: Callable[..., object],
        round: int,
        model: Snapshot,
        sent: Sequence[Tensor],
        state: Mapping[str, Tensor],
    ) -> LocalReport:
        cohort = self._cohort(model, job.lr, round, state, self.gradients)
        placed = (each.to(self._device) for each in sent)
        reported = report(cohort, **dict(zip(job.sent, placed, strict=True)))
        own = named_parts(report, reported)
        parts = cohort._parts(own, self.layers.shared_buffers(model))
        encoded = compressed(self._compressor, cohort, parts, own) if self._compressor else {}
        encoded = {name: (first.cpu(), second.cpu()) for name, (first, second) in encoded.items()}
        parts = {name: each.cpu() for name, each in parts.items()}
        specs = [wire.PartSpec.of(name, own.get(name, each)[0]) for name, each in parts.items()]
        is_dict = isinstance(reported, dict)
        spec = wire.ReportSpec(specs, len(own), "dict" if is_dict else "tensor", is_training=True)
        computed_on, size = int(cohort._replicas.computed_on[0]), cohort._clients[0].size
        flops, rows = cohort._computed_on[0] * self.trainer.flops, min(computed_on, size)
        basis = self._limits.basis(job, model.weights, _work_of(cohort), state.values())
        remembered = {name: rows[0] for name, rows in cohort._kept().items()}
        self.trainer.model.release()
        used = None if self.gradients else rows  # Any row may be in a secret sample.
        return LocalReport(spec, parts, size, flops, remembered, self.order, used, basis, encoded)

    def score(
        self,
        job: wire.EvaluateJob,
        model: Snapshot,
        state: Mapping[str, Tensor],
        owners: int | None,
    ) -> LocalReport:
        """`owners` is the most that its secure sum may be over. None if there is no such sum."""
        samples = self._samples(job.split)
        self.trainer.require_samples(self._id, for_check(samples))
        seed_device(self._device, self._seed(model))  # The model may draw random numbers.
        if self.algorithm.overrides("personalise"):
            cohort = self._cohort(model, job.lr, 0, state, is_personal=True)
            self.algorithm.personalise(cohort)
            scored, work = cohort._snapshot(0), _work_of(cohort)
        else:
            scored, work = self._config(model, job.lr, state, False).model_of(0), None
        used = state.values() if work or has_own_tensors(state) else ()
        basis = self._limits.basis(job, model.weights, work, used)
        sends_outputs = self.options.sends_outputs
        kept: list[Predictions] | None = [] if self._metrics or sends_outputs else None
        totals = score(self.trainer, scored, [(self._id, _indexed(samples))], self._accuracy, kept)
        parts = {"totals": (for_secure_sum(totals, owners) if owners else totals)[0]}
        predictions = named_metrics.joined(kept[0]) if kept and kept[0] else None
        if predictions and self._metrics:
            parts |= self._metric_parts(predictions)
        report = LocalReport.of(parts, self.order)._replace(basis=basis)
        return report._replace(predictions=predictions) if predictions and sends_outputs else report

    def _metric_parts(self, predictions: Pair) -> dict[str, Tensor]:
        values, labels = named_metrics.client_values(self._metrics, [predictions]), predictions[1]
        names = sorted(values)
        if self._limits.has_small_class(labels):
            log.warning("metrics on %r are withheld: a class has under `min_rows`", self.data.name)
            values = {}
        elif undefined := [name for name, value in values.items() if math.isnan(value)]:
            log.warning("on %r, the metrics %s failed or are NaN", self.data.name, undefined)
        rows = named_metrics.for_mean(values, names, len(labels))
        return {wire.METRIC + name: row for name, row in zip(names, rows, strict=True)}

    def _config(
        self, model: Snapshot, lr: float, state: Mapping[str, Tensor], is_private: bool
    ) -> RoundConfig:
        # A layer that another run kept local must not come out in this one's update.
        memory = {
            name: {0: each.to(self._device)}
            for name, each in state.items()
            if not name.startswith(LOCAL) or name.removeprefix(LOCAL) in self.layers.local
        }
        return RoundConfig(self.trainer, self._batching(is_private), model, lr, memory, self.layers)

    def _cohort(
        self,
        model: Snapshot,
        lr: float,
        round: int,
        state: Mapping[str, Tensor],
        gradients: NoisyGradients | None = None,
        is_personal: bool = False,
    ) -> Cohort:
        limits, smallest = self._limits, self.trainer.smallest_batch
        config = self._config(model, lr, state, is_private=bool(gradients))
        if gradients:
            real = reshaped(self._matched.even_if_empty("train"), self._model_spec)
            client = LocalClient(0, self._id, _indexed(real), 0)
            return PrivateCohort(config, client, limits.rows("train"), gradients)
        samples = for_steps(self._samples("train"), repr(self.data.name))
        if min(size_of(samples), self.setup.batch_size or smallest) < smallest:
            raise DataError("this model cannot train on one sample at a time")
        if limits.is_strict:  # See Note [Groups of rows] in limits.py.
            samples = subset_of(samples, limits.secret_order())
        (seed,) = seeds_for(self._seed(model), 0 if limits.is_strict else round, [self._id])
        return Cohort(config, [LocalClient(0, self._id, samples, seed)], is_personal)

    def _batching(self, is_private: bool) -> Batching:
        setup, limits, smallest = self.setup, self._limits, self.trainer.smallest_batch
        group = 1 if is_private and limits.budget else limits.min_rows
        return Batching(setup.epochs, setup.batch_size, setup.minibatch, smallest, group)

    def _seed(self, model: Snapshot) -> int:
        limits = self._limits
        return limits.secret_seed([model.weights]) if limits.is_strict else self.setup.seed

    def _samples(self, split: SplitName) -> HostedSamples:
        return reshaped(self._matched[split], self._model_spec)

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
