"""Trains IVF centroids, and assigns points to them. Points are float32."""

import heapq
import itertools
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache

import numpy as np
from threadpoolctl import ThreadpoolController

from raylance.kernels.arrays import Array, spans_of, stable_order

_SCORES_AT_ONCE = 1 << 18
_MOST_FLAT_CENTROIDS = 256
# For each stage of Lloyd's algorithm: the share of the points, the least of them for each
# centroid, and the iterations. Early stages, which move centroids far, need fewer points.
_STAGES = ((1 / 4, 128, 6), (1 / 4, 128, 6), (1 / 2, 256, 5), (1, 256, 2))
_BORDER_POINTS, _BORDER_ITERATIONS = 256, 2
_UNDERFULL = 0.1
"""A centroid with less than this share of the usual number of points is replaced."""
_lock, _limit, _users = threading.Lock(), ExitStack(), 0


def scores(points: Array, centroids: Array, by_dot: bool) -> Array:
    """Return a score for each point and centroid, which is lower the nearer they are."""
    if by_dot:
        products: Array = points @ -centroids.T
        return products
    centre = centroids.mean(axis=0)  # far from 0, float32 products lose the digits
    around = centroids - centre
    found: Array = (points - centre) @ (-2 * around).T
    found += squared_norms(around)
    return found


def assign(points: Array, centroids: Array, by_dot: bool) -> Array:
    nearest = np.empty(len(points), np.uint32)
    for span in spans_of(len(points), max(_SCORES_AT_ONCE // len(centroids), 512)):
        rows = slice(span.start, span.stop)
        nearest[rows] = scores(points[rows], centroids, by_dot).argmin(axis=1)
    return nearest


def squared_norms(points: Array) -> Array:
    norms: Array = np.einsum("ij,ij->i", points, points)
    return norms


def directions(points: Array) -> Array:
    """Scale points to length one. Those at the origin stay there."""
    unit: Array = points / np.sqrt(squared_norms(points)).clip(1e-30)[:, None]
    return unit


def train_centroids(points: Array, count: int, by_dot: bool, most_iterations: int) -> Array:
    """Train centroids on points in random order, in two levels if there are many centroids.

    For dot product they get length one, or the longest would attract all points.
    """
    if by_dot:
        return directions(train_centroids(directions(points), count, False, most_iterations))
    if count <= _MOST_FLAT_CENTROIDS:
        return _train_flat(points, count, most_iterations)
    groups = int(np.sqrt(count))
    coarse = _train_flat(points[: len(points) * groups // count], groups, most_iterations)
    labels = assign(points, coarse, False)
    quotas = np.diff(np.cumsum(np.bincount(labels)) * count // len(points), prepend=0)
    start = [
        _train_flat(points[labels == group], quota, most_iterations)
        for group, quota in enumerate(quotas.tolist())
        if quota
    ]
    # A few iterations over all centroids correct the borders between the groups.
    sample = points[: _BORDER_POINTS * count]
    return _lloyd(sample, np.concatenate(start), min(_BORDER_ITERATIONS, most_iterations))[0]


def refine_centroids(centroids: Array, batches: Iterable[Array], by_dot: bool) -> Array:
    """Move each centroid to the running mean of its points, which need not fit in memory."""
    from sklearn.cluster import MiniBatchKMeans

    kmeans = MiniBatchKMeans(
        len(centroids), init=centroids, n_init=1, reassignment_ratio=0, compute_labels=False
    )
    for points in batches:
        kmeans.partial_fit(directions(points) if by_dot else points)
    refined: Array = kmeans.cluster_centers_
    return directions(refined) if by_dot else refined


def _train_flat(points: Array, count: int, most_iterations: int) -> Array:
    """Train centroids in stages, and rebalance them in between.

    In many dimensions, Lloyd's algorithm alone leaves most points to a few centroids.
    """
    centroids = points[:count]
    for stage, (share, least, iterations) in enumerate(_STAGES, 1):
        some = points[: max(int(share * len(points)), least * count)]
        centroids, labels = _lloyd(some, centroids, min(iterations, most_iterations))
        if stage < len(_STAGES):
            centroids = _rebalanced(some, labels, centroids)
    return centroids


def _rebalanced(points: Array, labels: Array, centroids: Array) -> Array:
    """Replace each underfull centroid by halving the largest cluster."""
    count = len(centroids)
    sizes = np.bincount(labels, minlength=count)
    members = np.split(stable_order(labels), np.cumsum(sizes)[:-1])
    is_kept = sizes >= _UNDERFULL * len(points) / count
    ties = itertools.count()
    heap = [(-sizes[i], next(ties), members[i], centroids[i]) for i in np.flatnonzero(is_kept)]
    heapq.heapify(heap)
    indivisible: list[Array] = []
    while heap and len(heap) + len(indivisible) < count:
        _, _, rows, centroid = heapq.heappop(heap)
        halves = _halves(points[rows])
        for half in halves:
            heapq.heappush(heap, (-len(half), next(ties), rows[half], points[rows[half]].mean(0)))
        if not halves:
            indivisible.append(centroid)
    kept = [*indivisible, *(centroid for *_, centroid in heap), *centroids[~is_kept]]
    return np.stack(kept)[np.arange(count) % len(kept)]


def _halves(points: Array) -> list[Array]:
    """Split points across their principal direction. Return no halves if all are alike."""
    if (points == points[0]).all():
        return []
    around = points - points.mean(axis=0)
    around /= np.abs(around).max()
    direction = around[squared_norms(around).argmax()]
    for _ in range(3):
        direction = directions(direction[None])[0] @ around.T @ around
    is_beyond = around @ directions(direction[None])[0] > 0
    halves = [np.flatnonzero(is_beyond), np.flatnonzero(~is_beyond)]
    return halves if all(map(len, halves)) else []


def _lloyd(points: Array, start: Array, iterations: int) -> tuple[Array, Array]:
    from sklearn.cluster import KMeans  # slow to import, so only where it runs

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Number of distinct clusters")
        kmeans = KMeans(len(start), init=start, n_init=1, max_iter=iterations, tol=0).fit(points)
    return kmeans.cluster_centers_, kmeans.labels_


@lru_cache(maxsize=1)
def _thread_pools(modules: int) -> ThreadpoolController:
    """Find the loaded thread pools. That takes a millisecond, and only an import adds one."""
    return ThreadpoolController()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread. The limit is process-wide, so the last user to leave lifts it."""
    global _users
    with _lock:
        if not _users:
            _limit.enter_context(_thread_pools(len(sys.modules)).limit(limits=1, user_api="blas"))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _limit.close()


@contextmanager
def one_thread() -> Iterator[None]:
    """Train on this thread alone, where tasks fill the cores already."""
    import sklearn.cluster  # noqa: F401  # only a library that is loaded can be limited

    with one_blas_thread(), _thread_pools(len(sys.modules)).limit(limits=1, user_api="openmp"):
        yield
