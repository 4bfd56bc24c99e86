"""Fixed point: a real number x stands in the ring as round(x * 2^scale)."""

import math

import torch
from torch import Tensor

from hushtorch.errors import RangeError, warn_of_range

RANGE_BITS = 62
"""Legal ring values lie strictly within +-2^62. Truncation needs one spare bit, and the
difference of two legal values, which a comparison takes, still has the right sign."""

DEFAULT_PRECISION = 20
MAX_PRECISION = 40
NEAR_THE_LIMIT = 1 - 2**-7


def limit(scale: int) -> float:
    """The magnitude from which a number no longer fits at this scale."""
    return math.ldexp(1.0, RANGE_BITS - scale)


def magnitude(values: Tensor) -> float:
    """The largest absolute value: NaN if there is one, and 0 for an empty tensor."""
    if values.numel() == 0:
        return 0.0
    lowest, highest = torch.aminmax(values)
    return max(-lowest.item(), highest.item())


def require_in_range(largest: float, scale: int) -> None:
    if not math.isfinite(largest):
        raise RangeError(
            f"cannot encode {'NaN' if math.isnan(largest) else 'infinity'}: fixed point holds "
            f"finite values below the limit of {limit(scale):.3g}. "
            "Replace such values first, for example with torch.nan_to_num. Share an attention "
            "mask as booleans."
        )
    if largest >= limit(scale):
        remedy = ", or pass fewer precision_bits to fix_precision" if scale else ""
        raise RangeError(
            f"cannot encode a value of size {largest:.3g}: it is beyond the range, whose limit is "
            f"{limit(scale):.3g} with {scale} fractional bits. Scale the data down{remedy}."
        )


def encode(values: Tensor, scale: int) -> Tensor:
    """A new contiguous ring tensor. Refuses what does not fit."""
    if not values.is_floating_point():
        if values.dtype is torch.uint64:  # The cast below would wrap its upper half.
            require_in_range(magnitude(values.double()), scale)
        integers = values.long()
        require_in_range(magnitude(integers), scale)
        return (integers << scale).contiguous()
    reals = values.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
    require_in_range(largest := magnitude(reals), scale)
    if largest > limit(scale) * NEAR_THE_LIMIT:
        warn_near_the_limit(f"a value of size {largest:.4g}", scale)
    return reals.mul_(2.0**scale).round_().long()


def warn_near_the_limit(subject: str, scale: int) -> None:
    warn_of_range(
        f"{subject} is so near the limit of {limit(scale):.4g} that adding to it could overflow "
        "unnoticed. Scale the data down."
    )


def decode(ring: Tensor, scale: int, dtype: torch.dtype) -> Tensor:
    if scale == 0:
        return ring.to(dtype, copy=True)
    return ring.double().mul_(2.0**-scale).to(dtype)
