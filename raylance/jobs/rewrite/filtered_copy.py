"""Compacts fragments of wide rows that have deleted ones, without decoding the wide columns.

The other columns are written as in any rewrite, and their pages then join the copied ones in one
file. Some rows of each new file are compared with their source.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from uuid import uuid4

import numpy as np
import pyarrow as pa
from lance.fragment import DataFile

from raylance.errors import InvariantError
from raylance.format import internals
from raylance.format.file_writer import VERSIONS, FileWriter, SourceFile, ZippedPage
from raylance.jobs.checkpoints import Workspace
from raylance.jobs.rewrite.binary_copy import LEAST_PAGE_BYTES, may_copy_pages
from raylance.jobs.rewrite.planner import RewritePlan
from raylance.jobs.rewrite.shuffle.fragment_writer import WrittenFragment, write_fragment
from raylance.jobs.rewrite.shuffle.planner import ShufflePlan
from raylance.jobs.rewrite.shuffle.row_keys import row_space
from raylance.jobs.rewrite.shuffle.runner import NewFragments, shuffle_rows
from raylance.jobs.rewrite.shuffle.tasks import KeyRanges, Shuffle
from raylance.jobs.row_sizes.projection import Projection
from raylance.jobs.sort_order.spec import SortOrder
from raylance.kernels.arrays import Mask, offsets_of, spans_holding
from raylance.runtime.engine import Job
from raylance.storage.file_pieces import source_file
from raylance.storage.location import Location
from raylance.table.properties import has_cold_readers
from raylance.table.removed_values import KEEPS_SYMBOLS
from raylance.table.row_array import RowSpace
from raylance.table.snapshot import Snapshot
from raylance.table.window import RowSlice

_LEAST_WIDE_SHARE = 0.3  # of the bytes. The rest is written twice.
_COMPARED_ROWS = 4


def copy_live_rows(job: Job, plan: RewritePlan, workspace: Workspace) -> NewFragments | None:
    """Copy the rows into new fragments, or return None if all columns have to be decoded.

    On an object store, the network takes the time, and Lance's writer uploads as it goes.
    """
    snapshot = plan.snapshot
    is_known = snapshot.dataset.data_storage_version in VERSIONS
    if not (snapshot.table.root.is_local and is_known and may_copy_pages(plan)):
        return None
    if any(has_cold_readers(snapshot, name) for name in snapshot.indices):
        return None  # their encoding hints reach only a file that Lance writes whole
    if not (wide := _wide_columns(plan)):
        return None
    narrow = [name for name in snapshot.dataset.schema.names if name not in wide.values()]
    projection = Projection.of(snapshot, plan.fragments, narrow, None)
    writer_for = partial(_Writer.of, list(wide), row_space(plan).size, workspace.scratch)
    return shuffle_rows(job, plan, workspace, projection, writer_for)


def _wide_columns(plan: RewritePlan) -> dict[int, str]:
    """The top-level columns whose pages can all be copied, by their number in the files."""
    snapshot, least = plan.snapshot, LEAST_PAGE_BYTES * len(plan.fragments)
    leaves = [field.names for field in snapshot.fields.values() if len(field.family) == 1]
    sizes = {number: 0 for number, names in enumerate(leaves) if len(names) == 1}
    first = _location(snapshot, plan.fragments.min())
    form, total = source_file(first).form, 0
    for id_ in plan.fragments:
        file = source_file(location := _location(snapshot, id_))
        if not (sizes and form and file.form and file.form[1] == form[1]):
            return {}
        # A schema's metadata is stored in any order, so equal ones may differ in their bytes.
        is_alike = file.form == form or _schema(location) == _schema(first)
        if not is_alike or len(file.columns) != len(leaves):
            return {}
        if _row_counts(file) != {snapshot.fragments[id_].physical_rows}:
            return {}  # below a fixed-size list of structs, pages count items
        total += file.size
        for number in list(sizes):
            pages = [ZippedPage.of(file, page) for page in file.columns[number].pages]
            if all(page and not (page.has_symbols and plan.request.purge) for page in pages):
                sizes[number] += sum(sum(p.buffer_sizes) for p in file.columns[number].pages)
            else:
                del sizes[number]
    wide = sorted((number for number in sizes if sizes[number] >= least), key=sizes.__getitem__)
    wide = wide[len(wide) == len(leaves) :]  # a rewrite needs some column to read
    is_worth_it = sum(sizes[number] for number in wide) >= _LEAST_WIDE_SHARE * total
    return {number: leaves[number][0] for number in sorted(wide)} if is_worth_it else {}


def _row_counts(file: SourceFile) -> set[int]:
    return {sum(page.rows for page in column.pages) for column in file.columns}


def _schema(file: Location) -> pa.Schema:
    return file.open_lance().metadata().schema


def _location(snapshot: Snapshot, fragment: int) -> Location:
    return snapshot.table.root / "data" / internals.data_file_names(snapshot.fragments[fragment])[0]


def _source(snapshot: Snapshot, fragment: int) -> SourceFile:
    return source_file(_location(snapshot, fragment))


@dataclass(frozen=True)
class _Writer:
    wide: list[int]
    old_rows: RowSpace
    """Cut where each new fragment starts. As rows keep their order, a key is a row number."""

    @staticmethod
    def of(wide: list[int], rows: int, scratch: Location, plan: ShufflePlan) -> "_Writer":
        lengths = np.diff([0, *(plan.cuts[each.start - 1] for each in plan.fragments[1:]), rows])
        return _Writer(wide, RowSpace(np.arange(len(lengths)), lengths, folder=scratch))

    def __call__(
        self, shuffle: Shuffle, number: int, ranges: KeyRanges
    ) -> tuple[WrittenFragment, list[Location]]:
        """Write one fragment. The copied pages are only mapped, so they add no memory."""
        snapshot, space = shuffle.snapshot, shuffle.ranks.space
        numbers = range(*self.old_rows.starts[number : number + 2].tolist())
        rows = RowSlice.in_space(snapshot, space, numbers)
        sources = [_source(snapshot, id_) for id_ in rows.fragments]
        pages = {column: list(_pages(rows, sources, column)) for column in self.wide}
        has_symbols = any(page.has_symbols for some in pages.values() for page, _ in some)
        file = snapshot.table.root / "data" / f"{uuid4().hex}{KEEPS_SYMBOLS * has_symbols}.lance"
        shuffle.workspace.track([file])
        with (
            file.create(staged_in=shuffle.workspace.scratch) as sink,
            ThreadPoolExecutor(1) as pool,
        ):
            writer = FileWriter(sink)
            copies = [
                pool.submit(writer.filter_column, n, sources[0].columns[n], iter(pages[n]))
                for n in self.wide
            ]
            written, (narrow, *others) = write_fragment(
                SortOrder(), shuffle, number, ranges, mode="overwrite"
            )
            for copied in copies:
                copied.result()
            size = self._finish(writer, sources[0], source_file(narrow), int(rows.is_live.sum()))
        narrow.delete()
        like = snapshot.fragments[rows.fragments[0]].files[0]
        version = like.file_major_version, like.file_minor_version
        described = DataFile(file.name, like.fields, like.column_indices, *version, size)
        _check(file, rows, written.fragment.physical_rows)
        return replace(written, fragment=replace(written.fragment, files=[described])), [
            file,
            *others,
        ]

    def _finish(self, writer: FileWriter, like: SourceFile, narrow: SourceFile, rows: int) -> int:
        numbers = [number for number in range(len(like.columns)) if number not in self.wide]
        if not like.form or not narrow.form or like.form[1] != narrow.form[1]:
            raise InvariantError("Lance wrote a file of another form than the table's.")
        for number, column in zip(numbers, narrow.columns, strict=True):
            writer.copy_column(number, narrow, column)
        return writer.finish(like.form, rows)


def _pages(
    rows: RowSlice, files: list[SourceFile], column: int
) -> Iterator[tuple[ZippedPage, Mask]]:
    """A column's pages, each with a mask of its rows that are in the slice, and live."""
    start = 0
    for file in files:
        for page in file.columns[column].pages:
            first, stop = max(start, rows.rows.start), min(start + page.rows, rows.rows.stop)
            if first < stop and (zipped := ZippedPage.of(file, page)):
                kept, shift = np.zeros(page.rows, bool), rows.rows.start
                kept[first - start : stop - start] = rows.is_live[first - shift : stop - shift]
                yield zipped, kept
            start += page.rows


def _check(file: Location, rows: RowSlice, narrow_rows: int) -> None:
    """Raise unless each column has the slice's rows, and some of them read as in their source."""
    snapshot, live = rows.snapshot, np.flatnonzero(rows.is_live) + rows.rows.start
    if _row_counts(source_file(file)) | {narrow_rows} != {len(live)}:
        raise InvariantError(
            "The columns of a new fragment do not all have one value for each row."
        )
    starts = offsets_of([snapshot.fragments[id_].physical_rows for id_ in rows.fragments])
    reader = file.open_lance()
    for new in np.unique(np.linspace(0, len(live) - 1, _COMPARED_ROWS).astype(int)).tolist():
        slots, old = spans_holding(starts, range(live[new], live[new] + 1))
        source = _location(snapshot, rows.fragments[slots.start]).open_lance()
        was, is_ = (r.take_rows([at]).to_table() for r, at in ((source, old), (reader, new)))
        if not all(map(_are_same, was.columns, is_.columns)):
            raise InvariantError("A copied row differs from its source. Nothing was committed.")


def _are_same(one: pa.ChunkedArray, other: pa.ChunkedArray) -> bool:
    """Arrow holds NaN unequal to itself, but its text is equal. Python cannot hold every time."""
    text = partial(pa.ChunkedArray.to_string, window=1 << 24, container_window=1 << 24)
    return bool(one == other or ("nan" in text(one) and text(one) == text(other)))
