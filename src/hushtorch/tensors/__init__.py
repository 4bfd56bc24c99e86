"""Remote, fixed-point and shared tensors under torch's own autograd."""

from hushtorch.tensors import child, dispatch, releases, remote

__all__ = ["child", "dispatch", "releases", "remote"]
