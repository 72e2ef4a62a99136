"""The requests that stock Lance makes to fetch given rows, from the shape of the data files."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from raylance.jobs.rewrite.planner import FRAGMENT_ROWS
from raylance.kernels.arrays import Array, run_bounds
from raylance.report import Cost
from raylance.storage.location import in_parallel
from raylance.table.row_array import RowSpace
from raylance.table.snapshot import Snapshot

_MERGED_GAP = 64 << 10  # on object storage; on a local disk it is 4 KiB
_PAGE_BYTES = 8 << 20  # no request crosses a page
_MERGED_COLUMNS_BYTES = 1 << 20  # a request that spans columns grows to about this


@dataclass(frozen=True)
class Stream:
    """One buffer of a column, through all its pages."""

    row_bytes: float
    chunk_rows: float
    """Rows that can only be read together."""

    def rounded(self) -> "Stream":
        """To within 5%, so that a thousand columns are a few dozen kinds of stream."""
        return Stream(*2 ** (np.round(np.log2([self.row_bytes, self.chunk_rows]) * 8) / 8))


@dataclass(frozen=True, eq=False)
class Files:
    """A table's data files. Rows are numbered through all fragments, deleted ones included."""

    space: RowSpace
    streams: tuple[tuple[str, int, Stream], ...]
    """Each with its file's name and its field's id, in the order in which they are stored."""

    @staticmethod
    def of(snapshot: Snapshot) -> "Files | None":
        """The largest fragment stands for all. None without rows, or in the legacy format."""
        if not snapshot.live_rows(snapshot.fragment_ids) or snapshot.is_legacy:
            return None
        space = RowSpace.of(snapshot, snapshot.fragment_ids)
        files = snapshot.fragments[int(space.fragments[space.lengths.argmax()])].files
        streams = in_parallel(lambda file: list(_streams(snapshot, file)), files)
        return Files(space, tuple(s for some in streams for s in some))

    def rewritten(self, rows: int) -> "Files":
        lengths = np.diff([*range(0, rows, FRAGMENT_ROWS), rows])
        return replace(self, space=RowSpace(np.arange(len(lengths)), lengths))

    def only(self, fields: frozenset[int]) -> "Files":
        return replace(self, streams=tuple(own for own in self.streams if own[1] in fields))

    def row_bytes_by_field(self) -> defaultdict[int, float]:
        widths: defaultdict[int, float] = defaultdict(float)
        for _, field, stream in self.streams:
            widths[field] += stream.row_bytes
        return widths

    @cached_property
    def _kinds(self) -> Counter[Stream]:
        return Counter(stream for _, _, stream in self.streams)

    @cached_property
    def _neighbours(self) -> Counter[tuple[Stream, Stream]]:
        return Counter((a[2], b[2]) for a, b in pairwise(self.streams) if a[0] == b[0])

    def take(self, rows: Array) -> Array:
        """The reads and bytes of fetching these rows in one batch."""
        if not len(rows):
            return np.zeros(2)
        rows = np.sort(rows)
        fragments = np.searchsorted(self.space.starts, rows, "right") - 1
        offsets, bounds = rows - self.space.starts[fragments], run_bounds(fragments)
        lengths = self.space.lengths[fragments[bounds[:-1]]]
        taken = {stream: _take(stream, offsets, bounds, lengths) for stream in self._kinds}
        reads = sum(count * taken[stream].reads for stream, count in self._kinds.items())
        size = sum(count * taken[stream].size for stream, count in self._kinds.items())
        # In each fragment, a column's last request may merge with the next column's first.
        merges, merged_bytes = np.zeros((2, len(lengths)))
        for (first, second), count in self._neighbours.items():
            gaps = taken[first].tails + taken[second].heads
            merging = count * (gaps <= _MERGED_GAP)
            merges += merging
            added = gaps + taken[second].size / taken[second].reads
            merged_bytes += merging * np.minimum(added, _MERGED_COLUMNS_BYTES)
            size += merging @ gaps
        saved = np.maximum(merges - merged_bytes // _MERGED_COLUMNS_BYTES, 0).sum()
        return np.array([reads - saved, size])

    def scan(self, lengths: Array) -> Array:
        """The reads and bytes of scanning whole fragments of these lengths."""
        total = np.zeros(2)
        for stream, count in self._kinds.items():
            sizes = lengths * stream.row_bytes
            total += count * np.array([np.ceil(sizes / _PAGE_BYTES).sum(), sizes.sum()])
        return total


class _Taken(NamedTuple):
    reads: int
    size: float
    heads: Array
    """For each fragment, the unread bytes before the first request."""
    tails: Array


def _take(stream: Stream, offsets: Array, bounds: Array, lengths: Array) -> _Taken:
    """`bounds` cut the rows' `offsets` by fragment, and `lengths` are those fragments' rows."""
    chunk = stream.chunk_rows * stream.row_bytes
    starts = np.floor(offsets / stream.chunk_rows) * chunk
    steps = np.diff(starts)
    merged = (steps - chunk <= _MERGED_GAP) & (np.diff(np.floor(starts / _PAGE_BYTES)) == 0)
    merged[bounds[1:-1] - 1] = False
    reads = len(offsets) - int(np.count_nonzero(merged))
    tails = lengths * stream.row_bytes - starts[bounds[1:] - 1] - chunk
    size = reads * chunk + steps[merged].sum() + np.minimum(tails, 0).sum()
    return _Taken(reads, size, starts[bounds[:-1]], np.maximum(tails, 0))


def as_cost(reads_and_bytes: Array) -> Cost:
    return Cost(*(round(float(figure)) for figure in reads_and_bytes))


def _streams(snapshot: Snapshot, file: Any) -> Iterator[tuple[str, int, Stream]]:
    footer = (snapshot.folder("data", file.base_id) / file.path).open_lance().metadata()
    columns, rows = footer.columns, footer.num_rows
    chunk_entry_bytes = 4 if (file.file_major_version, file.file_minor_version) >= (2, 2) else 2
    for field, number in zip(file.fields, file.column_indices, strict=True):
        if field not in snapshot.fields or number < 0:
            continue
        sizes: Counter[int] = Counter()
        chunks = 0
        for page in columns[number].pages:
            buffers = [buffer.size for buffer in page.buffers]
            if "MiniBlock" in page.encoding[:100]:  # a reader caches all buffers but the second
                chunks += buffers[0] // chunk_entry_bytes
                buffers = buffers[1:2]
            sizes.update(dict(enumerate(buffers)))
        chunk_rows = max(rows / chunks, 1) if chunks else 1
        for size in filter(None, sizes.values()):
            yield file.path, field, Stream(size / rows, chunk_rows).rounded()
