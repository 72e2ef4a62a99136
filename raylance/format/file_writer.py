"""Puts a Lance file together from the pages of others, with nothing decoded.

Only a column's metadata says where its pages lie, so they can be moved. From format 2.1 on, a page
of large values has the "full zip" layout: each row's bytes lie together, in the order of the rows,
and need no other row's. So rows can be left out of it by leaving out their bytes.
"""

import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import add

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raylance.errors import InvariantError
from raylance.format import data_files, protos
from raylance.format.manifests import Read

VERSIONS = ("2.1", "2.2")
_FOOTER = struct.Struct("<QQQII8s")
"""Where the columns' metadata and two offset tables start; their lengths; version and magic."""
_SPAN = struct.Struct("<QQ")
_ALIGNMENT = 64
_PAGE_BYTES = 8 << 20  # Lance's own default
_PARTS_AT_ONCE = 1024  # IOV_MAX


@dataclass(frozen=True)
class SourceFile:
    path: str
    size: int
    read: Read

    @cached_property
    def columns(self) -> list[protos.Column]:
        return data_files.read_columns(self.path, self.size, self.read)

    @cached_property
    def form(self) -> tuple[bytes, bytes] | None:
        """Its schema, and its footer's version. None if it has buffers that we would not copy."""
        *_, table, buffers, _, version = _FOOTER.unpack(
            self.read(self.size - _FOOTER.size, _FOOTER.size)
        )
        if buffers != 1 or any(column.buffer_offsets for column in self.columns):
            return None
        described = self.read(*_SPAN.unpack(self.read(table, _SPAN.size))).to_pybytes()
        return protos.FileDescriptor.FromString(described).schema, version


@dataclass(frozen=True)
class PageRun:
    """All pages of a file whose columns are not nested, to be moved as one run of bytes."""

    rows: int
    size: int
    """How many of the file's first bytes hold them. It keeps the pages of a next run aligned."""
    columns: tuple[bytes, ...]
    """Each column's metadata."""

    @staticmethod
    def of(file: SourceFile) -> "PageRun":
        rows = {sum(page.rows for page in column.pages) for column in file.columns} or {0}
        if len(rows) > 1 or any(column.buffer_offsets for column in file.columns):
            raise InvariantError(f"The pages of {file.path} cannot be moved to another file.")
        pages = (page for column in file.columns for page in column.pages)
        ends = (end for page in pages for end in map(add, page.buffer_offsets, page.buffer_sizes))
        size = max(ends, default=0)
        columns = tuple(column.SerializeToString() for column in file.columns)
        return PageRun(rows.pop(), size + -size % _ALIGNMENT, columns)


def metadata_after(
    runs: Sequence[PageRun], form: tuple[bytes, bytes], version: str, buffers: Iterable[bytes]
) -> bytes:
    """The end of a file that starts with the bytes of these runs, and has their rows in turn."""
    sink = pa.BufferOutputStream()
    writer = FileWriter(sink, sum(run.size for run in runs))
    start = rows = 0
    for run in runs:
        writer.adopt_pages(run, start, rows if version in VERSIONS else 0)  # 2.0 numbers no rows
        start, rows = start + run.size, rows + run.rows
    writer.finish(form, rows, buffers)
    return bytes(sink.getvalue())


@dataclass(frozen=True)
class ZippedPage:
    file: SourceFile
    metadata: protos.Page
    layout: protos.ZippedLayout
    """Without its row counts, so that it is equal for pages that can be joined."""

    @staticmethod
    def of(file: SourceFile, page: protos.Page) -> "ZippedPage | None":
        """None unless the page has one value for each row, in a form that we know."""
        if not isinstance(data_files.layout_of(page), protos.FullZip):
            return None
        layout = protos.ZippedEncoding.FromString(page.encoding.direct.described.value).full_zip
        counts, sizes = (layout.items, layout.visible_items), page.buffer_sizes
        if layout.repetition_bits or counts != (page.rows, page.rows) or not page.rows:
            return None
        if layout.value_bits:
            row_bytes = -(-layout.definition_bits // 8) + layout.value_bits / 8
            is_known = list(sizes) == [page.rows * row_bytes] and not layout.value_bits % 8
        else:
            is_known = len(sizes) == 2 and sizes[1] / (page.rows + 1) in (1, 2, 4, 8)
        layout.ClearField("items")
        layout.ClearField("visible_items")
        return ZippedPage(file, page, layout) if is_known and layout.values.ListFields() else None

    @property
    def has_symbols(self) -> bool:
        """Whether it is compressed with a table of its texts' frequent pieces, of up to 8 bytes."""
        return self.layout.values.HasField("fsst")

    def has_plain_lists(self, row_bytes: int) -> bool:
        """Whether its bytes are Arrow's own: lists of this fixed size, without any null."""
        layout = self.layout
        is_list = layout.values.HasField("fixed_size_list") and not layout.definition_bits
        return is_list and layout.value_bits == 8 * row_bytes

    def read(self) -> tuple[memoryview, NDArray[np.int64]]:
        """Its bytes, and where each row starts in them and the last one ends."""
        page = self.metadata
        values = self.file.read(page.buffer_offsets[0], page.buffer_sizes[0])
        if self.layout.value_bits:
            bounds = np.arange(page.rows + 1) * (page.buffer_sizes[0] // page.rows)
        else:
            index = self.file.read(page.buffer_offsets[1], page.buffer_sizes[1])
            bounds = np.frombuffer(index, f"<u{len(index) // (page.rows + 1)}").astype(np.int64)
        if bounds[0] or bounds[-1] != len(values) or (np.diff(bounds) < 0).any():
            raise data_files.damaged(self.file.path)
        return memoryview(values), bounds


class FileWriter:
    """Writes a local file: one column after another, in any order, and then the metadata."""

    def __init__(self, sink: pa.NativeFile, start: int = 0) -> None:
        """`start` is where in the file the sink's first byte will lie."""
        self._sink, self._start = sink, start
        self._columns: dict[int, protos.Column] = {}

    @property
    def _position(self) -> int:
        return self._start + int(self._sink.tell())

    def adopt_pages(self, run: PageRun, start: int, first_row: int) -> None:
        """Add to each column the pages that somebody else puts at `start` of the file."""
        for number, source in enumerate(map(protos.Column.FromString, run.columns)):
            for page in source.pages:
                page.buffer_offsets[:] = [start + offset for offset in page.buffer_offsets]
                page.first_row += first_row
            if (column := self._columns.setdefault(number, source)) is not source:
                column.pages.extend(source.pages)

    def copy_column(self, number: int, file: SourceFile, source: protos.Column) -> None:
        column = self._columns[number] = protos.Column.FromString(source.SerializeToString())
        for page in column.pages:
            spans = zip(page.buffer_offsets, page.buffer_sizes, strict=True)
            page.buffer_offsets[:] = [self._append(file.read(*span)) for span in spans]

    def start_column(self, number: int, like: protos.Column) -> protos.Column:
        column = self._columns[number] = protos.Column.FromString(like.SerializeToString())
        column.ClearField("pages")
        return column

    def add_page(
        self, number: int, like: ZippedPage, values: Iterable[memoryview], rows: int
    ) -> None:
        """Write rows of one width as the next page of a column."""
        start, width = self._append(b""), like.layout.value_bits // 8
        if sum(map(self._sink.write, values)) != rows * width:
            raise InvariantError("The rows of a page do not have the width of its column.")
        self._end_page(self._columns[number], like, start, np.broadcast_to(width, rows))

    def filter_column(
        self,
        number: int,
        like: protos.Column,
        pages: Iterator[tuple[ZippedPage, NDArray[np.bool_]]],
    ) -> None:
        """Write the rows of each page that its mask keeps. Small pages of one layout are joined."""
        column = self.start_column(number, like)
        first: ZippedPage | None = None
        start, lengths = 0, list[NDArray[np.int64]]()
        for page, kept in pages:
            values, bounds = page.read()
            rows = np.flatnonzero(kept)
            cuts = np.flatnonzero(np.diff(bounds[rows] // _PAGE_BYTES)) + 1
            for some in np.split(rows, cuts) if len(rows) else ():
                is_full = self._position - start >= _PAGE_BYTES // 2
                if first and (is_full or first.layout != page.layout):
                    self._end_page(column, first, start, np.concatenate(lengths))
                    first = None
                if first is None:
                    first, start, lengths = page, self._append(b""), []
                self._gather(values, bounds[some], bounds[some + 1])
                lengths.append(bounds[some + 1] - bounds[some])
        if first:
            self._end_page(column, first, start, np.concatenate(lengths))

    def _gather(
        self, values: memoryview, starts: NDArray[np.int64], ends: NDArray[np.int64]
    ) -> None:
        """Write these spans. The kernel gathers them, so their bytes are copied only once."""
        is_break = starts[1:] != ends[:-1]
        spans = map(
            slice, starts[np.r_[True, is_break]].tolist(), ends[np.r_[is_break, True]].tolist()
        )
        parts = list(map(values.__getitem__, spans))
        for first in range(0, len(parts), _PARTS_AT_ONCE):
            some = parts[first : first + _PARTS_AT_ONCE]
            if (written := os.writev(self._sink.fileno(), some)) < sum(map(len, some)):
                self._sink.write(b"".join(some)[written:])  # which raises if the disk is full

    def _end_page(
        self, column: protos.Column, like: ZippedPage, start: int, lengths: NDArray[np.int64]
    ) -> None:
        size = self._position - start
        page = protos.Page(buffer_offsets=[start], buffer_sizes=[size], rows=len(lengths))
        page.first_row = column.pages[-1].first_row + column.pages[-1].rows if column.pages else 0
        if not like.layout.value_bits:
            index = np.append(0, lengths.cumsum()).astype("<u4" if size < 1 << 32 else "<u8")
            page.buffer_offsets.append(self._append(index.tobytes()))
            page.buffer_sizes.append(index.nbytes)
        encoding = protos.ZippedEncoding(full_zip=like.layout)
        encoding.full_zip.items = encoding.full_zip.visible_items = page.rows
        page.encoding.CopyFrom(like.metadata.encoding)
        page.encoding.direct.described.value = encoding.SerializeToString()
        column.pages.append(page)

    def finish(self, form: tuple[bytes, bytes], rows: int, buffers: Iterable[bytes] = ()) -> int:
        """Write global buffers and the metadata, with a source's `form`. Return the file's size."""
        schema, version = form
        others = [_SPAN.pack(self._append(buffer), len(buffer)) for buffer in buffers]
        described = protos.FileDescriptor(schema=schema, rows=rows).SerializeToString()
        buffer_spans = [_SPAN.pack(self._append(described), len(described)), *others]
        first, spans = self._position, []
        for number in range(len(self._columns)):
            start = self._position
            spans.append(
                _SPAN.pack(start, self._sink.write(self._columns[number].SerializeToString()))
            )
        tables = self._position, self._position + _SPAN.size * len(spans)
        footer = _FOOTER.pack(first, *tables, len(buffer_spans), len(spans), version)
        self._sink.write(b"".join([*spans, *buffer_spans, footer]))
        return self._position

    def _append(self, buffer: bytes | pa.Buffer) -> int:
        self._sink.write(bytes(-self._position % _ALIGNMENT))
        start = self._position
        self._sink.write(buffer)
        return start
