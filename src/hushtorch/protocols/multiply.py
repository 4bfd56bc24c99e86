"""The product of two shared tensors, for any bilinear form (Beaver, 1991).

Opens   e = x + a and f = y + b, under uniform masks a and b. Each is fresh, or else its operand is
        not opened again: see Note [Veils].
Rounds  1, or none if both are open already.
Bytes   8 for each element that is opened, from each holder to each other one.
        From the dealer, 8 for each element of the result.
Range   exact while the result stays within +-2^62. Its scale is the sum of the operands' scales.

    x*y = x*f + e*(y - f) + a*b = (x - e)*f + e*y + a*b

Selection, `where(bit, x, y)`, is y + bit*(x - y): a product with a shared 0 or 1.
"""

import math
from collections.abc import Sequence

from torch import Tensor

from hushtorch.protocols.operation import Cost, Primitive
from hushtorch.protocols.party import Dealer, Holder, Opening, Rounds
from hushtorch.protocols.veils import Veiled
from hushtorch.ring.bilinear import Bilinear
from hushtorch.ring.words import Shape


class Multiply(Primitive, frozen=True):
    form: Bilinear

    def hold(self, holder: Holder, inputs: Sequence[Tensor]) -> Rounds:
        x, y = inputs
        operands = holder.veils or [Veiled.once(share.shape) for share in inputs]
        closed = {
            operand.veil: operand.covered(share)
            for operand, share in zip(operands, inputs, strict=True)
            if operand.veil.values is None
        }
        if closed:
            opened = yield Opening([holder.mask(s.shape).add_(s) for s in closed.values()])
            for veil, values in zip(closed, opened, strict=True):
                veil.values = values.view(-1)
        e, f = (operand.values for operand in operands)
        if holder.leads:
            x, y = (x - e, y) if x.numel() < y.numel() else (x, y - f)
        product = self.form(x, f)
        self.form.accumulate(product, e, y)
        return [holder.add_dealt(product)]  # Last, so that the dealer works meanwhile.

    def deal(self, dealer: Dealer, shapes: Sequence[Shape]) -> None:
        operands = dealer.veils or [*map(Veiled.once, shapes)]
        for operand in operands:
            if operand.veil.values is None:
                operand.veil.values = dealer.mask((operand.veil.length,))
        a, b = (operand.values for operand in operands)
        dealer.deal(self.form(a, b))

    def clear(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [self.form(*inputs)]

    def cost(self, shapes: Sequence[Shape], opened: int | None = None) -> Cost:
        opened = sum(map(math.prod, shapes)) if opened is None else opened
        return Cost(int(opened > 0), 8 * opened, 8 * math.prod(self.form.shape(*shapes)))

    def unwrapped(self, inputs: Sequence[Tensor]) -> Tensor:
        x, y = inputs
        return self.form(x.double(), y.double())
