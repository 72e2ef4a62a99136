"""Publishes rewritten rows and their index segments in one version."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import lance
from lance import LanceOperation
from pyroaring import AbstractBitMap, BitMap, FrozenBitMap

from raylance.commit.carried_deletions import CarriedDeletions
from raylance.commit.changes import Baseline, DeletionReader
from raylance.commit.transaction import Operation, commit
from raylance.errors import CommitOutcomeUnknownError, StaleIndexError, StaleRowsError, with_retries
from raylance.indices.moves import AddressMap, holds_row_ids
from raylance.table.deletions import deletion_file
from raylance.table.location import Location, missing
from raylance.table.opening import refuse_unknown_features
from raylance.table.row_ids import empty_fragment
from raylance.table.segments import Segment, coverage_of
from raylance.table.snapshot import Snapshot, Table

_FILES_GONE = "a cleanup removed files that were not yet committed"


@dataclass(frozen=True)
class Swap:
    """A segment with entries for all new fragments, to take the place of one old segment."""

    heir: str
    heir_coverage: FrozenBitMap
    """The heir's live fragments. The new segment also speaks for those outside the rewrite."""
    segment: Segment
    version: int
    """The table version that its entries were filtered by."""
    has_tombstones: bool

    def is_current(self, latest: Snapshot, old: AbstractBitMap, reader: DeletionReader) -> bool:
        heirs = [s for s in latest.indices.get(self.segment.name, ()) if s.uuid == self.heir]
        live = latest.fragment_ids
        if not heirs or heirs[0].coverage & live != self.heir_coverage & live:
            return False
        try:
            earlier = latest.table.at(self.version)
            came_back = (old & live) - earlier.fragment_ids
            return not (
                came_back or reader.rows_returned(earlier, latest, old | self.heir_coverage)
            )
        except (OSError, ValueError):
            if latest.table.has_version(self.version):
                raise
            return False


@dataclass(frozen=True)
class Rewrite:
    table: Table
    baseline: Baseline
    address_map: AddressMap
    fragments: list[lance.FragmentMetadata]
    """With their reserved ids."""
    swaps: list[Swap]
    may_be_wasteful: bool

    @property
    def files(self) -> list[Location]:
        data = [self.table.root / "data" / f.files[0].path for f in self.fragments]
        return [*data, *(file for swap in self.swaps for file in swap.segment.files)]

    def fragments_in(self, snapshot: Snapshot) -> list[lance.FragmentMetadata]:
        """The new fragments that this version has. They identify the commit."""
        ours = {fragment.id: fragment.files[0].path for fragment in self.fragments}
        found = [snapshot.fragments[id_] for id_ in ours if id_ in snapshot.fragment_ids]
        return [f for f in found if any(file.path == ours[f.id] for file in f.files)]

    def files_in(self, snapshot: Snapshot) -> list[Location]:
        fragments = self.fragments_in(snapshot)
        listed = {segment.uuid for segment in snapshot.segments}
        swaps = [swap for swap in self.swaps if swap.segment.uuid in listed]
        deletions = [deletion_file(snapshot, f) for f in fragments if f.deletion_file]
        return [*replace(self, fragments=fragments, swaps=swaps).files, *deletions]


def check_rows(baseline: Baseline, latest: Snapshot, may_be_wasteful: bool) -> None:
    refuse_unknown_features(latest)
    if reason := baseline.why_void(latest) or (
        not may_be_wasteful and baseline.why_wasteful(latest)
    ):
        raise StaleRowsError(reason)


def is_reserved(latest: Snapshot, first: int, last: int) -> bool:
    """Whether ids that we reserved are still ours. A restore or an overwrite may reset them."""
    taken = latest.fragment_ids.range_cardinality(first, last + 1)
    return bool(latest.manifest.max_fragment_id >= last and not taken)


def rewrite_groups(
    latest: Snapshot, old: AbstractBitMap, anchor: int, new: list[lance.FragmentMetadata]
) -> list[LanceOperation.RewriteGroup]:
    """One group for each fragment, since a group may not mix those of different segments.

    The segments that cover the anchor come to cover all new fragments.
    """
    return [
        LanceOperation.RewriteGroup([latest.fragments[id_]], new if id_ == anchor else [])
        for id_ in old
    ]


def publish(rewrite: Rewrite, claim: Callable[[list[Location]], None]) -> int:
    """Commit the rewrite, rebased on whatever others have done, and return its version.

    `claim` is told of the deletion files, since those of attempts that lost must be deleted later.
    """
    rebase = _Rebase(rewrite)
    try:
        # The slow first pass, outside the window in which another writer can get in first.
        if rebase.prepare(rewrite.table.latest()) and missing(rewrite.files):
            raise StaleRowsError(_FILES_GONE)
        landed = commit(rewrite.table, rebase.prepare)
        if rebase.before and with_retries(missing, rewrite.files_in(landed)):
            _undo(rewrite, rebase.before)
            raise StaleRowsError(_FILES_GONE)
    finally:
        with suppress(OSError):  # an orphan is better than hiding how the commit ended
            claim(rebase.deletions.files)
    return landed.version


class _Rebase:
    def __init__(self, rewrite: Rewrite) -> None:
        self.rewrite, self.reader = rewrite, DeletionReader()
        self.deletions = CarriedDeletions(
            rewrite.baseline, rewrite.address_map, rewrite.fragments, self.reader
        )
        self.before: Snapshot | None = None

    def prepare(self, latest: Snapshot) -> Operation | None:
        rewrite, address_map = self.rewrite, self.rewrite.address_map
        if rewrite.fragments_in(latest):
            return None
        check_rows(rewrite.baseline, latest, rewrite.may_be_wasteful)
        if not is_reserved(latest, address_map.first_fragment, address_map.tombstone):
            raise StaleIndexError("a restore released the reserved fragment ids")
        old = address_map.old_fragments & latest.fragment_ids
        swaps, anchor = self._match_indices(latest, old)
        fragments, self.before = self.deletions.apply(latest), latest
        buries = any(swap.has_tombstones for swap in swaps)
        tombstone = [empty_fragment(latest, address_map.tombstone)] if buries else []
        groups = rewrite_groups(latest, old, anchor, [*fragments, *tombstone])
        # Naming an heir's other fragments makes a compaction of them a conflict.
        inherited = BitMap.union(BitMap(), *(swap.heir_coverage for swap in swaps))
        outside = [latest.fragments[id_] for id_ in (inherited & latest.fragment_ids) - old]
        groups += [LanceOperation.RewriteGroup([fragment], [fragment]) for fragment in outside]
        return LanceOperation.Rewrite(groups, [_rewritten_index(swap) for swap in swaps])

    def _match_indices(self, latest: Snapshot, old: FrozenBitMap) -> tuple[list[Swap], int]:
        """The swaps that keep every index whole, and a fragment that all their heirs cover."""
        ours = {swap.segment.name: swap for swap in self.rewrite.swaps}
        swaps, anchors = [], old
        for name, segments in latest.indices.items():
            if not coverage_of(segments) & old or follows_rewrite(latest, segments, old):
                continue
            swap = ours.get(name)
            if not swap or not swap.is_current(
                latest, self.rewrite.address_map.old_fragments, self.reader
            ):
                raise StaleIndexError(f"index {name} was built, merged or replaced")
            swaps.append(swap)
            anchors &= swap.heir_coverage
        if not anchors:
            raise StaleIndexError("the fragments that all indices covered were deleted")
        return swaps, anchors.min()


def follows_rewrite(snapshot: Snapshot, segments: tuple[Segment, ...], old: AbstractBitMap) -> bool:
    """Whether one segment has the stable ids of all these rows, and so needs no new files."""
    return any(holds_row_ids(snapshot, s) and old <= s.coverage for s in segments)


def _rewritten_index(swap: Swap) -> LanceOperation.RewrittenIndex:
    new = swap.segment
    return LanceOperation.RewrittenIndex(
        swap.heir, new.uuid, new.type_url, new.details, new.version
    )


def _undo(rewrite: Rewrite, before: Snapshot) -> None:
    """Put the old fragments and segments back: Lance commits files without looking for them."""
    old = [before.fragments[id_] for id_ in rewrite.baseline.fragment_ids & before.fragment_ids]
    swapped = {swap.segment.uuid: swap.heir for swap in rewrite.swaps}

    def restore_rows(latest: Snapshot) -> Operation | None:
        new = rewrite.fragments_in(latest)
        if not new:
            return None
        if sum(f.num_rows for f in new) != sum(f.num_rows for f in old):
            raise CommitOutcomeUnknownError(
                f"A cleanup removed files as they were committed, and rows were deleted since. "
                f"Restore version {before.version}, and repeat the writes after it."
            )
        return LanceOperation.Rewrite([LanceOperation.RewriteGroup(new, old)], [])

    def restore_indices(latest: Snapshot) -> Operation | None:
        ours = [segment for segment in latest.segments if segment.uuid in swapped]
        heirs = [s for s in before.segments if s.uuid in {swapped[new.uuid] for new in ours}]
        restored = [s.to_lance() for s in heirs], [s.to_lance() for s in ours]
        return LanceOperation.CreateIndex(*restored) if ours else None

    commit(rewrite.table, restore_rows)
    commit(rewrite.table, restore_indices)
