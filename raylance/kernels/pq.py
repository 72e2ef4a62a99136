"""Product quantization. A codebook is float32, of shape (sub-vectors, codewords, their width).

Sub-vectors are too short for BLAS, which would spend its time writing distances out.
"""

import numpy as np

from raylance.kernels.arrays import Array
from raylance.kernels.intrinsics import WIDTH, add_product, compiled, if_less, load, spread, store

_TILE = 4
_BLOCK_ROWS = 16 * WIDTH
# Moving a codeword this far past its mean converges in fewer rounds. The last ones only settle.
_OVERSHOOT, _SETTLING_ROUNDS = 1.5, 2
_FIRST_BATCH, _LAST_BATCH, _TELLING_BATCH = 8, 256, 32
"""Points for each codeword. One that gets none of a telling batch is moved elsewhere."""


def encode(points: Array, codebook: Array) -> Array:
    """The nearest codeword to each sub-vector, as uint8 of shape (points, sub-vectors)."""
    subs, count, width = codebook.shape
    if points.shape[1] != subs * width or count > 256:  # the kernel checks no bounds
        raise ValueError(f"A codebook of shape {codebook.shape} does not suit these vectors.")
    # Far from 0, float32 products lose the digits.
    centres = codebook.mean(axis=1, keepdims=True)
    words = codebook - centres
    norms = np.einsum("swd,swd->sw", words, words)
    tiles = (-2 * words).reshape(len(words), -1, _TILE, words.shape[2]).transpose(0, 1, 3, 2)
    codes = np.empty((len(points), len(words)), np.uint8)
    _encode(_frozen(points), centres.ravel(), tiles.copy(), norms, codes)
    return codes


def train_codebook(points: Array, width: int, words: int, rounds: int) -> Array:
    """Lloyd's algorithm for all sub-vectors at once, each round on another and larger batch.

    The points are in random order.
    """
    parts = points.reshape(len(points), -1, width)
    codebook = parts[np.arange(words) % len(points)].transpose(1, 0, 2).copy()
    rng, start = np.random.default_rng(0), 0
    batches = np.geomspace(_LAST_BATCH * words, _FIRST_BATCH * words, rounds).astype(int)
    for left, size in reversed(list(enumerate(batches.tolist()))):
        start = start if start + size <= len(points) else 0
        batch, start = _frozen(points[start : start + size]), start + size
        sums, sizes = np.zeros(codebook.shape), np.zeros((len(codebook), words, 1))
        _add_up(batch, encode(batch, codebook), sums, sizes)
        step = _OVERSHOOT if left >= _SETTLING_ROUNDS else 1
        codebook += step * (sums - sizes * codebook) / sizes.clip(1)
        if size >= _TELLING_BATCH * words:
            subs, unused, _ = np.nonzero(sizes == 0)
            codebook[subs, unused] = parts[rng.integers(len(points), size=len(subs)), subs]
    return codebook


def _frozen(points: Array) -> Array:
    """Arrow's arrays are read-only, and numba would compile a second time for the others."""
    view = np.ascontiguousarray(points).view()
    view.flags.writeable = False
    return view


@compiled
def _add_up(points: Array, codes: Array, sums: Array, sizes: Array) -> None:
    width = sums.shape[2]
    for row in range(len(points)):
        for sub in range(len(sums)):
            word = codes[row, sub]
            sizes[sub, word, 0] += 1
            for d in range(width):
                sums[sub, word, d] += points[row, sub * width + d]


@compiled
def _encode(points: Array, centres: Array, tiles: Array, norms: Array, codes: Array) -> None:
    """A lane is a point. Each is compared with a tile of codewords at a time, in registers."""
    width = tiles.shape[2]
    columns, found = np.zeros((width, WIDTH), np.float32), np.empty(WIDTH, np.float32)
    for block in range(0, len(points), _BLOCK_ROWS):
        for sub in range(len(tiles)):
            centre = centres[sub * width : (sub + 1) * width]
            for first in range(block, min(block + _BLOCK_ROWS, len(points)), WIDTH):
                count = min(WIDTH, len(points) - first)
                for lane in range(count):
                    point = points[first + lane, sub * width : (sub + 1) * width]
                    for d in range(width):
                        columns[d, lane] = point[d] - centre[d]
                _nearest(columns, tiles[sub], norms[sub], found)
                for lane in range(count):
                    codes[first + lane, sub] = np.uint8(found[lane])


@compiled
def _nearest(columns: Array, tiles: Array, norms: Array, found: Array) -> None:
    least, best = spread(np.inf), spread(0)
    for tile in range(len(tiles)):
        word = tile * _TILE
        a, b = spread(norms[word]), spread(norms[word + 1])
        c, e = spread(norms[word + 2]), spread(norms[word + 3])
        for d in range(len(columns)):
            column = load(columns, d * WIDTH)
            a = add_product(a, column, spread(tiles[tile, d, 0]))
            b = add_product(b, column, spread(tiles[tile, d, 1]))
            c = add_product(c, column, spread(tiles[tile, d, 2]))
            e = add_product(e, column, spread(tiles[tile, d, 3]))
        best, least = if_less(a, least, spread(word), best), if_less(a, least, a, least)
        best, least = if_less(b, least, spread(word + 1), best), if_less(b, least, b, least)
        best, least = if_less(c, least, spread(word + 2), best), if_less(c, least, c, least)
        best, least = if_less(e, least, spread(word + 3), best), if_less(e, least, e, least)
    store(found, 0, best)
