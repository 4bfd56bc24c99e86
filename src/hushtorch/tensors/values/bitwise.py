"""AND, OR and XOR of whole numbers in two's complement, over as few bits as public bounds allow."""

import torch
from torch import Tensor

from hushtorch.protocols.bitwise import Gate
from hushtorch.protocols.checksum import LARGEST_LIFTED
from hushtorch.ring import encoding
from hushtorch.tensors.values import checks, primitives
from hushtorch.tensors.values.arithmetic import weighted_sum
from hushtorch.tensors.values.launching import in_range
from hushtorch.tensors.values.value import EXACT, RING_LIMIT, Value

_WORD_BITS = 64


def apply(gate: Gate, left: Value, right: Value | Tensor) -> Value:
    left, right = in_range(left), in_range(right) if isinstance(right, Value) else right.long()
    largest = max(map(_largest, (left, right)))
    # In two's complement, with the sign.
    width = min(largest.bit_length() + 1, _WORD_BITS)
    low = min(_unsigned_bits(left), _unsigned_bits(right))
    if isinstance(right, Tensor):  # It is stored as it is, as a mask may use all 64 bits.
        stored = primitives.store(left.backend, right.clone().contiguous(), EXACT, is_public=True)
        right = checks.bounded(stored, _largest(right))

    # If one operand has only zeros above its low bits, so has AND. The others follow by a sum.
    if low < width and (gate == "and" or (low <= width // 2 and largest <= RING_LIMIT)):
        result = primitives.bitwise("and", left, right, low, is_signed=False)
        if gate == "and":
            return result
        result = weighted_sum((1, left), (1, right), (-1 if gate == "or" else -2, result))
    else:
        result = primitives.bitwise(gate, left, right, width, is_signed=True)
    if largest > RING_LIMIT:  # It may be out of range, which its next use must check.
        result.buffer.bound = LARGEST_LIFTED
        return result
    # Values that fit have their sign in both of their top bits, and so has the result.
    return checks.bounded(result, min(1 << width - 1, RING_LIMIT))


def _largest(operand: Value | Tensor) -> int:
    return int(operand.ring_bound if isinstance(operand, Value) else encoding.magnitude(operand))


def _unsigned_bits(operand: Value | Tensor) -> int:
    """How many bits it has, or a whole word if it may be negative."""
    largest = _largest(operand)
    if isinstance(operand, Tensor):
        is_unsigned = bool((operand >= 0).all())
    elif is_unsigned := not operand.dtype.is_signed:
        largest = 1 if operand.dtype is torch.bool else min(largest, torch.iinfo(operand.dtype).max)
    return max(1, largest.bit_length()) if is_unsigned else _WORD_BITS
