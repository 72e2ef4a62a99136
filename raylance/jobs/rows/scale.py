"""Weighs the rows of many fragments, each in the way that suits its size."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from raylance.jobs.rows.cargo import Cargo
from raylance.kernels.arrays import Array, pack, spans_of
from raylance.kernels.dictionaries import Unions
from raylance.kernels.splits import Marks
from raylance.table.row_array import RowSpace
from raylance.table.scans import Span
from raylance.table.snapshot import Snapshot
from raylance.table.weights import DECODING_COPIES, Weigher, weigh_few_rows
from raylance.table.window import Window

KEY_BYTES = 24  # what each row carries beside its columns: key, weight and place in an order
_SMALL_ROWS, _SMALL_BYTES, _SMALL_AT_ONCE = 1 << 14, 4 << 20, 128  # such fragments are one page
_TINY_ROWS, _TINY_BYTES = 32, 1 << 20  # such fragments are decoded without a look at their pages
_LEAST_MEMORY, _MOST_MEMORY = 16 << 20, 128 << 20
_BYTES_PER_WINDOW_ROW = 128
_BYTES_PER_FIELD = 16 << 10  # for its pages and Lance's reader, in each fragment of a window
_LEAST_LOT_BYTES, _MOST_LOT_BYTES, _WINDOW_COST = 64 << 20, 8 << 30, 1 << 20

Stretch = tuple[int, range, int]
"""A fragment, some of its offsets, and the number of the first of those rows in the rewrite."""


@dataclass(frozen=True)
class Scale:
    snapshot: Snapshot
    cargo: Cargo
    memory_budget: int

    @property
    def memory(self) -> int:
        return min(max(self.memory_budget // 2, _LEAST_MEMORY), _MOST_MEMORY)

    def lots(self, space: RowSpace, cpus: int) -> list[list[Stretch]]:
        """The rows of each task."""
        stretches, costs, fragments = [], [], self.snapshot.fragments
        for id_, number in zip(space.fragments.tolist(), space.starts.tolist(), strict=False):
            count = (
                fragments[id_].physical_rows if id_ in fragments and fragments[id_].num_rows else 0
            )
            for rows in spans_of(count, self.memory // _BYTES_PER_WINDOW_ROW):
                stretches.append((id_, rows, number + rows.start))
                cost = int(len(rows) * (self.cargo.row_bytes + KEY_BYTES))
                costs.append(cost + _WINDOW_COST)
        limit = min(max(sum(costs) // (2 * cpus), _LEAST_LOT_BYTES), _MOST_LOT_BYTES)
        return [stretches[lot.start : lot.stop] for lot in pack(costs, limit)]

    def rows(self, lot: list[Stretch], unions: Unions) -> Iterator["Rows"]:
        for weigh, group in groupby(lot, self._way):
            stretches = list(group)
            for some in pack(list(map(self._memory_for, stretches)), self.memory):
                yield from weigh(stretches[some.start : some.stop], unions)

    def _way(self, stretch: Stretch) -> Callable[[list[Stretch], Unions], Iterator["Rows"]]:
        rows, size = self.snapshot.fragments[stretch[0]].physical_rows, self._file_bytes(stretch)
        if size > _SMALL_BYTES or rows > min(len(stretch[1]), _SMALL_ROWS):
            return self._large
        return self._tiny if rows <= _TINY_ROWS and size <= _TINY_BYTES else self._small

    def _file_bytes(self, stretch: Stretch) -> int:
        files = self.snapshot.fragments[stretch[0]].files
        return sum(file.file_size_bytes or _TINY_BYTES for file in files)

    def _memory_for(self, stretch: Stretch) -> int:
        """Its share, when it is weighed together with others."""
        return max(
            _BYTES_PER_WINDOW_ROW * len(stretch[1]),
            _BYTES_PER_FIELD * len(self.snapshot.fields),
            DECODING_COPIES * self._file_bytes(stretch),
            self.memory // _SMALL_AT_ONCE,
        )

    def _large(self, stretches: list[Stretch], unions: Unions) -> Iterator["Rows"]:
        for stretch in stretches:
            weigher = self._weigher([stretch[0]], stretch[1], unions)
            marks = weigher.marks(set(self.cargo.carried)).among(weigher.window.is_live)
            yield self._weigh(weigher, [stretch], marks)

    def _small(self, stretches: list[Stretch], unions: Unions) -> Iterator["Rows"]:
        count = sum(len(rows) for _, rows, _ in stretches)
        weigher = self._weigher([id_ for id_, _, _ in stretches], range(count), unions)
        if len(stretches) > 1 and weigher.needs_small_batches:  # which would slow all of them
            yield from self._large(stretches, unions)
        else:
            yield self._weigh(weigher, stretches, Marks.of(int(weigher.window.is_live.sum()), []))

    def _weigher(self, fragments: list[int], rows: range, unions: Unions) -> Weigher:
        window = Window(self.snapshot, fragments, rows)
        return Weigher(window, self.cargo.columns, self.memory, unions.add)

    def _weigh(self, weigher: Weigher, stretches: list[Stretch], marks: Marks) -> "Rows":
        window, is_carried = weigher.window, set(self.cargo.carried)
        found = np.zeros((3, len(window.rows)), np.int64)
        found[0] = np.concatenate([first + np.arange(len(rows)) for _, rows, first in stretches])
        for name, positions, part in weigher.pieces():
            found[2 if name in is_carried else 1, positions] += part
        numbers, fetched, carried = found if window.is_live.all() else found[:, window.is_live]
        return Rows(window.span(0, len(window.rows)), numbers, fetched, carried, marks)

    def _tiny(self, stretches: list[Stretch], unions: Unions) -> Iterator["Rows"]:
        ids, cargo = [id_ for id_, _, _ in stretches], self.cargo
        span = Span(ids, 0, sum(self.snapshot.fragments[id_].num_rows for id_ in ids))
        addresses, sizes = weigh_few_rows(self.snapshot, span, cargo.columns, unions.add)
        is_carried = np.isin(cargo.columns, cargo.carried)
        first = np.array([number for _, _, number in stretches])
        numbers = first[np.searchsorted(ids, addresses >> 32)] + (addresses & 0xFFFFFFFF)
        parts = sizes[~is_carried].sum(axis=0), sizes[is_carried].sum(axis=0)
        yield Rows(span, numbers, *parts, Marks.of(span.rows, []))


@dataclass(frozen=True)
class Rows:
    span: Span
    numbers: Array
    fetched: Array
    carried: Array
    marks: Marks


def survey(scale: Scale, lot: list[Stretch]) -> tuple[int, Unions]:
    """The bytes of the lot's heaviest row, and the values of its dictionaries."""
    unions = Unions()
    weights = (rows.fetched + rows.carried for rows in scale.rows(lot, unions))
    return max(int(some.max(initial=0)) for some in weights), unions
