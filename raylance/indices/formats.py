"""Whether an index can be kept up in the format that it has. Nothing here writes."""

from dataclasses import dataclass

from raylance.indices.btree_files import has_legacy_pages
from raylance.indices.downgrade import is_downgraded
from raylance.indices.kinds import KINDS, is_known
from raylance.indices.moves import holds_row_ids
from raylance.indices.registry import codec_for
from raylance.indices.vector_formats import is_upgradable_vector, vector_format_refusal
from raylance.table.segments import Segment
from raylance.table.snapshot import Snapshot


@dataclass(frozen=True)
class FormatRefusal:
    """Why an index can be neither extended nor remapped as it is."""

    reason: str
    """Whole sentences that name the index and, if it can be upgraded, the clients locked out."""
    is_upgradable: bool


def format_refusal(snapshot: Snapshot, name: str) -> FormatRefusal | None:
    segments = snapshot.indices[name]
    if unknown := next((segment for segment in segments if not is_known(segment)), None):
        return FormatRefusal(_why_unknown(unknown), is_upgradable=False)
    if segments[0].kind == "vector":
        reason = vector_format_refusal(snapshot, name)
        return FormatRefusal(reason, is_upgradable_vector(snapshot, name)) if reason else None
    for segment in segments:
        if clients := _locked_out(snapshot, segment):
            return FormatRefusal(
                f"Index {name} has a format that Lance no longer writes. upgrade_indices=True "
                f"builds it again in the current one, which locks out {clients}.",
                is_upgradable=True,
            )
    return None


def is_unpartitioned(segment: Segment) -> bool:
    """Whether a full-text segment has the first layout. The next also has format version 0."""
    if segment.kind != "inverted" or segment.version:
        return False
    return "invert.lance" in ([file.name for file in segment.files] or segment.folder.files())


def _locked_out(snapshot: Snapshot, segment: Segment) -> str | None:
    """The clients that could not use the index as Lance would build it, if we cannot do better."""
    if is_unpartitioned(segment):
        return "pylance 0.36 and older, and LanceDB 0.25.0 and older"
    if segment.kind == "btree" and has_legacy_pages(segment):
        return "pylance 0.20 and older, and the LanceDB releases of that time"
    if segment.kind == "inverted" or is_downgraded(snapshot, segment):
        return None
    if holds_row_ids(snapshot, segment):
        clients = "pylance 14 and older, and the LanceDB releases of that time"
    elif segment.kind == "labellist" and segment.version == 0:
        clients = "clients without format version 1 of LABEL_LIST, such as pylance 0.38"
    else:
        return None
    return None if codec_for(segment) else clients


def _why_unknown(segment: Segment) -> str:
    if segment.kind in KINDS:
        what = f"has format version {segment.version}, which is newer than this pylance knows"
    else:
        what = f"is of a kind that raylance does not know ({segment.type_url or 'unnamed'})"
    return f"Index {segment.name} {what}. Keep it up with the client that built it, or drop it."
