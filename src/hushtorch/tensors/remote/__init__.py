"""Pointers to tensors that stay, in the clear, on a worker."""

from hushtorch.tensors.remote import bundles, dispatch, search, travel

__all__ = ["bundles", "dispatch", "search", "travel"]
