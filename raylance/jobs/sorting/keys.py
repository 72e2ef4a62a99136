"""Each row's sort key. A vector's part of it is read out of the index, so nothing is computed."""

from dataclasses import asdict, dataclass, replace

import numpy as np
import pyarrow as pa

from raylance.engine import Engine
from raylance.errors import InvariantError
from raylance.indices.assembly import Inputs
from raylance.indices.builders import Builder
from raylance.indices.moves import Moves
from raylance.indices.vector_files import known_files
from raylance.jobs.plan import Plan
from raylance.jobs.sorting.key_columns import KeyColumns, survey
from raylance.jobs.sorting.ordering import VectorKey
from raylance.jobs.sorting.ranking import Group, Ranking, rank_partitions
from raylance.jobs.workspace import Workspace
from raylance.kernels.arrays import GONE, U64, Array, spans_of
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
from raylance.table.window import Window

_BYTES_PER_ENTRY = 96


@dataclass(frozen=True)
class Keys:
    ranks: RowArray
    """By row: its rank, or GONE if it is deleted."""
    sample: U64
    """Sorted keys of some rows. A cut may fall at any of them."""
    groups: list[Group]
    built: list[Segment]
    """Segments for the rows that an index lacked. Their codes need not be computed again."""


def row_space(plan: Plan) -> RowSpace:
    return replace(RowSpace.of(plan.snapshot, plan.fragments), piece_rows=PIECE_ROWS)


def row_bits(space: RowSpace) -> int:
    return space.size.bit_length()


def sort_keys(ranks: U64, numbers: Array, bits: int) -> U64:
    """The row number makes each key unique, and tells at the end where the row came from."""
    keys: U64 = ranks << np.uint64(bits) | (numbers & (1 << bits) - 1).astype(np.uint64)
    return keys


def find_keys(engine: Engine, plan: Plan, workspace: Workspace, sample_rate: float) -> Keys:
    scratch, space = workspace.scratch, row_space(plan)

    def rank_rows() -> tuple[object, list[Location]]:
        columns = KeyColumns.of(plan, space)
        ranking = survey(engine, plan, columns, sample_rate, 63 - row_bits(space))
        read = {v.field: _read_index(engine, plan, v, workspace, space) for v in plan.key.vectors}
        gathers = (
            (
                columns,
                ranking,
                rows,
                {
                    id_: (shares_of(index.scattered, piece), index.ranks)
                    for id_, index in read.items()
                },
                scratch,
                sample_rate,
            )
            for piece, rows in enumerate(space.pieces)
        )
        pieces, samples = zip(*engine.map(_gather_ranks, gathers), strict=True)
        sample = save(scratch, np.sort(np.concatenate(samples)))
        result = {
            "pieces": pieces,
            "sample": sample,
            "groups": [asdict(group) for group in ranking.groups(plan.rows)],
            "built": [s.to_text() for index in read.values() for s in index.built],
        }
        return result, [scratch / name for name in [*pieces, sample]]

    saved = workspace.checkpoint("keys").get(rank_rows)
    return Keys(
        RowArray(scratch, space, list(saved["pieces"])),
        np.frombuffer((scratch / saved["sample"]).read(), np.uint64),
        [Group(**group) for group in saved["groups"]],
        [Segment.from_text(text, workspace.table.root) for text in saved["built"]],
    )


@dataclass(frozen=True)
class _Partitions:
    scattered: list[Scattered]
    ranks: U64
    built: list[Segment]


def _read_index(
    engine: Engine, plan: Plan, vector: VectorKey, workspace: Workspace, space: RowSpace
) -> _Partitions:
    assert vector.index is not None
    snapshot = plan.snapshot
    inputs = Inputs.choose(snapshot, vector.index, plan.fragments)
    (ranks,) = engine.submit(rank_partitions, inputs.model.folder)
    budget = plan.request.memory_budget
    builder = Builder(engine, snapshot, lambda segment: workspace.claim([segment.folder]), budget)
    whole = inputs.with_tail_built(builder)
    batch = min(budget // _BYTES_PER_ENTRY, PIECE_ROWS)
    reads = (
        (segment.folder, entries, whole.moves(snapshot, share), space, workspace.scratch)
        for segment, share in whole.shares.items()
        for entries in spans_of(int(known_files(segment.folder).bounds[-1]), batch)
    )
    scattered = list(engine.map(_scatter_partitions, reads))
    built = [segment for segment in whole.shares if segment not in inputs.shares]
    return _Partitions(scattered, engine.get(ranks), built)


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
    columns: KeyColumns,
    ranking: Ranking,
    rows: range,
    indices: dict[int, tuple[list[tuple[str, int, int]], U64]],
    scratch: Location,
    sample_rate: float,
) -> tuple[str, U64]:
    """`indices` has, by field, where this piece's partitions lie, and each partition's rank."""
    live = np.flatnonzero(Window.in_space(columns.snapshot, columns.space, rows).is_live)
    cells, bucket_numbers = columns.cells(ranking, rows, len(live))
    for field, (shares, partition_ranks) in indices.items():
        partitions, given = gather(scratch, rows, shares)
        if given != np.count_nonzero(partitions != GONE):
            raise InvariantError(
                "The vector index has a row twice. Run `raylance verify` to see where."
            )
        known = np.minimum(partitions[live], len(partition_ranks) - 1)
        cells[field] = partition_ranks.take(known.view(np.int64))
    ranks = np.full(len(rows), GONE)
    ranks[live] = ranking.ranks(cells, bucket_numbers)
    count = min(int(len(live) * sample_rate) + 1, len(live))
    chosen = np.random.default_rng(rows.start).choice(live, count, replace=False, shuffle=False)
    numbers = chosen + rows.start
    if ranking.key.is_plain_sort:  # an even cell has several values, so one task must sort it
        numbers[ranks[chosen] % 2 == 0] = 0
    return save(scratch, ranks), sort_keys(ranks[chosen], numbers, row_bits(columns.space))
