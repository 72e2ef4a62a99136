"""The kernels of training, against plain float64 arithmetic."""

import numpy as np
import pytest

from raylance.kernels.fit import off_centre
from raylance.kernels.kmeans import assign, train_centroids
from raylance.kernels.pq import encode, train_codebook


def squared_distances(points, centres):
    return np.square(points[:, None].astype(np.float64) - centres).sum(axis=2)


@pytest.mark.parametrize("seed", range(12))
def test_each_point_gets_its_nearest_codeword_and_centroid(seed):
    rng = np.random.default_rng(seed)
    rows, subs, width = rng.choice([1, 15, 16, 17, 257, 600]), *rng.integers(1, 20, 2)
    offset = rng.choice([0, 1000])
    points = (rng.normal(size=(rows, subs * width)) + offset).astype(np.float32)
    codebook = (rng.normal(size=(subs, rng.choice([16, 256]), width)) + offset).astype(np.float32)
    codes = encode(points, codebook)
    for sub, part in enumerate(np.hsplit(points, subs)):
        exact = squared_distances(part, codebook[sub])
        for chosen in (codes[:, sub], assign(part, codebook[sub], by_dot=False)):
            np.testing.assert_allclose(exact[np.arange(rows), chosen], exact.min(1), atol=1e-4)


def test_a_codebook_comes_near_the_least_possible_error():
    points = np.random.default_rng(0).random((20_000, 3), np.float32)
    codebook = train_codebook(points, 1, 16, 50)
    for sub in range(3):  # even steps are best for an even spread
        error = squared_distances(points[:, sub, None], codebook[sub]).min(axis=1).mean()
        assert error < 1.1 / 12 / 16**2


def test_partitions_stay_even_where_plain_k_means_gives_one_centroid_all():
    rng = np.random.default_rng(0)
    points = (rng.normal(size=(4096, 200)) * rng.lognormal(0, 0.2, (4096, 1))).astype(np.float32)
    sizes = np.bincount(assign(points, train_centroids(points, 16, False, 50), False))
    assert sizes.max() < len(points) / 3


def test_off_centre_is_what_moving_the_centroids_would_save():
    rng = np.random.default_rng(0)
    labels, noise = rng.integers(50, size=(2000, 1)), rng.normal(size=(2000, 8))
    shifts = rng.choice([-0.5, 0.5], (50, 8))[labels[:, 0]]
    assert off_centre(noise, labels, 0).value == pytest.approx(0, abs=0.01)
    assert off_centre(noise + shifts, labels, 0).value == pytest.approx(0.25 / 1.25, abs=0.02)
