"""Writes a large bitmap file in tasks. Of its postings, only the null lists reach the coordinator.

A task merges one key range, and writes it as a piece of the file. Where it would be dear or slow
for that task to remap the ids, it writes them as they are, in runs of bounded size. Other tasks
then remap the runs, through a join if need be, and unite those of a frequent key in levels.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress, islice

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from raylance.indices.bitmap import files as bitmap_file
from raylance.indices.bitmap import tasks
from raylance.indices.bitmap.files import KEYS, POSTINGS, BitmapLayout, KeyOrder
from raylance.indices.bitmap.tasks import BYTES_PER_ID, Input, KeyRange, Limits
from raylance.indices.remap import RowRemapper, Translation, joined
from raylance.kernels.arrays import U64, Array, spans_of
from raylance.kernels.postings import Pieces, Rule, merge
from raylance.runtime.engine import Engine
from raylance.storage import file_pieces
from raylance.storage.file_pieces import FilePiece, join_pieces
from raylance.storage.location import Location, in_parallel
from raylance.table.row_array import RowArray

FAN_IN = 32
"""Each key range reads from every input, so more inputs than this are merged in levels."""
_MERGES_AT_ONCE = 32


@dataclass(frozen=True)
class Writing:
    """What the tasks of one file share."""

    layout: BitmapLayout
    scratch: Location
    limits: Limits
    remapper: RowRemapper | None
    """For the fragments of all inputs. None leaves the ids as they are in the snapshot."""
    most_ids: int = 0
    """A task that remapped more would hold the others up."""


@dataclass(frozen=True)
class _Run:
    """A scratch file with the postings of some consecutive keys, or with part of one key's."""

    piece: FilePiece
    ends: pa.Array
    """Enough of its keys to check the order of runs."""
    ids: int
    remapper: RowRemapper | None
    """Set while its ids are yet to be remapped."""


_Group = list[_Run]
"""The runs that are to become one piece of the file. Several have one key, and the same."""


def write_in_pieces(engine: Engine, file: Location, inputs: list[Input], work: Writing) -> int:
    """Merge the inputs into the file, and return its number of ids."""
    inputs, size = _in_levels(engine, inputs, work), sum(input_.bytes for input_ in inputs)
    work = replace(work, most_ids=max(2 * size // BYTES_PER_ID // engine.cpus, work.limits.ids))
    has_null_lists = work.layout.has_null_lists
    started = engine.submit(_start_null_lists, inputs, work) if has_null_lists else []
    sizes = work.limits.planned_bytes, file_pieces.LEAST_PIECE_BYTES
    ranges = tasks.plan(inputs, *sizes, engine.cpus, engine)
    groups = list(chain(*_start_ranges(engine, ranges, work)))
    groups += [list(chain(*engine.get(handle))) for handle in started]
    groups = _united(engine, _remapped(engine, groups, work), work)
    buffers = [_only_posting(groups.pop())] if has_null_lists else []
    runs, order = list(chain(*groups)), KeyOrder(work.layout.key_type)
    for run in runs:
        order.check(run.ends)
    schema = work.layout.schema.with_metadata(work.layout.notes(sum(r.piece.rows for r in runs)))
    join_pieces(engine, [run.piece for run in runs], file, schema, work.layout.version, buffers)
    return sum(run.ids for run in runs)


def _in_levels(engine: Engine, inputs: list[Input], work: Writing) -> list[Input]:
    """Merge the smallest inputs until few are left. With few key ranges, that would not pay."""
    if sum(input_.bytes for input_ in inputs) <= FAN_IN * work.limits.planned_bytes:
        return inputs

    def merged(places: list[int]) -> Input:
        file, some = FilePiece.new_file(work.scratch), [inputs[at] for at in sorted(places)]
        ids = write_in_pieces(engine, file, some, replace(work, remapper=None))
        return Input.of(file, None, ids)

    while (excess := len(inputs) - FAN_IN) > 0:
        by_size = np.argsort([input_.bytes for input_ in inputs], kind="stable").tolist()
        chosen = by_size[: excess + -(-excess // (FAN_IN - 1))]
        batches = [chosen[span.start : span.stop] for span in spans_of(len(chosen), FAN_IN)]
        batches = [batch for batch in batches if len(batch) > 1]
        with ThreadPoolExecutor(min(engine.cpus, _MERGES_AT_ONCE)) as pool:
            made = dict(zip(map(min, batches), pool.map(merged, batches), strict=True))
        gone = set(chain(*batches)) - made.keys()
        inputs = [made.get(at, input_) for at, input_ in enumerate(inputs) if at not in gone]
    return inputs


def _start_ranges(engine: Engine, ranges: list[KeyRange], work: Writing) -> list[list[_Group]]:
    """The groups of each key range. Ranges that turn out too large are split, all at once."""
    started = list(engine.map(_start_range, ((key_range, work) for key_range in ranges)))
    too_large = compress(ranges, [groups is None for groups in started])
    splits = list(engine.map(tasks.split, ((key_range,) for key_range in too_large)))
    again = iter(_start_ranges(engine, list(chain(*splits)), work) if splits else ())
    parts = (list(chain(*islice(again, len(split)))) for split in splits)
    return [next(parts) if groups is None else groups for groups in started]


def _remapped(engine: Engine, groups: list[_Group], work: Writing) -> list[_Group]:
    waiting = [(run, run.remapper) for run in chain(*groups) if run.remapper]
    translations = [
        Translation.of(partial(_read_ids, run.piece), run.ids, run.ids, remapper, work.scratch)
        for run, remapper in waiting
    ]
    calls = zip(waiting, joined(engine, translations), strict=True)
    done = engine.map(_remap_run, ((*run, new_ids, work) for run, new_ids in calls))
    groups = [[next(done) if run.remapper else run for run in group] for group in groups]
    return [[run for run in group if run.ids] for group in groups]


def _united(engine: Engine, groups: list[_Group], work: Writing) -> list[_Group]:
    """Unite each group's runs, a few at a time, until at most one is left."""
    while any(len(group) > 1 for group in groups):
        batches = [list(_batches(group, work.limits)) for group in groups]
        done = engine.map(_unite, ((runs, work) for runs in chain(*batches) if len(runs) > 1))
        groups = [[next(done) if len(runs) > 1 else runs[0] for runs in own] for own in batches]
    return groups


def _batches(group: _Group, limits: Limits) -> Iterator[_Group]:
    largest = max((run.piece.pages.size for run in group), default=1)
    count = min(max(limits.read_bytes // largest, 2), FAN_IN)
    return (group[span.start : span.stop] for span in spans_of(len(group), count))


def _only_posting(group: _Group) -> bytes:
    return tasks.only_posting(_read(group[0].piece)[1] if group else Pieces.of_bitmaps([]))


def _start_range(key_range: KeyRange, work: Writing) -> list[_Group] | None:
    """Merge a key range into scratch files, or return None if it must be split."""
    will_move = bool(work.remapper and work.remapper.address_map)
    merged = tasks.merge_postings(key_range, work.limits, _own_rows, will_move)
    return merged and _groups_of(*merged, work)


def _start_null_lists(inputs: list[Input], work: Writing) -> list[_Group]:
    """Treat the null lists as the posting of one key."""
    merged = tasks.merge_null_lists(inputs, work.limits, _own_rows)
    return _groups_of(pa.nulls(1, work.layout.key_type), merged, work)


def _own_rows(remapper: RowRemapper | None) -> Rule:
    """Keep what the source supplies, which needs neither the address map nor any deletions."""
    if remapper is None:
        return None
    if remapper.by_row_id:
        return remapper.live
    return remapper.own if remapper.has_pending_remap else remapper.own_rows


def _groups_of(keys: pa.Array, bitmaps: Pieces, work: Writing) -> list[_Group]:
    if not len(bitmaps):
        return []
    if work.remapper is None or not work.remapper.look_up_cost:  # no row has moved or gone
        return [[_write(keys, bitmaps, work)]]
    whole, ids, batch = work.remapper, bitmaps.id_count, work.limits.ids
    remapper = whole.only(bitmaps.highs)
    moves = remapper.address_map is not None
    # A key's ids ascend, so all its batches together pass over the map once.
    passes = min(len(keys), -(-ids // batch)) if moves else 1
    is_dear = remapper.is_join_cheaper(passes * remapper.look_up_cost, ids)
    if not is_dear and not (moves and ids > work.most_ids):
        rule: Rule = remapper.moved if moves else remapper.live
        return [[_write(keys, merge([(bitmaps, rule)], batch), work)]]
    spans = [(keys[s.start : s.stop], parts) for s, parts in bitmaps.by_keys(batch)]
    calls = [(own, part, work, whole.only(part.highs)) for own, parts in spans for part in parts]
    runs = iter(work.scratch.ask_each(lambda call: _write(*call), calls))
    return [list(islice(runs, len(parts))) for _, parts in spans]


def _remap_run(run: _Run, remapper: RowRemapper, new_ids: RowArray | None, work: Writing) -> _Run:
    keys, bitmaps = _read(run.piece)
    ranks, ids = _pairs(bitmaps)
    ids = new_ids.read(range(run.ids)) if new_ids else remapper.moved(ids)
    return _write(keys, Pieces.of_pairs(ranks, ids), work)


def _unite(runs: Iterable[_Run], work: Writing) -> _Run:
    keys, bitmaps = zip(*in_parallel(_read, [run.piece for run in runs]), strict=True)
    return _write(keys[0], merge([(part, None) for part in bitmaps], work.limits.ids), work)


def _write(
    keys: pa.Array, bitmaps: Pieces, work: Writing, remapper: RowRemapper | None = None
) -> _Run:
    file, layout = FilePiece.new_file(work.scratch), replace(work.layout, has_null_lists=False)
    bitmap_file.write_postings(file, layout, [(keys, bitmaps.postings(len(keys)))], bytes)
    ends = keys.take(np.unique([0, min(1, len(keys) - 1), len(keys) - 1]))  # the first may be null
    return _Run(FilePiece.of(file), ends, bitmaps.id_count, remapper)


def _read(piece: FilePiece) -> tuple[pa.Array, Pieces]:
    table = bitmap_file.read_rows(piece.file, BitMap(range(piece.rows)))
    return table[KEYS].combine_chunks(), tasks.parse(table[POSTINGS].combine_chunks(), None)


def _pairs(bitmaps: Pieces) -> tuple[Array, U64]:
    (pairs,) = bitmaps.pairs(bitmaps.id_count)
    return pairs


def _read_ids(piece: FilePiece, entries: range) -> U64:
    return _pairs(_read(piece)[1])[1][entries.start : entries.stop]
