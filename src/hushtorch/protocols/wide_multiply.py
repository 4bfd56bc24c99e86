"""An elementwise or dot product that is right whenever its truncated result fits the ring.

Source  Beaver (1991), in a ring of 128 bits. The operands get there from the openings that a
        product makes anyway: see Note [Checksums].
Uses    the operands' masks a and b in the wide ring, their signs, each sign times the other mask,
        and a*b + u in the wide ring, for a uniform u of as many bits as are dropped.
Opens   e = x + a and f = y + b, as `Multiply` does. Then the dropped bits of each holder's share.
        Those are uniform, and their sum is hidden by u. For a check, see `checked.py`.
Rounds  2, or 1 if both operands are open already.
Bytes   8 for each element that is opened and 8 for each of the result, from each holder to each
        other one. From the dealer 24 for each element of an operand, and 32 for each of the result.
        A check adds 16 from each holder to each other one, and 20 from the dealer.
Range   any operands within +-2^62. The result is rounded as `Truncate` rounds.

With x = P + A and y = Q + B, where P and Q are public, x*y = P*Q + P*B + Q*A + A*B. A share of that
can simply be shifted, as what it wraps around by is still a multiple of 2^64 afterwards.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from hushtorch.protocols import checksum
from hushtorch.protocols.dealing import Correlation, Dealer, Derived, Mask
from hushtorch.protocols.holder import Holder, Opening, Rounds
from hushtorch.protocols.linear import PublicProduct
from hushtorch.protocols.multiply import Multiply, open_operands, operand_masks, operands_of
from hushtorch.protocols.openings import OpenedOperand
from hushtorch.protocols.primitive import Planned, Primitive, product_bound
from hushtorch.protocols.registry import register
from hushtorch.protocols.truncate import Truncate
from hushtorch.ring import field, probes, wide
from hushtorch.ring.bilinear import Elementwise, Matmul
from hushtorch.ring.encoding import RANGE_BITS
from hushtorch.ring.words import Shape, broadcast_shape

MOST_BITS = 56
"""That it can drop. The dropped bits of 128 holders still add up within a word."""
_OFFSET = 1 << RANGE_BITS


class _Wide(Derived):
    def deal(self, dealer: Dealer) -> None:
        dealer.share(self.compute(), wide.subtract_)


class WideMask(_Wide):
    """Minus an operand's mask."""

    operand: OpenedOperand

    def compute(self) -> Tensor:
        a = self.operand.values
        return wide.of(-a, -(a > 0).long())


class SignTimes(Derived):
    """Minus the sign bit of one operand's mask, times minus the other's mask if there is one."""

    operand: OpenedOperand
    other: OpenedOperand | None = None

    def compute(self) -> Tensor:
        sign = self.operand.values >> 63
        return (sign if self.other is None else sign * -self.other.values).contiguous()


class WideTriple(_Wide):
    operands: Sequence[OpenedOperand]
    u: Mask
    bits: int

    def compute(self) -> Tensor:
        u = self.u.value.bitwise_and_((1 << self.bits) - 1).view(-1)
        total = u.new_zeros(self.shape)
        total.view(-1, 2)[: len(u), 0] = u  # Products that are added up have one between them.
        return wide.multiply_add_(total, *(wide.of(each.values) for each in self.operands))


@register
class WideMultiply(Primitive, frozen=True, tag="WideMultiply"):
    citation = Multiply.citation
    caches_openings = True

    bits: Annotated[int, msgspec.Meta(ge=1, le=MOST_BITS)]
    """How many to drop."""
    checks: bool
    """Whether it sets the alarm if the result does not fit."""
    public: Shape | None = None
    """The shape of the second operand, if that is public. It counts as the first holder's share."""
    public_on_left: bool = False
    """Only for approved plans, which tell x * w from w * x."""
    sums: bool = False
    """Whether the products are added up before the bits are dropped. The operands are vectors."""

    @property
    def is_checked(self) -> bool:
        return self.checks

    @property
    def public_operands(self) -> int:
        return self.public is not None

    def planned(self, shapes: Sequence[Shape]) -> Sequence[Planned]:
        if self.sums:
            return [Planned(self)]
        if self.public is None:
            return [Planned(Multiply(Elementwise(), 2.0**-self.bits))]
        product, shape = PublicProduct(Elementwise(), self.public_on_left), self._shape(shapes)
        return [Planned(product), Planned(Truncate(2.0**-self.bits), shape)]

    def correlations(
        self, shapes: Sequence[Shape], operands: Sequence[OpenedOperand] = ()
    ) -> list[Correlation[Any]]:
        x, y = operands = self._with_public(operands or [*map(OpenedOperand.once, shapes)])
        shape, u = broadcast_shape(x.shape, y.shape), Mask(self._shape(shapes))
        needed: list[Correlation[Any]] = [*operand_masks(operands), u]
        needed += [WideTriple((*shape, 2), operands, u, self.bits)]
        for own, other in (x, y), (y, x):
            needed += [WideMask((*own.shape, 2), own), SignTimes(own.shape, own)]
            needed += [SignTimes(shape, own, other)]
        if self.checks:
            r, probe = Mask(u.shape), self._probe(x.shape, y.shape)
            needed += [r, *checksum.probe_correlations(probe, operands, r, 1 << self.bits, u)]
        return needed

    def online(self, holder: Holder, inputs: Sequence[Tensor]) -> Rounds:
        x, y = inputs
        if self.public is not None:
            if y.shape != self.public:
                raise ValueError("the public operand does not have the shape that was dealt for")
            y = y if holder.is_first else torch.zeros_like(y)
        operands = self._with_public(operands_of(holder, inputs[: 2 - self.public_operands]))
        new = yield from open_operands(holder, [x, y], operands)
        product = self._product(holder, [each.values for each in operands])
        product = wide.total(product) if self.sums else product
        result = wide.shift_down(product, self.bits)
        dropped = product[..., 0] & (1 << self.bits) - 1
        if self.checks:
            probe = self._probe(x.shape, y.shape)
            masked = holder.masked(result)
            check = checksum.ProductCheck(holder, probe, operands, new)
            dropped, opened, vectors = yield Opening([dropped, masked, check.masked], in_field=1)
            check.finish(vectors, opened, 1 << self.bits, probe.result(field.reduce(dropped)))
        else:
            (dropped,) = yield Opening([dropped])
        return [result.add_(dropped >> self.bits) if holder.is_first else result]

    def _product(self, holder: Holder, opened: Sequence[Tensor]) -> Tensor:
        """A wide share of x*y + u."""
        holder.take(Mask)  # The dealer keeps u, and the holders need no shares of it.
        total = holder.take(WideTriple)
        public = [wide.of(each, (each >> 63) + (each < -_OFFSET)) for each in opened]
        for own, other in zip(opened, reversed(public), strict=True):
            has_wrapped = own + _OFFSET < 0
            secret = holder.take(WideMask)
            secret[..., 1].addcmul_(holder.take(SignTimes), has_wrapped)
            total[..., 1].addcmul_(holder.take(SignTimes), has_wrapped)
            wide.multiply_add_(total, secret, other)
        return wide.multiply_add_(total, *public) if holder.is_first else total

    def clear(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        x, y = inputs
        exact = x.new_zeros((*broadcast_shape(x.shape, y.shape), 2))
        exact[(0, 0) if self.sums else (..., 0)] = 1 << self.bits - 1
        wide.multiply_add_(exact, wide.of(x), wide.of(y))
        return [wide.shift_down(wide.total(exact) if self.sums else exact, self.bits)]

    def unwrapped(self, inputs: Sequence[Tensor]) -> Tensor:
        products = inputs[0].double() * inputs[1].double() * 2.0**-self.bits
        return products.sum() if self.sums else products

    def bound(self, bounds: Sequence[float], shapes: Sequence[Shape]) -> float:
        rounded = product_bound(*bounds, 2.0**-self.bits, *shapes[0] * self.sums) + 1
        return min(rounded, checksum.LARGEST_LIFTED) if self.checks else rounded

    def words_opened(self, shapes: Sequence[Shape]) -> list[int]:
        x, y = shapes if self.public is None else (*shapes, self.public)
        result, probe = math.prod(self._shape(shapes)), self._probe(x, y)
        return [math.prod(x) + math.prod(y), result + self.checks * (result + probe.length)]

    def _shape(self, shapes: Sequence[Shape]) -> Shape:
        return () if self.sums else broadcast_shape(*shapes, self.public or ())

    def _probe(self, left: Shape, right: Shape) -> probes.Probe:
        if self.sums:
            return probes.probe_of(Matmul(), (1, *left), (*right, 1))
        return probes.probe_of(Elementwise(), left, right)

    def _with_public(self, operands: Sequence[OpenedOperand]) -> Sequence[OpenedOperand]:
        return operands if self.public is None else [*operands, OpenedOperand.once(self.public)]
