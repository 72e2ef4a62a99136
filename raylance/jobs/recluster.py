"""The recluster job: index the key's vectors if need be, rewrite the rows, and record the key."""

from dataclasses import replace

from raylance.commit import steps
from raylance.errors import InvalidInputError, with_retries
from raylance.indices.options import IndexOptions
from raylance.jobs.index_repair import remove_dead_entries, restore_coverage
from raylance.jobs.job import Job
from raylance.jobs.plan import NoWork, Plan, Request, plan_recluster
from raylance.jobs.recluster_report import finished, preview, unchanged
from raylance.jobs.rewriting import Rewritten, is_tidy, rewrite_rows, tidy
from raylance.jobs.rows.load import refuse_heavy_rows
from raylance.jobs.train import check_trainable, create_index
from raylance.report import Report
from raylance.table import record
from raylance.table.snapshot import Snapshot


def new_indices(plan: Plan, options: IndexOptions) -> list[IndexOptions]:
    """One for each vector of the key that has none, with every default filled in."""
    new = [check_trainable(plan.snapshot, field, options) for field in plan.key.unindexed]
    if len({index.name for index in new}) < len(new):
        raise InvalidInputError("Several columns get an index, so they cannot share one name=.")
    return new


def recluster(job: Job, first: Plan, options: IndexOptions) -> Report:
    engine, snapshot, table = job.engine, first.snapshot, first.snapshot.table
    new = new_indices(first, options)
    before = with_retries(preview, first, new, engine.cpus, engine.default_shuffle_budget)
    if new:
        refuse_heavy_rows(job, first)
    for field in first.key.unindexed:
        create_index(job, table, field, options, first.request.memory_budget)
    outcome = rewrite_rows(job, first)
    if isinstance(outcome, NoWork):
        return with_retries(settle, job, snapshot, first.request, outcome)
    rewrites, after = [outcome], with_retries(tidy, job, table)
    # A job that was taken up again lacks the rows that came between it and this call.
    if rest := first.fragments & after.fragment_ids:
        plan = with_retries(plan_recluster, after, replace(first.request, fragments=rest))
        if isinstance(plan, Plan) and isinstance(outcome := rewrite_rows(job, plan), Rewritten):
            rewrites, after = [*rewrites, outcome], with_retries(tidy, job, table)
    budget = first.request.memory_budget
    merges = [merged for done in rewrites if (merged := restore_coverage(job, done, after, budget))]
    after = with_retries(table.latest) if merges else after
    if merged := remove_dead_entries(job, after, budget):
        merges, after = [*merges, merged], with_retries(table.latest)
    return with_retries(finished, before, first, rewrites, merges, after)


def is_settled(snapshot: Snapshot, request: Request, plan: NoWork) -> bool:
    key = plan.key.recorded(snapshot)
    if request.names_key and record.changes(snapshot, record.naming(snapshot, key)):
        return False
    return is_tidy(snapshot)


def settle(job: Job, snapshot: Snapshot, request: Request, plan: NoWork) -> Report:
    """With no rows to move, the key may still be new, or a call that died may have left files."""
    table = snapshot.table
    if request.names_key:
        job.engine.commit(table.uri, steps.record_key, table, plan.key.recorded(snapshot))
    return unchanged(snapshot, plan, tidy(job, table))
