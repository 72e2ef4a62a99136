"""The pieces of upkeep that a table is due for, from its metadata alone."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pyroaring import AbstractBitMap, BitMap, FrozenBitMap

from raylance.indices.segment_writer import model_bytes
from raylance.jobs.merge_indices.planner import why_untrained, with_dead_entries
from raylance.jobs.rewrite import planner as sizing
from raylance.jobs.sort_order.spec import SortOrder
from raylance.kernels.arrays import union_of
from raylance.table.properties import MIXED, Run
from raylance.table.segments import Segment, coverage_of
from raylance.table.snapshot import Snapshot

INDEX, MERGE_SEGMENTS, RETRAIN = "index", "merge segments", "retrain"
REMOVE_DEAD = "remove dead entries"
ADOPT, SORT, MERGE_RUNS, COMPACT = "adopt", "sort", "merge runs", "compact"
_RUN_RATIO, _RATIO = 0.5, 1.25  # runs are the dearest to merge, and the cheapest to leave
_MOST_DELETED = 0.1
_LEAST_SHARE, _MOST_WAITING_FRAGMENTS = 0.005, 32
_COMMITS = 4
_CHEAP_BYTES = 64 << 20
_RATIO_PER_TIER, _MOST_RATIO = 0.4, 2.5


@dataclass(frozen=True)
class Step:
    kind: str
    reason: str
    units: tuple[FrozenBitMap, ...] = ()
    """Sets of fragments. Under a limit, the first few make a smaller step."""
    least_units: int = 1
    index: str | None = None
    runs: tuple[Run, ...] = ()
    """To adopt."""
    pools_buckets: bool = False

    @cached_property
    def fragments(self) -> FrozenBitMap:
        return union_of(self.units)


@dataclass(frozen=True)
class Needs:
    snapshot: Snapshot
    among: FrozenBitMap
    """The live fragments that may be worked on."""
    left_alone: Collection[str] = ()
    """Indices that get no step."""

    @cached_property
    def indices(self) -> dict[str, tuple[Segment, ...]]:
        return {n: s for n, s in self.snapshot.indices.items() if n not in self.left_alone}

    def indexing(self) -> Iterator[Step]:
        for name, segments in self.indices.items():
            unindexed = self.among - coverage_of(segments)
            if self.pays(unindexed) and not why_untrained(self.snapshot, name):
                reason = f"{name} lacks {self._rows(unindexed)}, which every query scans"
                yield Step(INDEX, reason, _each(unindexed), index=name)

    def segment_merges(self, rewritten: AbstractBitMap) -> Iterator[Step]:
        """A rewrite merges the segments of its own fragments."""
        for name, segments in self.indices.items():
            covered = [segment.coverage & self.snapshot.fragment_ids for segment in segments]
            if due := self._due([ids for ids in covered if ids - rewritten], _RATIO):
                reason = f"{name} has {len(due)} segments of like size, and a query reads each"
                yield Step(MERGE_SEGMENTS, reason, due, least_units=2, index=name)

    def dead_entry_removals(self, rewritten: AbstractBitMap) -> Iterator[Step]:
        """A rewrite rids the segments of its own fragments of them."""
        for name, segments in self.indices.items():
            if coverage_of(segments) & self.snapshot.fragment_ids <= rewritten:
                continue
            fragments, reason = with_dead_entries(self.snapshot, name)
            if fragments:
                yield Step(REMOVE_DEAD, f"{name}: {reason}", (fragments,), index=name)

    def sorting(self, key: SortOrder, runs: Sequence[Run]) -> Iterator[Step]:
        buckets: dict[str, list[FrozenBitMap]] = {} if key.bucketing else {"": []}
        for run in runs:
            if fragments := run.fragments(self.snapshot) & self.among:
                buckets.setdefault(run.bucket, []).append(fragments)
        if self.pays(unsorted := self.outside(runs)):
            # Without buckets, they go straight into the merge that their run would start.
            due = () if key.bucketing else self._due([unsorted, *buckets[""]], _RUN_RATIO)
            joined = [ids for ids in due if ids != unsorted] if unsorted in due else []
            reason = f"{self._rows(unsorted)} are in no run"
            reason += f", and join {len(joined)} run(s) of like size" if joined else ""
            yield Step(SORT, reason, (*_each(unsorted), *joined), pools_buckets=True)
            buckets |= {"": [ids for ids in buckets[""] if ids not in joined]} if joined else {}
        merges = [step for item in buckets.items() for step in self._run_merges(*item)]
        yield from sorted(merges, key=lambda s: self.snapshot.live_rows(s.fragments) / len(s.units))

    def _run_merges(self, bucket: str, runs: list[FrozenBitMap]) -> Iterator[Step]:
        place, is_mixed = f" of bucket {bucket}" if bucket else "", bucket == MIXED
        if due := self._due(runs, _RUN_RATIO):
            reason = f"{len(due)} runs{place} are of like size, and a query reads each"
            yield Step(MERGE_RUNS, reason, due, least_units=2, pools_buckets=is_mixed)
        for ids in runs:
            if ids not in due and (share := self._deleted(ids)) >= _MOST_DELETED and self.pays(ids):
                reason = f"{share:.0%} of the rows in a run{place} are deleted"
                yield Step(COMPACT, reason, (ids,), pools_buckets=is_mixed)

    def compaction(self, target_rows: int | None) -> Iterator[Step]:
        fullness, over_threshold = {}, BitMap()
        for id_, size in sizing.bytes_by_fragment(self.snapshot, self.among).items():
            fragment = self.snapshot.fragments[id_]
            rows = fragment.num_rows
            if (
                share := rows / sizing.full_fragment_rows(rows, size, target_rows)
            ) < sizing.SMALL_SHARE:
                fullness[id_] = share
            if fragment.physical_rows - rows >= _MOST_DELETED * fragment.physical_rows:
                over_threshold.add(id_)
        ids = list(fullness)
        small = BitMap(ids[place] for place in due_to_merge(list(fullness.values()), _RATIO))
        if not self.pays(chosen := small | over_threshold):
            return
        reasons = [f"{len(small):,} fragments are small"] if small else []
        reasons += (
            [f"{len(over_threshold):,} fragment(s) have many deleted rows"]
            if over_threshold
            else []
        )
        # Lance puts new fragments last, so only taking the later ones along keeps the scan order.
        later = self.among[self.among.rank(chosen.min()) :] - chosen
        if self._bytes(later) <= max(self._bytes(chosen), _CHEAP_BYTES):
            chosen |= later
        least = chosen.rank(min([*over_threshold[:1], *small[1:2]]))
        yield Step(COMPACT, ", and ".join(reasons), _each(chosen), least)

    def outside(self, runs: Sequence[Run]) -> FrozenBitMap:
        return self.among - union_of(run.fragments(self.snapshot) for run in runs)

    def pays(self, fragments: AbstractBitMap) -> bool:
        """Whether the rows outweigh what any step writes: manifests, and each index's model."""
        return bool(fragments) and (
            len(fragments) >= _MOST_WAITING_FRAGMENTS
            or self.snapshot.live_rows(fragments) >= _LEAST_SHARE * self._table_rows
            or self._bytes(fragments) >= self._overhead
        )

    @cached_property
    def _table_rows(self) -> int:
        return self.snapshot.live_rows(self.snapshot.fragment_ids)

    @cached_property
    def _overhead(self) -> int:
        models = sum(model_bytes(self.snapshot, name) for name in self.indices)
        return 2 * models + _COMMITS * int(self.snapshot.manifest.ByteSize())

    def _due(self, sets: list[FrozenBitMap], ratio: float) -> tuple[FrozenBitMap, ...]:
        sizes = [self.snapshot.live_rows(ids) for ids in sets]
        return tuple(sets[place] for place in due_to_merge(sizes, ratio))

    def _bytes(self, fragments: AbstractBitMap) -> int:
        return sizing.stored_bytes(self.snapshot, fragments)

    def _deleted(self, fragments: AbstractBitMap) -> float:
        written = sum(self.snapshot.fragments[id_].physical_rows for id_ in fragments)
        return float((written - self.snapshot.live_rows(fragments)) / written)

    def _rows(self, fragments: AbstractBitMap) -> str:
        return f"{self.snapshot.live_rows(fragments):,} rows in {len(fragments):,} fragment(s)"


def _each(fragments: AbstractBitMap) -> tuple[FrozenBitMap, ...]:
    return tuple(FrozenBitMap([id_]) for id_ in fragments)


def due_to_merge(sizes: Sequence[float], top_ratio: float) -> list[int]:
    """The places of the smallest few, smallest first, or of none.

    One is due, with all smaller ones, when it is within a ratio of their sum. So those that stay
    grow geometrically, and each merge grows what it takes in. The ratio is `top_ratio` for the
    largest, and rises below: a small one costs a query nearly as much, and far less to merge.
    """
    order = np.argsort(sizes, kind="stable")
    ascending = np.asarray(sizes, float)[order]
    ratios = np.minimum(top_ratio + _RATIO_PER_TIER * np.arange(len(order))[::-1], _MOST_RATIO)
    due = np.flatnonzero(ascending[1:] <= ratios[1:] * np.cumsum(ascending)[:-1])
    return list(order[: due[-1] + 2].tolist()) if len(due) else []
