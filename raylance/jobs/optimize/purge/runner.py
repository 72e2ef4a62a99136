"""The purge job wraps upkeep: IVF models first, then the steps, then segments and properties.

It removes what was deleted, replaced or dropped before the call began.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from raylance.commit import metadata
from raylance.commit.conflicts import appended_after, may_have_removed_values
from raylance.indices.formats import refused_indices
from raylance.jobs.checkpoints import remove_void_workspaces
from raylance.jobs.dispatch import Dispatcher
from raylance.jobs.optimize.purge.holders import find_holders, other_folders
from raylance.jobs.optimize.purge.indices import PURGE, IndexPurge
from raylance.jobs.optimize.purge.planner import PurgePlan
from raylance.jobs.options import Options
from raylance.report import Action, Report
from raylance.runtime.engine import Job
from raylance.runtime.retry import with_retries
from raylance.table import properties
from raylance.table.properties import PurgeProperty
from raylance.table.removed_values import RemovedValues, find_removed_values
from raylance.table.resolve import open_latest
from raylance.table.segments import coverage_of
from raylance.table.snapshot import Snapshot, Table

Upkeep = Callable[[Snapshot, Options, Dispatcher], Report]


def purge(
    upkeep: Upkeep, plan: PurgePlan, snapshot: Snapshot, options: Options, dispatcher: Dispatcher
) -> Report:
    table, removed = snapshot.table, plan.removed
    if removed is None:
        report = upkeep(snapshot, options, dispatcher)
        # Without this note, a cleanup would remove the history that shows the table to be clean.
        is_worth_noting = options.retention is not None or plan.saved.checked
        if options.dry_run or not is_worth_noting or report.version_after <= plan.saved.checked + 1:
            return report
        return replace(report, version_after=_store(IndexPurge(plan, options), is_complete=True))
    work_bytes = sum(action.bytes for action in IndexPurge(plan, options).preview_segments())
    on_engine = partial((Dispatcher("local") if options.dry_run else dispatcher).run, table=table)
    done = IndexPurge(plan, options)
    if snapshot.indices:
        done = on_engine(done.renew_models, work_bytes)
    first = list(done.actions)
    start = open_latest(table.copying_blobs() if removed.are_in_blob_files else table)
    report = upkeep(start, replace(_less(options, first), removed=removed), dispatcher)
    done.options = _less(options, [action for action in report.actions if action.done])
    if options.dry_run:
        done.actions += done.preview_segments()
    else:
        if snapshot.indices:
            done = on_engine(done.rebuild_segments, work_bytes)
        latest = open_latest(table)
        done.errors += _why_data_stays(removed, latest) or with_retries(_why_copied, plan, latest)
        remove_void_workspaces(latest)
        version = _store(done, is_complete=not done.errors)
        report = replace(report, version_after=version, engine=report.engine or "local")
    folders = (
        f"{PURGE}: {h.name} is outside the table's folder, and may keep removed values."
        for h in other_folders(snapshot)
    )
    noted = Action(PURGE, "a commit that quotes no removed value", 0, not options.dry_run)
    last = [*done.actions[len(first) :], *([] if done.errors else [noted])]
    return replace(
        report,
        version_before=snapshot.version,
        bytes_written=report.bytes_written + sum(action.bytes for action in done.actions),
        actions=(*first, *report.actions, *last),
        errors=(*report.errors, *done.errors, *folders),
    )


def with_holders(report: Report, table: Table, options: Options) -> Report:
    """Add to the report what still holds removed values, once the cleanup is done."""
    latest, deletes = open_latest(table), options.retention is not None and not options.dry_run
    holders = with_retries(lambda: tuple(find_holders(latest, options.retention, deletes)))
    return replace(report, holders=holders)


def _less(options: Options, actions: list[Action]) -> Options:
    if options.max_bytes is None:
        return options
    return replace(options, max_bytes=options.max_bytes - sum(action.bytes for action in actions))


def _why_data_stays(removed: RemovedValues, latest: Snapshot) -> list[str]:
    if latest.is_legacy and removed.in_dictionaries:
        column = next(iter(removed.in_dictionaries))[0]
        return [
            f"{PURGE}: file format 0.1 keeps the dictionary of column {column} in every manifest, "
            "with values that no row has. Write the table anew in a later format."
        ]
    if left := removed.fragments & latest.fragment_ids:
        refused = refused_indices(latest).items()
        reasons = [why for name, why in refused if coverage_of(latest.indices[name]) & left]
        limits = "max_bytes, max_time or the table's compaction settings"
        why = " ".join(reasons) or f"Their rewrite was refused, or is beyond {limits}."
        return [f"{PURGE}: {len(left):,} fragment(s) still hold removed values. {why}"]
    return []


def _why_copied(plan: PurgePlan, latest: Snapshot) -> list[str]:
    """Another's compaction keeps dictionaries, blob files and compression tables as they are.

    After a further delete, the next purge looks at every fragment anyway.
    """
    began = plan.snapshot.version
    if latest.fragment_ids <= plan.snapshot.fragment_ids or may_have_removed_values(began, latest):
        return []
    if left := find_removed_values(latest).fragments:
        left -= appended_after(began, latest)
    why = "A compaction beside this call copied them. Run it again."
    return [f"{PURGE}: {len(left):,} fragment(s) still hold removed values. {why}"] if left else []


def _store(done: IndexPurge, is_complete: bool) -> int:
    """Note what has been purged, and return the latest version.

    The commit also supersedes the last one, whose manifest may quote the filter of a delete.
    """
    table = done.plan.snapshot.table

    def flow(job: Job) -> int:
        updates = partial(_updates, done, is_complete)
        return job.engine.commit(table.uri, metadata.update_config, table, updates)

    return Dispatcher("local").run(flow, 0, table=table)


def _updates(done: IndexPurge, is_complete: bool, latest: Snapshot) -> properties.Updates:
    plan, saved = done.plan, done.plan.saved
    rows = {s.uuid: latest.live_rows(s.coverage) for s in latest.segments}
    checked, since, known = saved.checked, saved.since, saved.segments | done.segments
    if is_complete:
        is_quiet = not may_have_removed_values(plan.snapshot.version, latest)
        checked = latest.version if is_quiet else plan.snapshot.version
        since = latest.version + 1 if plan.removed else since
        known = rows if is_quiet else known
    models = done.models if is_complete and plan.removed else saved.models | done.models
    segments = {uuid: count for uuid, count in known.items() if rows.get(uuid) == count}
    return properties.purge_updates(latest, PurgeProperty(checked, since, segments, models))
