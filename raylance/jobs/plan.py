"""Plans a recluster from one pinned version. Nothing here writes."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from pyroaring import FrozenBitMap

from raylance.errors import InvalidInputError, UnsupportedTableError
from raylance.indices.assembly import largest
from raylance.indices.registry import codec_for
from raylance.indices.vector_files import known_files
from raylance.table import internals, record
from raylance.table.opening import find_field, refuse_unknown_features
from raylance.table.row_ids import LINEAGE_COLUMNS
from raylance.table.snapshot import Snapshot
from raylance.units import format_bytes

_SAMPLED_RUNS, _SAMPLED_ROWS = 8, 32
ROWS_IN_A_TASK = 4
"""A task holds this many copies of a row at most: read, sorted, joined to others, and encoded."""
VERSION_SORT_ROWS = 256
"""With stable row ids, this many neighbours at a time are put in order of their versions."""
_BYTES_PER_ROW_ID, _BYTES_PER_VERSION_RUN = 4, 10


@dataclass(frozen=True)
class Request:
    by: str
    memory_budget: int
    shuffle_budget: int | None
    target_rows_per_fragment: int | None
    max_manifest_bytes: int


@dataclass(frozen=True)
class VectorKey:
    field: int
    index: str
    metric: str
    partitions: int
    model: str
    """A digest of the centroids."""


@dataclass(frozen=True)
class Plan:
    request: Request
    snapshot: Snapshot
    fragments: FrozenBitMap
    key: VectorKey
    rows: int
    row_bytes: float
    """Of a decoded row, on average."""
    manifest_bytes: int

    @property
    def decoded_bytes(self) -> int:
        return int(self.rows * self.row_bytes)

    @cached_property
    def stored_bytes(self) -> int:
        return _stored_bytes(self.snapshot) or self.decoded_bytes


@dataclass(frozen=True)
class NoWork:
    reason: str


def plan_recluster(snapshot: Snapshot, request: Request) -> Plan | NoWork:
    refuse_unknown_features(snapshot)
    vectors = [id_ for id_, field in snapshot.fields.items() if _is_vector(field.arrow.type)]
    field = find_field(snapshot, request.by, [snapshot.field_paths[id_] for id_ in vectors])
    if field not in vectors:
        raise InvalidInputError(
            f"Column {snapshot.field_paths[field]} is {snapshot.fields[field].arrow.type}. The key "
            "must be a column with one vector in each row: "
            f"{', '.join(snapshot.field_paths[id_] for id_ in vectors) or 'the table has none'}."
        )
    rows = snapshot.live_rows(snapshot.fragment_ids)
    if not rows:
        return NoWork("the table has no rows")
    key = _vector_key(snapshot, field)
    least, greatest = snapshot.fragment_ids.min(), snapshot.fragment_ids.max()
    for run in record.runs(snapshot):
        has_our_order = run.fields == [field] and run.model == key.model
        if has_our_order and run.first <= least and greatest <= run.last:
            return NoWork(f"the rows are already in order of {snapshot.field_paths[field]}")
    refuse_blobs(snapshot)
    if snapshot.dataset.data_storage_version == "0.1":
        raise UnsupportedTableError(
            "The table has the legacy file format 0.1. Write it anew in format 2.0 or later."
        )
    row_bytes = max(
        sample_row_bytes(snapshot, snapshot.dataset.schema.names), _stored_bytes(snapshot) / rows
    )
    needed = int(ROWS_IN_A_TASK * row_bytes) + 1
    for name in ("memory_budget", "shuffle_budget"):
        if (budget := getattr(request, name)) is not None and budget < needed:
            raise InvalidInputError(
                f"{name}={format_bytes(budget)} is too small for one row of about "
                f"{format_bytes(row_bytes)}. It must be at least {needed:,} bytes."
            )
    manifest_bytes = 0
    if snapshot.has_stable_row_ids:
        check_manifest_size(rows * _BYTES_PER_ROW_ID, request)  # before counting versions
        manifest_bytes = _lineage_bytes(snapshot, rows)
        check_manifest_size(manifest_bytes, request)
    return Plan(request, snapshot, snapshot.fragment_ids, key, rows, row_bytes, manifest_bytes)


def check_manifest_size(size: int, request: Request) -> None:
    if size > request.max_manifest_bytes:
        raise UnsupportedTableError(
            f"Reordered, this table's stable row ids would take about {format_bytes(size)} of its "
            "manifest, which every writer rewrites at every commit. That is more than "
            f"max_manifest_bytes={format_bytes(request.max_manifest_bytes)}; raise it to accept."
        )


def _is_vector(type_: pa.DataType) -> bool:
    return bool(pa.types.is_fixed_size_list(getattr(type_, "storage_type", type_)))


def _vector_key(snapshot: Snapshot, field: int) -> VectorKey:
    path = snapshot.field_paths[field]
    segments = [s for s in snapshot.segments if s.kind == "vector" and s.fields == (field,)]
    if not segments:
        raise InvalidInputError(
            f"Column {path} has no vector index to take the order from. Make one first: "
            f'lance.dataset(uri).create_index({path!r}, "IVF_PQ", num_sub_vectors=...).'
        )
    name = largest(snapshot, segments).name
    model = largest(snapshot, snapshot.indices[name])
    if codec_for(model) is None:
        raise UnsupportedTableError(
            f"Vector index {name} is untrained, or has a layout that raylance does not know. "
            "Build it again with create_index(..., replace=True)."
        )
    files = known_files(model.folder)
    return VectorKey(field, name, files.metric, len(files.centroids), files.centroids_digest)


def refuse_blobs(snapshot: Snapshot) -> None:
    for id_, field in snapshot.fields.items():
        marks = [getattr(field.arrow.type, "extension_name", ""), str(field.arrow.metadata)]
        if any("lance.blob" in mark or "lance-encoding:blob" in mark for mark in marks):
            raise UnsupportedTableError(
                f"Column {snapshot.field_paths[id_]} is a blob column, which raylance cannot move."
            )


def _stored_bytes(snapshot: Snapshot) -> int:
    """Of the live rows. Old writers did not record file sizes, and those files count as 0."""
    return sum(
        sum(file.file_size_bytes or 0 for file in fragment.files)
        * fragment.num_rows
        // max(fragment.physical_rows, 1)
        for fragment in snapshot.fragments.values()
    )


def sample_row_bytes(snapshot: Snapshot, columns: list[str]) -> float:
    """From a few short runs of rows, each of which costs one read for each column."""
    rows = snapshot.live_rows(snapshot.fragment_ids)
    length = int(np.clip((1 << 20) * rows / (_stored_bytes(snapshot) + 1), 1, _SAMPLED_ROWS))
    starts = np.linspace(0, max(rows - length, 0), _SAMPLED_RUNS).astype(np.int64)
    offsets = np.unique(np.minimum(starts[:, None] + np.arange(length), rows - 1))
    paths = [internals.field_path([name]) for name in columns]
    return float(snapshot.dataset.take(offsets.tolist(), paths).nbytes / len(offsets))


def _lineage_bytes(snapshot: Snapshot, rows: int) -> int:
    """Each group of `VERSION_SORT_ROWS` takes two runs for each pair of versions that it draws."""
    counts: Counter[int] = Counter()
    for batch in snapshot.dataset.to_batches(columns=LINEAGE_COLUMNS[1:], batch_size=1 << 20):
        created, updated = (column.to_numpy() for column in batch.columns)
        pairs, times = np.unique(created << np.uint64(32) ^ updated, return_counts=True)
        counts.update(dict(zip(pairs.tolist(), times.tolist(), strict=True)))
    drawn = sum(1 - (1 - times / rows) ** VERSION_SORT_ROWS for times in counts.values())
    runs = 2 * drawn / VERSION_SORT_ROWS if len(counts) > 1 else 0
    return int(rows * (_BYTES_PER_ROW_ID + runs * _BYTES_PER_VERSION_RUN))
