"""An exact search for some queries' neighbours, and stock queries that are judged by it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from pyroaring import AbstractBitMap

from raylance.indices.ivf.model import points_of
from raylance.kernels.arrays import GONE, U64, Array, spans_of
from raylance.kernels.fit import distances
from raylance.kernels.kmeans import one_blas_thread, squared_norms
from raylance.kernels.neighbours import Nearest
from raylance.runtime.engine import Engine, Handle
from raylance.table.scans import Span
from raylance.table.vectors import VectorColumn

_QUERIES_AT_ONCE, _QUERY = 64, "query_index"
_MOST_ROUNDING, _MOST_BLURRED = 1e-3, 0.05
_BATCH_BYTES, _MOST_TASK_BYTES = 4 << 20, 2 << 30
_MERGED_AT_ONCE = 8


@dataclass(frozen=True)
class Neighbours:
    """Queries, and for each its nearest rows, nearest first."""

    queries: Array
    """As `VectorColumn.indexable` leaves them."""
    metric: str
    distances: Array
    """Squared distances, or negated dot products. Infinite where there are too few rows."""
    addresses: U64
    rounding: Array
    """For each query, by how much its distances may be off."""

    @staticmethod
    def find(
        engine: Engine,
        column: VectorColumn,
        fragments: AbstractBitMap,
        queries: Array,
        metric: str,
        k: int,
        depth: int,
        memory_budget: int,
    ) -> "Neighbours":
        """Find each query's `depth` nearest rows, in one scan of the fragments.

        It takes a second, in float64, if float32 cannot tell the `k` nearest from the next.
        """
        rows, points = column.snapshot.live_rows(fragments), points_of(queries)
        size = min(-(-rows // engine.cpus), _MOST_TASK_BYTES // column.point_bytes)
        norms = squared_norms(points - (0 if metric == "dot" else points.mean(axis=0)))
        spans = column.spans(fragments, size)
        for dtype in (np.float32, np.float64):
            (sent,) = engine.submit(_as_type, points, dtype)  # once to each node
            found = _search_all(engine, column, spans, sent, metric, depth, memory_budget)
            nearest: tuple[Array, U64] = engine.get(found)
            truth = Neighbours(queries, metric, *nearest, 16 * np.finfo(dtype).eps * norms)
            is_blurred = truth.rounding > _MOST_ROUNDING * np.abs(truth.distances[:, k - 1])
            if is_blurred.mean() < _MOST_BLURRED:
                break
        return truth

    def __len__(self) -> int:
        return len(self.queries)

    def __getitem__(self, some: slice | Array) -> "Neighbours":
        rows = self.distances[some], self.addresses[some], self.rounding[some]
        return Neighbours(self.queries[some], self.metric, *rows)

    @property
    def by_dot(self) -> bool:
        return self.metric == "dot"

    @cached_property
    def points(self) -> Array:
        return points_of(self.queries)

    def nearest(self, depth: int) -> "Neighbours":
        return replace(
            self, distances=self.distances[:, :depth], addresses=self.addresses[:, :depth]
        )

    def within(self, fragments: AbstractBitMap) -> "Neighbours":
        """Leave out the rows of other fragments."""
        return self.without(~np.isin(self.addresses >> 32, list(fragments)))

    def without(self, is_left_out: Array) -> "Neighbours":
        nearest = Nearest(*self.distances.shape)
        nearest.add(np.where(is_left_out, np.inf, self.distances), self.addresses)
        return Neighbours(self.queries, self.metric, *nearest.result(), self.rounding)

    def limits(self, k: int) -> Array:
        """Return the greatest distance at which a result is correct: ties are, and rounding."""
        found = self.distances[:, :k]
        limits = np.where(np.isfinite(found), found, -np.inf).max(axis=1)
        return np.asarray(limits + 1e-5 * np.abs(limits) + self.rounding)


def count_correct(
    engine: Engine,
    column: VectorColumn,
    truth: Neighbours,
    k: int,
    settings: Mapping[str, int],
    memory_budget: int,
) -> Array:
    """Run stock queries, and count for each the results that are as near as a true neighbour."""
    calls = (
        (column, truth.queries[share], truth.metric, {**settings, "k": k}, memory_budget)
        for share in _shares(engine, truth)
    )
    found = np.concatenate([np.empty((0, k)), *engine.map(_true_distances, calls)])
    counts: Array = (found <= truth.limits(k)[:, None]).sum(axis=1)
    return counts


def stock_results(
    engine: Engine,
    column: VectorColumn,
    truth: Neighbours,
    settings: Mapping[str, int],
    memory_budget: int,
) -> U64:
    """Run stock queries, and return each one's row addresses in order, padded with GONE."""
    calls = (
        (column, truth.queries[share], truth.metric, settings, memory_budget)
        for share in _shares(engine, truth)
    )
    return np.concatenate(list(engine.map(_addresses, calls)))


def _shares(engine: Engine, truth: Neighbours) -> list[slice]:
    spans = spans_of(len(truth), max(-(-len(truth) // engine.cpus), 16))
    return [slice(span.start, span.stop) for span in spans]


def _as_type(points: Array, dtype: type[np.floating]) -> Array:
    return points.astype(dtype)


def _search_all(engine: Engine, column: VectorColumn, spans: list[Span], *settings: Any) -> Handle:
    """Start the searches, and merges of their results in levels: each is some megabytes."""
    if len(spans) == 1:
        return engine.submit(_search, column, spans[0], *settings)[0]
    groups = spans_of(len(spans), -(-len(spans) // _MERGED_AT_ONCE))
    found = [_search_all(engine, column, spans[g.start : g.stop], *settings) for g in groups]
    return engine.submit(_nearest_of, *found)[0]


def _nearest_of(*found: tuple[Array, U64]) -> tuple[Array, U64]:
    nearest = Nearest(*found[0][0].shape)
    for some in found:
        nearest.add(*some)
    return nearest.result()


def _search(
    column: VectorColumn, span: Span, points: Array, metric: str, depth: int, budget: int
) -> tuple[Array, U64]:
    nearest = Nearest(len(points), depth)
    # A batch's distances may be larger than its vectors.
    batch_bytes = min(_BATCH_BYTES, budget // 32) * column.point_bytes
    batch_bytes //= max(column.point_bytes, points.itemsize * len(points))
    with one_blas_thread(), np.errstate(all="ignore"):
        for ids, vectors in column.read(span, max(batch_bytes, 1), metric):
            nearest.add(distances(points_of(vectors), points, metric == "dot").T, ids)
    found, ids = nearest.result()
    return found, _as_addresses(column, ids, np.isfinite(found))


def _as_addresses(column: VectorColumn, ids: U64, is_row: Array) -> U64:
    if column.snapshot.has_stable_row_ids:
        ids[is_row] = column.snapshot.dataset.get_row_addresses(pa.array(ids[is_row])).to_numpy()
    return ids


def _true_distances(
    column: VectorColumn, queries: Array, metric: str, settings: Mapping[str, int], budget: int
) -> Array:
    """Return the exact distance of each result, in shape (queries, k)."""
    exact = np.full((len(queries), settings["k"]), np.inf)
    for number, rows in _run(column, queries, metric, settings, budget, column.path):
        _, vectors = column.indexable(rows.combine_chunks(), metric)
        points, query = points_of(vectors), points_of(queries[number : number + 1])
        with np.errstate(all="ignore"):
            exact[number, : len(points)] = distances(points, query, metric == "dot")[:, 0]
    return exact


def _addresses(
    column: VectorColumn, queries: Array, metric: str, settings: Mapping[str, int], budget: int
) -> U64:
    ids = np.full((len(queries), settings["k"]), GONE)
    # On format 0.1, a query cannot return addresses.
    for number, rows in _run(column, queries, metric, settings, budget, "_rowid"):
        ids[number, : len(rows)] = rows
    return _as_addresses(column, ids, ids != GONE)


def _run(
    column: VectorColumn,
    queries: Array,
    metric: str,
    settings: Mapping[str, int],
    budget: int,
    wanted: str,
) -> Iterator[tuple[int, pa.ChunkedArray]]:
    """Yield each query's number, and the `wanted` column of its results, from the index alone."""
    snapshot = column.snapshot
    dataset = snapshot.table.open(snapshot.version, budget // 2)
    taken = settings["k"] * (settings.get("refine_factor") or int(wanted == column.path))
    at_once = int(np.clip(budget // (16 * column.point_bytes * taken + 1), 1, _QUERIES_AT_ONCE))
    segments = [segment for segment in snapshot.segments if segment.fields == (column.field,)]
    # Each query of a batch holds the partitions that it probes, unless they share the cached ones.
    if sum(segment.size for segment in segments) > budget // 2:
        at_once = 1
    # Lance refuses a batch if the table has the column that it adds, and fails on early indices.
    is_early = any(not segment.version for segment in segments)
    for span in spans_of(
        len(queries), 1 if is_early or _QUERY in dataset.schema.names else at_once
    ):
        batch = queries[span.start : span.stop] if len(span) > 1 else queries[span.start]
        nearest: dict[str, Any] = {"column": column.path, "q": batch, "metric": metric, **settings}
        found = dataset.to_table([wanted, "_distance"], nearest=nearest, fast_search=True)
        owners = found[_QUERY].to_numpy() if len(span) > 1 else np.zeros(len(found))
        for number in range(len(span)):
            yield span.start + number, found.columns[-2].filter(owners == number)
