"""The names by which PySyft programs know this package."""

from hushtorch.pysyft.aliases import install

__all__ = ["install"]
