"""Finds where the rows of a vector index's partitions lie, from the row ids in the index."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
from pyroaring import FrozenBitMap

from raylance.indices.ivf.files import VectorFiles, known_files
from raylance.indices.kinds import kind_of
from raylance.indices.remap import holds_row_ids
from raylance.indices.segment_writer import SegmentInputs
from raylance.jobs.sort_order.ranking import rank_partitions
from raylance.kernels.arrays import GONE, U64, Array, high_halves, offsets_of, run_bounds
from raylance.kernels.locality import as_points
from raylance.storage.location import in_parallel
from raylance.table.row_array import RowSpace
from raylance.table.segments import Segment
from raylance.table.snapshot import Snapshot

_MOST_SAMPLED_ROWS = 1 << 14  # of one partition
_REQUEST_ENTRIES = 1 << 17  # what one request holds
_LONGEST_GAP = 4  # rows of other partitions that do not end a range of adjacent rows
_RADIUS_PARTITIONS, _RADIUS_ENTRIES = 8, 32
_RQ_NORM_PER_SCALE = 0.2  # half of the expected inner product of a unit vector and its ±1/2 signs


@dataclass(frozen=True, eq=False)
class PartitionSample:
    """One in every `stride` rows of a partition."""

    rows: Array
    """Row numbers, ascending."""
    stride: int

    @cached_property
    def range_bounds(self) -> Array:
        """Where each range of adjacent rows starts in `rows`, and where the last one ends."""
        gaps = np.diff(self.rows, prepend=self.rows[:1]) > _LONGEST_GAP * self.stride
        return run_bounds(np.cumsum(gaps))

    @property
    def range_count(self) -> int:
        """The partition's ranges. A sampled row with no neighbour stands for `stride` of them."""
        lengths = np.diff(self.range_bounds)
        return len(lengths) + (self.stride - 1) * int(np.count_nonzero(lengths == 1))

    def rows_at(self, positions: Array) -> Array:
        """Return the rows at fractional positions in `rows`, unsampled ones included."""
        whole = positions.astype(np.int64)
        before, after = (self.rows[np.clip(whole + s, 0, len(self.rows) - 1)] for s in (-1, 1))
        spacing = np.minimum(self.rows[whole] - before, after - self.rows[whole])
        beyond = (positions - whole) * spacing if self.stride > 1 else np.zeros(len(whole))
        rows: Array = self.rows[whole] + beyond.astype(np.int64)
        return rows


class Partitions:
    """A vector index's partitions, over the segments that share the largest one's IVF model."""

    def __init__(self, snapshot: Snapshot, inputs: SegmentInputs, space: RowSpace) -> None:
        self.snapshot, self.inputs, self.space = snapshot, inputs, space
        self.reference: VectorFiles = known_files(inputs.reference.folder)
        self._files = {segment: known_files(segment.folder) for segment in inputs.shares}
        self.sizes: Array = np.sum([np.diff(f.bounds) for f in self._files.values()], axis=0)
        """The entries of each partition, those of deleted rows included."""
        self._samples: dict[int, PartitionSample] = {}

    @staticmethod
    def of(snapshot: Snapshot, name: str, space: RowSpace) -> "Partitions | None":
        """Open a vector index. Return None if it is of another kind or layout, or is empty."""
        if not kind_of(snapshot.indices[name][0]).is_vector:
            return None
        inputs = SegmentInputs.choose(snapshot, name, snapshot.fragment_ids)
        if inputs.codec is None or not inputs.shares:
            return None
        partitions = Partitions(snapshot, inputs, space)
        return partitions if partitions.sizes.any() else None

    @property
    def field(self) -> int:
        return self.inputs.reference.fields[0]

    @cached_property
    def points(self) -> Array:
        """The centroids, in the space and the units of `squared_radius`."""
        metric = self.reference.metric.replace("cosine", "l2")  # they are means of unit vectors
        return np.nan_to_num(as_points(self.reference.centroids, metric))

    @cached_property
    def squared_radius(self) -> float:
        return _squared_radius(max(self._files.values(), key=lambda files: files.bounds[-1]))

    @cached_property
    def ranks(self) -> Array:
        return rank_partitions(self.reference.folder)[:-1]

    @cached_property
    def order(self) -> Array:
        """The partitions as a recluster would lay them out."""
        return np.argsort(self.ranks)

    @cached_property
    def shares(self) -> Array:
        shares: Array = self.sizes / self.sizes.sum()
        return shares

    @cached_property
    def starts(self) -> Array:
        """For each partition, the share of the rows that come before it in `order`."""
        before: Array = offsets_of(self.sizes[self.order])[:-1] / self.sizes.sum()
        return before.take(self.ranks.astype(np.int64))

    def evenly_spaced(self, count: int) -> Array:
        """Return the partitions of `count` rows that are evenly spaced in `order`."""
        ends = np.cumsum(self.shares[self.order])
        return self.order.take(np.searchsorted(ends, (np.arange(count) + 0.5) / count))

    def sample(self, partitions: Iterable[int]) -> dict[int, PartitionSample]:
        wanted = sorted(set(partitions))
        new = [partition for partition in wanted if partition not in self._samples]
        strides = np.maximum(-(-self.sizes[new] // _MOST_SAMPLED_ROWS), 1)
        found = [self._read(segment, new, strides) for segment in self._files] if new else []
        for partition, stride, *rows in zip(new, strides.tolist(), *found, strict=True):
            self._samples[partition] = PartitionSample(np.unique(np.concatenate(rows)), stride)
        return {partition: self._samples[partition] for partition in wanted}

    def _read(self, segment: Segment, partitions: list[int], strides: Array) -> list[Array]:
        """Return, for each partition, the numbers of the sampled rows that this segment covers."""
        files = self._files[segment]
        chosen = [
            np.arange(files.bounds[partition], files.bounds[partition + 1], stride)
            for partition, stride in zip(partitions, strides, strict=True)
        ]
        entries = np.concatenate(chosen)
        requests = [entries[a:b] for a, b in pairwise(run_bounds(entries // _REQUEST_ENTRIES))]
        ids = np.concatenate([np.empty(0, np.uint64), *in_parallel(partial(_ids, files), requests)])
        addresses = _addresses(self.snapshot, segment, ids, self.inputs.shares[segment])
        return [
            self.space.numbers(some[some != GONE])
            for some in np.split(addresses, offsets_of(list(map(len, chosen)))[1:-1])
        ]


def _ids(files: VectorFiles, entries: Array) -> U64:
    ids: U64 = files.ids(range(int(entries[0]), int(entries[-1]) + 1))[entries - entries[0]]
    return ids


def _addresses(snapshot: Snapshot, segment: Segment, ids: U64, fragments: FrozenBitMap) -> U64:
    """Map a segment's row ids to current addresses, or to GONE outside `fragments`.

    Unlike a `RowRemapper`, this loads no deletion file and no set of rows.
    """
    if holds_row_ids(snapshot, segment):
        ids = snapshot.dataset.get_row_addresses(pa.array(ids)).fill_null(pa.scalar(GONE))
    elif snapshot.has_pending_remap:
        ids = snapshot.dataset.remap_row_addrs(pa.array(ids)).fill_null(pa.scalar(GONE))
    addresses = np.asarray(ids)
    return np.where(np.isin(high_halves(addresses), list(fragments)), addresses, GONE)


def _squared_radius(files: VectorFiles) -> float:
    """Estimate the mean squared distance of a row from its partition's centre."""
    quantizer, dimensions = files.compression, files.centroids.shape[1]
    if quantizer == "PQ":  # its codewords stand for the rows' offsets from their centroids
        radius = np.square(files.codebook, dtype=np.float64).mean() * dimensions
    elif quantizer == "RQ":
        scales = np.concatenate(_first_entries(files, "__scale_factors"))
        norms = scales * _RQ_NORM_PER_SCALE * (2 if files.metric == "dot" else 1)
        radius = np.square(norms).mean() * dimensions
    elif quantizer == "SQ":
        bounds = files.quantizer["bounds"]
        step = (bounds["end"] - bounds["start"]) / 255
        radius = _variance([codes * step for codes in _first_entries(files, "__sq_code")])
    else:
        radius = _variance(
            [as_points(rows, files.metric) for rows in _first_entries(files, "flat")]
        )
    # Under dot, centroids have unit length. Longer vectors then count as having no clusters.
    return float(np.nan_to_num(min(radius, 1) if files.metric == "dot" else radius))


def _first_entries(files: VectorFiles, column: str) -> list[Array]:
    """Read the first entries of some partitions, which are drawn by their sizes."""
    entries = np.linspace(0, files.bounds[-1] - 1, _RADIUS_PARTITIONS)
    samples = []
    for partition in np.unique(np.searchsorted(files.bounds, entries, "right") - 1):
        span = range(*files.bounds[partition : partition + 2])[:_RADIUS_ENTRIES]
        samples.append(np.stack(files.read(span, [column])[column].to_numpy()))
    return samples


def _variance(partitions: list[Array]) -> float:
    return statistics.fmean(np.var(rows, axis=0, dtype=np.float64).sum() for rows in partitions)
