"""The optimize job: do the best step, plan again, and go on until nothing pays."""

import time
from dataclasses import dataclass, field, replace

from pyroaring import BitMap, FrozenBitMap

from raylance.commit import metadata as commits
from raylance.errors import UnsupportedTableError
from raylance.jobs.merge_indices.planner import plan_scoped_merge, refused_outcomes
from raylance.jobs.merge_indices.runner import merge_indices
from raylance.jobs.optimize.planner import Settings, UpkeepPlan, plan_upkeep, watch_drift
from raylance.jobs.optimize.steps import ADOPT, INDEX, RETRAIN, Step
from raylance.jobs.rewrite.planner import NoWork, RewritePlan, RewriteRequest, plan_rewrite
from raylance.jobs.rewrite.runner import (
    Rewritten,
    has_no_leftovers,
    remove_leftovers,
    restore_coverage,
    rewrite_rows,
)
from raylance.jobs.train.drift import Drift, remember_drift
from raylance.jobs.train.runner import retrain
from raylance.kernels.arrays import union_of
from raylance.report import Action, IndexOutcome, Progress, Report
from raylance.runtime.job import Job
from raylance.runtime.retry import with_retries
from raylance.table.snapshot import Snapshot

# Their finished work is kept, so the next call goes on from there.
_RESUMABLE_PHASES = ("shuffle", "write")


@dataclass(frozen=True)
class Upkeep:
    """One call's work, as first planned."""

    agenda: UpkeepPlan
    settings: Settings
    limits: RewriteRequest
    drifts: tuple[Drift, ...]
    deadline: float | None

    @staticmethod
    def plan(
        snapshot: Snapshot,
        limits: RewriteRequest,
        retrain: bool,
        max_bytes: int | None,
        deadline: float | None,
    ) -> "Upkeep":
        is_bounded = max_bytes is not None or deadline is not None
        settings = Settings(limits.target_rows_per_fragment, max_bytes, is_bounded, True)
        settings = replace(settings, upgraded=limits.upgraded)
        agenda = plan_upkeep(snapshot, settings)
        drifts = tuple(watch_drift(agenda, always=retrain))
        if retrain and (degraded := tuple(drift for drift in drifts if drift.degraded)):
            agenda = plan_upkeep(snapshot, settings := replace(settings, retrain=degraded))
        return Upkeep(agenda, settings, limits, drifts, deadline)

    @property
    def is_idle(self) -> bool:
        has_news = any(drift.news for drift in self.drifts)
        return not self.agenda.steps and not has_news and has_no_leftovers(self.agenda.snapshot)


class _OutOfTime(BaseException):
    """Passes the handlers that would take it for a failure."""


def plan_step(
    agenda: UpkeepPlan, steps: list[Step], limits: RewriteRequest
) -> RewritePlan | NoWork:
    """One rewrite for them all. It keeps their buckets apart."""
    key = agenda.sort_order.recorded(agenda.snapshot)
    request = limits.sorting(key.by, key.bucket_by, key.within, None) if key else limits
    fragments = union_of(step.fragments for step in steps)
    request = replace(request, fragments=fragments, pools_buckets=steps[0].pools_buckets)
    return plan_rewrite(agenda.snapshot, request)


def preview(upkeep: Upkeep) -> Report:
    agenda, snapshot = upkeep.agenda, upkeep.agenda.snapshot
    advised = [d for d in upkeep.drifts if d.degraded and d not in upkeep.settings.retrain]
    rewritten = (s.fragments for s in agenda.steps if s.index is None)
    return Report(
        job="optimize",
        uri=snapshot.table.uri,
        version_before=snapshot.version,
        version_after=snapshot.version,
        rows_rewritten=snapshot.live_rows(union_of(rewritten)),
        bytes_written=sum(action.bytes for action in agenda.actions),
        fragments_before=len(snapshot.fragment_ids),
        fragments_after=len(snapshot.fragment_ids),
        actions=agenda.actions,
        indices=tuple(refused_outcomes(snapshot, agenda.refused)),
        skipped=_skipped(agenda),
        notes=tuple(
            f"Index {drift.name} has drifted: {'; '.join(drift.reasons)}. retrain=True renews it."
            for drift in advised
        ),
    )


def check_first_rewrite(upkeep: Upkeep) -> tuple[str, ...]:
    """What the job would refuse about its first rewrite. A budget that is too small is raised."""
    for step in [step for step in upkeep.agenda.steps if step.units and not step.index][:1]:
        try:
            plan_step(upkeep.agenda, [step], upkeep.limits)
        except UnsupportedTableError as error:
            return (f"{step.kind}: {error}",)
    return ()


def _skipped(agenda: UpkeepPlan) -> tuple[str, ...]:
    left = (f"{agenda.action(step)} is beyond max_bytes" for step in agenda.deferred)
    return (*agenda.skipped, *left)


def optimize(job: Job, upkeep: Upkeep) -> Report:
    before, table = with_retries(preview, upkeep), upkeep.agenda.snapshot.table
    segments = {name: len(s) for name, s in upkeep.agenda.snapshot.indices.items()}
    for drift in upkeep.drifts:
        remember_drift(job, table, drift)
    call = _Call(job, upkeep, BitMap(upkeep.agenda.snapshot.fragment_ids))
    agenda = call.run()
    after = with_retries(remove_leftovers, job, table)
    failed = {i.name: i for i in refused_outcomes(agenda.snapshot, agenda.refused)} | call.failed
    return replace(
        before,
        version_after=after.version,
        rows_rewritten=call.rows,
        bytes_written=call.written,
        fragments_after=len(after.fragment_ids),
        actions=(*call.done, *map(agenda.action, call.untried(agenda))),
        indices=tuple(
            failed.get(name) or IndexOutcome(name, "kept up", segments.get(name, 0), len(now))
            for name, now in after.indices.items()
        ),
        skipped=(*_skipped(agenda), *call.skipped),
        errors=tuple(call.errors),
    )


@dataclass
class _Call:
    job: Job
    upkeep: Upkeep
    among: BitMap
    """The fragments that were there at first, and those that this call made."""
    rows: int = 0
    done: list[Action] = field(default_factory=list)
    failed: dict[str, IndexOutcome] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    tried: set[tuple[str, str | None, FrozenBitMap]] = field(default_factory=set)
    """A step that comes up again did not help, and would not the next time."""

    @property
    def written(self) -> int:
        return sum(action.bytes for action in self.done)

    def run(self) -> UpkeepPlan:
        """Returns the last plan."""
        while steps := self.untried(agenda := with_retries(self._plan)):
            batch = [step for step in steps if _go_together(step, steps[0])]
            try:
                self._check_time()
                self._do(agenda, batch)
            except _OutOfTime:
                self.job.engine.abandon_tasks()
                self.skipped.append("the rest: max_time is over. The next call goes on from here.")
                break
            except UnsupportedTableError as error:  # the other steps may still be possible
                self.errors.append(f"{batch[0].kind}: {error}")
            self.tried.update(map(_identity, batch))
        return agenda

    def untried(self, agenda: UpkeepPlan) -> list[Step]:
        steps = (step for step in agenda.steps if step.index not in self.failed)
        return [step for step in steps if _identity(step) not in self.tried]

    def _plan(self) -> UpkeepPlan:
        first, settings = self.upkeep.agenda, self.upkeep.settings
        latest = first.snapshot.table.latest()
        if latest.version == first.snapshot.version and not self.tried:
            return first
        retrained = {name for kind, name, _ in self.tried if kind == RETRAIN}
        settings = replace(
            settings,
            max_bytes=None if settings.max_bytes is None else settings.max_bytes - self.written,
            among=FrozenBitMap(self.among),
            retrain=tuple(drift for drift in settings.retrain if drift.name not in retrained),
        )
        return plan_upkeep(latest, settings)

    def _do(self, agenda: UpkeepPlan, batch: list[Step]) -> None:
        step, table = batch[0], agenda.snapshot.table
        if step.kind == RETRAIN:
            self._retrain(agenda, step)
        elif step.kind == ADOPT:
            newest = agenda.snapshot.fragment_ids.max()
            self.job.engine.commit(table.uri, commits.record_runs, table, list(step.runs), newest)
            self._note(agenda, batch, 0)
        elif step.index is not None:
            self._merge(agenda, batch)
        else:
            self._rewrite(agenda, batch)

    def _merge(self, agenda: UpkeepPlan, batch: list[Step]) -> None:
        scopes = {str(step.index): step.fragments for step in batch}
        plan = plan_scoped_merge(agenda.snapshot, scopes, self.upkeep.limits.memory_budget)
        report = merge_indices(self.job, plan)
        self.failed |= {index.name: index for index in report.indices if index.error}
        merged = {index.name for index in report.indices if not index.error}
        self._note(agenda, [step for step in batch if step.index in merged], report.bytes_written)

    def _rewrite(self, agenda: UpkeepPlan, batch: list[Step]) -> None:
        plan = with_retries(plan_step, agenda, batch, self.upkeep.limits)
        job, table = replace(self.job, on_progress=self._on_progress), agenda.snapshot.table
        outcome = rewrite_rows(job, plan) if isinstance(plan, RewritePlan) else plan
        if isinstance(outcome, Rewritten):
            self.rows += outcome.rows
            self.among.update(fragment.id for fragment in outcome.rewrite.fragments)
            self._note(agenda, batch, outcome.size)
            after, budget = (
                with_retries(remove_leftovers, self.job, table),
                self.upkeep.limits.memory_budget,
            )
            if merged := restore_coverage(self.job, outcome, after, budget):
                self.failed |= {index.name: index for index in merged.indices if index.error}
                reason = "rows that a compaction beside ours left unindexed"
                self.done.append(Action(INDEX, reason, merged.bytes_written, True))

    def _retrain(self, agenda: UpkeepPlan, step: Step) -> None:
        table, name = agenda.snapshot.table, str(step.index)
        result = retrain(self.job, table, name, self.upkeep.limits.memory_budget)
        if result.kept and any(part.index == name for part in agenda.sort_order.vectors):
            self.job.engine.commit(table.uri, commits.forget_runs, table)  # so they are sorted anew
        recall = f"recall {result.recall_before:.1%} -> {result.recall_after:.1%}"
        outcome = recall if result.kept else f"{recall}, so the old index stays"
        self.done.append(Action(RETRAIN, f"{step.reason}; {outcome}", result.bytes_written, True))

    def _note(self, agenda: UpkeepPlan, batch: list[Step], written: int) -> None:
        """Steps that were done as one share its bytes as their estimates do."""
        actions = [agenda.action(step) for step in batch]
        scale = written / max(sum(action.bytes for action in actions), 1)
        self.done += [replace(a, bytes=round(a.bytes * scale), done=True) for a in actions]

    def _on_progress(self, progress: Progress) -> None:
        if self.job.on_progress:
            self.job.on_progress(progress)
        if progress.phase in _RESUMABLE_PHASES and 0 < progress.done < progress.total:
            self._check_time()

    def _check_time(self) -> None:
        if self.upkeep.deadline is not None and time.time() >= self.upkeep.deadline:
            raise _OutOfTime


def _identity(step: Step) -> tuple[str, str | None, FrozenBitMap]:
    return step.kind, step.index, step.fragments | FrozenBitMap(run.first for run in step.runs)


def _go_together(step: Step, first: Step) -> bool:
    is_alike = (step.kind, step.pools_buckets) == (first.kind, first.pools_buckets)
    return step is first or (is_alike and step.kind != RETRAIN)
