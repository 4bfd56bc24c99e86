"""Readers of data sets and of users' own files. `load` picks the reader."""

from hushtorch.data.catalogue import NAMES
from hushtorch.data.examples import Examples, Splits
from hushtorch.data.loading import load

__all__ = ["NAMES", "Examples", "Splits", "load"]
