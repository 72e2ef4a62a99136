"""Reorders rows: old fragments in; new fragments, and where each row went, out."""

import json
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import lance
import numpy as np

from raylance.errors import InvariantError
from raylance.jobs.checkpoints import Checkpoint, Workspace
from raylance.jobs.rewrite.planner import RewritePlan, check_budgets, check_manifest_size
from raylance.jobs.rewrite.shuffle import tasks
from raylance.jobs.rewrite.shuffle.fragment_writer import write_fragment
from raylance.jobs.rewrite.shuffle.planner import (
    ShufflePlan,
    Split,
    TaskSizes,
    find_reads,
    plan_shuffle,
    projection_of,
)
from raylance.jobs.rewrite.shuffle.row_keys import (
    RowKeys,
    find_row_keys,
    row_bits,
    row_keys,
    row_space,
)
from raylance.jobs.rewrite.shuffle.tasks import Shuffle, Spilled, Write
from raylance.jobs.row_sizes.projection import Projection
from raylance.jobs.row_sizes.runner import RowSizer, RowSizes, measure_rows, refuse_overflow, survey
from raylance.kernels.arrays import GONE, U64, Array
from raylance.runtime.engine import Engine, Handle
from raylance.runtime.job import Job
from raylance.storage.location import Location, in_parallel
from raylance.table.row_array import RowArray, RowSpace, gather, save, shares_of
from raylance.table.row_ids import with_lineage
from raylance.table.segments import Segment
from raylance.table.snapshot import Table


@dataclass(frozen=True)
class ShuffleInput:
    plan: RewritePlan
    workspace: Workspace
    projection: Projection
    weights: RowSizes
    sizes: TaskSizes

    def shuffle(self, ranks: RowArray, row_bits: int, write: Write) -> Shuffle:
        budget, heaviest = self.plan.request.memory_budget, self.weights.heaviest
        return Shuffle(
            snapshot=self.plan.snapshot,
            projection=self.projection,
            ranks=ranks,
            row_bits=row_bits,
            write=write,
            workspace=self.workspace,
            block_bytes=self.sizes.block,
            heaviest_row=heaviest,
            task_memory=self.sizes.task_memory(heaviest, budget),
            memory_budget=budget,
        )

    def keys_by_bytes(
        self, engine: Engine, ranks: RowArray, row_bits: int, is_plain_sort: bool = False
    ) -> U64:
        """One sorted key for each `weights.step` carried bytes. A cut may fall at any of them."""
        if self.sizes.shuffled <= self.sizes.key_range:
            return np.empty(0, np.uint64)
        numbers = np.frombuffer((self.workspace.scratch / self.weights.sample).read(), np.int64)
        pieces = ranks.space.pieces
        parts = np.split(numbers, numbers.searchsorted([rows.start for rows in pieces[1:]]))
        calls = (
            (ranks, rows, part, row_bits, is_plain_sort)
            for rows, part in zip(pieces, parts, strict=True)
        )
        return np.sort(np.concatenate(list(engine.map(_keys_of, calls))))


def _keys_of(ranks: RowArray, rows: range, numbers: Array, bits: int, is_plain_sort: bool) -> U64:
    found = ranks.read(rows)[numbers - rows.start]
    # In a plain sort an even cell has several values, so one task must sort it.
    return row_keys(found, numbers * (found % 2 == 1) if is_plain_sort else numbers, bits)


def measure_input(
    job: Job,
    plan: RewritePlan,
    workspace: Workspace,
    projection: Projection,
    space: RowSpace | None = None,
) -> ShuffleInput:
    """Refuses a row that does not fit. `space` numbers the rows, if not as the plan does."""
    engine, scratch = job.engine, workspace.scratch
    cluster = engine.cpus, engine.default_shuffle_budget
    guess, scale = TaskSizes.estimate(plan, projection, *cluster), _scale(plan, projection)
    lots = scale.lots(space or row_space(plan), engine.cpus)
    checkpoint = workspace.checkpoint(
        "weights", plan.snapshot.version, projection.columns, projection.late_materialized
    )
    with job.phase("weigh"):
        saved = checkpoint.get(
            lambda: measure_rows(
                engine, scale, lots, scratch, guess.block, guess.sample_step
            ).to_json(scratch)
        )
    weights = RowSizes.from_json(saved)
    check_budgets(weights.heaviest, _budgets(plan))
    sizes = TaskSizes.of(plan, weights.total, weights.shuffled, *cluster)
    return ShuffleInput(plan, workspace, projection, weights, sizes)


def refuse_oversized_rows(job: Job, plan: RewritePlan) -> None:
    """Refuse what `measure_input` would: a row that does not fit, or a dictionary that overflows.

    For a job that changes something before its shuffle. This writes nothing.
    """
    scale = _scale(plan, projection_of(plan))
    calls = ((scale, lot) for lot in scale.lots(row_space(plan), job.engine.cpus))
    with job.phase("weigh"):
        weights, unions = zip(*job.engine.map(survey, calls, memory=scale.memory), strict=True)
    refuse_overflow(unions)
    check_budgets(max(weights), _budgets(plan))


def _scale(plan: RewritePlan, projection: Projection) -> RowSizer:
    return RowSizer(plan.snapshot, projection, plan.request.memory_budget)


def _budgets(plan: RewritePlan) -> dict[str, int | None]:
    request = plan.request
    return {"memory_budget": request.memory_budget, "shuffle_budget": request.shuffle_budget}


@dataclass(frozen=True)
class NewFragments:
    fragments: list[lance.FragmentMetadata]
    """In key order, and without ids."""
    buckets: list[str]
    """Each fragment's."""
    new_addresses: RowArray
    rounds: int
    built: list[Segment]
    """Index segments at the old addresses, for rows that the key's indices lacked."""
    blob_files: list[Location]
    """New ones beside the data files. While these exist, all do."""


def shuffle_rows(job: Job, plan: RewritePlan, workspace: Workspace) -> NewFragments:
    engine = job.engine
    load = measure_input(job, plan, workspace, projection_of(plan))
    with job.phase("keys"):
        rate = load.sizes.sample_rate(plan.rows, load.weights.heaviest)
        keys = find_row_keys(engine, plan, workspace, rate)
        # Saved, because the cluster may have another size when the job is resumed.
        checkpoint = workspace.checkpoint("layout", keys.ranks.files, load.weights.sample)
        layout = ShufflePlan.from_json(
            checkpoint.get(lambda: (asdict(_lay_out(engine, plan, load, keys)), []))
        )
    bits = row_bits(keys.ranks.space)
    shuffle = load.shuffle(keys.ranks, bits, partial(write_fragment, plan.sort_order))
    written = run_shuffle(job, replace(shuffle, keeps_order=not plan.sort_order.parts), layout)
    if plan.sort_order.parts:
        lineage = sum(len(part) // 2 for result in written for part in result["lineage"] or ())
        check_manifest_size(lineage, plan.request.max_manifest_bytes)
    with job.phase("addresses"):
        places = _address_map(engine, shuffle, [w["places"] for w in written])
    fragments, rounds = list(map(_fragment, written)), len(layout.rounds)
    blob_files = blob_files_of(plan.snapshot.table, written)
    return NewFragments(fragments, layout.buckets, places, rounds, keys.built, blob_files)


def blob_files_of(table: Table, written: list[Any]) -> list[Location]:
    return [table.root / path for result in written for path in result.get("blob_files", ())]


def _lay_out(engine: Engine, plan: RewritePlan, load: ShuffleInput, keys: RowKeys) -> ShufflePlan:
    ranks, weights = keys.ranks, load.weights
    by_bytes = load.keys_by_bytes(
        engine, ranks, row_bits(ranks.space), plan.sort_order.is_plain_sort
    )
    layout = plan_shuffle(load.sizes, keys, weights, by_bytes)
    reads = find_reads(engine, plan, ranks, layout.cuts, weights.reads) if plan.is_merge else None
    return replace(layout, rounds=[], spills=False, reads=reads) if reads else layout


def _address_map(engine: Engine, shuffle: Shuffle, scattered: list[Any]) -> RowArray:
    ranks = shuffle.ranks

    def gather_all() -> tuple[list[str], list[Location]]:
        calls = (
            (ranks, rows, shares_of(scattered, piece))
            for piece, rows in enumerate(ranks.space.pieces)
        )
        names = list(engine.map(_gather_places, calls))
        return names, [ranks.folder / name for name in names]

    checkpoint = shuffle.workspace.checkpoint("addresses", [name for name, _ in scattered])
    return RowArray(ranks.folder, ranks.space, checkpoint.get(gather_all))


def _gather_places(ranks: RowArray, rows: range, shares: list[tuple[str, int, int]]) -> str:
    """One piece of the address map, checked to give each live row, and no other, one place."""
    places, given = gather(ranks.folder, rows, shares)
    live = ranks.read(rows) != GONE
    if given != np.count_nonzero(live) or not np.array_equal(places != GONE, live):
        raise InvariantError("The new fragments do not hold each row once. Nothing was committed.")
    return save(ranks.folder, places)


def _fragment(written: dict[str, Any]) -> lance.FragmentMetadata:
    fragment = lance.FragmentMetadata.from_json(json.dumps(written["fragment"]))
    if written["lineage"] is None:
        return fragment
    return with_lineage(fragment, [bytes.fromhex(part) for part in written["lineage"]])


def run_shuffle(job: Job, shuffle: Shuffle, layout: ShufflePlan) -> list[Any]:
    """What `shuffle.write` returns for each new fragment."""
    engine, cuts = job.engine, np.array(layout.cuts, np.uint64)
    bounds = [None, *layout.cuts, None]
    checkpoints = [
        shuffle.checkpoint("fragment", number, bounds[ranges.start], bounds[ranges.stop])
        for number, ranges in enumerate(layout.fragments)
    ]
    written = in_parallel(Checkpoint.load, checkpoints)
    todo = {n: ranges for n, ranges in enumerate(layout.fragments) if written[n] is None}
    if not todo:
        return written
    spilled = _spill_rounds(job, shuffle, layout) if layout.spills else None
    calls: Iterator[tuple[Any, ...]]
    task: Callable[..., Any]
    with job.phase("write", len(todo)) as advance:
        if layout.reads:
            reads = list(zip(pairwise(bounds), layout.reads, strict=True))
            calls = (
                (shuffle, n, checkpoints[n], reads[ranges.start : ranges.stop])
                for n, ranges in todo.items()
            )
            task = tasks.write_from_table
        elif spilled is None:
            inputs = _read_splits(engine, shuffle, layout.rounds[0], cuts, layout.fragments)
            calls = (
                (shuffle, n, checkpoints[n], _inner(cuts, ranges), *inputs.pop(n))
                for n, ranges in todo.items()
            )
            task = tasks.write_from_memory
        else:
            calls = (
                (shuffle, n, checkpoints[n], spilled[ranges.start : ranges.stop])
                for n, ranges in todo.items()
            )
            task = tasks.write_from_scratch
        results = engine.map(task, calls, memory=shuffle.task_memory)
        for number, result in zip(todo, results, strict=True):
            written[number] = result
            advance()
    return written


def _inner(cuts: U64, ranges: range) -> U64:
    return cuts[ranges.start : ranges.stop - 1]


def _read_splits(
    engine: Engine, shuffle: Shuffle, splits: list[Split], cuts: U64, groups: list[range]
) -> dict[int, list[Handle]]:
    """For each group of key ranges, its rows from every split."""
    between = cuts[[group.start - 1 for group in groups[1:]]]
    submit = partial(engine.submit, returns=len(groups) + 1, memory=shuffle.task_memory)
    outputs = [submit(tasks.read_split, shuffle, split, between) for split in splits]
    return {group: [output[group] for output in outputs] for group in range(len(groups))}


def _spill_rounds(job: Job, shuffle: Shuffle, layout: ShufflePlan) -> list[list[Spilled]]:
    """Sort each round into scratch files, and tell where each key range's rows lie."""
    workspace, count = shuffle.workspace, len(layout.cuts) + 1
    checkpoints = [
        shuffle.checkpoint(
            "round", [asdict(read) for split in splits for read in split], layout.cuts
        )
        for splits in layout.rounds
    ]
    rounds: list[Any] = in_parallel(Checkpoint.load, checkpoints)
    todo = [number for number, files in enumerate(rounds) if files is None]
    with job.phase("shuffle", len(todo)) as advance:
        finished = _run_rounds(job.engine, shuffle, layout, todo)
        for number, files in zip(todo, finished, strict=True):
            checkpoints[number].save(files, [workspace.scratch / name for name, _ in files])
            rounds[number] = files
            advance()
    spilled: list[list[Spilled]] = [[] for _ in range(count)]
    for files in rounds:
        spans = [(name, a, b - a) for name, bounds in files for a, b in pairwise(bounds)]
        for shares, span in zip(spilled, spans, strict=True):
            if span[2]:
                shares.append(span)
    return spilled


def _run_rounds(
    engine: Engine, shuffle: Shuffle, layout: ShufflePlan, numbers: list[int]
) -> Iterator[list[tuple[str, list[int]]]]:
    cuts, count = np.array(layout.cuts, np.uint64), len(layout.cuts) + 1

    def start(splits: list[Split]) -> list[Handle]:
        parts = np.array_split(np.arange(count), min(len(splits), count))
        groups = [range(part[0], part[-1] + 1) for part in parts]
        inputs = _read_splits(engine, shuffle, splits, cuts, groups)
        submit = partial(engine.submit, memory=shuffle.task_memory)
        return [
            submit(tasks.spill, shuffle, _inner(cuts, ranges), *inputs[group])[0]
            for group, ranges in enumerate(groups)
        ]

    in_flight: deque[list[Handle]] = deque()
    for number in numbers:
        if len(in_flight) == layout.rounds_in_flight:
            yield [engine.get(handle) for handle in in_flight.popleft()]
        in_flight.append(start(layout.rounds[number]))
    for handles in in_flight:
        yield [engine.get(handle) for handle in handles]
