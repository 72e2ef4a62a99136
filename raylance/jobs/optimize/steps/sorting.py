"""The steps that keep a table in its sort order."""

from collections.abc import Iterator
from typing import Self

from pyroaring import FrozenBitMap

from raylance.commit import metadata
from raylance.jobs.optimize.steps.base import (
    DELETION_THRESHOLD,
    RUN_RATIO,
    RewriteStep,
    Step,
    StepResult,
    TableState,
    done_actions,
    one_by_one,
)
from raylance.jobs.optimize.steps.compaction import Compact
from raylance.runtime.engine import Job
from raylance.table.properties import MIXED


class Adopt(Step):
    """Notes in the table's properties that some fragments are sorted already."""

    kind = "adopt"

    @classmethod
    def due(cls, state: TableState) -> Iterator[Self]:
        if runs := state.detected_runs:
            starts = FrozenBitMap(run.first for run in runs)
            yield cls(f"{len(runs)} run(s) of fragments are sorted already", (starts,))

    def run(self, batch: list[Self], job: Job, state: TableState) -> StepResult:
        table, newest = state.snapshot.table, state.snapshot.fragment_ids.max()
        job.engine.commit(table.uri, metadata.store_runs, table, list(state.detected_runs), newest)
        return StepResult(done_actions(batch, state, 0))


class Sort(RewriteStep):
    kind = "sort"

    @classmethod
    def due(cls, state: TableState) -> Iterator[Self]:
        if state.is_worth_a_step(state.unsorted):
            joining = state.runs_joining_unsorted
            reason = f"{state.describe(state.unsorted)} are unsorted"
            reason += f", and join {len(joining)} sorted run(s) of like size" if joining else ""
            yield cls(reason, (*one_by_one(state.unsorted), *joining), pools_buckets=True)


class MergeRuns(RewriteStep):
    kind = "merge runs"

    @classmethod
    def due(cls, state: TableState) -> Iterator[RewriteStep]:
        """Yield the merges of each bucket, and compactions of its other runs; smallest first."""
        steps = [step for bucket in state.runs_by_bucket for step in cls._due_in(state, bucket)]
        yield from sorted(steps, key=lambda s: state.snapshot.live_rows(s.fragments) / len(s.units))

    @classmethod
    def _due_in(cls, state: TableState, bucket: str) -> Iterator[RewriteStep]:
        runs = [r for r in state.runs_by_bucket[bucket] if r not in state.runs_joining_unsorted]
        where, is_mixed = f" of bucket {bucket}" if bucket else "", bucket == MIXED
        if due := state.due_to_merge(runs, RUN_RATIO):
            reason = f"{len(due)} sorted runs{where} are of like size, and a query reads each"
            yield cls(reason, due, least_units=2, pools_buckets=is_mixed)
        for ids in runs:
            written = sum(state.snapshot.fragments[id_].physical_rows for id_ in ids)
            share = (written - state.snapshot.live_rows(ids)) / written
            if ids not in due and share >= DELETION_THRESHOLD and state.is_worth_a_step(ids):
                reason = f"{share:.0%} of the rows in a sorted run{where} are deleted"
                yield Compact(reason, (ids,), pools_buckets=is_mixed)
