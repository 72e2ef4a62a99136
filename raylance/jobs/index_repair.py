"""What a rewrite can leave its indices in need of, done before the call returns."""

from pyroaring import FrozenBitMap

from raylance.errors import with_retries
from raylance.indices.refusals import refused_indices
from raylance.jobs.job import Job
from raylance.jobs.merge import merge_indices
from raylance.jobs.merge_plan import plan_scoped_merge, with_dead_entries
from raylance.jobs.rewriting import Rewritten
from raylance.report import Report
from raylance.table.segments import coverage_of
from raylance.table.snapshot import Snapshot


def restore_coverage(
    job: Job, done: Rewritten, latest: Snapshot, memory_budget: int
) -> Report | None:
    """Index the rows that lost their coverage to a compaction beside our commit.

    A commit cannot make a compaction of fragment 0 a conflict. If both swap the same segment, Lance
    silently skips the later swap.
    """
    rewrite, live = done.rewrite, latest.fragment_ids
    newer = live[live.rank(rewrite.baseline.fragment_ids.max()) :]
    scopes = {
        swap.segment.name: newer - coverage_of(segments)
        for swap in rewrite.swaps
        if (segments := latest.indices.get(swap.segment.name))
        and swap.heir_coverage - rewrite.baseline.fragment_ids - live
    }
    return _merge(job, latest, scopes, memory_budget)


def remove_dead_entries(job: Job, latest: Snapshot, memory_budget: int) -> Report | None:
    """A rewrite leaves them in the segments that also cover other fragments."""
    names = latest.indices.keys() - refused_indices(latest).keys()
    scopes = {name: with_retries(with_dead_entries, latest, name)[0] for name in sorted(names)}
    return _merge(job, latest, scopes, memory_budget)


def _merge(
    job: Job, latest: Snapshot, scopes: dict[str, FrozenBitMap], memory_budget: int
) -> Report | None:
    if not (scopes := {name: scope for name, scope in scopes.items() if scope}):
        return None
    return merge_indices(job, with_retries(plan_scoped_merge, latest, scopes, memory_budget))
