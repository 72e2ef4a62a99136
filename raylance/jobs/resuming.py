"""Gives a rewrite its workspace: that of an unfinished job like it, or a new one."""

from dataclasses import asdict, replace

from pyroaring import FrozenBitMap

from raylance.commit.changes import Baseline, DeletionReader
from raylance.jobs.plan import NoWork, Plan, plan_recluster
from raylance.jobs.workspace import Workspace, digest
from raylance.table.snapshot import Snapshot


def _signature(plan: Plan) -> str:
    request = plan.request
    settings = [request.memory_budget, request.shuffle_budget, request.target_rows_per_fragment]
    scope = [request.where, request.fragments is None, request.pools_buckets]
    return digest(asdict(plan.key.run(0, 0, "")), settings, scope)


def baseline_of(plan: Plan) -> Baseline:
    return Baseline.of(plan.snapshot, plan.fragments, plan.key.fields)


def start(plan: Plan) -> tuple[Plan, Workspace]:
    return plan, Workspace.create(baseline_of(plan), plan.snapshot.table, _signature(plan))


def resume(plan: Plan, wanted: FrozenBitMap) -> tuple[Plan, Workspace] | None:
    """An unfinished job with the same key and settings, at the version that it read.

    A recluster takes it up only if it has most rows of the `wanted` fragments.
    """
    latest, table, signature = plan.snapshot, plan.snapshot.table, _signature(plan)
    for workspace in Workspace.all_of(table):
        baseline = workspace.baseline() if workspace.name.startswith(signature) else None
        if not baseline or baseline.why_void(latest) or not table.has_version(baseline.version):
            continue
        pinned, request = table.at(baseline.version), plan.request
        if request.fragments is not None:  # upkeep may have chosen fewer then
            if not baseline.fragment_ids & latest.fragment_ids <= plan.fragments:
                continue
            request = replace(request, fragments=baseline.fragment_ids)
        elif 2 * latest.live_rows(wanted & baseline.fragment_ids) < latest.live_rows(wanted):
            continue
        if baseline.why_wasteful(latest) or not _is_of(baseline, pinned, plan):
            continue
        earlier = plan_recluster(pinned, request)
        if isinstance(earlier, NoWork) or earlier.fragments != baseline.fragment_ids:
            continue
        if not rows_returned(earlier, latest):
            return earlier, workspace
    return None


def _is_of(baseline: Baseline, pinned: Snapshot, plan: Plan) -> bool:
    """The table may have been made anew in the same place."""
    ids, fields = baseline.fragment_ids & pinned.fragment_ids, plan.key.fields
    return pinned.fields.keys() >= {*fields} and Baseline.of(pinned, ids, fields) == baseline


def rows_returned(plan: Plan, latest: Snapshot, reader: DeletionReader | None = None) -> bool:
    reader = reader or DeletionReader()
    return reader.rows_returned(reader.read(plan.snapshot, plan.fragments), latest)
