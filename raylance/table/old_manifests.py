"""What the manifests of early Lance releases leave out, worked out as Lance does at a commit."""

from dataclasses import replace
from typing import Any

import lance
import pyarrow as pa

from raylance.table import internals
from raylance.table.location import Location

_TRUSTED_SINCE = (0, 8, 15)
"""Earlier releases could record wrong coverage, and those without a version wrong row counts."""


def needs_migration(manifest: Any) -> bool:
    """Whether the next commit, whatever it is, works out row counts or index coverage anew."""
    if not manifest.HasField("writer_version"):
        return True
    writer = manifest.writer_version
    release = [int(part) for part in writer.version.partition("-")[0].split(".") if part.isdigit()]
    return writer.library == "lance" and tuple(release) < _TRUSTED_SINCE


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
