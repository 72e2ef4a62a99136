"""Which vector indices of early Lance releases can be kept up as they are, and their upgrade."""

import json
from typing import Any

from pyroaring import BitMap

from raylance.errors import UnsupportedTableError
from raylance.indices.codec import reference_segment
from raylance.indices.ivf import legacy_files
from raylance.indices.ivf.codec import check_built_segment
from raylance.indices.ivf.encoder import can_encode
from raylance.indices.ivf.files import ENTRIES, STRUCTURE, open_files
from raylance.indices.ivf.options import GRAPH_OPTIONS, IndexOptions
from raylance.indices.ivf.training import Training
from raylance.indices.lance_builder import SegmentBuilder
from raylance.storage.location import Location
from raylance.table.segments import Segment
from raylance.table.snapshot import Snapshot
from raylance.table.vectors import VectorColumn


def vector_format_refusal(snapshot: Snapshot, name: str) -> str | None:
    """Why only an upgrade can extend or remap the index, in whole sentences."""
    model = reference_segment(snapshot, snapshot.indices[name])
    if model.version > 0:
        return None
    if files := open_files(model.folder):
        # Lance's own builder stores the codebook where the index's clients do not look for it.
        if not files.has_early_codebook or can_encode(snapshot, model):
            return None
        layout = f"the {files.index_type} layout of pylance 0.29 or older"
    elif model.folder.files():
        layout = "a layout of pylance 0.20 or older"
    else:  # untrained
        return None
    if not is_upgradable_vector(snapshot, name):
        return (
            f"Vector index {name} has {layout}, which this pylance cannot open, not even to "
            "replace it. Remove it with drop_index, and build it again with create_index."
        )
    return (
        f"Vector index {name} has {layout}, which this pylance can no longer write. "
        "upgrade_indices=True builds it anew, which locks out pylance before 0.32, and the "
        "LanceDB releases that are built on those."
    )


def is_upgradable_vector(snapshot: Snapshot, name: str) -> bool:
    """Not so the first HNSW files, beside which Lance builds no index, nor DiskANN's."""
    file = reference_segment(snapshot, snapshot.indices[name]).folder / STRUCTURE
    if header := legacy_files.read_header(file):
        return all(legacy_files.stage(header, stage) for stage in ("ivf", "pq"))
    return not legacy_files.has_columns(file)


def build_upgraded_vector(builder: SegmentBuilder, name: str) -> Segment:
    """One uncommitted segment for every fragment, of the index's type, metric and parameters."""
    snapshot, live = builder.snapshot, builder.snapshot.fragment_ids
    if not is_upgradable_vector(snapshot, name):
        raise UnsupportedTableError(vector_format_refusal(snapshot, name))
    old = reference_segment(snapshot, snapshot.indices[name])
    if (column := VectorColumn.of(snapshot, old.fields[0])) is None:
        builder.on_built(segment := builder.engine.run(_build_by_lance, snapshot, old))
        return segment
    options = IndexOptions.parse({"name": name, **stored_options(old)})
    filled = options.for_column(column, snapshot.live_rows(live))
    version = snapshot.dataset.data_storage_version
    builder.on_built(claimed := old.successor(snapshot.table.root, BitMap()))
    training = Training(column, filled, builder.memory_budget, version)
    build = builder.at_once if "HNSW" in str(filled.index_type) else builder.whole
    segment = build(training.run(builder.engine, claimed.folder), live)
    check_built_segment(builder.engine, snapshot, segment)
    return segment


def _build_by_lance(snapshot: Snapshot, model: Segment) -> Segment:
    """For a column that we cannot train on, like one with several vectors in a row."""
    built = snapshot.table.open(snapshot.version).create_index_uncommitted(
        snapshot.field_paths[model.fields[0]],
        name=model.name,
        replace=True,
        fragment_ids=list(snapshot.fragment_ids),
        **stored_options(model),
    )
    return Segment.from_lance(built, snapshot.table.root)


def stored_options(segment: Segment) -> dict[str, Any]:
    """The options for `create_index` that a segment of any layout was built with."""
    header = legacy_files.read_header(segment.folder / STRUCTURE)
    if header is None:
        return _described_options(segment.folder)
    ivf, pq = (legacy_files.stage(header, name) for name in ("ivf", "pq"))
    assert ivf is not None
    assert pq is not None
    return {
        "index_type": "IVF_PQ",
        "metric": legacy_files.METRICS[header.vector.metric],
        "num_partitions": len(ivf.lengths),
        "num_sub_vectors": pq.num_sub_vectors,
        "num_bits": pq.num_bits,
    }


def _described_options(folder: Location) -> dict[str, Any]:
    entries, structure = (
        (folder / name).open_lance().metadata().schema.metadata for name in (ENTRIES, STRUCTURE)
    )
    index = json.loads(structure[b"lance:index"])
    quantizer = json.loads(json.loads(entries[b"storage_metadata"])[0])
    partitions = json.loads(structure.get(b"lance:hnsw") or structure[b"lance:flat"])
    graph = json.loads(max(partitions, key=len) or "{}").get("params", {})
    compression = "PQ" if "nbits" in quantizer else "SQ" if "bounds" in quantizer else "FLAT"
    options = {
        # Release 0.16 left the quantizer out of the type's name.
        "index_type": f"IVF_HNSW_{compression}" if index["type"] == "HNSW" else index["type"],
        "metric": index["distance_type"],
        "num_partitions": len(partitions),
        "num_sub_vectors": quantizer.get("num_sub_vectors"),
        "num_bits": quantizer.get("nbits") or quantizer.get("num_bits"),
        **{name: graph.get(name) for name in GRAPH_OPTIONS},
    }
    return {name: value for name, value in options.items() if value}
