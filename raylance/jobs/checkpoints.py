"""A job's folder beside the table: its scratch, its checkpoints, and a list of its files.

    _raylance/<name>/baseline.json   the version that it reads; written first
    _raylance/<name>/steps/          a checkpoint for each finished step, named by its inputs
    _raylance/<name>/claims/         files that it made in the table's own folders
    _raylance/<name>/scratch/

Every file but a checkpoint has a name of its own, so two drivers may share a workspace.
Each JSON file starts with a checksum, and counts as absent if that does not match.

Work that is kept takes space, and keeps retention from removing the version that it reads.
"""

import hashlib
import json
import logging
import re
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, TypeVar

import msgspec
import pyarrow.compute as pc

from raylance.commit.conflicts import ReadSet
from raylance.errors import (
    CancelledError,
    CommitOutcomeUnknownError,
    ConflictError,
    InvalidInputError,
    InvariantError,
    UnsupportedTableError,
)
from raylance.runtime.job import Job
from raylance.runtime.redact import describe
from raylance.runtime.retry import is_out_of_space, is_transient, with_retries
from raylance.storage.location import Location, in_parallel
from raylance.table.row_array import is_damaged
from raylance.table.segments import Segment, one_covers
from raylance.table.snapshot import Snapshot, Table

T = TypeVar("T")
FOLDER = "_raylance"
_READ_SET = "baseline.json"
_MERGE = "merge-"
_HEAD = b'{"checksum": "%08x", '
_HEAD_BYTES = len(_HEAD % 0)
_CLAIMABLE = re.compile(r"data/\w+\.lance|_deletions/[\d-]+\.bin|_indices/[\da-f-]{36}", re.ASCII)
_LONGEST_COMMIT = timedelta(hours=1)
"""A job writes to its workspace just before it commits."""
_FAILED = "failed"


def digest(*inputs: Any) -> str:
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:20]


def _write_json(file: Location, saved: dict[str, Any]) -> None:
    rest = json.dumps(saved).encode()[1:]
    file.write(_HEAD % zlib.crc32(rest) + rest)


def _checked(content: bytes) -> Any:
    """What `_write_json` was given, or None if this is anything else."""
    head, rest = content[:_HEAD_BYTES], content[_HEAD_BYTES:]
    return json.loads(b"{" + rest) if head == _HEAD % zlib.crc32(rest) and rest else None


def _unchecked(content: bytes, kind: Any) -> Any:
    """A file as raylance 0.2 wrote it, with no checksum, or None."""
    try:
        return msgspec.json.decode(content, type=kind)
    except (msgspec.DecodeError, ValueError):
        return None


def _unless_gone(ask: Callable[[Location], T], file: Location) -> T | None:
    """Another job may be removing the workspace just now."""
    try:
        return ask(file)
    except (OSError, ValueError):
        return ask(file) if file.exists() else None


def _content(file: Location) -> bytes:
    content = _unless_gone(Location.read, file)
    return b"" if content is None else bytes(content.to_pybytes())


@dataclass(frozen=True)
class Checkpoint:
    root: Location
    file: Location

    def save(self, result: Any, files: Iterable[Location] = ()) -> None:
        paths = [file.path for file in files]
        _write_json(self.file, {"result": result, "files": paths, "sizes": self._sizes(paths)})

    def load(self) -> Any:
        """The step's result, or None if it did not finish or a file of it is gone or damaged."""
        saved = _checked(_content(self.file))
        if saved is None or None in saved["sizes"] or saved["sizes"] != self._sizes(saved["files"]):
            return None
        # One at a time, since each is read whole.
        damaged = (_unless_gone(is_damaged, self.root / path) for path in saved["files"])
        return saved["result"] if all(found is False for found in damaged) else None

    def _sizes(self, paths: list[str]) -> list[int | None]:
        files = (self.root / path for path in paths)
        return self.root.ask_each(partial(_unless_gone, Location.size), files)

    def get(self, step: Callable[[], tuple[Any, Iterable[Location]]]) -> Any:
        """Load the result, or else run the step, which returns it with its files."""
        result = self.load()
        if result is None:
            result, files = step()
            self.save(result, files)
        return result


@dataclass(frozen=True)
class Workspace:
    table: Table
    name: str

    @staticmethod
    def create(read_set: ReadSet, table: Table, signature: str) -> "Workspace":
        described = read_set.to_json()
        workspace = Workspace(table, f"{signature}-{digest(described)}")
        _write_json(workspace.folder / _READ_SET, described)
        return workspace

    @staticmethod
    def merging(segment: Segment) -> str:
        """How the names start of the workspaces whose work is to replace this segment."""
        return f"{_MERGE}{segment.uuid}"

    @staticmethod
    def all_of(table: Table) -> list["Workspace"]:
        # A file that is still being staged may be the baseline of a job that is just starting.
        paths = [path for path in (table.root / FOLDER).files() if "/." not in path]
        return [Workspace(table, name) for name in sorted({p.partition("/")[0] for p in paths})]

    @property
    def folder(self) -> Location:
        return self.table.root / FOLDER / self.name

    @property
    def scratch(self) -> Location:
        return self.folder / "scratch"

    def read_set(self) -> ReadSet | None:
        saved = _checked(_content(self.folder / _READ_SET))
        return ReadSet.from_json(saved) if saved else None

    def is_void(self, latest: Snapshot) -> bool:
        """Whether nobody can commit this work any more, perhaps because it has been committed."""
        read_set = self.read_set()
        return read_set is None or self._cannot_commit(read_set, latest)

    def _cannot_commit(self, read_set: ReadSet, latest: Snapshot) -> bool:
        if read_set.version > latest.version:  # it started since, or the table was made anew
            return not self.table.has_version(read_set.version)
        if self.name.startswith(_MERGE):
            names = [s.name for s in latest.segments if self.name.startswith(self.merging(s))]
            part = read_set.fragment_ids  # none, if it merges the whole index
            return not names or (
                bool(part) and one_covers(latest.indices[names[0]], part & latest.fragment_ids)
            )
        return read_set.why_void(latest) is not None

    def checkpoint(self, step: str, *inputs: Any) -> Checkpoint:
        return Checkpoint(self.table.root, self.folder / "steps" / f"{step}-{digest(*inputs)}.json")

    def track(self, files: Sequence[Location]) -> None:
        """Note files or index folders that are to be deleted if no version comes to use them."""
        if files:
            track = self.folder / "claims" / f"{uuid.uuid4().hex}.json"
            with_retries(_write_json, track, {"files": [file.path for file in files]})

    def remove(self, latest: Snapshot) -> None:
        """Only when no commit in flight can need its files. If this fails, a later job does it."""
        try:
            with_retries(self._remove, latest)
        except (OSError, ValueError) as error:
            reason = describe(error, self.table.storage_options)
            logging.getLogger("raylance").warning("Could not remove %s: %s", self.name, reason)

    def unused_files(self, latest: Snapshot) -> list[Location]:
        """The files and index folders that it claims, and that no version refers to."""
        return _unused(latest, self._claimed_files(), self.read_set())

    def _claimed_files(self) -> list[Location]:
        claims = self.folder / "claims"
        listed = in_parallel(_claimed, [claims / name for name in claims.files()])
        return [self.table.root / path for paths in listed for path in paths]

    def _remove(self, latest: Snapshot) -> None:
        files, read_set = self._claimed_files(), self.read_set()
        if files and read_set is None and (self.folder / _READ_SET).exists():
            if self._may_be_committing(latest):  # so a later job deletes what it claims
                self.scratch.delete_folder()
                return
            latest = self.table.latest()
        in_parallel(_delete, _unused(latest, files, read_set))
        self.folder.delete_folder()

    def _may_be_committing(self, latest: Snapshot) -> bool:
        """For a baseline that is damaged or by raylance 0.2, whose job may still be running."""
        saved = _unchecked(_content(self.folder / _READ_SET), dict)
        is_whole = saved and self.name.endswith(digest(saved))
        if is_whole and self._cannot_commit(ReadSet.from_json(saved), latest):
            return False
        files = latest.dataset.all_files().read_all()
        own = files.filter(pc.starts_with(files["path"], f"{self.folder.path}/"))
        last = pc.max(own["last_modified"]).as_py()
        return last is None or bool(datetime.now(UTC) - last < _LONGEST_COMMIT)


def _claimed(track: Location) -> list[str]:
    """Without a checksum, only names of the forms that are drawn at random count.

    Damage cannot turn one of those into the name of another file, or of a folder of the table.
    """
    content = _content(track)
    if saved := _checked(content):
        return list(saved["files"])
    return list(filter(_CLAIMABLE.fullmatch, _unchecked(content, list[str]) or ()))


def remove_void_workspaces(latest: Snapshot) -> None:
    for workspace in with_retries(Workspace.all_of, latest.table):
        if with_retries(workspace.is_void, latest):
            workspace.remove(latest)


def _unused(latest: Snapshot, files: list[Location], since: ReadSet | None) -> list[Location]:
    """The files and index folders that no version from `since` on refers to."""
    unused = {file.path: file for file in files}
    for segment in latest.segments:
        unused.pop(segment.folder.path, None)
    for fragment in latest.fragments.values():
        for file in fragment.files:
            unused.pop(f"data/{file.path}", None)
    if not unused:
        return []
    for batch in latest.dataset.tracked_files(min_version=since.version if since else None):
        for path in batch["path"].unique().to_pylist():
            unused.pop(path, None)
            unused.pop("/".join(path.split("/")[:2]), None)
    return list(unused.values())


def _delete(file: Location) -> None:
    if file.path.startswith("_indices/"):
        file.delete_folder()
        return
    file.delete()
    if file.path.startswith("data/"):  # its blob files, which `tracked_files` does not list
        replace(file, path=file.path.removesuffix(".lance")).delete_folder()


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
    if workspace.read_set():
        failure.save(True)
    return False
