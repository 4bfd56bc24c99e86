"""The product of two shared tensors, for any bilinear form.

Source  Beaver (1991). The triple here is for a whole matrix product or convolution, and an
        operand's mask serves all its products: see Note [Cached openings].
Uses    a Beaver triple: uniform masks a and b, and shares of a*b.
Opens   e = x + a and f = y + b. Each mask is fresh, or else its operand is not opened again.
Rounds  1, or none if both operands are open already.
Bytes   8 for each element that is opened, from each holder to each other one.
        From the dealer, 8 for each element of the result.
Range   exact while the result stays within +-2^62. Its scale is the sum of the operands' scales.

    x*y = x*f + e*(y - f) + a*b = (x - e)*f + e*y + a*b

With a factor, `Truncate` follows at once, with its own round and bytes, and a*b is not dealt. The
holders draw shares of a uniform s, and open (x*y - a*b) + s. That is x*y + r for r = s - a*b, which
is just as uniform. The dealer knows r, and makes the truncation pair from it.
"""

import math
from collections.abc import Generator, Sequence
from typing import Any

from torch import Tensor

from hushtorch.protocols.dealing import Correlation, Dealer, Derived, Mask
from hushtorch.protocols.holder import Holder, Opening, Rounds
from hushtorch.protocols.openings import CachedOpening, OpenedOperand, unopened
from hushtorch.protocols.primitive import Primitive, product_bound
from hushtorch.protocols.registry import register
from hushtorch.protocols.truncate import Truncate
from hushtorch.ring.bilinear import Bilinear
from hushtorch.ring.words import Shape


class OperandMask(Mask, kw_only=True):
    """A triple's a or b, which the dealer keeps with the operand's opening."""

    opening: CachedOpening

    def deal(self, dealer: Dealer) -> None:
        self.opening.values = dealer.mask(self.shape)


def operand_masks(operands: Sequence[OpenedOperand]) -> list[OperandMask]:
    """What `open_operands` consumes."""
    return [OperandMask((opening.length,), opening=opening) for opening in unopened(operands)]


def operands_of(holder: Holder, inputs: Sequence[Tensor]) -> Sequence[OpenedOperand]:
    return holder.operands or [OpenedOperand.once(share.shape) for share in inputs]


def open_operands(
    holder: Holder, inputs: Sequence[Tensor], operands: Sequence[OpenedOperand]
) -> Generator[Opening, list[Tensor], list[CachedOpening]]:
    """Opens those that are not open yet, in one round, and returns their openings."""
    shares = {each.opening: each.covered(x) for each, x in zip(operands, inputs, strict=True)}
    if new := unopened(operands):
        opened = yield Opening([holder.masked(shares[opening]) for opening in new])
        for opening, values in zip(new, opened, strict=True):
            opening.values = values.view(-1)
    return new


class BeaverTriple(Derived):
    """The third part of a triple: shares of a*b, for the operands' masks a and b."""

    form: Bilinear
    operands: Sequence[OpenedOperand]

    def compute(self) -> Tensor:
        a, b = self.operands
        return self.form(a.values, b.values)


class ProductMask(Mask, kw_only=True):
    """The holders get shares of a uniform s, and the dealer keeps r = s - a*b. Nothing is sent."""

    form: Bilinear
    operands: Sequence[OpenedOperand]

    def deal(self, dealer: Dealer) -> None:
        a, b = self.operands[0].values, self.operands[1].values
        self.value = dealer.mask(self.shape)
        self.form.accumulate(self.value, *((-a, b) if a.numel() < b.numel() else (a, -b)))


@register
class Multiply(Primitive, frozen=True, tag="Multiply"):
    citation = "Beaver, Efficient Multiparty Protocols Using Circuit Randomization, CRYPTO 1991"
    caches_openings = True

    form: Bilinear
    factor: float | None = None
    """If set, the product is then truncated by it. From 0 up to, but not including, 1."""

    def correlations(
        self, shapes: Sequence[Shape], operands: Sequence[OpenedOperand] = ()
    ) -> list[Correlation[Any]]:
        operands, shape = operands or [*map(OpenedOperand.once, shapes)], self.form.shape(*shapes)
        masks = operand_masks(operands)
        if self.factor is None:
            return [*masks, BeaverTriple(shape, self.form, operands)]
        r = ProductMask(shape, form=self.form, operands=operands)
        return [*masks, r, Truncate(self.factor).pair_for(r)]

    def online(self, holder: Holder, inputs: Sequence[Tensor]) -> Rounds:
        operands = operands_of(holder, inputs)
        yield from open_operands(holder, inputs, operands)
        product = self.local_product(holder, inputs, operands)
        if self.factor is None:
            return [product]
        (opened,) = yield Opening([product])
        return [Truncate(self.factor).finish(holder, opened)]

    def local_product(
        self, holder: Holder, inputs: Sequence[Tensor], operands: Sequence[OpenedOperand]
    ) -> Tensor:
        """A share of x*y, or with a factor, of x*y + r."""
        x, y = inputs
        e, f = operands[0].values, operands[1].values
        if holder.is_first:
            x, y = (x - e, y) if x.numel() < y.numel() else (x, y - f)
        if self.factor is None:
            product = self.form(x, f)
            self.form.accumulate(product, e, y)
            return holder.add_to(BeaverTriple, product)  # Last, so the dealer works meanwhile.
        masked = holder.take(ProductMask)
        self.form.accumulate(masked, x, f)
        self.form.accumulate(masked, e, y)
        return masked

    def clear(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        product = [self.form(*inputs)]
        return product if self.factor is None else Truncate(self.factor).clear(product)

    def unwrapped(self, inputs: Sequence[Tensor]) -> Tensor:
        x, y = inputs
        return self.form(x.double(), y.double())

    def bound(self, bounds: Sequence[float], shapes: Sequence[Shape]) -> float:
        exact = product_bound(*bounds, self.form.terms(*shapes))
        return exact if self.factor is None else Truncate(self.factor).bound([exact], ())

    def words_opened(self, shapes: Sequence[Shape]) -> list[int]:
        truncating = [] if self.factor is None else [math.prod(self.form.shape(*shapes))]
        return [sum(map(math.prod, shapes)), *truncating]
