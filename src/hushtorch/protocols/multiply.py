"""The product of two shared tensors, for any bilinear form (Beaver, 1991).

Opens   e = x - a and f = y - b, under fresh uniform masks a and b.
Rounds  1.
Bytes   8 for each element of x and y, from each holder to each other one.
        From the dealer, 8 for each element of the result.
Range   exact while the result stays within +-2^62. Its scale is the sum of the operands' scales.

    x*y = e*(f + b) + a*f + a*b

Selection, `where(bit, x, y)`, is y + bit*(x - y): a product with a shared 0 or 1.
"""

import math
from collections.abc import Sequence

from torch import Tensor

from hushtorch.protocols.operation import Cost, Primitive
from hushtorch.protocols.party import Dealer, Holder, Opening, Rounds
from hushtorch.ring.bilinear import Bilinear
from hushtorch.ring.words import Shape


class Multiply(Primitive, frozen=True):
    form: Bilinear

    def hold(self, holder: Holder, inputs: Sequence[Tensor]) -> Rounds:
        x, y = inputs
        a, b = holder.mask(x.shape), holder.mask(y.shape)
        e, f = yield Opening([x - a, y - b])
        if holder.leads:
            b += f
        product = holder.dealt(self.form.shape(x.shape, y.shape))
        self.form.accumulate(product, e, b)
        self.form.accumulate(product, a, f)
        return [product]

    def deal(self, dealer: Dealer, shapes: Sequence[Shape]) -> None:
        a, b = dealer.mask(shapes[0]), dealer.mask(shapes[1])
        dealer.deal(self.form(a, b))

    def clear(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [self.form(*inputs)]

    def cost(self, shapes: Sequence[Shape]) -> Cost:
        return Cost(1, 8 * sum(map(math.prod, shapes)), 8 * math.prod(self.form.shape(*shapes)))

    def unwrapped(self, inputs: Sequence[Tensor]) -> Tensor:
        x, y = inputs
        return self.form(x.double(), y.double())
