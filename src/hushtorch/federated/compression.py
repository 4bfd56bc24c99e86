"""Compressing what clients send, with error feedback (Karimireddy et al., 2019).

A client keeps what compression left out of a report, and adds it to its next one. That converges
only if the error is smaller than the input, so both compressors round and neither draws at random.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hushtorch.federated.aggregation.accumulators import Parts, widened
from hushtorch.federated.local.cohort import Cohort
from hushtorch.ranges import require_between, require_count

Encoded: TypeAlias = tuple[Tensor, Tensor]
"""What is sent in place of rows of numbers. Both tensors have a row for each client."""
_BLOCK, _FLOATS = 1024, (torch.float32, torch.float64)
_RESIDUAL = "residual:"


class Compressor(ABC):
    error_feedback: bool

    @abstractmethod
    def _encode(self, rows: Tensor) -> Encoded: ...

    @abstractmethod
    def _decode(self, encoded: Sequence[Tensor], length: int) -> Tensor: ...

    @abstractmethod
    def _is_valid(self, encoded: Sequence[Tensor], length: int) -> bool:
        """Whether two tensors from a peer are one client's row, and can be decoded."""


@dataclass(frozen=True)
class TopK(Compressor):
    """Sends only the numbers of an update that are largest in size, each with a 32-bit index.

    Args:
        fraction: The fraction of the numbers that is sent. At least one is.
        error_feedback: Whether a client adds what it left out to its next update.

    Raises:
        UsageError: If the fraction is out of range.
    """

    fraction: float = 0.01
    error_feedback: bool = True

    def __post_init__(self) -> None:
        require_between("fraction", self.fraction, 1e-12, 1)

    def _count(self, length: int) -> int:
        return max(1, round(self.fraction * length))

    def _encode(self, rows: Tensor) -> Encoded:
        """NaN counts as the largest, so a report that has one is still rejected."""
        indices = rows.abs().topk(self._count(rows.shape[1]), sorted=False).indices.sort().values
        return rows.gather(1, indices), indices.int() if rows.shape[1] <= 2**31 else indices

    def _decode(self, encoded: Sequence[Tensor], length: int) -> Tensor:
        values, indices = encoded
        return values.new_zeros(len(values), length).scatter_(1, indices.long(), values)

    def _is_valid(self, encoded: Sequence[Tensor], length: int) -> bool:
        values, indices = encoded
        is_typed = values.dtype in _FLOATS and indices.dtype in (torch.int32, torch.int64)
        is_whole = values.shape == indices.shape == (1, self._count(length))
        return is_typed and is_whole and int(indices.min()) >= 0 and int(indices.max()) < length


@dataclass(frozen=True)
class Quantize(Compressor):
    """Rounds each number of an update to a few bits, with one scale for each 1,024 numbers.

    The levels are evenly spaced, from minus to plus the block's largest size, and include zero.
    With one bit, a number is its sign times the block's mean size.

    Args:
        bits: How many each number takes, from 1 to 16.
        error_feedback: Whether a client adds its rounding errors to its next update.

    Raises:
        UsageError: If the bits are out of range.
    """

    bits: int = 8
    error_feedback: bool = True

    def __post_init__(self) -> None:
        require_count("bits", self.bits)
        require_between("bits", self.bits, 1, 16)

    @property
    def _levels(self) -> int:
        """On each side of zero."""
        return (1 << self.bits - 1) - 1

    def _encode(self, rows: Tensor) -> Encoded:
        length = rows.shape[1]
        blocks = functional.pad(rows, (0, -length % _BLOCK)).view(len(rows), -1, _BLOCK)
        if self.bits == 1:
            counts = (length - torch.arange(0, length, _BLOCK, device=rows.device)).clamp(
                max=_BLOCK
            )
            scales, codes = blocks.abs().sum(2) / counts, blocks > 0
        else:
            scales = blocks.abs().amax(2)
            codes = (blocks / scales[..., None] * self._levels).nan_to_num(0).round() + self._levels
        numbers = codes.flatten(1)[:, :length].int().cpu().numpy()
        planes = [np.packbits(numbers >> bit & 1, axis=1) for bit in range(self.bits)]
        return scales, torch.from_numpy(np.concatenate(planes, 1))

    def _decode(self, encoded: Sequence[Tensor], length: int) -> Tensor:
        scales, packed = encoded
        numbers = np.zeros((len(packed), length), np.int32)
        for bit, plane in enumerate(np.split(packed.numpy(), self.bits, 1)):
            numbers |= np.unpackbits(plane, axis=1, count=length).astype(np.int32) << bit
        codes = torch.from_numpy(numbers).to(scales)
        units = 2 * codes - 1 if self.bits == 1 else (codes - self._levels) / self._levels
        return units * scales.repeat_interleave(_BLOCK, 1)[:, :length]

    def _is_valid(self, encoded: Sequence[Tensor], length: int) -> bool:
        scales, packed = encoded
        shapes = (1, -(-length // _BLOCK)), (1, self.bits * -(-length // 8))
        is_typed = scales.dtype in _FLOATS and packed.dtype == torch.uint8
        return is_typed and (scales.shape, packed.shape) == shapes


COMPRESSORS: dict[str, type[Compressor]] = {each.__name__: each for each in (TopK, Quantize)}


def compressed(
    compressor: Compressor, cohort: Cohort, parts: Parts, names: Iterable[str]
) -> dict[str, Encoded]:
    """Encodes those of the named parts that have a float for each weight, and keeps the errors."""
    encoded, length = {}, len(cohort.start)
    for name in names:
        if parts[name].is_floating_point() and parts[name].shape[1] == length:
            rows = widened(parts[name])
            if compressor.error_feedback:
                rows = rows + cohort.recall(_RESIDUAL + name)
            encoded[name] = compressor._encode(rows)
            if compressor.error_feedback:
                cohort.remember(_RESIDUAL + name, rows - compressor._decode(encoded[name], length))
    return encoded
