"""The merge job: give each index one segment for all rows, or for those of some fragments."""

import uuid
from dataclasses import replace
from functools import partial

from pyroaring import FrozenBitMap

from raylance.commit.conflicts import ReadSet
from raylance.commit.create_index import publish_merges
from raylance.errors import (
    FILES_GONE,
    VERSION_GONE,
    CommitFailedError,
    ConflictError,
    StaleIndexError,
    UnsupportedTableError,
)
from raylance.indices.ivf.codec import check_built_segment
from raylance.indices.lance_builder import SegmentBuilder
from raylance.indices.segment_writer import SegmentInputs, check_entries, write_segment
from raylance.jobs.checkpoints import Workspace, remove_void_workspaces
from raylance.jobs.merge_indices.planner import (
    MergePlan,
    plan_merge,
    plan_scoped_merge,
    preview_merge,
    why_untrained,
)
from raylance.report import IndexOutcome, Report
from raylance.runtime.job import Job
from raylance.runtime.redact import describe
from raylance.runtime.retry import is_out_of_space, with_retries
from raylance.storage.location import Location
from raylance.table.segments import Segment
from raylance.table.snapshot import Snapshot, Table

_ATTEMPTS = 5


def merge_indices(job: Job, plan: MergePlan) -> Report:
    first, table, before = plan.snapshot, plan.snapshot.table, preview_merge(plan)
    segments = {index.name: index.segments_before for index in before.indices}
    outcomes = {index.name: index for index in before.indices if index.error}
    size, leftovers = 0, [] if plan.scopes else with_retries(Workspace.all_of, table)
    for attempt in range(1, _ATTEMPTS + 1):
        merged, errors, stale = _attempt(job, plan, leftovers if attempt == 1 else [])
        job.redone += [f"{name}: {why}" for name, why in stale.items()]
        if attempt == _ATTEMPTS:
            errors |= {name: f"others kept interfering: {why}" for name, why in stale.items()}
        for name, error in errors.items():
            outcomes[name] = IndexOutcome(name, "failed", segments[name], segments[name], error)
        for name, segment in merged.items():
            outcomes[name] = IndexOutcome(name, "merged", segments[name], 1)
            size += segment.size
        # A segment that an earlier call left lacks the rows that were written since.
        behind = [name for name, s in merged.items() if s.built_at < first.version]
        plan = with_retries(_plan_again, plan, [*stale, *behind])
        if not plan.names:
            break
    remove_void_workspaces(plan.snapshot)
    others = [f"{n}: somebody else merged or dropped it" for n in segments if n not in outcomes]
    return replace(
        before,
        version_after=plan.snapshot.version,
        bytes_written=size,
        peak_extra_bytes=0,
        indices=tuple(outcomes[name] for name in segments if name in outcomes),
        skipped=(*before.skipped, *others),
    )


def _plan_again(plan: MergePlan, names: list[str]) -> MergePlan:
    latest = plan.snapshot.table.latest()
    names = [name for name in names if name in latest.indices]
    if plan.scopes:
        return plan_scoped_merge(
            latest, {n: plan.scopes[n] for n in names}, plan.memory_budget, plan.precedes_rewrite
        )
    return plan_merge(latest, names, plan.memory_budget)


def _attempt(
    job: Job, plan: MergePlan, leftovers: list[Workspace]
) -> tuple[dict[str, Segment], dict[str, str], dict[str, str]]:
    """By index: the segments that were committed, the errors, and what others did to the rest."""
    table = plan.snapshot.table
    made: dict[str, Segment] = {}
    errors: dict[str, str] = {}
    stale: dict[str, str] = {}
    workspaces: list[Workspace] = []

    def merge(name: str) -> Segment:
        return _left_earlier(plan.snapshot, name, leftovers) or _merge(job, plan, name, workspaces)

    outcomes = job.for_each_index(partial(with_retries, merge), plan.names)
    job.engine.abandon_tasks()
    for name, outcome in zip(plan.names, outcomes, strict=True):
        if isinstance(outcome, StaleIndexError):
            stale[name] = str(outcome)
        elif isinstance(outcome, Exception):
            errors[name] = describe(outcome, table.storage_options)
        else:
            made[name] = outcome
    try:
        with job.phase("commit"):
            merged = list(made.values())
            stale |= job.engine.commit(table.uri, publish_merges, table, merged, bool(plan.scopes))
    except (CommitFailedError, ConflictError) as error:
        if plan.scopes or is_out_of_space(error):
            _remove(table, workspaces)
        raise
    if plan.scopes:  # no later call takes these up
        _remove(table, workspaces)
    # A job that got there first removes the files of the others, which then fail in any way.
    for name in _changed_since(plan.snapshot, list(errors)):
        del errors[name]
        stale[name] = f"index {name} was merged, remapped, replaced or dropped"
    if errors and not table.has_version(plan.snapshot.version):
        errors, stale = {}, stale | dict.fromkeys(errors, VERSION_GONE)
    return {name: made[name] for name in made if name not in stale}, errors, stale


def _remove(table: Table, workspaces: list[Workspace]) -> None:
    latest = with_retries(table.latest)
    for workspace in workspaces:
        workspace.remove(latest)


def _changed_since(snapshot: Snapshot, names: list[str]) -> list[str]:
    """Pick the indices whose segments have changed since the snapshot."""

    def uuids(version: Snapshot, name: str) -> set[str]:
        return {segment.uuid for segment in version.indices.get(name, ())}

    latest = with_retries(snapshot.table.latest) if names else snapshot
    return [name for name in names if uuids(latest, name) != uuids(snapshot, name)]


def _left_earlier(snapshot: Snapshot, name: str, leftovers: list[Workspace]) -> Segment | None:
    """A merged segment that an earlier call finished, but did not commit."""
    for workspace in leftovers:
        is_ours = workspace.name.startswith(Workspace.merging(snapshot.indices[name][0]))
        if is_ours and (saved := workspace.checkpoint("merged").load()):
            segment = Segment.from_text(saved["segment"], workspace.table.root)
            return replace(segment, built_at=saved["version"])
    return None


def _merge(job: Job, plan: MergePlan, name: str, workspaces: list[Workspace]) -> Segment:
    snapshot = plan.snapshot
    if reason := why_untrained(snapshot, name):
        raise UnsupportedTableError(reason)
    # Part of an index is merged again after a crash, so the segment that goes soonest names it.
    is_part = bool(plan.scopes) and not plan.only_drops_dead_entries(name)
    namesake = snapshot.indices[name][-1] if is_part else plan.sources(name)[0]
    # Never shared while it is being written, so that a failure can remove it.
    signature = f"{Workspace.merging(namesake)}-{uuid.uuid4().hex}"
    read_set = ReadSet.of(snapshot, plan.scope(name) if is_part else FrozenBitMap())
    workspace = Workspace.create(read_set, snapshot.table, signature)
    folders: list[Location] = []
    try:
        segment = _write(job, plan, name, workspace, folders).with_files_listed()
        if workspace.read_set() is None:
            raise StaleIndexError(FILES_GONE)
    except Exception as error:
        if was_removed := workspace.read_set() is None:  # by a job that got there first
            workspace.track(folders)  # again, for what was written since
        workspace.remove(snapshot)
        if was_removed:
            raise StaleIndexError(FILES_GONE) from error
        raise
    workspaces.append(workspace)
    if not plan.scopes:
        saved = {"segment": segment.to_text(), "version": snapshot.version}
        workspace.checkpoint("merged").save(saved, segment.files)
    return replace(segment, built_at=snapshot.version)


def _write(
    job: Job, plan: MergePlan, name: str, workspace: Workspace, folders: list[Location]
) -> Segment:
    def track(segment: Segment) -> None:
        folders.append(segment.folder)
        workspace.track([segment.folder])

    snapshot, scope = plan.snapshot, plan.scope(name)
    builder = SegmentBuilder(job.engine, snapshot, track, plan.memory_budget)
    inputs = SegmentInputs.choose(snapshot, name, scope)
    inputs = inputs.without_dead_entries(snapshot, plan.precedes_rewrite)
    by_lance = inputs.codec is None or not inputs.codec.merges(inputs.reference)
    if by_lance and (inputs.unindexed or len(inputs.shares) > 1):
        merged = inputs.merged_by_lance(builder)
        check_built_segment(job.engine, snapshot, merged)
        return merged
    if by_lance and snapshot.has_pending_remap:  # a copy would pass old addresses off as current
        return builder.whole(inputs.reference, scope)
    coverage = inputs.reference.coverage if by_lance else scope
    target = inputs.reference.successor(snapshot.table.root, coverage)
    track(target)
    if by_lance:  # the other segments have no rows left, and Lance will not merge just one
        target.folder.copy_folder_from(inputs.reference.folder)
        return target
    written = write_segment(builder, inputs, target, workspace.scratch, plan.memory_budget)
    rows = snapshot.live_rows(scope)
    check_entries(name, written, rows, rows)
    return target
