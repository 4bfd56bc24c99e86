"""Remote, fixed-point and shared tensors under torch's own autograd."""

from hushtorch.tensors import dispatch, remote

__all__ = ["dispatch", "remote"]
