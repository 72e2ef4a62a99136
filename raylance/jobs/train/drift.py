"""Detects drift: signs that a vector index's IVF model no longer suits the table's rows.

A small sample is screened. Only if it shows a sign is a larger one drawn, in which the sign must
exceed its limit by three standard errors.
"""

from dataclasses import dataclass, replace
from random import Random
from typing import NamedTuple

import numpy as np
from pyroaring import AbstractBitMap, BitMap

from raylance.commit.metadata import set_index_property
from raylance.indices.ivf.index import VectorIndex
from raylance.indices.ivf.model import Fit, VectorModel, points_of, usable
from raylance.kernels.fit import Estimate, imbalance
from raylance.kernels.kmeans import one_blas_thread
from raylance.runtime.engine import Job
from raylance.table import properties
from raylance.table.properties import IndexProperty, InitialFit
from raylance.table.snapshot import Snapshot, Table

_RECENT_SHARE = 0.1
_SCREENED_EVERY = 0.05
"""Older rows are screened about once for each such share of the table that is written."""
_UNEVEN = 2
"""Partitions are uneven at this multiple of the imbalance that was first measured."""
_UNEVEN_UNMEASURED = 3
_SCREENING, _CONFIRMING = (512, 0), (6144, 3)
"""The size of each sample, and the standard errors that are taken off each estimate."""
_LEAST_ROWS, _LEAST_NEW_ROWS, _LEAST_NEW_SHARE = 256, 32, 0.005
_QUERIES = 256
_FAR, _RECALL_LOST = 1.06, 0.02
_OUTLYING_AT_FIRST, _OUTLYING = 0.05, 0.07
_OFF_CENTRE, _NOISE = 0.02, 2
"""Chance alone leaves a centroid off by less than `_NOISE` over the points it was trained on."""
_UNFINISHED = 0.3
"""How far off centre a single round of k-means may leave a centroid."""


@dataclass(frozen=True)
class Drift:
    name: str
    reasons: tuple[str, ...] = ()
    updated: IndexProperty | None = None
    """The index property for `remember_drift` to store, if it differs from the stored one."""

    @property
    def degraded(self) -> bool:
        return bool(self.reasons)


def signs_in_index(snapshot: Snapshot, name: str) -> list[str]:
    """List the signs of drift that metadata and index files show, without reading rows."""
    index = VectorIndex.find(snapshot, name)
    if index is None or index.is_unchanged_since_retrain:
        return []
    return [*index.stored.drift_signs, *_outgrown(index), *_uneven(index, _UNEVEN_UNMEASURED)]


def measure_drift(
    snapshot: Snapshot, name: str, new_fragments: AbstractBitMap, is_routine: bool = False
) -> Drift:
    """Compare `new_fragments` with the others, and all rows with the index's initial fit.

    Each older row takes a request, so a routine check after few new rows seldom screens them.
    """
    index = VectorIndex.find(snapshot, name)
    if index is None:
        return Drift(name)
    stored, new = index.stored, snapshot.fragment_ids & BitMap(new_fragments)
    chance = snapshot.live_rows(new) / (_SCREENED_EVERY * index.rows)
    skips_older = is_routine and stored.initial_fit and Random(snapshot.version).random() > chance
    if stored.drift_signs or (skips_older and not _lie_far_out(index, new)):
        signs = _Signs(stored.drift_signs, [])
    else:
        signs = _find_signs(index, new)
    if not stored.initial_fit and not any(signs) and (recent := _recent_fragments(index, new)):
        # Another client may have indexed them, without checking for drift.
        signs = _find_signs(index, recent, are_new=False)
    initial = stored.initial_fit or (measure_initial_fit(index, new) if new else None)
    updated = replace(stored, initial_fit=initial, drift_signs=signs.in_new_rows)
    # Skewed data has uneven partitions from the start, so only a change counts.
    found = (*signs.in_new_rows, *signs.in_table, *_outgrown(index), *_uneven(index, np.inf))
    # A table's first config key locks out writers as old as some that made legacy files.
    may_store = index.files.file_version != "0.1" or snapshot.dataset.config()
    reasons = () if index.is_unchanged_since_retrain else found
    return Drift(name, reasons, updated if updated != stored and may_store else None)


def remember_drift(job: Job, table: Table, drift: Drift) -> None:
    if drift.updated:
        job.engine.commit(table.uri, set_index_property, table, drift.name, drift.updated)


def measure_initial_fit(index: VectorIndex, excluded: AbstractBitMap) -> InitialFit | None:
    """Measure the fit that later rows are compared with, unless there are too few rows."""
    with one_blas_thread(), np.errstate(all="ignore"):
        fit = _fit(index, index.snapshot.fragment_ids - excluded, _CONFIRMING[0] // 2)
        if len(fit) < _LEAST_ROWS:
            return None
        mean = Estimate.mean_of(fit.distances)
        outlying = float(np.quantile(fit.distances, 1 - _OUTLYING_AT_FIRST))
    return InitialFit(mean.value, mean.error, outlying, imbalance(index.sizes))


def _recent_fragments(index: VectorIndex, new: AbstractBitMap) -> BitMap:
    """Pick the newest fragments besides `new`. Sorted ones are skipped: their rows may be old."""
    snapshot, recent, rows = index.snapshot, BitMap(), 0
    older = BitMap(snapshot.fragment_ids - new)
    unsorted = older.copy()
    for run in properties.runs(snapshot):
        unsorted.remove_range(run.first, run.last + 1)
    for id_ in reversed(list(unsorted - older[:1])):
        rows += snapshot.fragments[id_].num_rows
        if recent and rows > _RECENT_SHARE * index.rows:
            break
        recent.add(id_)
    return recent


def _outgrown(index: VectorIndex) -> list[str]:
    present = len(index.files.centroids)
    if index.partitions_due == present:
        return []
    return [
        f"the table has outgrown its partitions: {present:,} hold {index.rows // present:,} rows "
        f"each, and were meant for {index.partition_rows:,}"
    ]


def _uneven(index: VectorIndex, unmeasured: float) -> list[str]:
    found, initial = imbalance(index.sizes), index.stored.initial_fit
    if found < (_UNEVEN * max(initial.imbalance, 1) if initial else unmeasured):
        return []
    return [f"partitions are uneven, so a query scans {found:.1f}x the rows that even ones need"]


class _Signs(NamedTuple):
    in_new_rows: list[str]
    in_table: list[str]


def _find_signs(index: VectorIndex, new: AbstractBitMap, are_new: bool = True) -> _Signs:
    """Sample rows for signs of drift. Unless they `are_new`, training may have seen the `new`."""
    with one_blas_thread(), np.errstate(all="ignore"):
        screened = _SampledFit.draw(index, new, *_SCREENING)
        if not screened.distance_ratio() and not screened.signs_in_table():
            return _Signs([], [])
        sample = _SampledFit.draw(index, new, *_CONFIRMING)
        return _Signs(sample.signs_in_new_rows(are_new), sample.signs_in_table())


def _lie_far_out(index: VectorIndex, new: AbstractBitMap) -> bool:
    """Screen the new rows alone, against the initial fit."""
    with one_blas_thread(), np.errstate(all="ignore"):
        fit, share = _fit(index, new, _SCREENING[0]), index.snapshot.live_rows(new) / index.rows
        return bool(
            _SampledFit(index, fit[:0], fit, fit[:0], share, _SCREENING[1]).distance_ratio()
        )


def _fit(index: VectorIndex, fragments: AbstractBitMap, rows: int) -> Fit:
    vectors = index.column.sample(fragments, rows, index.files.metric, index.snapshot.version)
    return Fit.of(VectorModel(index.files, len(vectors)), points_of(usable(vectors)))


@dataclass(frozen=True)
class _SampledFit:
    """How well the IVF model fits samples of the older rows, the new rows and the whole table."""

    index: VectorIndex
    older: Fit
    new: Fit
    whole: Fit
    new_share: float
    standard_errors: float

    @staticmethod
    def draw(index: VectorIndex, new: AbstractBitMap, rows: int, errors: float) -> "_SampledFit":
        older, recent = _fit(index, index.snapshot.fragment_ids - new, rows), _fit(index, new, rows)
        share, size = index.snapshot.live_rows(new) / index.rows, min(rows, index.rows)
        # From the end, since queries are taken from the start.
        whole = older[::-1][: round(size * (1 - share))] + recent[::-1][: round(size * share)]
        return _SampledFit(index, older, recent, whole, share, errors)

    def distance_ratio(self) -> float | None:
        """The new rows' distance to their centroids over the initial one, if clearly greater."""
        if len(self.new) < _LEAST_NEW_ROWS or self.new_share < _LEAST_NEW_SHARE:
            return None
        if initial := self.index.stored.initial_fit:
            before = Estimate(initial.distance, initial.error)
        elif len(self.older) >= _LEAST_ROWS:
            before = Estimate.mean_of(self.older.distances)
        else:
            return None
        ratio = Estimate.mean_of(self.new.distances).over(before)
        return ratio.value if self._exceeds(ratio, _FAR + self._noise) else None

    def signs_in_new_rows(self, are_new: bool) -> list[str]:
        """Report distant new rows, if their recall or their fit is also worse.

        Distance alone may only mean a batch from a sparse region, which the index serves well.
        """
        if not (ratio := self.distance_ratio()):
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
        if initial := self.index.stored.initial_fit:
            share = Estimate.mean_of(self.whole.distances > initial.outlying * (1 + self._noise))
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
        return estimate.at_least(self.standard_errors) >= limit

    @property
    def _noise(self) -> float:
        options = self.index.options
        by_chance = _NOISE / min(options.sample_rate, self.index.partition_rows)
        return by_chance + _UNFINISHED / options.max_iters**2

    @property
    def _code_noise(self) -> float:
        """The error of the codes that is due to chance. It is greater if few rows trained them."""
        index, options, partitions = self.index, self.index.options, len(self.index.sizes)
        # With a single partition, there is no telling how many rows it was trained on.
        trained_on = min(partitions * index.partition_rows, index.rows) if partitions > 1 else 1
        per_code = min(trained_on / max(options.codewords, 1), options.sample_rate)
        return _NOISE / per_code + _UNFINISHED / options.max_iters**2 if options.codewords else 0
