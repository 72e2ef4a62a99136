"""Each row's sort key: the locality rank of its partition, read out of the vector index."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyroaring import FrozenBitMap

from raylance.engine import Engine
from raylance.errors import InvariantError
from raylance.indices.assembly import Inputs
from raylance.indices.builders import Builder
from raylance.indices.moves import Moves
from raylance.indices.vector_files import known_files
from raylance.jobs.plan import Plan
from raylance.jobs.workspace import Workspace
from raylance.kernels.arrays import GONE, U64, Array, spans_of
from raylance.kernels.locality import as_points, rank_centroids
from raylance.kernels.row_sets import values_of
from raylance.table.deletions import deleted_offsets
from raylance.table.location import Location
from raylance.table.row_array import (
    PIECE_ROWS,
    RowArray,
    RowSpace,
    Scattered,
    gather,
    save,
    scatter,
    shares_of,
)
from raylance.table.segments import Segment
from raylance.table.snapshot import Snapshot

_BYTES_PER_ENTRY = 96


@dataclass(frozen=True)
class Keys:
    ranks: RowArray
    """By row: its partition's rank; one more than any for a row that has none; GONE if deleted."""
    sample: U64
    """Sorted keys of some rows."""
    built: list[Segment]
    """Segments for the rows that the index lacked. Their codes need not be computed again."""


def row_space(snapshot: Snapshot) -> RowSpace:
    ids = list(snapshot.fragment_ids)
    return RowSpace(np.array(ids), np.array([snapshot.fragments[id_].physical_rows for id_ in ids]))


def row_bits(space: RowSpace) -> int:
    return space.size.bit_length()


def sort_keys(ranks: U64, numbers: Array, bits: int) -> U64:
    """The row number makes each key unique, and tells at the end where the row came from."""
    keys: U64 = ranks << np.uint64(bits) | (numbers & (1 << bits) - 1).astype(np.uint64)
    return keys


def find_keys(engine: Engine, plan: Plan, workspace: Workspace, sample_rate: float) -> Keys:
    snapshot, scratch, space = plan.snapshot, workspace.scratch, row_space(plan.snapshot)

    def read_index() -> tuple[object, list[Location]]:
        inputs = Inputs.choose(snapshot, plan.key.index, snapshot.fragment_ids)
        (ranks,) = engine.submit(_rank_partitions, inputs.model.folder)
        builder = Builder(engine, snapshot, lambda segment: workspace.claim([segment.folder]))
        whole = inputs.with_tail_built(builder)
        batch = min(plan.request.memory_budget // _BYTES_PER_ENTRY, PIECE_ROWS)
        reads = (
            (segment.folder, entries, whole.moves(snapshot, share), space, scratch)
            for segment, share in whole.shares.items()
            for entries in spans_of(int(known_files(segment.folder).bounds[-1]), batch)
        )
        scattered = list(engine.map(_scatter_partitions, reads))
        gathers = (
            (snapshot, space, rows, shares_of(scattered, piece), ranks, scratch, sample_rate)
            for piece, rows in enumerate(space.pieces)
        )
        pieces, samples = zip(*engine.map(_gather_ranks, gathers), strict=True)
        sample = save(scratch, np.sort(np.concatenate(samples)))
        built = [segment for segment in whole.shares if segment not in inputs.shares]
        result = {"pieces": pieces, "sample": sample, "built": [s.metadata.hex() for s in built]}
        return result, [scratch / name for name in [*pieces, sample]]

    saved = workspace.checkpoint("keys").get(read_index)
    indices = snapshot.table.root / "_indices"
    return Keys(
        RowArray(scratch, space, list(saved["pieces"])),
        np.frombuffer((scratch / saved["sample"]).read(), np.uint64),
        [Segment.parse(bytes.fromhex(metadata), indices) for metadata in saved["built"]],
    )


def _rank_partitions(folder: Location) -> U64:
    files = known_files(folder)
    return rank_centroids(as_points(files.centroids, files.metric)).astype(np.uint64)


def _scatter_partitions(
    folder: Location, entries: range, moves: Moves, space: RowSpace, scratch: Location
) -> Scattered:
    files = known_files(folder)
    lengths = np.diff(files.bounds.clip(entries.start, entries.stop))
    partitions = np.repeat(np.arange(len(lengths), dtype=np.uint64), lengths)
    ids = moves(files.ids(entries))
    addresses = ids[ids != GONE]
    if moves.by_row_id:
        addresses = moves.snapshot.dataset.get_row_addresses(pa.array(addresses)).to_numpy()
    return scatter(scratch, space, space.numbers(addresses), partitions[ids != GONE])


def _gather_ranks(
    snapshot: Snapshot,
    space: RowSpace,
    rows: range,
    shares: list[tuple[str, int, int]],
    partition_ranks: U64,
    scratch: Location,
    sample_rate: float,
) -> tuple[str, U64]:
    partitions, given = gather(scratch, rows, shares)
    if given != np.count_nonzero(partitions != GONE):
        raise InvariantError(
            "The vector index has a row twice. Run `raylance verify` to see where."
        )
    last = len(partition_ranks)
    ranks = np.append(partition_ranks, np.uint64(last)).take(
        np.minimum(partitions, last).view(np.int64)
    )
    start = 0
    for fragment, offsets in space.spans(rows):
        deleted = deleted_offsets(snapshot, fragment) & FrozenBitMap(offsets)
        ranks[values_of(deleted).astype(np.int64) + (start - offsets.start)] = GONE
        start += len(offsets)
    live = np.flatnonzero(ranks != GONE)
    count = min(int(len(live) * sample_rate) + 1, len(live))
    chosen = np.random.default_rng(rows.start).choice(live, count, replace=False, shuffle=False)
    return save(scratch, ranks), sort_keys(ranks[chosen], chosen + rows.start, row_bits(space))
