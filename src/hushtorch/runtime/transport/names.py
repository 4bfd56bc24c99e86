"""The name that no worker may have. It is here so that the relay need not import torch."""

COORDINATOR = "me"
