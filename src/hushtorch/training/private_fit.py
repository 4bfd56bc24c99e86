"""`fit` with `privacy`: plans the noise, and runs it as the owners' analysis if it can be one."""

import torch
from torch import nn

from hushtorch.accounting import Privacy, epsilon_of
from hushtorch.errors import UsageError
from hushtorch.ring.encoding import DEFAULT_PRECISION
from hushtorch.tensors import conversions, public_parts
from hushtorch.training.dict_source import DictSource
from hushtorch.training.hosted import HostedDataset
from hushtorch.training.placement import Placement
from hushtorch.training.preparing import try_model
from hushtorch.training.private import dp_sgd
from hushtorch.training.private.noise_plan import plan_noise
from hushtorch.training.private.preparing import columns_to_scale
from hushtorch.training.result import FitResult
from hushtorch.training.samples import BatchSource
from hushtorch.training.scaling import Standardised, dtype_of
from hushtorch.training.sets import place
from hushtorch.training.settings import FitSettings
from hushtorch.training.table_data import TableDataset
from hushtorch.training.verified.claiming import fit_verified

_ADVICE = "Give its lazy layers their sizes."


def require_private_options(
    privacy: object, checkpoint: str | None, shuffle: bool, auc: bool | None
) -> None:
    if not isinstance(privacy, Privacy):
        raise UsageError(f"privacy must be as in sy.Privacy(epsilon=3), not {privacy!r}")
    if checkpoint is not None:
        raise UsageError(
            "a run with privacy has no checkpoints, as its noise is accounted for as a whole. "
            "Leave checkpoint out. To keep the trained model, use sy.save."
        )
    if not shuffle:
        raise UsageError("with privacy, each batch is a secret sample: leave shuffle out")
    if auc:
        raise UsageError("with privacy, a test gives the accuracy and no AUC: leave auc out")


def fit_privately(
    model: nn.Module,
    sets: list[BatchSource],
    rows: HostedDataset | TableDataset | None,
    settings: FitSettings,
    privacy: Privacy,
    reveal: bool | None,
) -> FitResult:
    """The sets are stand-ins, if there are `rows`."""
    table, targets = rows if isinstance(rows, TableDataset) else None, sets[0].targets
    assert targets is not None
    if settings.test is None:  # The owners' test rows would take a part of epsilon unasked.
        sets = sets[:1]
    if any(map(nn.parameter.is_lazy, model.parameters())):  # Made-up rows give it its sizes.
        train, dtype = sets[0], dtype_of(model)
        zeros = torch.zeros(2, *train.shape, dtype=dtype)
        try_model(
            model, train.made_up(2, dtype) if isinstance(train, DictSource) else zeros, _ADVICE
        )
    is_raw = not (settings.standardises or isinstance(model, Standardised))
    if sets[1:] and table and not table.classes and is_raw:
        raise UsageError(dp_sgd.NO_TEST)
    columns = columns_to_scale(model, sets[0], table, settings.standardises)
    plan = plan_noise(
        privacy,
        len(sets[0]),
        settings.batch_size,
        settings.epochs,
        [each.range for each in columns],
        settings.is_balanced,
        sum(map(len, sets[1:])),
    )
    result = table and fit_verified(model, table, settings, plan)
    if not result:
        placement = place(model, sets, rows, shares=table is None)
        if is_plain := placement.precision_bits is None:
            placement = Placement(DEFAULT_PRECISION)
        whole, found = dp_sgd.train(model, sets, table, placement, settings, plan)
        result = FitResult(whole, found.reveal, found.history)
        if not placement.holders or (placement.is_local if reveal is None else reveal):
            result.reveal()
        else:
            found.alarm_weights()
        if is_plain:
            conversions.float_precision(whole)
        public_parts.forget_if_revealed(whole)
    result.epsilon = epsilon_of(plan.mechanisms, privacy.delta)
    result.noise_multiplier = plan.gradients.noise_multiplier
    if settings.on_epoch:
        settings.on_epoch(result.history[-1])
    return result
