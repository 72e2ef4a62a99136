"""Sizes every row of a rewrite in tasks, and plans its reads by those sizes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any
from uuid import uuid4

import numpy as np

from raylance.errors import UnsupportedTableError
from raylance.jobs.row_sizes.estimator import DECODING_COPIES, RowSizeEstimator, measure_few_rows
from raylance.jobs.row_sizes.projection import Projection
from raylance.kernels.arrays import Array, offsets_of, pack, spans_of
from raylance.kernels.dictionaries import Unions
from raylance.kernels.range_bounds import Marks, plan_spans, sample_by_bytes
from raylance.runtime.engine import Engine
from raylance.storage.location import Location
from raylance.table.row_array import RowSpace, save
from raylance.table.scans import Span
from raylance.table.snapshot import Snapshot
from raylance.table.window import RowSlice

KEY_BYTES = 24  # what each row carries beside its columns: key, weight and place in an order
_SMALL_ROWS, _SMALL_BYTES, _SMALL_AT_ONCE = 1 << 14, 4 << 20, 128  # such fragments are one page
_TINY_ROWS, _TINY_BYTES = 32, 1 << 20  # such fragments are decoded without a look at their pages
_LEAST_MEMORY, _MOST_MEMORY = 16 << 20, 128 << 20
_BYTES_PER_WINDOW_ROW = 128
_BYTES_PER_FIELD = 16 << 10  # for its pages and Lance's reader, in each fragment of a window
_LEAST_LOT_BYTES, _MOST_LOT_BYTES, _WINDOW_COST = 64 << 20, 8 << 30, 1 << 20

FragmentRange = tuple[int, range, int]
"""A fragment, some of its offsets, and the number of the first of those rows in the rewrite."""
_READS_IN_A_SPAN = 4  # pages are joined to this many reads and then divided, so that reads are full


@dataclass(frozen=True)
class RowSizer:
    snapshot: Snapshot
    projection: Projection
    memory_budget: int

    @property
    def memory(self) -> int:
        return min(max(self.memory_budget // 2, _LEAST_MEMORY), _MOST_MEMORY)

    def lots(self, space: RowSpace, cpus: int) -> list[list[FragmentRange]]:
        """The rows of each task."""
        stretches, costs, fragments = [], [], self.snapshot.fragments
        for id_, number in zip(space.fragments.tolist(), space.starts.tolist(), strict=False):
            count = (
                fragments[id_].physical_rows if id_ in fragments and fragments[id_].num_rows else 0
            )
            for rows in spans_of(count, self.memory // _BYTES_PER_WINDOW_ROW):
                stretches.append((id_, rows, number + rows.start))
                cost = int(len(rows) * (self.projection.row_bytes + KEY_BYTES))
                costs.append(cost + _WINDOW_COST)
        limit = min(max(sum(costs) // (2 * cpus), _LEAST_LOT_BYTES), _MOST_LOT_BYTES)
        return [stretches[lot.start : lot.stop] for lot in pack(costs, limit)]

    def rows(self, lot: list[FragmentRange], unions: Unions) -> Iterator["Rows"]:
        for measure_rows, group in groupby(lot, self._way):
            stretches = list(group)
            for some in pack(list(map(self._memory_for, stretches)), self.memory):
                yield from measure_rows(stretches[some.start : some.stop], unions)

    def _way(
        self, stretch: FragmentRange
    ) -> Callable[[list[FragmentRange], Unions], Iterator["Rows"]]:
        rows, size = self.snapshot.fragments[stretch[0]].physical_rows, self._file_bytes(stretch)
        if size > _SMALL_BYTES or rows > min(len(stretch[1]), _SMALL_ROWS):
            return self._large
        return self._tiny if rows <= _TINY_ROWS and size <= _TINY_BYTES else self._small

    def _file_bytes(self, stretch: FragmentRange) -> int:
        files = self.snapshot.fragments[stretch[0]].files
        return sum(file.file_size_bytes or _TINY_BYTES for file in files)

    def _memory_for(self, stretch: FragmentRange) -> int:
        """Its share, when it is weighed together with others."""
        return max(
            _BYTES_PER_WINDOW_ROW * len(stretch[1]),
            _BYTES_PER_FIELD * len(self.snapshot.fields),
            DECODING_COPIES * self._file_bytes(stretch),
            self.memory // _SMALL_AT_ONCE,
        )

    def _large(self, stretches: list[FragmentRange], unions: Unions) -> Iterator["Rows"]:
        for stretch in stretches:
            weigher = self._weigher([stretch[0]], stretch[1], unions)
            marks = weigher.marks(set(self.projection.shuffled)).among(weigher.window.is_live)
            yield self._weigh(weigher, [stretch], marks)

    def _small(self, stretches: list[FragmentRange], unions: Unions) -> Iterator["Rows"]:
        count = sum(len(rows) for _, rows, _ in stretches)
        weigher = self._weigher([id_ for id_, _, _ in stretches], range(count), unions)
        if len(stretches) > 1 and weigher.needs_small_batches:  # which would slow all of them
            yield from self._large(stretches, unions)
        else:
            yield self._weigh(weigher, stretches, Marks.of(int(weigher.window.is_live.sum()), []))

    def _weigher(self, fragments: list[int], rows: range, unions: Unions) -> RowSizeEstimator:
        window = RowSlice(self.snapshot, fragments, rows)
        return RowSizeEstimator(window, self.projection.columns, self.memory, unions.add)

    def _weigh(
        self, weigher: RowSizeEstimator, stretches: list[FragmentRange], marks: Marks
    ) -> "Rows":
        window, is_shuffled = weigher.window, set(self.projection.shuffled)
        found = np.zeros((3, len(window.rows)), np.int64)
        found[0] = np.concatenate([first + np.arange(len(rows)) for _, rows, first in stretches])
        for name, positions, part in weigher.pieces():
            found[2 if name in is_shuffled else 1, positions] += part
        numbers, late_materialized, shuffled = (
            found if window.is_live.all() else found[:, window.is_live]
        )
        return Rows(window.span(0, len(window.rows)), numbers, late_materialized, shuffled, marks)

    def _tiny(self, stretches: list[FragmentRange], unions: Unions) -> Iterator["Rows"]:
        ids, projection = [id_ for id_, _, _ in stretches], self.projection
        span = Span(ids, 0, sum(self.snapshot.fragments[id_].num_rows for id_ in ids))
        addresses, sizes = measure_few_rows(self.snapshot, span, projection.columns, unions.add)
        is_shuffled = np.isin(projection.columns, projection.shuffled)
        first = np.array([number for _, _, number in stretches])
        numbers = first[np.searchsorted(ids, addresses >> 32)] + (addresses & 0xFFFFFFFF)
        parts = sizes[~is_shuffled].sum(axis=0), sizes[is_shuffled].sum(axis=0)
        yield Rows(span, numbers, *parts, Marks.of(span.rows, []))


@dataclass(frozen=True)
class Rows:
    span: Span
    numbers: Array
    late_materialized: Array
    shuffled: Array
    marks: Marks


def survey(scale: RowSizer, lot: list[FragmentRange]) -> tuple[int, Unions]:
    """The bytes of the lot's heaviest row, and the values of its dictionaries."""
    unions = Unions()
    weights = (rows.late_materialized + rows.shuffled for rows in scale.rows(lot, unions))
    return max(int(some.max(initial=0)) for some in weights), unions


@dataclass(frozen=True)
class Read(Span):
    """What a task reads in one go."""

    size: int
    """Of the carried columns, decoded."""
    file: str
    """Of scratch, with 32 bits for each row's whole weight."""
    position: int
    """Of the first row in that file."""

    def part(self, start: int, stop: int) -> "Read":
        size = self.size * (stop - start) // self.rows
        skip, position = self.skip + start, self.position + start
        return replace(self, skip=skip, rows=stop - start, size=size, position=position)

    def weights(self, scratch: Location) -> Array:
        return np.frombuffer((scratch / self.file).read(4 * self.position, 4 * self.rows), "<u4")


@dataclass(frozen=True)
class RowSizes:
    reads: list[Read]
    """They cover the live rows, in order."""
    total: int
    heaviest: int
    lightest: Read
    """One row."""
    step: int
    sample: str
    """A scratch file with the number of one row for each `step` carried bytes."""

    @property
    def shuffled(self) -> int:
        return sum(read.size for read in self.reads)

    @staticmethod
    def from_json(saved: dict[str, Any]) -> "RowSizes":
        reads, lightest = [Read(**read) for read in saved["reads"]], Read(**saved["lightest"])
        return RowSizes(**{**saved, "reads": reads, "lightest": lightest})

    def to_json(self, scratch: Location) -> tuple[dict[str, Any], list[Location]]:
        names = {self.sample, *(read.file for read in self.reads)}
        return asdict(self), [scratch / name for name in names]


@dataclass(frozen=True)
class _Lot:
    reads: list[Read]
    total: int
    heaviest: int
    lightest: tuple[int, Read]
    sample: Array
    unions: Unions


def measure_rows(
    engine: Engine,
    scale: RowSizer,
    lots: list[list[FragmentRange]],
    scratch: Location,
    most: int,
    step: int,
) -> RowSizes:
    """No read has more than `most` carried bytes, unless it is one row."""
    calls = ((scale, lot, scratch, most, step) for lot in lots)
    found = [lot for lot in engine.map(_weigh_lot, calls, memory=scale.memory) if lot]
    refuse_overflow([lot.unions for lot in found])
    return RowSizes(
        reads=[read for lot in found for read in lot.reads],
        total=sum(lot.total for lot in found),
        heaviest=max(lot.heaviest for lot in found),
        lightest=min((lot.lightest for lot in found), key=itemgetter(0))[1],
        step=step,
        sample=save(scratch, np.concatenate([lot.sample for lot in found])),
    )


def refuse_overflow(found: Sequence[Unions]) -> None:
    """Lance gives a data file one dictionary for each field."""
    for unions in found[1:]:
        found[0].update(unions)
    if names := found[0].overflowing:
        raise UnsupportedTableError(
            f"Column {names[0]} has more distinct values, over all fragments, than the indices of "
            "its dictionary can number. Cast it to its value type with alter_columns."
        )


def _weigh_lot(
    scale: RowSizer, lot: list[FragmentRange], scratch: Location, most: int, step: int
) -> _Lot | None:
    name, unions = f"{uuid4().hex}.u32", Unions()
    reads, samples, lightest = [], [], []
    total = heaviest = position = 0
    with (scratch / name).create() as file:
        for rows in filter(lambda rows: rows.span.rows, scale.rows(lot, unions)):
            offsets, weights = (
                offsets_of(rows.shuffled + KEY_BYTES),
                rows.late_materialized + rows.shuffled,
            )
            whole = Read(
                rows.span.fragments,
                rows.span.skip,
                rows.span.rows,
                int(offsets[-1]),
                name,
                position,
            )
            for start, stop in pairwise(
                plan_spans(rows.marks, offsets, _READS_IN_A_SPAN * most, most).tolist()
            ):
                size = int(offsets[stop] - offsets[start])
                reads.append(replace(whole.part(start, stop), size=size))
            sampled, counts = sample_by_bytes(offsets, step, int(rows.numbers[0]))
            samples.append(np.repeat(rows.numbers[sampled], counts))
            least = int(weights.argmin())
            lightest.append((int(weights[least]), whole.part(least, least + 1)))
            file.write((weights + KEY_BYTES).clip(max=2**32 - 1).astype("<u4").tobytes())
            total, heaviest = total + int(weights.sum()), max(heaviest, int(weights.max()))
            position += len(weights)
    if not reads:
        return None
    reads, sample = _join_fragments(scale.snapshot, reads, most), np.concatenate(samples)
    return _Lot(reads, total, heaviest, min(lightest, key=itemgetter(0)), sample, unions)


def _join_fragments(snapshot: Snapshot, reads: list[Read], most: int) -> list[Read]:
    """Small fragments share a scan, in which Lance still reads each by itself, but all at once."""

    def size(read: Read) -> int:
        is_whole = read.rows == sum(snapshot.fragments[id_].num_rows for id_ in read.fragments)
        return read.size if is_whole else most + 1

    groups = (reads[span.start : span.stop] for span in pack(list(map(size, reads)), most))
    return [
        replace(
            group[0],
            fragments=[id_ for read in group for id_ in read.fragments],
            rows=sum(read.rows for read in group),
            size=sum(read.size for read in group),
        )
        for group in groups
    ]
