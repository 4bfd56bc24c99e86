"""The clients of a federated run: read from files, dealt from a data set, or generated."""

from hushtorch.federated.clients.clients import Clients
from hushtorch.federated.clients.dealing import partition
from hushtorch.federated.clients.generated import synthetic
from hushtorch.federated.clients.plays import shakespeare

__all__ = ["Clients", "partition", "shakespeare", "synthetic"]
