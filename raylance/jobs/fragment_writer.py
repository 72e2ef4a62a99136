"""Writes one fragment of a recluster: whole partitions in rank order, their rows by locality."""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import Any

import lance
import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits

from raylance.errors import InvariantError
from raylance.jobs.plan import VERSION_SORT_ROWS, VectorKey
from raylance.jobs.shuffle_tasks import Shuffle
from raylance.kernels import sorted_runs
from raylance.kernels.arrays import U64, Array, run_bounds
from raylance.kernels.locality import as_points, order_points
from raylance.table.location import Location
from raylance.table.row_array import scatter
from raylance.table.row_ids import LINEAGE_COLUMNS, encode_lineage


def write_fragment(
    key: VectorKey, shuffle: Shuffle, number: int, ranges: Iterable[list[pa.Table]]
) -> tuple[dict[str, Any], list[Location]]:
    """The fragment, and its share of the address map. Each run makes files of its own."""
    scratch, width = shuffle.workspace.scratch, len(shuffle.columns)
    trailing: list[list[U64]] = []  # of each block: any lineage columns, then the keys

    def tables() -> Iterator[pa.Table]:
        for tables in ranges:
            for block in sorted_runs.blocks(tables, shuffle.block_rows, shuffle.row_bits):
                ordered = block.take(_locality_order(key, shuffle, block))
                trailing.append([column.to_numpy() for column in ordered.columns[width:]])
                yield ordered.select(range(width))

    with threadpool_limits(1, "blas"):  # tasks fill the cores already
        fragment, file = write_data_file(shuffle, tables(), "append")
    *lineage, keys = (np.concatenate(column) for column in zip(*trailing, strict=True))
    if fragment.physical_rows != len(keys):
        raise InvariantError(f"Lance wrote {fragment.physical_rows:,} of {len(keys):,} rows.")
    old = (keys & np.uint64((1 << shuffle.row_bits) - 1)).view(np.int64)
    new = np.uint64(number << 32) + np.arange(len(keys), dtype=np.uint64)
    places = scatter(scratch, shuffle.ranks.space, old, new)
    result = {
        "fragment": fragment.to_json(),
        "lineage": [part.hex() for part in encode_lineage(*lineage)] if lineage else None,
        "places": places,
    }
    return result, [file, scratch / places[0]]


def write_data_file(
    shuffle: Shuffle, tables: Iterator[pa.Table], mode: str
) -> tuple[lance.FragmentMetadata, Location]:
    """Nothing is committed: `mode` only says whether Lance takes field ids from the snapshot."""
    snapshot, first = shuffle.snapshot, next(tables)
    batches = (batch for table in chain([first], tables) for batch in table.to_batches())
    (fragment,) = lance.fragment.write_fragments(
        pa.RecordBatchReader.from_batches(first.schema, batches),
        snapshot.dataset,
        mode=mode,
        max_rows_per_file=(1 << 32) - 1,
        max_bytes_per_file=1 << 62,
        data_storage_version=snapshot.dataset.data_storage_version,
        storage_options=snapshot.table.storage_options,
    )
    file = snapshot.table.root / "data" / fragment.files[0].path
    shuffle.workspace.claim([file])
    return fragment, file


def _locality_order(key: VectorKey, shuffle: Shuffle, block: pa.Table) -> Array:
    keys = sorted_runs.keys_of(block)
    order = np.argsort(keys, kind="stable")
    ranks = keys[order] >> np.uint64(shuffle.row_bits)
    vectors = _vectors(block, shuffle.snapshot.fields[key.field].names)
    for start, stop in pairwise(run_bounds(ranks).tolist()):
        if ranks[start] < key.partitions:  # the rest have no vector to go by
            rows = order[start:stop]
            points = as_points(vectors.take(rows, axis=0), key.metric)
            order[start:stop] = rows[order_points(points)]
    if shuffle.snapshot.has_stable_row_ids:
        # The manifest spends bytes on each change of version, and such near rows may trade places.
        created, updated = (block[name].to_numpy()[order] for name in LINEAGE_COLUMNS[1:])
        neighbourhoods = np.arange(len(order)) // VERSION_SORT_ROWS
        order = order[np.lexsort((updated, created, neighbourhoods))]
    return order


def _vectors(block: pa.Table, names: tuple[str, ...]) -> Array:
    column = block[names[0]].chunk(0)
    for name in names[1:]:
        column = column.field(name)
    column = getattr(column, "storage", column)
    size = column.type.list_size
    values = column.values.slice(column.offset * size, len(column) * size)
    vectors: Array = values.to_numpy(zero_copy_only=False).reshape(-1, size)
    return vectors
