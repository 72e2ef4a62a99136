"""Accounts for the rows that a vector segment has no entry for."""

from array import array

import numpy as np
import pyarrow as pa
from pyroaring import BitMap64

from raylance.engine import Engine
from raylance.errors import InvariantError
from raylance.indices.moves import Moves, holds_row_ids
from raylance.indices.vector_files import known_files, open_files
from raylance.indices.vector_model import usable
from raylance.kernels.arrays import U64, spans_of
from raylance.kernels.row_sets import values_of
from raylance.table.deletions import deleted_offsets
from raylance.table.row_ids import live_row_ids
from raylance.table.scans import fetch
from raylance.table.segments import Segment
from raylance.table.snapshot import Snapshot
from raylance.table.vectors import VectorColumn

_IDS_AT_ONCE, _SAMPLE = 1 << 20, 256


def check_built_segment(engine: Engine, snapshot: Snapshot, segment: Segment) -> None:
    """Raise if a segment from a builder, which reports no count, lacks a row that has a vector."""
    rows = segment.coverage & snapshot.fragment_ids
    files = open_files(segment.folder) if segment.kind == "vector" else None
    if files and files.bounds[-1] != snapshot.live_rows(rows):
        moves = Moves(snapshot, rows, holds_row_ids(snapshot, segment))
        engine.run(count_rows_without_vector, segment, moves)


def count_rows_without_vector(segment: Segment, rows: Moves) -> int:
    """Count those of the `rows` that have no entry. Raise if a sample shows one that should."""
    snapshot, files, present = rows.snapshot, known_files(segment.folder), BitMap64()
    for span in spans_of(int(files.bounds[-1]), _IDS_AT_ONCE):
        present |= _bitmap(rows(files.ids(span)))
    absent = BitMap64()
    for id_ in rows.fragments:
        if rows.by_row_id:
            live = live_row_ids(snapshot, id_)
        else:
            offsets = deleted_offsets(snapshot, id_).flip(0, snapshot.fragments[id_].physical_rows)
            live = np.uint64(id_ << 32) | values_of(offsets)
        absent |= _bitmap(live) - present
    column = VectorColumn.of(snapshot, segment.fields[0])
    if absent and column:
        ids = np.array(absent.to_array()[:: -(-len(absent) // _SAMPLE)], np.uint64)
        if rows.by_row_id:
            ids = np.sort(snapshot.dataset.get_row_addresses(pa.array(ids)).to_numpy())
        sample = fetch(snapshot, ids, [column.path]).column(0).combine_chunks()
        if len(usable(column.indexable(sample, files.metric)[1])):
            raise InvariantError(
                f"Index {segment.name} would lack entries for some of {len(absent):,} rows, so it "
                "was not committed. Run `raylance verify`: its present segments may be damaged."
            )
    return len(absent)


def _bitmap(ids: U64) -> BitMap64:
    return BitMap64(array("Q", np.sort(ids).tobytes()))
