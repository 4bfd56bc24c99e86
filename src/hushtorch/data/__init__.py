"""Readers of data sets and of users' own files. `load` picks the reader."""

from hushtorch.data.catalogue import NAMES
from hushtorch.data.encoding import Encoding
from hushtorch.data.examples import Examples, Splits
from hushtorch.data.loading import load
from hushtorch.data.schema import Schema

__all__ = ["NAMES", "Encoding", "Examples", "Schema", "Splits", "load"]
