"""Cuts a rewrite into what one task reads, what one round holds, and what one fragment gets."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from raylance.jobs.plan import ROWS_IN_A_TASK, Plan
from raylance.kernels.arrays import U64, pack, spans_of
from raylance.kernels.splitters import even_cuts

_FRAGMENT_ROWS = 1 << 20  # Lance's own default
_MOST_FRAGMENT_BYTES = 2 << 30  # what a failed write task loses
_LEAST_TASK_BYTES = 32 << 20
_MOST_TASK_BYTES = 1 << 30  # keeps every Arrow array well inside 32-bit offsets
_MOST_ROUND_SPLITS = 512  # a round has up to the square of this many objects
_BLOCK_BYTES = 16 << 20
_KEY_BYTES = 24  # what each row carries beside its columns: key, address and place in an order
_SAMPLES_PER_RANGE, _MOST_SAMPLES = 2048, 1 << 22


@dataclass(frozen=True)
class Sizes:
    """In rows."""

    block: int
    """What a task copies at a time."""
    split: int
    key_range: int
    fragment: int
    splits_per_round: int | None
    """None if the whole table fits one round."""
    rounds_in_flight: int

    @staticmethod
    def choose(plan: Plan, cpus: int, default_shuffle_budget: int) -> "Sizes":
        def rows(size: float) -> int:
            return max(int(size / (plan.row_bytes + _KEY_BYTES)), 1)

        request = plan.request
        budget = rows(request.shuffle_budget or default_shuffle_budget)
        task = rows(min(request.memory_budget / ROWS_IN_A_TASK, _MOST_TASK_BYTES))
        share = max(math.ceil(plan.rows / cpus), rows(_LEAST_TASK_BYTES))
        fragment = request.target_rows_per_fragment or min(
            _FRAGMENT_ROWS, rows(_MOST_FRAGMENT_BYTES), share
        )
        split = min(task, max(share // 4, rows(_LEAST_TASK_BYTES)))
        key_range = min(task, fragment)
        block = min(rows(_BLOCK_BYTES), key_range)
        if plan.rows <= min(budget, split * _MOST_ROUND_SPLITS):
            return Sizes(block, split, key_range, fragment, None, 1)
        # Two rounds at least are in flight, so that no core waits for the end of one.
        least = min(budget // 2, rows(_LEAST_TASK_BYTES))
        split = min(split, max(budget // (2 * cpus), least, 1))
        splits = min(max(budget // (2 * split), 1), _MOST_ROUND_SPLITS)
        return Sizes(block, split, key_range, fragment, splits, max(budget // (split * splits), 1))

    def layout(self, plan: Plan, cuts: list[int], fragment_bounds: list[int]) -> "Layout":
        spills = self.splits_per_round is not None
        return Layout(self.rounds(plan), spills, self.rounds_in_flight, cuts, fragment_bounds)

    def rounds(self, plan: Plan) -> list[list["Split"]]:
        splits = _splits(plan, self.split)
        count = math.ceil(len(splits) / self.splits_per_round) if self.splits_per_round else 1
        # Dealt out in turn, so that each round spans all keys even if the table is sorted already.
        return [splits[first::count] for first in range(count)]

    def sample_rate(self, rows: int) -> float:
        samples = min(_SAMPLES_PER_RANGE * max(rows / self.key_range, 16), _MOST_SAMPLES)
        return min(samples / rows, 1)


@dataclass(frozen=True)
class Split:
    """Consecutive live rows: `rows` of them, after the first `skip` of these fragments."""

    fragments: list[int]
    skip: int
    rows: int


@dataclass(frozen=True)
class Layout:
    rounds: list[list[Split]]
    spills: bool
    rounds_in_flight: int
    cuts: list[int]
    """The first key of each key range but the first."""
    fragment_bounds: list[int]
    """The key range at which each new fragment starts, and the number of ranges."""

    @staticmethod
    def from_json(saved: dict[str, Any]) -> "Layout":
        rounds = [[Split(**split) for split in splits] for splits in saved["rounds"]]
        return Layout(**{**saved, "rounds": rounds})

    @property
    def fragments(self) -> list[range]:
        return [range(start, stop) for start, stop in pairwise(self.fragment_bounds)]


def lay_out(plan: Plan, sizes: Sizes, sample: U64, row_bits: int) -> Layout:
    """`sample` holds sorted keys."""
    fragment_cuts = even_cuts(sample, math.ceil(plan.rows / sizes.fragment), row_bits, slack=0.25)
    cuts: list[int] = []
    bounds = [0]
    for keys, end in zip(
        np.split(sample, np.searchsorted(sample, fragment_cuts)),
        [*fragment_cuts.tolist(), None],
        strict=True,
    ):
        parts = math.ceil(len(keys) / len(sample) * plan.rows / sizes.key_range)
        cuts += even_cuts(keys, parts, row_bits, slack=0.25).tolist()
        bounds.append(len(cuts) + 1)
        cuts += [] if end is None else [end]
    return sizes.layout(plan, cuts, bounds)


def _splits(plan: Plan, limit: int) -> list[Split]:
    live = {id_: rows for id_ in plan.fragments if (rows := plan.snapshot.fragments[id_].num_rows)}
    ids, splits = list(live), []
    for span in pack(list(live.values()), limit):
        fragments = ids[span.start : span.stop]
        rows = sum(live[id_] for id_ in fragments)
        even = math.ceil(rows / math.ceil(rows / limit))
        splits += [Split(fragments, part.start, len(part)) for part in spans_of(rows, even)]
    return splits
