"""Reports of a recluster: what it would do, and what it did."""

import math
from dataclasses import replace

from raylance.commit.rewrite import Rewrite
from raylance.indices.assembly import largest
from raylance.indices.moves import holds_row_ids
from raylance.indices.registry import codec_for
from raylance.jobs.layout import Sizes
from raylance.jobs.plan import NoWork, Plan
from raylance.report import IndexOutcome, Report
from raylance.table.segments import Segment
from raylance.table.snapshot import Snapshot

_SCRATCH_BYTES_PER_ROW = 48  # keys and addresses, each scattered with its row number and gathered
_PRICE = (
    "Sorting changes scan order, offsets and, without stable row ids, _rowid. Filters that follow "
    "insertion order get dearer."
)
_OLD_FILES = "The old files stay until their versions are cleaned up."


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


def preview(plan: Plan, cpus: int, default_shuffle_budget: int) -> Report:
    snapshot, sizes = plan.snapshot, Sizes.choose(plan, cpus, default_shuffle_budget)
    index_bytes = sum(s.size for segments in snapshot.indices.values() for s in segments)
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
        fragments_after=math.ceil(plan.rows / sizes.fragment),
        shuffle_rounds=len(sizes.rounds(plan)),
        peak_extra_bytes=written + index_bytes + scratch,
        manifest_bytes=plan.manifest_bytes,
        indices=tuple(
            IndexOutcome(name, _action(snapshot, segments), len(segments), 1)
            for name, segments in snapshot.indices.items()
        ),
        notes=(_PRICE, _OLD_FILES),
    )


def _action(snapshot: Snapshot, segments: tuple[Segment, ...]) -> str:
    model = largest(snapshot, segments)
    if holds_row_ids(snapshot, model):
        return "keep"
    return "remap" if codec_for(model) else "rebuild"


def finished(before: Report, rewrite: Rewrite, rounds: int, after: Snapshot) -> Report:
    """`before` is the preview, made while the version that the job started from was still there."""
    new = rewrite.fragments_in(after)
    unsorted = after.live_rows(after.fragment_ids) - sum(fragment.num_rows for fragment in new)
    planned = {index.name: index for index in before.indices}
    data = sum(fragment.files[0].file_size_bytes or 0 for fragment in rewrite.fragments)
    return replace(
        before,
        version_after=after.version,
        rows_rewritten=sum(fragment.physical_rows for fragment in rewrite.fragments),
        bytes_written=data + sum(swap.segment.size for swap in rewrite.swaps),
        fragments_after=len(after.fragment_ids),
        shuffle_rounds=rounds,
        indices=tuple(
            replace(
                planned.get(name) or IndexOutcome(name, _action(after, segments), 0, 0),
                segments_after=len(segments),
            )
            for name, segments in after.indices.items()
        ),
        skipped=(f"{unsorted:,} rows were written during the job",) if unsorted else (),
        notes=(_OLD_FILES,),
    )
