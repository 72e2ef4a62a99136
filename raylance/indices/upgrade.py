"""Builds an index anew in the format that this pylance writes, with the parameters that it has."""

import json
from typing import Any

from raylance.indices.builders import Builder
from raylance.indices.formats import is_unpartitioned
from raylance.indices.vector_formats import build_upgraded_vector
from raylance.table.segments import Segment
from raylance.table.snapshot import Snapshot

# What releases did before they recorded a tokenizer. Today's defaults differ.
_FIRST_TOKENIZER = {"stem": True, "remove_stop_words": False, "ascii_folding": False}


def build_upgraded(builder: Builder, name: str) -> Segment:
    """One uncommitted segment for every fragment of the builder's snapshot."""
    snapshot = builder.snapshot
    model = snapshot.indices[name][0]
    if model.kind == "vector":
        return build_upgraded_vector(builder, name)
    if is_unpartitioned(model):
        segment = builder.engine.run(_build_full_text, snapshot, model)
        builder.on_built(segment)
        return segment
    return builder.at_once(model, snapshot.fragment_ids)


def _build_full_text(snapshot: Snapshot, model: Segment) -> Segment:
    """Lance's own upgrade drops the positions, and cannot open the earliest of these indices."""
    tokens, postings = (
        (model.folder / name).open_lance().metadata().schema
        for name in ("tokens.lance", "invert.lance")
    )
    recorded = (tokens.metadata or {}).get(b"tokenizer")
    options: dict[str, Any] = _FIRST_TOKENIZER | (json.loads(recorded) if recorded else {})
    options |= {"with_position": "_position" in postings.names, "format_version": 1}
    dataset, column = snapshot.table.open(snapshot.version), snapshot.field_paths[model.fields[0]]
    fragments = list(snapshot.fragment_ids)
    built = dataset.create_index_uncommitted(
        column, "INVERTED", model.name, replace=True, fragment_ids=fragments, **options
    )
    return Segment.from_lance(dataset.merge_existing_index_segments([built]), snapshot.table.root)
