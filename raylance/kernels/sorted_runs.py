"""Tables that end in a weight and a uint64 key, and are made of a few runs sorted by that key."""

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


def weights_of(table: pa.Table) -> Array:
    weights: Array = table.column(table.num_columns - 2).to_numpy()
    return weights


def cut(tables: Iterable[pa.Table], cuts: U64) -> list[list[pa.Table]]:
    """For each span between cuts, the slices of all runs that fall in it. Nothing is copied."""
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
    """The same rows as tables of whole ranks, of about `size` bytes if ranks allow, in key order.

    Within a group, rows are not sorted. Nothing is copied.
    """
    if not tables:
        return
    whole = pa.concat_tables(tables)
    parts = min(-(-int(weights_of(whole).sum()) // size), len(whole))
    if parts <= 1:
        yield whole
        return
    for slices in cut(tables, even_cuts(np.sort(keys_of(whole)), parts, row_bits, slack=np.inf)):
        yield pa.concat_tables(slices)


def blocks(rows: Selection, size: int) -> Iterator[pa.Table]:
    """The selected rows, rebuilt about `size` bytes at a time, or one row if that is more.

    Small blocks reuse warm memory; fresh pages cost more than the copy that fills them.
    """
    offsets = offsets_of(weights_of(rows.source)[rows.rows])
    for start, stop in pairwise([0, *divide(offsets, 0, len(rows), size * 3 // 2)]):
        yield rows.take(np.arange(start, stop)).rebuild_unless_whole()
