"""Fixed-point and shared tensors under torch's own autograd."""

from hushtorch.tensors import dispatch

__all__ = ["dispatch"]
