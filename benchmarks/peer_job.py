"""A workload and its answer as files, for a peer whose environment has only NumPy in common."""

import json
from pathlib import Path

import numpy as np


def write(path, facts, arrays):
    np.savez(path, facts=json.dumps(facts), **arrays)


def read(path):
    with np.load(Path(path)) as stored:
        arrays = dict(stored)
    return json.loads(arrays.pop("facts").item()), arrays


def wants_another_run(job, seconds):
    """After the first, there is at least one. A slow peer stops before all the repeats."""
    warm = seconds[1:]
    return len(warm) < job["repeats"] and sum(warm) < job["enough_seconds"]
