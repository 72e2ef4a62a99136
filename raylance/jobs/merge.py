"""The merge job: give each index one segment that covers every row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from raylance.commit.merges import publish_merges
from raylance.errors import (
    CommitOutcomeUnknownError,
    InvalidInputError,
    describe,
)
from raylance.indices.assembly import Inputs, check_entries, write_segment
from raylance.indices.builders import Builder
from raylance.jobs.job import Job
from raylance.jobs.workspace import delete_unused
from raylance.report import IndexOutcome, Report
from raylance.table.location import Location
from raylance.table.opening import refuse_unknown_features
from raylance.table.segments import Segment, coverage_of
from raylance.table.snapshot import Snapshot

_VERSION_GONE = "a cleanup removed the version that was being read"
_ATTEMPTS = 5


@dataclass(frozen=True)
class MergePlan:
    snapshot: Snapshot
    names: list[str]
    """The indices that have several segments, or a tail."""
    skipped: tuple[str, ...]
    memory_budget: int

    @property
    def index_bytes(self) -> int:
        return sum(segment.size for name in self.names for segment in self.snapshot.indices[name])


def plan_merge(snapshot: Snapshot, names: Sequence[str] | None, memory_budget: int) -> MergePlan:
    refuse_unknown_features(snapshot)
    due, skipped = [], []
    for name in snapshot.indices if names is None else names:
        segments = snapshot.indices[name]
        if not snapshot.fragment_ids:
            skipped.append(f"{name}: the table has no rows")
        elif len(segments) == 1 and snapshot.fragment_ids <= segments[0].coverage:
            skipped.append(f"{name}: one segment covers every row")
        else:
            due.append(name)
    return MergePlan(snapshot, due, tuple(skipped), memory_budget)


def find_indices(snapshot: Snapshot, names: str | Sequence[str] | None) -> list[str] | None:
    if names is None:
        return None
    listed = list(dict.fromkeys([names] if isinstance(names, str) else names))
    for name in listed:
        if name not in snapshot.indices:
            known = ", ".join(snapshot.indices) or "none"
            raise InvalidInputError(f"The table has no index {name!r}. Its indices are: {known}.")
    return listed


def preview_merge(plan: MergePlan) -> Report:
    snapshot, outcomes, size = plan.snapshot, [], 0
    rows = snapshot.live_rows(snapshot.fragment_ids)
    for name in plan.names:
        segments = snapshot.indices[name]
        indexed = snapshot.live_rows(coverage_of(segments))
        action = f"merge, and index {rows - indexed:,} rows" if indexed < rows else "merge"
        outcomes.append(IndexOutcome(name, action, len(segments), 1))
        size += sum(segment.size for segment in segments) * rows // max(indexed, 1)
    return Report(
        job="merge_indices",
        uri=snapshot.table.uri,
        version_before=snapshot.version,
        version_after=snapshot.version,
        bytes_written=size,
        peak_extra_bytes=2 * size,
        indices=tuple(outcomes),
        skipped=plan.skipped,
    )


def merge_indices(job: Job, plan: MergePlan) -> Report:
    first, table = plan, plan.snapshot.table
    outcomes: dict[str, IndexOutcome] = {}
    version, size = plan.snapshot.version, 0
    for attempt in range(1, _ATTEMPTS + 1):
        merged, errors, stale, version = _attempt(job, plan)
        size += sum(segment.size for segment in merged if segment.name not in stale)
        if attempt == _ATTEMPTS:
            errors |= {name: f"others kept interfering: {why}" for name, why in stale.items()}
        for name in plan.names:
            before = len(first.snapshot.indices[name])
            if name in errors:
                outcomes[name] = IndexOutcome(name, "failed", before, before, errors[name])
            elif name not in stale:
                outcomes[name] = IndexOutcome(name, "merged", before, 1)
        if not stale or attempt == _ATTEMPTS:
            break
        job.redone += [f"{name}: {why}" for name, why in stale.items()]
        latest = table.latest()
        plan = plan_merge(latest, [n for n in stale if n in latest.indices], plan.memory_budget)
        if not plan.names:
            break
    others = [f"{n}: somebody else merged or dropped it" for n in first.names if n not in outcomes]
    return replace(
        preview_merge(first),
        version_after=version,
        bytes_written=size,
        peak_extra_bytes=0,
        indices=tuple(outcomes.values()),
        skipped=(*first.skipped, *others),
    )


def _attempt(
    job: Job, plan: MergePlan
) -> tuple[list[Segment], dict[str, str], dict[str, str], int]:
    """The merged segments, the errors and what was stale by index, and the version after."""
    snapshot, table = plan.snapshot, plan.snapshot.table
    made: list[Location] = []
    merged: list[Segment] = []
    errors: dict[str, str] = {}
    try:
        outcomes = job.for_each_index(lambda name: _merge(job, plan, name, made), plan.names)
        for name, outcome in zip(plan.names, outcomes, strict=True):
            if isinstance(outcome, Exception):
                errors[name] = describe(outcome, table.storage_options)
            else:
                merged.append(outcome)
        with job.phase("commit"):
            published = job.engine.commit(table.uri, publish_merges, snapshot, merged)
    except CommitOutcomeUnknownError:
        made.clear()
        raise
    except (OSError, ValueError):
        if table.has_version(snapshot.version):
            raise
        return [], {}, dict.fromkeys(plan.names, _VERSION_GONE), snapshot.version
    finally:
        job.engine.abandon_tasks()
        delete_unused(table.latest(), made, snapshot.version)
    if errors and not table.has_version(snapshot.version):
        return merged, {}, published.stale | dict.fromkeys(errors, _VERSION_GONE), published.version
    return merged, errors, published.stale, published.version


def _merge(job: Job, plan: MergePlan, name: str, made: list[Location]) -> Segment:
    snapshot = plan.snapshot
    builder = Builder(job.engine, snapshot, lambda built: made.append(built.folder))
    inputs = Inputs.choose(snapshot, name, snapshot.fragment_ids)
    if inputs.codec is None or not inputs.codec.merges(inputs.model):
        return inputs.merged_by_lance(builder)
    target = inputs.model.successor(snapshot.table.root, snapshot.fragment_ids)
    # Among the index folders, where Lance's cleanup finds it if this process dies.
    scratch = inputs.model.successor(snapshot.table.root, snapshot.fragment_ids).folder
    made.append(target.folder)
    try:
        written = write_segment(builder, inputs, target, scratch, plan.memory_budget)
    finally:
        scratch.delete_folder()
    rows = snapshot.live_rows(snapshot.fragment_ids)
    check_entries(name, written, rows, rows)
    return target.with_files_listed()
