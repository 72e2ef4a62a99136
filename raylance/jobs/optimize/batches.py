"""Chooses which of a plan's steps run next, as one. Small ones share commits."""

from collections.abc import Iterator

from pyroaring import FrozenBitMap

from raylance.indices.quick_builds import FEW_ROWS
from raylance.jobs.optimize.steps.base import SIZE_RATIO, RewriteStep, Step, TableState
from raylance.jobs.optimize.steps.indexing import IndexRows, MergeSegments, RemoveDeadEntries
from raylance.jobs.rewrite.planner import stored_bytes
from raylance.jobs.rewrite.remap_indices import rows_copied_along
from raylance.jobs.small_work import is_small
from raylance.kernels.arrays import union_of

_SEGMENT_STEPS = (IndexRows, MergeSegments, RemoveDeadEntries)


def next_batch(steps: list[Step], state: TableState, may_reorder: bool = True) -> list[Step]:
    """The first step and those that run with it, or a batch that saves later steps their commits.

    Under `max_bytes` the plan's order holds, since what fits was worked out for that.
    """
    in_order = list(filter(steps[0].runs_with, steps))
    if state.options.max_bytes is not None or type(steps[0]) not in _SEGMENT_STEPS:
        return in_order
    others = [step for step in steps if type(step) not in _SEGMENT_STEPS]
    if not others:
        folded = [*in_order, *_joining(in_order, steps, state)]
        return folded if are_small(folded, state) else in_order
    if may_reorder and isinstance(others[0], RewriteStep) and are_small(steps, state):
        # Its new segments take in the unindexed rows, or else these are indexed once, after it.
        rewrite = list(filter(others[0].runs_with, others))
        fragments = union_of(step.fragments for step in rewrite)
        copied = rows_copied_along(state.snapshot, fragments)
        if copied is not None and copied <= max(FEW_ROWS, state.snapshot.live_rows(fragments)):
            return rewrite
    return in_order


def are_small(steps: list[Step], state: TableState) -> bool:
    """Whether these steps are too small to resume, by the rows that they may read and write."""
    if not all(type(step) in _SEGMENT_STEPS or isinstance(step, RewriteStep) for step in steps):
        return False
    snapshot, read = state.snapshot, union_of(step.fragments for step in steps)
    written = sum(step.cost_after([], snapshot) for step in steps)
    return is_small(stored_bytes(snapshot, read) + written)


def _joining(batch: list[Step], steps: list[Step], state: TableState) -> Iterator[Step]:
    """Yield the steps that the batch's segments can take in, with the merges that would follow."""
    snapshot = state.snapshot
    scopes = {step.index: step.fragments for step in batch}
    for step in steps:
        # A large segment with dead entries stays apart, or each later rewrite would copy it.
        if step not in batch and (
            step.index not in scopes or snapshot.live_rows(step.fragments) <= FEW_ROWS
        ):
            scopes[step.index] = scopes.get(step.index, FrozenBitMap()) | step.fragments
            yield step
    for step in batch:
        if isinstance(step, IndexRows):
            scope = scopes[step.index]
            covered = (s.coverage & snapshot.fragment_ids for s in snapshot.indices[step.index])
            apart = [ids for ids in covered if ids - scope]
            if scope in (due := state.due_to_merge([scope, *apart], SIZE_RATIO)):
                yield MergeSegments.of(step.index, due)
