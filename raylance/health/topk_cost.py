"""Simulates top-k queries, to tell what they cost now and in another order.

A query is a row of the table. Another row's log-odds of being near it fall with the distance
between their centroids, and differ between the halves, quarters and so on that a recluster cuts a
partition into. The weights are fitted to the mixture and noise tables of scripts/bench_inspect.py,
which holds them against other tables too.
"""

from dataclasses import dataclass

import numpy as np
from pyroaring import AbstractBitMap

from raylance.errors import InvalidInputError, UnsupportedTableError
from raylance.health.io_cost import Files, as_cost
from raylance.health.partitions import Partitions, Sample
from raylance.jobs.sort_order.spec import SortOrder, stored_sort_order
from raylance.kernels.arrays import Array, spans_of
from raylance.kernels.locality import hilbert_index, least_ordered_rows
from raylance.report import TopK
from raylance.table.segments import coverage_of
from raylance.table.snapshot import Snapshot

PROBES = 20
_DISTANCE_WEIGHT, _DISTANCE_POWER, _PARTITION_SPREAD, _HALF_SPREAD = 5.0, 0.65, 0.15, 0.5
_FARTHEST = 30  # in squared radii; rows beyond it are found only when nearer ones run out
_MOST_LEVELS = 12
KS = (100, 1_000, 10_000)
_QUERIES = 24
_BATCH_ROWS = 8192  # stock Lance fetches its results this many at a time, nearest first


@dataclass(frozen=True, eq=False)
class Hits:
    """The rows that one query finds, nearest first."""

    partitions: Array
    places: Array
    """From 0 to 1: where each would lie in its partition, in order of locality."""


def draw_hits(index: Partitions, home: int, k: int, rng: np.random.Generator) -> Hits:
    """About `k` hits for a query from partition `home`, or all rows of the probed partitions."""
    distances = np.square(index.points - index.points[home], dtype=np.float64).sum(axis=1)
    probed = np.lexsort((np.arange(len(distances)) != home, distances))[:PROBES]
    apart = np.minimum(distances[probed] / max(index.squared_radius, 1e-30), _FARTHEST)
    nearness = -_DISTANCE_WEIGHT * apart**_DISTANCE_POWER
    nearness *= rng.lognormal(0, _PARTITION_SPREAD, len(probed))
    leaf_rows = least_ordered_rows(index.points.shape[1]) // 2
    leaves = [_leaf_odds(index.sizes[partition] / leaf_rows, rng) for partition in probed]
    counts = np.array([len(odds) for odds in leaves])
    owners = np.repeat(np.arange(len(probed)), counts)
    odds = np.concatenate(leaves) + nearness[owners]
    rows = index.sizes[probed][owners] // counts[owners]
    chances = _chances(odds, rows, 1.05 * k)
    found = np.repeat(np.arange(len(odds)), rng.binomial(rows, chances))
    draws = rng.random(len(found)) * chances[found]
    found = found[np.argsort(np.log(draws / (1 - draws)) - odds[found])][:k]
    leaf = found - (np.cumsum(counts) - counts)[owners[found]]
    return Hits(probed[owners[found]], (leaf + rng.random(len(found))) / counts[owners[found]])


def _leaf_odds(leaves: float, rng: np.random.Generator) -> Array:
    odds = np.zeros(1)
    for _ in range(min(int(np.log2(max(leaves, 1))), _MOST_LEVELS)):
        odds = (odds[:, None] + np.array([-1, 1]) * rng.normal(0, _HALF_SPREAD)).ravel()
    return odds


def _chances(odds: Array, rows: Array, wanted: float) -> Array:
    """Shift the log-odds, by bisection, until `wanted` rows are expected."""
    shift = -float(odds.max() + odds.min()) / 2
    step = float(np.ptp(odds)) / 2 + 30
    for _ in range(16):
        chances: Array = (1 + np.tanh((odds + shift) / 2)) / 2
        step /= 2
        shift += step if chances @ rows < wanted else -step
    return chances


@dataclass(frozen=True)
class Order:
    key: SortOrder
    buckets: int = 1

    @property
    def fields(self) -> list[int]:
        return [part.field for part in self.key.parts]

    def has_locality(self, field: int) -> bool:
        """Whether this vector orders the rows within a partition too."""
        return self.key.by_locality is not None and self.key.by_locality.field == field

    def places(self, index: Partitions, hits: Hits, rng: np.random.Generator) -> Array:
        """How far along the table each hit would lie, from 0 to 1."""
        count = len(hits.partitions)
        within = hits.places if self.has_locality(index.field) else rng.random(count)
        if index.field not in self.fields:
            return rng.random(count)
        if len(self.fields) == 1:
            places = index.starts[hits.partitions] + within * index.shares[hits.partitions]
        else:
            along = (index.ranks[hits.partitions] + within) / len(index.ranks)
            places = self._on_curve(index.field, along, rng)
        bucketed: Array = (rng.integers(self.buckets, size=count) + places) / self.buckets
        return bucketed

    def _on_curve(self, field: int, along: Array, rng: np.random.Generator) -> Array:
        """The curve has as many cells on each axis as the coarsest index has partitions."""
        coarsest = min(vector.partitions for vector in self.key.vectors if vector.partitions)
        bits = int(np.clip(round(np.log2(coarsest)), 1, 48 // len(self.fields)))
        cells, within = np.divmod(along * (1 << bits), 1)
        axes = [
            cells if id_ == field else rng.integers(1 << bits, size=len(cells))
            for id_ in self.fields
        ]
        places: Array = (hilbert_index(axes, bits) + within) / (1 << bits * len(axes))
        return places


def present_order(snapshot: Snapshot) -> Order:
    """The recorded one. A key that the table's columns or indices no longer suit counts as none."""
    try:
        key = stored_sort_order(snapshot) or SortOrder()
    except (InvalidInputError, UnsupportedTableError):
        return Order(SortOrder())
    return Order(key, len({run.bucket for run in key.runs_in(snapshot)}) or 1)


def predict_searches(index: Partitions, files: Files, now: Order, after: Order) -> tuple[TopK, ...]:
    """`now` is the order that the table has recorded."""
    rng = np.random.default_rng(0)
    snapshot = index.snapshot
    rows = snapshot.live_rows(snapshot.fragment_ids)
    ks = [k for k in KS if k <= rows] or [rows]
    queries = [draw_hits(index, home, ks[-1], rng) for home in index.evenly_spaced(_QUERIES)]
    samples = index.sample(np.unique(np.concatenate([q.partitions for q in queries])).tolist())
    by_locality = now.has_locality(index.field)
    present = [_present_rows(index, samples, hits, by_locality, rng) for hits in queries]
    future = [(after.places(index, hits, rng) * rows).astype(np.int64) for hits in queries]
    unindexed = snapshot.fragment_ids - coverage_of(snapshot.indices[index.inputs.reference.name])
    vectors = files.only(snapshot.fields[index.field].family)
    scan = vectors.scan(files.space.lengths[_is_among(index, unindexed)])
    rewritten = files.rewritten(rows)
    return tuple(
        TopK(k, as_cost(_fetch(files, present, k) + scan), as_cost(_fetch(rewritten, future, k)))
        for k in ks
    )


def _fetch(files: Files, queries: list[Array], k: int) -> Array:
    batches = spans_of(k, _BATCH_ROWS)
    costs = [files.take(rows[batch.start : batch.stop]) for rows in queries for batch in batches]
    mean: Array = np.sum(costs, axis=0) / len(queries)
    return mean


def _present_rows(
    index: Partitions,
    samples: dict[int, Sample],
    hits: Hits,
    by_locality: bool,
    rng: np.random.Generator,
) -> Array:
    rows = np.full(len(hits.partitions), -1)
    for partition in np.unique(hits.partitions).tolist():
        if len((sample := samples[partition]).rows):
            own = hits.partitions == partition
            rows[own] = _rows_in(sample, hits.places[own], by_locality, rng)
    # The index does not tell where the near rows of the other fragments are, so they are anywhere.
    others = index.space.lengths * _is_among(index, index.inputs.unindexed)
    if count := rng.binomial(len(rows), others.sum() / index.space.size):
        fragments = rng.choice(len(others), count, p=others / others.sum())
        anywhere = index.space.starts[fragments] + rng.integers(others[fragments])
        rows[rng.choice(len(rows), count, replace=False)] = anywhere
    return rows[rows >= 0]


def _rows_in(sample: Sample, places: Array, by_locality: bool, rng: np.random.Generator) -> Array:
    """Any rows of the partition; in a sorted table, those at `places` in each of its pieces."""
    size = len(sample.rows) * sample.stride
    chosen = rng.choice(size, len(places), replace=len(places) > size) / sample.stride
    if by_locality:
        pieces = np.searchsorted(sample.pieces, chosen, "right") - 1
        chosen = sample.pieces[pieces] + places * np.diff(sample.pieces)[pieces]
    return sample.rows_at(chosen)


def _is_among(index: Partitions, fragments: AbstractBitMap) -> Array:
    return np.isin(index.space.fragments, list(fragments))
