"""The coordinator's half of scoring over workers: from the owners' replies to `Scores`."""

import math
from collections.abc import Mapping

import torch

from hushtorch.federated import named_metrics
from hushtorch.federated.aggregation.accumulators import widened
from hushtorch.federated.history import Scores
from hushtorch.federated.local import scoring
from hushtorch.federated.remote.replies import DispatchResult
from hushtorch.federated.remote.wire import METRIC


def scores_from(
    result: DispatchResult, metrics: Mapping[str, named_metrics.Metric], round: int
) -> Scores | None:
    lengths = result.spec.lengths if result.spec else {}
    parts = [name for name in lengths if name.startswith(METRIC)]
    names = [name.removeprefix(METRIC) for name in parts]
    if lengths != {"totals": 5 if result.sums else 4} | dict.fromkeys(parts, 2):
        return None
    if result.sums:
        scores, sums = scoring.scores_of_secure_sum(result.sums.parts["totals"]), result.sums.parts
        if scores and parts:
            scores.metrics = named_metrics.mean_values(names, torch.cat([sums[p] for p in parts]))
        return scores
    totals = torch.cat([widened(each["totals"]) for each in result.reports.values()])
    if not (scores := scoring.scores_of(totals, result.counted)) or not scores.clients:
        return scores
    if metrics and result.predictions.keys() >= {each.client for each in scores.clients}:
        pairs = [result.predictions[each.client] for each in scores.clients]
        scoring.add_metrics(scores, metrics, pairs, round)
    elif parts:
        rows = [torch.cat([result.reports[c.client][p][0] for p in parts]) for c in scores.clients]
        scores.metrics = named_metrics.mean_values(names, torch.stack(rows).sum(0))
        for client, row in zip(scores.clients, rows, strict=True):
            pairs_of_one = zip(names, row.view(-1, 2).tolist(), strict=True)
            client.metrics = {
                name: total / n if n else math.nan for name, (total, n) in pairs_of_one
            }
    return scores
