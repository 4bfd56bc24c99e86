"""The coordinator's half of rounds and sums over real workers. `wire.py` has all that is said."""
