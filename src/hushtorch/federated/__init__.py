"""Training on data that stays with many owners."""
