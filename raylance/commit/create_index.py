"""Publishes index segments: merged ones, a first index, or an index that replaces an old one."""

from collections.abc import Callable
from functools import cache
from typing import TypeAlias

from pyroaring import AbstractBitMap, FrozenBitMap

from raylance.commit.conflicts import DeletionReader, ReadSet, may_have_happened
from raylance.commit.metadata import swap_segments
from raylance.commit.transaction import Operation, commit
from raylance.errors import FILES_GONE, ROWS_RETURNED, VERSION_GONE, StaleIndexError, files_lost
from raylance.indices.remap import holds_row_ids
from raylance.runtime.retry import with_retries
from raylance.storage.location import missing
from raylance.table.resolve import refuse_unknown_features
from raylance.table.segments import Segment, coverage_of, one_covers
from raylance.table.snapshot import Snapshot, Table

_Rebase: TypeAlias = Callable[[Snapshot], tuple[list[Segment], AbstractBitMap]]
"""Gives the segments to replace in the latest version, and what the new one may claim."""


def publish_merges(table: Table, merged: list[Segment], are_parts: bool = False) -> dict[str, str]:
    """Let each segment replace those whose fragments it covered at the version it was built at.

    If they `are_parts` of their indices, one is dropped once another segment has all its rows:
    anybody may then remove its workspace.

    Returns the indices for which that is no longer right, and what interfered.
    """
    stale = {segment.name: FILES_GONE for segment in merged if missing(segment.files)}
    replaced: dict[str, list[Segment]] = {}
    since = cache(lambda version: ConflictValidation(table.at(version), coverage_of(merged)))

    def rebase(segment: Segment, latest: Snapshot) -> Segment | None:
        rows = segment.coverage & latest.fragment_ids
        try:
            is_part = are_parts and not since(segment.built_at).was_one_segment(segment)
            if is_part and one_covers(latest.indices.get(segment.name, ()), rows):
                raise StaleIndexError(f"index {segment.name} came to cover the same fragments")
            replaced[segment.uuid], coverage = since(segment.built_at).rebase(segment, latest)
            return segment.covering(coverage)
        except StaleIndexError as error:
            stale[segment.name] = str(error)
        except (OSError, ValueError):
            if table.has_version(segment.built_at):
                raise
            stale[segment.name] = VERSION_GONE
        return None

    def prepare(latest: Snapshot) -> Operation | None:
        refuse_unknown_features(latest)
        listed = {segment.uuid for segment in latest.segments}
        due = [s for s in merged if s.name not in stale and s.uuid not in listed]
        added = [new for segment in due if (new := rebase(segment, latest))]
        return swap_segments(added, [old for new in added for old in replaced[new.uuid]])

    def undo(latest: Snapshot) -> Operation | None:
        ours = [s for s in latest.segments if s.uuid in {new.uuid for new in broken}]
        return swap_segments([old for new in ours for old in replaced[new.uuid]], ours)

    landed = commit(table, prepare, rehearse=True)
    committed = {segment.uuid for segment in with_retries(lambda: landed.segments)}
    if broken := [s for s in merged if s.uuid in committed and with_retries(missing, s.files)]:
        if any(s.uuid not in replaced for s in broken):  # an earlier run of this step committed
            raise files_lost(landed.version)
        commit(table, undo)
        stale.update({segment.name: FILES_GONE for segment in broken})
    return stale


class ConflictValidation:
    """What has happened since the version that some segments were built at."""

    def __init__(self, pinned: Snapshot, covered: AbstractBitMap) -> None:
        covered = pinned.fragment_ids & covered
        self._pinned, self._read_set = pinned, ReadSet.of(pinned, covered)
        self._reader = DeletionReader()
        self._deleted = self._reader.read(pinned, covered)

    def was_one_segment(self, merged: Segment) -> bool:
        """Whether it only takes the place of a segment that had dead entries."""
        rows = merged.coverage & self._pinned.fragment_ids
        return one_covers(self._pinned.indices[merged.name], rows)

    def rebase(self, merged: Segment, latest: Snapshot) -> tuple[list[Segment], FrozenBitMap]:
        """The segments that `merged` replaces in the latest version, and what it may claim."""
        name, live, pinned = merged.name, latest.fragment_ids, self._pinned
        uncovered = pinned.fragment_ids - merged.coverage
        sources = {s.uuid for s in pinned.indices[name] if not s.coverage & uncovered}
        present = latest.indices.get(name, ())
        if not {s.uuid for s in pinned.indices[name]} <= {s.uuid for s in present}:
            raise StaleIndexError(f"index {name} was merged, remapped, replaced or dropped")
        if pinned.pending_remaps != latest.pending_remaps:
            raise StaleIndexError("a compaction deferred its index remap")
        # A merge by Lance keeps retired fragments in its coverage, though not their entries.
        came_back = (merged.coverage & live) - pinned.fragment_ids
        if came_back or self._reader.rows_returned(self._deleted, latest):
            raise StaleIndexError(ROWS_RETURNED)
        fields = {id_ for field in merged.fields for id_ in latest.fields[field].family}
        # Fragments that are gone stay in the coverage: Lance then knows to hide their entries.
        coverage = merged.coverage - self._read_set.rewritten(latest, fields)
        replaced = [s for s in present if s.uuid in sources or s.coverage & coverage & live]
        # Lance moves such a segment's coverage along with the rows. They are the rows that we
        # indexed, with the same values, unless a restore came first.
        moved = coverage_of(s for s in present if s.uuid in sources) & live - pinned.fragment_ids
        if moved and holds_row_ids(pinned, merged):
            if may_have_happened(pinned.version, latest, "Restore"):
                raise StaleIndexError(ROWS_RETURNED)
            coverage |= moved
        if (coverage_of(replaced) & live) - coverage:
            raise StaleIndexError(f"index {name} came to cover other fragments")
        return replaced, coverage


def vector_index_on(snapshot: Snapshot, field: int) -> str | None:
    on_field = (s.name for s in snapshot.segments if s.kind == "vector" and s.fields == (field,))
    return next(on_field, None)


def publish_index(pinned: Snapshot, segment: Segment) -> None:
    """Raises StaleIndexError if the segment, built from `pinned`, is no longer right or wanted."""
    (field,) = segment.fields
    read_set, reader = ReadSet.of(pinned), DeletionReader()
    deleted, remaps = reader.read(pinned, pinned.fragment_ids), pinned.pending_remaps

    def rebase(latest: Snapshot) -> tuple[list[Segment], AbstractBitMap]:
        if segment.name in latest.indices or vector_index_on(latest, field):
            raise StaleIndexError("somebody else made an index meanwhile")
        if field not in latest.fields or _type(latest, field) != _type(pinned, field):
            raise StaleIndexError("the column was dropped or cast")
        if latest.pending_remaps != remaps:
            raise StaleIndexError("a compaction deferred its index remap")
        if reader.rows_returned(deleted, latest):
            raise StaleIndexError(ROWS_RETURNED)
        # Fragments that are gone stay in the coverage: Lance then knows to hide their entries.
        return [], segment.coverage - read_set.rewritten(latest, pinned.fields[field].family)

    _publish(pinned, segment, rebase)


def publish_retrained(pinned: Snapshot, segment: Segment) -> None:
    """Make the segment all of its index, or raise StaleIndexError.

    Lance refuses to merge segments of two models, and older clients crash on them.
    """
    since = ConflictValidation(pinned, segment.coverage)

    def rebase(latest: Snapshot) -> tuple[list[Segment], AbstractBitMap]:
        replaced, coverage = since.rebase(segment, latest)
        if len(replaced) < len(latest.indices[segment.name]):
            raise StaleIndexError(f"index {segment.name} took in new rows with its old model")
        return replaced, coverage

    _publish(pinned, segment, rebase)


def _publish(pinned: Snapshot, segment: Segment, rebase: _Rebase) -> None:
    replaced: list[Segment] = []

    def prepare(latest: Snapshot) -> Operation | None:
        refuse_unknown_features(latest)
        if _listed(latest, segment):
            return None
        replaced[:], coverage = rebase(latest)
        # Anybody may then remove the job's workspace, and these files with it.
        if not coverage & pinned.fragment_ids & latest.fragment_ids:
            raise StaleIndexError("every fragment was compacted, rewritten or deleted")
        if missing(segment.files):
            raise StaleIndexError(FILES_GONE)
        return swap_segments([segment.covering(coverage)], replaced)

    def undo(latest: Snapshot) -> Operation | None:
        ours = _listed(latest, segment)
        return swap_segments(replaced if ours else [], ours)

    landed = commit(pinned.table, prepare, rehearse=True)
    if with_retries(missing, segment.files):
        if segment.name in pinned.indices and not replaced:  # an earlier run of this step committed
            raise files_lost(landed.version)
        commit(pinned.table, undo)
        raise StaleIndexError(FILES_GONE)


def _listed(snapshot: Snapshot, segment: Segment) -> list[Segment]:
    return [listed for listed in snapshot.segments if listed.uuid == segment.uuid]


def _type(snapshot: Snapshot, field: int) -> object:
    return snapshot.fields[field].arrow.type
