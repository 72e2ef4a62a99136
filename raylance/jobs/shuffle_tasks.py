"""The tasks of a shuffle. Rows travel as tables of sorted runs, their key the last column."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any
from uuid import uuid4

import lance
import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits

from raylance.errors import InvariantError
from raylance.jobs.keys import row_bits, sort_keys
from raylance.jobs.layout import Split
from raylance.jobs.plan import VectorKey
from raylance.jobs.workspace import Checkpoint, Workspace
from raylance.kernels import sorted_runs
from raylance.kernels.arrays import GONE, U64, Array, run_bounds, stable_order
from raylance.kernels.locality import as_points, order_points
from raylance.table import internals
from raylance.table.location import in_parallel
from raylance.table.row_array import RowArray, gather, save, scatter
from raylance.table.row_ids import LINEAGE_COLUMNS, encode_lineage
from raylance.table.snapshot import Snapshot

Spilled = tuple[str, int, int]
"""A scratch file, and the offset and length of one key range's rows in it."""


@dataclass(frozen=True)
class Shuffle:
    snapshot: Snapshot
    key: VectorKey
    ranks: RowArray
    workspace: Workspace
    block_rows: int
    memory_budget: int

    @property
    def row_bits(self) -> int:
        return row_bits(self.ranks.space)


def read_split(shuffle: Shuffle, split: Split, cuts: U64) -> list[pa.Table | int | None]:
    """The split's rows between each pair of cuts, then their count. Holds the split once."""
    runs = [_sorted_by_key(shuffle, batch) for batch in _scan(shuffle, split)]
    if (rows := sum(map(len, runs))) != split.rows:
        raise InvariantError(
            f"Read {rows:,} rows of fragments {split.fragments}, not {split.rows:,}."
        )
    return [
        *(pa.concat_tables(span) if span else None for span in sorted_runs.cut(runs, cuts)),
        rows,
    ]


def _scan(shuffle: Shuffle, split: Split) -> Iterator[pa.RecordBatch]:
    dataset = shuffle.snapshot.dataset
    lineage = LINEAGE_COLUMNS if shuffle.snapshot.has_stable_row_ids else []
    columns = [internals.field_path([name]) for name in dataset.schema.names]
    scanner = dataset.scanner(
        columns=[*columns, *lineage, "_rowaddr"],
        fragments=[dataset.get_fragment(id_) for id_ in split.fragments],
        offset=split.skip,
        limit=split.rows,
        batch_size=shuffle.block_rows,
        batch_readahead=2,
        io_buffer_size=max(shuffle.memory_budget // 4, 1 << 20),
    )
    for batch in scanner.to_batches():
        if len(batch):
            yield batch.rename_columns([*dataset.schema.names, *lineage, "_rowaddr"])


def _sorted_by_key(shuffle: Shuffle, batch: pa.RecordBatch) -> pa.Table:
    space, last = shuffle.ranks.space, batch.num_columns - 1
    numbers = space.numbers(batch.column(last).to_numpy())
    first = int(numbers.min())
    ranks = shuffle.ranks.read(range(first, int(numbers.max()) + 1))[numbers - first]
    if (ranks == GONE).any():
        raise InvariantError("The scan returned a row that its deletion file names.")
    keyed = batch.set_column(last, "_rowaddr", pa.array(sort_keys(ranks, numbers, space)))
    return pa.Table.from_batches([keyed.take(stable_order(ranks))])


def spill(shuffle: Shuffle, cuts: U64, *inputs: pa.Table | None) -> tuple[str, list[int]]:
    """Sort some key ranges of one round into a scratch file, and tell where each range ends."""
    name, bounds = f"{uuid4().hex}.arrows", [0]
    with (shuffle.workspace.scratch / name).create() as file:
        for tables in sorted_runs.cut(filter(None, inputs), cuts):
            if tables:
                with pa.ipc.new_stream(file, tables[0].schema) as writer:
                    for block in _in_key_order(shuffle, tables):
                        writer.write_table(block)
            bounds.append(file.tell())
    return name, bounds


def _in_key_order(shuffle: Shuffle, tables: list[pa.Table]) -> Iterator[pa.Table]:
    for block in sorted_runs.blocks(tables, shuffle.block_rows, shuffle.row_bits):
        keys = sorted_runs.keys_of(block)
        yield block if (keys[1:] > keys[:-1]).all() else block.take(np.argsort(keys, kind="stable"))


def write_from_memory(
    shuffle: Shuffle, number: int, checkpoint: Checkpoint, cuts: U64, *inputs: pa.Table | None
) -> dict[str, Any]:
    return _write_fragment(shuffle, number, checkpoint, sorted_runs.cut(filter(None, inputs), cuts))


def write_from_scratch(
    shuffle: Shuffle, number: int, checkpoint: Checkpoint, ranges: list[list[Spilled]]
) -> dict[str, Any]:
    """Holds one key range at a time."""

    def read(spilled: Spilled) -> pa.Table:
        name, offset, length = spilled
        return pa.ipc.open_stream(
            (shuffle.workspace.scratch / name).read(offset, length)
        ).read_all()

    return _write_fragment(shuffle, number, checkpoint, (in_parallel(read, r) for r in ranges))


def _write_fragment(
    shuffle: Shuffle, number: int, checkpoint: Checkpoint, ranges: Iterable[list[pa.Table]]
) -> dict[str, Any]:
    """Write the fragment, and its share of the address map. Each run makes files of its own."""
    snapshot, workspace, space = shuffle.snapshot, shuffle.workspace, shuffle.ranks.space
    width = len(snapshot.dataset.schema)
    trailing: list[list[U64]] = []  # of each block: any lineage columns, then the keys

    def batches() -> Iterator[pa.RecordBatch]:
        for tables in ranges:
            for block in sorted_runs.blocks(tables, shuffle.block_rows, shuffle.row_bits):
                ordered = block.take(_locality_order(shuffle, block))
                trailing.append([column.to_numpy() for column in ordered.columns[width:]])
                yield from ordered.select(range(width)).to_batches()

    with threadpool_limits(1, "blas"):  # tasks fill the cores already
        fragment = _write_rows(snapshot, batches())
    data = snapshot.table.root / "data" / fragment.files[0].path
    workspace.claim([data])
    *lineage, keys = (np.concatenate(column) for column in zip(*trailing, strict=True))
    if fragment.physical_rows != len(keys):
        raise InvariantError(f"Lance wrote {fragment.physical_rows:,} of {len(keys):,} rows.")
    old = (keys & np.uint64((1 << shuffle.row_bits) - 1)).view(np.int64)
    new = np.uint64(number << 32) + np.arange(len(keys), dtype=np.uint64)
    result = {
        "fragment": fragment.to_json(),
        "lineage": [part.hex() for part in encode_lineage(*lineage)] if lineage else None,
        "places": scatter(workspace.scratch, space, old, new),
    }
    checkpoint.save(result, [data, workspace.scratch / result["places"][0]])
    return result


def _write_rows(snapshot: Snapshot, batches: Iterator[pa.RecordBatch]) -> lance.FragmentMetadata:
    first = next(batches)
    # Given the pinned dataset, Lance takes field ids and the file version from it.
    (fragment,) = lance.fragment.write_fragments(
        pa.RecordBatchReader.from_batches(first.schema, chain([first], batches)),
        snapshot.dataset,
        mode="append",
        max_rows_per_file=(1 << 32) - 1,
        max_bytes_per_file=1 << 62,
        storage_options=snapshot.table.storage_options,
    )
    return fragment


def _locality_order(shuffle: Shuffle, block: pa.Table) -> Array:
    keys = sorted_runs.keys_of(block)
    order = np.argsort(keys, kind="stable")
    ranks = keys[order] >> np.uint64(shuffle.row_bits)
    vectors = _vectors(block, shuffle.snapshot.fields[shuffle.key.field].names)
    for start, stop in pairwise(run_bounds(ranks).tolist()):
        if ranks[start] < shuffle.key.partitions:  # the rest have no vector to go by
            rows = order[start:stop]
            points = as_points(vectors.take(rows, axis=0), shuffle.key.metric)
            order[start:stop] = rows[order_points(points)]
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


def gather_places(ranks: RowArray, rows: range, shares: list[tuple[str, int, int]]) -> str:
    """One piece of the address map, checked to give each live row, and no other, one place."""
    places, given = gather(ranks.folder, rows, shares)
    live = ranks.read(rows) != GONE
    if given != np.count_nonzero(live) or not np.array_equal(places != GONE, live):
        raise InvariantError("The new fragments do not hold each row once. Nothing was committed.")
    return save(ranks.folder, places)
