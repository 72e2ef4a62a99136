"""Which vector indices of early Lance releases can be kept up as they are, and their upgrade."""

import json
from typing import Any

from raylance.errors import UnsupportedTableError
from raylance.indices import vector_legacy
from raylance.indices.assembly import largest
from raylance.indices.builders import Builder
from raylance.indices.options import GRAPH_OPTIONS
from raylance.indices.vector_encoder import can_encode
from raylance.indices.vector_files import ENTRIES, STRUCTURE, open_files, schema_metadata
from raylance.table.location import Location
from raylance.table.segments import Segment
from raylance.table.snapshot import Snapshot


def vector_format_refusal(snapshot: Snapshot, name: str) -> str | None:
    """Why only an upgrade can extend or remap the index, in whole sentences."""
    model = largest(snapshot, snapshot.indices[name])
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
    return (
        f"Vector index {name} has {layout}, which this pylance can no longer write. "
        "upgrade_indices=True builds it anew, which locks out pylance before 0.32, and the "
        "LanceDB releases that are built on those."
    )


def build_upgraded_vector(builder: Builder, name: str) -> Segment:
    """One uncommitted segment for every fragment, of the index's type, metric and parameters."""
    model = largest(builder.snapshot, builder.snapshot.indices[name])
    segment = builder.engine.run(_build, builder.snapshot, model)
    builder.on_built(segment)
    return segment


def _build(snapshot: Snapshot, model: Segment) -> Segment:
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
    header = vector_legacy.read_header(segment.folder / STRUCTURE)
    if header is None:
        return _described_options(segment.folder)
    ivf, pq = (vector_legacy.stage(header, name) for name in ("ivf", "pq"))
    if ivf is None or pq is None:
        raise UnsupportedTableError(
            f"Vector index {segment.name} is of a type that Lance no longer has. Choose another "
            "with create_index(..., replace=True)."
        )
    return {
        "index_type": "IVF_PQ",
        "metric": vector_legacy.METRICS[header.vector.metric],
        "num_partitions": len(ivf.lengths),
        "num_sub_vectors": pq.num_sub_vectors,
        "num_bits": pq.num_bits,
    }


def _described_options(folder: Location) -> dict[str, Any]:
    """Early releases named these keys and types differently, and nested JSON or did not."""
    metadata = schema_metadata(folder / ENTRIES) | schema_metadata(folder / STRUCTURE)

    def described(*keys: bytes) -> list[dict[str, Any]]:
        value = json.loads(next((metadata[key] for key in keys if key in metadata), b"[]"))
        items = value if isinstance(value, list) else [value]
        return [json.loads(item or "{}") if isinstance(item, str) else item for item in items]

    index = described(b"lance:index")[0]
    quantizer = described(b"storage_metadata", b"lance:pq", b"lance:sq")[0]
    partitions = described(b"lance:hnsw", b"lance:ivf:partition", b"lance:flat")
    graph: dict[str, int] = next((each["params"] for each in partitions if "params" in each), {})
    compression = "PQ" if "nbits" in quantizer else "SQ" if "bounds" in quantizer else "FLAT"
    options = {
        "index_type": f"IVF_HNSW_{compression}" if index["type"] == "HNSW" else index["type"],
        "metric": index["distance_type"],
        "num_partitions": len(partitions),
        "num_sub_vectors": quantizer.get("num_sub_vectors"),
        "num_bits": quantizer.get("nbits") or quantizer.get("num_bits"),
        **{name: graph.get(name) for name in GRAPH_OPTIONS},
    }
    return {name: value for name, value in options.items() if value}
