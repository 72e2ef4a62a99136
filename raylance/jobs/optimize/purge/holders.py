"""Finds what may still hold removed values after a purge, and for how long."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pyarrow.compute as pc

from raylance.format import internals
from raylance.jobs.checkpoints import FOLDER
from raylance.jobs.optimize.cleanup import ORPHAN_AGE
from raylance.jobs.optimize.purge.planner import is_purged
from raylance.report import Holder
from raylance.storage.location import Location, in_parallel
from raylance.table.blobs import managed_files
from raylance.table.file_paths import owners_of
from raylance.table.properties import read_purge_property
from raylance.table.snapshot import Snapshot

_MAY_HOLD_VALUES = rf"^(data|_blobs|_indices|_transactions|{FOLDER})/"


def find_holders(latest: Snapshot, retention: timedelta | None, deletes: bool) -> Iterator[Holder]:
    """Every version before the last purge counts, since none is read to tell.

    With `deletes`, the transaction files of failed commits go first. They may quote a filter.
    """
    saved, dataset = read_purge_property(latest), latest.dataset
    is_clean = is_purged(saved, latest)
    if not is_clean:
        yield Holder("latest version", str(latest.version))
    if not (since := saved.since if is_clean else latest.version + 1):
        return
    here = internals.branch(dataset)
    tags = {n: tag["version"] for n, tag in dataset.tags.list().items() if tag["branch"] == here}
    branches = dataset.branches.list().items()
    starts = {n: b["parent_version"] for n, b in branches if b["parent_branch"] == here}
    versions = latest.list_versions()
    purged_at = datetime.now(UTC)
    if is_clean:
        first_clean = dataset.checkout_version(min(v for v in versions if v >= since))
        purged_at = first_clean.get_version()["timestamp"].astimezone(UTC)
    named = {*tags.values(), *starts.values(), latest.version}
    if old := [version for version in versions if version < since and version not in named]:
        until = None if retention is None else _text(purged_at + retention)
        yield Holder("versions", f"{old[0]} to {old[-1]}" if old[1:] else str(old[0]), until)
    yield from (Holder("tag", name) for name, version in tags.items() if version < since)
    yield from (Holder("branch", name) for name, version in starts.items() if version < since)
    yield from other_folders(latest)
    orphans = _orphans(latest, before=purged_at)
    if deletes and (lost := _of_lost_commits(orphans["path"].to_pylist(), versions)):
        in_parallel(Location.delete, [latest.table.root / path for path in lost])
        orphans = orphans.filter(pc.invert(pc.is_in(orphans["path"], pa.array(lost))))
    if len(orphans):
        newest = pc.max(orphans["last_modified"]).as_py()
        until = None if retention is None else _text(newest + max(retention, ORPHAN_AGE))
        name = orphans["path"][0].as_py() + (f" and {len(orphans) - 1:,} more" * (len(orphans) > 1))
        yield Holder("files", name, until)


def _orphans(latest: Snapshot, before: datetime) -> pa.Table:
    """List the older files that no version names. A writer may yet commit one, so they stay."""
    files = latest.dataset.all_files().read_all()
    owners = owners_of(files["path"])
    named = latest.dataset.tracked_files().read_all()
    used = owners_of(named["path"].unique()).to_pylist()
    if pc.any(pc.starts_with(owners, "_blobs/")).as_py():
        root, data = latest.table.root, {path for path in used if path.startswith("data/")}
        present = [root / path for path in data.intersection(files["path"].to_pylist())]
        used += set().union(*root.ask_each(managed_files, present))
    has_values = pc.match_substring_regex(owners, _MAY_HOLD_VALUES)
    is_orphan = pc.and_not(has_values, pc.is_in(owners, pa.array(used, pa.string())))
    return files.filter(pc.and_(is_orphan, pc.less(files["last_modified"], before)))


def _of_lost_commits(orphans: list[str], versions: list[int]) -> list[str]:
    """Pick the transaction files whose writers read a version that is gone, and so have failed."""
    found = ((path, re.fullmatch(r"_transactions/(\d+)-.*\.txn", path)) for path in orphans)
    return [path for path, match in found if match and int(match[1]) not in versions]


def other_folders(snapshot: Snapshot) -> Iterator[Holder]:
    """The parents of a shallow clone or a branch, and other bases with data. None is cleaned."""
    in_use = {file.base_id for fragment in snapshot.fragments.values() for file in fragment.files}
    for id_, base in snapshot.dataset.base_paths().items():
        if base.is_dataset_root or id_ in in_use:
            yield Holder("base", base.path)


def _text(time: datetime) -> str:
    return time.isoformat(timespec="seconds")
