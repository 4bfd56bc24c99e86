"""Remote, fixed-point and shared tensors under torch's own autograd."""

from hushtorch.tensors import dispatch, releases, remote

__all__ = ["dispatch", "releases", "remote"]
