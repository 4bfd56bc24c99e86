"""What is kept of a share's opening, for all the products that the share takes part in.

Note [Cached openings]
A product opens e = x + a. Stored shares never change, so the holders can keep e and the dealer can
keep a. Another product with x then opens nothing of it. The mask still covers one value and is
seen once, as all that is later dealt from it is shared under fresh draws. So a backward pass reuses
what the forward pass opened, and a served model's weights are opened once.

An opening covers the memory from a view's first element to its last, so it also serves that view's
transposes and broadcasts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hushtorch.ring.field import Residues
from hushtorch.ring.words import Shape


@dataclass(eq=False)
class CachedOpening:
    length: int
    values: Tensor | None = None
    """The opened value x + a on a holder, or the mask a on the dealer. None until first use."""
    residues: Residues | None = None
    """The same in the field, if a checked product opened it. See Note [Checksums]."""


class OpenedOperand(NamedTuple):
    """An operand of a product, as a view from the start of its opening."""

    opening: CachedOpening
    shape: Shape
    strides: Shape | None

    @staticmethod
    def once(shape: Shape) -> "OpenedOperand":
        """With an opening of just its own elements, which nobody keeps."""
        return OpenedOperand(CachedOpening(math.prod(shape)), shape, None)

    def covered(self, share: Tensor) -> Tensor:
        """The elements of the operand's share that the opening covers."""
        return share if self.strides is None else share.as_strided([self.opening.length], [1])

    @property
    def values(self) -> Tensor:
        assert self.opening.values is not None
        if self.strides is None:
            return self.opening.values.view(self.shape)
        return self.opening.values.as_strided(self.shape, self.strides)

    @property
    def residues(self) -> Residues:
        if (flat := self.opening.residues) is None:
            raise ValueError("a checked product cannot reuse an unchecked one's opening")
        strides = self.strides and [step * flat.itemsize for step in self.strides]
        return np.ndarray(self.shape, flat.dtype, flat, 0, strides or None)


def unopened(operands: Sequence[OpenedOperand]) -> list[CachedOpening]:
    """Each once."""
    return [*dict.fromkeys(each.opening for each in operands if each.opening.values is None)]


def run_length(shape: Shape, strides: Shape) -> int:
    """The length of a view's opening, or 0 if that would open more than the view's own elements."""
    length = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    return length if 0 < length <= math.prod(shape) else 0
