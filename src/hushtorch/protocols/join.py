"""The inner join of two owners' tables, as shares. `runtime/joining.py` carries its messages.

Source  the server-aided intersection of Kamara, Mohassel, Raykova and Sadeghian (FC 2014), whose
        server is our dealer. The rows are then selected by the permutation of `shuffle.py`.
Uses    a hashing key that only the two owners have; a PRG between the dealer and each other party.
Opens   to the dealer, a keyed hash of each key, sorted. Without the hashing key these are random
        strings, so it learns only how many each table has and how many both have. To each holder,
        each table under a uniform mask. To the last holder, the positions of the matches after the
        earlier parties' permutations, which are uniform to anyone who lacks one of those.
Rounds  5, and for each table one for each holder but its owner.
Bytes   16 a row for the hashes. 8 a word to each holder but the table's owner. From the dealer, 8
        a word and 8 more for each match.
Range   any ring element. Among a billion keys, two have the same hash with a chance below 2^-68.

The rows pass from their owner along the holders, as in steps 2 and 3 of `shuffle.py`. The last
holder's factor of the permutation has only the matches.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hushtorch.protocols.shuffle import ChosenPermutation, RelayCorrection, RelayMasks, random_order
from hushtorch.ring.prg import PRG, new_key
from hushtorch.ring.words import Shape

HASH_WORDS = 2
_HASH = np.dtype(f"S{8 * HASH_WORDS}")


def sorted_hashes(keys: Sequence[bytes], secrets: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The keys' hashes under the owners' secrets, and the row of each.

    Sorting them hides the order of the owner's file.
    """
    secret = b"".join(each.numpy().tobytes() for each in secrets)
    keyed, digests = hashlib.blake2b(key=secret, digest_size=_HASH.itemsize), bytearray()
    for key in keys:
        hasher = keyed.copy()
        hasher.update(key)
        digests += hasher.digest()
    hashes = np.frombuffer(digests, _HASH)
    order = hashes.argsort()
    words = hashes[order].view(np.int64).reshape(-1, HASH_WORDS)
    return torch.from_numpy(words), torch.from_numpy(order)


def match(left: Tensor, right: Tensor) -> list[Tensor]:
    """The positions in each of the hashes that both have.

    They come in a random order, as an owner could work out the order of the hashes.
    """
    _, *positions = np.intersect1d(_strings(left), _strings(right), return_indices=True)
    order = random_order(PRG(new_key()), len(positions[0]))
    return [torch.from_numpy(each)[order] for each in positions]


def selection(
    shape: Shape, matches: int, positions: Tensor | None = None
) -> tuple[ChosenPermutation, RelayMasks, RelayCorrection]:
    """The correlations that take the matches out of one table. Only the dealer has `positions`.

    The first two are dealt to the parties that the rows pass along, and the last to the holders.
    """
    permutation = ChosenPermutation(shape[0], order=positions, kept=matches)
    masks = RelayMasks(shape, permutation, undoes=False, gathers=False)
    return permutation, masks, RelayCorrection((matches, shape[1]), masks)


def _strings(hashes: Tensor) -> NDArray[np.bytes_]:
    return hashes.numpy().view(_HASH).ravel()
