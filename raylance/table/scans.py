"""Reads whose memory is bounded by the rows that they name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from raylance.errors import InvariantError
from raylance.kernels.arrays import U64, high_halves, low_halves, run_bounds, values_of
from raylance.table.deletions import deleted_offsets
from raylance.table.snapshot import Snapshot


@dataclass(frozen=True)
class Span:
    """Consecutive live rows: `rows` of them, after the first `skip` of these fragments."""

    fragments: list[int]
    skip: int
    rows: int


def scan(
    snapshot: Snapshot, span: Span, paths: Sequence[str], batch_rows: int
) -> pa.RecordBatchReader:
    """Scan a span. Lance fetches a page's part of it at once, whatever its buffer's size."""
    dataset = snapshot.dataset
    return dataset.scanner(
        columns=list(paths),
        fragments=[dataset.get_fragment(id_) for id_ in span.fragments],
        offset=span.skip,
        limit=span.rows,
        batch_size=batch_rows,
        batch_readahead=2,
        # Format 0.1 accepts a blob's mark, but stores bytes and fails to describe them.
        blob_handling="all_binary" if snapshot.is_legacy else None,
    ).to_reader()


def fetch(snapshot: Snapshot, addresses: U64, paths: Sequence[str], **options: Any) -> pa.Table:
    """Read some columns of the live rows at these ascending addresses."""
    if snapshot.is_legacy:  # Lance cannot filter its files by address
        return _take(snapshot, addresses, paths)
    rows = snapshot.dataset.to_table(
        columns=[*paths, "_rowaddr"],
        filter=f"_rowaddr IN ({','.join(map(str, addresses.tolist()))})",
        batch_size=len(addresses),
        **options,
    )
    if not np.array_equal(rows["_rowaddr"], addresses):
        raise InvariantError("Lance did not return the rows that it was asked for, in their order.")
    return rows.select(range(len(paths)))


def _take(snapshot: Snapshot, addresses: U64, paths: Sequence[str]) -> pa.Table:
    parts = []
    for some in np.split(addresses, run_bounds(high_halves(addresses))[1:-1]):
        id_, offsets = int(high_halves(some)[0]), low_halves(some)
        deleted = values_of(deleted_offsets(snapshot, id_))
        live = offsets - np.searchsorted(deleted, offsets)
        parts.append(snapshot.dataset.get_fragment(id_).take(live.tolist(), list(paths)))
    return pa.concat_tables(parts)
