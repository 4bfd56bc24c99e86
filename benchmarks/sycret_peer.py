"""Times sycret's comparison keys. `keys.py` starts this in sycret's own environment."""

import statistics
import sys
import time

import numpy as np
import sycret


def microseconds(threads, count, repeats):
    factory, making, evaluating = sycret.LeFactory(n_threads=threads), [], []
    values = np.random.default_rng(0).integers(2**32, size=count, dtype=np.uint32)
    for _ in range(repeats):
        started = time.perf_counter()
        keys, _others = factory.keygen(count)
        made = time.perf_counter()
        factory.eval(0, values, keys, n_threads=threads)
        making.append(made - started)
        evaluating.append(time.perf_counter() - made)
    return [statistics.median(each) / count * 1e6 for each in (making, evaluating)]


if __name__ == "__main__":
    # The better of one thread and, with 0, as many as there are cores.
    runs = [microseconds(threads, *map(int, sys.argv[1:])) for threads in (1, 0)]
    print(*map(min, *runs), sycret.LeFactory().key_len)
