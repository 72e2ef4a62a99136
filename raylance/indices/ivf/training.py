"""Trains a vector index's model, and gives it as a segment that covers no rows.

Lance writes that segment, from a table of a few vectors, so its files and metadata are Lance's own.
"""

import tempfile
from dataclasses import dataclass
from itertools import chain

import lance
import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from raylance.errors import InvalidInputError
from raylance.format import protos
from raylance.indices.ivf.files import known_files
from raylance.indices.ivf.model import points_of, to_quantize, usable
from raylance.indices.ivf.options import GRAPH_OPTIONS, IndexOptions
from raylance.kernels.arrays import Array, spans_of
from raylance.kernels.kmeans import assign, one_blas_thread, refine_centroids, train_centroids
from raylance.runtime.engine import Engine
from raylance.storage.location import Location
from raylance.table.segments import Segment
from raylance.table.snapshot import Table
from raylance.table.vectors import VectorColumn
from raylance.units import format_bytes

_SAMPLE_COPIES = 4
"""The sample is held as read, as points, as scikit-learn centres them, and as residuals."""
_SQ_LEVELS = 256
_CHEAP_SAMPLE = 1 << 15
_LEAST_TASK_VALUES = 1 << 18
_PASSED_ON = ("metric", "target_partition_size", "num_sub_vectors", "num_bits", "sample_rate")


@dataclass(frozen=True)
class _Coarse:
    centroids: Array
    examples: Array
    """A vector of each partition, and those with the least and the greatest value."""


@dataclass(frozen=True)
class Training:
    column: VectorColumn
    options: IndexOptions
    """The options, with every default filled in."""
    memory_budget: int
    file_version: str
    is_full_zip: bool = False

    @property
    def by_dot(self) -> bool:
        return self.options.metric == "dot"

    def sample_rows(self) -> int:
        options, row_bytes = self.options, _SAMPLE_COPIES * self.column.point_bytes
        least = max(options.num_partitions or 1, options.codewords)
        if self.memory_budget < least * row_bytes:
            raise InvalidInputError(
                f"memory_budget={format_bytes(self.memory_budget)} is too small to train this "
                f"index. It must be at least {least * row_bytes:,} bytes."
            )
        # As many as Lance reads, which draws one sample for the centroids and one for the codes.
        codes = _SQ_LEVELS if options.compression == "SQ" else options.codewords
        wanted = ((options.num_partitions or 1) + codes) * options.sample_rate
        return min(wanted, self.memory_budget // row_bytes)

    def run(self, engine: Engine, folder: Location) -> Segment:
        """Write the model into `folder`, which is among the table's indices."""
        options = self.options
        subs = (options.num_sub_vectors or 0) if options.pq_codebook is None else 0
        rows = min(self.sample_rows(), self.column.snapshot.dataset.count_rows())
        tasks = min(engine.cpus, 1 + rows * self.column.dimensions // _LEAST_TASK_VALUES)
        groups = spans_of(subs, -(-subs // tasks))
        memory = rows * _SAMPLE_COPIES * self.column.point_bytes
        # The sample goes from task to task, and never through the coordinator.
        if not groups:
            (coarse,), samples = engine.submit(_train_centroids_only, self, memory=memory), []
        else:
            *samples, coarse = engine.submit(
                _train_coarse, self, groups, returns=len(groups) + 1, memory=memory
            )
        codebooks = [engine.submit(_train_codebook, self, sample)[0] for sample in samples]
        metadata = engine.run(_write_model, self, folder, coarse, *codebooks)
        return Segment.parse(metadata, self.column.snapshot.table.root / "_indices")


def _train_centroids_only(training: Training) -> object:
    return _train_coarse(training, [])[0]


def _train_coarse(training: Training, groups: list[range]) -> list[object]:
    """What each group of sub-vectors is to be trained on, and then the centroids."""
    column, options, by_dot = training.column, training.options, training.by_dot
    vectors = _sample(training)
    points = points_of(vectors)
    given = options.ivf_centroids
    centroids = _centroids(training, points) if given is None else given.astype(column.dtype)
    partitions = assign(points, points_of(centroids), by_dot)
    extremes = np.array([vectors.argmin(), vectors.argmax()]) // column.dimensions
    examples = vectors[[*np.unique(partitions, return_index=True)[1], *extremes]]
    rows = slice(2 * options.codewords * options.sample_rate)
    targets = to_quantize(points[rows], points_of(centroids)[partitions[rows]], by_dot)
    width = column.dimensions // (options.num_sub_vectors or 1)
    shares = [targets[:, group.start * width : group.stop * width].copy() for group in groups]
    return [*shares, _Coarse(centroids, examples)]


def _centroids(training: Training, points: Array) -> Array:
    options, dtype, by_dot = training.options, training.column.dtype, training.by_dot
    is_short = 2 * len(points) < training.sample_rows()  # many rows may have no vector
    most = len(points) // options.sample_rate if is_short else len(points)
    count = max(min(options.num_partitions or 1, most), 1)
    wanted = count * options.sample_rate
    with one_blas_thread():  # scikit-learn has threads of its own
        some = points[: max(2 * wanted, _CHEAP_SAMPLE)]
        trained = train_centroids(some, count, by_dot, options.max_iters)
    if seeds := range(1, round(wanted / len(points))):  # the budget holds a part of the sample
        more = (points_of(_sample(training, seed)) for seed in seeds)
        trained = refine_centroids(trained, chain([points], filter(len, more)), by_dot)
    return np.packbits(trained > 0.5, 1) if dtype == np.uint8 else trained.astype(dtype)


def _sample(training: Training, seed: int = 0) -> Array:
    column, metric = training.column, str(training.options.metric)
    fragments = column.snapshot.fragment_ids
    vectors = usable(column.sample(fragments, training.sample_rows(), metric, seed))
    if not len(vectors) and not seed:
        raise InvalidInputError(
            f"Column {column.path} has no vectors to train an index on: they are null, not finite "
            "or, for the cosine metric, zero."
        )
    return vectors


def _train_codebook(training: Training, points: Array) -> Array:
    from raylance.kernels.pq import train_codebook  # loads numba

    options = training.options
    width = training.column.dimensions // (options.num_sub_vectors or 1)
    return train_codebook(points, width, options.codewords, options.max_iters)


def _write_model(training: Training, folder: Location, coarse: _Coarse, *books: Array) -> bytes:
    column, options = training.column, training.options
    settings = {name: getattr(options, name) for name in (*_PASSED_ON, "max_iters", *GRAPH_OPTIONS)}
    codebook = np.concatenate(books) if books else options.pq_codebook
    if codebook is not None:
        settings["pq_codebook"] = codebook.astype(column.dtype)
    with tempfile.TemporaryDirectory() as scratch:
        examples = pa.table({"v": _as_lists(coarse.examples)})
        lance.write_dataset(
            examples, scratch, data_storage_version=training.file_version
        ).create_index(
            "v",
            str(options.index_type),
            options.name,
            ivf_centroids=_as_lists(coarse.centroids),
            **{name: value for name, value in settings.items() if value is not None},
        )
        (written,) = Table(Location(scratch)).latest().segments
        if training.is_full_zip:
            files = known_files(written.folder).as_full_zip()
            with files.create_like(folder, files.file_version, np.diff(0 * files.bounds)):
                pass
        else:
            folder.copy_folder_from(written.folder)
    metadata = protos.IndexMetadata.FromString(written.covering(BitMap()).metadata)
    metadata.uuid.value = bytes.fromhex(folder.name.replace("-", ""))
    metadata.fields[:] = [column.field]
    metadata.dataset_version = column.snapshot.version
    if options.target_partition_size is None:  # Lance has taken it from the few examples
        details = protos.VectorDetails.FromString(metadata.details.value)
        details.ClearField("target_partition_size")
        metadata.details.value = details.SerializeToString()
    return bytes(metadata.SerializeToString())


def _as_lists(vectors: Array) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
