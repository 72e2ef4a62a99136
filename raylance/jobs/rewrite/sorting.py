"""A whole sort: the rewrite, and what must follow it before its job may return."""

from dataclasses import dataclass, replace
from functools import cached_property

from raylance.jobs.rewrite.new_index import Accepts
from raylance.jobs.rewrite.planner import NoWork, RewritePlan, plan_rewrite
from raylance.jobs.rewrite.remap_indices import remove_dead_entries, restore_coverage
from raylance.jobs.rewrite.runner import Rewritten, remove_leftovers, rewrite_rows
from raylance.report import IndexOutcome, Report
from raylance.runtime.engine import Job
from raylance.runtime.retry import with_retries
from raylance.table.snapshot import Snapshot


@dataclass(frozen=True)
class Sorted:
    plan: RewritePlan
    rewrites: list[Rewritten]
    merges: list[Report]
    after: Snapshot

    @cached_property
    def size(self) -> int:
        """The bytes that the table gained."""
        merged = sum(merge.bytes_written for merge in self.merges)
        return merged + sum(done.size for done in self.rewrites)

    @property
    def failed(self) -> list[IndexOutcome]:
        return [index for merge in self.merges for index in merge.indices if index.error]


def sort_rows(job: Job, plan: RewritePlan, accepts: Accepts | None = None) -> Sorted | NoWork:
    if isinstance(done := rewrite_rows(job, plan, accepts), NoWork):
        return done
    table, budget = plan.snapshot.table, plan.request.memory_budget
    rewrites, after = [done], with_retries(remove_leftovers, job, table)
    # A job that was taken up again lacks the rows that came between it and this call.
    if rest := plan.fragments & after.fragment_ids:
        request = replace(plan.request, fragments=rest, new_index=None)
        more = with_retries(plan_rewrite, after, request)
        if isinstance(more, RewritePlan) and isinstance(done := rewrite_rows(job, more), Rewritten):
            rewrites, after = [*rewrites, done], with_retries(remove_leftovers, job, table)
    merges = [m for done in rewrites if (m := restore_coverage(job, done.rewrite, after, budget))]
    after = with_retries(table.latest) if merges else after
    if merged := remove_dead_entries(job, after, budget):
        merges, after = [*merges, merged], with_retries(table.latest)
    return Sorted(plan, rewrites, merges, after)
