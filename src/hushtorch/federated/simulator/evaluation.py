"""Scores a simulated run's model on a set of clients, each with the layers that it keeps."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from hushtorch.data.token_labels import logits_of
from hushtorch.errors import UsageError
from hushtorch.federated import named_metrics
from hushtorch.federated.aggregation.accumulators import RoundSkipped
from hushtorch.federated.aggregation.secure import DEFAULT_QUORUM, SecureMean, SecureSum
from hushtorch.federated.client_data import Pair, Samples, size_of, subset_of
from hushtorch.federated.history import ClientId, Scores
from hushtorch.federated.local import scoring
from hushtorch.federated.local.cohort import Cohort
from hushtorch.federated.local.flat import Snapshot
from hushtorch.federated.local.personal import has_own_tensors
from hushtorch.federated.local.round_config import LocalClient, RoundConfig
from hushtorch.federated.local.scoring import Accuracy, Predictions, score
from hushtorch.federated.local.trainer import Trainer
from hushtorch.federated.named_metrics import Metric
from hushtorch.federated.processes import ProcessGroup
from hushtorch.federated.sampling import SCORING, ids_of, seeds_for
from hushtorch.federated.settings import RunSettings
from hushtorch.federated.simulator.population import ClientSet, Population

_Scored: TypeAlias = tuple[int, Snapshot, Samples]
"""A client's index among those scored, its model, and the samples to score it on."""


class SetScorer:
    def __init__(
        self,
        trainer: Trainer,
        population: Population,
        processes: ProcessGroup,
        settings: RunSettings,
        accuracy: Accuracy | None,
        metrics: Mapping[str, Metric],
        most_clients: int | None,
    ) -> None:
        self._trainer, self._population, self._processes = trainer, population, processes
        self._settings, self._accuracy, self._metrics = settings, accuracy, metrics
        self._most_clients = most_clients
        if metrics and not isinstance(output := logits_of(trainer.forward(trainer.x)), Tensor):
            raise UsageError(
                f"metrics need a model that gives one tensor, and this gives a "
                f"{type(output).__name__}. Use evaluate= in their place."
            )
        if accuracy and trainer.model.takes_logits:  # Or it would fail only after the training.
            try:
                accuracy(trainer.forward(trainer.x), trainer.y)
            except Exception as error:
                raise UsageError(f"accuracy gets the logits and the labels: {error!r}") from error

    def ids_to_score(self, clients: ClientSet) -> list[ClientId]:
        ids = ids_of(clients)
        if (most := self._most_clients) and most < len(ids):  # The same clients each time.
            return [ids[i] for i in self._population.choose(len(ids), most, SCORING)]
        return ids

    def scores(self, clients: ClientSet, config: RoundConfig, round: int) -> Scores | None:
        ids = self.ids_to_score(clients)
        totals, predictions = self._totals(clients, ids, config)
        if self._settings.secure:
            return self._summed_securely(totals, predictions)
        totals = self._processes.all_reduce(totals)
        scores = scoring.scores_of(totals, None if self._settings.privacy else ids)
        if scores and self._metrics:
            scoring.add_metrics(scores, self._metrics, [*predictions.values()], round)
        return scores

    def _totals(
        self, clients: ClientSet, ids: Sequence[ClientId], config: RoundConfig
    ) -> tuple[Tensor, dict[int, Pair]]:
        """This process's rows of the totals. With metrics, also all the outputs, by index."""
        own, trainer = self._processes.shard(range(len(ids))), self._trainer
        totals = torch.zeros(len(ids), 4, dtype=torch.float64)
        kept: list[Predictions] | None = [] if self._metrics else None
        order = []
        if self._settings.algorithm.overrides("personalise") or has_own_tensors(
            config.client_state
        ):
            for index, model, samples in self._own_models(clients, ids, own, config):
                totals[index] = score(trainer, model, [(ids[index], samples)], self._accuracy, kept)
                order.append(index)
        else:
            order = [*own]
            loaded = ((ids[i], self._population.load(clients, ids[i])) for i in own)
            totals[order] = score(trainer, config.server_model, loaded, self._accuracy, kept)
        if kept is None:
            return totals, {}
        joined = {
            i: named_metrics.joined(each) for i, each in zip(order, kept, strict=True) if each
        }
        outputs, labels = (
            self._processes.gather({index: pair[part] for index, pair in joined.items()}, len(ids))
            for part in (0, 1)
        )
        return totals, {index: (outputs[index], labels[index]) for index in sorted(outputs)}

    def _summed_securely(self, totals: Tensor, predictions: Mapping[int, Pair]) -> Scores | None:
        secure, count = self._settings.secure, len(totals)
        assert secure
        quorum = secure.quorum or DEFAULT_QUORUM
        mean = SecureMean(SecureSum(len(secure.aggregators), quorum, self._processes, count))
        values = {
            i: named_metrics.client_values(self._metrics, [p]) for i, p in predictions.items()
        }
        names = _names_in(values.values(), self._metrics)
        slots = totals[:, 0].nonzero()[:, 0].tolist()  # Each process has only its own clients.
        rows = torch.zeros(count, len(names), 2, dtype=torch.float64)
        for slot in slots if names else ():
            rows[slot] = named_metrics.for_mean(values[slot], names, float(totals[slot, 0]))
        # Like any sum, a metric's needs the quorum. The aggregators know who adds nothing to it.
        rows[:, self._processes.all_reduce((rows[..., 1] > 0).sum(0)) < quorum] = 0
        parts = {"totals": scoring.for_secure_sum(totals, count), "metrics": rows.flatten(1)}
        mean.add(slots, torch.ones(len(slots)), {name: each[slots] for name, each in parts.items()})
        try:
            aggregate = mean.close()
        except RoundSkipped:
            return None
        sums = {name: each * (aggregate.clients or 0) for name, each in aggregate.parts.items()}
        if scores := scoring.scores_of_secure_sum(sums["totals"]):
            scores.metrics = named_metrics.mean_values(names, sums["metrics"])
        return scores

    def _own_models(
        self, clients: ClientSet, ids: Sequence[ClientId], own: Sequence[int], config: RoundConfig
    ) -> Iterator[_Scored]:
        """A client with no training samples tunes on half of these samples, and scores the rest."""
        population, algorithm, trainer = self._population, self._settings.algorithm, self._trainer
        for start in range(0, len(own), trainer.cohort_size):
            loaded, tests = [], {}
            for index in own[start : start + trainer.cohort_size]:
                (seed,) = seeds_for(self._settings.seed, 0, [client := ids[index]])
                number = population.numbers.get(client, -1)  # -1 has no state.
                test = population.load(clients, client)
                if algorithm.overrides("personalise"):
                    if client in population.train:
                        samples = population.load(population.train, client)
                    else:
                        order = np.random.default_rng(seed).permutation(size_of(test))
                        halves = torch.from_numpy(order).tensor_split(2)
                        test, samples = [subset_of(test, half) for half in halves]
                    if size_of(samples) >= trainer.smallest_batch:
                        loaded.append(LocalClient(number, client, samples, seed))
                        tests[client] = index, test
                        continue
                yield index, config.model_of(number), test
            for group in config.cohorts(loaded):
                algorithm.personalise(cohort := Cohort(config, group, is_personal=True))
                for row, each in enumerate(group):
                    index, test = tests[each.id]
                    yield index, cohort._snapshot(row), test


def _names_in(values: Collection[Mapping[str, float]], metrics: Mapping[str, Metric]) -> list[str]:
    """Where a function for a dict fails, it is NaN under its own name. That name is dropped."""
    names = {name: False for each in values for name in each}
    names |= {name: True for each in values for name in each if not math.isnan(each[name])}
    has_dicts = bool(names.keys() - metrics.keys())
    return [name for name, is_set in names.items() if is_set or not (has_dicts and name in metrics)]
