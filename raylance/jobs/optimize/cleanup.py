"""Frees the storage of old versions and of abandoned jobs, or says how much there is to free."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import pairwise
from math import inf
from threading import Lock
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from cachetools import LRUCache, cached

from raylance.commit.conflicts import ReadSet
from raylance.format import internals, manifests
from raylance.jobs.checkpoints import FOLDER, Workspace
from raylance.jobs.optimize.clones import ClonedFiles, versions_with
from raylance.runtime.retry import with_retries
from raylance.table.blobs import managed_files
from raylance.table.file_paths import owners_of, paths_of
from raylance.table.file_sizes import blob_data_files
from raylance.table.resolve import refuse_unknown_features
from raylance.table.snapshot import Snapshot
from raylance.units import format_bytes

_MOST_FILES_LISTED = 4000
_OWN_FILES = (
    r"^(data/[^/]+\.lance$|_blobs/|_deletions/|_indices/|_transactions/|_versions/.*\.manifest$)"
)
_TEMPORARY_FILES = r"^(data|_versions)/\.tmp"
_NO_VERSION = 1 << 62  # Lance refuses to clean up an empty list of versions
# Lance's cleanup takes a file that no version names for an orphan once it is this old.
ORPHAN_AGE = timedelta(days=7)
_CLOCK_MARGIN = timedelta(days=1)
_LONGEST_SILENCE = timedelta(hours=1)  # a job that writes nothing for longer is taken for stopped


@dataclass(frozen=True)
class CleanupResult:
    bytes_freed: int = 0
    versions_removed: int = 0
    bytes_freeable: int = 0
    """In a dry run, what the retention would free. With no retention, an estimate for any."""
    notes: tuple[str, ...] = ()
    is_complete: bool = True
    """False if the store refused to delete a file."""
    files: pa.Table | None = field(default=None, compare=False, repr=False)
    """A listing that it made and did not outdate. Without a retention, it may be cut short."""


def clean_up(
    snapshot: Snapshot, retention: timedelta | None, dry_run: bool, cloned: ClonedFiles = frozenset
) -> CleanupResult:
    """Remove the versions that were superseded `retention` ago, orphans and abandoned work.

    Lance goes by a version's own age, which would take a quiet table's last version from under its
    readers at the very moment that a job supersedes it. Nothing is written, so this works on a full
    disk.
    """
    if retention is None:
        return with_retries(_estimate, snapshot)
    refuse_unknown_features(snapshot)
    return with_retries(_clean, snapshot, retention, dry_run, cloned)


def _estimate(snapshot: Snapshot) -> CleanupResult:
    """Estimate, from one bounded listing, the bytes of the files that this version does not use."""
    if snapshot.version == 1:
        return CleanupResult()
    files = list_files(snapshot, _MOST_FILES_LISTED)
    paths = files["path"]
    owners, used = owners_of(paths), list(_files_in_use(snapshot))
    if pc.any(pc.starts_with(paths, "_blobs/")).as_py():
        used += set().union(*snapshot.table.root.ask_each(managed_files, blob_data_files(snapshot)))
    is_used = pc.is_in(owners, pa.array(used, pa.string()))
    is_unused = pc.and_not(pc.match_substring_regex(owners, _OWN_FILES), is_used)
    unused = int(pc.sum(files["size_bytes"].filter(is_unused), min_count=0).as_py())
    if not unused:
        return CleanupResult(files=files)
    note = f"A retention could free about {format_bytes(unused)} of old versions"
    if (listed := len(files)) >= _MOST_FILES_LISTED:
        note += f" among the first {listed:,} files; a dry run with one counts them all"
    elif pc.any(pc.starts_with(paths, "_refs/")).as_py():
        note += ", less what tags and branches keep"
    return CleanupResult(bytes_freeable=unused, notes=(f"{note}.",), files=files)


def _files_in_use(snapshot: Snapshot) -> Iterator[str]:
    yield from manifests.paths(snapshot.version)
    yield f"_transactions/{snapshot.manifest.transaction_file}"
    yield from paths_of(snapshot)


def _clean(
    snapshot: Snapshot, retention: timedelta, dry_run: bool, cloned: ClonedFiles
) -> CleanupResult:
    jobs, abandoned = _classify_jobs(snapshot, retention)
    of_jobs = _remove_workspaces(snapshot, abandoned, dry_run) if abandoned else 0
    versions, notes = _not_needed_by_jobs(_expired_versions(snapshot, retention), jobs)
    if versions and (kept := versions_with(snapshot, cloned()).intersection(versions)):
        versions = sorted(set(versions) - kept)
        notes.append(f"{len(kept):,} version(s) from {min(kept)} on stay for a shallow clone.")
    of_versions = removed = refused = 0
    files = None if versions or _has_long_job(jobs) else list_files(snapshot)
    if versions or (files and _may_have_orphans(snapshot, files)):
        files = None
        stats = _clean_versions(snapshot, versions or [_NO_VERSION], dry_run)
        of_versions, removed = stats.bytes_removed, stats.old_versions
        if refused := stats.failed_deletes:
            notes.append(f"The store refused to delete {refused:,} file(s).")
    if dry_run:
        return CleanupResult(bytes_freeable=of_jobs + of_versions, notes=tuple(notes))
    return CleanupResult(of_jobs + of_versions, removed, 0, tuple(notes), not refused, files)


def _may_have_orphans(snapshot: Snapshot, files: pa.Table) -> bool:
    """Whether this version leaves a week-old file unused. Only Lance can tell if all others do."""
    cutoff = datetime.now(UTC) - ORPHAN_AGE
    owners = owners_of(files["path"].filter(pc.less(files["last_modified"], cutoff)))
    removable = owners.filter(pc.match_substring_regex(owners, f"{_OWN_FILES}|{_TEMPORARY_FILES}"))
    return bool(len(removable) and set(removable.to_pylist()) - set(_files_in_use(snapshot)))


def _clean_versions(snapshot: Snapshot, versions: list[int], dry_run: bool) -> Any:
    dataset = snapshot.dataset
    policy: dict[str, Any] = {"versions": versions, "error_if_tagged_old_versions": False}
    if dry_run:
        return dataset.explain_cleanup_old_versions(**policy).stats
    return dataset.cleanup_old_versions(**policy)


def _expired_versions(snapshot: Snapshot, retention: timedelta) -> list[int]:
    """Find the expired versions by bisection. Lance's cleanup reads every manifest, due or not."""
    cutoff = (datetime.now(UTC) - retention).timestamp()
    versions = [version for version in snapshot.list_versions() if version <= snapshot.version]
    committed = partial(_commit_time, snapshot)
    past = bisect_right(versions, cutoff, key=committed) if retention else len(versions)
    expired = versions[: max(past - 1, 0)]
    return sorted(set(expired) - _named_versions(snapshot)) if expired else []


@cached(LRUCache(1024), lambda at, version: (at.table.call, at.table.uri, version), Lock())
def _commit_time(snapshot: Snapshot, version: int) -> float:
    try:
        dataset = snapshot.dataset
        dataset = dataset if version == dataset.version else dataset.checkout_version(version)
        return float(dataset.get_version()["timestamp"].timestamp())
    except (OSError, ValueError):
        if snapshot.table.has_version(version):
            raise
        return inf  # another cleanup is at work, so this one may do less


def next_cleanup(
    snapshot: Snapshot, retention: timedelta, files: pa.Table, began: datetime
) -> float:
    """Return the earliest time at which a cleanup can free more than one that ran since `began`.

    `files` were listed after that one. It holds while no version, tag or branch comes or goes.
    """
    times, paths = files["last_modified"], files["path"].to_pylist()
    young = times.filter(pc.greater(times, began - ORPHAN_AGE))
    # A file that is still being uploaded is not listed, and yet may get an earlier time.
    oldest = min(pc.min(young).as_py() or began, began - _CLOCK_MARGIN)
    due = [(oldest + ORPHAN_AGE).timestamp()]
    versions = sorted(filter(None, map(manifests.version_of, paths)))
    named = _named_versions(snapshot) if any(p.startswith("_refs/") for p in paths) else set()
    successors = (later for version, later in pairwise(versions) if version not in named)
    if (first := next(successors, None)) is not None:
        due.append(_commit_time(snapshot, first) + retention.total_seconds())
    return min(due) if snapshot.version in versions and inf not in due else 0


def _named_versions(snapshot: Snapshot) -> set[int]:
    """List the versions that are tagged, or that a branch starts from. Lance keeps them too."""
    dataset, here = snapshot.dataset, internals.branch(snapshot.dataset)
    tags, branches = dataset.tags.list().values(), dataset.branches.list().values()
    return {tag["version"] for tag in tags if tag["branch"] == here} | {
        branch["parent_version"] for branch in branches if branch["parent_branch"] == here
    }


@dataclass(frozen=True)
class _Unfinished:
    """A job that is running, or that the same call would take up again."""

    version: int
    age: timedelta


def _classify_jobs(
    snapshot: Snapshot, retention: timedelta
) -> tuple[list[_Unfinished], list[Workspace]]:
    """List the unfinished jobs, and the abandoned ones: those that are void, or long silent."""
    workspaces = Workspace.all_of(snapshot.table)
    if not workspaces:
        return [], []
    files, now = list_files(snapshot), datetime.now(UTC)
    jobs, abandoned = [], []
    for workspace in workspaces:
        own = files.filter(pc.starts_with(files["path"], f"{workspace.folder.path}/"))
        first, last = (t or now for t in pc.min_max(own["last_modified"]).as_py().values())
        read_set = workspace.read_set()
        if not read_set or workspace.is_void(snapshot) or now - last > max(retention, ORPHAN_AGE):
            abandoned.append(workspace)
        elif now - last < _LONGEST_SILENCE or _is_resumable(snapshot, workspace, read_set):
            jobs.append(_Unfinished(read_set.version, now - first))
    return jobs, abandoned


def _is_resumable(snapshot: Snapshot, workspace: Workspace, read_set: ReadSet) -> bool:
    """Whether a stopped job has finished a step that a later call could take up.

    If not, it holds back no version. Its files stay for now, in case it is only slow.
    """
    return (
        bool((workspace.folder / "steps").files())
        and snapshot.table.has_version(read_set.version)
        and not read_set.why_wasteful(snapshot)
    )


def _not_needed_by_jobs(
    versions: list[int], jobs: list[_Unfinished]
) -> tuple[list[int], list[str]]:
    """Leave out the version that each job reads, and the later ones, which show what changed."""
    if not versions or not jobs:
        return versions, []
    if _has_long_job(jobs):
        return [], ["No version is removed: Lance would take a long job's files for orphans."]
    pinned = min(job.version for job in jobs)
    note = f"Versions from {pinned} on stay for an unfinished job in {FOLDER}/."
    return [v for v in versions if v < pinned], [note] if versions[-1] >= pinned else []


def _has_long_job(jobs: list[_Unfinished]) -> bool:
    return any(job.age > ORPHAN_AGE - _CLOCK_MARGIN for job in jobs)


def _remove_workspaces(snapshot: Snapshot, abandoned: list[Workspace], dry_run: bool) -> int:
    """Remove the workspaces and their tracked files that no version uses. Return the bytes."""
    before = list_files(snapshot)
    if dry_run:
        folders = tuple(f"{workspace.folder.path}/" for workspace in abandoned)
        unused = {file.path for one in abandoned for file in one.unused_files(snapshot)}
        owners = owners_of(before["path"]).to_pylist()
        is_gone = [owner.startswith(folders) or owner in unused for owner in owners]
    else:
        for workspace in abandoned:
            workspace.remove(snapshot)
        is_gone = pc.invert(pc.is_in(before["path"], list_files(snapshot)["path"].combine_chunks()))
    return int(pc.sum(before["size_bytes"].filter(is_gone), min_count=0).as_py())


def list_files(snapshot: Snapshot, enough: int | None = None) -> pa.Table:
    """List the files in the table's folder: all, or until there are `enough`."""
    reader, batches, listed = snapshot.dataset.all_files(), [], 0
    for batch in reader:
        batches.append(batch)
        listed += len(batch)
        if enough and listed >= enough:
            break
    return pa.Table.from_batches(batches, reader.schema)
