"""The queries that a tuning is measured on, with their true neighbours."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from pyroaring import AbstractBitMap

from raylance.errors import InvalidInputError
from raylance.indices.ivf.index import VectorIndex
from raylance.indices.ivf.model import points_of, usable
from raylance.jobs.train.neighbours import Neighbours, count_correct
from raylance.jobs.tune.planner import LEAST_QUERIES, TunePlan
from raylance.kernels.arrays import U64, Array
from raylance.kernels.fit import Estimate
from raylance.kernels.kmeans import squared_norms
from raylance.runtime.engine import Engine
from raylance.table.scans import fetch
from raylance.table.vectors import VectorColumn

_NEIGHBOURS, _MOST_QUERIES, _USUAL_LEAST_QUERIES = 5_120, 1_024, 256
_MOST_REFINE, _DEPTH_OF_ANY_K = 50, 2_000
_ROWS_AT_ONCE = 4_096


@dataclass(frozen=True)
class Queries:
    truth: Neighbours
    k: int
    are_rows: bool

    @staticmethod
    def find(engine: Engine, plan: TunePlan, own: Array | None, is_deep: bool = True) -> "Queries":
        """Search exactly for `own` queries, or for sampled rows.

        With `is_deep`, it also finds the rows that poor codes would rank before the true ones.
        """
        column, budget = plan.column, plan.request.memory_budget
        k = plan.target.k if own is not None else max(plan.target.k, 2)
        depth = min(_MOST_REFINE * k, _DEPTH_OF_ANY_K + 2 * k, plan.rows) if is_deep else k
        count = int(np.clip(_NEIGHBOURS // k, _USUAL_LEAST_QUERIES, _MOST_QUERIES))
        fitting = budget // max(4 * k * column.point_bytes, 256 * depth)
        count = max(min(count, fitting), LEAST_QUERIES // 2) * (2 if is_deep else 1)
        fragments = plan.snapshot.fragment_ids
        if (vectors := own) is None:
            vectors = usable(
                engine.run(VectorColumn.sample, column, fragments, count, plan.metric, 1)
            )
        truth = Neighbours.find(
            engine, column, fragments, vectors[:count], plan.metric, k, depth, budget
        )
        if len(truth) < LEAST_QUERIES // 2 or not np.isfinite(truth.distances[:, k - 1]).all():
            raise InvalidInputError(
                f"Too few rows have a vector in column {column.path} to measure a recall: they are "
                "null, not finite or, for the cosine metric, zero."
            )
        return Queries(truth, k, own is None)

    def halves(self) -> tuple["Queries", "Queries"]:
        """Return those to choose by, and those that are held out to measure the choice."""
        held_out = self.truth[1::2]
        return replace(self, truth=self.truth[::2]), replace(self, truth=held_out)

    def within(self, fragments: AbstractBitMap) -> "Queries":
        """Keep the rows of these fragments, and the queries that still have k of them."""
        truth = self.truth.within(fragments)
        return replace(self, truth=truth[np.isfinite(truth.distances[:, self.k - 1])])

    @cached_property
    def is_correct(self) -> Array:
        """Whether each known row is as near as one of the true k."""
        correct: Array = self.truth.distances <= self.truth.limits(self.k)[:, None]
        return correct

    def recall(self, found: Array) -> Estimate:
        """Return the recall of queries that each found so many true neighbours.

        A row that is its own neighbour is all too easy to find, and does not count.
        """
        return Estimate.mean_of(
            np.maximum(found - self._finds_itself, 0) / (self.k - self._finds_itself)
        )

    def measure(
        self, engine: Engine, index: VectorIndex, query: Mapping[str, int], memory_budget: int
    ) -> Estimate:
        """Run stock queries on the index, and return their recall."""
        asked = self.truth.nearest(self.k), self.k, query
        return self.recall(count_correct(engine, index.column, *asked, memory_budget))

    @cached_property
    def _finds_itself(self) -> Array:
        own = -squared_norms(self.truth.points) if self.truth.by_dot else 0
        return np.asarray(self.are_rows & (own <= self.truth.limits(self.k)), np.int64)


def recall_of_rows(
    engine: Engine, plan: TunePlan, index: VectorIndex, query: Mapping[str, int]
) -> float:
    """Measure the recall of stock queries with these settings, with sampled rows as queries."""
    rows = Queries.find(engine, plan, None, is_deep=False).within(index.coverage)
    return rows.measure(engine, index, query, plan.request.memory_budget).value


def read_points(column: VectorColumn, addresses: U64, metric: str) -> Array:
    """Return the points at these addresses, in the shape of the addresses."""
    distinct, inverse = np.unique(addresses, return_inverse=True)
    parts = np.split(distinct, range(_ROWS_AT_ONCE, len(distinct), _ROWS_AT_ONCE))
    columns = (fetch(column.snapshot, part, [column.path]).column(0) for part in parts)
    points = [points_of(column.indexable(c.combine_chunks(), metric)[1]) for c in columns]
    return np.concatenate(points)[inverse.reshape(addresses.shape)]
