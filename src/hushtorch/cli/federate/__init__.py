"""`hushtorch federate`: a federated run, simulated or over the owners' workers."""

from hushtorch.cli.federate.flags import configure

__all__ = ["configure"]
