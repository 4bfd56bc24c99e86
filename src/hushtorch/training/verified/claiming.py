"""The script's side: whether a call of `fit` can be claimed as the analysis, and running it so."""

import logging
from typing import Any

import msgspec
import torch
from torch import nn

from hushtorch.tables.analysis import run_verified
from hushtorch.tables.forms import DEFAULT_MIN_ROWS
from hushtorch.tables.rows import Rows
from hushtorch.tensors import public_parts
from hushtorch.training.optimizers import new_optimizer
from hushtorch.training.private.noise_plan import NoisePlan
from hushtorch.training.result import FitResult
from hushtorch.training.scaling import Standardised
from hushtorch.training.settings import FitSettings
from hushtorch.training.table_data import TableDataset
from hushtorch.training.task import class_weights, is_logistic
from hushtorch.training.verified import analysis, exact
from hushtorch.training.verified.specs import OptimizerSpec, SequentialSpec, UnverifiableError

log = logging.getLogger("hushtorch")


def allows_fit(listings: Any) -> bool:
    """Whether these owners all let a run with no noise leave unasked."""
    return all("fit" in each.allow and not each.privacy for each in listings)


def note_budgets(listings: Any) -> None:
    """For a run with no noise. The listings are by owner."""
    for owner, each in listings.items():
        if each.privacy and "fit" in each.allow:
            log.warning(
                "%r keeps a privacy budget of epsilon %g, so a model with no noise needs a "
                "person's approval. To have it leave unasked, pass privacy=sy.Privacy(epsilon=%g), "
                "or --epsilon on the command.",
                *(owner, each.privacy.epsilon, each.privacy.epsilon / 3),
            )


def fit_verified(
    model: nn.Module,
    table: TableDataset,
    settings: FitSettings,
    noise: NoisePlan | None,
    obstacle: str | None = None,
) -> FitResult | None:
    """None if the table has no owners to verify it, or they could not. The log then says why."""
    rows = table._tables["train"]._rows
    if rows.origin is None:
        return None
    listings = rows.origin.listings
    if not noise:
        note_budgets(listings)
        if not allows_fit(listings.values()):
            return None
    try:
        if obstacle:
            raise UnverifiableError(obstacle)
        if public_parts.recorded(model):
            raise UnverifiableError("only= leaves some of its weights public")
        claimed = _claim(model, table, rows, settings, noise)
    except UnverifiableError as error:
        log.warning("The owners cannot verify this run, so a person must approve it: %s.", error)
        return None
    if "test" in table._tables and settings.test is None:
        log.warning("The owners' test rows are not scored here. For a score, pass test=0.2.")
    if not noise:
        log.info("The first weights and the order of the rows are drawn under encryption.")
    elif bare := [o for o, each in listings.items() if "fit" in each.allow and not each.privacy]:
        log.warning("%r keeps no privacy budget, so a person must approve this run.", bare[0])
    token = analysis.on_epoch.set(settings.on_epoch)
    try:
        result: FitResult = run_verified(claimed, rows)
    finally:
        analysis.on_epoch.reset(token)
    # The user gets their own model back, with its names, in place of the one built from the claim.
    assert isinstance(result.model, Standardised)
    trained = result.model.model.parameters()
    for layer in model.modules():
        for name, _ in [*layer.named_parameters(recurse=False)]:
            setattr(layer, name, next(trained))
    result.model.model = model.eval()
    return result


def _claim(
    model: nn.Module,
    table: TableDataset,
    rows: Rows,
    settings: FitSettings,
    noise: NoisePlan | None,
) -> analysis.Fit:
    if rows.kept:
        raise UnverifiableError("its rows were chosen with where()")
    if not isinstance(test := settings.test, float | None):
        raise UnverifiableError("its test set is another table. Pass a fraction, as in test=0.2")
    if settings.auc and not (table.classes and test):
        raise UnverifiableError("auc needs labels that are classes, and rows that are held out")
    if isinstance(model, Standardised):
        raise UnverifiableError("the model comes from an earlier fit")
    spec = SequentialSpec.of(model, has_weights=noise is not None)
    if not _is_default(settings.loss, table, spec):
        raise UnverifiableError("its loss is not the default")
    if not (noise or exact.looks_untrained(model)):
        raise UnverifiableError("with no noise, it must start from torch's own first weights")
    by_epoch = [
        new_optimizer(settings.optimizer, model, settings.lr, epoch + 1)
        for epoch in range(settings.epochs)
    ]
    weights = []
    if settings.class_weight is not None and not settings.is_balanced:
        no_rows = torch.empty(0, len(table.classes))
        weights = class_weights(settings.class_weight, no_rows, None).tolist()
    least = [each.min_rows or DEFAULT_MIN_ROWS for each in rows.origin.listings.values()]
    assert table.label
    claimed = analysis.Fit(
        min_rows=max(least),
        label=table.label,
        classes=table.classes,
        model=spec,
        optimizer=OptimizerSpec.of(by_epoch, model),
        batch_size=settings.batch_size,
        class_weight=tuple(weights),
        is_balanced=settings.is_balanced,
        standardises=settings.standardises,
        test=test and float(test),
        measures_auc=settings.auc is not False,
        seed=settings.seed,
        noise=noise,
    )
    try:  # As the owners will read it.
        claimed = msgspec.msgpack.decode(msgspec.msgpack.encode(claimed), type=analysis.Fit)
    except (msgspec.MsgspecError, TypeError) as error:
        raise UnverifiableError(f"an option is out of their range: {error}") from None
    if not noise and (reason := claimed.why_disclosive(table._tables["train"].schema, rows.count)):
        raise UnverifiableError(reason)
    return claimed


def _is_default(loss: Any, table: TableDataset, model: SequentialSpec) -> bool:
    """A stock loss with no options is, where `fit` would choose it by itself."""
    outputs = [each.outputs for each in model.layers if each.size][-1]
    kind: Any = nn.MSELoss
    if table.classes:
        kind = nn.BCEWithLogitsLoss if outputs == 1 and is_logistic(loss) else nn.CrossEntropyLoss
    return loss is None or (type(loss) is kind and vars(loss) == vars(kind()))
