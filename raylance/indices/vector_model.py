"""What an index does to a vector: the partition that it picks, and the code that it stores."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from raylance.indices.vector_files import VectorFiles
from raylance.kernels.arrays import Array
from raylance.kernels.centroids import assign, squared_norms

_REPAYS_NUMBA = 1 << 24
"""Values that one process encodes. numpy loses 10 ms a million, and numba takes 0.4 s to load."""
_values_so_far = 0


def points_of(vectors: Array) -> Array:
    """As float32. Squared distances between binary vectors' points are Hamming distances."""
    with np.errstate(over="ignore"):
        wide = np.unpackbits(vectors, axis=1) if vectors.dtype == np.uint8 else vectors
        return wide.astype(np.float32, copy=False)


def usable(vectors: Array) -> Array:
    """Without those near the end of float32, one of which would spoil every sum."""
    with np.errstate(over="ignore"):
        is_usable = squared_norms(points_of(vectors)) < 1e32
    return vectors if is_usable.all() else vectors[is_usable]


def to_quantize(points: Array, own_centroids: Array, by_dot: bool) -> Array:
    """What a PQ code stands for: the way from the centroid, but by dot product the whole point."""
    return points if by_dot else points - own_centroids


@dataclass(frozen=True)
class VectorModel:
    """Vectors are as `VectorColumn` gives them."""

    files: VectorFiles
    rows: int = 0
    """How many it is about to encode in all."""

    @property
    def by_dot(self) -> bool:
        return self.files.metric == "dot"

    @cached_property
    def centroids(self) -> Array:
        return points_of(self.files.centroids)

    @cached_property
    def codebook(self) -> Array | None:
        settings = self.files.quantizer
        if self.files.compression != "PQ":
            return None
        shape = (settings["num_sub_vectors"], 1 << settings["nbits"], -1)
        return self.files.codebook.astype(np.float32).reshape(shape)

    @property
    def bounds(self) -> tuple[float, float] | None:
        """The values that an SQ code spans."""
        bounds = self.files.quantizer.get("bounds")
        return (bounds["start"], bounds["end"]) if bounds else None

    def partitions(self, points: Array) -> Array:
        return assign(points, self.centroids, self.by_dot)

    @cached_property
    def _repays_numba(self) -> bool:
        global _values_so_far
        _values_so_far += self.rows * self.centroids.shape[1]
        return bool(_values_so_far >= _REPAYS_NUMBA)

    def codewords(self, points: Array, partitions: Array) -> Array:
        """The nearest by Euclidean distance under any metric, as `create_index` picks them."""
        codebook = self.codebook
        assert codebook is not None
        quantized = to_quantize(points, self.centroids[partitions], self.by_dot)
        if not self._repays_numba:
            parts = zip(np.hsplit(quantized, len(codebook)), codebook, strict=True)
            return np.stack([assign(*part, by_dot=False) for part in parts], 1).astype(np.uint8)
        from raylance.kernels.codebooks import encode

        return encode(quantized, codebook)

    def encode(self, vectors: Array) -> tuple[Array, Array]:
        """Each vector's partition, and its code, for FLAT, SQ and PQ."""
        points = points_of(vectors)
        partitions = self.partitions(points)
        if self.codebook is not None:
            codes = self.codewords(points, partitions)
            is_packed = self.files.quantizer["nbits"] == 4
            return partitions, codes[:, ::2] | codes[:, 1::2] << 4 if is_packed else codes
        if self.bounds:
            low, high = self.bounds
            levels = np.subtract(vectors, low, dtype=np.float64)
            levels *= 255
            levels /= high - low or np.inf
            return partitions, levels.clip(0, 255, out=levels).astype(np.uint8)
        return partitions, vectors
