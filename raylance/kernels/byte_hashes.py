"""A hash of each string, which neither numpy nor Arrow offers."""

import numpy as np

from raylance.kernels.arrays import U64, Array
from raylance.kernels.compiled import compiled


@compiled
def hash_bytes(offsets: Array, data: Array) -> U64:
    """64-bit FNV-1a."""
    hashes = np.empty(len(offsets) - 1, np.uint64)
    for row in range(len(hashes)):
        state = np.uint64(0xCBF29CE484222325)
        for byte in data[offsets[row] : offsets[row + 1]]:
            state = (state ^ np.uint64(byte)) * np.uint64(0x100000001B3)
        hashes[row] = state
    return hashes
