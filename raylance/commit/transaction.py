"""The one place that commits: it rebases until it wins, and tells failure from not knowing."""

import logging
import random
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeAlias

import lance
from lance import LanceOperation
from lance.commit import CommitConflictError

from raylance.errors import (
    CommitFailedError,
    CommitOutcomeUnknownError,
    ConflictError,
    InvariantError,
)
from raylance.runtime.redact import describe
from raylance.runtime.retry import is_panic, is_transient, with_retries
from raylance.table.snapshot import Snapshot, Table

Operation: TypeAlias = lance.LanceOperation.BaseOperation
MOST_CONFLICTS = 60
_MOST_LOST_REPLIES = 5
_MOST_LOCK_PAUSE = 0.5
_NO_CHANGE = lance.LanceOperation.UpdateConfig(lance.LanceOperation.UpdateMap({}, False))


def commit(
    table: Table,
    prepare: Callable[[Snapshot], Operation | None],
    rehearse: bool = False,
    undo: Callable[[Snapshot], None] | None = None,
    corrects_count: bool = False,
) -> Snapshot:
    """Commit what `prepare` makes of the latest version, and return the version that has it.

    Lance checks only the commits after that version, so `prepare` must check all before it. It
    returns None if there is nothing left to do, as when its own commit is there already. With
    `rehearse`, its slow first pass is outside the window in which another writer can get in first.

    No commit may change the number of live rows, unless it `corrects_count`. If Lance
    lands one that does, `undo` takes it back; by default, the fragments that it added are dropped.
    """
    unanswered: dict[str, int] = {}  # the identity and read version of commits that may yet land

    def checked(latest: Snapshot) -> Operation | None:
        return keeping_row_count(prepare(latest))

    try:
        read, landed = _until_won(
            table, prepare if corrects_count else checked, rehearse, unanswered
        )
        before = None if corrects_count or not read else with_retries(version_before, read, landed)
        if not before or with_retries(have_same_row_count, before, landed):
            return landed
    except BaseException as error:
        # Whatever else went wrong: on a certain failure, callers delete the commit's files.
        if unanswered and (isinstance(error, Exception) or is_panic(error)):
            raise CommitOutcomeUnknownError(
                f"The store did not say whether the commit landed: {error}. The table is right "
                "either way, and no file was deleted. Run the same call again."
            ) from (None if is_panic(error) else error)  # a panic cannot be pickled
        raise
    if undo:
        undo(landed)
    else:
        commit(table, partial(drop_added_fragments, before, landed), corrects_count=True)
    raise InvariantError(
        f"Version {landed.version} did not have as many rows as the one before, so it was taken "
        "back. Please report this."
    )


def _until_won(
    table: Table,
    prepare: Callable[[Snapshot], Operation | None],
    rehearse: bool,
    unanswered: dict[str, int],
) -> tuple[Snapshot | None, Snapshot]:
    """The version that the commit was made from, if there was a commit, and the one that has it."""
    rival: Exception | None = None
    for attempt in range(MOST_CONFLICTS):
        latest = with_retries(table.latest)
        if landed := with_retries(_find, table, unanswered, latest.version):
            return latest, landed
        try:
            operation = with_retries(prepare, latest)
        except (OSError, ValueError) as error:
            if table.has_version(latest.version):
                raise
            rival = error
            continue
        if operation is None:
            return None, latest
        if latest.needs_migration and prepare is not _migration:
            commit(table, _migration, corrects_count=True)
            continue
        if rehearse and not attempt:
            continue
        identity = str(uuid.uuid4())
        try:
            send = partial(_send, latest, operation, identity, unanswered)
            return latest, _under_lock(table, send)
        except CommitConflictError as error:
            rival = error
        except (OSError, ValueError, RuntimeError) as error:
            if landed := _after_error(latest, identity, unanswered, rival := error):
                return latest, landed
    raise ConflictError(
        f"Other writers got in first {MOST_CONFLICTS} times running, the last time thus: {rival} "
        "Finished files are kept: run the same call again when the table is quieter."
    ) from rival


def _migration(latest: Snapshot) -> Operation | None:
    """The first commit on an early manifest recounts all rows and coverage, also what it adds."""
    if at_risk := [segment.to_lance() for segment in latest.segments_at_risk]:
        return lance.LanceOperation.CreateIndex(at_risk, at_risk)
    return _NO_CHANGE if latest.needs_migration else None


def _send(
    latest: Snapshot, operation: Operation, identity: str, unanswered: dict[str, int]
) -> Snapshot:
    transaction = lance.Transaction(latest.version, operation, identity, {"writer": "raylance"})
    unanswered[identity] = latest.version
    try:
        dataset = lance.LanceDataset.commit(
            latest.dataset, transaction, storage_options=latest.table.storage_options
        )
    except CommitConflictError:
        del unanswered[identity]  # if it met its own replay, `prepare` will see that
        raise
    return Snapshot(latest.table, dataset)


def _under_lock(table: Table, send: Callable[[], Snapshot]) -> Snapshot:
    """Given to Lance, the writers' lock would take the place of the conditional put."""
    if table.commit_lock is None:
        return send()
    version = table.latest().version + 1
    sent: Future[Snapshot] = Future()  # a lock may swallow an error, or raise one of its own
    try:
        with table.commit_lock(version):
            try:
                if table.latest().version >= version:
                    raise CommitConflictError(f"Version {version} was taken as we waited for it.")
                sent.set_result(send())
            except BaseException as error:
                sent.set_exception(error)
                raise
    except Exception as error:
        if not sent.done():
            if not isinstance(error, CommitConflictError):
                raise CommitFailedError(f"commit_lock failed: {error!r}") from error
            time.sleep(random.uniform(0, _MOST_LOCK_PAUSE))
            raise
        if error is not sent.exception():
            reason = describe(error, table.storage_options)
            logging.getLogger("raylance").warning("commit_lock failed on release: %s", reason)
    return sent.result()


def _after_error(
    read: Snapshot, identity: str, unanswered: dict[str, int], error: Exception
) -> Snapshot | None:
    """The version that has our commit all the same, or None if another attempt may help."""
    now = with_retries(read.table.latest).version
    if landed := with_retries(_find, read.table, unanswered, now):
        return landed
    if is_transient(error):
        if len(unanswered) >= _MOST_LOST_REPLIES:
            raise error
        time.sleep(random.uniform(0, 0.25 * 2 ** len(unanswered)))
        return None
    unanswered.pop(identity, None)
    # Lance reports some conflicts as bad input, such as a segment that was dropped just now.
    if now > read.version:
        return None
    if unanswered:
        raise error
    raise CommitFailedError(f"The commit was refused, and is not in the table: {error}") from error


def _find(table: Table, unanswered: dict[str, int], latest: int) -> Snapshot | None:
    """If a cleanup has removed the version, it is for `prepare` to see that its work is done."""
    for version in range(min(unanswered.values(), default=latest) + 1, latest + 1):
        if table.has_version(version):
            snapshot = Snapshot(table, table.open(version))
            transaction = snapshot.dataset.read_transaction(version)
            if transaction is not None and transaction.uuid in unanswered:
                return snapshot
    return None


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
