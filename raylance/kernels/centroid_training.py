"""Trains centroids by mini-batch k-means, in steps whose parts can run as parallel tasks.

In a step, a `Search` tallies a batch of points, and `Clusters` move by the tallies. All centroids
compete in every step. Training them group by group would cut natural clusters apart, which costs
points of recall. Points are float32, in random order.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from raylance.kernels.arrays import Array, offsets_of
from raylance.kernels.kmeans import assign, directions, squared_norms, sums_by_label

if TYPE_CHECKING:
    from raylance.kernels.centroid_tree import CentroidTree

MOST_FLAT_CENTROIDS = 256
"""More are searched through a tree."""
_MOST_STEPS, _KEPT = 32, 0.7
_FIRST_POINTS, _LEAST_POINTS = 8, 2048
"""The points that early steps remember: for each centroid, and in all."""
_OVERSHOOT = 1.6
_UNDERFULL = 0.03
"""A centroid with less than this share of the usual number of points is replaced."""
_SURE_POINTS = 8
"""A cluster that expects so many points of a batch does not get none by chance."""
_SPLIT_GAP = 0.05
_COPY_GAP = 0.01
"""A squared distance, as a share of the centroids' variance."""
_MARGIN, _LAST_MARGIN = 0.45, 0.55
_HEAD_POINTS, _HEAD_STEPS = 24, 4


class Step(NamedTuple):
    number: int
    rows: int
    kept: float
    """The share of its weight that a cluster keeps from earlier steps."""
    is_early: bool = False
    """Whether enough steps follow to settle a split or an overshoot."""
    is_last: bool = False

    def remembers(self, rows: int) -> bool:
        """Whether the centroids then stand for more than so many points."""
        return self.kept == 1 or self.rows > rows * (1 - self.kept)


def plan_steps(count: int, rows: int, most: int) -> list[Step]:
    """Plan growing batches, since rough centroids need few points. The last step takes all."""
    steps = min(most, _MOST_STEPS) if count > 1 else 1
    kept = _KEPT ** (_MOST_STEPS / steps)
    first = min(max(_FIRST_POINTS * count, _LEAST_POINTS), rows)
    remembered = np.geomspace(first, max(first, rows // 2), steps - 1).tolist()
    return [
        *(
            Step(number, max(round(size * (1 - kept)), 1), kept, 1 < number < steps - 5)
            for number, size in enumerate(remembered)
        ),
        Step(steps - 1, rows, 0, is_last=True),
    ]


def batches(steps: Sequence[Step], held: int) -> Iterator[tuple[Step, float, float]]:
    """Yield each step with the shares of `held` points at which its batch starts and ends.

    A step that wants more points is cut into several. A start of 0 begins a pass over the points.
    """
    start = 0.0
    for step in steps:
        for part in range(max(round(step.rows / held), 1)):
            share = min(step.rows / held, 1)
            start = start if start + share <= 1 else 0
            yield step._replace(kept=1) if part else step, start, start + share
            start += share


def share_of(rows: Array, start: float, stop: float) -> Array:
    return rows[round(start * len(rows)) : round(stop * len(rows))]


class Tally(NamedTuple):
    """What a batch gave some clusters, in sums over the ways from their centroids to the points."""

    clusters: Array
    sizes: Array
    sums: Array
    errors: Array


@dataclass(frozen=True)
class Clusters:
    """Some of the clusters: a random part, so that a split need not look at the others."""

    centroids: Array
    weights: Array
    errors: Array
    """The squared distances of a cluster's points, summed with the same weights."""
    groups: Array | None = None
    """Their groups in the next step's tree."""

    @staticmethod
    def at(seeds: Array, heads: Array | None) -> "Clusters":
        return Clusters(seeds, np.zeros(len(seeds)), np.zeros(len(seeds)), _groups(seeds, heads))

    def moved(self, step: Step, heads: Array | None, *tallies: Tally) -> "Clusters":
        weights, errors = self.weights * step.kept, self.errors * step.kept
        centroids, remembered = np.zeros_like(self.centroids), weights.copy()
        for tally in tallies:
            weights[tally.clusters] += tally.sizes
            errors[tally.clusters] += tally.errors
            centroids[tally.clusters] += tally.sums
        centroids *= ((_OVERSHOOT if step.is_early else 1) / weights.clip(1))[:, None]
        centroids += self.centroids
        if step.is_early:
            # Equal points all go to one half of their cluster. The other must not pass for large.
            is_deserted = (weights == remembered) & (self.weights - remembered > _SURE_POINTS)
            weights[is_deserted] = errors[is_deserted] = 0
            _split_largest(centroids, weights, errors, np.random.default_rng(step.number))
        return Clusters(centroids, weights, errors, _groups(centroids, heads))


def _groups(centroids: Array, heads: Array | None) -> Array | None:
    return None if heads is None else assign(centroids, heads, by_dot=False)


def _split_largest(
    centroids: Array, weights: Array, errors: Array, rng: np.random.Generator
) -> None:
    """Replace each underfull centroid by halving one of the largest clusters."""
    order = np.argsort(weights)
    large = order[(weights[order] >= min(weights.mean(), 2)) & (errors[order] > 0)][::-1]
    # Where most points are equal, all other clusters are below the mean.
    is_due = weights[order[: len(large)]] < _UNDERFULL * weights[large].clip(max=weights.mean())
    spare, halved = order[: len(large)][is_due], large[is_due]
    gaps = directions(rng.standard_normal((len(spare), centroids.shape[1])))
    gaps *= _SPLIT_GAP * np.sqrt(errors[halved] / weights[halved])[:, None]
    centroids[spare], centroids[halved] = centroids[halved] + gaps, centroids[halved] - gaps
    weights[spare] = weights[halved] = weights[halved] / 2
    errors[spare] = errors[halved] = errors[halved] / 2


def without_copies(*parts: Clusters) -> Array:
    """Return the centroids, but for those without points that lie on another.

    Many equal points leave such copies, and a query would probe them in place of the one with rows.
    """
    centroids = np.concatenate([part.centroids for part in parts])
    is_kept = np.concatenate([part.weights for part in parts]) > 0
    if is_kept.all() or not is_kept.any():
        return centroids
    used, unused = centroids[is_kept], centroids[~is_kept]
    gaps = squared_norms(unused - used[assign(unused, used, by_dot=False)])
    is_kept[~is_kept] = gaps > _COPY_GAP * used.var(axis=0).sum()
    kept: Array = centroids[is_kept]
    return kept


@dataclass(frozen=True)
class Search:
    """All centroids, ready for one step."""

    step: Step
    centroids: Array
    bounds: Array
    """The centroid at which each of the `Clusters` starts, and where the last one ends."""
    bonus: Array
    tree: "CentroidTree | None"

    @staticmethod
    def of(step: Step, *parts: Clusters) -> "Search":
        centroids = np.concatenate([part.centroids for part in parts])
        weights = np.concatenate([part.weights for part in parts])
        spreads = np.concatenate([part.errors for part in parts]) / weights.clip(1e-9)
        # A mean of n points seems farther than it is, by an nth of their spread. In many
        # dimensions, that would leave all points to the few centroids that have most already.
        bonus = spreads.clip(max=np.median(spreads)) / (weights * (1 + step.kept) + 1).clip(2)
        bonus, tree = (bonus * (not step.is_last)).astype(np.float32), None
        if groups := [part.groups for part in parts if part.groups is not None]:
            from raylance.kernels.centroid_tree import CentroidTree  # loads numba

            tree = CentroidTree.of(centroids, np.concatenate(groups), False, bonus)
        return Search(step, centroids, offsets_of([len(p.weights) for p in parts]), bonus, tree)

    def tally(self, points: Array) -> list[Tally]:
        """Return a tally for each of the `Clusters`."""
        if self.tree:
            labels = self.tree.nearest(points, _LAST_MARGIN if self.step.is_last else _MARGIN)
        else:
            labels = assign(points, self.centroids, False, self.bonus)
        ways = self.centroids[labels]
        np.subtract(points, ways, out=ways)
        used, sizes, sums = sums_by_label(ways, labels)
        errors = np.bincount(labels, squared_norms(ways))[used]
        cuts = pairwise(used.searchsorted(self.bounds))
        return [
            Tally(used[a:b] - first, sizes[a:b], sums[a:b], errors[a:b])
            for first, (a, b) in zip(self.bounds[:-1], cuts, strict=True)
        ]

    def next_heads(self) -> Array | None:
        """New ones in each step, or centroids would settle on what the same tree keeps missing."""
        return train_heads(self.centroids, self.step.number + 1)


def train_heads(centroids: Array, seed: int = 0) -> Array | None:
    """Train the heads that divide centroids into a tree's groups, unless there are too few."""
    if len(centroids) <= MOST_FLAT_CENTROIDS:
        return None
    count = int(1.5 * len(centroids) ** 0.5)
    some = np.random.default_rng(seed).permutation(len(centroids))[: _HEAD_POINTS * count]
    return train_centroids(centroids[some], count, False, _HEAD_STEPS)


def train_centroids(points: Array, count: int, by_dot: bool, most_steps: int) -> Array:
    """Train centroids within this task.

    For dot product they get length one, or the longest would attract all points.
    """
    if by_dot:
        return directions(train_centroids(directions(points), count, False, most_steps))
    return train_clusters(points, count, most_steps).centroids


def train_clusters(points: Array, count: int, most_steps: int) -> Clusters:
    seeds = points[-count:]
    clusters = Clusters.at(seeds, train_heads(seeds))
    for step, start, stop in batches(plan_steps(count, len(points), most_steps), len(points)):
        search = Search.of(step, clusters)
        tallies = search.tally(share_of(points, start, stop))
        clusters = clusters.moved(step, search.next_heads(), *tallies)
    return clusters
