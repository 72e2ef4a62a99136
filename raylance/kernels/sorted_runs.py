"""Splits shuffled tables, which consist of a few runs that are sorted by a uint64 key.

A table's last column is that key, and the one before it is each row's size in bytes.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa

from raylance.kernels.arrays import U64, Array, offsets_of
from raylance.kernels.range_bounds import divide, even_cuts
from raylance.kernels.selection import Selection


def keys_of(table: pa.Table) -> U64:
    keys: U64 = table.column(table.num_columns - 1).to_numpy()
    return keys


def _row_bytes(table: pa.Table) -> Array:
    sizes: Array = table.column(table.num_columns - 2).to_numpy()
    return sizes


def cut(tables: Iterable[pa.Table], cuts: U64) -> list[list[pa.Table]]:
    """Return, for each key range between cuts, the slices of all runs in it. Nothing is copied."""
    spans: list[list[pa.Table]] = [[] for _ in range(len(cuts) + 1)]
    for table in tables:
        keys = keys_of(table)
        runs = [0, *(np.flatnonzero(keys[1:] < keys[:-1]) + 1).tolist(), len(keys)]
        for start, stop in pairwise(runs):
            bounds = np.concatenate([[start], start + keys[start:stop].searchsorted(cuts), [stop]])
            for span in np.flatnonzero(np.diff(bounds)).tolist():
                spans[span].append(table.slice(bounds[span], bounds[span + 1] - bounds[span]))
    return spans


def groups(tables: list[pa.Table], size: int, row_bits: int) -> Iterator[pa.Table]:
    """Yield the rows in key ranges of about `size` bytes, without splitting a rank.

    Within a group, rows are not sorted. Nothing is copied.
    """
    if not tables:
        return
    whole = pa.concat_tables(tables)
    parts = min(-(-int(_row_bytes(whole).sum()) // size), len(whole))
    if parts <= 1:
        yield whole
        return
    for slices in cut(tables, even_cuts(np.sort(keys_of(whole)), parts, row_bits, slack=np.inf)):
        yield pa.concat_tables(slices)


def blocks(rows: Selection, size: int) -> Iterator[pa.Table]:
    """Yield the selected rows, rebuilt about `size` bytes at a time, or one row if it is more.

    Small blocks reuse warm memory; fresh pages cost more than the copy that fills them.
    """
    offsets = offsets_of(_row_bytes(rows.source)[rows.rows])
    for start, stop in pairwise([0, *divide(offsets, 0, len(rows), size * 3 // 2)]):
        yield rows.take(np.arange(start, stop)).rebuild_unless_whole()
