"""`x.child.child`, by which PySyft programs read a fixed-point tensor's integers.

PySyft scaled a value by `base ** precision_fractional`, 1000 by default, and rounded toward zero.
We scale by a power of two, so those integers are worked out from the values.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from hushtorch.errors import UsageError
from hushtorch.tensors.fixed import FixedTensor
from hushtorch.tensors.values.layout import Layout


class Digits(NamedTuple):
    base: int
    places: int


_asked_for: set[Digits] = set()
"""By this program so far. Ops carry only bits along, from which the digits cannot be told."""


def note_digits(digits: int | None, bits: int | None, base: int) -> Digits:
    """Records what a call of `fix_precision` or `encrypt` would have meant in PySyft."""
    asked = Digits(2, bits) if bits else Digits(base, 3 if digits is None else digits)
    _asked_for.add(asked)
    return asked


class FixedChild(FixedTensor):
    """`x.child`: the same values, outside the autograd graph."""

    _digits: Digits | None

    @staticmethod
    def _of(tensor: FixedTensor) -> "FixedChild":
        storage = tensor._live_storage
        child = FixedChild._over(storage, Layout.of(tensor), tensor.dtype)
        child._digits = storage.digits and Digits(*storage.digits)
        # With autograd, PySyft's chain has one more link, and `.child.child` is not the integers.
        if child._digits is None and len(_asked_for) == 1 and not tensor.requires_grad:
            (child._digits,) = _asked_for
        return child

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """An op on a child gives a child, so that the result's own `.child` is the integers."""
        results = super().__torch_dispatch__(op, types, args, kwargs)
        if op._schema.is_mutable:
            return results
        return tree_map_only(FixedTensor, FixedChild._of, results)

    @property
    def base(self) -> int:
        return self._known_digits.base

    @property
    def precision_fractional(self) -> int:
        return self._known_digits.places

    @property
    def child(self) -> Tensor:
        """A copy that cannot be written to, as a write would not reach the fixed-point tensor."""
        scale = self.base**self.precision_fractional
        values = self._decode(torch.float64)
        if (values.abs() * scale >= 2.0**63).any():
            raise UsageError(f"these values times {scale} do not fit in 64 bits")
        if self.precision_bits:
            # Encoding may have rounded 0.1 to just below it, which would give 99 for 100.
            values += values.sign() * 2.0 ** -(self.precision_bits + 1)
        with torch.inference_mode():
            if not self.is_floating_point():
                return self._decode(torch.int64) * int(scale)
            # PySyft multiplied in the tensor's own dtype.
            return (values.to(torch.promote_types(self.dtype, torch.float32)) * int(scale)).long()

    @property
    def _known_digits(self) -> Digits:
        if self._digits is None:
            raise UsageError(
                "the scale that PySyft would have given this tensor is unknown: it is the result "
                "of an op, and either needs a gradient or is in a program with no one precision. "
                "For 3 digits, use (x.float_precision() * 10**3).long()."
            )
        return self._digits
