"""Pointers to tensors that stay, in the clear, on a worker."""

from hushtorch.tensors.eager import eager
from hushtorch.tensors.remote import bundles, carriage, dispatch, identity, search, travel

__all__ = ["bundles", "carriage", "dispatch", "identity", "search", "travel"]

eager(dispatch.dispatch)
