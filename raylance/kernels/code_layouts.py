"""Converts quantized codes to and from their stored layout in a partition of a vector index.

Every function takes and gives a uint8 array of shape (rows, code bytes).
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from raylance.kernels.arrays import Array, offsets_of

_BLOCK = 32
# In a packed block, byte j of a half holds a nibble of this row, and one of the row 16 later.
_ROW_ORDER = np.arange(16).reshape(2, 8).T.ravel()


def by_partition(layout: Callable[[Array], Array], codes: Array, lengths: Array) -> Array:
    result = np.empty(codes.shape, codes.dtype)
    for start, stop in pairwise(offsets_of(lengths[lengths > 0]).tolist()):
        result[start:stop] = layout(codes[start:stop])
    return result


def transpose(codes: Array) -> Array:
    return codes.T.reshape(codes.shape)


def untranspose(stored: Array) -> Array:
    return stored.reshape(stored.shape[::-1]).T


def pack(codes: Array) -> Array:
    """Interleave the nibbles of each whole block of rows for SIMD, and transpose the rest."""
    whole, width = len(codes) - len(codes) % _BLOCK, codes.shape[1]
    halves = codes[:whole].reshape(-1, 2, 16, width)[:, :, _ROW_ORDER].transpose(0, 3, 1, 2)
    return np.concatenate([_swap_nibbles(halves).reshape(whole, width), transpose(codes[whole:])])


def unpack(stored: Array) -> Array:
    whole, width = len(stored) - len(stored) % _BLOCK, stored.shape[1]
    halves = _swap_nibbles(stored[:whole].reshape(-1, width, 2, 16))
    rows = halves.transpose(0, 2, 3, 1)[:, :, np.argsort(_ROW_ORDER)]
    return np.concatenate([rows.reshape(whole, width), untranspose(stored[whole:])])


def _swap_nibbles(halves: Array) -> Array:
    """Gather two bytes' low nibbles in the first, and their high ones in the second."""
    first, second = halves[:, :, 0], halves[:, :, 1]
    return np.stack([first & 15 | second << 4, first >> 4 | second & 240], axis=2)
