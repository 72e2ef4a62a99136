"""IVF segments: merged partition by partition and remapped, with no vector encoded again."""

from array import array
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
from pyroaring import BitMap64

from raylance.errors import InvariantError
from raylance.indices.codec import Codec, Entries, SegmentSpec, Written
from raylance.indices.ivf.files import ROW_ID, VectorFiles, known_files, open_files, vector_files
from raylance.indices.ivf.model import usable
from raylance.indices.remap import BYTES_PER_ID, RowRemapper, Translation, holds_row_ids, translate
from raylance.kernels.arrays import GONE, U64, Array, pack, spans_of, values_of
from raylance.kernels.code_layouts import by_partition
from raylance.kernels.range_bounds import task_size
from raylance.runtime.engine import Engine
from raylance.storage.location import Location
from raylance.table.deletions import deleted_offsets
from raylance.table.properties import has_cold_readers
from raylance.table.row_array import RowArray
from raylance.table.row_ids import live_row_ids
from raylance.table.scans import fetch
from raylance.table.segments import Segment
from raylance.table.snapshot import Snapshot
from raylance.table.vectors import VectorColumn

_IDS_AT_ONCE, _SAMPLE = 1 << 20, 256
_LEAST_TRANSLATED_IDS = 1 << 20
_WINDOW_BYTES = 16 << 20


class VectorCodec(Codec):
    def recognizes(self, segment: Segment) -> bool:
        return segment.version in (0, 1, 2) and open_files(segment.folder) is not None

    def merges(self, segment: Segment) -> bool:
        return not known_files(segment.folder).has_graphs

    def model_id(self, segment: Segment) -> str:
        # Not the version: Lance gives its newest to parts that it builds for an older segment.
        return known_files(segment.folder).model_id

    def write(self, engine: Engine, spec: SegmentSpec) -> Written:
        counts = [known_files(source.segment.folder).entry_count for source in spec.sources]
        most = spec.memory_budget // BYTES_PER_ID
        piece = task_size(sum(counts), engine.cpus, most, _LEAST_TRANSLATED_IDS)
        translations = [
            Translation.of(partial(_read_ids, s.segment.folder), n, piece, s.remapper, spec.scratch)
            for s, n in zip(spec.sources, counts, strict=True)
        ]
        has_one_vector = VectorColumn.of(spec.snapshot, spec.reference.fields[0]) is not None
        new_ids = translate(engine, translations)
        count, has_tombstones = engine.run(_write_files, spec, new_ids)
        if count < sum(spec.snapshot.live_rows(s.remapper.fragments) for s in spec.sources):
            rows = ((s.segment, replace(s.remapper, address_map=None)) for s in spec.sources)
            count += sum(engine.map(_count_rows_without_vector, rows))
        return Written(count if has_one_vector else None, has_tombstones)

    def parts(self, segment: Segment, memory_budget: int) -> list[range]:
        count = known_files(segment.folder).entry_count
        return spans_of(count, memory_budget // (4 * BYTES_PER_ID))

    def entries(self, segment: Segment, part: range) -> Iterator[Entries]:
        yield Entries(known_files(segment.folder).ids(part))


CODEC = VectorCodec()


def check_built_segment(engine: Engine, snapshot: Snapshot, segment: Segment) -> None:
    """Raise if a segment from a builder, which reports no count, lacks a row that has a vector."""
    rows = segment.coverage & snapshot.fragment_ids
    files = vector_files(segment)
    if files and files.entry_count != snapshot.live_rows(rows):
        remapper = RowRemapper(snapshot, rows, holds_row_ids(snapshot, segment))
        engine.run(_count_rows_without_vector, segment, remapper)


def _count_rows_without_vector(segment: Segment, rows: RowRemapper) -> int:
    """Count those of the `rows` that have no entry. Raise if a sample shows one that should."""
    snapshot, files, present = rows.snapshot, known_files(segment.folder), BitMap64()
    for span in spans_of(files.entry_count, _IDS_AT_ONCE):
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


def _read_ids(folder: Location, entries: range) -> U64:
    return known_files(folder).ids(entries)


def _write_files(spec: SegmentSpec, new_ids: list[RowArray]) -> tuple[int, bool]:
    """Write the segment. Return its number of live entries, and whether it has tombstones.

    Holds a window of whole partitions, or a piece of one if its codes are stored by row.
    """
    sources = [known_files(source.segment.folder) for source in spec.sources]
    is_cold = has_cold_readers(spec.snapshot, spec.reference.name)
    first = sources[0].as_full_zip() if is_cold else sources[0]
    sizes = np.sum([np.diff(source.bounds) for source in sources], axis=0)
    lengths = np.zeros(len(sizes), np.int64)
    tombstones = 0
    version = known_files(spec.reference.folder).file_version
    most = max(min(_WINDOW_BYTES, spec.memory_budget // 8) // first.entry_bytes, 1)
    is_by_row = first.code_layout is None
    with first.create_like(spec.target, version, lengths) as writer:
        for window in pack(sizes, most):
            spans = [source.bounds[window.start : window.stop + 1] for source in sources]
            if not (count := sizes[window].sum()):
                continue
            for bounds in _pieces(spans, most) if is_by_row and count > most else [spans]:
                entries, partitions = _read_window(sources, new_ids, bounds)
                ids = entries[ROW_ID].to_numpy()
                if first.has_graphs:  # they refer to entries by position, so none can be dropped
                    tombstones += int(np.count_nonzero(ids == GONE))
                    ids = spec.sources[0].remapper.with_tombstones(ids, int(bounds[0][0]))
                    position = entries.schema.get_field_index(ROW_ID)
                    entries = entries.set_column(position, entries.field(ROW_ID), pa.array(ids))
                kept = np.flatnonzero(ids != GONE)
                lengths[window] += np.bincount(partitions[kept], minlength=len(window))
                if len(sources) > 1 or len(kept) < len(ids):
                    order = kept[np.argsort(partitions[kept], kind="stable")]
                    entries = _rearrange(entries, order, sources, window, lengths[window])
                writer.write_batch(entries)
    return int(lengths.sum()) - tombstones, tombstones > 0


def _pieces(spans: list[Array], most: int) -> Iterator[list[Array]]:
    """One partition's entries, a few of one source at a time."""
    for number, (start, stop) in enumerate(spans):
        for piece in spans_of(int(stop - start), most):
            own = start + np.array([piece.start, piece.stop])
            yield [own * (other == number) for other in range(len(spans))]


def _read_window(
    sources: list[VectorFiles], new_ids: list[RowArray], spans: list[Array]
) -> tuple[pa.Table, Array]:
    """Each source's entries in turn, with their new ids, and each one's partition in the window."""
    tables, partitions = [], []
    for source, ids, bounds in zip(sources, new_ids, spans, strict=True):
        if entries := range(int(bounds[0]), int(bounds[-1])):
            codes = source.read(entries, [name for name in source.schema.names if name != ROW_ID])
            columns = {name: codes[name] for name in codes.column_names}
            tables.append(pa.table({ROW_ID: ids.read(entries), **columns}, sources[0].schema))
            partitions.append(np.repeat(np.arange(len(bounds) - 1), np.diff(bounds)))
    return pa.concat_tables(tables), np.concatenate(partitions)


def _rearrange(
    entries: pa.Table, order: Array, sources: list[VectorFiles], window: range, lengths: Array
) -> pa.Table:
    """Take entries in a new order, though a partition's codes may not be stored row by row."""
    if (layout := sources[0].code_layout) is None:
        return entries.take(order)
    name, encode, decode = layout
    stored = entries[name].combine_chunks()
    before = np.concatenate([np.diff(source.bounds)[window] for source in sources])
    rows = by_partition(decode, stored.flatten().to_numpy().reshape(len(stored), -1), before)
    codes = by_partition(encode, rows.take(order, axis=0), lengths)
    column = pa.FixedSizeListArray.from_arrays(codes.ravel(), type=stored.type)
    position = entries.schema.get_field_index(name)
    return (
        entries.remove_column(position)
        .take(order)
        .add_column(position, entries.field(name), column)
    )
