"""Finds the files that shallow clones read in another table's folder. Lance's cleanup does not."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cached_property
from threading import Lock
from typing import TypeAlias
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from raylance.errors import RaylanceError
from raylance.runtime.retry import with_retries
from raylance.storage.location import in_parallel
from raylance.table.file_paths import owners_of, paths_of
from raylance.table.snapshot import Snapshot, Table

ClonedFiles: TypeAlias = Callable[[], Collection[str]]
"""Returns the paths that a table's clones read. It is called only once a version has expired."""


class Clones:
    """The shallow clones among some tables, all of which are opened at the first question."""

    def __init__(self, tables: Iterable[Table]) -> None:
        self._tables, self._lock = list(tables), Lock()

    def files_of(self, source: Table) -> frozenset[str]:
        """Return the paths that the clones of `source` read, and perhaps some of other tables."""
        with self._lock:
            return frozenset(self._by_source.get(_folder_name(source.uri), ()))

    @cached_property
    def _by_source(self) -> dict[str, set[str]]:
        found = defaultdict(set)
        for sources, paths in in_parallel(_sources_and_files, self._tables):
            for source in sources:
                found[source] |= paths
        return found


def versions_with(snapshot: Snapshot, paths: Collection[str]) -> set[int]:
    """Choose a few versions that together keep every one of these files that the table has."""
    chosen: set[int] = set()
    if not paths:
        return chosen
    tracked = snapshot.dataset.tracked_files().read_all()
    left = pa.table({"version": tracked["version"], "path": owners_of(tracked["path"])})
    left = left.filter(pc.field("path").isin(list(paths)))
    while len(left):
        counts = left.group_by("version").aggregate([("path", "count_distinct")])
        counts = counts.sort_by([("path_count_distinct", "descending"), ("version", "descending")])
        chosen.add(best := counts["version"][0].as_py())
        kept = left.filter(pc.field("version") == best)["path"].combine_chunks()
        left = left.filter(~pc.field("path").isin(kept))
    return chosen


def _sources_and_files(table: Table) -> tuple[set[str], set[str]]:
    """The tables that this is a clone of, and the files of all its versions."""
    with suppress(OSError, ValueError, RaylanceError):  # its own turn reports the error
        latest = with_retries(table.latest)
        bases = latest.dataset.base_paths().values()
        if sources := {_folder_name(base.path) for base in bases if base.is_dataset_root}:
            return sources, with_retries(_files_of_all_versions, table)
    return set(), set()


def _files_of_all_versions(table: Table) -> set[str]:
    paths: set[str] = set()
    latest = table.latest()
    for version in (ref["version"] for ref in latest.dataset.version_refs()):
        try:
            paths.update(paths_of(latest if version == latest.version else table.at(version)))
        except (OSError, ValueError, RaylanceError):
            if table.has_version(version):  # or else its own cleanup has just removed it
                raise
    return paths


def _folder_name(uri: str) -> str:
    """One table has many addresses. They end alike, and its files' names are unique."""
    return unquote(uri.partition("?")[0]).rstrip("/").rpartition("/")[2]
