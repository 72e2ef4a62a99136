"""Searches every file of a table for values, by stock pylance and plain Python."""

from contextlib import suppress
from pathlib import Path

import pyarrow as pa
from lance.file import LanceFileReader


def files_holding(uri, *markers):
    """The files that have one of these byte strings: as stored, or decoded if they are Lance's."""
    return sorted(
        str(path.relative_to(uri))
        for path in Path(uri).rglob("*")
        if path.is_file() and any(m in content for content in _contents(path) for m in markers)
    )


def _contents(path):
    yield (stored := path.read_bytes())
    if stored.endswith(b"LANC"):
        with suppress(OSError, ValueError):  # a manifest, or format 0.1: neither is compressed
            reader = LanceFileReader(str(path))
            for column in reader.read_all().to_table().columns if reader.num_rows() else ():
                for chunk in column.chunks:
                    yield from _buffers(chunk)


def _buffers(array):
    yield from (buffer.to_pybytes() for buffer in array.buffers() if buffer)
    if pa.types.is_dictionary(array.type):
        yield from _buffers(array.dictionary)
