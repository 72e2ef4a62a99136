"""Whether a vector index still suits its table. docs/training.md has the rules.

A small sample is screened. Only if it shows a sign is a larger one drawn, in which the sign must
stand well clear of its own error.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from lance import LanceOperation
from pyroaring import AbstractBitMap, BitMap

from raylance.commit.transaction import Operation, commit
from raylance.indices.ivf.index import VectorIndex
from raylance.indices.ivf.model import Fit, VectorModel, points_of, usable
from raylance.kernels.fit import Estimate, imbalance
from raylance.kernels.kmeans import one_blas_thread
from raylance.runtime.job import Job
from raylance.table import properties
from raylance.table.properties import IndexProperty, InitialFit, index_property_updates
from raylance.table.snapshot import Snapshot, Table

_LATEST_SHARE = 0.1
_LOPSIDED = 2
"""Times the imbalance that was first measured."""
_LOPSIDED_UNMEASURED = 3
_SCREENING, _CONFIRMING = (512, 0), (6144, 3)
"""The rows of each kind, and the standard errors that are taken off each estimate."""
_LEAST_ROWS, _LEAST_NEW_ROWS, _LEAST_NEW_SHARE = 256, 32, 0.005
_QUERIES = 256
_FAR, _RECALL_LOST = 1.06, 0.02
_OUTLYING_AT_FIRST, _OUTLYING = 0.05, 0.07
_OFF_CENTRE, _NOISE = 0.02, 2
"""Chance alone leaves a centroid off by less than `_NOISE` over the points it was trained on."""
_UNFINISHED = 0.3
"""How far off one round of k-means may leave it."""


@dataclass(frozen=True)
class Drift:
    name: str
    reasons: tuple[str, ...] = ()
    news: IndexProperty | None = None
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
    usual = hint.usual or (DriftSample.usual_of(index, new) if new else None)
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


def record_hint(table: Table, name: str, hint: IndexProperty) -> None:
    def prepare(latest: Snapshot) -> Operation | None:
        if updates := index_property_updates(latest, name, hint):
            return LanceOperation.UpdateConfig(LanceOperation.UpdateMap(updates, False))
        return None

    commit(table, prepare)


def _latest_before(index: VectorIndex, new: AbstractBitMap) -> BitMap:
    """The last few of the other fragments. Sorted ones hold a region, and not a time."""
    snapshot, latest, rows = index.snapshot, BitMap(), 0
    older = BitMap(snapshot.fragment_ids - new)
    unsorted = older.copy()
    for run in properties.runs(snapshot):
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


class Signs(NamedTuple):
    in_new_rows: list[str]
    in_table: list[str]


def find_signs(index: VectorIndex, new: AbstractBitMap, are_new: bool = True) -> Signs:
    """Unless they `are_new` for certain, the model may have been trained on those rows."""
    with one_blas_thread(), np.errstate(all="ignore"):
        screened = DriftSample.draw(index, new, *_SCREENING)
        if not screened.how_far() and not screened.signs_in_table():
            return Signs([], [])
        sample = DriftSample.draw(index, new, *_CONFIRMING)
        return Signs(sample.signs_in_new_rows(are_new), sample.signs_in_table())


def _fit(index: VectorIndex, fragments: AbstractBitMap, rows: int) -> Fit:
    vectors = index.column.sample(fragments, rows, index.files.metric, index.snapshot.version)
    return Fit.of(VectorModel(index.files, len(vectors)), points_of(usable(vectors)))


@dataclass(frozen=True)
class DriftSample:
    index: VectorIndex
    older: Fit
    new: Fit
    whole: Fit
    new_share: float
    errors: float

    @staticmethod
    def draw(index: VectorIndex, new: AbstractBitMap, rows: int, errors: float) -> "DriftSample":
        older, recent = _fit(index, index.snapshot.fragment_ids - new, rows), _fit(index, new, rows)
        share, size = index.snapshot.live_rows(new) / index.rows, min(rows, index.rows)
        # From the end, since queries are taken from the start.
        whole = older[::-1][: round(size * (1 - share))] + recent[::-1][: round(size * share)]
        return DriftSample(index, older, recent, whole, share, errors)

    @staticmethod
    def usual_of(index: VectorIndex, but_for: AbstractBitMap) -> InitialFit | None:
        with one_blas_thread(), np.errstate(all="ignore"):
            fit = _fit(index, index.snapshot.fragment_ids - but_for, _CONFIRMING[0] // 2)
            if len(fit) < _LEAST_ROWS:
                return None
            mean = Estimate.mean_of(fit.distances)
            outlying = float(np.quantile(fit.distances, 1 - _OUTLYING_AT_FIRST))
        return InitialFit(mean.value, mean.error, outlying, imbalance(index.sizes))

    def how_far(self) -> float | None:
        """The new rows' distance to their centroids over the usual one, if it is clearly more."""
        if len(self.new) < _LEAST_NEW_ROWS or self.new_share < _LEAST_NEW_SHARE:
            return None
        if usual := self.index.hint.usual:
            before = Estimate(usual.distance, usual.error)
        elif len(self.older) >= _LEAST_ROWS:
            before = Estimate.mean_of(self.older.distances)
        else:
            return None
        ratio = Estimate.mean_of(self.new.distances).over(before)
        return ratio.value if self._exceeds(ratio, _FAR + self._noise) else None

    def signs_in_new_rows(self, are_new: bool) -> list[str]:
        """Distance alone may only mean a batch from a thin region, which the model serves well."""
        if not (ratio := self.how_far()):
            return []
        sign = f"new rows lie {ratio:.2f}x as far from their centroids as older ones did"
        if are_new and min(len(self.older), len(self.whole)) >= _LEAST_ROWS:
            old, new = (self.whole.recall(fit.points[:_QUERIES]) for fit in (self.older, self.new))
            if self._exceeds(old.less(new), _RECALL_LOST):
                return [f"{sign}, with a sampled recall of {new.value:.2f} against {old.value:.2f}"]
        return [sign] if self._misfits(self.new) else []

    def signs_in_table(self) -> list[str]:
        if len(self.whole) < _LEAST_ROWS:
            return []
        signs = self._misfits(self.whole)
        if usual := self.index.hint.usual:
            share = Estimate.mean_of(self.whole.distances > usual.outlying * (1 + self._noise))
            if self._exceeds(share, _OUTLYING):
                signs.append(
                    f"{share.value:.0%} of the rows lie as far from their centroids as "
                    f"{_OUTLYING_AT_FIRST:.0%} did at first"
                )
        return signs

    def _misfits(self, fit: Fit) -> list[str]:
        parts = [
            ("centroids", fit.centroids_off(), self._noise),
            ("codes", fit.codes_off(), self._code_noise),
        ]
        return [
            f"the {part} were made for other rows, which causes {off.value:.0%} of their error"
            for part, off, noise in parts
            if self._exceeds(off, _OFF_CENTRE + noise)
        ]

    def _exceeds(self, estimate: Estimate, limit: float) -> bool:
        return estimate.at_least(self.errors) >= limit

    @property
    def _noise(self) -> float:
        options = self.index.options
        by_chance = _NOISE / min(options.sample_rate, self.index.partition_rows)
        return by_chance + _UNFINISHED / options.max_iters**2

    @property
    def _code_noise(self) -> float:
        """A codebook from a small table fits even more of the same rows badly."""
        index, options, partitions = self.index, self.index.options, len(self.index.sizes)
        # Of a lone partition we cannot tell how full it was.
        trained_on = min(partitions * index.partition_rows, index.rows) if partitions > 1 else 1
        for_each = min(trained_on / max(options.codewords, 1), options.sample_rate)
        return _NOISE / for_each + _UNFINISHED / options.max_iters**2 if options.codewords else 0
