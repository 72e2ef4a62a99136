"""Rows in scratch files: Arrow streams, each followed by its checksum."""

import io
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import xxhash

from raylance.errors import StaleRowsError
from raylance.table.location import Location

_CHECKSUM_BYTES = 8  # which keeps the next stream aligned


class _Summing(io.RawIOBase):
    """Passes bytes on to a file, and keeps their checksum."""

    def __init__(self, file: pa.NativeFile) -> None:
        self.file, self.checksum = file, xxhash.xxh3_64()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.checksum.update(data)
        return int(self.file.write(data))


def write_stream(file: pa.NativeFile, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    with pa.ipc.new_stream(sink := _Summing(file), schema) as writer:
        for table in tables:
            writer.write_table(table)
    file.write(sink.checksum.digest())


def read_stream(file: Location, offset: int, length: int) -> pa.Table:
    """A damaged file is deleted, which voids its checkpoint, so the next attempt writes it anew."""
    content = file.read(offset, length)
    stream, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:].to_pybytes()
    if checksum != xxhash.xxh3_64_digest(stream):
        file.delete()
        raise StaleRowsError("a scratch file was damaged")
    return pa.ipc.open_stream(stream).read_all()
