"""The public calls."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from inspect import signature
from typing import Any

from lance.commit import CommitLock

from raylance.errors import InvalidInputError
from raylance.health import inspect as inspection
from raylance.health.forecast import forecast
from raylance.health.render import Health
from raylance.indices.formats import upgradable_indices
from raylance.indices.ivf.options import IndexOptions
from raylance.jobs import recluster as recluster_report
from raylance.jobs import recluster as reclustering
from raylance.jobs import upgrade
from raylance.jobs.checkpoints import remove_void_workspaces
from raylance.jobs.dispatch import Dispatcher, own_errors
from raylance.jobs.merge_indices import planner as merge_plan
from raylance.jobs.merge_indices import runner as merge
from raylance.jobs.optimize import runner as optimizing
from raylance.jobs.optimize.cleanup import CleanupResult, clean_up
from raylance.jobs.optimize.runner import Upkeep
from raylance.jobs.rewrite.planner import NoWork, RewriteRequest, plan_rewrite
from raylance.report import Progress, Report, Verification
from raylance.runtime.job import Job
from raylance.runtime.retry import with_retries
from raylance.table.resolve import TableLike, locate, open_latest, refuse_unknown_features
from raylance.table.snapshot import Snapshot
from raylance.units import parse_bytes, parse_count, parse_duration

MEMORY_BUDGET = "1GiB"
MAX_MANIFEST_BYTES = "64MiB"


def recluster(
    uri: TableLike | None = None,
    by: str | Sequence[str] | None = None,
    *,
    bucket_by: str | None = None,
    within: str = "locality",
    where: str | None = None,
    storage_options: Mapping[str, object] | None = None,
    namespace_client: Any = None,
    table_id: str | Sequence[str] | None = None,
    commit_lock: CommitLock | None = None,
    ray_remote_args: Mapping[str, Any] | None = None,
    engine: str = "auto",
    max_concurrency: int | str | None = None,
    memory_budget: int | str = MEMORY_BUDGET,
    shuffle_budget: int | str | None = None,
    target_rows_per_fragment: int | str | None = None,
    max_manifest_bytes: int | str = MAX_MANIFEST_BYTES,
    upgrade_indices: bool = False,
    dry_run: bool = False,
    on_progress: Callable[[Progress], None] | None = None,
    **index_options: Any,
) -> Report:
    """Reorder the table's rows by the columns `by`, carry every index along, and record the key.

    Others may write to the table meanwhile. After a crash, the same call does what is left; after
    success, it does nothing. A dataset stands for its table's latest version.

    Args:
        by: Vector or scalar columns. `[]` forgets the table's key.
        bucket_by: A column, or `month(ts)` and the like. Rows are sorted within each bucket.
        within: The order inside a partition: `"locality"` or `"insertion"`.
        where: Rewrite only the fragments that this filter touches, and record no key.
        memory_budget: The working memory of one task.
        shuffle_budget: The bytes of rows in memory at once, across the cluster. A larger table
            goes through scratch files. By default half of Ray's object store, or 2 GiB on threads.
        target_rows_per_fragment: Approximate, since fragments end where partitions do.
        max_manifest_bytes: With stable row ids, refuse a rewrite whose ids would take more.
        upgrade_indices: Build an index anew in today's format if its own cannot be kept up. Old
            clients may then fail on it.
        index_options: For a vector column that has no index, as for pylance's `create_index`.
    """
    runner = Dispatcher(
        engine, ray_remote_args, on_progress, max_concurrency, commit_lock, memory_budget
    )
    budget = runner.task_budget()
    limits = _limits(budget, shuffle_budget, target_rows_per_fragment, max_manifest_bytes)
    request = limits.sorting(by, bucket_by, within, where)
    options = IndexOptions.parse(index_options)
    table = locate(uri, storage_options, namespace_client, table_id, commit_lock)

    def call(snapshot: Snapshot, dry_run: bool, upgraded: frozenset[str]) -> Report:
        plan = with_retries(plan_rewrite, snapshot, replace(request, upgraded=upgraded))
        if isinstance(plan, NoWork):
            if dry_run or reclustering.is_settled(snapshot, request, plan):
                return replace(
                    recluster_report.unchanged(snapshot, plan, snapshot), dry_run=dry_run
                )
            flow = partial(reclustering.settle, snapshot=snapshot, request=request, plan=plan)
            return Dispatcher("local").run(flow, 0)
        new, size = reclustering.new_indices(plan, options), plan.stored_bytes
        if dry_run:
            report = recluster_report.preview(plan, new, *runner.capacity(size))
            is_known = not any(part.index in upgraded for part in plan.sort_order.vectors)
            told = with_retries(forecast, plan) if is_known else None
            report = replace(report, dry_run=True, engine=runner.choose(size), forecast=told)
        else:
            flow = partial(_timed, reclustering.recluster, plan, options)
            report = runner.run(flow, size, table=table)
        is_unused = not new and any(value is not None for value in index_options.values())
        unused = ["the index options: no key lacks an index"] if is_unused else []
        return replace(report, skipped=(*report.skipped, *unused))

    with own_errors(table):
        snapshot, budget = open_latest(table), request.memory_budget
        return _after_upgrades(call, snapshot, upgrade_indices, None, runner, budget, dry_run)


def _after_upgrades(
    call: Callable[[Snapshot, bool, frozenset[str]], Report],
    snapshot: Snapshot,
    upgrade_indices: bool,
    among: list[str] | None,
    runner: Dispatcher,
    memory_budget: int,
    dry_run: bool,
) -> Report:
    """Make the call, and if the user allows it, first upgrade the indices that need it."""
    _check_flag(upgrade_indices, "upgrade_indices")
    names = with_retries(upgradable_indices, snapshot, among) if upgrade_indices else frozenset()
    if not names:
        return call(snapshot, dry_run, names)
    refuse_unknown_features(snapshot)
    report = call(snapshot, True, names)  # whatever else is refused, is refused before the upgrade
    upgrades = with_retries(upgrade.preview_upgrades, snapshot, names)
    if not dry_run:
        table, size = snapshot.table, sum(action.bytes for action in upgrades)
        flow = partial(upgrade.upgrade_indices, table, names, memory_budget)
        upgrades = runner.run(flow, size, table=table)
        report = call(open_latest(table), False, frozenset())
    return upgrade.with_upgrades(report, snapshot, upgrades)


def _check_flag(value: object, name: str) -> None:
    if value not in (True, False):
        raise InvalidInputError(f"{name}={value!r} must be True or False.")


def _limits(
    memory_budget: int | str,
    shuffle_budget: int | str | None,
    target_rows_per_fragment: int | str | None,
    max_manifest_bytes: int | str,
) -> RewriteRequest:
    rows = target_rows_per_fragment
    return RewriteRequest(
        parse_bytes(memory_budget, "memory_budget"),
        None if shuffle_budget is None else parse_bytes(shuffle_budget, "shuffle_budget"),
        None if rows is None else parse_count(rows, "target_rows_per_fragment"),
        parse_bytes(max_manifest_bytes, "max_manifest_bytes"),
    )


def optimize(
    uri: TableLike | None = None,
    *,
    retrain: bool = False,
    retention: timedelta | float | str | None = None,
    max_bytes: int | str | None = None,
    max_time: timedelta | float | str | None = None,
    storage_options: Mapping[str, object] | None = None,
    namespace_client: Any = None,
    table_id: str | Sequence[str] | None = None,
    commit_lock: CommitLock | None = None,
    ray_remote_args: Mapping[str, Any] | None = None,
    engine: str = "auto",
    max_concurrency: int | str | None = None,
    memory_budget: int | str = MEMORY_BUDGET,
    shuffle_budget: int | str | None = None,
    target_rows_per_fragment: int | str | None = None,
    max_manifest_bytes: int | str = MAX_MANIFEST_BYTES,
    upgrade_indices: bool = False,
    dry_run: bool = False,
    on_progress: Callable[[Progress], None] | None = None,
) -> Report:
    """Do what the table needs now, and no more. Rows are reordered only under a recorded key.

    Args:
        retrain: Train a vector index anew if it has drifted. Otherwise the report only says so.
        retention: Remove versions that were superseded this long ago. By default, none.
        max_bytes: Write about this much at most, best gain first.
        max_time: Start no step after this long, and pause a rewrite. The next call goes on.
    """
    runner = Dispatcher(
        engine, ray_remote_args, on_progress, max_concurrency, commit_lock, memory_budget
    )
    budget = runner.task_budget()
    limits = _limits(budget, shuffle_budget, target_rows_per_fragment, max_manifest_bytes)
    kept_for, most_bytes, most_time = _bounds(
        retrain, upgrade_indices, retention, max_bytes, max_time
    )
    deadline = None if most_time is None else time.time() + most_time.total_seconds()
    table = locate(uri, storage_options, namespace_client, table_id, commit_lock)

    def call(snapshot: Snapshot, dry_run: bool, upgraded: frozenset[str]) -> Report:
        request = replace(limits, upgraded=upgraded)
        upkeep = with_retries(Upkeep.plan, snapshot, request, retrain, most_bytes, deadline)
        errors = with_retries(optimizing.check_first_rewrite, upkeep)
        report, has_steps = optimizing.preview(upkeep), bool(upkeep.agenda.steps)
        size = report.bytes_written
        if dry_run:
            chosen = runner.choose(size) if has_steps else None
            return replace(report, dry_run=True, engine=chosen, errors=errors)
        if upkeep.is_idle:
            return report
        flow = partial(_timed, optimizing.optimize, upkeep)
        return (runner if has_steps else Dispatcher("local")).run(flow, size, table=table)

    with own_errors(table):
        snapshot, budget = open_latest(table), limits.memory_budget
        cleans_up = kept_for is not None and not dry_run
        # First, since the steps may need the space, and may fail.
        disk = earlier = clean_up(snapshot, kept_for, dry_run) if cleans_up else CleanupResult()
        try:
            report = _after_upgrades(call, snapshot, upgrade_indices, None, runner, budget, dry_run)
        except Exception:
            if cleans_up:  # the steps before the one that failed have superseded versions too
                with suppress(Exception):
                    clean_up(table.latest(), kept_for, dry_run)
            raise
        if not cleans_up or report.engine or report.version_after != snapshot.version:
            is_changed = report.version_after != snapshot.version
            disk = clean_up(open_latest(table) if is_changed else snapshot, kept_for, dry_run)
        return replace(
            report,
            bytes_freed=earlier.bytes_freed + (0 if disk is earlier else disk.bytes_freed),
            bytes_freeable=disk.bytes_freeable,
            notes=(*report.notes, *disk.notes),
        )


def check_optimize_options(**options: Any) -> None:
    """Refuse what `optimize` would, before there is a table."""
    try:
        given = signature(optimize).bind(None, **options)
    except TypeError as error:
        raise InvalidInputError(f"optimize {error}.") from error
    given.apply_defaults()
    for check in (_limits, _bounds):
        check(**{name: given.arguments[name] for name in signature(check).parameters})
    engine, lock = given.arguments["engine"], options.get("commit_lock")
    Dispatcher(engine, None, None, options.get("max_concurrency"), lock)


def _bounds(
    retrain: bool,
    upgrade_indices: bool,
    retention: timedelta | float | str | None,
    max_bytes: int | str | None,
    max_time: timedelta | float | str | None,
) -> tuple[timedelta | None, int | None, timedelta | None]:
    _check_flag(retrain, "retrain")
    _check_flag(upgrade_indices, "upgrade_indices")
    return (
        None if retention is None else parse_duration(retention, "retention"),
        None if max_bytes is None else parse_bytes(max_bytes, "max_bytes"),
        None if max_time is None else parse_duration(max_time, "max_time"),
    )


def inspect(
    uri: TableLike | None = None,
    *,
    storage_options: Mapping[str, object] | None = None,
    namespace_client: Any = None,
    table_id: str | Sequence[str] | None = None,
) -> Health:
    """The table's layout, what queries cost on it, and what to run next. No row is read."""
    table = locate(uri, storage_options, namespace_client, table_id)
    with own_errors(table):
        return with_retries(inspection.inspect, open_latest(table))


def merge_indices(
    uri: TableLike | None = None,
    names: str | Sequence[str] | None = None,
    *,
    storage_options: Mapping[str, object] | None = None,
    namespace_client: Any = None,
    table_id: str | Sequence[str] | None = None,
    commit_lock: CommitLock | None = None,
    ray_remote_args: Mapping[str, Any] | None = None,
    engine: str = "auto",
    max_concurrency: int | str | None = None,
    memory_budget: int | str = MEMORY_BUDGET,
    upgrade_indices: bool = False,
    dry_run: bool = False,
    on_progress: Callable[[Progress], None] | None = None,
) -> Report:
    """Index the unindexed rows, and merge the segments of each index, or of those in `names`.

    An index that fails does not stop the others: see `Report.ok` and `Report.indices`.
    """
    runner = Dispatcher(
        engine, ray_remote_args, on_progress, max_concurrency, commit_lock, memory_budget
    )
    budget = runner.task_budget()
    table = locate(uri, storage_options, namespace_client, table_id, commit_lock)

    def call(snapshot: Snapshot, dry_run: bool, upgraded: frozenset[str]) -> Report:
        plan = with_retries(merge_plan.plan_merge, snapshot, found, budget, upgraded)
        if not dry_run and not plan.names:
            remove_void_workspaces(snapshot)
        if dry_run or not plan.names:
            chosen = runner.choose(plan.index_bytes) if plan.names else None
            return replace(merge_plan.preview_merge(plan), dry_run=dry_run, engine=chosen)
        return runner.run(partial(_timed, merge.merge_indices, plan), plan.index_bytes, table=table)

    with own_errors(table):
        snapshot = open_latest(table)
        found = with_retries(merge_plan.find_indices, snapshot, names)
        return _after_upgrades(call, snapshot, upgrade_indices, found, runner, budget, dry_run)


def verify(
    uri: TableLike | None = None,
    names: str | Sequence[str] | None = None,
    *,
    sample: bool = False,
    storage_options: Mapping[str, object] | None = None,
    namespace_client: Any = None,
    table_id: str | Sequence[str] | None = None,
    ray_remote_args: Mapping[str, Any] | None = None,
    engine: str = "auto",
    max_concurrency: int | str | None = None,
    memory_budget: int | str = MEMORY_BUDGET,
) -> Verification:
    """Check each index, or those in `names`, against a scan; with `sample`, only some rows."""
    runner = Dispatcher(engine, ray_remote_args, None, max_concurrency, None, memory_budget)
    budget = runner.task_budget()
    table = locate(uri, storage_options, namespace_client, table_id)
    with own_errors(table):
        snapshot = open_latest(table)
        flow = partial(_verify, snapshot, merge_plan.find_indices(snapshot, names), sample, budget)
        return runner.run(flow, work_bytes=0, commits=False, table=table)


def _timed(flow: Callable[..., Report], *arguments: Any) -> Report:
    *inputs, job = arguments
    report = flow(job, *inputs)
    return replace(report, engine=job.engine.name, seconds=job.seconds, redone=tuple(job.redone))


def _verify(
    snapshot: Snapshot, names: list[str] | None, sample: bool, budget: int, job: Job
) -> Verification:
    from raylance.jobs.verify import runner as verifying  # it loads numba, which is slow

    return verifying.verify(job.engine, snapshot, names=names, sample=sample, memory_budget=budget)
