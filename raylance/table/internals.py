"""Every use of a private or undocumented pylance name."""

import json
import uuid
from typing import Any

import lance
from lance import lance as native
from lance.optimize import IndexSegmentResult, OptimizeIndexMerge, OptimizeIndexTask

from raylance.errors import InvariantError
from raylance.table import protos

DeletionFile = native.DeletionFile
RowIdMeta: Any = native.RowIdMeta
RowIdSequence = native.RowIdSequence
RowVersionMeta = native.RowDatasetVersionMeta  # type: ignore[attr-defined]


def manifest(dataset: lance.LanceDataset) -> Any:
    return protos.message("Manifest", dataset._ds.serialized_manifest())


def has_managed_versions(dataset: lance.LanceDataset) -> bool:
    return bool(dataset._namespace_client_managed_versioning)


def storage_options(dataset: lance.LanceDataset) -> dict[str, str]:
    return dict(dataset.latest_storage_options() or dataset._storage_options or {})


def field_path(names: list[str]) -> str:
    """Join names into a field path, quoting them where Lance needs it."""
    return str(native._format_field_path(names))


def build_segment(
    dataset: lance.LanceDataset, model: bytes, fragments: list[int], absorb: list[bytes]
) -> bytes:
    """Have Lance index `fragments` as the segment `model` was, and merge the segments `absorb` in.

    Segments are serialized IndexMetadata. Only Lance's upkeep task takes every parameter and
    quantizer from an existing segment, and only its JSON form lets us choose which.
    """
    task = {
        **_step(dataset),
        "fragments": fragments,
        "reference": model.hex(),
        "old_segments": [segment.hex() for segment in absorb],
        "num_indices_to_merge": len(absorb),
        "enable_partition_rebalancing": False,
        "retrain": False,
    }
    return _segment_of(OptimizeIndexTask.from_json(json.dumps(task)).execute(dataset))


def merge_segments(
    dataset: lance.LanceDataset, committed: list[bytes], built: list[bytes]
) -> bytes:
    """Have Lance merge segments of the table, and segments from `build_segment`, into one."""
    common = {**_step(dataset), "replaces": []}
    merge = {**common, "old_segments": [segment.hex() for segment in committed]}
    results: list[IndexSegmentResult | None] = [
        IndexSegmentResult.from_json(json.dumps({**common, "segment": segment.hex()}))
        for segment in built
    ]
    return _segment_of(OptimizeIndexMerge.from_json(json.dumps(merge)).execute(dataset, results))


def _step(dataset: lance.LanceDataset) -> dict[str, Any]:
    return {"plan_id": str(uuid.UUID(int=0)), "read_version": dataset.version, "group": 0}


def _segment_of(result: IndexSegmentResult | None) -> bytes:
    if result is None:
        raise InvariantError("Lance built no index segment where one was needed.")
    return bytes.fromhex(json.loads(result.json())["segment"])
