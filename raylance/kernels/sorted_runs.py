"""Tables whose last column is a uint64 key, and which are made of a few runs sorted by it."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa

from raylance.kernels.arrays import U64
from raylance.kernels.splitters import even_cuts


def keys_of(table: pa.Table) -> U64:
    keys: U64 = table.column(table.num_columns - 1).to_numpy()
    return keys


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


def blocks(tables: list[pa.Table], rows: int, row_bits: int) -> Iterator[pa.Table]:
    """The same rows as contiguous tables of whole partitions, about `rows` each, in key order.

    Within a block, rows are not sorted. Small blocks reuse warm memory; fresh pages cost more
    than the copy that fills them.
    """
    if not tables:
        return
    keys = np.sort(np.concatenate([keys_of(table) for table in tables]))
    for slices in cut(tables, even_cuts(keys, -(-len(keys) // rows), row_bits, slack=np.inf)):
        yield pa.concat_tables(slices).combine_chunks()
