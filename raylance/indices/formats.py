"""Decides whether an index can be kept up in its format, and builds it in today's if asked."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from pyroaring import AbstractBitMap

from raylance.errors import UnsupportedTableError
from raylance.indices.btree.files import has_legacy_pages
from raylance.indices.codec import codec_for
from raylance.indices.downgrade import is_downgraded
from raylance.indices.ivf.formats import (
    build_upgraded_vector,
    is_upgradable_vector,
    vector_format_refusal,
)
from raylance.indices.kinds import UNKNOWN_KIND, is_known, kind_of
from raylance.indices.lance_builder import SegmentBuilder
from raylance.indices.remap import holds_row_ids
from raylance.table.segments import Segment, coverage_of
from raylance.table.snapshot import Snapshot

# What releases did before they recorded a tokenizer. Today's defaults differ.
_FIRST_TOKENIZER = {"stem": True, "remove_stop_words": False, "ascii_folding": False}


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
    if kind_of(segments[0]).is_vector:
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
    if not kind_of(segment).is_full_text or segment.version:
        return False
    return "invert.lance" in ([file.name for file in segment.files] or segment.folder.files())


def _locked_out(snapshot: Snapshot, segment: Segment) -> str | None:
    """The clients that could not use the index as Lance would build it, if we cannot do better."""
    kind = kind_of(segment)
    if is_unpartitioned(segment):
        return "pylance 0.36 and older, and LanceDB 0.25.0 and older"
    if kind.has_sorted_pages and has_legacy_pages(segment):
        return "pylance 0.20 and older, and the LanceDB releases of that time"
    if kind.is_full_text or is_downgraded(snapshot, segment):
        return None
    if holds_row_ids(snapshot, segment):
        clients = "pylance 14 and older, and the LanceDB releases of that time"
    elif kind.query == "labels" and segment.version == 0:
        clients = "clients without format version 1 of LABEL_LIST, such as pylance 0.38"
    else:
        return None
    return None if codec_for(segment) else clients


def _why_unknown(segment: Segment) -> str:
    if kind_of(segment) is not UNKNOWN_KIND:
        what = f"has format version {segment.version}, which is newer than this pylance knows"
    else:
        what = f"is of a kind that raylance does not know ({segment.type_url or 'unnamed'})"
    return f"Index {segment.name} {what}. Keep it up with the client that built it, or drop it."


def refused_indices(snapshot: Snapshot, upgraded: Collection[str] = ()) -> dict[str, str]:
    """Each one's reason, by name. A dry run leaves out those that will be `upgraded` first."""
    found = ((name, format_refusal(snapshot, name)) for name in snapshot.indices)
    return {name: refusal.reason for name, refusal in found if refusal and name not in upgraded}


def upgradable_indices(snapshot: Snapshot, names: Collection[str] | None = None) -> frozenset[str]:
    found = (
        (name, format_refusal(snapshot, name))
        for name in (snapshot.indices if names is None else names)
    )
    return frozenset(name for name, refusal in found if refusal and refusal.is_upgradable)


def refuse_rewrite(
    snapshot: Snapshot, fragments: AbstractBitMap, upgraded: Collection[str] = ()
) -> None:
    """Raise if a rewrite of these fragments would have to remap a refused index."""
    refused = refused_indices(snapshot, upgraded)
    held = (name for name in refused if coverage_of(snapshot.indices[name]) & fragments)
    if reasons := [refused[name] for name in held]:
        raise UnsupportedTableError(" ".join(reasons))


def build_upgraded(builder: SegmentBuilder, name: str) -> Segment:
    """One uncommitted segment for every fragment of the builder's snapshot."""
    snapshot = builder.snapshot
    reference = snapshot.indices[name][0]
    if kind_of(reference).is_vector:
        return build_upgraded_vector(builder, name)
    if is_unpartitioned(reference):
        segment = builder.engine.run(_build_full_text, snapshot, reference)
        builder.on_built(segment)
        return segment
    return builder.at_once(reference, snapshot.fragment_ids)


def _build_full_text(snapshot: Snapshot, reference: Segment) -> Segment:
    """Lance's own upgrade drops the positions, and cannot open the earliest of these indices."""
    tokens, postings = (
        (reference.folder / name).open_lance().metadata().schema
        for name in ("tokens.lance", "invert.lance")
    )
    recorded = (tokens.metadata or {}).get(b"tokenizer")
    options: dict[str, Any] = _FIRST_TOKENIZER | (json.loads(recorded) if recorded else {})
    options |= {"with_position": "_position" in postings.names, "format_version": 1}
    dataset, column = (
        snapshot.table.open(snapshot.version),
        snapshot.field_paths[reference.fields[0]],
    )
    fragments = list(snapshot.fragment_ids)
    built = dataset.create_index_uncommitted(
        column, "INVERTED", reference.name, replace=True, fragment_ids=fragments, **options
    )
    return Segment.from_lance(dataset.merge_existing_index_segments([built]), snapshot.table.root)
