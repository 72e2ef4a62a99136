"""How large a rewrite's rows are, and the refusal of one that cannot fit. Nothing here writes."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
from pyroaring import AbstractBitMap, FrozenBitMap

from raylance.errors import InvalidInputError, UnsupportedTableError
from raylance.jobs.rows.cargo import Cargo, sample_sizes
from raylance.jobs.rows.scale import Scale, survey
from raylance.table.file_sizes import fragment_sizes
from raylance.table.row_array import RowSpace
from raylance.table.row_ids import LINEAGE_COLUMNS
from raylance.table.snapshot import Snapshot
from raylance.units import format_bytes

FRAGMENT_ROWS = 1 << 20  # Lance's own default
FRAGMENT_BYTES = 2 << 30  # what a failed write task loses
SMALL_SHARE = 0.4
"""Compaction merges fragments below this share of a full one, and so never writes two such."""
ROWS_IN_A_TASK = 8
"""A task holds this many copies of a row at most: to read, decode, sort, and encode it."""
VERSION_SORT_ROWS = 256
"""With stable row ids, this many neighbours at a time are put in order of their versions."""
_QUICKLY_WEIGHED_BYTES = 16 << 30
_BYTES_PER_ROW_ID, _BYTES_PER_VERSION_RUN = 4, 10


def bytes_by_fragment(snapshot: Snapshot, fragments: AbstractBitMap) -> dict[int, int]:
    """What the live rows of each take in storage, with the blobs that a rewrite would copy."""
    chosen = [snapshot.fragments[id_] for id_ in fragments]
    return {
        fragment.id: size * fragment.num_rows // max(fragment.physical_rows, 1)
        for fragment, size in zip(chosen, fragment_sizes(snapshot, chosen), strict=True)
    }


def stored_bytes(snapshot: Snapshot, fragments: AbstractBitMap) -> int:
    return sum(bytes_by_fragment(snapshot, fragments).values())


def full_fragment_rows(rows: int, size: int, target_rows: int | None) -> int:
    """How many rows fill a fragment, if `rows` of them are stored in `size` bytes."""
    return target_rows or max(min(FRAGMENT_ROWS, FRAGMENT_BYTES * rows // max(size, 1)), 1)


def weigh_rows(
    snapshot: Snapshot, fragments: FrozenBitMap, budgets: Mapping[str, int | None]
) -> float:
    """The bytes of a decoded row, on average, by a sample. Refuses what shows not to fit."""
    cargo = Cargo.of(snapshot, fragments, snapshot.dataset.schema.names, None)
    rows = snapshot.live_rows(fragments)
    row_bytes = max(cargo.row_bytes, stored_bytes(snapshot, fragments) / rows)
    heaviest = int(np.sum([*sample_sizes(snapshot, fragments).values()], axis=0).max())
    if any(budget and budget < ROWS_IN_A_TASK * heaviest for budget in budgets.values()):
        if rows * row_bytes <= _QUICKLY_WEIGHED_BYTES:  # so that the budget named is enough
            scale = Scale(snapshot, cargo, 0)
            heaviest = max(
                survey(scale, lot)[0] for lot in scale.lots(RowSpace.of(snapshot, fragments), 1)
            )
        check_budgets(heaviest, budgets)
    return row_bytes


def check_budgets(heaviest: int, budgets: Mapping[str, int | None]) -> None:
    needed = ROWS_IN_A_TASK * heaviest
    for name, budget in budgets.items():
        if budget is not None and budget < needed:
            raise InvalidInputError(
                f"{name}={format_bytes(budget)} is too small for one row of "
                f"{format_bytes(heaviest)}. It must be at least {needed:,} bytes."
            )


def weigh_manifest(
    snapshot: Snapshot, fragments: AbstractBitMap, version_sort_rows: int, limit: int
) -> int:
    """What stable row ids take once these fragments are reordered. Refuses more than `limit`."""
    rows = snapshot.live_rows(fragments)
    others = 1 - rows / snapshot.live_rows(snapshot.fragment_ids)
    size = int(others * snapshot.manifest.ByteSize()) + rows * _BYTES_PER_ROW_ID
    check_manifest_size(size, limit)  # before counting versions
    size += int(
        rows * _version_runs(snapshot, fragments, version_sort_rows) * _BYTES_PER_VERSION_RUN
    )
    check_manifest_size(size, limit)
    return size


def check_manifest_size(size: int, limit: int) -> None:
    if size > limit:
        raise UnsupportedTableError(
            f"Reordered, this table's stable row ids would take about {format_bytes(size)} of its "
            "manifest, which every writer rewrites at every commit. That is more than "
            f"max_manifest_bytes={format_bytes(limit)}; raise it to accept."
        )


def _version_runs(snapshot: Snapshot, fragments: AbstractBitMap, group_rows: int) -> float:
    """For each row. A group takes two runs for each pair of versions that it draws."""
    counts: Counter[int] = Counter()
    dataset, rows = snapshot.dataset, snapshot.live_rows(fragments)
    chosen = [dataset.get_fragment(id_) for id_ in fragments]
    scanner = dataset.scanner(columns=LINEAGE_COLUMNS[1:], fragments=chosen, batch_size=1 << 20)
    for batch in scanner.to_batches():
        created, updated = (column.to_numpy() for column in batch.columns)
        pairs, times = np.unique(created << np.uint64(32) ^ updated, return_counts=True)
        counts.update(dict(zip(pairs.tolist(), times.tolist(), strict=True)))
    drawn = sum(1 - (1 - times / rows) ** group_rows for times in counts.values())
    return 2 * drawn / group_rows if len(counts) > 1 else 0
