"""A run whose clients are all in this process, or in those of `torchrun`."""
