"""Reference models, as ordinary modules."""

from hushtorch.zoo.models import digits_cnn, network1, network2

__all__ = ["digits_cnn", "network1", "network2"]
