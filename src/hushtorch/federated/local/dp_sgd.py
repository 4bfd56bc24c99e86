"""DP-SGD (Abadi et al., 2016) at one client, which protects each of its rows from everyone else.

A step takes a Poisson sample of the rows, clips each row's gradient, and adds Gaussian noise to
their sum. The sample and the noise are the client's secrets, and the sum is exact, on the grid of
aggregation/privacy.py. A row whose gradient fails or is not finite adds nothing.

Only `NoisyGradients` has the samples. The algorithm and the optimizer work on a cohort of blank
rows, so whatever they compute, report or keep is a function of the noisy sums and of public values.
"""

import contextlib
import functools
import secrets
import warnings
from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional

from hushtorch.accounting import GaussianMechanism, Privacy, calibrate
from hushtorch.errors import PrivacyError
from hushtorch.federated.aggregation.accumulators import Parts
from hushtorch.federated.aggregation.privacy import GRID, grid_noise, on_grid, secret_uniform
from hushtorch.federated.client_data import Inputs, LazySamples, batch_of, map_inputs
from hushtorch.federated.local.batches import Batching
from hushtorch.federated.local.cohort import Cohort
from hushtorch.federated.local.passes import Batch, Gradient
from hushtorch.federated.local.round_config import LocalClient, RoundConfig
from hushtorch.federated.local.step import ModelReplicas
from hushtorch.federated.local.trainer import Trainer
from hushtorch.runtime.aten.execution import seeded
from hushtorch.runtime.devices import seed_device, without_tf32
from hushtorch.torch_internals import tree_flatten

_CHUNK_NUMBERS = 1 << 22
_FIX = (
    "To scale raw columns, use fl.Rescale, which takes their public ranges. Between layers, use "
    "LayerNorm or GroupNorm."
)


class NoisyGradients:
    """The private gradients of one run's model."""

    def __init__(self, trainer: Trainer, privacy: Privacy, rounds: int) -> None:
        """Raises PrivacyError if the model mixes rows. It uses only the trainer's trial samples."""
        self._trainer, self._privacy, self._rounds = trainer, privacy, max(1, rounds)
        self._noise: dict[tuple[float, int], float] = {}
        require_no_batch_norm(trainer.model.template)
        if any(trainer.moving_buffers) or trainer.smallest_batch > 1 or self._mixes_rows():
            raise PrivacyError(
                "this model mixes the rows of a batch, or keeps statistics of them, so it has no "
                f"gradient for one row to clip. {_FIX}"
            )
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "There is a performance drop")
                self._together(*trainer.model.start(), trainer.x, trainer.y)
            # The weights decide which rows this loss raises for, and a slow retry would show it.
            loss = getattr(trainer.loss, "func", trainer.loss)
            self._is_vmapped = loss is not functional.binary_cross_entropy
        except Exception:  # vmap has no one error for what it cannot do.
            self._is_vmapped = False

    def round_cost(self, batching: Batching, rows: int) -> GaussianMechanism:
        """One round's steps at a client with so many rows. All the rounds cost `epsilon`."""
        rate, steps = batching.sampling_rate(rows), batching.steps(rows, None)
        if (key := (rate, steps)) not in self._noise:
            self._noise[key] = calibrate(self._privacy, rate, steps * self._rounds).noise_multiplier
        return GaussianMechanism(self._noise[key], rate, steps)

    def step(
        self, weights: Tensor, buffers: list[Tensor], client: LocalClient, cost: GaussianMechanism
    ) -> Tensor:
        """The noisy sum of one sample's clipped gradients."""
        (chosen,) = (secret_uniform(client.size) <= cost.sampling_rate).nonzero(as_tuple=True)
        total, clip = grid_noise(len(weights), cost.noise_multiplier), self._privacy.clip
        size = max(1, min(_CHUNK_NUMBERS // len(weights), self._trainer.most_samples))
        # Later draws would tell how many numbers dropout used, and so the size of the sample.
        with seeded(secrets.randbits(63), weights.device):
            for rows in chosen.split(size) if len(chosen) else ():
                gradients = self._of_each_row(weights, buffers, client, rows).double()
                is_finite = torch.linalg.vector_norm(gradients, dim=1, keepdim=True).isfinite()
                total += on_grid(gradients.where(is_finite, 0), clip).sum(0).cpu()
        return total.double() * (clip / GRID)

    def _of_each_row(
        self, weights: Tensor, buffers: list[Tensor], client: LocalClient, rows: Tensor
    ) -> Tensor:
        """A row may make the loss raise, as NaN does in binary cross-entropy. That stays unseen."""

        def read(rows: Tensor) -> tuple[Inputs, Tensor]:
            return self._trainer.placed(*batch_of(client.samples, rows))

        # A collate function gets one row at a time, as what it does could depend on others.
        if self._is_vmapped and not isinstance(client.samples, LazySamples):
            with contextlib.suppress(Exception):
                return self._together(weights, buffers, *read(rows))
        gradients = weights.new_zeros(len(rows), len(weights))
        for at, row in enumerate(rows.split(1)):
            own = weights.clone().requires_grad_()  # A layer may write to its weights.
            with contextlib.suppress(Exception), torch.enable_grad(), without_tf32(own.device):
                x, y = read(row)
                loss = self._loss(own, buffers, map_inputs(lambda each: each[0], x), y[0])
                (gradients[at],) = torch.autograd.grad(loss, own)
        return gradients

    def _together(self, weights: Tensor, buffers: list[Tensor], x: Inputs, y: Tensor) -> Tensor:
        of_row = torch.func.grad(self._loss)
        with without_tf32(y.device):
            each = torch.vmap(of_row, (None, None, 0, 0), randomness="different")
            gradients: Tensor = each(weights, buffers, x, y)
        return gradients

    def _loss(self, weights: Tensor, buffers: list[Tensor], x: Inputs, y: Tensor) -> Tensor:
        model = self._trainer.model
        model.set_training(True)
        batch = map_inputs(lambda each: each[None].clone(), x)
        output = model(model.split(weights), [each.clone() for each in buffers], batch)
        return self._trainer.loss(output, y[None]).sum()

    def _mixes_rows(self) -> bool:
        """Whether the last of three rows changes the outputs of the first two."""
        trainer, outputs = self._trainer, []

        def changed(each: Tensor, shift: int) -> Tensor:
            each = each.clone()
            if each.is_floating_point():
                each[1] += 1
                each[2] += 3 * shift
            return each

        for shift in 0, 1:
            seed_device(trainer.y.device, 0)
            x = map_inputs(functools.partial(changed, shift=shift), trainer.x)
            leaves = tree_flatten(trainer.forward(x))[0]
            outputs.append([t[:2] for t in leaves if isinstance(t, Tensor) and t.shape[:1] == (3,)])
        pairs = zip(*outputs, strict=True)
        return not all(torch.allclose(a, b, 1e-4, 1e-6, equal_nan=True) for a, b in pairs)


def require_no_batch_norm(model: nn.Module) -> None:
    """One that is frozen in eval mode is a fixed scaling, which is allowed."""
    for name, module in model.named_modules():
        is_frozen = model.training and not module.training
        has_statistics = getattr(module, "running_mean", None) is not None
        is_batch_norm = any("BatchNorm" in kind.__name__ for kind in type(module).__mro__)
        if (is_batch_norm or has_statistics) and not (is_frozen and has_statistics):
            raise PrivacyError(
                f"the layer {name!r}, a {type(module).__name__}, uses statistics of several rows, "
                f"which differential privacy for one row cannot cover. {_FIX}"
            )


class PrivateCohort(Cohort):
    """One client, whose `train` is DP-SGD. Nothing else of a cohort may read its samples.

    `rows` is the public number of its rows. Those that `client` lacks are blank.
    """

    def __init__(
        self, config: RoundConfig, client: LocalClient, rows: int, gradients: NoisyGradients
    ) -> None:
        blank = client._replace(samples=(torch.zeros(rows, 1), torch.zeros(rows)))
        super().__init__(config, [blank])
        self._replicas = _PrivateReplicas(config, blank, client, gradients)

    @functools.cached_property
    def personal(self) -> Cohort:
        _refuse()

    def loss(self) -> Tensor:
        _refuse()

    def _parts(
        self, reported: Parts, buffers: Sequence[int], with_loss: bool = True
    ) -> dict[str, Tensor]:
        return super()._parts(reported, [], with_loss=False)


class _PrivateReplicas(ModelReplicas):
    def __init__(
        self, config: RoundConfig, blank: LocalClient, real: LocalClient, gradients: NoisyGradients
    ) -> None:
        super().__init__(config, [blank])
        self._client, self._gradients = real, gradients
        self._cost = gradients.round_cost(config.batching, blank.size)
        self._expected, self._steps_left = self._cost.sampling_rate * blank.size, self._cost.steps

    def gradient(self, clients: slice, batch: Batch) -> Gradient:
        if not self._steps_left:
            _refuse()
        self._steps_left -= 1
        model = self.trainer.model
        weights, buffers = model.join(self.parameters)[0], [each[0] for each in self.buffers]
        total = self._gradients.step(weights, buffers, self._client, self._cost)
        return Gradient(weights.new_zeros(1), model.split((total / self._expected).to(weights)))

    def pass_at(
        self, weights: Tensor, clients: slice, batch: Batch, moves_buffers: bool = False
    ) -> Gradient:
        _refuse()


def _refuse() -> NoReturn:
    raise PrivacyError("the run's epsilon covers one gradient for each local step, and no more")
