"""The digest of labels and plans. `approve` needs it, so this does not import torch."""

import hashlib

import msgspec


def digest(*parts: object) -> bytes:
    """Saves and approved plans hold these, and are named by them, so it never changes."""
    return hashlib.blake2b(msgspec.msgpack.encode(parts), digest_size=16).digest()
