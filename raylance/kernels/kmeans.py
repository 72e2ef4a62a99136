"""IVF centroids: training them, and finding each point's own. Points are float32."""

import heapq
import itertools
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
from threadpoolctl import threadpool_limits

from raylance.kernels.arrays import Array, spans_of, stable_order

_SCORES_AT_ONCE = 1 << 18
_MOST_AT_ONE_LEVEL = 256
# For each stage of Lloyd's algorithm: the share of the points, the least of them for each
# centroid, and the rounds. Early stages, which move centroids far, need fewer points.
_STAGES = ((1 / 4, 128, 6), (1 / 4, 128, 6), (1 / 2, 256, 5), (1, 256, 2))
_MENDING_POINTS, _MENDING_ROUNDS = 256, 2
_STARVED = 0.1
"""A centroid with less than this share of the usual number of points is put to better use."""
_lock, _limit, _users = threading.Lock(), ExitStack(), 0


def scores(points: Array, centroids: Array, by_dot: bool) -> Array:
    """For each point, a value for each centroid that is less the nearer that is."""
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
    """Points of length one, but for those at 0."""
    unit: Array = points / np.sqrt(squared_norms(points)).clip(1e-30)[:, None]
    return unit


def train_centroids(points: Array, count: int, by_dot: bool, most_rounds: int) -> Array:
    """From points in random order. By dot product they have length one, or the longest wins all."""
    if by_dot:
        return directions(train_centroids(directions(points), count, False, most_rounds))
    if count <= _MOST_AT_ONE_LEVEL:
        return _at_one_level(points, count, most_rounds)
    groups = int(np.sqrt(count))
    tops = _at_one_level(points[: len(points) * groups // count], groups, most_rounds)
    labels = assign(points, tops, False)
    quotas = np.diff(np.cumsum(np.bincount(labels)) * count // len(points), prepend=0)
    start = [
        _at_one_level(points[labels == group], quota, most_rounds)
        for group, quota in enumerate(quotas.tolist())
        if quota
    ]
    # A few rounds mend the borders between the groups.
    mending = points[: _MENDING_POINTS * count]
    return _lloyd(mending, np.concatenate(start), min(_MENDING_ROUNDS, most_rounds))[0]


def refine_centroids(centroids: Array, batches: Iterable[Array], by_dot: bool) -> Array:
    """Move each centroid to the running mean of its points, which need not fit in memory."""
    from sklearn.cluster import MiniBatchKMeans

    model = MiniBatchKMeans(
        len(centroids), init=centroids, n_init=1, reassignment_ratio=0, compute_labels=False
    )
    for points in batches:
        model.partial_fit(directions(points) if by_dot else points)
    refined: Array = model.cluster_centers_
    return directions(refined) if by_dot else refined


def _at_one_level(points: Array, count: int, most_rounds: int) -> Array:
    """In many dimensions, Lloyd's algorithm alone leaves most points to a few centroids."""
    centroids = points[:count]
    for stage, (share, least, rounds) in enumerate(_STAGES, 1):
        some = points[: max(int(share * len(points)), least * count)]
        centroids, labels = _lloyd(some, centroids, min(rounds, most_rounds))
        if stage < len(_STAGES):
            centroids = _evened_out(some, labels, centroids)
    return centroids


def _evened_out(points: Array, labels: Array, centroids: Array) -> Array:
    """For each starved centroid, halve the largest cluster."""
    count = len(centroids)
    sizes = np.bincount(labels, minlength=count)
    members = np.split(stable_order(labels), np.cumsum(sizes)[:-1])
    is_fed = sizes >= _STARVED * len(points) / count
    ties = itertools.count()
    heap = [(-sizes[i], next(ties), members[i], centroids[i]) for i in np.flatnonzero(is_fed)]
    heapq.heapify(heap)
    indivisible: list[Array] = []
    while heap and len(heap) + len(indivisible) < count:
        _, _, rows, centroid = heapq.heappop(heap)
        halves = _halves(points[rows])
        for half in halves:
            heapq.heappush(heap, (-len(half), next(ties), rows[half], points[rows[half]].mean(0)))
        if not halves:
            indivisible.append(centroid)
    kept = [*indivisible, *(centroid for *_, centroid in heap), *centroids[~is_fed]]
    return np.stack(kept)[np.arange(count) % len(kept)]


def _halves(points: Array) -> list[Array]:
    """Cut across the principal direction. None if the points are all alike."""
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


def _lloyd(points: Array, start: Array, rounds: int) -> tuple[Array, Array]:
    from sklearn.cluster import KMeans  # slow to import, so only where it runs

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Number of distinct clusters")
        model = KMeans(len(start), init=start, n_init=1, max_iter=rounds, tol=0).fit(points)
    return model.cluster_centers_, model.labels_


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit is the whole process's, so only the last thread to leave may lift it."""
    global _users
    with _lock:
        if not _users:
            _limit.enter_context(threadpool_limits(1, "blas"))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _limit.close()
