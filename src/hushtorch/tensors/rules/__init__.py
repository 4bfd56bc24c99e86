"""How each ATen op works on fixed-point and shared tensors. Importing a family registers it."""

from hushtorch.tensors.rules import (
    aliasing,
    comparison,
    creation,
    elementwise,
    indexing,
    linear,
    losses,
    pooling,
    reductions,
)

__all__ = [
    "aliasing",
    "comparison",
    "creation",
    "elementwise",
    "indexing",
    "linear",
    "losses",
    "pooling",
    "reductions",
]
