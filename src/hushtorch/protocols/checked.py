"""Products and linear maps that set the alarm if they overflow. See Note [Checksums].

Source  Freivalds (1977) checks a matrix product by random projections. We do so in a prime field,
        on shares, and for convolutions too.
Uses    what the op itself uses. For each value that is opened, its mask's sign in the field.
        For a product, a Beaver triple for one short inner product. For a map, the masks' residues.
Opens   what the op itself opens, and its result under a fresh mask if it is not truncated.
        For a product, the probe's two vectors under fresh masks. For a map, its masked operands.
Rounds  2 for a product, or 1 if both operands are open already. 1 for a map.
Bytes   for a truncated product, 4 more from the dealer for each element that is opened, and the
        short vectors. For a map, 8 for each element of the operands and the result from each holder
        to each other one, and 8 from the dealer.
Range   any operands within +-2^62.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from torch import Tensor

from hushtorch.protocols import checksum
from hushtorch.protocols.alarm import Alarm
from hushtorch.protocols.dealing import Correlation, Mask
from hushtorch.protocols.holder import Holder, Opening, Rounds
from hushtorch.protocols.linear import Combine, Place, PublicProduct, Put, Sum
from hushtorch.protocols.multiply import Multiply, ProductMask, open_operands, operands_of
from hushtorch.protocols.openings import OpenedOperand
from hushtorch.protocols.primitive import Planned, Primitive
from hushtorch.protocols.registry import register
from hushtorch.protocols.truncate import Truncate
from hushtorch.ring import field, probes
from hushtorch.ring.words import Shape

_FREIVALDS = "Freivalds, Probabilistic Machines Can Use Less Running Time, IFIP Congress 1977"


def _bound(unchecked: float, factor: float | None) -> float:
    return min(unchecked, checksum.LARGEST_LIFTED) if factor is None else unchecked


@register
class CheckedMultiply(Multiply, frozen=True, tag="CheckedMultiply"):
    citation = _FREIVALDS

    @property
    def is_checked(self) -> bool:
        return True

    def planned(self, shapes: Sequence[Shape]) -> Sequence[Planned]:
        return [Planned(Multiply(self.form, self.factor))]

    def correlations(
        self, shapes: Sequence[Shape], operands: Sequence[OpenedOperand] = ()
    ) -> list[Correlation[Any]]:
        operands, probe = operands or [*map(OpenedOperand.once, shapes)], self._probe(shapes)
        *needed, last = super().correlations(shapes, operands)
        if self.factor is None:
            r = Mask(self.form.shape(*shapes))
            return [*needed, last, r, *checksum.probe_correlations(probe, operands, r)]
        assert isinstance(needed[-1], ProductMask)
        # The truncation pair is last, as dealing it overwrites the mask.
        return [*needed, *checksum.probe_correlations(probe, operands, needed[-1]), last]

    def online(self, holder: Holder, inputs: Sequence[Tensor]) -> Rounds:
        operands = operands_of(holder, inputs)
        new = yield from open_operands(holder, inputs, operands)
        probe = self._probe([each.shape for each in operands])
        product = self.local_product(holder, inputs, operands)
        masked = holder.masked(product) if self.factor is None else product
        check = checksum.ProductCheck(holder, probe, operands, new)
        opened, vectors = yield Opening([masked, check.masked], in_field=1)
        check.finish(vectors, opened)
        return [product if self.factor is None else Truncate(self.factor).finish(holder, opened)]

    def bound(self, bounds: Sequence[float], shapes: Sequence[Shape]) -> float:
        return _bound(super().bound(bounds, shapes), self.factor)

    def words_opened(self, shapes: Sequence[Shape]) -> list[int]:
        result = math.prod(self.form.shape(*shapes))
        return [sum(map(math.prod, shapes)), result + self._probe(shapes).length]

    def _probe(self, shapes: Sequence[Shape]) -> probes.Probe:
        return probes.probe_of(self.form, *shapes)


@register
class CheckedMap(Primitive, frozen=True, tag="CheckedMap"):
    citation = _FREIVALDS

    map: Combine | Sum | Place | Put | PublicProduct
    shape: Shape
    """Of the result. The dealer does not see the public operands, on which it can depend."""
    factor: Annotated[float, msgspec.Meta(ge=0, lt=1)] | None = None
    """If set, the result is then truncated by it, from the same opening."""

    @property
    def is_checked(self) -> bool:
        return True

    @property
    def public_operands(self) -> int:
        return self.map.public_operands

    def planned(self, shapes: Sequence[Shape]) -> Sequence[Planned]:
        truncating = [] if self.factor is None else [Planned(Truncate(self.factor), self.shape)]
        return [Planned(self.map), *truncating]

    def correlations(
        self, shapes: Sequence[Shape], operands: Sequence[OpenedOperand] = ()
    ) -> list[Correlation[Any]]:
        masks = [*map(Mask, [*shapes, self.shape])]
        pair = [] if self.factor is None else [Truncate(self.factor).pair_for(masks[-1])]
        return [*masks, checksum.LiftedMasks.of(masks), *pair]

    def online(self, holder: Holder, inputs: Sequence[Tensor]) -> Rounds:
        count = len(inputs) - self.public_operands
        result = self.map.apply(inputs, holder.is_first).contiguous().view(self.shape)
        opened = yield Opening([*map(holder.masked, [*inputs[:count], result])])
        *operands, claimed = checksum.lift(holder, opened)
        difference = self.map.residual(operands, inputs[count:], claimed, holder.is_first)
        holder.alarms.append(Alarm(field.centred(difference)))
        return [result if self.factor is None else Truncate(self.factor).finish(holder, opened[-1])]

    def clear(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        result = [each.view(self.shape) for each in self.map.clear(inputs)]
        return result if self.factor is None else Truncate(self.factor).clear(result)

    def unwrapped(self, inputs: Sequence[Tensor]) -> Tensor | None:
        return self.map.unwrapped(inputs)

    def bound(self, bounds: Sequence[float], shapes: Sequence[Shape]) -> float:
        exact = self.map.bound(bounds, shapes)
        rounded = exact if self.factor is None else Truncate(self.factor).bound([exact], ())
        return _bound(rounded, self.factor)

    def words_opened(self, shapes: Sequence[Shape]) -> list[int]:
        return [sum(map(math.prod, [*shapes, self.shape]))]
