"""Remembers that a table needs nothing, so that the next call need not plan to find that out.

The note is a file in the table's folder, since a cron job has no memory, and a property would take
a commit. It is advice: it counts only while the version, the options and the files are those that
it was written for, and until something can fall due by time alone.
"""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime

import lance
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from raylance.jobs.checkpoints import FOLDER, Checkpoint, Workspace, digest
from raylance.jobs.optimize.cleanup import CleanupResult, list_files, next_cleanup
from raylance.jobs.options import Options
from raylance.report import Report
from raylance.table.snapshot import Snapshot, Table
from raylance.version import __version__

NOTE = f"{FOLDER}.idle.json"
_FILES_IN_A_REQUEST = 1000


@dataclass(frozen=True)
class _Note:
    subject: str
    until: float | None
    """When a version expires or a file could be an orphan, in seconds since 1970."""
    files: str | None
    """A digest of the folder's listing. None if that is long: then only workspaces are watched."""
    skipped: list[str]
    notes: list[str]
    bytes_freeable: int


def recall_idle(snapshot: Snapshot, options: Options) -> Report | None:
    """Return the report of a call with nothing to do, if the table's note shows that there is none.

    This takes two requests: the note, and one listing.
    """
    with suppress(OSError, ValueError):  # the plan will meet the same fault, and handle it
        note = _note_of(snapshot.table).load()
        if note and note.subject == _subject(snapshot, options) and _still_holds(note, snapshot):
            fragments = len(snapshot.fragment_ids)
            return Report(
                "optimize",
                snapshot.table.uri,
                snapshot.version,
                snapshot.version,
                options.dry_run,
                fragments_before=fragments,
                fragments_after=fragments,
                skipped=tuple(note.skipped),
                notes=tuple(note.notes),
                bytes_freeable=note.bytes_freeable,
            )
    return None


def remember_idle(
    snapshot: Snapshot, options: Options, report: Report, cleanup: CleanupResult, began: datetime
) -> None:
    """Note that this version needs no step, and that a cleanup since `began` left nothing to free.

    `report` is what a call with nothing to do returns. A table that cannot be written gets no note.
    """
    if not cleanup.is_complete:
        return
    retention = options.retention
    with suppress(OSError, ValueError):
        files = cleanup.files or list_files(
            snapshot, _FILES_IN_A_REQUEST if retention is None else None
        )
        paths = files["path"]
        if pc.any(pc.starts_with(paths, f"{FOLDER}/")).as_py():
            return  # an unfinished job may become void or abandoned at any time
        # A tag or a branch that goes can free versions, and only a listing shows that.
        is_watched = len(files) < _FILES_IN_A_REQUEST - 1 or (
            retention is not None
            and (snapshot.table.root.is_local or pc.any(pc.starts_with(paths, "_refs/")).as_py())
        )
        until = None if retention is None else next_cleanup(snapshot, retention, files, began)
        if len(files) and (until is None or until > time.time()):
            listing = _digest(files) if is_watched else None
            remarks = list(report.skipped), list(report.notes), report.bytes_freeable
            _note_of(snapshot.table).save(
                _Note(_subject(snapshot, options), until, listing, *remarks)
            )


def forget_idle(table: Table) -> None:
    (table.root / NOTE).delete()


def _note_of(table: Table) -> Checkpoint[_Note]:
    return Checkpoint(table.root, table.root / NOTE, _Note)


def _subject(snapshot: Snapshot, options: Options) -> str:
    """Digest all that a plan depends on. A table that is made anew repeats version numbers."""
    version = snapshot.version, snapshot.manifest.transaction_file
    asked = replace(options, deadline=None, dry_run=False)
    return digest(version, repr(asked), __version__, lance.__version__)


def _still_holds(note: _Note, snapshot: Snapshot) -> bool:
    if note.until is not None and time.time() >= note.until:
        return False
    if note.files is None:
        return not Workspace.all_of(snapshot.table)
    return note.files == _digest(list_files(snapshot))


def _digest(files: pa.Table) -> str:
    others = files.filter(pc.not_equal(files["path"], NOTE)).sort_by("path")
    times = others["last_modified"].cast(pa.int64())
    columns = (column.to_pylist() for column in (others["path"], others["size_bytes"], times))
    return xxhash.xxh3_128_hexdigest(repr(list(columns)).encode())
