"""Writes columns of fixed width as Arrow holds them, which is also how a full-zip page does.

Lance's writer copies such values twice on the way. How it describes their pages is taken from a
small file that it wrote, and in which they are checked to lie unchanged.
"""

import tempfile
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
from lance.file import LanceFileWriter
from numpy.typing import NDArray

from raylance.format.file_writer import FileWriter, SourceFile, ZippedPage

_SAMPLE_ROWS = 4


@dataclass(frozen=True)
class PlainLayout:
    form: tuple[bytes, bytes]
    pages: list[ZippedPage]
    """One of each column."""


@lru_cache(maxsize=16)
def plain_layout(serialized_schema: bytes, version: str) -> PlainLayout | None:
    """For numbers and fixed-size lists of them. None unless Lance stores all as plain pages."""
    schema = pa.ipc.read_schema(pa.py_buffer(serialized_schema))
    sample = pa.table(list(map(_sample, schema.types)), schema=schema)
    try:
        with tempfile.TemporaryDirectory() as folder:
            with LanceFileWriter(path := f"{folder}/sample", schema, version=version) as writer:
                writer.write_batch(sample)
            content = pa.py_buffer(Path(path).read_bytes())
    except OSError:  # a read-only container
        return None
    file, pages = SourceFile(path, len(content), content.slice), []
    for column, values in zip(file.columns, sample.columns, strict=True):
        page = ZippedPage.of(file, column.pages[0])
        if page is None or bytes(page.read()[0]) != _values_of(values.chunk(0)).tobytes():
            return None
        pages.append(page)
    return file.form and PlainLayout(file.form, pages)


class PlainWriter:
    """Writes a page of each column for each batch. No value may be null."""

    def __init__(self, sink: pa.NativeFile, layout: PlainLayout) -> None:
        self._writer, self._layout, self._rows = FileWriter(sink), layout, 0
        for number, page in enumerate(layout.pages):
            self._writer.start_column(number, page.file.columns[number])

    def write_batch(self, batch: pa.Table) -> None:
        self._rows += len(batch)
        for number, page in enumerate(self._layout.pages if len(batch) else ()):
            buffers = (_values_of(chunk).data for chunk in batch.column(number).chunks)
            self._writer.add_page(number, page, buffers, len(batch))

    def close(self) -> None:
        self._writer.finish(self._layout.form, self._rows)


def _sample(type_: pa.DataType) -> pa.Array:
    is_list = pa.types.is_fixed_size_list(type_)
    count = _SAMPLE_ROWS * (type_.list_size if is_list else 1)
    item = type_.value_type if is_list else type_
    content = np.random.default_rng(0).bytes(count * item.byte_width)
    # A copy that Arrow owns, since Lance's threads could not free Python's without the GIL.
    values = pa.concat_arrays([pa.Array.from_buffers(item, count, [None, pa.py_buffer(content)])])
    return pa.FixedSizeListArray.from_arrays(values, type=type_) if is_list else values


def _values_of(array: pa.Array) -> NDArray[np.uint8]:
    if pa.types.is_fixed_size_list(array.type):
        size = array.type.list_size
        array = array.values.slice(array.offset * size, len(array) * size)
    width = array.type.byte_width
    content = array.buffers()[1] if len(array) else b""
    return np.frombuffer(content, np.uint8)[array.offset * width :][: len(array) * width]
