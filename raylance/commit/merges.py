"""Publishes merged index segments."""

from functools import cache

from pyroaring import AbstractBitMap, FrozenBitMap

from raylance.commit.changes import Baseline, DeletionReader, may_have_happened
from raylance.commit.steps import swap_segments
from raylance.commit.transaction import Operation, commit
from raylance.errors import (
    FILES_GONE,
    ROWS_RETURNED,
    VERSION_GONE,
    StaleIndexError,
    files_lost,
    with_retries,
)
from raylance.indices.moves import holds_row_ids
from raylance.table.location import missing
from raylance.table.opening import refuse_unknown_features
from raylance.table.segments import Segment, coverage_of, one_covers
from raylance.table.snapshot import Snapshot, Table


def publish_merges(table: Table, merged: list[Segment], are_parts: bool = False) -> dict[str, str]:
    """Let each segment replace those whose fragments it covered at the version it was built at.

    If they `are_parts` of their indices, one is dropped once another segment has all its rows:
    anybody may then remove its workspace.

    Returns the indices for which that is no longer right, and what interfered.
    """
    stale = {segment.name: FILES_GONE for segment in merged if missing(segment.files)}
    replaced: dict[str, list[Segment]] = {}
    since = cache(lambda version: Since(table.at(version), coverage_of(merged)))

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


class Since:
    """What has happened since the version that some segments were built at."""

    def __init__(self, pinned: Snapshot, covered: AbstractBitMap) -> None:
        covered = pinned.fragment_ids & covered
        self._pinned, self._baseline = pinned, Baseline.of(pinned, covered)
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
        coverage = merged.coverage - self._baseline.rewritten(latest, fields)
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
