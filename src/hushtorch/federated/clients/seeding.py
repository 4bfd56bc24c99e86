"""The random streams that a seed stands for."""

import zlib

import numpy as np

from hushtorch.ranges import require_count


def stream(seed: int, *purpose: str | int) -> np.random.Generator:
    """A generator of its own for each purpose, the same in every process."""
    require_count("seed", seed, least=0)
    words = [zlib.crc32(part.encode()) if isinstance(part, str) else part for part in purpose]
    return np.random.default_rng([int(seed), *words])
