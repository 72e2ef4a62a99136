"""The recluster job: index the key's vectors if need be, rewrite the rows, and record the key."""

import math
from collections.abc import Iterator
from dataclasses import replace

from pyroaring import FrozenBitMap

from raylance.commit import metadata
from raylance.errors import InvalidInputError
from raylance.indices.dead_entries import why_too_many_dead
from raylance.indices.formats import refused_indices
from raylance.indices.ivf.options import IndexOptions
from raylance.indices.registry import codec_for
from raylance.indices.remap import holds_row_ids
from raylance.indices.segment_writer import reference_segment
from raylance.jobs.rewrite.planner import NoWork, RewritePlan, RewriteRequest, plan_rewrite
from raylance.jobs.rewrite.remap_indices import remapped_index_bytes
from raylance.jobs.rewrite.runner import (
    Rewritten,
    has_no_leftovers,
    remove_dead_entries,
    remove_leftovers,
    restore_coverage,
    rewrite_rows,
)
from raylance.jobs.rewrite.shuffle.planner import TaskSizes
from raylance.jobs.rewrite.shuffle.runner import refuse_oversized_rows
from raylance.jobs.train.runner import check_trainable, create_index
from raylance.report import IndexOutcome, Report
from raylance.runtime.job import Job
from raylance.runtime.retry import with_retries
from raylance.table import properties
from raylance.table.resolve import declared_clustering_key
from raylance.table.segments import Segment, coverage_of
from raylance.table.snapshot import Snapshot

_SCRATCH_BYTES_PER_ROW = 48  # keys and addresses, each scattered with its row number and gathered
_PRICE = (
    "Sorting changes scan order, offsets and, without stable row ids, _rowid. Filters that follow "
    "insertion order get dearer."
)
_PART = "With where=, the table's recorded key stays as it is, so optimize does not sort the rest."
OLD_FILES = "The old files stay until their versions are cleaned up."


def new_indices(plan: RewritePlan, options: IndexOptions) -> list[IndexOptions]:
    """One for each vector of the key that has none, with every default filled in."""
    new = [check_trainable(plan.snapshot, field, options) for field in plan.sort_order.unindexed]
    if len({index.name for index in new}) < len(new):
        raise InvalidInputError("Several columns get an index, so they cannot share one name=.")
    return new


def recluster(job: Job, first: RewritePlan, options: IndexOptions) -> Report:
    engine, snapshot, table = job.engine, first.snapshot, first.snapshot.table
    new = new_indices(first, options)
    before = with_retries(preview, first, new, engine.cpus, engine.default_shuffle_budget)
    if new:
        refuse_oversized_rows(job, first)
    for field in first.sort_order.unindexed:
        create_index(job, table, field, options, first.request.memory_budget)
    outcome = rewrite_rows(job, first)
    if isinstance(outcome, NoWork):
        return with_retries(settle, job, snapshot, first.request, outcome)
    rewrites, after = [outcome], with_retries(remove_leftovers, job, table)
    # A job that was taken up again lacks the rows that came between it and this call.
    if rest := first.fragments & after.fragment_ids:
        plan = with_retries(plan_rewrite, after, replace(first.request, fragments=rest))
        if isinstance(plan, RewritePlan) and isinstance(
            outcome := rewrite_rows(job, plan), Rewritten
        ):
            rewrites, after = [*rewrites, outcome], with_retries(remove_leftovers, job, table)
    budget = first.request.memory_budget
    merges = [merged for done in rewrites if (merged := restore_coverage(job, done, after, budget))]
    after = with_retries(table.latest) if merges else after
    if merged := remove_dead_entries(job, after, budget):
        merges, after = [*merges, merged], with_retries(table.latest)
    return with_retries(finished, before, first, rewrites, merges, after)


def is_settled(snapshot: Snapshot, request: RewriteRequest, plan: NoWork) -> bool:
    key = plan.sort_order.recorded(snapshot)
    if request.names_key and properties.changes(snapshot, properties.naming(snapshot, key)):
        return False
    return has_no_leftovers(snapshot)


def settle(job: Job, snapshot: Snapshot, request: RewriteRequest, plan: NoWork) -> Report:
    """With no rows to move, the key may still be new, or a call that died may have left files."""
    table = snapshot.table
    if request.names_key:
        job.engine.commit(table.uri, metadata.record_key, table, plan.sort_order.recorded(snapshot))
    return unchanged(snapshot, plan, remove_leftovers(job, table))


def unchanged(before: Snapshot, plan: NoWork, after: Snapshot) -> Report:
    return Report(
        job="recluster",
        uri=before.table.uri,
        version_before=before.version,
        version_after=after.version,
        fragments_before=len(before.fragment_ids),
        fragments_after=len(after.fragment_ids),
        skipped=(plan.reason,),
    )


def preview(
    plan: RewritePlan, new: list[IndexOptions], cpus: int, default_shuffle_budget: int
) -> Report:
    """`new` are the indices to be made."""
    snapshot, sizes = plan.snapshot, TaskSizes.choose(plan, cpus, default_shuffle_budget)
    index_bytes = remapped_index_bytes(snapshot, plan.fragments)
    others = snapshot.fragment_ids - plan.fragments
    scratch = _SCRATCH_BYTES_PER_ROW * plan.rows + 8 * plan.rows * len(snapshot.indices)
    scratch += plan.decoded_bytes + 8 * plan.rows if sizes.splits_per_round else 0
    written = plan.stored_bytes + index_bytes
    return Report(
        job="recluster",
        uri=snapshot.table.uri,
        version_before=snapshot.version,
        version_after=snapshot.version,
        rows_rewritten=plan.rows,
        bytes_written=written,
        fragments_before=len(snapshot.fragment_ids),
        fragments_after=len(others) + math.ceil(plan.rows / sizes.fragment),
        shuffle_rounds=sizes.round_count,
        peak_extra_bytes=written + index_bytes + scratch,
        manifest_bytes=plan.manifest_bytes,
        indices=(
            *(
                IndexOutcome(
                    name,
                    _action(snapshot, name, plan.fragments),
                    len(old),
                    _segments_left(old, others),
                )
                for name, old in snapshot.indices.items()
            ),
            *(IndexOutcome(str(i.name), f"train {i.index_type}", 0, 1) for i in new),
        ),
        notes=(_PRICE, *_notes(plan, new)),
    )


def _notes(plan: RewritePlan, new: list[IndexOptions]) -> Iterator[str]:
    snapshot = plan.snapshot
    for index in new:
        yield f"The new index {index.name} serves queries with metric={index.metric}."
    by = [snapshot.field_paths[part.field] for part in plan.sort_order.parts]
    if (declared := declared_clustering_key(snapshot)) and declared != by:
        yield (
            f"The schema declares the clustering key ({', '.join(declared)}). That declaration "
            f"stays, but the rows are ordered by ({', '.join(by)})."
        )
    if not plan.request.names_key:
        yield _PART
    yield OLD_FILES


def _segments_left(segments: tuple[Segment, ...], others: FrozenBitMap) -> int:
    return max(sum(bool(segment.coverage & others) for segment in segments), 1)


def _action(snapshot: Snapshot, name: str, rewritten: FrozenBitMap) -> str:
    segments = snapshot.indices[name]
    if not coverage_of(segments) & rewritten and name in refused_indices(snapshot):
        return "keep"
    reference = reference_segment(snapshot, segments)
    keeps_files, codec = holds_row_ids(snapshot, reference), codec_for(reference)
    copies_dead = keeps_files or not codec or not codec.merges(reference)
    if copies_dead and why_too_many_dead(snapshot, reference, is_rewrite=True):
        return "remove dead entries"
    return "keep" if keeps_files else "remap" if codec else "rebuild"


def finished(
    before: Report,
    plan: RewritePlan,
    rewrites: list[Rewritten],
    merges: list[Report],
    after: Snapshot,
) -> Report:
    """`before` is the preview, made while the version that the job started from was still there."""
    others = plan.snapshot.fragment_ids - plan.fragments
    new = [fragment for done in rewrites for fragment in done.rewrite.fragments_in(after)]
    unsorted = after.live_rows(after.fragment_ids - others) - sum(f.num_rows for f in new)
    failed = (index for merge in merges for index in merge.indices if index.error)
    planned = {index.name: index for index in (*before.indices, *failed)}
    return replace(
        before,
        version_after=after.version,
        rows_rewritten=sum(done.rows for done in rewrites),
        bytes_written=sum(done.size for done in rewrites) + sum(m.bytes_written for m in merges),
        fragments_after=len(after.fragment_ids),
        shuffle_rounds=sum(done.shuffle_rounds for done in rewrites),
        indices=tuple(
            replace(
                planned.get(name)
                or IndexOutcome(name, _action(after, name, after.fragment_ids), 0, 0),
                segments_after=len(segments),
            )
            for name, segments in after.indices.items()
        ),
        skipped=(f"{unsorted:,} rows were written during the job",) if unsorted else (),
        notes=before.notes[1:],
    )
