"""The paths by which a version knows its files."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from raylance.format import internals
from raylance.table.snapshot import Snapshot


def paths_of(snapshot: Snapshot) -> Iterator[str]:
    """Yield a version's index folders, data files and deletion files, each below its own base."""
    yield from (segment.folder.path for segment in snapshot.segments)
    for id_, fragment in snapshot.fragments.items():
        yield from (f"data/{name}" for name in internals.data_file_names(fragment))
        if fragment.deletion_file:
            yield fragment.deletion_file.path(id_)


def owners_of(paths: pa.ChunkedArray) -> pa.ChunkedArray:
    """The path by which a version knows each file: an index's folder, or a blob's data file."""
    owners = pc.replace_substring_regex(paths, r"^(_indices/[^/]+)/.*", r"\1")
    return pc.replace_substring_regex(owners, r"^(data/[^/]+)/[^/]+\.blob$", r"\1.lance")
