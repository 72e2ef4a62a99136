"""Compares two vector indices of the same rows: stock queries against an exact search."""

from dataclasses import dataclass

import numpy as np

from raylance.indices.ivf.files import open_files
from raylance.indices.ivf.index import VectorIndex
from raylance.indices.ivf.model import points_of, usable
from raylance.kernels.arrays import Array, spans_of
from raylance.kernels.fit import NEIGHBOURS, distances
from raylance.kernels.kmeans import one_blas_thread, scores
from raylance.runtime.engine import Engine
from raylance.table.scans import Span
from raylance.table.vectors import VectorColumn

_QUERIES, _QUERIES_AT_ONCE, _QUERY = 512, 64, "query_index"
_PROBED_SHARE, _MOST_PROBES = 0.1, 20
_BATCH_BYTES, _MOST_TASK_BYTES = 2 << 20, 2 << 30


@dataclass(frozen=True)
class _Queries:
    vectors: Array
    metric: str

    def distances(self, vectors: Array) -> Array:
        return distances(points_of(vectors), points_of(self.vectors), self.metric == "dot")


def compare_recall(
    engine: Engine, old: VectorIndex, new: VectorIndex, memory_budget: int
) -> tuple[float, float]:
    """Measure the recall of each index, with rows as queries, when both scan as many entries.

    It is rounded to whole points: the sample is no more exact, and a stray miss must not decide.
    """
    column, metric = old.column, old.files.metric
    sample = engine.run(VectorColumn.sample, column, old.coverage, _QUERIES, metric, 1)
    queries = _Queries(usable(sample), metric)
    if not len(queries.vectors):
        return 1, 1
    size = min(-(-old.rows // engine.cpus), _MOST_TASK_BYTES // column.point_bytes)
    scans = ((column, span, queries, memory_budget) for span in column.spans(old.coverage, size))
    nearest = np.full((len(queries.vectors), NEIGHBOURS), np.inf, np.float32)
    for found in engine.map(_nearest, scans):
        nearest = _least(nearest, found)
    costs = [_costs(index, queries) for index in (old, new)]
    default_probes = min(int(_PROBED_SHARE * costs[0].shape[1]), _MOST_PROBES - 1)
    allowed = max(costs[0][:, default_probes].sum(), costs[1][:, 0].sum())
    shares = spans_of(len(nearest), -(-len(nearest) // engine.cpus))

    def recall(index: VectorIndex, cost: Array) -> float:
        probes = _probes(cost, allowed)
        calls = ((index.column, queries, rows, probes, nearest, memory_budget) for rows in shares)
        return round(sum(engine.map(_count_correct, calls)) / int(np.isfinite(nearest).sum()), 2)

    return recall(old, costs[0]), recall(new, costs[1])


def _least(nearest: Array, more: Array) -> Array:
    return np.partition(np.hstack([nearest, more]), NEIGHBOURS - 1)[:, :NEIGHBOURS]


def _nearest(column: VectorColumn, span: Span, queries: _Queries, budget: int) -> Array:
    """Find each query's least distances to the rows of a span, by exact search."""
    nearest = np.full((len(queries.vectors), NEIGHBOURS), np.inf, np.float32)
    batch_bytes = min(_BATCH_BYTES, budget // 32) * min(column.point_bytes, 1024) // 1024
    with one_blas_thread(), np.errstate(all="ignore"):
        for _, vectors in column.read(span, max(batch_bytes, 1), queries.metric):
            found = queries.distances(vectors)
            improved = np.flatnonzero(np.fmin.reduce(found) < nearest.max(axis=1))
            nearest[improved] = _least(nearest[improved], found[:, improved].T)
    return nearest


def _costs(index: VectorIndex, queries: _Queries) -> Array:
    """Count the entries that each query scans with one probe, with two, and so on."""
    segments = [files for s in index.segments if (files := open_files(s.folder))]
    sizes = np.zeros((len(queries.vectors), max(len(s.centroids) for s in segments)), np.int64)
    for files in segments:
        ranked = scores(
            points_of(queries.vectors), points_of(files.centroids), queries.metric == "dot"
        )
        sizes[:, : len(files.centroids)] += np.diff(files.bounds)[ranked.argsort()]
    return sizes.cumsum(axis=1)


def _probes(costs: Array, allowed: int) -> Array:
    """Choose each query's `nprobes`, at most one apart, so that all scan `allowed` entries."""
    steps = np.diff(costs, prepend=0).T.ravel()
    taken = max(int(np.searchsorted(steps.cumsum(), allowed, "right")), len(costs))
    probes: Array = taken // len(costs) + (np.arange(len(costs)) < taken % len(costs))
    return probes


def _count_correct(
    column: VectorColumn, queries: _Queries, rows: range, probes: Array, nearest: Array, budget: int
) -> int:
    """Run stock queries, and count the results that are as near as a true neighbour."""
    snapshot, correct = column.snapshot, 0
    dataset = snapshot.table.open(snapshot.version, budget // 2)
    limits = np.where(np.isfinite(nearest), nearest, -np.inf).max(axis=1)
    limits += 1e-4 * np.abs(limits) + 1e-6 * np.abs(limits).mean()
    # Lance answers a batch with a column of this name, and refuses it if the table has one.
    at_once = 1 if _QUERY in dataset.schema.names else _QUERIES_AT_ONCE
    for count in np.unique(probes[rows]).tolist():
        same_probes = rows.start + np.flatnonzero(probes[rows] == count)
        for batch in np.array_split(same_probes, -(-len(same_probes) // at_once)):
            vectors = queries.vectors[batch if at_once > 1 else batch[0]]
            search = {"column": column.path, "q": vectors, "metric": queries.metric}
            search |= {"k": NEIGHBOURS, "nprobes": count}
            found = dataset.to_table([column.path, "_distance"], nearest=search, fast_search=True)
            kept, vectors = column.indexable(found.columns[-2].combine_chunks(), queries.metric)
            owners = batch[found[_QUERY].to_numpy()[kept] if at_once > 1 else 0 * kept]
            with one_blas_thread(), np.errstate(all="ignore"):
                own = queries.distances(vectors)[np.arange(len(kept)), owners]
            correct += int((own <= limits[owners]).sum())
    return correct
