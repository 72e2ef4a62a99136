"""Cut the keys of some bitmap files into ranges of about equal bytes."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from raylance.indices.bitmap_file import BATCH_ROWS, KEYS, page_bounds, read_rows
from raylance.indices.moves import Moves
from raylance.kernels.arrays import Array
from raylance.kernels.key_ranks import deal, rank
from raylance.kernels.sort_keys import Key, sort_keys
from raylance.table.location import Location

BYTES_PER_ID = 2
"""What an id takes in a roaring array. Dense postings take less, but not once they are shuffled."""

_SAMPLES_PER_RANGE = 8
_FILES_AT_ONCE = 8
_PARTS_OF_A_SPLIT = 8


@dataclass(frozen=True)
class Input:
    file: Location
    moves: Moves | None
    """None for a file that was written for this merge, and needs no filter."""
    ids: int
    """About how many it holds."""


KeyRange = list[tuple[Input, BitMap]]
"""The rows of each file that fall in the range. Equal keys are never in different ranges."""


class Survey:
    """How a file's bytes are spread over its rows, from its metadata alone."""

    def __init__(self, file: Location, ids: int, range_bytes: int) -> None:
        self.file = file
        self._reader = file.open_lance([KEYS])
        self.rows: int = self._reader.num_rows()
        size = file.size()
        self.weight = max(size, BYTES_PER_ID * ids) if self.rows else 0
        if self.rows and size > range_bytes:
            self._row_bounds, self._byte_bounds = page_bounds(file, size)
        else:
            self._row_bounds, self._byte_bounds = np.array([0, self.rows]), np.array([0, size])

    def even_starts(self, parts: int) -> Array:
        """The first row of each of `parts` spans of equal bytes. A large row may start several."""
        bytes_ = np.arange(parts) / parts * self._byte_bounds[-1]
        starts: Array = np.interp(bytes_, self._byte_bounds, self._row_bounds)
        return starts.clip(max=self.rows - 1).astype(np.int64)

    def sample(self, count: int) -> tuple[pa.Array, Array]:
        """Some keys, and the bytes that each stands for."""
        rows, repeats = np.unique(self.even_starts(count), return_counts=True)
        if self._few_keys is None:
            keys = read_rows(self.file, BitMap(rows.tolist()), [KEYS])[KEYS].combine_chunks()
        else:
            keys = self._few_keys.take(rows)
        return keys, repeats * (self.weight / count)

    def deal(self, splitters: list[Key]) -> list[BitMap]:
        if not splitters:
            return [BitMap(range(self.rows))]
        if self._few_keys is not None:
            return deal(self._few_keys, splitters)
        ranges = [BitMap() for _ in range(len(splitters) + 1)]
        for start in range(0, self.rows, BATCH_ROWS):
            keys = self._keys(start, min(BATCH_ROWS, self.rows - start))
            for rows, more in zip(ranges, deal(keys, splitters, start), strict=True):
                rows.update(more)
        return ranges

    @cached_property
    def _few_keys(self) -> pa.Array | None:
        """All the keys, where they are few enough to keep between sampling and dealing."""
        return self._keys(0, self.rows) if self.rows <= BATCH_ROWS // 64 else None

    def _keys(self, start: int, count: int) -> pa.Array:
        table = self._reader.read_range(start, count, batch_size=BATCH_ROWS).to_table()
        return table[KEYS].combine_chunks()


def plan(inputs: list[Input], most_bytes: int, least_bytes: int, wanted: int) -> list[KeyRange]:
    """Ranges in key order: `wanted` of them, if their sizes then lie between the two limits."""
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        surveys = list(pool.map(lambda input_: Survey(input_.file, input_.ids, most_bytes), inputs))
        inputs = [input_ for input_, survey in zip(inputs, surveys, strict=True) if survey.rows]
        surveys = [survey for survey in surveys if survey.rows]
        weight = sum(survey.weight for survey in surveys)
        count = max(-(-weight // most_bytes), min(wanted, weight // least_bytes))
        splitters: list[Key] = []
        if count > 1:
            samples = pool.map(lambda survey: survey.sample(_SAMPLES_PER_RANGE * count), surveys)
            keys, weights = zip(*samples, strict=True)
            splitters = _splitters(pa.concat_arrays(keys), np.concatenate(weights), count)
        return _ranges(inputs, list(pool.map(lambda survey: survey.deal(splitters), surveys)))


def split(key_range: KeyRange) -> list[KeyRange]:
    """Two or more ranges for one of several keys that turned out too large."""
    keys = [
        read_rows(input_.file, rows, [KEYS])[KEYS].combine_chunks() for input_, rows in key_range
    ]
    distinct = rank(pa.concat_arrays(keys))[0]
    splitters = _splitters(distinct, np.ones(len(distinct)), _PARTS_OF_A_SPLIT)
    dealt = [
        [BitMap(rows[place] for place in places) for places in deal(own_keys, splitters)]
        for own_keys, (_, rows) in zip(keys, key_range, strict=True)
    ]
    return _ranges([input_ for input_, _ in key_range], dealt)


def _splitters(keys: pa.Array, weights: Array, parts: int) -> list[Key]:
    """A key starts a range where its middle falls in another part than its predecessor's."""
    distinct, ranks = rank(keys)
    totals = np.bincount(ranks, weights)
    part = (np.cumsum(totals) - totals / 2) * parts // totals.sum()
    firsts = distinct.take(np.flatnonzero(np.diff(part)) + 1)
    return list(sort_keys(firsts).to_pylist())


def _ranges(inputs: list[Input], dealt: list[list[BitMap]]) -> list[KeyRange]:
    ranges = (
        [(input_, rows) for input_, rows in zip(inputs, shares, strict=True) if rows]
        for shares in zip(*dealt, strict=True)
    )
    return [key_range for key_range in ranges if key_range]
