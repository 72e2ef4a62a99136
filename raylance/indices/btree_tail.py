"""Sort unindexed rows into scratch segments, which then are sources like the others.

Lance's builder cannot extend an index of stable row ids: it writes addresses, in a newer format.
"""

import uuid
from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc
from pyroaring import FrozenBitMap

from raylance.engine import Engine
from raylance.indices.btree_files import Pages, write_pages
from raylance.indices.btree_merge import in_order, task_bytes
from raylance.indices.codec import SegmentSpec
from raylance.indices.moves import Moves
from raylance.kernels.arrays import pack
from raylance.table.location import Location

_LEAST_TASK_ROWS = 1 << 17


def tail_sources(engine: Engine, spec: SegmentSpec, model: Pages) -> Iterator[tuple[Pages, Moves]]:
    if spec.tail is None:
        return
    ids, most_bytes = list(spec.tail.fragments), task_bytes(spec.memory_budget)
    rows = [spec.snapshot.fragments[id_].num_rows for id_ in ids]
    share = min(max(sum(rows) // engine.cpus, _LEAST_TASK_ROWS), most_bytes // model.entry_bytes)
    shares = [
        replace(spec.tail, fragments=FrozenBitMap(ids[span.start : span.stop]))
        for span in pack(rows, share)
    ]
    settings = replace(model, summary=model.summary[:0])
    calls = ((moves, spec.model.fields[0], settings, spec.scratch, most_bytes) for moves in shares)
    for moves, runs in zip(shares, engine.map(_sort_fragments, calls), strict=True):
        yield from ((run, moves) for run in runs)


def _sort_fragments(
    moves: Moves, field: int, model: Pages, scratch: Location, most_bytes: int
) -> list[Pages]:
    runs = []
    for entries in _scan(moves, field, model.schema, most_bytes):
        folder = scratch / uuid.uuid4().hex
        is_null = entries["values"].is_null()
        present = entries.filter(pc.invert(is_null)) if entries["values"].null_count else entries
        ordered = in_order(present["values"], present["ids"])
        parts = [entries.filter(is_null), pa.record_batch([*ordered], schema=model.schema)]
        write_pages(folder, model, [pa.Table.from_batches(parts)])
        runs.append(Pages.open(folder))
    return runs


def _scan(moves: Moves, field: int, schema: pa.Schema, most_bytes: int) -> Iterator[pa.RecordBatch]:
    held: list[pa.RecordBatch] = []
    size = 0
    for batch in moves.snapshot.read_column(field, list(moves.fragments)):
        values = batch["value"].cast(schema.field(0).type)
        ids = batch["_rowid" if moves.by_row_id else "_rowaddr"]
        held.append(pa.record_batch([values, ids], schema=schema))
        size += held[-1].nbytes
        if size > most_bytes:
            yield pa.concat_batches(held)
            held, size = [], 0
    if held:
        yield pa.concat_batches(held)
