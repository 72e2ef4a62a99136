"""Decides whether a failed job's work is kept for the next call, or removed.

Work that is kept takes space, and keeps retention from removing the version that it reads.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from raylance.errors import (
    CancelledError,
    CommitOutcomeUnknownError,
    ConflictError,
    InvalidInputError,
    InvariantError,
    UnsupportedTableError,
    is_out_of_space,
    is_transient,
)
from raylance.jobs.job import Job
from raylance.jobs.workspace import Workspace

_FAILED = "failed"


@contextmanager
def removed_if_hopeless(job: Job, workspace: Workspace) -> Iterator[None]:
    """Remove the work if it is refused, fills the disk, or fails twice at the same point."""
    try:
        yield
    except (CancelledError, CommitOutcomeUnknownError, ConflictError):
        raise
    except Exception as error:
        if not is_transient(error):
            job.engine.abandon_tasks()
            is_refused = isinstance(
                error, InvalidInputError | InvariantError | UnsupportedTableError
            )
            with suppress(OSError, ValueError):  # the store may be what failed
                if is_refused or is_out_of_space(error) or _failed_here_before(workspace):
                    workspace.remove(workspace.table.latest())
        raise


def _failed_here_before(workspace: Workspace) -> bool:
    steps = (workspace.folder / "steps").files()
    failure = workspace.checkpoint(_FAILED, sum(not name.startswith(_FAILED) for name in steps))
    if failure.load():
        return True
    if workspace.baseline():
        failure.save(True)
    return False
