"""`Trainer`: a model, its loss, and a few trial passes that find out how it can be batched."""

import contextlib
import functools
import math
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn, optim
from torch.nn import functional

from hushtorch.data.token_labels import IGNORED, with_decoder_inputs
from hushtorch.errors import DataError, HushError, UsageError, warn_of_data
from hushtorch.federated.client_data import (
    Inputs,
    LazySamples,
    Rows,
    Samples,
    batch_of,
    kind_of,
    map_inputs,
    size_of,
    subset_of,
)
from hushtorch.federated.history import ClientId
from hushtorch.federated.local.flat import FlatModel, device_of
from hushtorch.federated.local.flops import count_flops
from hushtorch.federated.local.layer_stack import LayerStack
from hushtorch.federated.local.memory_pool import MemoryPool
from hushtorch.federated.local.model_loss import default_loss
from hushtorch.federated.local.passes import Batch, Gradient, Loss, ModelWithLoss, WeightViews
from hushtorch.federated.local.recurrent import is_faster_alone
from hushtorch.federated.local.side_effects import UserCode
from hushtorch.federated.losses import TOKEN_LOSSES
from hushtorch.runtime.devices import generator_states, without_tf32
from hushtorch.torch_internals import GLOBAL_MODULE_HOOKS, GLOBAL_STEP_HOOKS, step_hooks

OptimizerFactory: TypeAlias = Callable[..., optim.Optimizer]
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam, optim.Adamax),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.ASGD, optim.Rprop),
)
"""These treat each number alone, so one of them can step many clients' stacked weights."""
_COHORT_BYTES = 1 << 24  # Weights that stay in the cache from one step to the next.
_COHORT_BYTES_OFF_CPU = 1 << 28  # On a GPU, launching kernels is the main cost.
_MAX_COHORT_SIZE = 256
_PASS_BYTES = 1 << 27


def obstacle_to_stacking(optimizer: optim.Optimizer) -> str | None:
    """Why this optimizer cannot step several clients' stacked weights, or None if it can."""
    if type(optimizer) not in _ELEMENTWISE:
        return f"{type(optimizer).__name__} does not treat each weight alone"
    if any(step_hooks(optimizer)) or "step" in vars(optimizer):  # A scheduler replaces `step`.
        return "the optimizer has a hook or a scheduler"
    return None


def _has_global_hooks() -> bool:
    steps = [hook for hooks in GLOBAL_STEP_HOOKS for hook in hooks.values()]
    # Our own step hooks, for pointers and shares, do nothing to plain parameters.
    homes = [getattr(getattr(each, "func", each), "__module__", None) or "" for each in steps]
    return any(GLOBAL_MODULE_HOOKS) or any(not home.startswith("hushtorch.") for home in homes)


@contextlib.contextmanager
def _naming_client(client: ClientId, x: Inputs, y: Tensor) -> Iterator[None]:
    try:
        yield
    except HushError:
        raise
    except Exception as error:
        raise DataError(
            f"the model and the loss cannot take the samples of client {client!r}, whose x is "
            f"{_described(x)} and y {_described(y)}: {error}"
        ) from error


def _described(x: Inputs) -> str:
    if isinstance(x, dict):
        return f"{{{', '.join(f'{name}: {_described(each)}' for name, each in x.items())}}}"
    return f"{x.dtype} {[*x.shape]}" if isinstance(x, Tensor) else ", ".join(map(_described, x))


def _first(x: Inputs, count: int) -> Inputs:
    return map_inputs(lambda each: each[:count], x)


def _differ(first: Tensor, second: Tensor) -> bool:
    return not torch.equal(first, second)


def _is_off(gradient: Tensor, expected: Tensor) -> bool:
    return bool((gradient - expected).norm() > 0.01 * expected.norm() + 1e-6)


def give_shapes(lazy: nn.Module, x: Inputs) -> None:
    modes = [(module, module.training) for module in lazy.modules()]
    lazy.eval()
    lazy(**x) if isinstance(x, dict) else lazy(x) if isinstance(x, Tensor) else lazy(*x)
    for module, is_training in modes:
        module.training = is_training


class Trainer:
    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        optimizer: OptimizerFactory | None,
        batched: bool | None,
        example: tuple[ClientId, Samples],
        accuracy: Callable[..., object] | None = None,
        is_loss_given: bool = False,
    ) -> None:
        """Takes ownership of the model. `example` is a client's id and samples, for the trials.

        Pass `accuracy` only if batching could change the order in which it is called. Unless
        `is_loss_given`, cross-entropy stands for the default, which may be the model's own loss.
        """
        self.loss, self.optimizer, self.pool = loss, optimizer, MemoryPool()
        client, samples = example
        self._device, self._template = device_of(model), model
        self.trial_samples = subset_of(samples, torch.arange(3) % size_of(samples))
        self.x, self.y = self.placed(*batch_of(self.trial_samples, slice(None)))
        is_lazy = isinstance(samples, LazySamples)
        with _naming_client(client, *((self.x, self.y) if is_lazy else samples)):  # type: ignore[misc]
            if any(map(nn.parameter.is_lazy, model.parameters())):
                give_shapes(model, self.x)
            self.model = FlatModel(model)
            output = self._choose_output(is_lazy, is_loss_given)
            self.objective = ModelWithLoss(self.model, self.loss)
            self.classes = None
            if self.loss in TOKEN_LOSSES:
                self.classes = output.shape[-1]
            elif self.loss is functional.cross_entropy and not self.y.is_floating_point():
                self.classes = output.shape[1]
            self._kinds: set[object] = set()
            self._require_labels(client, self.y)
            self.require_samples(client, samples)
            self.moving_buffers = self._find_moving_buffers()
            self.most_samples = _PASS_BYTES // max(1, self._saved_bytes(3) - self._saved_bytes(2))
            """The most samples in one pass, over all of its clients."""
        # Even with batched=False, so that a factory is called equally often either way.
        made = self._try_optimizer(optimizer) if optimizer else None
        self.is_batched = self.can_pad = self.has_own_factory = False
        if batched is not False:
            self._choose_batching(made, accuracy, is_required=bool(batched))
        room = _COHORT_BYTES if self.y.is_cpu else _COHORT_BYTES_OFF_CPU
        fitting = room // self.model.nbytes
        self.cohort_size = max(1, min(fitting, _MAX_COHORT_SIZE)) if self.is_batched else 1
        """The most clients that train at once."""
        self.smallest_batch = 1 if self._takes_one_sample() else 2

    def require_samples(self, client: ClientId, samples: Samples) -> None:
        """Checks samples that are in memory. A data set's are checked as they are read."""
        if isinstance(samples, LazySamples) or not size_of(samples):
            return
        self._require_labels(client, samples[1])
        self._require_kind(client, *samples)

    def _require_kind(self, client: ClientId, x: Inputs, y: Tensor) -> None:
        if (kind := kind_of(x, y)) not in self._kinds:
            twice = self.placed(map_inputs(lambda each: each[[0, 0]], x), y[[0, 0]])
            with _naming_client(client, x, y):
                self.loss(self.forward(twice[0]), twice[1])
            self._kinds.add(kind)

    def read(self, client: ClientId, samples: Samples, rows: Rows) -> tuple[Inputs, Tensor]:
        """A batch, as the model takes it."""
        x, y = batch_of(samples, rows)
        if isinstance(samples, LazySamples):
            self._require_labels(client, y)
            if not samples.collate:  # One that pads would give a new kind of batch each time.
                self._require_kind(client, x, y)
        return self.placed(x, y)

    def placed(self, x: Inputs, y: Tensor) -> tuple[Inputs, Tensor]:
        if isinstance(x, dict):
            x = with_decoder_inputs(self._template, x, y)
        return map_inputs(lambda each: each.to(self._device), x), y.to(self._device)

    def _require_labels(self, client: ClientId, y: Tensor) -> None:
        if (classes := self.classes) is None:
            return
        if y.dtype is not torch.int64:
            raise DataError(f"client {client!r} has {y.dtype} labels: make them int64 classes")
        lowest, highest = map(int, torch.aminmax(y))
        is_in_range = lowest >= 0 and highest < classes
        if not is_in_range and len(wrong := y[(y >= classes) | ((y < 0) & (y != IGNORED))]):
            raise DataError(
                f"client {client!r} has the label {int(wrong[0])}, and the model has "
                f"{classes} outputs: labels must be from 0 to {classes - 1}"
            )

    def _choose_output(self, prefers_logits: bool, is_loss_given: bool) -> Any:
        """Settles whether the loss gets the output or its `logits`, and which loss is the default.

        A user's loss gets whichever it can take. Returns that, for the trial samples.
        """
        output = self.forward(self.x)
        has_logits = hasattr(output, "logits")
        is_default = self.loss is functional.cross_entropy and not is_loss_given
        if not has_logits and not (is_default and isinstance(self.x, dict)):
            return output
        if is_default:
            self.model.takes_logits = has_logits
            logits = self.forward(self.x, is_training=False)
            dtypes = [p.dtype for p in self._template.parameters() if p.is_floating_point()]
            coarsest = max(dtypes, key=lambda each: torch.finfo(each).eps)
            self.loss = default_loss(self._own_loss, logits, self.y, coarsest)
            return logits
        values, errors = {}, {}
        for takes_logits in prefers_logits, not prefers_logits:
            try:
                given = output.logits if takes_logits else output
                values[takes_logits] = float(self.loss(given, self.y))
            except Exception as error:
                errors[takes_logits] = error
            if False in values:
                break
        if not values:
            raise errors[True]
        if len(values) == 2 and not math.isclose(*values.values(), rel_tol=1e-3):
            warn_of_data(
                "the loss takes both the model's output and its logits, with other results. It "
                "gets the logits, in which [0] is the first sample."
            )
        self.model.takes_logits = next(iter(values))
        return self.forward(self.x)

    def _own_loss(self, labels: Tensor) -> float | None:
        start = self.model.start()
        self.model.set_training(False)
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            parameters = self.model.split(start.weights)
            return float(self.model.run(parameters, start.buffers, self.x, labels=labels).loss)
        return None

    @functools.cached_property
    def flops(self) -> int:
        """The FLOPs of a forward pass on one sample."""
        return count_flops(lambda: self.forward(_first(self.x, 2))) // 2

    def _try_clients(self, count: int, samples: int = 3) -> tuple[Gradient, list[Tensor]]:
        """One pass for `count` equal clients. Returns their gradient, and the last's buffers."""
        weights, buffers = self.model.start()
        weights, y, *buffers = (torch.stack([each] * count) for each in (weights, self.y, *buffers))
        x = map_inputs(lambda each: torch.stack([each[:samples]] * count), self.x)
        batch = Batch(x, y[:, :samples], [samples] * count, [0] * count)
        gradient = self.objective.gradient(WeightViews(self.model.split(weights)), buffers, batch)
        return gradient, [each[-1] for each in buffers]

    def _trial_gradient(self, count: int) -> Tensor:
        return self._try_clients(count)[0].joined(self.model)[-1]

    def _find_moving_buffers(self) -> list[bool]:
        """Which buffers training changes. Batch norm's follow its counter, whatever the data."""
        before, after = self.model.start().buffers, self._try_clients(1)[1]
        moved = dict(zip(self.model.buffer_names, map(_differ, before, after), strict=True))
        return [
            has_moved
            or moved.get(re.sub("running_(mean|var)$", "num_batches_tracked", name), False)
            for name, has_moved in moved.items()
        ]

    def _saved_bytes(self, samples: int) -> int:
        """How many bytes autograd saves for the backward pass."""
        sizes: list[int] = []

        def note(saved: Tensor) -> Tensor:
            sizes.append(saved.nbytes)
            return saved.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
            self._try_clients(1, samples)
        return sum(sizes)

    def _choose_batching(
        self, optimizer: optim.Optimizer | None, accuracy: object, is_required: bool
    ) -> None:
        """Reads the user's code for side effects first, as it would notice a trial of vmap."""
        model, loss = UserCode(self.model.template, is_model=True), UserCode(self.loss)
        factory, scorer = (UserCode(each, under_vmap=False) for each in (self.optimizer, accuracy))
        obstacle = None if optimizer is None else obstacle_to_stacking(optimizer)
        visible = model.side_effect or loss.side_effect or factory.side_effect or scorer.side_effect
        if _has_global_hooks():
            visible = "a hook is registered for all modules or all optimizers"
        if obstacle and type(optimizer) in _ELEMENTWISE:
            visible, obstacle = obstacle, None
        if not is_required and is_faster_alone(self.model.template):
            obstacle = "a recurrent layer is faster alone"
        if not obstacle and not visible:
            obstacle = self._obstacle_to_vmap()
            if not obstacle and self._loss_draws():
                visible = "the loss draws random numbers"
        if is_required and obstacle:
            raise UsageError(f"these clients cannot train together: {obstacle}. Drop batched=True.")
        if is_required and visible:
            warnings.warn(
                f"in spite of batched=True, the clients train one by one, as your code could tell "
                f"the difference: {visible}",
                stacklevel=5,
            )
        self.is_batched, self.has_own_factory = not obstacle and not visible, factory.exists
        # A user's `forward` could read the size of a padded batch. The loss never sees padding.
        self.can_pad = self.is_batched and not model.exists and self._treats_samples_alone()
        # Autocast chooses each op's dtype, and only autograd casts the gradients back.
        if self.is_batched and not (model.exists or torch.is_autocast_enabled(self._device.type)):
            self._try_closed_form()

    def _try_closed_form(self) -> None:
        """Keeps it only if it agrees with autograd, as one of torch's functions may be patched."""
        if stack := LayerStack.of(self.model):
            expected = self._trial_gradient(1)
            self.objective.stack = stack
            if _is_off(self._trial_gradient(2), expected):
                self.objective.stack = None

    def _loss_draws(self) -> bool:
        """Whether the loss draws random numbers. One that vmap can run does not."""
        if self.objective.is_vmapped:
            return False
        output = self.forward(self.x)
        before = generator_states(self._device)
        self.loss(output, self.y)
        return any(map(_differ, before, generator_states(self._device)))

    def _obstacle_to_vmap(self) -> str | None:
        for is_vmapped in True, False:
            self.objective.is_vmapped = is_vmapped
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("error", "There is a performance drop")
                    together, alone = self._trial_gradient(2), self._trial_gradient(1)
                is_off = _is_off(together, alone)
                return "vmap gives other gradients than a plain pass" if is_off else None
            except Exception as error:  # vmap has no one error for what it cannot do.
                obstacle = str(error).partition(". ")[0]
        return obstacle

    def _try_optimizer(self, factory: OptimizerFactory) -> optim.Optimizer:
        parts = self.model.split(self.model.start().weights)
        try:
            return factory([each.detach().requires_grad_() for each in parts], lr=0.1)
        except TypeError as error:
            raise UsageError(
                "optimizer must be a class or a function that takes (parameters, lr=), such as "
                f"functools.partial(torch.optim.SGD, momentum=0.9): {error}"
            ) from error

    def _treats_samples_alone(self) -> bool:
        """Whether one more row in a batch changes nothing for the others, and draws nothing."""
        modules = self.model.template.modules()
        if any(self.moving_buffers) or any("BatchNorm" in type(each).__name__ for each in modules):
            return False
        if not isinstance(self.x, Tensor):
            return False
        x = self.x.clone()
        x[2] = x[2].flip(-1) * 2 + 1 if x.is_floating_point() else x[2].flip(-1)
        drawn = generator_states(self._device)
        few, more = self.forward(x[:2]), self.forward(x)
        if any(map(_differ, drawn, generator_states(self._device))) or not isinstance(few, Tensor):
            return False
        is_by_row = few.shape == (2, *more.shape[1:]) and more.shape[:1] == (3,)
        return is_by_row and torch.allclose(few, more[:2], rtol=1e-4, atol=1e-6)

    def _takes_one_sample(self) -> bool:
        try:
            self.forward(_first(self.x, 1))
        except ValueError:  # Batch norm has no variance then.
            return False
        return True

    def forward(self, x: Inputs, is_training: bool = True) -> Any:
        """A trial pass, at the first weights."""
        start = self.model.start()
        self.model.set_training(is_training)
        with torch.no_grad(), without_tf32(self._device):
            return self.model(self.model.split(start.weights), start.buffers, x)
