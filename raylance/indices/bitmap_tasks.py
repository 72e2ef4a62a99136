"""The tasks of a bitmap merge: index some fragments, merge a key range, merge the null lists."""

import uuid
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyroaring import BitMap

from raylance.engine import LocalEngine
from raylance.errors import UnsupportedTableError
from raylance.indices import bitmap_file
from raylance.indices.bitmap_file import KEYS, POSTINGS, Layout
from raylance.indices.bitmap_ranges import BYTES_PER_ID, Input, KeyRange
from raylance.indices.moves import Moves
from raylance.kernels.arrays import U64
from raylance.kernels.key_ranks import rank
from raylance.kernels.postings import Pieces, Rule, merge
from raylance.table.location import Location

_READS_AT_ONCE = 4
_MOST_READ_BYTES = 64 << 20  # larger ranges are no faster


@dataclass(frozen=True)
class Limits:
    """Shares of one task's memory budget."""

    budget: int

    @property
    def ids(self) -> int:
        """Decoded at once. With its key, translation and sorted copy, one takes 64 bytes."""
        return max(self.budget // 256, 1)

    @property
    def read_bytes(self) -> int:
        """Of several keys' postings. A merge holds them as read, end to end, and joined."""
        return min(max(self.budget // 8, 1), _MOST_READ_BYTES)

    @property
    def planned_bytes(self) -> int:
        """Of a range. It leaves room, since sizes are estimates."""
        return max(self.read_bytes // 2, 1)


def merge_range(key_range: KeyRange, limits: Limits) -> tuple[pa.Table, int] | None:
    """The keys with their postings, and how many ids those hold. None asks for smaller ranges."""
    keys: list[pa.Array] = []
    sources: list[tuple[Pieces, Rule]] = []
    held = 0
    for input_, table in _read(key_range):
        rule = _rule(input_.moves)
        for batch in table.to_batches():
            pieces = parse(batch[POSTINGS], input_.moves)
            keys.append(batch[KEYS])
            sources.append((pieces, rule))
            held += max(len(pieces.data), BYTES_PER_ID * pieces.id_count if callable(rule) else 0)
        if held > limits.read_bytes and len(rank(pa.concat_arrays(keys))[0]) > 1:
            return None
    distinct, ranks = rank(pa.concat_arrays(keys))
    start = 0
    for own_keys, (pieces, _) in zip(keys, sources, strict=True):
        pieces.rekey(ranks[start : start + len(own_keys)])
        start += len(own_keys)
    merged = merge(sources, limits.ids)
    return pa.table({KEYS: distinct, POSTINGS: merged.postings(len(distinct))}), merged.id_count


def _read(key_range: KeyRange) -> Iterator[tuple[Input, pa.Table]]:
    """Only a few files ahead, so that a range that is too large is noticed in time."""
    with closing(LocalEngine(cpus=_READS_AT_ONCE)) as readers:
        calls = ((input_.file, rows) for input_, rows in key_range)
        tables = readers.map(bitmap_file.read_rows, calls, _READS_AT_ONCE)
        yield from zip((input_ for input_, _ in key_range), tables, strict=True)


def merge_null_lists(inputs: list[Input], limits: Limits) -> bytes:
    sources = (
        (parse(bitmap_file.read_null_lists(input_.file), input_.moves), _rule(input_.moves))
        for input_ in inputs
    )
    return _only_posting(merge(sources, limits.ids))


def index_fragments(
    tail: Moves, field: int, fragments: list[int], layout: Layout, folder: Location, limits: Limits
) -> list[Input]:
    """Write bitmap files for these fragments' rows, under new names so that a retry is safe."""
    written = []
    for values, ids in _scan(tail, field, fragments, limits):
        if tail.address_map is not None:
            ids = tail(ids)
        null_lists = ids[:0]
        if pa.types.is_nested(values.type):
            null_lists = ids[values.is_null().to_numpy(zero_copy_only=False)]
            ids = ids.repeat(pc.list_value_length(values).fill_null(0).to_numpy())
            values = values.flatten()
        keys, ranks = rank(values.cast(layout.key_type))
        postings = Pieces.of_pairs(ranks, ids).postings(len(keys))
        nulls = Pieces.of_pairs(np.zeros(len(null_lists), np.uint32), null_lists)
        file = folder / f"{uuid.uuid4().hex}.lance"
        bitmap_file.write_postings(file, layout, [(keys, postings)], partial(_only_posting, nulls))
        written.append(Input(file, None, len(ids)))
    return written


def _scan(
    tail: Moves, field: int, fragments: list[int], limits: Limits
) -> Iterator[tuple[pa.Array, U64]]:
    """Values and their rows' ids, as many at a time as one sort may take."""
    id_column = "_rowid" if tail.by_row_id else "_rowaddr"
    values: list[pa.Array] = []
    ids: list[U64] = []
    entries = size = 0
    for batch in tail.snapshot.read_column(field, fragments):
        column = batch["value"]
        values.append(column)
        ids.append(batch[id_column].to_numpy())
        entries += max(len(column), len(column.flatten()) if column.type.num_fields else 0)
        size += column.nbytes
        if entries >= limits.ids or size >= limits.read_bytes:
            yield pa.concat_arrays(values), np.concatenate(ids)
            values, ids, entries, size = [], [], 0, 0
    if values:
        yield pa.concat_arrays(values), np.concatenate(ids)


def parse(postings: pa.Array, moves: Moves | None) -> Pieces:
    def whole_fragment(id_: int) -> BitMap:
        if moves is not None and not moves.by_row_id:
            if id_ in moves.snapshot.fragments:
                return BitMap(range(moves.snapshot.fragments[id_].physical_rows))
            if not moves.snapshot.has_pending_remap:
                return BitMap()
        raise UnsupportedTableError(
            f"A bitmap index claims all of fragment {id_} without listing its rows, which Lance's "
            "builders never do. Create the index again."
        )

    return Pieces.parse(postings, whole_fragment)


def _rule(moves: Moves | None) -> Rule:
    return moves.live if moves is not None and moves.only_filters else moves


def _only_posting(pieces: Pieces) -> bytes:
    return bytes(pieces.postings(1)[0].as_py())
