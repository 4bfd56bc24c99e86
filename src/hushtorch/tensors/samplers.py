"""Has `torch.distributions` draw on shares where a parameter is shared.

Note [Samplers]
Many samplers make their noise as a plain tensor, with `torch.rand(shape, device=self.loc.device)`
or `self.loc.new(shape)`, and no op tells us of that. So to those callers alone, an encoded
tensor's `device` is a `DeviceOf`, and its `new` gives an encoded tensor. They ask only the first
parameter, so `rules/randomness.py` encodes that one if another is. A sampler that still brings
plain noise to a shared tensor is refused.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hushtorch.errors import PrivacyError, UnsupportedError
from hushtorch.ring.encoding import DEFAULT_PRECISION
from hushtorch.torch_internals import (
    is_rejection_sampling,
    is_validating_distribution,
    sampler_with_plain_noise,
)


def _inside_unit_interval(blank: Any) -> Any:
    """Samplers take its logarithm, even twice. So neither it nor that may round to zero."""
    unit = 2.0 ** -(blank.precision_bits or DEFAULT_PRECISION)
    return blank.uniform_(unit, 1 - unit)


_DRAWS: dict[object, Callable[[Tensor], Tensor]] = {
    torch.empty: lambda blank: blank,
    torch.randn: Tensor.normal_,
    torch.rand: _inside_unit_interval,
}


class DeviceOf:
    """Stands for a tensor's device. Torch hands it each call that takes it as an argument."""

    def __init__(self, like: Tensor) -> None:
        self._like = like

    def __getattr__(self, name: str) -> Any:
        return getattr(self._like.device, name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        like = next(each._like for each in (*args, *kwargs.values()) if isinstance(each, cls))
        args = [like.device if isinstance(each, cls) else each for each in args]
        kwargs = kwargs | ({"device": like.device} if "device" in kwargs else {})
        if function not in _DRAWS:
            return function(*args, **kwargs)
        meta = torch.empty(*args, **kwargs | {"device": "meta"})
        return _DRAWS[function](like.new_empty(meta.shape, dtype=meta.dtype))


def refuse_plain_noise() -> None:
    """For an op that has both a plain operand and a shared one."""
    if name := sampler_with_plain_noise():
        refuse_branch()  # Sharing all the parameters would not help there.
        raise UnsupportedError(
            f"{name} drew its noise from torch's generator, so it would not be secret. Share all "
            "of its parameters, and those of any distribution that it is made from."
        )


def refuse_branch() -> None:
    """Says what to do instead, if it is torch's code for a draw that branches on a secret."""
    if is_rejection_sampling():
        raise PrivacyError(
            "this draws until a test passes, which would reveal a secret. Use normal_() and "
            "clamp_(), or draw a plain tensor and share that."
        )
    if is_validating_distribution():
        raise PrivacyError(
            "checking this distribution's arguments would reveal a secret: pass validate_args=False"
        )
