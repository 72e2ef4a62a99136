"""What the manifests of early Lance releases leave out, worked out as Lance does at a commit."""

from dataclasses import replace
from typing import Any

import lance
import pyarrow as pa

from raylance.format import internals
from raylance.storage.location import Location

_TRUSTED_SINCE = (0, 8, 15)
"""Earlier releases could record wrong coverage, and those without a version wrong row counts."""


def needs_migration(manifest: Any) -> bool:
    """Whether the next commit, whatever it is, works out row counts or index coverage anew."""
    release = _release(manifest)
    return release is not None and release < _TRUSTED_SINCE


def drops_renamed_vector_indices(manifest: Any) -> bool:
    """Whether its writer would lose its vector indices of version 1 to anybody's next commit.

    Every commit renames their type. Releases 0.30 and 0.31 ignore a type that they do not know and
    drop it when they write, unless its version is 0. Later ones tell the layout from the files.
    """
    release = _release(manifest)
    return release is not None and release[:2] in ((0, 30), (0, 31))


def _release(manifest: Any) -> tuple[int, ...] | None:
    """That of the writer: empty if it is too old to say, and None if it is not Lance."""
    writer = manifest.writer_version
    parts = writer.version.partition("-")[0].split(".")
    is_lance = writer.library == "lance" or not manifest.HasField("writer_version")
    return tuple(int(part) for part in parts if part.isdigit()) if is_lance else None


def counted(fragment: lance.LanceFragment, is_trusted: bool) -> lance.FragmentMetadata:
    """The fragment's metadata, with its counts taken from its files where they must be."""
    metadata = fragment.metadata
    file = metadata.deletion_file
    if is_trusted and metadata.physical_rows and (not file or file.num_deleted_rows):
        return metadata
    if file:
        file = internals.DeletionFile(
            file.read_version, file.id, file.file_type, fragment.num_deletions, file.base_id
        )
    return replace(metadata, physical_rows=fragment.physical_rows, deletion_file=file)


def infer_type_url(folder: Location, column: pa.DataType) -> str:
    """The type of a segment that has no details, which releases before 0.19.3 did not record."""
    files = folder.files()
    if "index.idx" in files:
        kind = "Vector"
    elif "invert.lance" in files:
        kind = "Inverted"
    elif "bitmap_page_lookup.lance" in files:
        is_list = pa.types.is_list(column) or pa.types.is_large_list(column)
        kind = "LabelList" if is_list else "Bitmap"
    elif "page_lookup.lance" in files:
        kind = "BTree"
    else:
        return ""
    return f"/lance.table.{kind}IndexDetails"
