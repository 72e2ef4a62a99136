"""Plans a table's upkeep: what pays, in which order, and what fits a limit. Nothing here writes."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from pyroaring import FrozenBitMap

from raylance.errors import InvalidInputError, UnsupportedTableError
from raylance.indices.formats import refused_indices
from raylance.indices.segment_writer import segment_bytes
from raylance.jobs.merge_indices.planner import inseparable, why_untrained
from raylance.jobs.optimize.detect_sorted import find_sorted
from raylance.jobs.optimize.steps import ADOPT, RETRAIN, Needs, Step
from raylance.jobs.rewrite import planner as sizing
from raylance.jobs.rewrite.remap_indices import merged_first_bytes, remapped_index_bytes
from raylance.jobs.sort_order.spec import SortOrder, stored_sort_order
from raylance.jobs.train.drift import Drift, measure_drift, signs_in_index
from raylance.kernels.arrays import union_of
from raylance.report import Action
from raylance.table import properties
from raylance.table.resolve import refuse_unknown_features
from raylance.table.segments import coverage_of
from raylance.table.snapshot import Snapshot


@dataclass(frozen=True)
class Settings:
    target_rows_per_fragment: int | None = None
    max_bytes: int | None = None
    is_bounded: bool = False
    """Whether the call may end before all is done."""
    samples_rows: bool = False
    """Whether to look for fragments that are in order, though no run names them."""
    among: FrozenBitMap | None = None
    """Leave other fragments alone, so that a call ends however fast others append."""
    retrain: tuple[Drift, ...] = ()
    upgraded: frozenset[str] = frozenset()
    """In a dry run, the indices that the call would upgrade first."""


@dataclass(frozen=True)
class UpkeepPlan:
    snapshot: Snapshot
    sort_order: SortOrder
    steps: tuple[Step, ...]
    """Best gain first. Each is planned again once those before it are done."""
    deferred: tuple[Step, ...]
    """What `max_bytes` leaves out."""
    skipped: tuple[str, ...]
    refused: Mapping[str, str]
    """The indices that cannot be kept up in their format, and why. Their fragments stay too."""

    @cached_property
    def actions(self) -> tuple[Action, ...]:
        return tuple(map(self.action, self.steps))

    def action(self, step: Step) -> Action:
        return Action(step.kind, step.reason, _cost(self.snapshot, step))


def plan_upkeep(snapshot: Snapshot, settings: Settings) -> UpkeepPlan:
    refuse_unknown_features(snapshot)
    live, refused = snapshot.fragment_ids, refused_indices(snapshot, settings.upgraded)
    among = live if settings.among is None else live & settings.among
    needs = Needs(snapshot, among, {*refused, *settings.upgraded})
    held = {name: coverage_of(snapshot.indices[name]) for name in refused}
    movable = replace(needs, among=among - union_of(held.values()))
    key, skipped = _usable_key(snapshot)
    runs = key.runs_in(snapshot) if key.parts else []
    unsorted = movable.outside(runs) if key.parts else FrozenBitMap()
    found = find_sorted(snapshot, key, unsorted) if settings.samples_rows and unsorted else []

    def rewrites_among(needs: Needs) -> list[Step]:
        if properties.has_unreadable_key(snapshot):  # compaction would mix the rows of sorted runs
            return []
        if key.parts:
            return list(needs.sorting(key, [*runs, *found]))
        return list(needs.compaction(settings.target_rows_per_fragment))

    rewrites = rewrites_among(movable)
    certain = union_of(() if settings.is_bounded else (step.fragments for step in rewrites))
    steps = [
        *(_retraining(snapshot, d) for d in settings.retrain if d.name in needs.indices),
        *needs.indexing(),
        *([Step(ADOPT, f"{len(found)} run(s) are in order", runs=tuple(found))] if found else []),
        *needs.segment_merges(certain),
        *rewrites,
        *needs.dead_entry_removals(certain),
    ]
    skipped += filter(None, (why_untrained(snapshot, name) for name in snapshot.indices))
    skipped += _waiting(needs, needs.outside([*runs, *found]) & unsorted)
    if refused:  # only those that hold up some work
        wanted = union_of(step.fragments for step in rewrites_among(needs))
        refused = {n: why for n, why in refused.items() if held[n] & wanted or among - held[n]}
    within = _within(snapshot, steps, settings.max_bytes)
    return UpkeepPlan(snapshot, key, *within, tuple(skipped), refused)


def _usable_key(snapshot: Snapshot) -> tuple[SortOrder, list[str]]:
    if properties.has_unreadable_key(snapshot):
        return SortOrder(), [
            "every rewrite: the table's key cannot be read. Name it with recluster."
        ]
    if properties.key(snapshot) is None:
        return SortOrder(), []
    try:
        key = stored_sort_order(snapshot) or SortOrder()
    except (InvalidInputError, UnsupportedTableError) as error:
        return SortOrder(), [f"sorting: {error} Name the key again with recluster."]
    if key.unindexed:
        path = snapshot.field_paths[key.unindexed[0]]
        return SortOrder(), [f"sorting: {path} has no vector index. recluster makes one."]
    return key, []


def _waiting(needs: Needs, unsorted: FrozenBitMap) -> Iterator[str]:
    unindexed = (needs.among - coverage_of(segments) for segments in needs.indices.values())
    if few := union_of(ids for ids in (unsorted, *unindexed) if not needs.pays(ids)):
        yield f"{needs.snapshot.live_rows(few):,} new row(s): too few to repay a step, so far"


def _retraining(snapshot: Snapshot, drift: Drift) -> Step:
    reason = f"{drift.name}: {'; '.join(drift.reasons)}"
    return Step(RETRAIN, reason, (snapshot.fragment_ids,), index=drift.name)


def _cost(snapshot: Snapshot, step: Step) -> int:
    """An estimate of the bytes that it writes."""
    if not step.units:
        return 0
    if step.index is not None:
        rows = snapshot.live_rows(step.fragments | inseparable(snapshot, step.index))
        return segment_bytes(snapshot, step.index, rows)
    return sizing.stored_bytes(snapshot, step.fragments) + remapped_index_bytes(
        snapshot, step.fragments
    )


def _within(
    snapshot: Snapshot, steps: Sequence[Step], limit: int | None
) -> tuple[tuple[Step, ...], tuple[Step, ...]]:
    """The steps, or parts of them, that fit; and the steps that do not fit whole."""
    if limit is None:
        return tuple(steps), ()
    fitting: list[Step] = []
    deferred = []

    def cost(step: Step) -> int:
        """A rewrite makes up for the indexing that it needs, if no step before it did."""
        if step.index is not None or not step.units:
            return _cost(snapshot, step)
        indexed = {done.index for done in fitting if step.fragments & done.fragments}
        merges = merged_first_bytes(snapshot, step.fragments)
        return _cost(snapshot, step) + sum(merges[name] for name in merges.keys() - indexed)

    for step in steps:
        if (part := _part_within(step, limit, cost)) is not step:
            deferred.append(step)
        if part:
            limit -= cost(part)
            fitting.append(part)
    return tuple(fitting), tuple(deferred)


def _part_within(step: Step, limit: int, cost: Callable[[Step], int]) -> Step | None:
    def first(count: int) -> Step:
        return replace(step, units=step.units[:count], reason=f"{step.reason}; as much as fits")

    if cost(step) <= max(limit, 0):
        return step
    counts = range(step.least_units, len(step.units))
    fitting = bisect_right(counts, limit, key=lambda count: cost(first(count)))
    return first(counts[fitting - 1]) if fitting else None


def watch_drift(agenda: UpkeepPlan, always: bool) -> list[Drift]:
    """Rows are sampled only when an index has new ones to take in, or `always`."""
    snapshot = agenda.snapshot
    due = {step.index for step in agenda.steps}
    return [
        measure_drift(snapshot, name, snapshot.fragment_ids - coverage_of(segments))
        if always or (name in due and snapshot.fragment_ids - coverage_of(segments))
        else Drift(name, tuple(signs_in_index(snapshot, name)))
        for name, segments in snapshot.indices.items()
    ]
