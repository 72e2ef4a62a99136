"""The pages of Lance's data files, and what they tell of their rows' sizes without decoding.

Nothing here decides a value: a layout that is misjudged costs memory or time, and no more. A file
whose records point outside it is refused, as Lance could not read it either.
"""

import struct
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from operator import add
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from raylance.errors import StorageError
from raylance.format import protos
from raylance.kernels.arrays import Array, run_bounds
from raylance.storage.location import Location
from raylance.table.snapshot import Snapshot

SHORT_BYTES = 256
"""Lance packs values into small chunks only if all are shorter than this."""
_FOOTER = struct.Struct("<QQ12xI4x4s")
"""Where the column records and their table start, how many there are, and the magic bytes."""
_SPAN = struct.Struct("<QQ")
_MOST_PAGE_ROWS = 1 << 40
_MOST_COMPRESSION = 1 << 16  # twice what zstd can reach
_TAIL_BYTES = 64 << 10
_LOCAL_WINDOW, _REMOTE_WINDOW = 4 << 20, 256 << 10
_UNKNOWN_VALUE_BYTES = 256 << 10
_MOST_ENTRY_SKEW = 1024
"""No value of a dictionary is taken to be more than this many times their mean."""


@dataclass(frozen=True, eq=False)
class Page:
    file: Location
    rows: range
    """In format 2.0, the pages below a list count its elements instead."""
    record: Any

    @cached_property
    def _encoding(self) -> tuple[str, Any]:
        described = self.record.encoding.direct.described
        name = str(described.type_url).rpartition(".")[2]  # bytes, if it is not UTF-8
        if name not in ("PageLayout", "ArrayEncoding"):
            return "unknown", None
        try:
            found = protos.message(name, described.value).ListFields()
        except DecodeError:
            return "unknown", None
        kind, layout = (found[0][0].name, found[0][1]) if found else ("", None)
        return (kind, layout) if self._has_buffers_for(kind, layout) else ("unknown", None)

    def _has_buffers_for(self, kind: str, layout: Any) -> bool:
        sizes = self.record.buffer_sizes
        if kind != "mini_block":
            return bool(sizes) or kind not in ("binary", "list")
        if layout.HasField("dictionary") and (len(sizes) < 3 or sizes[2] < 4):
            return False
        return not layout.index_depth or (bool(sizes) and sizes[-1] % 8 == 0)

    @cached_property
    def stored_bytes(self) -> int:
        return sum(self.record.buffer_sizes)

    @property
    def items(self) -> int:
        """How many values it holds: more than its rows, in a list."""
        kind, layout = self._encoding
        if kind == "constant" and len(self.record.buffer_sizes) > 1:  # two bytes for each, or none
            return int(max(layout.items, self.record.buffer_sizes[-2] // 2, len(self.rows)))
        return int(getattr(layout, "items", 0) or len(self.rows))

    @property
    def tells_sizes(self) -> bool:
        """Whether `value_bytes` works, for a string or binary field in no list."""
        kind, layout = self._encoding
        if kind == "full_zip":
            return bool(layout.values.ListFields()) and len(self.record.buffer_sizes) == 2
        return kind == "binary" and self._has_plain_ends

    @property
    def has_short_values(self) -> bool:
        """Whether a string or binary field in no list has none above `SHORT_BYTES` here."""
        kind, layout = self._encoding
        is_plain = kind == "mini_block" and not layout.HasField("dictionary")
        return is_plain and self.stored_bytes <= SHORT_BYTES * len(self.rows)

    def value_bytes(self, rows: range) -> Array:
        """The decoded size of each value in some of its rows, counted from its first."""
        kind, layout = self._encoding
        bounds = self._bounds[rows.start : rows.stop + 1]
        sizes = np.diff(bounds)
        if kind == "full_zip" and layout.values.HasField("general"):
            # Each value is compressed alone, and starts with its decoded size.
            header = -(-layout.definition_bits // 8) + layout.offset_bits // 8
            present = np.flatnonzero(sizes >= header + 4)
            places = self.record.buffer_offsets[0] + bounds[present] + header
            sizes[present] = _numbers_at(self.file, places).clip(
                max=sizes[present] * _MOST_COMPRESSION
            )
        return sizes

    def shares(self) -> Array:
        """For each row, about what share of the page it has."""
        kind, layout = self._encoding
        count = len(self.rows)
        if kind == "mini_block" and layout.index_depth:
            # For each small chunk of values, how many rows end in it.
            ends = self._buffer(-1).view("<u8")[:: layout.index_depth + 1].astype(np.int64)
            if ends.min(initial=0) < 0 or ends.max(initial=0) > count:
                return np.full(count, 1 / count)
            bounds = np.arange(count + 1)
            sizes = np.diff(np.interp(bounds, *_rows_and_chunks(ends)))
        elif (kind == "full_zip" and len(self.record.buffer_sizes) == 2) or self._has_plain_ends:
            sizes = np.diff(self._bounds)
        else:
            sizes = np.ones(count)
        shares: Array = sizes / max(sizes.sum(), 1)
        return shares

    def hidden_bytes(self) -> int | None:
        """How much one value may take decoded that it does not take stored. None: any amount."""
        kind, layout = self._encoding
        sizes = self.record.buffer_sizes
        if kind == "full_zip" and layout.values.HasField("general"):
            return None
        if kind == "unknown":
            return _UNKNOWN_VALUE_BYTES
        if kind == "constant":
            return int(sizes[0]) if len(sizes) % 2 else 0
        if kind == "dictionary":
            size = sum(sizes[1:])
        elif kind == "mini_block" and layout.HasField("dictionary"):
            size, start = sizes[2], np.array([self.record.buffer_offsets[2]])
            if layout.dictionary.HasField("general"):
                size = int(_numbers_at(self.file, start)[0])
        else:
            return 0
        return int(size * _MOST_ENTRY_SKEW // max(layout.entries, _MOST_ENTRY_SKEW))

    @property
    def _has_plain_ends(self) -> bool:
        is_format_2_0 = self._encoding[0] in ("binary", "list")
        return is_format_2_0 and self.record.buffer_sizes[0] == 8 * len(self.rows)

    @property
    def _bounds(self) -> Array:
        """Where each row starts in the page's values, and the last one ends.

        They are spread evenly if the page's own offsets make no sense.
        """
        (kind, layout), count = self._encoding, len(self.rows) + 1
        if kind == "full_zip":
            index, size = self._buffer(1), self.record.buffer_sizes[0]
            is_whole = len(index) in (count, 2 * count, 4 * count, 8 * count)
            bounds, most = index.view(f"<u{len(index) // count}" if is_whole else "u1"), size
        else:
            ends = self._buffer(0).view("<u8") % np.uint64(max(layout.null_adjustment, 1))
            bounds, size = np.insert(ends, 0, 0), self.stored_bytes
            most = size * _MOST_COMPRESSION
        if len(bounds) == count and bounds[-1] <= most and (bounds[1:] >= bounds[:-1]).all():
            return bounds.astype(np.int64)
        return np.linspace(0, size, count, dtype=np.int64)

    def _buffer(self, number: int) -> Array:
        start, size = self.record.buffer_offsets[number], self.record.buffer_sizes[number]
        return np.frombuffer(self.file.read(start, size), np.uint8)


def _rows_and_chunks(rows_ending: Array) -> tuple[Array, Array]:
    """A chunk in which no row ends goes to the first row that ends after it."""
    last = np.flatnonzero(rows_ending)
    stops = rows_ending.cumsum()[last]
    rows = np.column_stack([stops - rows_ending[last] + 1, stops]).ravel()
    chunks = np.column_stack([last + 1 / rows_ending[last], last + 1]).ravel()
    return np.append(0, rows), np.append(0, chunks)


def _numbers_at(file: Location, places: Array) -> Array:
    """The 32-bit number at each of these ascending positions."""

    def read(span: tuple[int, int]) -> Array:
        near = places[span[0] : span[1]]
        content = np.frombuffer(file.read(int(near[0]), int(near[-1] - near[0]) + 4), np.uint8)
        numbers: Array = content[(near - near[0])[:, None] + np.arange(4)].view("<u4").ravel()
        return numbers

    spans = pairwise(run_bounds(places // (_LOCAL_WINDOW if file.is_local else _REMOTE_WINDOW)))
    return np.concatenate([np.empty(0, np.int64), *file.ask_each(read, spans)])


def damaged(file: Location) -> StorageError:
    return StorageError(f"The footer or the page records of {file.path} are damaged.")


def _column_records(file: Location, size: int) -> list[bytes]:
    """Usually in one request."""
    tail = file.read(start := max(size - _TAIL_BYTES, 0), size - start)
    if size < _FOOTER.size or len(tail) != size - start:
        raise damaged(file)
    first, table, count, magic = _FOOTER.unpack(tail[-_FOOTER.size :])
    if magic != b"LANC" or table + count * _SPAN.size > size - _FOOTER.size:
        raise damaged(file)
    length = count * _SPAN.size
    listed = tail.slice(table - start, length) if table >= start else file.read(table, length)
    spans = list(_SPAN.iter_unpack(listed))
    if not all(first <= place and place + length <= table for place, length in spans):
        raise damaged(file)
    if (least := min(spans, default=(start, 0))[0]) < start:
        tail = file.read(start := least, table - least)
    return [tail.slice(place - start, length).to_pybytes() for place, length in spans]


def _lies_within(page: Any, size: int) -> bool:
    starts, sizes = page.buffer_offsets, page.buffer_sizes
    is_inside = len(starts) == len(sizes) and max(map(add, starts, sizes), default=0) <= size
    return is_inside and bool(page.rows < _MOST_PAGE_ROWS)


def pages_in(file: Location, size: int, first_row: int = 0) -> list[list[Page]]:
    """The pages of each column of a file in format 2.0 or later."""
    columns = []
    for record in _column_records(file, size):
        try:
            pages = list(protos.message("Column", record).pages)
        except DecodeError as error:
            raise damaged(file) from error
        if not all(_lies_within(page, size) for page in pages):
            raise damaged(file)
        spans = pairwise(accumulate((page.rows for page in pages), initial=first_row))
        columns.append(
            [Page(file, range(*span), page) for span, page in zip(spans, pages, strict=True)]
        )
    return columns


def pages_by_field(snapshot: Snapshot, fragment: int, first_row: int) -> dict[int, list[Page]]:
    """Of the fields that have a column of their own. Format 0.1 has none."""
    found = {}
    for described in snapshot.fragments[fragment].files:
        if described.file_major_version < 2:
            continue
        file = snapshot.folder("data", described.base_id) / described.path
        columns = pages_in(file, described.file_size_bytes or file.size(), first_row)
        if max(described.column_indices, default=-1) >= len(columns):
            raise damaged(file)
        for field, column in zip(described.fields, described.column_indices, strict=True):
            if field in snapshot.fields and column >= 0:
                found[field] = [page for page in columns[column] if page.rows]
    return found
