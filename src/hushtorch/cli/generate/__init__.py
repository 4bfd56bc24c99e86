"""`hushtorch generate`."""
