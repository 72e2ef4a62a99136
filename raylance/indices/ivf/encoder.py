"""Indexes fragments with an IVF_FLAT, IVF_SQ, IVF_PQ or IVF_RQ segment's model, as Lance would.

Tasks encode spans of rows into pieces that are sorted by partition, and one task joins those.
"""

import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from pyroaring import AbstractBitMap

from raylance.format import protos
from raylance.indices.codec import codec_for
from raylance.indices.ivf.files import ROW_ID, VectorFiles, known_files
from raylance.indices.ivf.model import VectorModel
from raylance.indices.kinds import kind_of
from raylance.kernels.arrays import Array, offsets_of, pack, stable_order
from raylance.kernels.code_layouts import by_partition
from raylance.kernels.kmeans import one_blas_thread
from raylance.kernels.range_bounds import task_size
from raylance.runtime.engine import Engine
from raylance.storage.location import Location, in_parallel
from raylance.table.scans import Span
from raylance.table.segments import Segment
from raylance.table.snapshot import Snapshot
from raylance.table.vectors import VectorColumn

_BATCH_BYTES, _WINDOW_BYTES = 2 << 20, 32 << 20
_LEAST_TASK_BYTES, _MOST_TASK_BYTES = 4 << 20, 2 << 30
_ENTRY_COPIES = 4
"""A task holds its entries twice, beside their order and the batches that it reads."""


@dataclass(frozen=True)
class _Piece:
    file: Location
    bounds: Array
    """The entry at which each partition starts, and where the last one ends."""


def can_encode(snapshot: Snapshot, reference: Segment) -> bool:
    """Whether `encode_segment` can index rows for this segment. Otherwise Lance does."""
    if not kind_of(reference).is_vector or codec_for(reference) is None:
        return False
    files, column = known_files(reference.folder), VectorColumn.of(snapshot, reference.fields[0])
    if not column or column.dtype != files.centroids.dtype or column.dtype == np.uint8:
        return False
    if files.index_type == "IVF_PQ":
        return bool(files.quantizer.get("transposed")) or files.has_early_codebook
    if files.index_type == "IVF_SQ":
        return bool(files.quantizer["num_bits"] == 8)
    if files.index_type == "IVF_RQ":
        settings = [files.quantizer.get(name) for name in ("rotation_type", "query_estimator")]
        return (
            settings == ["fast", "raw_query"] and files.quantizer["code_dim"] == column.dimensions
        )
    return files.index_type == "IVF_FLAT" and _entry_type(files)["flat"].base == column.dtype


def encode_segment(
    engine: Engine,
    snapshot: Snapshot,
    reference: Segment,
    fragments: AbstractBitMap,
    track: Callable[[Segment], None],
    memory_budget: int,
    root: Location | None = None,
) -> Segment:
    """Index the fragments as one segment, below the table's root or below `root`."""
    root, column = root or snapshot.table.root, VectorColumn.of(snapshot, reference.fields[0])
    assert column is not None
    target = _built_at(reference.successor(root, fragments), snapshot.version)
    track(target)
    rows = snapshot.live_rows(fragments)
    spans = column.spans(fragments, _task_rows(engine, column, reference, rows, memory_budget))
    if len(spans) == 1:
        engine.run(_encode_all, column, spans[0], reference.folder, target.folder, memory_budget)
        return target.with_files_listed()
    scratch = reference.successor(root, fragments)
    track(scratch)
    memory = spans[0].rows * _ENTRY_COPIES * known_files(reference.folder).entry_bytes
    calls = ((column, span, reference.folder, scratch.folder, memory_budget) for span in spans)
    pieces = list(engine.map(_encode_piece, calls, memory=memory))
    engine.run(_join_pieces, pieces, reference.folder, target.folder, memory_budget)
    scratch.folder.delete_folder()
    return target.with_files_listed()


def _built_at(segment: Segment, version: int) -> Segment:
    parsed = protos.IndexMetadata.FromString(segment.metadata)
    parsed.dataset_version = version
    return replace(segment, built_at=version, metadata=parsed.SerializeToString())


def _task_rows(
    engine: Engine, column: VectorColumn, reference: Segment, rows: int, budget: int
) -> int:
    entry_bytes = known_files(reference.folder).entry_bytes + 8
    most = min(budget // (_ENTRY_COPIES * entry_bytes), _MOST_TASK_BYTES // column.point_bytes)
    return task_size(rows, engine.cpus, most, _LEAST_TASK_BYTES // column.point_bytes)


def _entry_type(files: VectorFiles) -> np.dtype[np.void]:
    """The type of a record that has an entry's columns."""

    def member(type_: pa.DataType) -> np.dtype[np.generic]:
        values = pa.array([], getattr(type_, "value_type", type_)).to_numpy().dtype
        return np.dtype((values, (type_.list_size,) if pa.types.is_nested(type_) else ()))

    return np.dtype([(field.name, member(field.type)) for field in files.schema])


def _encode(
    column: VectorColumn, span: Span, files: VectorFiles, budget: int
) -> tuple[Array, Array]:
    """The entries in order of partition, and each partition's size."""
    model, count = VectorModel(files, span.rows), 0
    entries = np.empty(span.rows, _entry_type(files))
    partitions = np.empty(span.rows, np.uint32)
    with one_blas_thread(), np.errstate(all="ignore"):
        for ids, vectors in column.read(span, min(_BATCH_BYTES, budget // 32), files.metric):
            rows = slice(count, count := count + len(ids))
            partitions[rows] = model.assign(vectors)
            columns = model.quantize(vectors, partitions[rows])
            for name in files.schema.names:
                entries[name][rows] = ids if name == ROW_ID else columns[name]
    lengths = np.bincount(partitions[:count], minlength=len(files.centroids))
    return entries.take(stable_order(partitions[:count])), lengths


def _encode_all(
    column: VectorColumn, span: Span, reference: Location, target: Location, budget: int
) -> None:
    files = known_files(reference)
    entries, lengths = _encode(column, span, files, budget)
    _write(files, target, [(entries, lengths)], lengths)


def _encode_piece(
    column: VectorColumn, span: Span, reference: Location, scratch: Location, budget: int
) -> _Piece:
    entries, lengths = _encode(column, span, known_files(reference), budget)
    file = scratch / uuid.uuid4().hex
    file.write(pa.py_buffer(entries.view(np.uint8)))
    return _Piece(file, offsets_of(lengths))


def _join_pieces(pieces: list[_Piece], reference: Location, target: Location, budget: int) -> None:
    """Write the pieces as one segment, a window of partitions or one piece's share at a time."""
    files = known_files(reference)
    entry, lengths = _entry_type(files), np.diff(sum(piece.bounds for piece in pieces))

    def read(window: range, pieces: list[_Piece]) -> tuple[Array, Array]:
        def share(piece: _Piece) -> list[Array]:
            bounds = piece.bounds[window.start : window.stop + 1]
            start, size = int(bounds[0]), int(bounds[-1] - bounds[0])
            data = piece.file.read(start * entry.itemsize, size * entry.itemsize)
            return np.split(np.frombuffer(data, np.uint8), (bounds[1:-1] - start) * entry.itemsize)

        partitions = zip(*in_parallel(share, pieces), strict=True)
        joined = np.concatenate([part for parts in partitions for part in parts])
        return joined.view(entry), lengths[window]

    def batches() -> Iterator[tuple[Array, Array]]:
        limit = min(_WINDOW_BYTES, budget // 8)
        for window in pack(lengths * entry.itemsize, limit):
            size = lengths[window].sum() * entry.itemsize
            if size > limit and not files.code_layout:
                holders = [p for p in pieces if p.bounds[window.stop] > p.bounds[window.start]]
                yield from (read(window, [piece]) for piece in holders)
            elif size:
                yield read(window, pieces)

    _write(files, target, batches(), lengths)


def _write(
    files: VectorFiles, target: Location, windows: Iterable[tuple[Array, Array]], lengths: Array
) -> None:
    def column(field: pa.Field, values: Array, sizes: Array) -> pa.Array:
        if (layout := files.code_layout) and layout.column == field.name:
            values = by_partition(layout.from_rows, values, sizes)
        if values.ndim == 1:
            return pa.array(values)
        return pa.FixedSizeListArray.from_arrays(values.ravel(), type=field.type)

    with files.create_like(target, files.file_version, lengths) as writer:
        for entries, sizes in windows:
            if len(entries):
                columns = [column(field, entries[field.name], sizes) for field in files.schema]
                writer.write_batch(pa.table(columns, schema=files.schema))
