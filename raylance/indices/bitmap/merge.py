"""Writes a BITMAP or LABEL_LIST segment by a k-way merge of postings, by key range.

Tasks first turn the unindexed rows into bitmap files, which then are inputs like the sources.
Tasks merge each key range of all inputs, and the coordinator writes the results in order. A large
file is left to `many_writers`.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import pyarrow as pa
from pyroaring import FrozenBitMap

from raylance.indices.bitmap import files as bitmap_file
from raylance.indices.bitmap import tasks as bitmap_tasks
from raylance.indices.bitmap.files import FILE_NAME, KEYS, POSTINGS, BitmapLayout
from raylance.indices.bitmap.many_writers import Writing, write_in_pieces
from raylance.indices.bitmap.tasks import BYTES_PER_ID, Input, KeyRange, Limits
from raylance.indices.codec import SegmentSpec, Written
from raylance.indices.kinds import kind_of
from raylance.indices.remap import RowRemapper, united
from raylance.kernels.arrays import pack
from raylance.kernels.range_bounds import task_size
from raylance.runtime.engine import Engine, LocalEngine
from raylance.runtime.memory import return_freed_memory
from raylance.storage.location import Location

LARGE_BYTES = 32 << 20
"""A smaller file streams through the coordinator sooner than pieces are put together."""
# The least work that repays a task of its own.
_LEAST_COPIED_BYTES = 16 << 20
_LEAST_TRANSLATED_BYTES = 2 << 20
_LEAST_TASK_ROWS = 1 << 18


def write_merged(engine: Engine, spec: SegmentSpec, layout: BitmapLayout) -> Written:
    sources = _source_inputs(spec)
    remappers = [input_.remapper for input_ in sources if input_.remapper]
    remappers += [spec.unindexed] if spec.unindexed else []
    if remappers and _is_large(spec, sources, whole := united(remappers)):
        entries = _write_large(engine, spec, layout, sources, whole)
    else:
        entries = _write_small(engine, spec, layout, sources)
    return Written(None if kind_of(spec.reference).query == "labels" else entries)


def _is_large(spec: SegmentSpec, sources: list[Input], whole: RowRemapper) -> bool:
    rows = spec.snapshot.live_rows(spec.unindexed.fragments) if spec.unindexed else 0
    stored = sum(input_.size if whole.only_filters else input_.bytes for input_ in sources)
    return stored + BYTES_PER_ID * rows > LARGE_BYTES or whole.may_join


def _write_large(
    engine: Engine,
    spec: SegmentSpec,
    layout: BitmapLayout,
    sources: list[Input],
    whole: RowRemapper,
) -> int:
    limits = Limits(spec.memory_budget)
    if spec.unindexed:  # these rows are remapped together with the others
        spec = replace(spec, unindexed=replace(spec.unindexed, address_map=None))
    inputs = [*sources, *_index_unindexed(engine, spec, layout, limits)]
    work = Writing(layout, spec.scratch, limits, None if whole.by_row_id else whole)
    return write_in_pieces(engine, spec.target / FILE_NAME, inputs, work)


def _write_small(
    engine: Engine, spec: SegmentSpec, layout: BitmapLayout, sources: list[Input]
) -> int:
    limits = Limits(spec.memory_budget)
    inputs = [*sources, *_index_unindexed(engine, spec, layout, limits)]
    translates = not all(source.remapper.only_filters for source in spec.sources)
    least = _LEAST_TRANSLATED_BYTES if translates else _LEAST_COPIED_BYTES
    ranges = bitmap_tasks.plan(inputs, limits.planned_bytes, least, engine.cpus)
    file = spec.target / FILE_NAME
    if translates or len(ranges) > 1:
        return _merge_into(file, layout, engine, inputs, ranges, limits)
    # One small range merges sooner here than a worker can open the table and reply.
    with closing(LocalEngine(cpus=2)) as here:
        return _merge_into(file, layout, here, inputs, ranges, limits)


def _source_inputs(spec: SegmentSpec) -> list[Input]:
    """The source segments in order of fragment, so that each key's pieces need no sorting."""
    sources = [source for source in spec.sources if source.remapper.fragments]
    described = [
        (s.segment.folder / FILE_NAME, s.remapper, spec.snapshot.live_rows(s.remapper.fragments))
        for s in sorted(sources, key=lambda source: source.remapper.fragments.min())
    ]
    return spec.reference.folder.ask_each(lambda source: Input.of(*source), described)


def _index_unindexed(
    engine: Engine, spec: SegmentSpec, layout: BitmapLayout, limits: Limits
) -> list[Input]:
    if spec.unindexed is None or not spec.unindexed.fragments:
        return []
    fragments = list(spec.unindexed.fragments)
    rows = [spec.snapshot.fragments[id_].num_rows for id_ in fragments]
    # The margin lets each task take the fragment that crosses its share.
    share = task_size(sum(rows), engine.cpus, limits.ids) + max(rows) - 1
    groups = (
        replace(spec.unindexed, fragments=FrozenBitMap(fragments[span.start : span.stop]))
        for span in pack(rows, max(share, _LEAST_TASK_ROWS))
    )
    calls = ((group, spec.reference.fields[0], layout, spec.scratch, limits) for group in groups)
    return [run for runs in engine.map(bitmap_tasks.index_fragments, calls) for run in runs]


def _merge_into(
    file: Location,
    layout: BitmapLayout,
    engine: Engine,
    inputs: list[Input],
    ranges: list[KeyRange],
    limits: Limits,
) -> int:
    null_lists = None
    if layout.has_null_lists:
        (null_lists,) = engine.submit(bitmap_tasks.null_lists_posting, inputs, limits)
    counts = []

    def batches() -> Iterator[tuple[pa.Array, pa.Array]]:
        for merged, count in _merge_ranges(engine, ranges, limits):
            counts.append(count)
            yield from ((batch[KEYS], batch[POSTINGS]) for batch in merged.to_batches())

    bitmap_file.write_postings(file, layout, batches(), lambda: engine.get(null_lists))
    return sum(counts)


def _merge_ranges(
    engine: Engine, ranges: list[KeyRange], limits: Limits
) -> Iterator[tuple[pa.Table, int]]:
    calls = ((key_range, limits) for key_range in ranges)
    # The writer may be the slower side, and then every result in the window waits in memory.
    results = engine.map(bitmap_tasks.merge_range, calls, 2 * engine.cpus)
    for key_range, merged in zip(ranges, results, strict=True):
        if merged is None:
            yield from _merge_ranges(engine, bitmap_tasks.split(key_range), limits)
        else:
            yield merged
        if len(ranges) > 1:
            return_freed_memory()
