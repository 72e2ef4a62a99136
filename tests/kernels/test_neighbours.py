import numpy as np
import pytest

from raylance.kernels.locality import cluster_points
from raylance.kernels.neighbours import Nearest, Ranks, result_ranks


@pytest.mark.parametrize("seed", range(8))
def test_the_nearest_rows_are_those_of_a_full_sort(seed):
    rng = np.random.default_rng(seed)
    rows, depth = rng.integers(1, 400), rng.integers(1, 60)
    distances = rng.normal(size=(5, rows)).astype(np.float32)
    distances[:, ::7] = np.nan
    nearest = Nearest(5, depth)
    for batch in np.array_split(np.arange(rows), rng.integers(1, 9)):
        nearest.add(distances[:, batch], batch.astype(np.uint64))
    found, ids = nearest.result()
    for own, kept, kept_ids in zip(distances, found, ids, strict=True):
        expected = sorted((d, id_) for id_, d in enumerate(own) if not np.isnan(d))[:depth]
        assert list(zip(kept, kept_ids, strict=True))[: len(expected)] == expected
        assert np.isinf(kept[len(expected) :]).all()


def test_a_neighbour_that_is_not_probed_frees_its_place():
    results = result_ranks(np.array([[1, 0, 1, 1, 1], [0, 0, 0, 0, 1]], bool), 3)
    assert results.tolist() == [[0, 2, 3], [4, np.inf, np.inf]]
    ranks = Ranks(np.array([[5, 0, 0], [0, 0, 0]]), results)
    assert ranks.found(6, np.array([3, 6])).tolist() == [[2, 0], [3, 1]]
    assert ranks.found(1, np.array([3, 6])).tolist() == [[2, 0], [2, 1]]


@pytest.mark.parametrize("count", [0, 1, 30, 700, 13_000])
@pytest.mark.parametrize("kind", ["groups", "equal", "not finite"])
def test_clustering_orders_every_point_once_and_keeps_groups_together(count, kind):
    rng = np.random.default_rng(count)
    groups = rng.integers(5, size=count + 1)
    points = (rng.normal(size=(5, 160))[groups] + 0.1 * rng.normal(size=(count + 1, 160))).astype(
        "f"
    )
    if kind != "groups":
        points[:: 1 if kind == "equal" else 3] = 1 if kind == "equal" else np.inf
    order = cluster_points(points)
    assert sorted(order) == list(range(count + 1))
    if kind == "groups" and count > 100:
        assert np.count_nonzero(np.diff(groups[order])) < 15
