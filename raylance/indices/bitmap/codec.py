"""BITMAP and LABEL_LIST segments: a k-way merge of postings, by key range.

Tasks first turn the unindexed rows into bitmap files, which then are inputs like the sources.
Tasks merge each key range of all inputs, and the coordinator writes the results in order.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
from pyroaring import BitMap, FrozenBitMap

from raylance.errors import InvariantError
from raylance.indices.bitmap import files as bitmap_file
from raylance.indices.bitmap import tasks as bitmap_tasks
from raylance.indices.bitmap.files import FILE_NAME, KEYS, POSTINGS, BitmapLayout
from raylance.indices.bitmap.tasks import Input, KeyRange, Limits, Survey
from raylance.indices.codec import Codec, Entries, SegmentSpec, Written
from raylance.indices.kinds import kind_of
from raylance.kernels.arrays import U64, pack
from raylance.kernels.range_bounds import task_size
from raylance.runtime.engine import Engine, LocalEngine
from raylance.runtime.memory import return_freed_memory
from raylance.storage.location import Location
from raylance.table.segments import Segment

# The least work that repays a task of its own.
_LEAST_COPIED_BYTES = 16 << 20
_LEAST_TRANSLATED_BYTES = 2 << 20
_LEAST_TASK_ROWS = 1 << 18
_ENTRIES_AT_ONCE = 1 << 20


class BitmapCodec(Codec):
    scans_unindexed = True

    def recognizes(self, segment: Segment) -> bool:
        return _known_layout(segment) is not None

    def write(self, engine: Engine, spec: SegmentSpec) -> Written:
        layout = _known_layout(spec.reference)
        if layout is None:
            raise InvariantError(
                f"The files of index {spec.reference.name!r} are of an unknown form."
            )
        limits = Limits(spec.memory_budget)
        inputs = [*_source_inputs(spec), *_index_unindexed(engine, spec, layout, limits)]
        translates = not all(source.remapper.only_filters for source in spec.sources)
        least = _LEAST_TRANSLATED_BYTES if translates else _LEAST_COPIED_BYTES
        ranges = bitmap_tasks.plan(inputs, limits.planned_bytes, least, engine.cpus)
        file = spec.target / FILE_NAME
        if translates or len(ranges) > 1:
            entries = _merge_into(file, layout, engine, inputs, ranges, limits)
        else:  # one small range merges sooner here than a worker can open the table and reply
            with closing(LocalEngine(cpus=2)) as here:
                entries = _merge_into(file, layout, here, inputs, ranges, limits)
        return Written(None if kind_of(spec.reference).query == "labels" else entries)

    def parts(self, segment: Segment, memory_budget: int) -> list[range]:
        most = Limits(memory_budget).planned_bytes
        survey = Survey(segment.folder / FILE_NAME, 0, most)
        if not survey.rows:
            return []
        starts = np.unique(survey.even_starts(-(-survey.bytes // most))).tolist()
        return [range(start, stop) for start, stop in pairwise([*starts, survey.rows])]

    def entries(self, segment: Segment, part: range) -> Iterator[Entries]:
        """The entries of a span of keys. A LABEL_LIST has one for each label, null ones too."""
        for batch in bitmap_file.read_rows(segment.folder / FILE_NAME, BitMap(part)).to_batches():
            keys = batch[KEYS]
            # Each entry gets a copy of its key.
            at_once = max(_ENTRIES_AT_ONCE // (1 + keys.nbytes // len(keys) // 64), 1)
            for rows, ids in bitmap_tasks.parse(batch[POSTINGS], None).pairs(at_once):
                yield Entries(ids, keys.take(rows))

    def listed_values(self, segment: Segment, part: range) -> pa.Array:
        keys = bitmap_file.read_rows(segment.folder / FILE_NAME, BitMap(part), [KEYS])
        return keys[KEYS].combine_chunks()

    def null_lists(self, segment: Segment) -> Iterator[U64]:
        """The ids, as stored, of the rows for which a LABEL_LIST segment records a null list."""
        posting = bitmap_file.read_null_lists(segment.folder / FILE_NAME)
        return (ids for _, ids in bitmap_tasks.parse(posting, None).pairs(_ENTRIES_AT_ONCE))


CODEC = BitmapCodec()


def records_null_lists(segment: Segment) -> bool:
    return kind_of(segment).query == "labels" and segment.version > 0


def _known_layout(segment: Segment) -> BitmapLayout | None:
    if segment.version not in ((0, 1, 2) if kind_of(segment).query == "labels" else (0, 1)):
        return None
    if segment.details or len(segment.fields) != 1 or segment.folder.files() != [FILE_NAME]:
        return None
    layout = bitmap_file.layout_of(segment.folder / FILE_NAME)
    return layout if layout and layout.has_null_lists == records_null_lists(segment) else None


def _source_inputs(spec: SegmentSpec) -> list[Input]:
    """The source segments in order of fragment, so that each key's pieces need no sorting."""
    sources = [source for source in spec.sources if source.remapper.fragments]
    return [
        Input(
            s.segment.folder / FILE_NAME, s.remapper, spec.snapshot.live_rows(s.remapper.fragments)
        )
        for s in sorted(sources, key=lambda source: source.remapper.fragments.min())
    ]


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
        (null_lists,) = engine.submit(bitmap_tasks.merge_null_lists, inputs, limits)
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
