"""The recluster job: sort the rows, carry the indices, and commit both in one version."""

from dataclasses import replace

from pyroaring import FrozenBitMap

from raylance.commit import steps
from raylance.commit.changes import Baseline
from raylance.commit.rewrite import Rewrite, check_rows, is_reserved, publish
from raylance.errors import ConflictError, RaylanceError, StaleIndexError, StaleRowsError
from raylance.indices.moves import AddressMap
from raylance.jobs.carry import Carrier, must_merge_first
from raylance.jobs.job import Job
from raylance.jobs.merge import merge_indices, plan_merge
from raylance.jobs.plan import NoWork, Plan, plan_recluster
from raylance.jobs.recluster_report import finished, preview, unchanged
from raylance.jobs.shuffle import Shuffled, shuffle_rows
from raylance.jobs.workspace import Workspace, digest
from raylance.report import Report
from raylance.table.record import Run
from raylance.table.segments import coverage_of
from raylance.table.snapshot import Snapshot, Table

_ROW_ATTEMPTS, _INDEX_ATTEMPTS = 4, 8
_VERSION_GONE = "a cleanup removed the version that was being read"


def recluster(job: Job, first: Plan) -> Report:
    table, snapshot = first.snapshot.table, first.snapshot
    before = preview(first, job.engine.cpus, job.engine.default_shuffle_budget)
    for attempt in range(_ROW_ATTEMPTS):
        try:
            if _merge_first(job, snapshot, snapshot.fragment_ids, first) or attempt:
                snapshot = table.latest()
            plan = first if snapshot is first.snapshot else plan_recluster(snapshot, first.request)
            if isinstance(plan, NoWork):
                return unchanged(first.snapshot, plan, tidy(job, table))
            plan, workspace = _resume_or_start(plan)
            rewrite, rounds = _rewrite(job, plan, workspace, attempt == _ROW_ATTEMPTS - 1)
            return finished(before, rewrite, rounds, tidy(job, table))
        except StaleRowsError as error:
            job.engine.abandon_tasks()
            job.redone.append(f"the rows: {error}")
            snapshot = table.latest()
            _remove_void_workspaces(snapshot)
    raise _gave_up(job)


def tidy(job: Job, table: Table) -> Snapshot:
    """What is left to do after a commit, by this call or by one that died."""
    with job.phase("cleanup"):
        job.engine.commit(table.uri, steps.remove_superseded_segments, table)
        latest = table.latest()
        _remove_void_workspaces(latest)
    return latest


def _remove_void_workspaces(latest: Snapshot) -> None:
    for workspace in Workspace.all_of(latest.table):
        if workspace.is_void(latest):
            workspace.remove(latest)


def _resume_or_start(plan: Plan) -> tuple[Plan, Workspace]:
    """Take up an unfinished job with the same key and settings, at the version that it read."""
    latest, table, request = plan.snapshot, plan.snapshot.table, plan.request
    settings = [request.memory_budget, request.shuffle_budget, request.target_rows_per_fragment]
    signature = digest(plan.key.field, plan.key.model, settings)
    for workspace in Workspace.all_of(table):
        baseline = workspace.baseline() if workspace.name.startswith(signature) else None
        if (
            baseline
            and not (baseline.why_void(latest) or baseline.why_wasteful(latest))
            and table.has_version(baseline.version)
            and Baseline.of(table.at(baseline.version)) == baseline
            and isinstance(earlier := plan_recluster(table.at(baseline.version), request), Plan)
        ):
            return earlier, workspace
    return plan, Workspace.create(Baseline.of(latest), table, signature)


def _rewrite(job: Job, plan: Plan, workspace: Workspace, last_try: bool) -> tuple[Rewrite, int]:
    table, baseline = plan.snapshot.table, Baseline.of(plan.snapshot)
    reading = baseline.version
    try:
        shuffled = shuffle_rows(job, plan, workspace)
    except Exception as error:
        _explain(error, table, baseline, reading, StaleRowsError)
        raise
    for _ in range(_INDEX_ATTEMPTS):
        try:
            latest = table.latest()
            check_rows(baseline, latest, last_try)
            _merge_first(job, latest, baseline.fragment_ids, plan)
            address_map = _reserve(job, plan, workspace, shuffled)
            fragments = [
                replace(fragment, id=id_)
                for id_, fragment in enumerate(shuffled.fragments, address_map.first_fragment)
            ]
            latest = table.latest()
            check_rows(baseline, latest, last_try)
            reading, budget = latest.version, plan.request.memory_budget
            try:
                swaps = Carrier(
                    job, workspace, latest, baseline, address_map, fragments, shuffled.built, budget
                ).carry_all()
            except Exception as error:
                _explain(error, table, baseline, reading, StaleIndexError)
                raise
            rewrite = Rewrite(table, baseline, address_map, fragments, swaps, last_try)
            with job.phase("commit"):
                job.engine.commit(table.uri, publish, rewrite, workspace.claim)
            return rewrite, shuffled.rounds
        except StaleIndexError as error:
            job.engine.abandon_tasks()
            job.redone.append(f"the indices: {error}")
    raise _gave_up(job)


def _explain(
    error: Exception, table: Table, baseline: Baseline, version: int, stale: type[ConflictError]
) -> None:
    """Raise what others did, if that is why a step failed: they may have removed its inputs."""
    if isinstance(error, RaylanceError):
        return
    if reason := baseline.why_void(table.latest()):
        raise StaleRowsError(reason) from error
    if not table.has_version(version):
        raise stale(_VERSION_GONE) from error


def _merge_first(job: Job, snapshot: Snapshot, fragments: FrozenBitMap, plan: Plan) -> bool:
    merges = plan_merge(snapshot, must_merge_first(snapshot, fragments), plan.request.memory_budget)
    if not merges.names:
        return False
    for index in merge_indices(job, merges).indices:
        # One that covers none of the rows has nothing to lose.
        if index.error and coverage_of(snapshot.indices[index.name]) & fragments:
            raise RaylanceError(f"Index {index.name} cannot be carried: {index.error}")
    return True


def _reserve(job: Job, plan: Plan, workspace: Workspace, shuffled: Shuffled) -> AddressMap:
    """Late, because like any append it fails somebody's running `add_columns`."""
    table, count = plan.snapshot.table, len(shuffled.fragments)
    checkpoint = workspace.checkpoint("reservation", shuffled.places.files)
    with job.phase("reserve"):
        first = checkpoint.load()
        if first is None or not is_reserved(table.latest(), first, first + count):
            first = job.engine.commit(table.uri, steps.reserve_fragment_ids, table, count + 1)
            checkpoint.save(first)
        run = Run(first, first + count - 1, [plan.key.field], plan.key.model)
        job.engine.commit(table.uri, steps.record_run, table, run, plan.snapshot.fragment_ids.max())
    return AddressMap(shuffled.places, first, first + count)


def _gave_up(job: Job) -> ConflictError:
    return ConflictError(
        "Others kept changing the table, so nothing was committed. Redone were "
        f"{'; '.join(dict.fromkeys(job.redone))}. Run the same call again when it is quieter."
    )
