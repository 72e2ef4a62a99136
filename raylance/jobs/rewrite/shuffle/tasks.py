"""The tasks of a shuffle. Rows travel as tables of sorted runs.

After the carried columns come any `LINEAGE_COLUMNS`; the row's old address, if some columns are
fetched; its weight; and its key.
"""

import io
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import numpy as np
import pyarrow as pa
import xxhash

from raylance.errors import InvariantError, StaleRowsError
from raylance.format import internals
from raylance.jobs.checkpoints import Checkpoint, Workspace
from raylance.jobs.rewrite.shuffle.planner import Split
from raylance.jobs.rewrite.shuffle.row_keys import row_keys
from raylance.jobs.row_sizes.projection import Projection
from raylance.jobs.row_sizes.runner import Read
from raylance.kernels import dictionaries, sorted_runs
from raylance.kernels.arrays import GONE, U64, stable_order
from raylance.kernels.selection import Selection
from raylance.runtime.memory import return_freed_memory
from raylance.storage.location import Location, in_parallel
from raylance.table.row_array import RowArray
from raylance.table.row_ids import LINEAGE_COLUMNS
from raylance.table.scans import scan
from raylance.table.snapshot import Snapshot

Spilled = tuple[str, int, int]
"""A scratch file, and the offset and length of one key range's rows in it."""
KeyBounds = tuple[int | None, int | None]
"""Its first key and the next range's, where there are such bounds."""
Write = Callable[["Shuffle", int, Iterable[list[pa.Table]]], tuple[Any, list[Location]]]
"""Writes a fragment from its key ranges, and returns a result for JSON, and its files."""
_CHECKSUM_BYTES = 8  # which keeps the next stream aligned


@dataclass(frozen=True)
class Shuffle:
    snapshot: Snapshot
    projection: Projection
    ranks: RowArray
    row_bits: int
    """How many bits of its row number break ties in a row's key."""
    write: Write
    workspace: Workspace
    block_bytes: int
    heaviest_row: int
    task_memory: int
    memory_budget: int
    keeps_order: bool = False
    """Whether all ranks are equal, so that rows may be written as they are read."""

    def checkpoint(self, step: str, *inputs: Any) -> Checkpoint[Any]:
        source = (
            self.snapshot.version,
            self.projection.shuffled,
            self.projection.late_materialized,
            self.ranks.files,
        )
        return self.workspace.checkpoint(step, source, *inputs)

    def portable(self, table: pa.Table) -> pa.Table:
        """Format 0.1 has one dictionary for the whole table."""
        return table if self.snapshot.is_legacy else dictionaries.portable(table)


def read_split(shuffle: Shuffle, split: Split, cuts: U64) -> list[pa.Table | int | None]:
    """The split's rows between each pair of cuts, then their count. Holds the split once."""
    runs = list(_sorted_runs(shuffle, split))
    spans = sorted_runs.cut(runs, cuts)
    return [
        *(shuffle.portable(pa.concat_tables(span)) if span else None for span in spans),
        sum(map(len, runs)),
    ]


def _sorted_runs(
    shuffle: Shuffle, split: Split, wanted: KeyBounds = (None, None)
) -> Iterator[pa.Table]:
    """One for each read. The next is under way meanwhile, unless either is a heavy row."""
    with ThreadPoolExecutor(1) as pool:
        ahead = None
        for read, following in zip(split, [*split[1:], None], strict=False):
            rows = ahead.result() if ahead else read_rows(shuffle, read)
            is_small = following and max(read.size, following.size) <= shuffle.block_bytes
            ahead = pool.submit(read_rows, shuffle, following) if following and is_small else None
            if len(rows := _sorted_by_key(shuffle, rows, wanted)):
                yield rows


def read_rows(shuffle: Shuffle, read: Read) -> pa.Table:
    """In the order of the table, with ranks and row numbers already joined into keys."""
    shuffled, space = shuffle.projection.shuffled, shuffle.ranks.space
    extra = [*(LINEAGE_COLUMNS if shuffle.snapshot.has_stable_row_ids else []), "_rowaddr"]
    paths = [*(internals.field_path([name]) for name in shuffled), *extra]
    rows = scan(shuffle.snapshot, read, paths, read.rows).read_all()
    if len(rows) != read.rows:
        raise InvariantError(
            f"Read {len(rows):,} rows of fragments {read.fragments}, not {read.rows:,}."
        )
    numbers = space.numbers(rows["_rowaddr"].to_numpy())
    first = int(numbers.min())
    ranks = shuffle.ranks.read(range(first, int(numbers.max()) + 1))[numbers - first]
    if (ranks == GONE).any():
        raise InvariantError("The scan returned a row that its deletion file names.")
    rows = shuffle.portable(rows.rename_columns([*shuffled, *extra]))
    if not shuffle.projection.late_materialized:
        rows = rows.drop_columns("_rowaddr")
    rows = rows.append_column("_row weight", pa.array(read.weights(shuffle.workspace.scratch)))
    return rows.append_column("_row key", pa.array(row_keys(ranks, numbers, shuffle.row_bits)))


def _sorted_by_key(shuffle: Shuffle, rows: pa.Table, wanted: KeyBounds) -> pa.Table:
    keys = sorted_runs.keys_of(rows)
    order = stable_order(keys >> np.uint64(shuffle.row_bits))
    start, stop = (
        None if key is None else keys[order].searchsorted(np.uint64(key)) for key in wanted
    )
    return Selection.of(rows).take(order[start:stop]).rebuild_unless_whole()


def spill(shuffle: Shuffle, cuts: U64, *inputs: pa.Table | None) -> tuple[str, list[int]]:
    """Sort some key ranges of one round into a scratch file, and tell where each range ends."""
    name, bounds = f"{uuid4().hex}.arrows", [0]
    with (shuffle.workspace.scratch / name).create() as file:
        for tables in sorted_runs.cut(filter(None, inputs), cuts):
            if tables:
                blocks = map(shuffle.portable, in_key_order(shuffle, tables))
                write_stream(file, tables[0].schema, blocks)
            bounds.append(file.tell())
    return name, bounds


def in_key_order(shuffle: Shuffle, tables: list[pa.Table]) -> Iterator[pa.Table]:
    for group in sorted_runs.groups(tables, shuffle.block_bytes, shuffle.row_bits):
        order = np.argsort(sorted_runs.keys_of(group), kind="stable")
        yield from sorted_runs.blocks(Selection(group, order), shuffle.block_bytes)


def write_from_memory(
    shuffle: Shuffle, number: int, checkpoint: Checkpoint[Any], cuts: U64, *inputs: pa.Table | None
) -> Any:
    ranges = sorted_runs.cut(filter(None, inputs), cuts)
    return checkpoint.get(lambda: shuffle.write(shuffle, number, ranges))


def write_from_table(
    shuffle: Shuffle, number: int, checkpoint: Checkpoint[Any], reads: list[tuple[KeyBounds, Split]]
) -> Any:
    """Holds one key range at a time, or one read if rows keep their order."""

    def ranges() -> Iterator[list[pa.Table]]:
        for wanted, split in reads:
            return_freed_memory()
            runs = _sorted_runs(shuffle, split, wanted)
            if shuffle.keeps_order:
                yield from ([run] for run in runs)
            else:
                yield from _lent(list(runs))

    return checkpoint.get(lambda: shuffle.write(shuffle, number, ranges()))


def write_from_scratch(
    shuffle: Shuffle, number: int, checkpoint: Checkpoint[Any], spilled: list[list[Spilled]]
) -> Any:
    """Holds one key range at a time."""

    def read(share: Spilled) -> pa.Table:
        name, offset, length = share
        return read_stream(shuffle.workspace.scratch / name, offset, length)

    def ranges() -> Iterator[list[pa.Table]]:
        for shares in spilled:
            return_freed_memory()
            yield from _lent(in_parallel(read, shares))

    return checkpoint.get(lambda: shuffle.write(shuffle, number, ranges()))


def _lent(tables: list[pa.Table]) -> Iterator[list[pa.Table]]:
    """The writer's loop would hold on to one key range while the next is read."""
    yield tables
    tables.clear()


class _Summing(io.RawIOBase):
    """Passes bytes on to a file, and keeps their checksum."""

    def __init__(self, file: pa.NativeFile) -> None:
        self.file, self.checksum = file, xxhash.xxh3_64()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.checksum.update(data)
        return int(self.file.write(data))


def write_stream(file: pa.NativeFile, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    with pa.ipc.new_stream(sink := _Summing(file), schema) as writer:
        for table in tables:
            writer.write_table(table)
    file.write(sink.checksum.digest())


def read_stream(file: Location, offset: int, length: int) -> pa.Table:
    """A damaged file is deleted, which voids its checkpoint, so the next attempt writes it anew."""
    content = file.read(offset, length)
    stream, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:].to_pybytes()
    if checksum != xxhash.xxh3_64_digest(stream):
        file.delete()
        raise StaleRowsError("a scratch file was damaged")
    return pa.ipc.open_stream(stream).read_all()
