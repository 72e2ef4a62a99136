"""The invariant of every commit: the table has as many live rows after it as before."""

from lance import LanceOperation

from raylance.errors import InvariantError
from raylance.table.snapshot import Snapshot


def keeping_row_count(
    operation: LanceOperation.BaseOperation | None,
) -> LanceOperation.BaseOperation | None:
    """Return the operation, unless its own fragments show that it adds or removes rows."""
    old, new = [], []
    if isinstance(operation, LanceOperation.Append):
        new = operation.fragments
    elif isinstance(operation, LanceOperation.Rewrite):
        old = [fragment for group in operation.groups for fragment in group.old_fragments]
        new = [fragment for group in operation.groups for fragment in group.new_fragments]
    removed, added = (sum(fragment.num_rows for fragment in some) for some in (old, new))
    if removed != added:
        raise InvariantError(
            f"A commit would replace {removed:,} rows with {added:,}, so it was not made."
        )
    return operation


def version_before(read: Snapshot, landed: Snapshot) -> Snapshot | None:
    """The version just before ours, which Lance may have rebased on. None if it is cleaned up."""
    if read.version == landed.version - 1:
        return read
    try:
        return Snapshot(landed.table, landed.table.open(landed.version - 1))
    except (OSError, ValueError):
        if landed.table.has_version(landed.version - 1):
            raise
        return None


def have_same_row_count(before: Snapshot, after: Snapshot) -> bool:
    """By Lance's own count: it may recount the fragments of a commit."""
    return bool(before.dataset.count_rows() == after.dataset.count_rows())


def drop_added_fragments(
    before: Snapshot, landed: Snapshot, latest: Snapshot
) -> LanceOperation.BaseOperation | None:
    added = (landed.fragment_ids - before.fragment_ids) & latest.fragment_ids
    return LanceOperation.Delete([], list(added), "false") if added else None
