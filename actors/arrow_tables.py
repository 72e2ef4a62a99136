"""Sends Arrow tables between our workers where Ray's own way cannot be relied on.

That of Ray 2.44 needs pandas, which Ray does not install, and fails for ordered dictionaries.
Arrow's stream format costs one more copy.
"""

from functools import cache

import pyarrow as pa
import ray

_FIRST_GOOD_RAY = (2, 61)  # the first that is tested without this


@cache
def register_serializer() -> None:
    """Call it only in processes of our own, since it applies to every table that they send."""
    if tuple(map(int, ray.__version__.split(".")[:2])) < _FIRST_GOOD_RAY:
        ray.util.register_serializer(pa.Table, serializer=_to_stream, deserializer=_from_stream)


def _to_stream(table: pa.Table) -> pa.Buffer:
    stream = pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, table.schema) as writer:
        writer.write_table(table)
    return stream.getvalue()


def _from_stream(stream: pa.Buffer) -> pa.Table:
    return pa.ipc.open_stream(stream).read_all()
