"""How well centroids suit a sample of points, as estimates that know their own error."""

from dataclasses import dataclass

import numpy as np

from raylance.kernels.arrays import Array, run_bounds, stable_order
from raylance.kernels.kmeans import scores, squared_norms

NEIGHBOURS = 10


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float
    """The standard error."""

    @staticmethod
    def mean_of(values: Array) -> "Estimate":
        spread = values.std(dtype=np.float64) / np.sqrt(len(values))
        return Estimate(float(values.mean(dtype=np.float64)), float(spread))

    def over(self, other: "Estimate") -> "Estimate":
        ratio = self.value / other.value
        return Estimate(ratio, float(np.hypot(self.error, ratio * other.error)) / other.value)

    def less(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, float(np.hypot(self.error, other.error)))

    def at_least(self, errors: float) -> float:
        return self.value - errors * self.error


def _means_of_others(values: Array, labels: Array) -> Array:
    """For each row, the mean of the other rows with its label, or 0."""
    order = stable_order(labels)
    bounds = run_bounds(labels[order])
    sizes, groups = np.diff(bounds), np.empty(len(labels), np.int64)
    groups[order] = np.repeat(np.arange(len(sizes)), sizes)
    sums = np.add.reduceat(values[order], bounds[:-1])
    means: Array = (sums[groups] - values) / (sizes - 1).clip(1).astype(np.float32)[groups, None]
    return means


def off_centre(residuals: Array, labels: Array, floor: float) -> Estimate:
    """The share of the squared error that moving each centroid to its points' mean would save.

    k-means leaves none, so it needs no earlier measurement to be compared with. `labels` has a
    column for each sub-vector, and `floor` is an error too small to matter.
    """
    rows, subs = labels.shape
    parts = residuals.reshape(rows * subs, -1)
    distinct = (labels.astype(np.int64) * subs + np.arange(subs)).ravel()
    others = _means_of_others(parts, distinct).reshape(residuals.shape)
    return _share(np.einsum("ij,ij->i", residuals, others), residuals, floor)


def outvoted(residuals: Array, labels: Array) -> Estimate:
    """`off_centre` for bits, where a centroid is the majority of its points."""
    others = _means_of_others(np.abs(residuals), labels)
    return _share(((2 * np.abs(residuals) - 1) * (others > 0.5)).sum(axis=1), residuals, 1)


def _share(savings: Array, residuals: Array, floor: float) -> Estimate:
    saved = Estimate.mean_of(savings)
    total = float(squared_norms(residuals).mean(dtype=np.float64)) + floor
    return Estimate(saved.value / total, 2 * saved.error / total)  # a point counts in others' too


def imbalance(sizes: Array) -> float:
    """The size of a row's partition on average, as a multiple of what even partitions give."""
    sizes, rows = sizes.astype(np.float64), int(sizes.sum())
    return float(len(sizes) * (sizes @ (sizes - 1)) / max(rows * (rows - 1), 1))


def distances(points: Array, queries: Array, by_dot: bool) -> Array:
    """Squared, or negative products. A row for each point, and a column for each query."""
    found = scores(points, queries, by_dot)
    if not by_dot:
        found += squared_norms(points - queries.mean(axis=0))[:, None]
    return found


def recalls(exact: Array, estimated: Array, probed_as: Array, scanned: int) -> Array:
    """For each query, the share of its neighbours that a scan of that many points finds.

    Each array has a row for each query: a point's distance, what its code makes of that, and the
    place of its partition in the order of probing.
    """
    seen = np.argsort(probed_as, axis=1, kind="stable")[:, :scanned]
    best = np.argpartition(np.take_along_axis(estimated, seen, 1), NEIGHBOURS)[:, :NEIGHBOURS]
    found = np.take_along_axis(exact, np.take_along_axis(seen, best, 1), 1)
    limits = np.partition(exact, NEIGHBOURS - 1)[:, NEIGHBOURS - 1, None]
    shares: Array = (found <= limits).mean(axis=1)
    return shares
