"""Every use of a private or undocumented pylance name."""

import json
import uuid
from typing import Any

import lance
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet
from lance import lance as native
from lance.optimize import CompactionTask, IndexSegmentResult, OptimizeIndexMerge, OptimizeIndexTask

from raylance.errors import InvariantError
from raylance.format import protos

_MANIFEST_BRANCH = 20
DeletionFile = native.DeletionFile
RowIdMeta: Any = native.RowIdMeta
RowIdSequence = native.RowIdSequence
RowVersionMeta = native.RowDatasetVersionMeta  # type: ignore[attr-defined]


def manifest(dataset: lance.LanceDataset) -> Any:
    return protos.message("Manifest", dataset._ds.serialized_manifest())


def branch(dataset: lance.LanceDataset) -> str | None:
    fields: Any = UnknownFieldSet(Empty.FromString(dataset._ds.serialized_manifest()))
    names = (field.data for field in fields if field.field_number == _MANIFEST_BRANCH)
    return next((bytes(name).decode() for name in names), None)


def namespace(dataset: lance.LanceDataset) -> tuple[Any, list[str] | None]:
    """The namespace client and table id that it was opened with, if any."""
    return dataset._namespace_client, dataset._table_id


def storage_options(dataset: lance.LanceDataset) -> dict[str, str]:
    """The storage options that the dataset was opened with."""
    return dict(dataset._storage_options or dataset.initial_storage_options or {})


def base_store_params(dataset: lance.LanceDataset) -> dict[str, dict[str, str]]:
    """By path, the options of the bases that the dataset was given separate ones for."""
    return dict(dataset._base_store_params or {})


def data_file_names(fragment: lance.FragmentMetadata) -> list[str]:
    """`DataFile.path` defines a class each time, which takes 0.1 s for 10,000 files."""
    return [str(file._path) for file in fragment.files]


def field_path(names: list[str]) -> str:
    """Join names into a field path, quoting them where Lance needs it."""
    return str(native._format_field_path(names))


def copy_pages(
    dataset: lance.LanceDataset, fragments: list[lance.FragmentMetadata]
) -> list[lance.FragmentMetadata]:
    """Have Lance join the fragments' files, and commit nothing. Empty if it declines."""
    options = {
        "compaction_mode": "ForceBinaryCopy",
        "target_rows_per_fragment": (1 << 32) - 1,
        "data_storage_version": dataset.data_storage_version,
        "binary_copy_read_batch_bytes": 16 << 20,
        # These have no defaults, and no bearing on a copy.
        "max_rows_per_group": 1024,
        "materialize_deletions_threshold": 0.1,
        **dict.fromkeys(("materialize_deletions", "defer_index_remap"), False),
        **dict.fromkeys(("enable_binary_copy", "enable_binary_copy_force"), False),
    }
    task = {"fragments": [fragment.to_json() for fragment in fragments]}
    described = json.dumps({"task": task, "read_version": dataset.version, "options": options})
    try:
        return list(CompactionTask.from_json(described).execute(dataset).new_fragments)
    except (OSError, ValueError) as error:
        if "binary copy is not supported" not in str(error):
            raise
        return []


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
