"""Decides which small segments Lance builds from the rows, where we would merge or remap files."""

from pyroaring import AbstractBitMap

from raylance.format import internals
from raylance.indices.codec import file_names, reference_segment
from raylance.indices.kinds import kind_of
from raylance.indices.lance_builder import SegmentBuilder
from raylance.indices.segment_writer import segment_bytes
from raylance.table.segments import Segment
from raylance.table.snapshot import Snapshot

BITMAP_ROWS, _BITMAP_BYTES = 250_000, 16 << 20
"""Lance builds so many in less time than numba takes to load, let alone to compile."""
FEW_ROWS, _FULL_TEXT_BYTES = 16_384, 2 << 20
"""So few rows are indexed again in less time than the requests for a step of their own take."""


def quick_reference(builder: SegmentBuilder, name: str, rows: AbstractBitMap) -> Segment | None:
    """The index's reference segment, if it is best to have Lance index these fragments anew."""
    snapshot = builder.snapshot
    reference = reference_segment(snapshot, snapshot.indices[name])
    kind = kind_of(reference)
    if kind.is_compiled:
        most_rows, most_bytes = BITMAP_ROWS, _BITMAP_BYTES
    elif kind.is_full_text and builder.engine.local_scratch:
        most_rows, most_bytes = FEW_ROWS, _FULL_TEXT_BYTES
    else:
        return None
    count = snapshot.live_rows(rows)
    most_bytes = min(most_bytes, builder.memory_budget // 32)
    fits = count <= most_rows and segment_bytes(snapshot, name, count) <= most_bytes
    return reference if fits and _lance_keeps_format(snapshot, reference) else None


def _lance_keeps_format(snapshot: Snapshot, reference: Segment) -> bool:
    """Whether Lance builds today what this segment is: its format version, and its files'."""
    if snapshot.is_legacy or snapshot.has_pending_remap or snapshot.needs_migration:
        return False
    if internals.branch(snapshot.dataset) or not reference.to_lance().created_at:
        return False
    if (since := kind_of(reference).addresses_since) is None:
        return reference.version > 0  # for full text, Lance takes both from the reference
    if reference.version != (since if snapshot.has_stable_row_ids else since - 1):
        return False
    versions = {(reference.folder / name).lance_version() for name in file_names(reference)}
    return versions == {snapshot.dataset.data_storage_version}
