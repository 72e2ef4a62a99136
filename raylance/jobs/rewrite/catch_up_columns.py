"""Brings new fragments up to date when others add or rewrite columns of the old ones.

Only those columns are shuffled again, with the address map as their key, into one more data file
for each new fragment.
"""

import copy
import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import lance
import numpy as np
import pyarrow as pa

from raylance.errors import InvariantError
from raylance.jobs.checkpoints import Workspace
from raylance.jobs.rewrite.planner import RewritePlan
from raylance.jobs.rewrite.shuffle.fragment_writer import write_data_file
from raylance.jobs.rewrite.shuffle.planner import with_key_ranges
from raylance.jobs.rewrite.shuffle.runner import (
    NewFragments,
    blob_files_of,
    measure_input,
    run_shuffle,
)
from raylance.jobs.rewrite.shuffle.tasks import Shuffle, in_key_order, read_rows
from raylance.jobs.row_sizes.projection import Projection
from raylance.jobs.row_sizes.runner import Read
from raylance.kernels import sorted_runs
from raylance.kernels.arrays import U64, low_halves
from raylance.kernels.selection import Selection
from raylance.runtime.job import Job
from raylance.storage.location import Location
from raylance.table.row_ids import LINEAGE_COLUMNS, encode_versions, version_meta
from raylance.table.snapshot import Snapshot

_NO_FIELD = -2  # marks a column of a data file that another file has taken over


def patch_columns(
    job: Job,
    plan: RewritePlan,
    workspace: Workspace,
    new_fragments: NewFragments,
    latest: Snapshot,
    names: list[str],
) -> NewFragments:
    old = plan.fragments & latest.fragment_ids
    projection, rows = Projection.of(latest, old, names, []), latest.live_rows(old)
    narrow = replace(
        plan, snapshot=latest, fragments=old, rows=rows, row_bytes=projection.row_bytes
    )
    written: list[dict[str, Any]] = [{"rows": 0} for _ in new_fragments.fragments]
    if rows and projection.columns:
        written = _shuffle_columns(job, narrow, workspace, new_fragments, projection)
    # Dropped fields go too, or a later column that takes the id of one would show its values.
    kept = {id_ for id_, field in latest.fields.items() if field.names[0] not in names}
    pairs = zip(new_fragments.fragments, written, strict=True)
    return replace(
        new_fragments,
        fragments=[_patched(*pair, kept) for pair in pairs],
        blob_files=[*new_fragments.blob_files, *blob_files_of(latest.table, written)],
    )


def _shuffle_columns(
    job: Job,
    plan: RewritePlan,
    workspace: Workspace,
    new_fragments: NewFragments,
    projection: Projection,
) -> list[dict[str, Any]]:
    places, lengths = (
        new_fragments.new_addresses,
        [fragment.physical_rows for fragment in new_fragments.fragments],
    )
    load = measure_input(job, plan, workspace, projection, places.space)
    starts = [number << 32 for number in range(len(lengths))]
    by_bytes = load.keys_by_bytes(job.engine, places, 0)
    layout = with_key_ranges(load.sizes, load.weights, starts, by_bytes, 0)
    write = partial(_write_columns, lengths, load.weights.lightest)
    written = run_shuffle(job, load.shuffle(places, 0, write), layout)
    if sum(result["rows"] for result in written) != plan.rows:
        raise InvariantError("The changed columns do not have one value for each row.")
    return written


def _write_columns(
    lengths: list[int],
    lightest: Read,
    shuffle: Shuffle,
    number: int,
    ranges: Iterable[list[pa.Table]],
) -> tuple[dict[str, Any], list[Location]]:
    length, has_lineage = lengths[number], shuffle.snapshot.has_stable_row_ids
    blocks = (block for tables in ranges for block in in_key_order(shuffle, tables))
    found: list[int] = []
    updated: list[U64] = []

    @cache
    def filler() -> pa.Table:
        """A row that has been deleted gets the lightest row's values, which suit any schema."""
        return read_rows(shuffle, lightest)

    def filled() -> Iterator[pa.Table]:
        done = 0
        for block in blocks:
            offsets = low_halves(sorted_runs.keys_of(block))
            rows = np.full(int(offsets[-1]) + 1 - done, len(block))
            rows[offsets - done] = np.arange(len(block))
            found.append(len(block))
            done += len(rows)
            both = pa.concat_tables([block, filler()]) if len(rows) > len(block) else block
            yield from sorted_runs.blocks(Selection(both, rows), shuffle.block_bytes)
        if 0 < done < length:
            rest = Selection(filler(), np.zeros(length - done, np.int64))
            yield from sorted_runs.blocks(rest, shuffle.block_bytes)

    def noted(block: pa.Table) -> pa.Table:
        if has_lineage:
            updated.append(block[LINEAGE_COLUMNS[-1]].to_numpy().copy())
        return block

    # Lance appends no file that lacks a non-nullable column, so we give it the field ids after.
    if (written := write_data_file(shuffle, map(noted, filled()), "overwrite")) is None:
        return {"rows": 0}, []
    fragment, file, blob_files = written
    if fragment.physical_rows != length:
        raise InvariantError(f"Lance wrote {fragment.physical_rows:,} of {length:,} rows.")
    described = lance.fragment.DataFile.create(shuffle.snapshot.dataset, file.name)
    result = {
        "rows": sum(found),
        "fragment": replace(fragment, files=[described]).to_json(),
        "blob_files": [blob.path for blob in blob_files],
    }
    if has_lineage:
        result["updated"] = encode_versions(np.concatenate(updated)).hex()
    return result, [file, *blob_files]


def _patched(
    fragment: lance.FragmentMetadata, written: dict[str, Any], kept: set[int]
) -> lance.FragmentMetadata:
    files = [copy.copy(file) for file in fragment.files if kept & set(file.fields)]
    for file in files:
        file.fields = [id_ if id_ in kept else _NO_FIELD for id_ in file.fields]
    if not written["rows"]:  # all are deleted, or the columns are null and need no file
        return replace(fragment, files=files or fragment.files)
    added = lance.FragmentMetadata.from_json(json.dumps(written["fragment"])).files
    fragment = replace(fragment, files=[*files, *added])
    if "updated" in written:
        updated = version_meta(bytes.fromhex(written["updated"]))
        return replace(fragment, last_updated_at_version_meta=updated)
    return fragment
