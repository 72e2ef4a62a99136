"""Chooses range bounds: of a task's work, of the rows that are read together, and of keys."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from raylance.kernels.arrays import U64, Array, Mask, offsets_of

_TASKS_SUBMITTED_IN_A_UNIT = 32  # on Ray, each takes the coordinator almost a millisecond


def task_size(total: int, cpus: int, most: int, least: int = 1) -> int:
    """The size of the equal tasks that do `total` work in whole waves, so that no core idles.

    None exceeds `most`. Within that limit, work is not divided into tasks smaller than `least`.
    """
    needed = -(-total // max(most, 1))
    in_whole_waves = needed + -needed % cpus
    tasks = max(min(in_whole_waves, total // max(least, 1)), needed, 1)
    return max(-(-total // tasks), 1)


def task_multiple(cpus: int) -> int:
    """How many units of about 30 ms a task needs, for the coordinator to keep the cores busy."""
    return max(cpus // _TASKS_SUBMITTED_IN_A_UNIT, 1)


@dataclass(frozen=True)
class Marks:
    """The rows at which some page starts, ascending from 0, and the number of rows."""

    rows: Array
    is_hard: Mask
    """No span crosses a hard mark. A soft one lies inside a page of some other field."""

    @staticmethod
    def of(count: int, leaves: Sequence[Array], validity: Sequence[Array] = ()) -> "Marks":
        """The marks of a field, from the ascending page starts of its leaves and its validity."""
        ends = np.array([0, count])
        rows, leaves_cut = np.unique(np.concatenate([ends, *leaves]), return_counts=True)
        hard = np.concatenate([ends, rows[leaves_cut == len(leaves)], *validity])
        rows = np.union1d(rows, hard)
        return Marks(rows, np.isin(rows, hard))

    def among(self, is_kept: Mask) -> "Marks":
        """The same marks, once the other rows are gone."""
        moved = offsets_of(is_kept)[self.rows]
        rows = np.unique(moved)
        return Marks(rows, np.isin(rows, moved[self.is_hard]))


def plan_spans(marks: Marks, offsets: Array, least: int, most: int) -> Array:
    """The rows at which spans start, and the last ends. `offsets` has the bytes before each row.

    Pages are joined until they reach `least` bytes or a hard mark. What is then above `most` is
    divided evenly, down to single rows.
    """
    bounds = [0]
    for start, stop in pairwise(_joined(marks, offsets[marks.rows], least)):
        bounds += divide(offsets, start, stop, most)
    return np.array(bounds)


def _joined(marks: Marks, before: Array, least: int) -> Iterator[int]:
    yield 0
    for mark, end in pairwise(np.flatnonzero(marks.is_hard).tolist()):
        while mark < end:
            mark = max(int(before.searchsorted(before[mark] + least)), mark + 1)
            if mark > end or before[end] - before[mark] < least:  # too little would be left
                mark = end
            yield int(marks.rows[mark])


def divide(offsets: Array, start: int, stop: int, most: int) -> Iterator[int]:
    """The row at which each even part ends. Only a single row can exceed `most` bytes."""
    while (left := int(offsets[stop] - offsets[start])) > most and start + 1 < stop:
        size = -(-left // -(-left // max(most, 1)))
        start = max(int(offsets.searchsorted(offsets[start] + size, "right")) - 1, start + 1)
        yield start
    yield stop


def sample_by_bytes(offsets: Array, step: int, seed: int) -> tuple[Array, Array]:
    """Pick a random byte from each `step`. Return the rows that hold any, and how many each does.

    `step` times its count estimates the size of any set of these rows without bias, and that of
    one row to within two steps.
    """
    rng, total = np.random.default_rng(seed), int(offsets[-1])
    starts = np.arange(0, total, step)
    chosen = starts + rng.integers(step, size=len(starts))
    return np.unique(offsets.searchsorted(chosen[chosen < total], "right") - 1, return_counts=True)


def even_cuts(keys: U64, parts: int, row_bits: int, slack: float) -> U64:
    """The first key of each part but the first. No part is empty, so there may be fewer.

    A cut moves to the nearest start of a partition, if that is within `slack` of a part's size.
    """
    ranks = keys >> np.uint64(row_bits)
    ideal = np.arange(1, parts) * len(keys) // parts
    before = np.searchsorted(ranks, ranks[ideal], "left")
    after = np.searchsorted(ranks, ranks[ideal], "right")
    nearest = np.where(ideal - before <= after - ideal, before, after)
    ideal = np.searchsorted(keys, keys[ideal])  # equal keys stay together
    chosen = np.unique(np.where(abs(nearest - ideal) <= slack * len(keys) / parts, nearest, ideal))
    chosen = chosen[(chosen > 0) & (chosen < len(keys))]
    # The keys may be a sample: a partition starts below the first of its keys that we see.
    starts_partition = ranks[chosen] != ranks[chosen - 1]
    cuts: U64 = np.where(starts_partition, ranks[chosen] << np.uint64(row_bits), keys[chosen])
    return cuts
