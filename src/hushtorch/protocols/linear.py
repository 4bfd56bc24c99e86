"""Linear maps of shares, which each holder applies to its own.

Source  additive sharing is linear: see Cramer, Damgard and Nielsen (2015).
Opens   nothing.
Rounds  none.
Bytes   none.
Range   exact while every result stays within +-2^62.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hushtorch.protocols.holder import Holder, Rounds
from hushtorch.protocols.primitive import Primitive, product_bound
from hushtorch.protocols.registry import register
from hushtorch.ring import field, probes, words
from hushtorch.ring.bilinear import Bilinear, Matmul
from hushtorch.ring.field import Residues
from hushtorch.ring.words import Shape


class LinearMap(Primitive, frozen=True):
    citation = "Cramer, Damgard and Nielsen, Secure Multiparty Computation and Secret Sharing, 2015"
    needs_dealer = False

    def apply(self, inputs: Sequence[Tensor], is_first: bool = True) -> Tensor:
        """The map, on whole values or on one holder's shares. Only the first adds a constant."""
        raise NotImplementedError

    def online(self, holder: Holder, inputs: Sequence[Tensor]) -> Rounds:
        yield from ()
        return [self.apply(inputs, holder.is_first).contiguous()]

    def clear(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [self.apply(inputs).contiguous()]

    def residual(
        self,
        operands: Sequence[Residues],
        public: Sequence[Tensor],
        result: Residues,
        is_first: bool,
    ) -> int:
        """From shares in the field, a share of a checksum that is zero if the result is right."""
        inputs = [torch.from_numpy(each).long() for each in operands] + [p.cpu() for p in public]
        expected = self.apply(inputs, is_first).numpy().reshape(result.shape)
        return probes.checksum(field.reduce(expected)) - probes.checksum(result)


@register
class Combine(LinearMap, frozen=True, tag="Combine"):
    """A constant plus a whole multiple of each input, broadcast to `shape`."""

    shape: Shape
    multiples: tuple[int, ...]
    constant: int = 0

    def apply(self, inputs: Sequence[Tensor], is_first: bool = True) -> Tensor:
        if inputs and not words.is_cpu_int64(inputs[0]):
            out = inputs[0].new_empty(self.shape)
        else:
            out = torch.from_numpy(words.allocate(self.shape))
        return self._combine(out, inputs, self.constant if is_first else 0)

    def bound(self, bounds: Sequence[float], shapes: Sequence[Shape]) -> float:
        return abs(self.constant) + sum(map(product_bound, map(abs, self.multiples), bounds))

    def unwrapped(self, inputs: Sequence[Tensor]) -> Tensor:
        like = inputs[0] if inputs else torch.empty(())  # It may be a pointer.
        return self._combine(like.new_empty(self.shape, dtype=torch.float64), inputs, self.constant)

    def residual(
        self,
        operands: Sequence[Residues],
        public: Sequence[Tensor],
        result: Residues,
        is_first: bool,
    ) -> int:
        expected = np.full(self.shape, field.centred(self.constant * is_first))
        for multiple, each in zip(self.multiples, operands, strict=True):
            expected += field.reduce(each * np.int64(field.centred(multiple)))
        return probes.checksum(field.reduce(expected)) - probes.checksum(result)

    def _combine(self, out: Tensor, inputs: Sequence[Tensor], constant: int) -> Tensor:
        terms = list(zip(self.multiples, inputs, strict=True))
        if terms and terms[0][0] == 1 and not constant:
            first = terms.pop(0)[1]
            if terms and words.is_cpu_int64(out):  # One pass over the memory, in place of two.
                multiple, second = terms.pop(0)
                torch.add(first.expand(self.shape), second, alpha=multiple, out=out)
            else:
                out.copy_(first)
        else:
            out.fill_(constant)
        for multiple, values in terms:
            out.add_(values, alpha=multiple)
        return out


@register
class PublicValues(LinearMap, frozen=True, tag="PublicValues"):
    """Shares of a public tensor."""

    @property
    def public_operands(self) -> int:
        return 1

    def apply(self, inputs: Sequence[Tensor], is_first: bool = True) -> Tensor:
        (values,) = inputs
        return values.clone() if is_first else torch.zeros_like(values)

    def bound(self, bounds: Sequence[float], shapes: Sequence[Shape]) -> float:
        return bounds[0]


@register
class Sum(LinearMap, frozen=True, tag="Sum"):
    """The sum over one or more dimensions. Each is kept, with length 1."""

    dims: tuple[int, ...]

    def apply(self, inputs: Sequence[Tensor], is_first: bool = True) -> Tensor:
        return inputs[0].sum(self.dims, keepdim=True)

    def bound(self, bounds: Sequence[float], shapes: Sequence[Shape]) -> float:
        return product_bound(bounds[0], *(shapes[0][dim] for dim in self.dims))

    def unwrapped(self, inputs: Sequence[Tensor]) -> Tensor:
        return self.apply([inputs[0].double()])


@register
class Concatenate(LinearMap, frozen=True, tag="Concatenate"):
    dim: int

    def apply(self, inputs: Sequence[Tensor], is_first: bool = True) -> Tensor:
        return torch.cat(list(inputs), self.dim)

    def bound(self, bounds: Sequence[float], shapes: Sequence[Shape]) -> float:
        return max(bounds)


@register
class Place(LinearMap, frozen=True, tag="Place"):
    """The first input, with the second written over a strided view of it, or added to that view.

    A view that is added to may overlap itself, as pooling windows do.
    """

    strides: tuple[int, ...]
    offset: int
    adds: bool

    def apply(self, inputs: Sequence[Tensor], is_first: bool = True) -> Tensor:
        base, source = inputs
        out = base.clone(memory_format=torch.contiguous_format)
        if self.adds and _may_overlap(source.shape, self.strides):
            positions = torch.arange(out.numel(), device=out.device).as_strided(
                source.shape, self.strides, self.offset
            )
            out.view(-1).index_add_(0, positions.flatten(), source.flatten())
        else:
            view = out.as_strided(source.shape, self.strides, self.offset)
            (view.add_ if self.adds else view.copy_)(source)
        return out

    def bound(self, bounds: Sequence[float], shapes: Sequence[Shape]) -> float:
        repeats = math.prod(shapes[1]) if _may_overlap(shapes[1], self.strides) else 1
        return bounds[0] + product_bound(bounds[1], repeats) if self.adds else max(bounds)

    def unwrapped(self, inputs: Sequence[Tensor]) -> Tensor | None:
        return self.apply([each.double() for each in inputs]) if self.adds else None


def _may_overlap(shape: Shape, strides: Shape) -> bool:
    """False only if no two elements of such a view are at the same place in memory."""
    reach = 0
    for step, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and step <= reach:
            return True
        reach += (size - 1) * step
    return False


@register
class Take(LinearMap, frozen=True, tag="Take"):
    """The elements at public flat positions."""

    @property
    def public_operands(self) -> int:
        return 1

    def apply(self, inputs: Sequence[Tensor], is_first: bool = True) -> Tensor:
        values, positions = inputs
        return values.take(positions)

    def bound(self, bounds: Sequence[float], shapes: Sequence[Shape]) -> float:
        return bounds[0]


@register
class Put(LinearMap, frozen=True, tag="Put"):
    """The first input, with the second written or added at public flat positions."""

    adds: bool

    @property
    def public_operands(self) -> int:
        return 1

    def apply(self, inputs: Sequence[Tensor], is_first: bool = True) -> Tensor:
        base, source, positions = inputs
        out = base.clone(memory_format=torch.contiguous_format)
        if self.adds:
            out.view(-1).index_add_(0, positions.flatten(), source.flatten())
            return out
        # Where a position repeats, every holder must keep the same element: the last.
        order = torch.arange(positions.numel(), device=out.device)
        last = positions.new_full((out.numel(),), -1)
        last.scatter_reduce_(0, positions.flatten(), order, "amax")
        return out.put_(positions, source.take(last[positions]))

    def bound(self, bounds: Sequence[float], shapes: Sequence[Shape]) -> float:
        base, source, _positions = bounds
        return base + product_bound(source, *shapes[1]) if self.adds else max(base, source)

    def unwrapped(self, inputs: Sequence[Tensor]) -> Tensor | None:
        base, source, positions = inputs
        return self.apply([base.double(), source.double(), positions]) if self.adds else None


@register
class PublicProduct(LinearMap, frozen=True, tag="PublicProduct"):
    """The product of a shared operand and a public one."""

    form: Bilinear
    public_on_left: bool

    @property
    def public_operands(self) -> int:
        return 1

    def apply(self, inputs: Sequence[Tensor], is_first: bool = True) -> Tensor:
        shared, public = inputs
        return self.form(public, shared) if self.public_on_left else self.form(shared, public)

    def bound(self, bounds: Sequence[float], shapes: Sequence[Shape]) -> float:
        left, right = reversed(shapes) if self.public_on_left else shapes
        return product_bound(*bounds, self.form.terms(left, right))

    def unwrapped(self, inputs: Sequence[Tensor]) -> Tensor:
        return self.apply([each.double() for each in inputs])

    def residual(
        self,
        operands: Sequence[Residues],
        public: Sequence[Tensor],
        result: Residues,
        is_first: bool,
    ) -> int:
        (shared,), (factor,), order = operands, public, -1 if self.public_on_left else 1
        whole = probes.probe_of(self.form, *[shared.shape, tuple(factor.shape)][::order])
        summed = words.derived(factor, self, lambda: self._residues(factor))
        left, right = [shared, summed][::order]
        vectors = probes.probe_of(self.form, left.shape, right.shape).operands(left, right)
        return field.dot(*vectors) - whole.result(result)

    def _residues(self, factor: Tensor) -> Residues:
        """A matrix comes summed as a probe would sum it, so what is kept of it is small."""
        is_transposed = factor.ndim > 1 and factor.mT.is_contiguous()
        residues = field.reduce(factor.mT).mT if is_transposed else field.reduce(factor)
        is_matrix = isinstance(self.form, Matmul)
        return probes.summed_matrix(residues, self.public_on_left) if is_matrix else residues
