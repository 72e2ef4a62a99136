"""Publishes merged index segments."""

from dataclasses import dataclass

from lance import LanceOperation
from pyroaring import FrozenBitMap

from raylance.commit.changes import Baseline, DeletionReader
from raylance.commit.transaction import Operation, commit
from raylance.errors import StaleIndexError
from raylance.indices.moves import holds_row_ids
from raylance.table.location import missing
from raylance.table.opening import refuse_unknown_features
from raylance.table.segments import FRAGMENT_REUSE, Segment, coverage_of
from raylance.table.snapshot import Snapshot


@dataclass(frozen=True)
class Published:
    version: int
    stale: dict[str, str]
    """The indices that were left out, and what interfered."""


def publish_merges(pinned: Snapshot, merged: list[Segment]) -> Published:
    """Replace each index's segments at `pinned` by its merged one, where that is still right."""
    table, reader = pinned.table, DeletionReader()
    lost = "a cleanup removed files that were not yet committed"
    stale = {segment.name: lost for segment in merged if missing(segment.files)}
    baseline = Baseline.of(pinned)

    def prepare(latest: Snapshot) -> Operation | None:
        refuse_unknown_features(latest)
        if {segment.uuid for segment in merged} & {segment.uuid for segment in latest.segments}:
            return None
        added, removed = [], []
        for segment in merged:
            if segment.name in stale:
                continue
            try:
                replaced, coverage = _rebase(segment, pinned, baseline, latest, reader)
            except StaleIndexError as error:
                stale[segment.name] = str(error)
            else:
                added.append(segment.covering(coverage).to_lance(pinned.version))
                removed += [old.to_lance() for old in replaced]
        return LanceOperation.CreateIndex(added, removed) if added else None

    def undo(latest: Snapshot) -> Operation | None:
        ours = [s for s in latest.segments if s.uuid in {new.uuid for new in broken}]
        olds = [old.to_lance() for new in ours for old in pinned.indices[new.name]]
        return LanceOperation.CreateIndex(olds, [s.to_lance() for s in ours]) if ours else None

    version = commit(table, prepare).version
    if broken := [s for s in merged if s.name not in stale and missing(s.files)]:
        version = commit(table, undo).version
        stale.update({segment.name: lost for segment in broken})
    return Published(version, stale)


def _rebase(
    merged: Segment, pinned: Snapshot, baseline: Baseline, latest: Snapshot, reader: DeletionReader
) -> tuple[list[Segment], FrozenBitMap]:
    """The segments that `merged` replaces in the latest version, and what it may claim there."""
    name, live = merged.name, latest.fragment_ids
    sources = {segment.uuid for segment in pinned.indices[name]}
    present = latest.indices.get(name, ())
    if not sources <= {segment.uuid for segment in present}:
        raise StaleIndexError(f"index {name} was merged, remapped or replaced")
    if _reuse_index(pinned) != _reuse_index(latest):
        raise StaleIndexError("a compaction deferred its index remap")
    if reader.rows_returned(pinned, latest, merged.coverage):
        raise StaleIndexError("a restore brought deleted rows back")
    fields = {id_ for field in merged.fields for id_ in latest.fields[field].family}
    # Fragments that are gone stay in the coverage: Lance then knows to hide their entries.
    coverage = merged.coverage - baseline.rewritten(latest, fields)
    replaced = [s for s in present if s.uuid in sources or s.coverage & coverage & live]
    if holds_row_ids(pinned, merged):  # Lance moves their coverage along with the rows
        coverage |= coverage_of(s for s in present if s.uuid in sources) - pinned.fragment_ids
    if (coverage_of(replaced) & live) - coverage:
        raise StaleIndexError(f"index {name} came to cover other fragments")
    return replaced, coverage


def _reuse_index(snapshot: Snapshot) -> list[str]:
    return [segment.uuid for segment in snapshot.segments if segment.name == FRAGMENT_REUSE]
