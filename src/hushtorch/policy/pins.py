"""Digests that pin a plan: its ops, its public operands, and the data of all its owners.

Only what the coordinator secret-shared is left out, as no worker can see it. The holders see these
digests, so nothing private goes into one.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hushtorch.policy.digests import digest
from hushtorch.runtime.aten import guards
from hushtorch.runtime.aten.specs import Spec
from hushtorch.torch_internals import sparse_indices, sparse_values


class Pin(NamedTuple):
    digest: bytes
    has_secret_inputs: bool = False


SECRET_INPUT = Pin(b"", True)


def pin_of(detail: object, parents: Sequence[Pin | None] = ()) -> Pin | None:
    """That of an op's result. None stands for a value from an older save, which nothing pins."""
    if None in parents:
        return None
    has_secret = any(parent and parent.has_secret_inputs for parent in parents)
    return Pin(digest(detail, parents), has_secret)


def digest_of_values(tensor: Tensor) -> bytes:
    """Of its dtype, its shape and its elements."""
    if tensor.is_sparse:
        parts = sparse_indices(tensor), sparse_values(tensor)
        return b"".join([repr(tensor.shape).encode(), *map(digest_of_values, parts)])
    found = hashlib.sha256(repr((tensor.dtype, tuple(tensor.shape))).encode())
    if tensor.numel():
        flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        found.update(flat.as_strided([flat.numel()], [1]).view(torch.uint8).numpy().data)
    return found.digest()


def digest_of_storage(tensor: Tensor) -> bytes:
    """For an op that can reach the elements outside its operand's view."""
    if tensor.is_sparse:
        return digest_of_values(tensor)
    return repr(Spec.of(tensor)).encode() + digest_of_values(guards.bytes_of(tensor))
