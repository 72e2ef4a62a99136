"""Whether a vector index still suits its table. docs/training.md has the rules."""

from dataclasses import dataclass, replace

import numpy as np
from lance import LanceOperation
from pyroaring import AbstractBitMap, BitMap

from raylance.commit.transaction import Operation, commit
from raylance.indices.vector_index import VectorIndex
from raylance.jobs.job import Job
from raylance.jobs.upkeep.drift_samples import Sample, Signs, find_signs
from raylance.kernels.fit import imbalance
from raylance.table import record
from raylance.table.index_hints import Hint, hint_updates
from raylance.table.snapshot import Snapshot, Table

_LATEST_SHARE = 0.1
_LOPSIDED = 2
"""Times the imbalance that was first measured."""
_LOPSIDED_UNMEASURED = 3


@dataclass(frozen=True)
class Drift:
    name: str
    reasons: tuple[str, ...] = ()
    news: Hint | None = None
    """What `remember_drift` is to store, if that differs from what is stored."""

    @property
    def degraded(self) -> bool:
        return bool(self.reasons)


def signs_in_index(snapshot: Snapshot, name: str) -> list[str]:
    """What metadata and index files tell, without a look at the rows."""
    index = VectorIndex.find(snapshot, name)
    if index is None or index.is_settled:
        return []
    return [*index.hint.seen, *_outgrown(index), *_lopsided(index, _LOPSIDED_UNMEASURED)]


def measure_drift(snapshot: Snapshot, name: str, new_fragments: AbstractBitMap) -> Drift:
    """`new_fragments` are compared with the others, and all with what the model was made for."""
    index = VectorIndex.find(snapshot, name)
    if index is None:
        return Drift(name)
    hint, new = index.hint, snapshot.fragment_ids & BitMap(new_fragments)
    signs = Signs(hint.seen, []) if hint.seen else find_signs(index, new)
    if not hint.usual and not any(signs) and (latest := _latest_before(index, new)):
        # Others may have indexed them, with nobody there to watch.
        signs = find_signs(index, latest, are_new=False)
    usual = hint.usual or (Sample.usual_of(index, new) if new else None)
    updated = replace(hint, usual=usual, seen=signs.in_new_rows)
    # Skewed data has uneven partitions from the start, so only a change counts.
    reasons = (*signs.in_new_rows, *signs.in_table, *_outgrown(index), *_lopsided(index, np.inf))
    # A table's first config key locks out writers as old as some that made legacy files.
    may_store = index.files.file_version != "0.1" or snapshot.dataset.config()
    news = updated if updated != hint and may_store else None
    return Drift(name, () if index.is_settled else reasons, news)


def remember_drift(job: Job, table: Table, drift: Drift) -> None:
    if drift.news:
        job.engine.commit(table.uri, record_hint, table, drift.name, drift.news)


def record_hint(table: Table, name: str, hint: Hint) -> None:
    def prepare(latest: Snapshot) -> Operation | None:
        if updates := hint_updates(latest, name, hint):
            return LanceOperation.UpdateConfig(LanceOperation.UpdateMap(updates, False))
        return None

    commit(table, prepare)


def _latest_before(index: VectorIndex, new: AbstractBitMap) -> BitMap:
    """The last few of the other fragments. Sorted ones hold a region, and not a time."""
    snapshot, latest, rows = index.snapshot, BitMap(), 0
    older = BitMap(snapshot.fragment_ids - new)
    unsorted = older.copy()
    for run in record.runs(snapshot):
        unsorted.remove_range(run.first, run.last + 1)
    for id_ in reversed(list(unsorted - older[:1])):
        rows += snapshot.fragments[id_].num_rows
        if latest and rows > _LATEST_SHARE * index.rows:
            break
        latest.add(id_)
    return latest


def _outgrown(index: VectorIndex) -> list[str]:
    present = len(index.files.centroids)
    if index.partitions_due == present:
        return []
    return [
        f"the table has outgrown its partitions: {present:,} hold {index.rows // present:,} rows "
        f"each, and were meant for {index.partition_rows:,}"
    ]


def _lopsided(index: VectorIndex, unmeasured: float) -> list[str]:
    found, usual = imbalance(index.sizes), index.hint.usual
    if found < (_LOPSIDED * max(usual.imbalance, 1) if usual else unmeasured):
        return []
    return [f"partitions are uneven, so a query scans {found:.1f}x the rows that even ones need"]
