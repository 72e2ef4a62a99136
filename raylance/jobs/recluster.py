"""The recluster job: sort the rows, carry the indices, and commit both in one version."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from raylance.commit import steps
from raylance.commit.changes import Baseline, DeletionReader
from raylance.commit.rewrite import Rewrite, check_rows, publish
from raylance.errors import (
    FILES_GONE,
    ROWS_RETURNED,
    VERSION_GONE,
    ConflictError,
    RaylanceError,
    StaleColumnsError,
    StaleIndexError,
    StaleRowsError,
    with_retries,
)
from raylance.indices.moves import AddressMap
from raylance.jobs.carry import Carrier, must_merge_first
from raylance.jobs.job import Job
from raylance.jobs.merge import merge_indices, plan_merge
from raylance.jobs.patch import patch_columns
from raylance.jobs.plan import NoWork, Plan, plan_recluster
from raylance.jobs.recluster_report import finished, preview, unchanged
from raylance.jobs.shuffle import Shuffled, shuffle_rows
from raylance.jobs.workspace import Workspace, digest, remove_void_workspaces
from raylance.report import Report
from raylance.table.location import Location, missing
from raylance.table.record import Run
from raylance.table.segments import coverage_of
from raylance.table.snapshot import Snapshot, Table

_ROW_ATTEMPTS, _INDEX_ATTEMPTS = 4, 8


def recluster(job: Job, first: Plan) -> Report:
    before = with_retries(preview, first, job.engine.cpus, job.engine.default_shuffle_budget)
    for attempt in range(1, _ROW_ATTEMPTS + 1):
        try:
            # Each try takes up the checkpoints of the last.
            return with_retries(_attempt, job, first, before, attempt == _ROW_ATTEMPTS)
        except StaleRowsError as error:
            job.redone.append(f"the rows: {error}")
            remove_void_workspaces(with_retries(first.snapshot.table.latest))
    raise _gave_up(job)


def _attempt(job: Job, first: Plan, before: Report, is_last: bool) -> Report:
    table, plan = first.snapshot.table, _plan_now(first)
    resumed = _resume(plan) if isinstance(plan, Plan) else None
    # Now, so that the keys need not index the same rows, and a failure comes early.
    if isinstance(plan, Plan) and not resumed and _merge_first(job, plan, plan.snapshot):
        plan = _plan_now(first)
    if isinstance(plan, NoWork):
        return unchanged(first.snapshot, plan, tidy(job, table))
    run = _Rewriting(job, *resumed or _start(plan), is_last)
    shuffled = run.shuffle()
    rewrite = run.commit(shuffled)
    return with_retries(lambda: finished(before, rewrite, shuffled.rounds, tidy(job, table)))


def _plan_now(first: Plan) -> Plan | NoWork:
    """For the latest version, since this may be a second attempt, or a second coordinator."""
    latest = first.snapshot.table.latest()
    is_same = latest.version == first.snapshot.version
    return first if is_same else plan_recluster(latest, first.request)


def tidy(job: Job, table: Table) -> Snapshot:
    """What is left to do after a commit, by this call or by one that died."""
    with job.phase("cleanup"):
        job.engine.commit(table.uri, steps.remove_superseded_segments, table)
        latest = table.latest()
        remove_void_workspaces(latest)
    return latest


def _signature(plan: Plan) -> str:
    request = plan.request
    settings = [request.memory_budget, request.shuffle_budget, request.target_rows_per_fragment]
    return digest(plan.key.field, plan.key.model, settings)


def _start(plan: Plan) -> tuple[Plan, Workspace]:
    return plan, Workspace.create(
        Baseline.of(plan.snapshot, plan.key.field), plan.snapshot.table, _signature(plan)
    )


def _resume(plan: Plan) -> tuple[Plan, Workspace] | None:
    """An unfinished job with the same key and settings, at the version that it read."""
    latest, table, signature = plan.snapshot, plan.snapshot.table, _signature(plan)
    for workspace in Workspace.all_of(table):
        baseline = workspace.baseline() if workspace.name.startswith(signature) else None
        if not baseline or baseline.why_void(latest) or not table.has_version(baseline.version):
            continue
        pinned = table.at(baseline.version)
        if Baseline.of(pinned, plan.key.field) != baseline or baseline.why_wasteful(latest):
            continue
        earlier = plan_recluster(pinned, plan.request)
        if isinstance(earlier, Plan) and not _rows_returned(pinned, latest, DeletionReader()):
            return earlier, workspace
    return None


def _rows_returned(earlier: Snapshot, latest: Snapshot, reader: DeletionReader) -> bool:
    return reader.rows_returned(reader.read(earlier, earlier.fragment_ids), latest)


def _merge_first(job: Job, plan: Plan, latest: Snapshot) -> bool:
    """Merge the indices that cannot be carried as they are, and tell whether there were any."""
    old = plan.snapshot.fragment_ids
    merges = plan_merge(latest, must_merge_first(latest, old), plan.request.memory_budget)
    for index in merge_indices(job, merges).indices if merges.names else ():
        # One that covers none of the rows has nothing to lose.
        if index.error and coverage_of(latest.indices[index.name]) & old:
            raise RaylanceError(f"Index {index.name} cannot be carried: {index.error}")
    return bool(merges.names)


@dataclass(frozen=True)
class _Rewriting:
    """One attempt at the rows, and the attempts at the indices that go with it."""

    job: Job
    plan: Plan
    workspace: Workspace
    is_last: bool
    deletions: DeletionReader = field(default_factory=DeletionReader)

    @cached_property
    def baseline(self) -> Baseline:
        return Baseline.of(self.plan.snapshot, self.plan.key.field)

    @property
    def table(self) -> Table:
        return self.workspace.table

    def shuffle(self) -> Shuffled:
        pinned = self.plan.snapshot
        with self._reading(pinned, StaleRowsError):
            self.deletions.read(pinned, pinned.fragment_ids)  # before a cleanup can remove them
            return shuffle_rows(self.job, self.plan, self.workspace)

    def commit(self, shuffled: Shuffled) -> Rewrite:
        current, baseline = shuffled, self.baseline
        for _ in range(_INDEX_ATTEMPTS):
            try:
                latest = self._latest()
                if reason := baseline.why_patch(latest, self.deletions):
                    self.job.redone.append(f"the columns: {reason}")
                    current, baseline = self._patch(shuffled, latest)
                return self._carry_and_commit(current, baseline)
            except StaleColumnsError:
                self.job.engine.abandon_tasks()
            except StaleIndexError as error:
                self.job.engine.abandon_tasks()
                self.job.redone.append(f"the indices: {error}")
        raise _gave_up(self.job)

    def _patch(self, shuffled: Shuffled, latest: Snapshot) -> tuple[Shuffled, Baseline]:
        """Always from the first shuffle, so that patches do not pile up."""
        if not (columns := self.baseline.changed_columns(latest)):
            return shuffled, self.baseline
        with self._reading(latest, StaleColumnsError):
            baseline = self.baseline.patched(latest, self.deletions)
            job, plan, workspace = self.job, self.plan, self.workspace
            return patch_columns(job, plan, workspace, shuffled, latest, columns), baseline

    def _carry_and_commit(self, shuffled: Shuffled, baseline: Baseline) -> Rewrite:
        job, workspace = self.job, self.workspace
        _merge_first(job, self.plan, self._latest())
        address_map = self._reserve(shuffled)
        fragments = [
            replace(fragment, id=id_)
            for id_, fragment in enumerate(shuffled.fragments, address_map.first_fragment)
        ]
        latest, budget = self._latest(), self.plan.request.memory_budget
        if reason := baseline.why_patch(latest, self.deletions):
            raise StaleColumnsError(reason)
        rewrite = Rewrite(self.table, baseline, address_map, fragments, [], self.is_last)
        with self._reading(latest, StaleIndexError, rewrite.files):
            swaps = Carrier(
                job, workspace, latest, baseline, address_map, fragments, shuffled.built, budget
            ).carry_all()
        rewrite = replace(rewrite, swaps=swaps)
        with job.phase("commit"), self._reading(None, StaleIndexError):
            job.engine.commit(self.table.uri, publish, rewrite, workspace.claim)
        return rewrite

    def _latest(self) -> Snapshot:
        latest = self.table.latest()
        check_rows(self.baseline, latest, self.is_last)
        with self._reading(latest, StaleIndexError):
            if _rows_returned(self.plan.snapshot, latest, self.deletions):
                raise StaleRowsError(ROWS_RETURNED)
        return latest

    @contextmanager
    def _reading(
        self, snapshot: Snapshot | None, stale: type[ConflictError], files: Sequence[Location] = ()
    ) -> Iterator[None]:
        """If a step fails because others removed its inputs, say what they did instead."""
        try:
            yield
        except Exception as error:
            self.job.engine.abandon_tasks()
            if isinstance(error, RaylanceError):
                raise
            if reason := self.baseline.why_void(self.table.latest()):
                raise StaleRowsError(reason) from error
            if self.workspace.baseline() is None or missing(list(files)):
                raise StaleRowsError(FILES_GONE) from error
            if snapshot and not self.table.has_version(snapshot.version):
                raise stale(VERSION_GONE) from error
            raise

    def _reserve(self, shuffled: Shuffled) -> AddressMap:
        """Late, because like any append it fails somebody's running `add_columns`."""
        table, key, count = self.table, self.plan.key, len(shuffled.fragments)
        checkpoint = self.workspace.checkpoint("reservation", shuffled.places.files)
        commit = partial(self.job.engine.commit, table.uri)
        with self.job.phase("reserve"):
            first = checkpoint.load()
            if first is None or not steps.is_reserved(table.latest(), first, first + count):
                first = commit(steps.reserve_fragment_ids, table, count + 1)
                checkpoint.save(first)
            run = Run(first, first + count - 1, [key.field], key.model)
            commit(steps.record_run, table, run, self.baseline.fragment_ids.max())
        return AddressMap(shuffled.places, first, first + count)


def _gave_up(job: Job) -> ConflictError:
    return ConflictError(
        "Others kept changing the table, so nothing was committed. Redone were "
        f"{'; '.join(dict.fromkeys(job.redone))}. Run the same call again when it is quieter."
    )
