"""Arithmetic mod 2^64, on int64 tensors that wrap around."""
