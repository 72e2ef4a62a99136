"""Merge the entries of BTREE segments, one key range to a task.

Entries are ordered by key, then by source, then by position. Ranges end where some source's page
ends, in that order, so they stay small however often one key occurs.
"""

import threading
from _thread import LockType
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from lance.file import LanceFileReader

from raylance.errors import InvariantError
from raylance.indices.btree.files import DATA, Pages, finish_read, start_read
from raylance.indices.remap import RowRemapper
from raylance.kernels.arrays import GONE, offsets_of, pack, spans_of
from raylance.kernels.range_bounds import task_size
from raylance.kernels.total_order import Cut, TotalOrderKey, total_order_keys
from raylance.runtime.engine import Engine
from raylance.storage.location import Location
from raylance.table.row_array import RowArray

# A task holds its entries as read, joined and merged, and the sort's and the filter's arrays.
_COPIES_IN_MEMORY = 8
_LEAST_ROWS, _PREFERRED_BYTES = 1 << 19, 32 << 20
_PAGES_A_SOURCE = 8
_WORTH_LOADING_NUMBA = 1 << 18
_MOST_BYTES = 256 << 20  # far from the 2 GiB that a string array can hold, since it is an estimate


@dataclass(frozen=True)
class _SourceRange:
    """What one source gives to a key range: those of `rows` that lie between the cuts."""

    source: int
    folder: Location
    remapper: RowRemapper
    rows: range
    low: Cut | None = None
    high: Cut | None = None
    is_null: bool = False
    new_ids: RowArray | None = None
    """The new id of each entry of the source, if a join has found them already."""


@dataclass(frozen=True)
class _Splitter:
    """The end of one page."""

    key: TotalOrderKey
    source: int
    page: int

    def cut(self, source: int) -> Cut:
        return Cut(self.key, after=source < self.source)


def merged_entries(
    engine: Engine,
    sources: Sequence[tuple[Pages, RowRemapper]],
    memory_budget: int,
    new_ids: Mapping[int, RowArray],
) -> Iterator[pa.Table]:
    """The entries that each source keeps, with their new ids, in order."""
    limit = _rows_per_task(sources, memory_budget, engine.cpus)
    ranges = (*_null_ranges(sources, limit), *_key_ranges(sources, limit))
    consumed = [0] * len(sources)
    calls = (([replace(s, new_ids=new_ids.get(s.source)) for s in shares],) for shares in ranges)
    for entries, taken in engine.map(_merge_range, calls):
        for source, rows in taken:
            if rows.start != consumed[source]:
                raise _damaged(sources[source][0].folder)
            consumed[source] = rows.stop
        yield entries
    for (pages, _), rows_read in zip(sources, consumed, strict=True):
        if rows_read != pages.rows:
            raise _damaged(pages.folder)


def _merge_range(shares: list[_SourceRange]) -> tuple[pa.Table, list[tuple[int, range]]]:
    """A key range's entries, and the rows of each source that they came from."""
    taken, all_values, all_ids = [], [], []
    reads = [_start_reading(share) for share in shares]
    for share, read in zip(shares, reads, strict=True):
        rows, entries = _between_cuts(share, finish_read(read))
        if rows:
            taken.append((share.source, rows))
            all_values.append(entries.column(0))
            known, old_ids = share.new_ids, entries.column(1).to_numpy()
            all_ids.append(known.read(rows) if known else share.remapper(old_ids))
    if not taken:
        return pa.table({}), taken
    values, ids = _joined(all_values), _joined([pa.array(ids) for ids in all_ids])
    del all_values, all_ids
    if ids.to_numpy().max() == GONE:
        kept = pa.array(ids.to_numpy() != GONE)
        values, ids = values.filter(kept), ids.filter(kept)
    if len(taken) > 1 and not values.null_count:
        values, ids = in_order(values, ids)
    return pa.table([values, ids], schema=entries.schema), taken


def in_order(values: pa.Array, ids: pa.Array) -> tuple[pa.Array, pa.Array]:
    if len(values) < _WORTH_LOADING_NUMBA:
        order = pc.sort_indices(total_order_keys(values))
    else:
        from raylance.kernels.key_sort import merged_order

        if (order := merged_order(total_order_keys(values))) is None:
            return values, ids
    return pc.take(values, order, boundscheck=False), pc.take(ids, order, boundscheck=False)


def task_bytes(memory_budget: int) -> int:
    """The most entries for one task, in bytes."""
    return min(memory_budget // _COPIES_IN_MEMORY, _MOST_BYTES)


def _start_reading(share: _SourceRange) -> pa.RecordBatchReader:
    reader, lock = _reader(share.folder, share.remapper.snapshot.table.call)
    with lock:  # a reader refuses a second thread
        return start_read(reader, share.rows)


def _reader(folder: Location, call: str) -> tuple[LanceFileReader, LockType]:
    """A reader that a process's tasks of one call share, since each reads from most sources."""
    return _opener(call)(folder)


@lru_cache(maxsize=2)
def _opener(call: str) -> Callable[[Location], tuple[LanceFileReader, LockType]]:
    """A cache for each call, so that its readers go when later calls come."""
    return lru_cache(maxsize=128)(
        lambda folder: ((folder / DATA).open_lance_for_many_reads(), threading.Lock())
    )


def _between_cuts(share: _SourceRange, entries: pa.RecordBatch) -> tuple[range, pa.RecordBatch]:
    if entries.column(0).null_count != (len(entries) if share.is_null else 0):
        raise _damaged(share.folder)
    start, stop = 0, len(entries)
    if share.low or share.high:
        keys = total_order_keys(entries.column(0))
        start = share.low.position(keys) if share.low else start
        stop = share.high.position(keys) if share.high else stop
    return share.rows[start:stop], entries[start:stop]


def _joined(arrays: list[pa.Array]) -> pa.Array:
    return arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays)


def _rows_per_task(
    sources: Sequence[tuple[Pages, RowRemapper]], memory_budget: int, cpus: int
) -> int:
    widest = max((pages.entry_bytes for pages, _ in sources), default=1)
    most = task_bytes(memory_budget) // widest
    # Each task visits every piece of an address map, so a large map calls for few tasks.
    mapped = [
        remapper.address_map.new_addresses.space for _, remapper in sources if remapper.address_map
    ]
    pieces = max((len(space.pieces) for space in mapped), default=1)
    total = sum(pages.rows for pages, _ in sources)
    even = task_size(total, cpus, most=pieces * _PREFERRED_BYTES // widest)
    # Neighbouring tasks both read a page of each source.
    shared = sum(pages.page_rows for pages, _ in sources)
    return max(min(most, max(even + shared // 4, _PAGES_A_SOURCE * shared, _LEAST_ROWS)), 1)


def _null_ranges(
    sources: Sequence[tuple[Pages, RowRemapper]], limit: int
) -> Iterator[list[_SourceRange]]:
    shares = [
        _SourceRange(source, pages.folder, remapper, rows, is_null=True)
        for source, (pages, remapper) in enumerate(sources)
        for rows in spans_of(min(pages.lookup.nulls, pages.rows), max(limit, pages.page_rows))
    ]
    for span in pack([len(share.rows) for share in shares], limit):
        yield shares[span.start : span.stop]


def _key_ranges(
    sources: Sequence[tuple[Pages, RowRemapper]], limit: int
) -> Iterator[list[_SourceRange]]:
    """Key ranges of `limit` entries in pages that end in them, and one more page a source."""
    for low, high in pairwise([None, *_splitters([pages for pages, _ in sources], limit), None]):
        shares = (_share(source, *opened, low, high) for source, opened in enumerate(sources))
        if holding := [share for share in shares if share.rows]:
            yield holding


def _splitters(sources: list[Pages], limit: int) -> Iterator[_Splitter]:
    if not sources:
        return
    maxes = pa.concat_arrays([pages.lookup.maxes for pages in sources])
    counts = [len(pages.lookup.maxes) for pages in sources]
    order, starts = pc.sort_indices(maxes).to_numpy(), offsets_of(counts)
    sizes = np.repeat([pages.page_rows for pages in sources], counts)[order]
    for span in pack(sizes, limit)[:-1]:
        last = int(order[span.stop - 1])
        source = int(np.searchsorted(starts, last, "right")) - 1
        page = sources[source].lookup.value_pages[last - starts[source]]
        yield _Splitter(maxes[last].as_py(), source, page)


def _share(
    source: int, pages: Pages, remapper: RowRemapper, low: _Splitter | None, high: _Splitter | None
) -> _SourceRange:
    # In its own source a splitter is a row number. In the others it has to be searched for.
    low_cut = low.cut(source) if low and low.source != source else None
    high_cut = high.cut(source) if high and high.source != source else None
    found = pages.lookup.between(low_cut, high_cut)
    start = low.page + 1 if low and low.source == source else found.start
    stop = high.page + 1 if high and high.source == source else found.stop
    rows = pages.rows_of(range(start, stop))
    rows = range(max(rows.start, pages.lookup.nulls), rows.stop)
    return _SourceRange(source, pages.folder, remapper, rows, low_cut, high_cut)


def _damaged(folder: Location) -> InvariantError:
    return InvariantError(
        f"The pages of BTREE segment {folder.name} are not as its page lookup says. "
        "Build the index again with create_scalar_index(replace=True)."
    )
