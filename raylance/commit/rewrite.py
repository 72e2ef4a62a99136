"""Publishes rewritten rows and their index segments in one version."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from operator import call
from typing import Any

import lance
import numpy as np
from lance import LanceOperation
from pyroaring import AbstractBitMap, BitMap, FrozenBitMap

from raylance.commit.conflicts import DeletionReader, ReadSet
from raylance.commit.metadata import is_reserved, rewrite_groups
from raylance.commit.rollback import undo_rewrite
from raylance.commit.transaction import Operation, commit
from raylance.errors import (
    FILES_GONE,
    ROWS_RETURNED,
    StaleColumnsError,
    StaleIndexError,
    StaleRowsError,
    files_lost,
)
from raylance.indices.remap import RowAddressMap, holds_row_ids
from raylance.kernels.arrays import (
    GONE,
    bitmap_of,
    high_halves,
    low_halves,
    run_bounds,
    union_of,
    values_of,
)
from raylance.runtime.retry import with_retries
from raylance.storage.location import Location, in_parallel, missing
from raylance.table.deletions import deletion_file, with_deletions
from raylance.table.resolve import refuse_unknown_features
from raylance.table.row_ids import empty_fragment
from raylance.table.segments import Segment, coverage_of
from raylance.table.snapshot import Snapshot, Table


@dataclass(frozen=True)
class SegmentSwap:
    """A segment with entries for all new fragments, to take the place of one old segment."""

    replaced: str
    replaced_coverage: FrozenBitMap
    """The heir's live fragments. The new segment also speaks for those outside the rewrite."""
    segment: Segment
    deleted: dict[int, BitMap]
    """For each fragment that it was made from, the rows that it may have no entries for."""
    has_tombstones: bool

    def is_current(self, latest: Snapshot, old: AbstractBitMap, reader: DeletionReader) -> bool:
        replaced_segments = [
            s for s in latest.indices.get(self.segment.name, ()) if s.uuid == self.replaced
        ]
        live = latest.fragment_ids
        return (
            any(
                replaced.coverage & live == self.replaced_coverage & live
                for replaced in replaced_segments
            )
            and all(id_ in self.deleted for id_ in old & live)
            and not reader.rows_returned(self.deleted, latest)
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "heir": self.replaced,
            "coverage": list(self.replaced_coverage),
            "segment": self.segment.to_text(),
            "deleted": [(id_, rows.serialize().hex()) for id_, rows in self.deleted.items()],
            "tombstones": self.has_tombstones,
        }

    @staticmethod
    def from_json(saved: dict[str, Any], table: Table) -> "SegmentSwap":
        return SegmentSwap(
            saved["heir"],
            FrozenBitMap(saved["coverage"]),
            Segment.from_text(saved["segment"], table.root),
            {id_: BitMap.deserialize(bytes.fromhex(rows)) for id_, rows in saved["deleted"]},
            saved["tombstones"],
        )


@dataclass(frozen=True)
class Rewrite:
    table: Table
    read_set: ReadSet
    address_map: RowAddressMap
    fragments: list[lance.FragmentMetadata]
    """With their reserved ids."""
    swaps: list[SegmentSwap]
    may_be_wasteful: bool
    blob_files: Sequence[Location] = ()
    """A cleanup can remove one of these and spare the data file that names it."""

    @property
    def files(self) -> list[Location]:
        data = [self.table.root / "data" / file.path for f in self.fragments for file in f.files]
        return [
            *data,
            *self.blob_files,
            *(file for swap in self.swaps for file in swap.segment.files),
        ]

    def fragments_in(self, snapshot: Snapshot) -> list[lance.FragmentMetadata]:
        """The new fragments that this version has. They identify the commit."""
        ours = {f.id: {file.path for file in f.files} for f in self.fragments}
        found = [snapshot.fragments[id_] for id_ in ours if id_ in snapshot.fragment_ids]
        return [f for f in found if any(file.path in ours[f.id] for file in f.files)]

    def files_in(self, snapshot: Snapshot) -> list[Location]:
        fragments = self.fragments_in(snapshot)
        listed = {segment.uuid for segment in snapshot.segments}
        swaps = [swap for swap in self.swaps if swap.segment.uuid in listed]
        deletions = [deletion_file(snapshot, f) for f in fragments if f.deletion_file]
        blobs = self.blob_files if len(fragments) == len(self.fragments) else ()
        return [
            *replace(self, fragments=fragments, swaps=swaps, blob_files=blobs).files,
            *deletions,
        ]


def check_rows(read_set: ReadSet, latest: Snapshot, may_be_wasteful: bool) -> None:
    refuse_unknown_features(latest)
    if reason := read_set.why_void(latest) or (
        not may_be_wasteful and read_set.why_wasteful(latest)
    ):
        raise StaleRowsError(reason)


def publish(rewrite: Rewrite, track: Callable[[list[Location]], None]) -> int:
    """Commit the rewrite, rebased on whatever others have done, and return its version.

    `track` is told of the deletion files, since those of attempts that lost must be deleted later.
    """
    rebase = _Rebase(rewrite)

    def undo(landed: Snapshot) -> None:
        if rebase.before is None:  # an earlier run of this step committed
            raise files_lost(landed.version)
        old = rewrite.read_set.fragment_ids & rebase.before.fragment_ids
        swapped = {swap.segment.name for swap in rewrite.swaps}
        undo_rewrite(rebase.before, landed, old, rewrite.fragments_in(landed), swapped)

    try:
        landed = commit(rewrite.table, rebase.prepare, rehearse=True, undo=undo)
        if with_retries(lambda: missing(rewrite.files_in(landed))):
            undo(landed)
            raise StaleRowsError(FILES_GONE)
    finally:
        with suppress(OSError):  # an orphan is better than hiding how the commit ended
            track(rebase.deletions.files)
    return landed.version


class _Rebase:
    def __init__(self, rewrite: Rewrite) -> None:
        self.rewrite, self.reader = rewrite, DeletionReader()
        self.deletions = RemappedDeletions(
            rewrite.read_set, rewrite.address_map, rewrite.fragments, self.reader
        )
        self.before: Snapshot | None = None

    def prepare(self, latest: Snapshot) -> Operation | None:
        rewrite, address_map = self.rewrite, self.rewrite.address_map
        if rewrite.fragments_in(latest):
            self.before = None  # we no longer know which version it was made from
            return None
        old = address_map.old_fragments & latest.fragment_ids
        # The two reads that the checks need, in one round trip.
        in_parallel(call, [lambda: latest.segments, lambda: self.reader.read(latest, old)])
        check_rows(rewrite.read_set, latest, rewrite.may_be_wasteful)
        if reason := rewrite.read_set.why_patch(latest, self.reader):
            raise StaleColumnsError(reason)
        if not is_reserved(latest, address_map.first_fragment, address_map.tombstone):
            raise StaleIndexError("a restore released the reserved fragment ids")
        swaps, host = self._match_indices(latest, old)
        if self.before is None and missing(rewrite.files):
            raise StaleRowsError(FILES_GONE)
        fragments, self.before = self.deletions.apply(latest), latest
        fragments = [  # Lance calls a file corrupt once all its columns are dropped
            replace(f, files=[file for file in f.files if latest.fields.keys() & file.fields])
            for f in fragments
        ]
        has_tombstones = any(swap.has_tombstones for swap in swaps)
        tombstone = [empty_fragment(latest, address_map.tombstone)] if has_tombstones else []
        groups = rewrite_groups(latest, old, host, [*fragments, *tombstone])
        outside, unaffected = _guarded(latest, old, swaps)
        groups += [LanceOperation.RewriteGroup([fragment], [fragment]) for fragment in outside]
        indices = [_rewritten_index(swap.replaced, swap.segment) for swap in swaps]
        indices += [_rewritten_index(segment.uuid, segment) for segment in unaffected]
        return LanceOperation.Rewrite(groups, indices)

    def _match_indices(self, latest: Snapshot, old: FrozenBitMap) -> tuple[list[SegmentSwap], int]:
        """The swaps that keep every index whole, and a fragment that all their heirs cover."""
        ours = {swap.segment.name: swap for swap in self.rewrite.swaps}
        swaps, hosts = [], old
        for name, segments in latest.indices.items():
            if not coverage_of(segments) & old or follows_rewrite(latest, segments, old):
                continue
            swap = ours.get(name)
            if not swap or not swap.is_current(
                latest, self.rewrite.address_map.old_fragments, self.reader
            ):
                raise StaleIndexError(f"index {name} was built, merged or replaced")
            swaps.append(swap)
            hosts &= swap.replaced_coverage
        if not hosts:
            raise StaleIndexError("the fragments that all indices covered were deleted")
        return swaps, hosts.min()


def follows_rewrite(snapshot: Snapshot, segments: tuple[Segment, ...], old: AbstractBitMap) -> bool:
    """Whether one segment has the stable ids of all these rows, and so needs no new files."""
    return any(holds_row_ids(snapshot, s) and old <= s.coverage for s in segments)


def _guarded(
    latest: Snapshot, old: FrozenBitMap, swaps: list[SegmentSwap]
) -> tuple[list[lance.FragmentMetadata], list[Segment]]:
    """The heirs' other fragments, which are named so that a compaction of them is a conflict.

    With stable row ids, Lance takes a named fragment from each segment of addresses that is not
    swapped. So those come second, to be swapped for themselves.
    """
    outside = union_of(swap.replaced_coverage for swap in swaps) & latest.fragment_ids
    outside -= old | FrozenBitMap([0])  # Lance would give fragment 0 another id
    replaced_segments = {swap.replaced for swap in swaps}
    others = [
        segment
        for segments in (latest.indices.values() if latest.has_stable_row_ids else ())
        for segment in segments
        if segment.uuid not in replaced_segments and not holds_row_ids(latest, segment)
    ]
    # A swap would look for a parent table's segment in this one.
    outside -= coverage_of(s for s in others if s.folder.root != latest.table.uri)
    return [latest.fragments[id_] for id_ in outside], [s for s in others if s.coverage & outside]


def _rewritten_index(replaced: str, new: Segment) -> LanceOperation.RewrittenIndex:
    return LanceOperation.RewrittenIndex(replaced, new.uuid, new.type_url, new.details, new.version)


class RemappedDeletions:
    """Each call does only what is new since the last, which keeps a commit's window short."""

    def __init__(
        self,
        read_set: ReadSet,
        address_map: RowAddressMap,
        fragments: list[lance.FragmentMetadata],
        reader: DeletionReader,
    ) -> None:
        self._read_set, self._address_map, self._reader = read_set, address_map, reader
        self._written = fragments
        self.files: list[Location] = []
        """Every deletion file that was written, superseded ones included."""
        self._start_over()

    def _start_over(self) -> None:
        self._fragments = {fragment.id: fragment for fragment in self._written}
        self._old_offsets = {state.id: BitMap() for state in self._read_set.fragments}
        self._new_offsets = {id_: BitMap() for id_ in self._fragments}
        self._unsaved: set[int] = set()
        self._never_copied = 0

    def apply(self, latest: Snapshot) -> list[lance.FragmentMetadata]:
        """The new fragments, less the rows that `latest` no longer has at their old addresses."""
        deleted = self._reader.read(latest, self._read_set.fragment_ids & latest.fragment_ids)
        for state in self._read_set.fragments:
            if state.id not in deleted:
                deleted[state.id] = BitMap(range(state.rows))
        if any(not seen <= deleted[id_] for id_, seen in self._old_offsets.items()):
            self._start_over()
        self._translate(deleted)
        if self._never_copied != sum(state.deleted for state in self._read_set.fragments):
            raise StaleRowsError(ROWS_RETURNED)
        for fragment in in_parallel(lambda id_: self._save(latest, id_), self._unsaved):
            self._fragments[fragment.id] = fragment
        self._unsaved.clear()
        return list(self._fragments.values())

    def _translate(self, deleted: dict[int, BitMap]) -> None:
        for id_, offsets in deleted.items():
            if not (fresh := offsets - self._old_offsets[id_]):
                continue
            moved = np.sort(self._address_map(np.uint64(id_ << 32) | values_of(fresh)))
            moved = moved[moved != GONE]
            targets = high_halves(moved)
            for start, stop in pairwise(run_bounds(targets).tolist()):
                self._new_offsets[int(targets[start])] |= bitmap_of(low_halves(moved)[start:stop])
                self._unsaved.add(int(targets[start]))
            self._never_copied += len(fresh) - len(moved)
            self._old_offsets[id_] = offsets

    def _save(self, latest: Snapshot, id_: int) -> lance.FragmentMetadata:
        fragment, offsets = self._fragments[id_], self._new_offsets[id_]
        if len(offsets) == fragment.physical_rows:
            return empty_fragment(latest, id_)
        fragment = with_deletions(latest, fragment, offsets)
        self.files.append(deletion_file(latest, fragment))
        return fragment
