"""A wide layer's weights as the server's plus each client's steps, which are not added up yet.

Note [Deferred steps]
After plain SGD on the inputs X, whose outputs had the gradients G, a client's weights are
W - lr G^T X. So a new batch x gives x W^T - lr (x X^T) G, which is the dual form of the layer.
The first term is one product for all the clients. The second is small while a client has seen few
samples. No client's weights are read or written until the training ends.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hushtorch.federated.local.batches import Numbers
from hushtorch.federated.local.memory_pool import MemoryPool


class DeferredWeight(NamedTuple):
    parameter: int
    start: Tensor
    """[outputs, inputs]: the server's weights."""
    inputs: Tensor
    """[clients, rows, inputs]. A row that no step has filled is zero."""
    outputs: Tensor
    """[clients, rows, outputs]: the gradients, times minus the learning rate."""
    filled: Numbers
    """[clients]: where each one's filled rows end."""

    @classmethod
    def if_cheaper(
        cls, parameter: int, start: Tensor, sizes: Numbers, pool: MemoryPool
    ) -> "DeferredWeight | None":
        """For batches of these sizes, as [steps, clients]. None if plain steps would cost less."""
        (outputs, inputs), (steps, clients) = start.shape, sizes.shape
        rows = int(sizes.max(1).sum())
        is_thin = 2 * rows * (inputs + outputs) <= inputs * outputs
        is_even = 2 * rows * clients <= 3 * sizes.sum()  # Empty rows cost as much as filled ones.
        # In half precision, the loop's rounding after each step is too coarse to leave out.
        if not (is_thin and is_even and steps > 1 and start.itemsize >= 4):
            return None
        x, g = (pool.empty((clients, rows, width), start) for width in (inputs, outputs))
        if rows * clients > sizes.sum():  # Otherwise every row is filled before it is read.
            x.zero_()
            g.zero_()
        return cls(parameter, start, x, g, np.zeros(clients, np.int64))

    def of(self, clients: slice) -> "DeferredWeight":
        """A view of these clients' rows."""
        inputs, outputs, filled = self.inputs[clients], self.outputs[clients], self.filled[clients]
        return DeferredWeight(self.parameter, self.start, inputs, outputs, filled)

    def linear(self, x: Tensor) -> Tensor:
        """The layer's output without its bias, for x of [clients, samples, inputs]."""
        output = x @ self.start.T
        if end := int(self.filled.max()):
            output.baddbmm_(torch.bmm(x, self.inputs[:, :end].mT), self.outputs[:, :end])
        return output

    def add(self, outputs: Tensor, inputs: Tensor, times: float) -> None:
        """Adds a multiple of a gradient, which is given as its factors."""
        start = int(self.filled.max())
        self.filled[:] = end = start + inputs.shape[1]
        self.inputs[:, start:end] = inputs
        torch.mul(outputs, times, out=self.outputs[:, start:end])

    def write_change(self, out: Tensor) -> Tensor:
        """Fills `out` with each client's weights minus `start`."""
        return out.baddbmm_(self.outputs.mT, self.inputs, beta=0)
