"""`hushtorch federate`: a simulated federated run."""

from hushtorch.cli.federate.flags import configure

__all__ = ["configure"]
