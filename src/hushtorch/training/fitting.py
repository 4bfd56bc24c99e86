"""`fit` and `predict`."""

import contextlib
import copy
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from os import PathLike
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hushtorch.accounting import Privacy
from hushtorch.data import Examples
from hushtorch.data.table import is_frame
from hushtorch.errors import UsageError
from hushtorch.ranges import require_count
from hushtorch.tables.table import SharedTable
from hushtorch.tensors import public_parts
from hushtorch.tensors.modules import tensors_of
from hushtorch.tensors.public_parts import Only
from hushtorch.training import scaling
from hushtorch.training.checkpoint import Checkpointer, LoopState
from hushtorch.training.dict_source import DictSource
from hushtorch.training.dict_task import TokenTask, dict_task
from hushtorch.training.hosted import HostedDataset
from hushtorch.training.loop import EpochRecord, Loop, Loss
from hushtorch.training.optimizers import new_optimizer, set_rates
from hushtorch.training.preparing import choose_task, prepare, warn_of_last_sigmoid
from hushtorch.training.private_fit import fit_privately, require_private_options
from hushtorch.training.result import FitResult
from hushtorch.training.samples import BatchSource, call, digest
from hushtorch.training.scaling import Standardised, TableModel, dtype_of
from hushtorch.training.sets import data_sets, place, pooled_tokens, training_sets, unseen_rows
from hushtorch.training.settings import FitSettings
from hushtorch.training.stand_ins import light_stand_in
from hushtorch.training.table_data import TableDataset, read_like
from hushtorch.training.task import ClassWeight, Task, in_class_order
from hushtorch.training.verified.claiming import fit_verified


def fit(
    model: nn.Module,
    data: tuple[Tensor, Tensor] | Mapping[str, Tensor] | Examples | HostedDataset | SharedTable,
    *,
    only: Only = None,
    label: str | None = None,
    task: Literal["classification", "regression", "causal_lm"] | None = None,
    epochs: int = 1,
    batch_size: int | None = 64,
    optimizer: Callable[..., Optimizer] | None = None,
    lr: float | Callable[[int], float] | None = None,
    loss: Loss | None = None,
    class_weight: ClassWeight | Mapping[Any, float] | None = None,
    privacy: Privacy | None = None,
    test: tuple[Tensor, Tensor]
    | Mapping[str, Tensor]
    | Examples
    | SharedTable
    | float
    | None = None,
    auc: bool | None = None,
    standardise: bool | None = None,
    shuffle: bool = True,
    seed: int = 0,
    reveal: bool | None = None,
    checkpoint: str | None = None,
    checkpoint_every: int | None = None,
    resume: bool = False,
    on_epoch: Callable[[EpochRecord], object] | None = None,
) -> FitResult:
    """Trains a copy of the model, on shares if the model or any of the data is shared.

    Whatever is plain is shared with the same holders, but for what `only` leaves public, here or
    in an earlier `share`. Fixed-point and plain tensors work too.

    Args:
        model: It is left as it is. If it is in training mode, its layers in eval mode stay so.
        data: Inputs and targets with a row for each sample, a split of `data.load`, the rows that
            owners host, or a shared table. A dict of tensors goes to the model as keywords, less
            "labels", which is the target. A label of -100 is ignored. An output's `logits` are
            used if it has them.
        only: As for `share`: "trainable", or name patterns. The model's other tensors are public.
        label: A table's column to predict. The others are the inputs, and there are
            `len(table.drop(label).features())` of those. A first `nn.LazyLinear` finds that out.
        task: For a table whose label is a number. By default it is classification if the model
            has several outputs, or the label's range is 0 to 1, or there is a `class_weight`.
            For labels of tokens, "causal_lm" shifts them by one, and "classification" does not.
            By default they are as in the model's own loss.
        epochs: Passes over the data, counting those of a checkpoint that is resumed.
        batch_size: Samples in a batch; the last may have fewer. None makes one batch of all.
        optimizer: Called as `optimizer(parameters, lr=lr)`. By default plain SGD, at 0.01.
        lr: A rate, or a function of the epoch's number from 1. By default the optimizer's own.
        loss: `loss(output, y)` gives a batch's mean. By default cross-entropy for integer targets,
            the logistic loss if the model then has one output, and squared error for floats.
        class_weight: For the default loss: a weight for each class, in order or in a dict by
            name, or "balanced".
        privacy: Trains by DP-SGD, so that the model and its scores are differentially private for
            each row. Only the last epoch is then tested, and no training loss is computed.
        test: Data to score after each epoch, or a fraction of `data` to hold out for that. By
            default the owners' test rows.
        auc: Whether the test also gives the area under the ROC curve. By default for a table.
        standardise: Scales each column to mean 0 and deviation 1, and the targets too if the loss
            depends only on the errors. `result.model` still works in raw units, and keeps its
            scaling if it is trained again. By default only tables are, if shared or hosted.
        shuffle: False keeps the rows in order.
        seed: For the order of the rows, and for dropout.
        reveal: Whether each epoch's scores are revealed as it ends. By default they are, but not
            on the workers of `connect`, where they wait for `result.reveal()`.
        checkpoint: A name under which the holders save the run after each epoch.
        checkpoint_every: Also saves after every so many batches.
        resume: Goes on from that checkpoint, if there is one.
        on_epoch: Is called with each epoch's record.

    Returns:
        The trained `model`, which is still shared, the `history`, and any `epsilon`.

    Raises:
        UsageError: An option or a shape is wrong, or the checkpoint is that of another run.
        DataError: A label is not one of the model's classes.
        PlacementError: The tensors are pointers, or are shared among different holders.
        PrivacyError: The run would take an owner past its privacy budget.
        RangeError: Training diverged or overflowed.

    Examples:
        >>> x = torch.randn(200, 3)
        >>> data = [sy.share(t, alice, bob, crypto_provider=dealer) for t in (x, x[:, 0] > 0)]
        >>> result = sy.fit(nn.Linear(3, 2), data, test=data, epochs=4, lr=1.0)
        >>> result.history[-1].accuracy > 0.9
        True
        >>> plain_model = sy.decrypt(result.model)
    """
    for name, count in [("batch_size", batch_size), ("checkpoint_every", checkpoint_every)]:
        require_count(name, 1 if count is None else count)
    require_count("epochs", epochs)
    require_count("seed", seed, least=0)
    if checkpoint is None and (resume or checkpoint_every):
        raise UsageError('resume and checkpoint_every need a name, as in checkpoint="study"')
    is_function = callable(loss) and not isinstance(loss, type)
    if loss is not None and (not is_function or getattr(loss, "reduction", "") == "sum"):
        raise UsageError("loss must be a function that gives a batch's mean, such as nn.L1Loss()")
    if not isinstance(model, nn.Module) or not any(p.requires_grad for p in model.parameters()):
        raise UsageError("fit needs an nn.Module that has parameters to train")
    if privacy is not None:
        require_private_options(privacy, checkpoint, shuffle, auc)

    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(int(seed))
        own = _copy(model, only)
        if isinstance(data, HostedDataset) and data._tokens:
            data, *tests = pooled_tokens(model, data, wants_test=test is None and not privacy)
            test = tests[0] if tests else test
        elif isinstance(data, HostedDataset):
            data = data._for_analysis(has_noise=privacy is not None)
        rows = unseen_rows(model, data, label, test)
        table = rows if isinstance(rows, TableDataset) else None
        if isinstance(model, Standardised):
            standardise = model.inputs is not None
        elif standardise is None:
            standardise = rows is not None and len(rows.shape) == 1
        if table:
            table._require_trainable()
            table.checkpoint = checkpoint if resume else None
            choose_task(table, own, task, class_weight, loss)
        elif label is not None or (task is not None and not isinstance(data, Mapping)):
            raise UsageError("label and task are for a table, such as sy.share_table gives")
        sets = training_sets(rows or data, None if isinstance(test, SharedTable) else test, seed)
        dicts = [each.for_model(own) for each in sets if isinstance(each, DictSource)]
        if dicts and standardise:
            raise UsageError("a dict has no columns to standardise: leave standardise out")
        if not dicts:
            warn_of_last_sigmoid(own, sets[0], loss)
        source, shape = sets[0].examples, [each.shapes for each in dicts] or sets[0].shape
        names = (source.classes, source.columns) if source else (None, shape)
        description = digest(sets, *names)
        if isinstance(class_weight, Mapping):
            class_weight = in_class_order(class_weight, names[0])
        options = FitSettings(
            epochs=int(epochs),
            batch_size=(size := int(batch_size or len(sets[0]))),
            optimizer=optimizer,
            lr=lr,
            loss=loss,
            class_weight=class_weight,
            standardises=bool(standardise),
            test=test,
            auc=auc,
            seed=int(seed),
            on_epoch=on_epoch,
            task=task,
        )
        if privacy:
            with _refusing_gradients(model, loss):
                return fit_privately(own, sets, rows, options, privacy, reveal)
        obstacle = "it has a checkpoint" if checkpoint else None if shuffle else "shuffle is off"
        if table and (result := fit_verified(own, table, options, None, obstacle)):
            return result

        placement = place(own, sets, rows)
        if checkpoint is not None and not placement.holders:
            raise UsageError("a checkpoint is made of shares: share the model or the data")
        reveal = placement.is_local if reveal is None else reveal
        whole = placement.put(own)
        own = whole.model if isinstance(whole, Standardised) else whole
        kept_in_eval = [each for each in own.modules() if own.training and not each.training]
        stepper = new_optimizer(optimizer, own, lr, epoch=1)
        goal: Task | TokenTask
        if dicts:
            goal = dict_task(light_stand_in(own), dicts, placement, options)
        else:
            whole, goal = prepare(whole, sets, placement, loss, class_weight, standardise, table)
        if auc and not sets[1:]:
            raise UsageError("auc needs a test set, as in test=0.2")
        if auc and not goal.classify:
            raise UsageError(
                "auc needs labels that are classes, as in y.long(). With one output, it also needs "
                "the default loss, nn.BCEWithLogitsLoss() or nn.BCELoss()."
            )
        if reveal or not goal.checks.are_secret:
            goal.checks.require()

        state, checkpointer = None, None
        if checkpoint is not None:
            settings = stepper.defaults | {"batch_size": size, "seed": seed, "shuffle": shuffle}
            settings |= {"loss": loss, "class_weight": class_weight, "standardise": standardise}
            settings["precision_bits"] = placement.precision_bits
            settings |= {"label": table.label} if table else {"task": task} if dicts else {}
            checkpointer = Checkpointer(
                name=checkpoint,
                every=checkpoint_every,
                holders=placement.holders,
                model=own,
                optimizer=stepper,
                settings={name: _text(value) for name, value in settings.items()},
                data=description,
                rows=table and table.rows_to_save,
                spell=lambda name, value=None: name if value is None else f"{name}={value}",
            )
            state = checkpointer.start(resume, epochs)
        loop = Loop(
            model=own,
            placement=placement,
            train_set=sets[0],
            test_set=sets[1] if sets[1:] else None,
            loss=goal.loss,
            mean_loss=goal.mean_loss,
            classify=goal.classify,
            batch_size=size,
            test_batch_size=size,
            state=state or LoopState.first(int(seed)),
            reveals=reveal,
            shuffles=shuffle,
            measures_test_loss=True,
            measures_auc=bool(goal.classify and (table if auc is None else auc)),
            first_loss=0 if loss is None and (standardise or goal.classify) else None,
            kept_in_eval=kept_in_eval,
            advice=options.advice,
        )

        before_epoch = functools.partial(set_rates, stepper, optimizer, own, lr)
        with _refusing_gradients(model, loss):
            for record in loop.train(stepper, epochs, checkpointer, before_epoch):
                if on_epoch:
                    on_epoch(record)
    public_parts.forget_if_revealed(whole)
    return FitResult._of_loop(whole.eval(), loop, goal.checks)


def predict(
    model: nn.Module,
    x: Tensor | Mapping[str, Tensor] | Examples | HostedDataset | SharedTable | Any,
    *,
    only: Only = None,
    batch_size: int = 256,
) -> Tensor:
    """Runs a copy of the model on `x` in batches, in eval mode and without gradients.

    Args:
        model: It is left as it is. If only `x` is shared, the copy is shared with its holders.
        x: A row for each sample, a split of `data.load`, or all the rows that owners host, in the
            order of its `repr`. If only the model is shared, each batch is shared likewise. For a
            model that `fit` trained on a table, a table's columns are matched by name, and it may
            also be a DataFrame or a file. A dict goes to the model as keywords, less "labels".
        only: As for `share`: "trainable", or name patterns. The model's other tensors are public.
        batch_size: Samples in a batch.

    Returns:
        The model's outputs, or their `logits`, for all the rows. They are shared if the model or
        `x` is. Nothing is revealed.

    Raises:
        UsageError: `x` is not a tensor of rows, or `batch_size` is not a count.
        DataError: The table lacks one of the model's columns.
        PlacementError: The model or `x` is a pointer, or they have different holders.

    Examples:
        >>> x = sy.share(torch.randn(5, 3), alice, bob, crypto_provider=dealer)
        >>> sy.decrypt(sy.predict(nn.Linear(3, 2), x).argmax(1)).shape
        torch.Size([5])
    """
    require_count("batch_size", batch_size)
    kinds = Examples | HostedDataset | SharedTable
    has_rows = x.ndim if isinstance(x, Tensor) else isinstance(x, (Mapping, kinds))
    is_raw = isinstance(model, TableModel) and (is_frame(x) or isinstance(x, str | PathLike))
    if not (isinstance(model, nn.Module) and (has_rows or is_raw)):
        raise UsageError("predict needs an nn.Module, and a tensor with a row for each sample")
    own, dicts = _copy(model, only, is_for_inference=True), [x] if isinstance(x, Mapping) else []
    if isinstance(x, HostedDataset) and x._tokens:
        dicts = [*pooled_tokens(model, x, wants_test=True)]
    rows = None if dicts else unseen_rows(model, x, None, None, is_labelled=False)
    if isinstance(model, TableModel) and is_raw:
        sets = [read_like(x, model.encoding)]
    elif dicts:
        sets = [DictSource.of("x", each, needs_labels=False).for_model(model) for each in dicts]
    else:
        sets = [BatchSource.of_tensors(x, None)] if isinstance(x, Tensor) else data_sets(rows or x)
    is_scaled, outputs = isinstance(model, Standardised), []
    with torch.no_grad():
        placement = place(model, sets, rows)
        own = placement.put(own).eval()
        if isinstance(own, TableModel):
            scaling.fill(sets, own.means)
        for each in sets:
            each.dtype, each.targets = torch.float64 if is_scaled else dtype_of(own), None
            for places in torch.arange(len(each)).split(int(batch_size)):
                outputs.append(call(own, placement.put_inputs(each.batch(places)[0])))
    if not isinstance(outputs[0], Tensor):
        raise UsageError(
            "the model must return one tensor, or an object that has one as its logits"
        )
    if len({each.shape[1:] for each in outputs}) > 1:
        raise UsageError(
            "the training and test rows have outputs of different shapes: pad them alike"
        )
    return torch.cat(outputs)


def _copy(model: nn.Module, only: Only, is_for_inference: bool = False) -> nn.Module:
    """Inference changes no weight, so its copy can have the same public tensors as the model."""
    public = public_parts.recorded(model) if only is None else public_parts.left_out(model, only)
    kept = {id(each): each for each in tensors_of(model) if is_for_inference and id(each) in public}
    own = copy.deepcopy(model, kept)
    pairs = zip(tensors_of(model), tensors_of(own), strict=True)
    public_parts.record(own, {id(new) for old, new in pairs if id(old) in public})
    return own


@contextlib.contextmanager
def _refusing_gradients(*modules: object) -> Iterator[None]:
    """A penalty on the model that was passed, or a loss's own parameters, would have no effect."""

    def refuse(gradient: Tensor) -> None:
        raise UsageError(
            "the loss uses parameters that fit does not train, as it trains only a copy of the "
            "model. For a penalty, use the optimizer's weight_decay, or write your own loop."
        )

    with contextlib.ExitStack() as stack:
        for each in nn.ModuleList(m for m in modules if isinstance(m, nn.Module)).parameters():
            if each.requires_grad and not nn.parameter.is_lazy(each):
                stack.enter_context(each.register_hook(refuse))
        yield


def _text(setting: object) -> str:
    """The same from one process to the next: a function goes by its name alone."""
    if isinstance(setting, nn.Module):  # A loss's repr leaves out its options.
        options = {k: v for k, v in vars(setting).items() if k[0] != "_" and k != "training"}
        setting = f"{type(setting).__name__}({options | dict(setting.named_buffers())})"
    return re.sub(r" at 0x\w+", "", getattr(setting, "__name__", str(setting)))
