"""The public calls."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from raylance.errors import InvalidInputError, with_retries
from raylance.jobs import merge, recluster_report
from raylance.jobs import recluster as reclustering
from raylance.jobs.job import Job
from raylance.jobs.plan import NoWork, Request, plan_recluster
from raylance.jobs.workspace import Workspace, remove_void_workspaces
from raylance.report import Progress, Report
from raylance.running import Runner, own_errors
from raylance.table.opening import TableLike, locate, open_latest
from raylance.table.snapshot import Snapshot
from raylance.units import parse_bytes, parse_count
from raylance.verification import Verification

MEMORY_BUDGET = "1GiB"
MAX_MANIFEST_BYTES = "64MiB"


def recluster(
    uri: TableLike,
    by: str | Sequence[str],
    *,
    storage_options: Mapping[str, object] | None = None,
    ray_remote_args: Mapping[str, Any] | None = None,
    engine: str = "auto",
    memory_budget: int | str = MEMORY_BUDGET,
    shuffle_budget: int | str | None = None,
    target_rows_per_fragment: int | str | None = None,
    max_manifest_bytes: int | str = MAX_MANIFEST_BYTES,
    dry_run: bool = False,
    on_progress: Callable[[Progress], None] | None = None,
) -> Report:
    """Reorder the table's rows by the vector index on column `by`, and carry every index along.

    Others may write to the table meanwhile. After a crash, the same call does what is left; after
    success, it does nothing. A dataset stands for its table's latest version.

    Args:
        memory_budget: The working memory of one task.
        shuffle_budget: The bytes of rows in memory at once, across the cluster. A larger table
            goes through scratch files. By default half of Ray's object store, or 2 GiB on threads.
        target_rows_per_fragment: Approximate, since fragments end where partitions do.
        max_manifest_bytes: With stable row ids, refuse a rewrite whose ids would take more.
    """
    columns = [by] if isinstance(by, str) else list(by or ())
    if len(columns) != 1 or not isinstance(columns[0], str):
        raise InvalidInputError(f"by={by!r} must name one vector column, as in by=['embedding'].")
    rows = target_rows_per_fragment
    request = Request(
        columns[0],
        parse_bytes(memory_budget, "memory_budget"),
        None if shuffle_budget is None else parse_bytes(shuffle_budget, "shuffle_budget"),
        None if rows is None else parse_count(rows, "target_rows_per_fragment"),
        parse_bytes(max_manifest_bytes, "max_manifest_bytes"),
    )
    runner = Runner(engine.strip().lower(), ray_remote_args, on_progress)
    table = locate(uri, storage_options)
    with own_errors(table):
        snapshot = after = open_latest(table)
        plan = with_retries(plan_recluster, snapshot, request)
        if isinstance(plan, NoWork):
            if not dry_run and any(left.is_void(snapshot) for left in Workspace.all_of(table)):
                after = Runner("local").run(partial(reclustering.tidy, table=table), 0)
            return replace(recluster_report.unchanged(snapshot, plan, after), dry_run=dry_run)
        if dry_run:
            report = recluster_report.preview(plan, *runner.capacity(plan.stored_bytes))
            return replace(report, dry_run=True, engine=runner.choose(plan.stored_bytes))
        return runner.run(partial(_timed, reclustering.recluster, plan), plan.stored_bytes)


def merge_indices(
    uri: TableLike,
    names: str | Sequence[str] | None = None,
    *,
    storage_options: Mapping[str, object] | None = None,
    ray_remote_args: Mapping[str, Any] | None = None,
    engine: str = "auto",
    memory_budget: int | str = MEMORY_BUDGET,
    dry_run: bool = False,
    on_progress: Callable[[Progress], None] | None = None,
) -> Report:
    """Index the unindexed rows, and merge the segments of each index, or of those in `names`.

    An index that fails does not stop the others: see `Report.ok` and `Report.indices`.
    """
    budget = parse_bytes(memory_budget, "memory_budget")
    runner = Runner(engine.strip().lower(), ray_remote_args, on_progress)
    table = locate(uri, storage_options)
    with own_errors(table):
        snapshot = open_latest(table)
        found = with_retries(merge.find_indices, snapshot, names)
        plan = with_retries(merge.plan_merge, snapshot, found, budget)
        if not dry_run and not plan.names:
            remove_void_workspaces(snapshot)
        if dry_run or not plan.names:
            chosen = runner.choose(plan.index_bytes) if plan.names else None
            return replace(merge.preview_merge(plan), dry_run=dry_run, engine=chosen)
        return runner.run(partial(_timed, merge.merge_indices, plan), plan.index_bytes)


def verify(
    uri: TableLike,
    names: str | Sequence[str] | None = None,
    *,
    sample: bool = False,
    storage_options: Mapping[str, object] | None = None,
    ray_remote_args: Mapping[str, Any] | None = None,
    engine: str = "auto",
    memory_budget: int | str = MEMORY_BUDGET,
) -> Verification:
    """Check each index, or those in `names`, against a scan; with `sample`, only some rows."""
    budget = parse_bytes(memory_budget, "memory_budget")
    runner = Runner(engine.strip().lower(), ray_remote_args)
    table = locate(uri, storage_options)
    with own_errors(table):
        snapshot = open_latest(table)
        flow = partial(_verify, snapshot, merge.find_indices(snapshot, names), sample, budget)
        return runner.run(flow, work_bytes=0, commits=False)


def _timed(flow: Callable[[Job, Any], Report], plan: Any, job: Job) -> Report:
    report = flow(job, plan)
    return replace(report, engine=job.engine.name, seconds=job.seconds, redone=tuple(job.redone))


def _verify(
    snapshot: Snapshot, names: list[str] | None, sample: bool, budget: int, job: Job
) -> Verification:
    from raylance.jobs import verify as verifying  # it loads numba, which is slow

    return verifying.verify(job.engine, snapshot, names=names, sample=sample, memory_budget=budget)
